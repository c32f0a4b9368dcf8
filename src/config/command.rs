//! From `command` to what is executed. A line means what it means in a shell, and the
//! server is the instance's first process wherever that is possible, so that `LISTEN_PID`
//! is its own pid.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use toml::de::DeValue;

use super::app::Command;
use super::error::Fault;
use super::shell::{self, Shape};
use super::value::{self, Value};

const SHELL: &str = "/bin/sh";

/// For an environment with no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(super) fn parse(value: &Value) -> Result<Command, Fault> {
    let empty = || Fault::new("the command is empty");
    match value.get_ref() {
        DeValue::Array(items) => {
            let argv: Vec<_> = items.iter().map(value::text).collect::<Result<_, _>>()?;
            match argv.first() {
                Some(program) if !program.is_empty() => Ok(Command::Argv(argv.join("\0").into())),
                _ => Err(empty()),
            }
        }
        DeValue::String(_) => {
            let line = value::text(value)?;
            let line = line.trim();
            match shell::shape(line) {
                Shape::Plain(words) if words.first().is_none_or(String::is_empty) => Err(empty()),
                Shape::Unclosed(opener) => Err(Fault::new(format!("a {opener} is never closed"))),
                _ => Ok(Command::Line(line.into())),
            }
        }
        _ => Err(value::mismatch(value, "text or a list")),
    }
}

/// An empty text, or `false` without quotes, undoes what `[defaults]` has set.
pub(super) fn optional(value: &Value) -> Result<Option<Command>, Fault> {
    match value.get_ref() {
        DeValue::Boolean(false) => Ok(None),
        DeValue::String(text) if text.is_empty() => Ok(None),
        _ => parse(value).map(Some),
    }
}

/// Whether a shell would take `word` as a program's name and nothing else.
pub(super) fn is_plain_word(word: &str) -> bool {
    matches!(shell::shape(word), Shape::Plain(words) if words == [word])
}

impl Command {
    /// What to execute. Never empty.
    pub fn argv(&self) -> Vec<String> {
        let line = match self {
            Command::Argv(argv) => return argv.split('\0').map(str::to_owned).collect(),
            Command::Line(line) => line,
        };
        let script = match shell::shape(line) {
            Shape::Plain(words) => return words,
            Shape::Simple { program_at, .. } => {
                format!("{}exec {}", &line[..program_at], &line[program_at..])
            }
            Shape::Compound | Shape::Unclosed(_) => line.to_string(),
        };
        vec![SHELL.to_owned(), "-c".to_owned(), script]
    }

    /// Whether zso runs it through a shell.
    pub fn uses_shell(&self) -> bool {
        matches!(self, Command::Line(line) if !matches!(shell::shape(line), Shape::Plain(_)))
    }

    /// The program that will be looked up, as far as that is known without running a shell.
    pub(super) fn program(&self) -> String {
        if let Command::Line(line) = self
            && let Shape::Simple {
                program: Some(program),
                ..
            } = shell::shape(line)
        {
            return program;
        }
        self.argv().swap_remove(0)
    }
}

/// As one would type it in a shell.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Command::Line(line) => f.write_str(line),
            Command::Argv(argv) => {
                let quoted = |word| shlex::try_quote(word).unwrap_or(Cow::Borrowed(word));
                let words: Vec<_> = argv.split('\0').map(quoted).collect();
                f.write_str(&words.join(" "))
            }
        }
    }
}

/// The paths that `execvp` would try for `program`, in order, given the value of `PATH`.
/// Relative ones start at the app's `dir`. Does no I/O.
pub fn program_paths(program: &str, path_var: Option<&OsStr>) -> Vec<PathBuf> {
    if program.contains('/') {
        return vec![program.into()];
    }
    let folders = std::env::split_paths(path_var.unwrap_or(DEFAULT_PATH.as_ref()));
    folders.map(|folder| folder.join(program)).collect()
}
