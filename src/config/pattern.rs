//! Finds the files that a pattern of `include` matches. All patterns share one budget of names
//! to look at, so a huge tree or a circle of symlinks ends in a refusal, and soon.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use glob::MatchOptions;

use super::error::{Fault, quoted};
use super::value::{self, Value};

const MAX_NAMES: usize = 1_000_000;

/// What one part of a pattern, between two slashes, stands for.
enum Step {
    Name(PathBuf),
    Wildcard(glob::Pattern),
    AnyDepth,
}

pub(super) struct Pattern {
    start: PathBuf,
    steps: Vec<Step>,
    pub offset: usize,
}

/// The names looked at so far.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Pattern {
    /// Only what was typed can be a wildcard, not a character in `base` or in the home directory.
    pub fn parse(value: &Value, base: &Path) -> Result<Pattern, Fault> {
        let text = value::text(value)?;
        let whole = value::path(&text)?;
        let (start, typed) = match text.strip_prefix('~') {
            Some(rest) => (value::path("~")?, Path::new(rest.trim_start_matches('/'))),
            None => (base.to_owned(), whole.as_path()),
        };
        let step = |part: &OsStr| match part.to_str().unwrap_or_default() {
            "**" => Ok(Step::AnyDepth),
            part if part.contains(['*', '?', '[']) => glob::Pattern::new(part)
                .map(Step::Wildcard)
                .map_err(|error| Fault::new(format!("{}: {}", quoted(&text), error.msg))),
            _ => Ok(Step::Name(part.into())),
        };
        let steps = typed.iter().filter(|&part| part != ".").map(step);
        let mut steps = steps.collect::<Result<Vec<_>, _>>()?;
        if let Some(Step::AnyDepth) = steps.last() {
            return Err(Fault::new(format!("{} names only folders", quoted(&text)))
                .hint("end it with the files, as in \"apps/**/*.toml\""));
        }
        steps.dedup_by(|a, b| matches!((a, b), (Step::AnyDepth, Step::AnyDepth)));
        let offset = value.span().start;
        Ok(Pattern {
            start,
            steps,
            offset,
        })
    }

    /// In alphabetical order. A plain path is its own match, whether or not it exists.
    pub fn matches(&self, budget: &mut Budget) -> Result<Vec<PathBuf>, Fault> {
        let mut paths = vec![self.start.clone()];
        let mut is_plain = true;
        for step in &self.steps {
            let mut next = Vec::new();
            for path in paths {
                budget.spend()?;
                match step {
                    Step::Name(name) => next.push(path.join(name)),
                    Step::Wildcard(pattern) => {
                        let fits = |entry: &fs::DirEntry| {
                            let options = MatchOptions {
                                require_literal_leading_dot: true,
                                ..MatchOptions::new()
                            };
                            pattern.matches_with(&entry.file_name().to_string_lossy(), options)
                        };
                        next.extend(list(&path, is_plain, budget, fits)?);
                    }
                    Step::AnyDepth => {
                        let mut pending = list(&path, is_plain, budget, is_open_folder)?;
                        next.push(path);
                        while let Some(folder) = pending.pop() {
                            pending.extend(list(&folder, false, budget, is_open_folder)?);
                            next.push(folder);
                        }
                    }
                }
            }
            is_plain &= matches!(step, Step::Name(_));
            paths = next;
        }
        paths.retain(|path| {
            is_plain
                || !path
                    .symlink_metadata()
                    .is_err_and(|e| is_no_match(&e, false))
        });
        paths.sort();
        Ok(paths)
    }
}

impl Budget {
    fn spend(&mut self) -> Result<(), Fault> {
        self.0 += 1;
        if self.0 <= MAX_NAMES {
            return Ok(());
        }
        Err(
            Fault::new(format!("the patterns look at more than {MAX_NAMES} names"))
                .hint("name the folders more closely"),
        )
    }
}

fn is_open_folder(entry: &fs::DirEntry) -> bool {
    let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
    !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// A closed folder that a wildcard came upon, such as lost+found, is nobody's mistake. Any other
/// failure must not pass for an empty folder, or a reload would remove its apps.
fn is_no_match(error: &io::Error, was_named: bool) -> bool {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => true,
        ErrorKind::PermissionDenied => !was_named,
        _ => false,
    }
}

fn list(
    folder: &Path,
    was_named: bool,
    budget: &mut Budget,
    fits: impl Fn(&fs::DirEntry) -> bool,
) -> Result<Vec<PathBuf>, Fault> {
    let unreadable = |error| Fault::new(format!("cannot list {}: {error}", folder.display()));
    let entries = match fs::read_dir(folder) {
        Err(error) if is_no_match(&error, was_named) => return Ok(Vec::new()),
        entries => entries.map_err(unreadable)?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        budget.spend()?;
        let entry = entry.map_err(unreadable)?;
        if fits(&entry) {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}
