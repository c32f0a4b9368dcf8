//! Errors in a file or a flag: the location, the cause and a hint.
//!
//! Parsers return a `Diagnostic` with a byte offset. The loader turns it into an `Error` with a
//! file name and a line number, so lines are counted only when a file is bad.

use std::fmt;
use std::path::Path;

/// Displays as `zso.toml:7: cause`, with any hint indented on a second line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

#[derive(Debug)]
pub struct Diagnostic {
    offset: Option<usize>,
    cause: String,
    hint: Option<String>,
}

impl Diagnostic {
    pub fn new(cause: impl Into<String>) -> Diagnostic {
        Diagnostic {
            offset: None,
            cause: cause.into(),
            hint: None,
        }
    }

    /// Such as `"abc" is not a duration`.
    pub fn bad_value(text: &str, cause: &str) -> Diagnostic {
        Diagnostic::new(format!("{} {cause}", quoted(text)))
    }

    /// Keeps an earlier offset, because that of the innermost parser is the most precise.
    pub fn at(mut self, offset: usize) -> Diagnostic {
        self.offset.get_or_insert(offset);
        self
    }

    /// Keeps an earlier hint, for the same reason.
    pub fn hint(mut self, hint: impl Into<String>) -> Diagnostic {
        self.hint.get_or_insert_with(|| hint.into());
        self
    }

    /// Puts `subject` in front of the cause.
    pub fn context(mut self, subject: impl fmt::Display) -> Diagnostic {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }

    pub fn in_file(self, path: &Path, content: &[u8]) -> Error {
        let location = location(path, content, self.offset);
        self.in_place(location)
    }

    /// `place` is a file and line, or a flag.
    pub fn in_place(self, place: impl fmt::Display) -> Error {
        let hint = self
            .hint
            .map_or(String::new(), |hint| format!("\n  {hint}"));
        Error(format!("{place}: {}{hint}", self.cause))
    }
}

/// Such as `zso.toml:7`.
pub fn location(path: &Path, content: &[u8], offset: Option<usize>) -> String {
    let path = shortened(path).display();
    match offset {
        Some(offset) => {
            let breaks = content.iter().take(offset).filter(|&&byte| byte == b'\n');
            format!("{path}:{}", breaks.count() + 1)
        }
        None => path.to_string(),
    }
}

/// The user's text for a message: quoted, with control characters escaped, and cut if long.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn shortened(path: &Path) -> &Path {
    std::env::current_dir()
        .ok()
        // Everything is below "/", where a path reads better whole.
        .filter(|here| here.parent().is_some())
        .and_then(|here| path.strip_prefix(here).ok())
        .filter(|below| !below.as_os_str().is_empty())
        .unwrap_or(path)
}
