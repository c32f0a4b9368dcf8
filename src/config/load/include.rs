//! Opens the main file and those that `include` names. Each is read once. An included file must
//! belong to this user or to root. The number, size and depth of the files are limited.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::unistd::geteuid;

use super::pattern::Pattern;
use crate::config::error::{Diagnostic, Error, location};
use crate::config::file::{MEGABYTE, RegularFile, unreadable};

const MAX_SIZE: usize = 16 * MEGABYTE;
const MAX_SIZE_OF_ALL: usize = 64 * MEGABYTE;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 8;

pub struct ConfigFile {
    path: PathBuf,
    pub text: String,
    /// Where its relative paths start.
    pub base: PathBuf,
    depth: usize,
}

impl ConfigFile {
    pub fn of_text(text: String) -> ConfigFile {
        ConfigFile {
            path: PathBuf::new(),
            text,
            base: "/".into(),
            depth: 0,
        }
    }

    pub fn is_included(&self) -> bool {
        self.depth > 0
    }

    pub fn error(&self, error: Diagnostic) -> Error {
        error.in_file(&self.path, self.text.as_bytes())
    }

    /// Such as `zso.toml:7`.
    pub fn place(&self, offset: usize) -> String {
        location(&self.path, self.text.as_bytes(), Some(offset))
    }
}

#[derive(Default)]
pub struct FileSet {
    /// By device and inode.
    seen: HashSet<(u64, u64)>,
    bytes: usize,
    /// How many names the patterns have looked at.
    names: usize,
}

impl FileSet {
    pub fn main(&mut self, path: &Path) -> Result<Rc<ConfigFile>, Error> {
        let file = RegularFile::new(path).map_err(|error| error.in_file(path, &[]))?;
        self.mark_seen(&file.metadata);
        // An app's folder must not change under it when a link is pointed at another release.
        let base = folder(path).canonicalize().unwrap_or_else(|_| folder(path));
        self.read(file, path, base, 0)
    }

    /// The matches of `parent`'s patterns that have not been read yet.
    pub fn included(
        &mut self,
        parent: &ConfigFile,
        patterns: &[Pattern],
    ) -> Result<Vec<Rc<ConfigFile>>, Error> {
        let mut sources = Vec::new();
        for pattern in patterns {
            let at_pattern = |error: Diagnostic| parent.error(error.at(pattern.offset));
            let paths = pattern.matches(&mut self.names);
            for path in paths.map_err(|error| at_pattern(error.context("bad include")))? {
                let subject = format!("cannot include {}", path.display());
                let refuse = |error: Diagnostic| at_pattern(error.context(&subject));
                if let Some((file, base)) = self.open_included(&path, parent).map_err(refuse)? {
                    sources.push(self.read(file, &path, base, parent.depth + 1)?);
                }
            }
        }
        Ok(sources)
    }

    /// The file and its base, unless it has been read.
    fn open_included(
        &mut self,
        path: &Path,
        parent: &ConfigFile,
    ) -> Result<Option<(RegularFile, PathBuf)>, Diagnostic> {
        if path.is_dir() {
            return Err(Diagnostic::new("it is a folder")
                .hint("name the files, as in \"apps/*.toml\" or \"apps/*/zso.toml\""));
        }
        let file = RegularFile::new(path)?;
        if !self.mark_seen(&file.metadata) {
            return Ok(None);
        }
        check_owner("it", &file.metadata)?;
        if self.seen.len() > MAX_FILES {
            let cause = format!("there are more than {MAX_FILES} files");
            return Err(Diagnostic::new(cause));
        }
        if parent.depth == MAX_DEPTH {
            let cause = format!("files include each other more than {MAX_DEPTH} deep");
            return Err(Diagnostic::new(cause));
        }
        if self.bytes as u64 + file.metadata.len() > MAX_SIZE_OF_ALL as u64 {
            let limit = MAX_SIZE_OF_ALL / MEGABYTE;
            let cause = format!("all files together are larger than {limit} MiB");
            return Err(Diagnostic::new(cause));
        }

        let entry = path.symlink_metadata().map_err(unreadable)?;
        if !entry.is_symlink() {
            return Ok(Some((file, folder(path))));
        }
        check_owner("the symlink", &entry)?;
        let target = path.canonicalize().map_err(unreadable)?;
        Ok(Some((file, folder(&target))))
    }

    fn mark_seen(&mut self, file: &Metadata) -> bool {
        self.seen.insert((file.dev(), file.ino()))
    }

    fn read(
        &mut self,
        file: RegularFile,
        path: &Path,
        base: PathBuf,
        depth: usize,
    ) -> Result<Rc<ConfigFile>, Error> {
        let text = file.text(path, MAX_SIZE)?;
        self.bytes += text.len();
        Ok(Rc::new(ConfigFile {
            path: path.to_owned(),
            text,
            base,
            depth,
        }))
    }
}

fn folder(file: &Path) -> PathBuf {
    file.parent().unwrap_or(file).to_owned()
}

/// Whoever wrote the file chooses what zso's user runs.
fn check_owner(subject: &str, file: &Metadata) -> Result<(), Diagnostic> {
    let owner = file.uid();
    if owner == 0 || owner == geteuid().as_raw() {
        return Ok(());
    }
    let cause = format!("{subject} belongs to another user (uid {owner})");
    let hint = "an included file must belong to the user who runs zso, or to root";
    Err(Diagnostic::new(cause).hint(hint))
}
