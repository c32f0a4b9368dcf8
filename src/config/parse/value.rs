//! Converts one TOML value to the type that a key needs. A number may also be in quotes, which is
//! how flags arrive. Text with a NUL byte is refused.

use std::borrow::Cow;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use toml::Spanned;
use toml::de::DeValue;

use super::units;
use crate::config::error::{Diagnostic, quoted};
use crate::config::model::shell::{self, LineType};
use crate::config::model::{CommandLine, SocketOwner};
use crate::config::spelling;

pub type Value<'a> = Spanned<DeValue<'a>>;

/// One `key = value` of a table.
#[derive(Clone, Copy)]
pub struct TableEntry<'a> {
    pub key: &'a str,
    pub offset: usize,
    pub value: &'a Value<'a>,
}

/// The entries of a table, in the order of the file.
pub fn entries<'a>(value: &'a Value<'a>) -> Result<Vec<TableEntry<'a>>, Diagnostic> {
    let DeValue::Table(table) = value.get_ref() else {
        return Err(mismatch(value, "a table"));
    };
    let mut entries: Vec<_> = table
        .iter()
        .map(|(key, value)| TableEntry {
            key: key.get_ref(),
            offset: key.span().start,
            value,
        })
        .collect();
    entries.sort_by_key(|entry| entry.offset);
    Ok(entries)
}

/// The items of a list, or else the value itself.
pub fn items<'a>(value: &'a Value<'a>) -> &'a [Value<'a>] {
    match value.get_ref() {
        DeValue::Array(items) => items,
        _ => std::slice::from_ref(value),
    }
}

/// Pairs each entry with the known key that it spells. `table` names the table in messages,
/// and `explain` may add a better hint for an unknown key than the nearest known one.
pub fn match_keys<'a, 'k, K>(
    entries: Vec<TableEntry<'a>>,
    table: &str,
    known: &'k [K],
    name: impl Fn(&K) -> &'static str,
    explain: impl Fn(TableEntry<'a>) -> Option<String>,
) -> Result<Vec<(&'k K, TableEntry<'a>)>, Diagnostic> {
    let mut found: Vec<(&K, TableEntry)> = Vec::new();
    for entry in entries {
        let Some(key) = known
            .iter()
            .find(|key| spelling::same(entry.key, name(key)))
        else {
            let mut error =
                Diagnostic::new(format!("unknown key {} in {table}", quoted(entry.key)));
            if let Some(hint) = explain(entry) {
                error = error.hint(hint);
            }
            let names: Vec<_> = known.iter().map(&name).collect();
            return Err(spelling::suggest(error, entry.key, names.iter().copied())
                .hint(format!("the keys are {}", names.join(", ")))
                .at(entry.offset));
        };
        if let Some((_, first)) = found.iter().find(|(other, _)| name(other) == name(key)) {
            let (first, second) = (quoted(first.key), quoted(entry.key));
            let cause = format!("{first} and {second} in {table} are the same key");
            return Err(Diagnostic::new(cause)
                .hint("keep one of them")
                .at(entry.offset));
        }
        found.push((key, entry));
    }
    Ok(found)
}

pub fn mismatch(value: &Value, expected: &str) -> Diagnostic {
    let found = match value.get_ref() {
        DeValue::String(_) => "text",
        DeValue::Integer(_) | DeValue::Float(_) => "a number",
        DeValue::Boolean(_) => "a boolean",
        DeValue::Datetime(_) => "a date or time",
        DeValue::Array(_) => "a list",
        DeValue::Table(_) => "a table",
    };
    Diagnostic::new(format!("expected {expected}, found {found}")).at(value.span().start)
}

/// Any single value, as it was written.
pub fn text<'a>(value: &'a Value) -> Result<Cow<'a, str>, Diagnostic> {
    Ok(match value.get_ref() {
        DeValue::String(text) if text.contains('\0') => {
            return Err(Diagnostic::new("the text contains a NUL byte").at(value.span().start));
        }
        DeValue::String(text) => Cow::Borrowed(text.as_ref()),
        DeValue::Integer(number) => number.to_string().into(),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => flag.to_string().into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(_) | DeValue::Table(_) => return Err(mismatch(value, "a single value")),
    })
}

/// A limit, or `None` where it is turned off by a word. The caller handles 0.
pub fn limit<T>(
    value: &Value,
    parse: impl Fn(&str) -> Result<T, Diagnostic>,
) -> Result<Option<T>, Diagnostic> {
    let text = text(value)?;
    let text = text.trim();
    if ["off", "false", "never"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
    {
        return Ok(None);
    }
    parse(text).map(Some)
}

pub fn time_limit(value: &Value) -> Result<Option<Duration>, Diagnostic> {
    Ok(limit(value, units::duration)?.filter(|limit| !limit.is_zero()))
}

/// 0 where the limit is off.
pub fn count(value: &Value, max: u64) -> Result<u64, Diagnostic> {
    Ok(limit(value, |text| units::whole(text, max))?.unwrap_or(0))
}

pub fn count_limit(value: &Value, max: u32) -> Result<Option<NonZeroU32>, Diagnostic> {
    Ok(NonZeroU32::new(count(value, max.into())? as u32))
}

pub fn size_limit(value: &Value) -> Result<Option<NonZeroU64>, Diagnostic> {
    Ok(limit(value, units::size)?.and_then(NonZeroU64::new))
}

pub fn boolean(value: &Value) -> Result<bool, Diagnostic> {
    let on = ["true", "yes", "on", "1"].map(|word| (word, true));
    let off = ["false", "no", "off", "0"].map(|word| (word, false));
    choice(value, &[on, off].concat())
}

/// Whether the value is a word that undoes what `[defaults]` has set.
pub fn is_off(value: &Value) -> bool {
    limit(value, |_| Ok(())).is_ok_and(|limit| limit.is_none())
}

/// A path with `~` expanded. It may still be relative.
pub fn path(text: &str) -> Result<PathBuf, Diagnostic> {
    if text.is_empty() {
        return Err(Diagnostic::new("the path is empty"));
    }
    if text.len() >= libc::PATH_MAX as usize {
        let cause = format!("the path is longer than {} bytes", libc::PATH_MAX - 1);
        return Err(Diagnostic::new(cause));
    }
    let Some(rest) = text.strip_prefix('~') else {
        return Ok(text.into());
    };
    if !rest.is_empty() && !rest.starts_with('/') {
        return Err(
            Diagnostic::bad_value(text, "names another user's home directory")
                .hint("write the whole path"),
        );
    }
    let home = std::env::home_dir().ok_or_else(|| {
        Diagnostic::new("\"~\" has no meaning, because this user has no home directory")
    })?;
    Ok(home.join(rest.trim_start_matches('/')))
}

pub fn choice<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Result<T, Diagnostic> {
    let text = text(value)?;
    if let Some(&(_, choice)) = choices
        .iter()
        .find(|(word, _)| spelling::same(text.trim(), word))
    {
        return Ok(choice);
    }
    let error = Diagnostic::bad_value(&text, "is not one of the choices");
    let words = choices.iter().map(|&(word, _)| word);
    Err(spelling::suggest(error, &text, words))
}

/// Permission bits. The digits are octal however they are written, as for chmod.
pub fn mode(value: &Value) -> Result<u32, Diagnostic> {
    let text = text(value)?;
    let digits = text.trim().trim_start_matches("0o");
    u32::from_str_radix(digits, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or_else(|| Diagnostic::bad_value(&text, "is not an octal mode up to 0777"))
}

/// A signal that can end a process, by name or number.
pub fn stop_signal(value: &Value) -> Result<Signal, Diagnostic> {
    let text = text(value)?;
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let signal = match name.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{name}").parse(),
    };
    use Signal::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
    match signal {
        Ok(signal @ (SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU | SIGCONT | SIGCHLD)) => {
            Err(Diagnostic::new(format!("{signal} does not end a process")))
        }
        Ok(signal) => Ok(signal),
        Err(_) => {
            let error = Diagnostic::bad_value(&text, "is not a signal");
            let names = Signal::iterator().map(signal_name);
            Err(spelling::suggest(error, name, names))
        }
    }
}

pub fn signal_name(signal: Signal) -> &'static str {
    signal.as_str().trim_start_matches("SIG")
}

/// A table of environment variables, in the order of the file.
pub fn variables(value: &Value) -> Result<Vec<(String, String)>, Diagnostic> {
    let variable = |entry: TableEntry| {
        if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
            let cause = format!("{} cannot be the name of a variable", quoted(entry.key));
            return Err(Diagnostic::new(cause).at(entry.offset));
        }
        let text = text(entry.value).map_err(|error| error.context(quoted(entry.key)))?;
        Ok((entry.key.to_owned(), text.into_owned()))
    };
    entries(value)?.into_iter().map(variable).collect()
}

pub fn command(value: &Value) -> Result<CommandLine, Diagnostic> {
    let empty = || Diagnostic::new("the command is empty");
    match value.get_ref() {
        DeValue::Array(items) => {
            let argv: Vec<_> = items.iter().map(text).collect::<Result<_, _>>()?;
            match argv.first() {
                Some(program) if !program.is_empty() => {
                    Ok(CommandLine::Argv(argv.join("\0").into()))
                }
                _ => Err(empty()),
            }
        }
        DeValue::String(_) => {
            let line = text(value)?;
            let line = line.trim();
            match shell::classify(line) {
                LineType::Plain(words) if words.first().is_none_or(String::is_empty) => {
                    Err(empty())
                }
                LineType::Unclosed(opener) => {
                    Err(Diagnostic::new(format!("a {opener} is never closed")))
                }
                _ => Ok(CommandLine::Line(line.into())),
            }
        }
        _ => Err(mismatch(value, "text or a list")),
    }
}

/// An empty text, or `false` without quotes, undoes what `[defaults]` has set.
pub fn optional_command(value: &Value) -> Result<Option<CommandLine>, Diagnostic> {
    match value.get_ref() {
        DeValue::Boolean(false) => Ok(None),
        DeValue::String(text) if text.is_empty() => Ok(None),
        _ => command(value).map(Some),
    }
}

/// A user or group, by name or number. `None` for empty text.
pub fn account(text: &str) -> Result<Option<String>, Diagnostic> {
    let text = text.trim();
    if text.contains(':') {
        return Err(
            Diagnostic::bad_value(text, "is not one name").hint("give the group its own key")
        );
    }
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

pub fn socket_owner(value: &Value) -> Result<SocketOwner, Diagnostic> {
    let text = text(value)?;
    let (user, group) = text.split_once(':').unwrap_or((&text, ""));
    let (user, group) = (account(user)?, account(group)?);
    Ok(SocketOwner { user, group })
}
