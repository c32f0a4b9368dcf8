//! Finds the files that a pattern of `include` matches.
//!
//! The `glob` crate parses and matches each part of a pattern. Its directory walk is not used,
//! because that follows symlinks under `**`, cannot be limited, and panics on a name that is not
//! UTF-8 when it skips hidden names.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::config::error::{Diagnostic, quoted};
use crate::config::parse::value::{self, Value};

/// For all patterns together, so that a huge tree or a loop of symlinks soon gives an error.
const MAX_NAMES: usize = 1_000_000;

const SKIP_HIDDEN: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: false,
    require_literal_leading_dot: true,
};

pub struct Pattern {
    /// The file's folder or the home directory, in which no character is a wildcard.
    start: PathBuf,
    /// The parts between slashes.
    parts: Vec<glob::Pattern>,
    pub offset: usize,
}

/// The value of `include`: one pattern or a list.
pub fn parse_all(value: &Value, base: &Path) -> Result<Vec<Pattern>, Diagnostic> {
    let pattern = |item: &Value| {
        Pattern::parse(item, base).map_err(|error| {
            (error.context("bad include").at(item.span().start))
                .hint("give a pattern such as \"apps/*.toml\", or a list of them")
        })
    };
    value::items(value).iter().map(pattern).collect()
}

impl Pattern {
    fn parse(value: &Value, base: &Path) -> Result<Pattern, Diagnostic> {
        let text = value::text(value)?;
        let whole = value::path(&text)?;
        let (start, typed) = match text.strip_prefix('~') {
            Some(rest) => (value::path("~")?, Path::new(rest.trim_start_matches('/'))),
            None => (base.to_owned(), whole.as_path()),
        };
        let mut parts = (typed.iter().filter(|&part| part != "."))
            .map(|part| glob::Pattern::new(&part.to_string_lossy()))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| Diagnostic::new(format!("{}: {}", quoted(&text), error.msg)))?;
        if parts.last().is_some_and(is_recursive) {
            let hint = "end it with the files, as in \"apps/**/*.toml\"";
            return Err(Diagnostic::bad_value(&text, "names only folders").hint(hint));
        }
        parts.dedup_by(|a, b| is_recursive(a) && is_recursive(b));
        let offset = value.span().start;
        Ok(Pattern {
            start,
            parts,
            offset,
        })
    }

    /// In alphabetical order. A path with no wildcard is a match even if it does not exist.
    /// Adds the number of names that it looks at to `names`.
    pub fn matches(&self, names: &mut usize) -> Result<Vec<PathBuf>, Diagnostic> {
        let mut found = Vec::new();
        // A path, the parts that are left, and whether it was reached with no wildcard.
        let mut pending = VecDeque::from([(self.start.clone(), &self.parts[..], true)]);
        while let Some((path, parts, is_literal)) = pending.pop_front() {
            let Some((part, rest)) = parts.split_first() else {
                if is_literal
                    || !path
                        .symlink_metadata()
                        .is_err_and(|e| is_no_match(&e, false))
                {
                    found.push(path);
                }
                continue;
            };
            count(names)?;
            if !part.as_str().contains(['*', '?', '[']) {
                pending.push_back((path.join(part.as_str()), rest, is_literal));
                continue;
            }
            if is_recursive(part) {
                pending.push_back((path.clone(), rest, false));
            }
            let unreadable = |e| Diagnostic::new(format!("cannot list {}: {e}", path.display()));
            let entries = match fs::read_dir(&path) {
                Err(error) if is_no_match(&error, is_literal) => continue,
                entries => entries.map_err(unreadable)?,
            };
            for entry in entries {
                count(names)?;
                let entry = entry.map_err(unreadable)?;
                let fits = part.matches_with(&entry.file_name().to_string_lossy(), SKIP_HIDDEN);
                if fits && !is_recursive(part) {
                    pending.push_back((entry.path(), rest, false));
                } else if fits && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push_back((entry.path(), parts, false));
                }
            }
        }
        found.sort();
        Ok(found)
    }
}

fn is_recursive(part: &glob::Pattern) -> bool {
    part.as_str() == "**"
}

fn count(names: &mut usize) -> Result<(), Diagnostic> {
    *names += 1;
    if *names > MAX_NAMES {
        let cause = format!("the patterns look at more than {MAX_NAMES} names");
        return Err(Diagnostic::new(cause).hint("name the folders more closely"));
    }
    Ok(())
}

/// A wildcard skips a folder that zso may not enter, such as lost+found. Any other error must
/// not look like an empty folder, or a reload would remove that folder's apps.
fn is_no_match(error: &io::Error, is_literal: bool) -> bool {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => true,
        ErrorKind::PermissionDenied => !is_literal,
        _ => false,
    }
}
