//! The files of one configuration: the main one and those that `include` brings in. Each is read
//! once, an included one only if it is this user's or root's, and all together are bounded.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::unistd::geteuid;
use toml::de::DeValue;

use super::error::{Error, Fault};
use super::file::{MEGABYTE, Opened, unreadable};
use super::pattern::{Budget, Pattern};
use super::value::Value;

const MAX_SIZE: usize = 16 * MEGABYTE;
const MAX_SIZE_OF_ALL: usize = 64 * MEGABYTE;
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 8;

pub(super) struct Source {
    path: PathBuf,
    pub text: String,
    /// Where its relative paths start.
    pub base: PathBuf,
    depth: usize,
}

impl Source {
    pub fn of_text(text: String) -> Source {
        Source {
            path: PathBuf::new(),
            text,
            base: "/".into(),
            depth: 0,
        }
    }

    pub fn is_included(&self) -> bool {
        self.depth > 0
    }

    pub fn error(&self, fault: Fault) -> Error {
        fault.in_file(&self.path, self.text.as_bytes())
    }

    /// Such as `zso.toml:7`.
    pub fn place(&self, offset: usize) -> String {
        super::error::place(&self.path, self.text.as_bytes(), Some(offset))
    }
}

/// The value of `include`: one pattern or a list.
pub(super) fn patterns(value: &Value, base: &Path) -> Result<Vec<Pattern>, Fault> {
    let items = match value.get_ref() {
        DeValue::Array(items) => items,
        _ => std::slice::from_ref(value),
    };
    let pattern = |item: &Value| {
        Pattern::parse(item, base).map_err(|fault| {
            (fault.about("bad include").at(item.span().start))
                .hint("give a pattern such as \"apps/*.toml\", or a list of them")
        })
    };
    items.iter().map(pattern).collect()
}

#[derive(Default)]
pub(super) struct Files {
    /// By device and inode.
    seen: HashSet<(u64, u64)>,
    bytes: usize,
    names: Budget,
}

impl Files {
    pub fn main(&mut self, path: &Path) -> Result<Rc<Source>, Error> {
        let file = Opened::new(path).map_err(|fault| fault.in_file(path, &[]))?;
        self.is_new(&file.metadata);
        self.read(file, path, folder(path), 0)
    }

    /// The matches of `parent`'s patterns that have not been read yet.
    pub fn included(
        &mut self,
        parent: &Source,
        patterns: &[Pattern],
    ) -> Result<Vec<Rc<Source>>, Error> {
        let mut sources = Vec::new();
        for pattern in patterns {
            let blame = |fault: Fault| parent.error(fault.at(pattern.offset));
            let paths = pattern.matches(&mut self.names);
            for path in paths.map_err(|fault| blame(fault.about("bad include")))? {
                let subject = format!("cannot include {}", path.display());
                let refuse = |fault: Fault| blame(fault.about(&subject));
                if let Some((file, base)) = self.admit(&path, parent).map_err(refuse)? {
                    sources.push(self.read(file, &path, base, parent.depth + 1)?);
                }
            }
        }
        Ok(sources)
    }

    /// The file and its base, unless it has been read.
    fn admit(&mut self, path: &Path, parent: &Source) -> Result<Option<(Opened, PathBuf)>, Fault> {
        if path.is_dir() {
            return Err(Fault::new("it is a folder")
                .hint("name the files, as in \"apps/*.toml\" or \"apps/*/zso.toml\""));
        }
        let file = Opened::new(path)?;
        if !self.is_new(&file.metadata) {
            return Ok(None);
        }
        check_owner("it", &file.metadata)?;
        let too_much = if self.seen.len() > MAX_FILES {
            Some(format!("there are more than {MAX_FILES} files"))
        } else if parent.depth == MAX_DEPTH {
            Some(format!(
                "files include each other more than {MAX_DEPTH} deep"
            ))
        } else if self.bytes as u64 + file.metadata.len() > MAX_SIZE_OF_ALL as u64 {
            let limit = MAX_SIZE_OF_ALL / MEGABYTE;
            Some(format!("all files together are larger than {limit} MiB"))
        } else {
            None
        };
        if let Some(cause) = too_much {
            return Err(Fault::new(cause));
        }

        let entry = path.symlink_metadata().map_err(unreadable)?;
        if !entry.is_symlink() {
            return Ok(Some((file, folder(path))));
        }
        check_owner("the symlink", &entry)?;
        let target = path.canonicalize().map_err(unreadable)?;
        Ok(Some((file, folder(&target))))
    }

    fn is_new(&mut self, file: &Metadata) -> bool {
        self.seen.insert((file.dev(), file.ino()))
    }

    fn read(
        &mut self,
        file: Opened,
        path: &Path,
        base: PathBuf,
        depth: usize,
    ) -> Result<Rc<Source>, Error> {
        let text = file.text(path, MAX_SIZE)?;
        self.bytes += text.len();
        Ok(Rc::new(Source {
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
fn check_owner(subject: &str, file: &Metadata) -> Result<(), Fault> {
    let owner = file.uid();
    if owner == 0 || owner == geteuid().as_raw() {
        return Ok(());
    }
    Err(
        Fault::new(format!("{subject} belongs to another user (uid {owner})"))
            .hint("an included file must belong to the user who runs zso, or to root"),
    )
}
