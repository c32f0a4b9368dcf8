//! The file that the supervisor was started from, and whether another has taken its place.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use crate::sys::inherit::executed_path;

/// It leads to the running program even after that has been deleted.
pub const RUNNING: &str = "/proc/self/exe";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileVersion {
    inode: (u64, u64),
    modified: (i64, i64),
}

impl FileVersion {
    pub fn of(path: &Path) -> Option<FileVersion> {
        fs::metadata(path).ok().map(|file| FileVersion {
            inode: (file.dev(), file.ino()),
            modified: (file.mtime(), file.mtime_nsec()),
        })
    }
}

#[derive(Clone)]
pub struct Program {
    /// With its links unresolved, since an installer may point one at the new version.
    pub path: PathBuf,
    version: Option<FileVersion>,
}

impl Program {
    /// Call it before the working directory changes.
    pub fn find() -> Program {
        let given = executed_path().and_then(|path| path::absolute(path).ok());
        // Such a path is a descriptor of whoever started zso.
        let given = given.filter(|path| !path.starts_with("/proc") && !path.starts_with("/dev/fd"));
        let path = given.or_else(|| std::env::current_exe().ok());
        Program::at(path.unwrap_or(RUNNING.into()), true)
    }

    /// `is_current` is whether this process has just executed that path.
    pub fn at(path: PathBuf, is_current: bool) -> Program {
        let version = FileVersion::of(if is_current { &path } else { RUNNING.as_ref() });
        Program { path, version }
    }

    pub fn is_replaced(&self) -> bool {
        FileVersion::of(&self.path).is_some_and(|found| Some(found) != self.version)
    }
}
