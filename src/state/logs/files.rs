//! Writes the log files. A file holds whole lines only, and stays within its size unless
//! one line is longer; one older file is kept.
//!
//! A file is open only while a batch is written. So idle apps cost no descriptor, and a file
//! that was deleted or moved away is simply made again.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::line::{Origin, count_lines, dropped_line};
use super::queue::{Chunk, Sink};
use crate::state::StateFolder;
use crate::state::folder::stable_hash;

const SUPERVISOR_LOG_SIZE: u64 = 1 << 20;
/// Leaves room for a hash and `.log.1` in a file name's 255 bytes.
const LONGEST_STEM: usize = 230;

pub(super) fn app_path(folder: &StateFolder, app: &str) -> PathBuf {
    if app.len() <= LONGEST_STEM {
        return folder.logs().join(format!("{app}.log"));
    }
    let start: String = app.chars().take(LONGEST_STEM / 4).collect();
    let hash = stable_hash(app.as_bytes());
    folder.logs().join(format!("{start}~{hash:016x}.log"))
}

/// Outside logs/, where an app could have the same name.
pub(super) fn supervisor_path(folder: &StateFolder) -> PathBuf {
    folder.path().join("zso.log")
}

pub(super) fn older_path(path: &Path) -> PathBuf {
    path.with_extension("log.1")
}

pub(super) struct FileSink {
    folder: StateFolder,
    /// Logs whose last write failed: how many lines each lacks, and why.
    gaps: HashMap<Origin, (u64, String)>,
}

impl Sink for FileSink {
    fn write(&mut self, mut batch: Vec<Chunk>) {
        batch.sort_by(|a, b| a.origin.name().cmp(b.origin.name()));
        for chunks in batch.chunk_by(|a, b| a.origin == b.origin) {
            let mut file = None;
            for chunk in chunks {
                let mut rest = &chunk.lines[..];
                if let Err(error) = self.write_chunk(&mut file, chunk, &mut rest) {
                    file = None;
                    self.note_failure(&chunk.origin, chunk.dropped + count_lines(rest), &error);
                }
            }
        }
    }
}

impl FileSink {
    pub fn new(folder: StateFolder) -> FileSink {
        FileSink {
            folder,
            gaps: HashMap::new(),
        }
    }

    /// Leaves in `rest` what could not be written.
    fn write_chunk(
        &mut self,
        file: &mut Option<LogFile>,
        chunk: &Chunk,
        rest: &mut &[u8],
    ) -> io::Result<()> {
        let origin = &chunk.origin;
        let file = match file {
            Some(file) => file,
            None => file.insert(self.open(origin)?),
        };
        let before = file.length;
        let mut notes = Vec::new();
        if let Some((count, cause)) = self.gaps.get(origin) {
            notes.extend(dropped_line(origin, *count, cause));
        }
        if chunk.dropped > 0 {
            notes.extend(dropped_line(origin, chunk.dropped, "the disk was too slow"));
        }
        file.append(&mut &notes[..])?;
        file.append(rest).inspect_err(|_| {
            // The notes alone may fit what is left of a block, again and again.
            if rest.len() == chunk.lines.len() && file.length > before {
                let _ = file.file.set_len(before);
            }
        })?;
        self.gaps.remove(origin);
        Ok(())
    }

    fn open(&self, origin: &Origin) -> io::Result<LogFile> {
        let (path, limit) = match origin {
            Origin::App(name) => (
                app_path(&self.folder, &name.app),
                name.size.map_or(u64::MAX, u64::from),
            ),
            Origin::Supervisor => (supervisor_path(&self.folder), SUPERVISOR_LOG_SIZE),
        };
        match LogFile::open(&path, limit) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.folder.create()?;
                let file = LogFile::open(&path, limit)?;
                let folder = self.folder.path().display();
                log::warn!("the logs in {folder} were deleted; starting new ones");
                Ok(file)
            }
            result => result,
        }
    }

    fn note_failure(&mut self, origin: &Origin, lines: u64, error: &io::Error) {
        // Once for the whole outage. The warning may itself come back here.
        if self.gaps.is_empty() {
            let folder = self.folder.path().display();
            log::warn!("cannot write the logs in {folder}: {error}; dropping lines meanwhile");
        }
        let gap = self.gaps.entry(origin.clone());
        gap.or_insert_with(|| (0, error.to_string())).0 += lines;
    }
}

struct LogFile {
    path: PathBuf,
    file: File,
    length: u64,
    limit: u64,
}

impl LogFile {
    fn open(path: &Path, limit: u64) -> io::Result<LogFile> {
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)?;
        Ok(LogFile {
            path: path.into(),
            length: file.metadata()?.len(),
            file,
            limit,
        })
    }

    /// Leaves in `lines` what could not be written.
    fn append(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        while !lines.is_empty() {
            let room = self.limit.saturating_sub(self.length);
            let fitting = &lines[..room.min(lines.len() as u64) as usize];
            let end = match memchr::memrchr(b'\n', fitting) {
                Some(end) => end,
                None if self.length == 0 => memchr::memchr(b'\n', lines).unwrap_or(lines.len() - 1),
                None => {
                    // ext4 writes a file out at once if it is renamed over another.
                    let older = older_path(&self.path);
                    let _ = fs::remove_file(&older);
                    fs::rename(&self.path, older)?;
                    *self = LogFile::open(&self.path, self.limit)?;
                    continue;
                }
            };
            let (now, later) = lines.split_at(end + 1);
            self.file.write_all(now).inspect_err(|_| {
                // A full disk takes part of a line, which the next line would run into.
                let _ = self.file.set_len(self.length);
            })?;
            self.length += now.len() as u64;
            *lines = later;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;
    use std::os::unix::fs::MetadataExt;

    use super::super::LogName;
    use super::*;

    fn write(files: &mut FileSink, app: &str, size: u64, lines: &str) {
        let name = LogName {
            app: app.into(),
            size: NonZeroU64::new(size),
        };
        files.write(vec![Chunk {
            origin: Origin::App(name),
            dropped: 0,
            lines: lines.into(),
        }]);
    }

    fn read(path: &Path) -> String {
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn a_log_rotates_between_lines_and_keeps_one_older_file() {
        let (_root, folder) = StateFolder::temporary();
        let path = app_path(&folder, "web.v2");
        let mut files = FileSink::new(folder);
        write(&mut files, "web.v2", 10, "one\ntwo\nthree\nfor\nfive\n");
        assert_eq!(read(&older_path(&path)), "three\nfor\n");
        assert_eq!(read(&path), "five\n");
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0);

        write(&mut files, "web.v2", 10, "longer than the limit\nsix\n");
        assert_eq!(read(&older_path(&path)), "longer than the limit\n");
        assert_eq!(read(&path), "six\n");
    }

    #[test]
    fn the_longest_names_have_logs_of_their_own() {
        let (_root, folder) = StateFolder::temporary();
        let mut files = FileSink::new(folder.clone());
        for last in ['𐐁', '𐐂'] {
            let name = format!("{}{last}", "𐐀".repeat(63));
            write(&mut files, &name, 4, "old\nnew\n");
            assert_eq!(read(&app_path(&folder, &name)), "new\n");
        }
        assert_eq!(folder.logs().read_dir().unwrap().count(), 4);
    }

    #[test]
    fn a_deleted_state_folder_is_made_again() {
        let (_root, folder) = StateFolder::temporary();
        let mut files = FileSink::new(folder.clone());
        write(&mut files, "web", 0, "before\n");
        fs::remove_dir_all(folder.path()).unwrap();
        write(&mut files, "web", 0, "after\n");
        assert_eq!(read(&app_path(&folder, "web")), "after\n");
    }

    #[test]
    fn a_log_that_could_not_be_written_says_what_it_lacks() {
        let (_root, folder) = StateFolder::temporary();
        let path = app_path(&folder, "web");
        let mut files = FileSink::new(folder);
        fs::create_dir(&path).unwrap();
        write(&mut files, "web", 0, "a\nb\n");
        write(&mut files, "web", 0, "c\n");
        fs::remove_dir(&path).unwrap();
        write(&mut files, "web", 0, "d\n");
        write(&mut files, "web", 0, "e\n");
        let log = read(&path);
        assert!(log.contains(" web: dropped 3 lines: "), "{log}");
        assert_eq!(log.lines().skip(1).collect::<Vec<_>>(), ["d", "e"]);
    }
}
