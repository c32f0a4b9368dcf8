//! Reads a file that a user wrote. Never blocks on a FIFO or a device, and never holds
//! more than the limit. The text comes back with no BOM and with LF line ends.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::unistd::geteuid;

use super::error::{Diagnostic, Error};

pub const MEGABYTE: usize = 1 << 20;

pub fn read_text(path: &Path, limit: usize) -> Result<String, Error> {
    let file = RegularFile::new(path).map_err(|error| error.in_file(path, &[]))?;
    file.text(path, limit)
}

/// For a file that is not text.
pub fn read_file(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    let bytes = RegularFile::new(path).and_then(|file| file.bytes(limit));
    bytes.map_err(|error| error.in_file(path, &[]))
}

/// A regular file, with the metadata of the very file that will be read.
pub struct RegularFile {
    file: File,
    pub metadata: Metadata,
}

impl RegularFile {
    pub fn new(path: &Path) -> Result<RegularFile, Diagnostic> {
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(path)
            .map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(Diagnostic::new("not a regular file"));
        }
        if metadata.mode() & 0o002 != 0 && geteuid().is_root() {
            let cause = "the file is world-writable, so any user could run commands as root";
            return Err(Diagnostic::new(cause).hint("take that away with chmod o-w"));
        }
        Ok(RegularFile { file, metadata })
    }

    /// `path` is for messages.
    pub fn text(self, path: &Path, limit: usize) -> Result<String, Error> {
        let bytes = self
            .bytes(limit)
            .map_err(|error| error.in_file(path, &[]))?;
        match str::from_utf8(&bytes) {
            Ok(text) => Ok(text
                .trim_start_matches('\u{feff}')
                .replace("\r\n", "\n")
                .replace('\r', "\n")),
            Err(error) => Err(Diagnostic::new("the text is not UTF-8")
                .hint("save the file as UTF-8")
                .at(error.valid_up_to())
                .in_file(path, &bytes)),
        }
    }

    fn bytes(self, limit: usize) -> Result<Vec<u8>, Diagnostic> {
        let too_large =
            || Diagnostic::new(format!("the file is larger than {} MiB", limit / MEGABYTE));
        if self.metadata.len() > limit as u64 {
            return Err(too_large());
        }
        // The file may grow while it is read.
        let mut bytes = Vec::with_capacity(self.metadata.len() as usize + 1);
        let mut file = self.file.take(limit as u64 + 1);
        file.read_to_end(&mut bytes).map_err(unreadable)?;
        if bytes.len() > limit {
            return Err(too_large());
        }
        Ok(bytes)
    }
}

pub fn unreadable(error: io::Error) -> Diagnostic {
    Diagnostic::new(format!("cannot read the file: {error}"))
}
