//! Reads the files to import. Their size, number and depth of includes are limited.

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::config::{Diagnostic, Error, MEGABYTE, read_text};

/// Of one file, and of all the files of an import together.
const MAX_SIZE: usize = 16 * MEGABYTE;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 16;

#[derive(Debug, Clone)]
pub struct Location {
    file: Rc<Path>,
    line: Option<usize>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

impl Location {
    pub fn whole(file: &Path) -> Location {
        let file = file.into();
        Location { file, line: None }
    }

    pub fn locate(&self, error: Diagnostic) -> Error {
        error.in_place(self)
    }

    pub fn error(&self, cause: impl Into<String>) -> Error {
        self.locate(Diagnostic::new(cause))
    }
}

pub struct InputFile {
    pub path: Rc<Path>,
    pub text: String,
}

impl InputFile {
    pub fn read(path: &Path) -> Result<InputFile, Error> {
        let text = read_text(path, MAX_SIZE)?;
        let path = path.into();
        Ok(InputFile { path, text })
    }

    pub fn place(&self, line: usize) -> Location {
        let (file, line) = (self.path.clone(), Some(line));
        Location { file, line }
    }

    /// Those that are neither blank nor comments, with their indentation.
    pub fn lines(&self) -> impl Iterator<Item = (Location, &str)> {
        (1..)
            .zip(self.text.lines())
            .filter(|(_, line)| !matches!(line.trim_start().chars().next(), None | Some('#')))
            .map(|(number, line)| (self.place(number), line))
    }

    /// A path that this file names.
    pub fn resolve(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(&self.path).join(path)
    }
}

#[derive(Default)]
pub struct IncludeStack {
    /// The chain of includes that is being read, with symlinks resolved.
    open: Vec<PathBuf>,
    files: usize,
    bytes: usize,
}

impl IncludeStack {
    /// Reads a file, which counts as open until the `include` that it came from ends.
    pub fn read(&mut self, path: &Path) -> Result<InputFile, Error> {
        let source = InputFile::read(path)?;
        self.open.push(real(path));
        self.bytes += source.text.len();
        Ok(source)
    }

    /// Counts a file or folder that is about to be looked at.
    pub fn count(&mut self, from: &Location) -> Result<(), Error> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(from.error(format!("more than {MAX_FILES} files are included")));
        }
        Ok(())
    }

    pub fn include(
        &mut self,
        path: &Path,
        from: &Location,
        parse: impl FnOnce(&InputFile, &mut IncludeStack) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.count(from)?;
        if self.open.contains(&real(path)) {
            return Err(from.error(format!("{} includes itself", path.display())));
        }
        if self.open.len() > MAX_DEPTH {
            return Err(from.error(format!("includes are nested more than {MAX_DEPTH} deep")));
        }
        let source = self.read(path);
        let source = source.map_err(|error| from.error(error.to_string()))?;
        if self.bytes > MAX_SIZE {
            let limit = MAX_SIZE / MEGABYTE;
            return Err(from.error(format!("the files together are larger than {limit} MiB")));
        }
        parse(&source, self)?;
        self.open.pop();
        Ok(())
    }
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
