//! The files of an import, and places in them. Size, number and depth of includes are bounded.

use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::config::error::{Error, Fault};
use crate::config::file::{self, MEGABYTE};

/// Of one file, and of all the files of an import together.
const MAX_SIZE: usize = 16 * MEGABYTE;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 16;

#[derive(Debug, Clone)]
pub struct Place {
    file: Rc<Path>,
    line: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

impl Place {
    pub fn whole(file: &Path) -> Place {
        let file = file.into();
        Place { file, line: None }
    }

    pub fn blame(&self, fault: Fault) -> Error {
        fault.in_place(self.to_string())
    }

    pub fn error(&self, cause: impl Into<String>) -> Error {
        self.blame(Fault::new(cause))
    }
}

pub struct Source {
    pub path: Rc<Path>,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Source, Error> {
        // With CR alone for line ends, a comment would swallow the rest of the file.
        let text = file::read_text(path, MAX_SIZE)?;
        let path = path.into();
        Ok(Source { path, text })
    }

    pub fn place(&self, line: usize) -> Place {
        let (file, line) = (self.path.clone(), Some(line));
        Place { file, line }
    }

    /// Those that are neither blank nor comments, with their indentation.
    pub fn lines(&self) -> impl Iterator<Item = (Place, &str)> {
        (1..)
            .zip(self.text.lines())
            .filter(|(_, line)| !matches!(line.trim_start().chars().next(), None | Some('#')))
            .map(|(number, line)| (self.place(number), line))
    }

    /// A path that this file names.
    pub fn beside(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(&self.path).join(path)
    }
}

#[derive(Default)]
pub struct Reader {
    /// The chain of includes that is being read, with symlinks resolved.
    open: Vec<PathBuf>,
    files: usize,
    bytes: usize,
}

impl Reader {
    /// Reads a file, which counts as open until the `include` that it came from ends.
    pub fn read(&mut self, path: &Path) -> Result<Source, Error> {
        let source = Source::read(path)?;
        self.open.push(real(path));
        self.bytes += source.text.len();
        Ok(source)
    }

    /// Counts a file or folder that is about to be looked at.
    pub fn count(&mut self, from: &Place) -> Result<(), Error> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(from.error(format!("more than {MAX_FILES} files are included")));
        }
        Ok(())
    }

    pub fn include(
        &mut self,
        path: &Path,
        from: &Place,
        parse: impl FnOnce(&Source, &mut Reader) -> Result<(), Error>,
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
