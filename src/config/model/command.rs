//! Turns `command` into the arguments to execute. A line means what it means in a shell. Where
//! possible the server is the instance's first process, so that `LISTEN_PID` is its own pid.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use super::shell::{self, LineType};

const SHELL: &str = "/bin/sh";

/// For an environment with no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum CommandLine {
    /// The exact argv, never empty, with a NUL between its words.
    Argv(Box<str>),
    /// What one would type in a shell.
    Line(Box<str>),
}

impl CommandLine {
    /// What to execute. Never empty.
    pub fn argv(&self) -> Vec<String> {
        let line = match self {
            CommandLine::Argv(argv) => return argv.split('\0').map(str::to_owned).collect(),
            CommandLine::Line(line) => line,
        };
        let script = match shell::classify(line) {
            LineType::Plain(words) => return words,
            LineType::Simple { program_at, .. } => {
                format!("{}exec {}", &line[..program_at], &line[program_at..])
            }
            LineType::Compound | LineType::Unclosed(_) => line.to_string(),
        };
        vec![SHELL.to_owned(), "-c".to_owned(), script]
    }

    /// Whether zso runs it through a shell.
    pub fn uses_shell(&self) -> bool {
        matches!(self, CommandLine::Line(line) if !matches!(shell::classify(line), LineType::Plain(_)))
    }

    /// The program that will be looked up, as far as that is known without running a shell.
    pub fn program(&self) -> String {
        if let CommandLine::Line(line) = self
            && let LineType::Simple {
                program: Some(program),
                ..
            } = shell::classify(line)
        {
            return program;
        }
        self.argv().swap_remove(0)
    }
}

/// As one would type it in a shell.
impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CommandLine::Line(line) => f.write_str(line),
            CommandLine::Argv(argv) => {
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
