//! Reads a project's files, each bounded in size. A file that gives the command must be readable.
//! One that only hints at a port counts as empty if it is not.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::cli::{Error, Result};
use crate::config;

const MAX_SIZE: usize = 4 << 20;
pub const MAX_SOURCES: usize = 200;

pub fn read(path: &Path) -> Result<String> {
    Ok(config::read_text(path, MAX_SIZE)?)
}

pub fn glance(path: &Path) -> String {
    read(path).unwrap_or_default()
}

/// In alphabetical order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = (entries.flat_map(|entry| entry.file_name().into_string())).collect();
    names.sort();
    names
}

/// The source files of one language in `folder`, without its tests.
pub fn texts_in(folder: &Path, extension: &str) -> Vec<(PathBuf, String)> {
    let (source, test) = (format!(".{extension}"), format!("_test.{extension}"));
    let names = names_in(folder).into_iter();
    let names = names.filter(|name| name.ends_with(&source) && !name.ends_with(&test));
    let paths = names.take(MAX_SOURCES).map(|name| folder.join(name));
    paths.map(|path| (path.clone(), glance(&path))).collect()
}

pub fn package_json(dir: &Path) -> Result<Option<Value>> {
    let path = dir.join("package.json");
    if !path.exists() {
        return Ok(None);
    }
    serde_json::from_str(&read(&path)?)
        .map_err(|error| Error::Usage(format!("package.json is not valid JSON: {error}")))
}

/// A zip archive ends with the names of its files, which are not compressed.
pub fn is_spring_boot(jar: &Path) -> bool {
    let mut names = Vec::new();
    let read = |mut file: File| {
        let start = file.metadata()?.len().saturating_sub(MAX_SIZE as u64);
        file.seek(SeekFrom::Start(start))?;
        file.read_to_end(&mut names)
    };
    jar.is_file()
        && File::open(jar).and_then(read).is_ok()
        && memchr::memmem::find(&names, b"BOOT-INF/").is_some()
}
