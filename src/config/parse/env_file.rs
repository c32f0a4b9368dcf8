//! Reads an `envFile` in the dotenv format, by the rules in the manual's table.
//!
//! Readers of that format disagree about `$NAME` and about a `#` with no space after it, so
//! those are refused where they could be meant either way. No message shows a value.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use crate::config::error::{Diagnostic, Error};
use crate::config::file::{self, MEGABYTE};
use crate::config::model::UserAccount;
use crate::config::model::shell::leading_name;

/// For the file, and for its values once `${NAME}` is expanded.
const MAX_SIZE: usize = MEGABYTE;

const BLANKS: [char; 2] = [' ', '\t'];
const KEEP_HINT: &str = "put the value in 'single quotes' to keep it as it is";

/// Each name once, with its last value. Never blocks on a FIFO or a device.
///
/// The app's user may write the file, so with an `identity` it sees that user's environment
/// and not root's.
pub fn read_env_file(
    path: &Path,
    identity: Option<&UserAccount>,
) -> Result<Vec<(String, String)>, Error> {
    let text = file::read_text(path, MAX_SIZE)?;
    let inherited: BTreeMap<_, _> = match identity {
        Some(identity) => identity.environment().collect(),
        None => std::env::vars_os().collect(),
    };
    parse(&text, &|name| {
        Some(inherited.get(OsStr::new(name))?.to_str()?.to_owned())
    })
    .map_err(|error| error.in_file(path, text.as_bytes()))
}

type EnvLookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn parse(text: &str, inherited: EnvLookup) -> Result<Vec<(String, String)>, Diagnostic> {
    if let Some(offset) = text.find('\0') {
        return Err(Diagnostic::new("the line contains a NUL byte").at(offset));
    }
    let mut parser = EnvParser {
        rest: text.trim_start(),
        variables: BTreeMap::new(),
        inherited,
        expanded: 0,
    };
    while !parser.rest.is_empty() {
        let offset = text.len() - parser.rest.len();
        parser.statement().map_err(|error| error.at(offset))?;
        parser.rest = parser.rest.trim_start();
    }
    Ok(parser.variables.into_iter().collect())
}

struct EnvParser<'a> {
    rest: &'a str,
    variables: BTreeMap<String, String>,
    inherited: EnvLookup<'a>,
    /// The bytes that `${NAME}` has added so far.
    expanded: usize,
}

impl<'a> EnvParser<'a> {
    fn statement(&mut self) -> Result<(), Diagnostic> {
        let Some((name, rest)) = assignment(self.rest) else {
            let line = without_export(self.line().trim_end());
            // A name alone passes on the inherited value, which apps get anyway.
            if is_comment(line) || leading_name(line) == line {
                return Ok(());
            }
            return Err(Diagnostic::new("expected NAME=value")
                .hint("a value of several lines needs quotes"));
        };
        let mut start = rest.trim_start_matches(BLANKS).chars();
        let value = match start.next() {
            Some(quote @ ('\'' | '"')) => {
                self.rest = start.as_str();
                self.quoted(quote)?
            }
            _ => {
                self.rest = rest;
                self.unquoted()?
            }
        };
        self.variables.insert(name.to_owned(), value);
        Ok(())
    }

    /// Takes the rest of the current line.
    fn line(&mut self) -> &'a str {
        let (line, rest) = self.rest.split_once('\n').unwrap_or((self.rest, ""));
        self.rest = rest;
        line
    }

    fn quoted(&mut self, quote: char) -> Result<String, Diagnostic> {
        let mut value = String::new();
        let mut rest = self.rest;
        loop {
            let c = take(&mut rest)
                .ok_or_else(|| Diagnostic::new(format!("the {quote} is never closed")))?;
            match c {
                _ if c == quote => break,
                _ if quote == '\'' => value.push(c),
                '$' => self.dollar(&mut rest, &mut value)?,
                '\\' => match take(&mut rest) {
                    Some('n') => value.push('\n'),
                    Some('r') => value.push('\r'),
                    Some(c @ ('"' | '\\' | '$' | '`')) => value.push(c),
                    Some('\n') | None => {}
                    Some(c) => value.extend(['\\', c]),
                },
                _ => value.push(c),
            }
        }
        self.rest = rest;
        let after = self.line().trim_start();
        if after.is_empty() || after.starts_with('#') {
            return Ok(value);
        }
        let cause = format!("there is more text after the closing {quote}");
        let hint = "put the whole value in \"double quotes\", with \\\" for each one inside";
        Err(Diagnostic::new(cause).hint(hint))
    }

    fn unquoted(&mut self) -> Result<String, Diagnostic> {
        let mut text = self.line().to_owned();
        while text.ends_with('\\') && self.continues() {
            text.pop();
            text.push_str(self.line());
        }
        let mut rest = without_comment(&text)?.trim();
        let mut value = String::new();
        while let Some(c) = take(&mut rest) {
            match c {
                '$' => self.dollar(&mut rest, &mut value)?,
                _ => value.push(c),
            }
        }
        Ok(value)
    }

    /// A backslash at the end joins lines for systemd, and is part of the value for docker.
    /// It joins only a line that could not stand alone.
    fn continues(&self) -> bool {
        let next = self.rest.lines().next().unwrap_or_default().trim_start();
        !next.is_empty() && !is_comment(next) && assignment(next).is_none()
    }

    /// Handles a `$`, which `rest` follows.
    fn dollar(&mut self, rest: &mut &str, value: &mut String) -> Result<(), Diagnostic> {
        let Some((name, default, after)) = reference(rest) else {
            // As in $HOME/bin or /opt/bin:$PATH, and hardly in a password.
            let name = leading_name(rest);
            let starts_part = value.is_empty() || value.ends_with([':', '/']);
            if starts_part && name.len() > 1 && self.lookup(name).is_some() {
                let cause = "a $NAME in the value could be a variable or plain text";
                let hint = format!("write ${{NAME}} for the variable, or {KEEP_HINT}");
                return Err(Diagnostic::new(cause).hint(hint));
            }
            value.push('$');
            return Ok(());
        };
        let found = self
            .lookup(name)
            .filter(|found| default.is_none() || !found.is_empty());
        let found = found.or(default.map(str::to_owned)).ok_or_else(|| {
            Diagnostic::new("a ${NAME} in the value names a variable that is not set")
                .hint(KEEP_HINT)
        })?;
        self.expanded += found.len();
        if self.expanded > MAX_SIZE {
            let cause = format!("the values expand to more than {} MiB", MAX_SIZE / MEGABYTE);
            return Err(Diagnostic::new(cause));
        }
        value.push_str(&found);
        *rest = after;
        Ok(())
    }

    fn lookup(&self, name: &str) -> Option<String> {
        self.variables
            .get(name)
            .cloned()
            .or_else(|| (self.inherited)(name))
    }
}

fn take(text: &mut &str) -> Option<char> {
    let mut chars = text.chars();
    let first = chars.next();
    *text = chars.as_str();
    first
}

fn is_comment(line: &str) -> bool {
    line.starts_with(['#', ';'])
}

fn without_export(text: &str) -> &str {
    match text.strip_prefix("export") {
        Some(rest) if rest.starts_with(BLANKS) => rest.trim_start_matches(BLANKS),
        _ => text,
    }
}

/// The name, and all that follows its `=`.
fn assignment(text: &str) -> Option<(&str, &str)> {
    let text = without_export(text);
    let end = text.find(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '.' | '-'))?;
    let (name, rest) = text.split_at(end);
    let rest = rest.trim_start_matches(BLANKS).strip_prefix('=')?;
    (!name.is_empty() && !name.starts_with('-')).then_some((name, rest))
}

/// `{NAME}` or `{NAME:-default}`: the name, the default and what follows.
fn reference(text: &str) -> Option<(&str, Option<&str>, &str)> {
    let text = text.strip_prefix('{')?;
    let name = Some(leading_name(text)).filter(|name| !name.is_empty())?;
    let rest = &text[name.len()..];
    let (default, rest) = match rest.strip_prefix(":-") {
        Some(rest) => {
            let (default, rest) = rest.split_at(rest.find(['}', '$', '"', '\n'])?);
            (Some(default), rest)
        }
        None => (None, rest),
    };
    Some((name, default, rest.strip_prefix('}')?))
}

/// A `#` starts a comment if it stands apart, and is text if it follows text.
fn without_comment(text: &str) -> Result<&str, Diagnostic> {
    let Some((start, _)) = text
        .match_indices('#')
        .find(|&(at, _)| text[..at].ends_with(BLANKS))
    else {
        return Ok(text);
    };
    let comment = text[start..].trim_start_matches('#');
    if comment.is_empty() || comment.starts_with(BLANKS) {
        return Ok(&text[..start]);
    }
    let cause = "a \" #\" could start a comment or be part of the value";
    let hint = format!("put a space after the # of a comment, or {KEEP_HINT}");
    Err(Diagnostic::new(cause).hint(hint))
}
