//! What is wrong with a file or a flag: the place, the cause and the way out.
//!
//! Parsers report a `Fault` at a byte offset. Only the one that ends the load is given a
//! line number, so a good file never pays for counting lines.

use std::fmt;
use std::path::Path;

/// Displays as `zso.toml:7: cause`, with any hint indented on a second line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    place: String,
    cause: String,
    hint: Option<String>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.cause)?;
        match &self.hint {
            Some(hint) => write!(f, "\n  {hint}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

#[derive(Debug)]
pub(super) struct Fault {
    offset: Option<usize>,
    cause: String,
    hint: Option<String>,
}

impl Fault {
    pub fn new(cause: impl Into<String>) -> Fault {
        Fault {
            offset: None,
            cause: cause.into(),
            hint: None,
        }
    }

    /// The first offset stays: it comes from the innermost parser, which knows best.
    pub fn at(mut self, offset: usize) -> Fault {
        self.offset.get_or_insert(offset);
        self
    }

    /// The first hint stays, as the first offset does.
    pub fn hint(mut self, hint: impl Into<String>) -> Fault {
        self.hint.get_or_insert_with(|| hint.into());
        self
    }

    /// Puts `subject` in front of the cause.
    pub fn about(mut self, subject: impl fmt::Display) -> Fault {
        self.cause = format!("{subject}: {}", self.cause);
        self
    }

    pub fn in_file(self, path: &Path, content: &[u8]) -> Error {
        let place = place(path, content, self.offset);
        self.in_place(place)
    }

    pub fn in_place(self, place: impl Into<String>) -> Error {
        Error {
            place: place.into(),
            cause: self.cause,
            hint: self.hint,
        }
    }
}

pub(super) fn place(path: &Path, content: &[u8], offset: Option<usize>) -> String {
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
pub(super) fn quoted(text: &str) -> String {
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
