//! Reads logs back, merged by time, whether or not a supervisor is writing them.
//!
//! A file is tracked by its inode and not its name, so a rotation neither skips nor repeats
//! a line. Memory and descriptors stay small however large and many the logs are.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::files::{app_path, older_path, supervisor_path};
use crate::state::StateFolder;

/// `2027-01-02T09:43:31.000Z`
const TIME_WIDTH: usize = 24;
type Time = [u8; TIME_WIDTH];
/// How much is read at a time in the search for a line.
const PROBE: usize = 512;
/// Shared among the logs that are merged.
const BUFFERS: usize = 8 << 20;

pub struct LogReader {
    folder: StateFolder,
    /// Whether every log of the folder is wanted, also those still to come.
    all: bool,
    known: BTreeSet<PathBuf>,
    cursors: Vec<Cursor>,
    /// No earlier line is passed on.
    since: Time,
}

impl LogReader {
    /// Of one app, or else of all apps and the supervisor.
    pub fn new(folder: &StateFolder, app: Option<&str>) -> LogReader {
        let first = app.map_or_else(|| supervisor_path(folder), |app| app_path(folder, app));
        LogReader {
            folder: folder.clone(),
            all: app.is_none(),
            known: BTreeSet::new(),
            cursors: vec![Cursor::new(first)],
            since: Time::default(),
        }
    }

    /// `app` is any word that a user typed.
    pub fn has_log(folder: &StateFolder, app: &str) -> bool {
        !app.contains('/') && app_path(folder, app).exists()
    }

    /// Skips the lines from before `since`, by a binary search in each log.
    pub fn skip_to(&mut self, since: SystemTime) -> io::Result<()> {
        self.discover()?;
        let latest = humantime::parse_rfc3339("9999-12-31T23:59:59Z").unwrap_or(since);
        let text = humantime::format_rfc3339_millis(since.min(latest)).to_string();
        self.since = time_of(text.as_bytes());
        (self.cursors.iter_mut()).try_for_each(|cursor| cursor.skip_to(self.since))
    }

    /// Skips all but the last `count` lines of each log, reading from the end.
    pub fn skip_to_last(&mut self, count: usize) -> io::Result<()> {
        self.discover()?;
        let block = self.block();
        let mut cursors = self.cursors.iter_mut();
        cursors.try_for_each(|cursor| cursor.skip_to_last(count, block))
    }

    /// Passes on each line that has been written by now and was not passed on before.
    pub fn read(&mut self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.discover()?;
        let block = self.block();
        let mut next = BinaryHeap::new();
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            cursor.mark_end()?;
            next.extend(cursor.next_time(block)?.map(|time| Reverse((time, index))));
        }
        while let Some(Reverse((time, index))) = next.pop() {
            let cursor = &mut self.cursors[index];
            let line = cursor.take_line();
            if time >= self.since {
                each(line)?;
            }
            next.extend(cursor.next_time(block)?.map(|time| Reverse((time, index))));
        }
        Ok(())
    }

    fn block(&self) -> usize {
        (BUFFERS / self.cursors.len()).clamp(512, 64 << 10)
    }

    fn discover(&mut self) -> io::Result<()> {
        if !self.all {
            return Ok(());
        }
        let entries = match self.folder.logs().read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries?,
        };
        for entry in entries {
            let path = entry?.path();
            if path.extension().is_some_and(|end| end == "log") && self.known.insert(path.clone()) {
                self.cursors.push(Cursor::new(path));
            }
        }
        Ok(())
    }
}

/// The inode, and the time of birth since a new file often gets a deleted one's inode.
type FileId = (u64, Option<SystemTime>);

/// One of a log's two files.
struct LogPart {
    file: File,
    id: FileId,
    length: u64,
}

/// The parts of the log at `path`, older first.
fn open_parts(path: &Path) -> io::Result<Vec<LogPart>> {
    let mut parts = Vec::new();
    // In this order a rotation in between shows one file twice, and hides none.
    for path in [path, &older_path(path)] {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file?,
        };
        let metadata = file.metadata()?;
        let part = LogPart {
            file,
            id: (metadata.ino(), metadata.created().ok()),
            length: metadata.len(),
        };
        parts.retain(|other: &LogPart| other.id != part.id);
        parts.insert(0, part);
    }
    Ok(parts)
}

/// A position in one log.
struct Cursor {
    path: PathBuf,
    /// The file, and how much of it has been read.
    at: Option<(FileId, u64)>,
    /// The file before that one, which is done with.
    passed: Option<FileId>,
    /// Bytes to read before stopping, so that a read ends though the app writes on.
    budget: u64,
    /// Whole lines, of which `taken` bytes have been passed on.
    lines: Vec<u8>,
    taken: usize,
}

impl Cursor {
    fn new(path: PathBuf) -> Cursor {
        Cursor {
            path,
            at: None,
            passed: None,
            budget: 0,
            lines: Vec::new(),
            taken: 0,
        }
    }

    /// The parts that have not been read to their end, each with the offset to go on from.
    fn unread(&self) -> io::Result<Vec<(LogPart, u64)>> {
        let mut unread = Vec::new();
        for part in open_parts(&self.path)? {
            match self.at {
                Some((id, offset)) if id == part.id => {
                    let truncated = offset > part.length;
                    unread = vec![(part, if truncated { 0 } else { offset })];
                }
                _ if self.passed == Some(part.id) => {}
                _ => unread.push((part, 0)),
            }
        }
        Ok(unread)
    }

    fn mark_end(&mut self) -> io::Result<()> {
        let unread = self.unread()?;
        self.budget = unread.iter().map(|(part, at)| part.length - at).sum();
        Ok(())
    }

    fn skip_to(&mut self, since: Time) -> io::Result<()> {
        for part in open_parts(&self.path)? {
            let offset = first_line_since(&part, since)?;
            self.passed = self.at.map(|(older, _)| older);
            self.at = Some((part.id, offset));
            if !whole_lines(&part, offset, PROBE)?.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn skip_to_last(&mut self, count: usize, block: usize) -> io::Result<()> {
        let parts = self.unread()?;
        let mut buffer = vec![0; block];
        // The wanted lines start after the newline that is `count` before the last one.
        let mut left = count;
        for (index, &(ref part, floor)) in parts.iter().enumerate().rev() {
            let mut end = part.length;
            while end > floor {
                let start = end.saturating_sub(block as u64).max(floor);
                let read = part
                    .file
                    .read_at(&mut buffer[..(end - start) as usize], start)?;
                for newline in memchr::memrchr_iter(b'\n', &buffer[..read]) {
                    if left == 0 {
                        self.at = Some((part.id, start + newline as u64 + 1));
                        let older = parts[..index].last().map(|(older, _)| older.id);
                        self.passed = older.or(self.passed);
                        return Ok(());
                    }
                    left -= 1;
                }
                end = start;
            }
        }
        Ok(())
    }

    /// The time of the next line, if there is one.
    fn next_time(&mut self, block: usize) -> io::Result<Option<Time>> {
        if self.taken == self.lines.len() {
            self.taken = 0;
            self.lines = self.read_lines(block)?;
        }
        let rest = &self.lines[self.taken..];
        Ok((!rest.is_empty()).then(|| time_of(rest)))
    }

    fn take_line(&mut self) -> &[u8] {
        let rest = &self.lines[self.taken..];
        let length = memchr::memchr(b'\n', rest).map_or(rest.len(), |end| end + 1);
        self.taken += length;
        &rest[..length]
    }

    /// About `block` bytes of whole lines. A line that is still being written waits.
    fn read_lines(&mut self, block: usize) -> io::Result<Vec<u8>> {
        if self.budget == 0 {
            return Ok(Vec::new());
        }
        for (part, offset) in self.unread()? {
            if let Some((before, _)) = self.at.filter(|&(before, _)| before != part.id) {
                self.passed = Some(before);
            }
            let lines = whole_lines(&part, offset, block)?;
            self.at = Some((part.id, offset + lines.len() as u64));
            if !lines.is_empty() {
                self.budget = self.budget.saturating_sub(lines.len() as u64);
                return Ok(lines);
            }
        }
        Ok(Vec::new())
    }
}

fn time_of(line: &[u8]) -> Time {
    line.first_chunk().copied().unwrap_or_default()
}

/// The offset of the first whole line that is not older than `since`, or of the end of the last.
fn first_line_since(part: &LogPart, since: Time) -> io::Result<u64> {
    let line_at = |offset| {
        let mut lines = whole_lines(part, offset, PROBE)?;
        lines.truncate(memchr::memchr(b'\n', &lines).map_or(0, |end| end + 1));
        io::Result::Ok(lines)
    };
    // A line begins at `low`, and those before it are older. None that begins at `high` or later is.
    let (mut low, mut high) = (0, part.length);
    while low < high {
        let middle = low + (high - low) / 2;
        let start = match middle == low {
            true => low,
            false => middle - 1 + line_at(middle - 1)?.len() as u64,
        };
        let line = line_at(start)?;
        if !line.is_empty() && time_of(&line) < since {
            low = start + line.len() as u64;
        } else {
            high = middle;
        }
    }
    Ok(low)
}

fn whole_lines(part: &LogPart, offset: u64, mut size: usize) -> io::Result<Vec<u8>> {
    loop {
        let mut lines = vec![0; (part.length - offset).min(size as u64) as usize];
        let read = part.file.read_at(&mut lines, offset)?;
        let end = memchr::memrchr(b'\n', &lines[..read]);
        if end.is_some() || read < size {
            lines.truncate(end.map_or(0, |end| end + 1));
            return Ok(lines);
        }
        size *= 2;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::time::Duration;

    use super::*;

    fn append(path: &Path, text: &str) {
        let file = File::options().append(true).create(true).open(path);
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn read(reader: &mut LogReader) -> String {
        let mut text = Vec::new();
        reader.read(|line| text.write_all(line)).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn the_last_lines_reach_back_into_the_older_file() {
        let (_root, folder) = StateFolder::temporary();
        let path = app_path(&folder, "web");
        let long = "x".repeat(200_000) + "\n";
        let lines = ["a\n", &long, "c\n", "d\n"];
        append(&older_path(&path), &lines[..2].concat());
        append(&path, &lines[2..].concat());
        for count in 0..6 {
            let mut reader = LogReader::new(&folder, Some("web"));
            reader.skip_to_last(count).unwrap();
            assert!(read(&mut reader) == lines[4 - count.min(4)..].concat());
        }
    }

    #[test]
    fn following_neither_skips_nor_repeats_a_line() {
        let (_root, folder) = StateFolder::temporary();
        let path = app_path(&folder, "web");
        let mut reader = LogReader::new(&folder, None);
        assert_eq!(read(&mut reader), "");
        append(&path, "one\ntw");
        assert_eq!(read(&mut reader), "one\n");

        append(&path, "o\n");
        fs::rename(&path, older_path(&path)).unwrap();
        append(&path, "three\n");
        assert_eq!(read(&mut reader), "two\nthree\n");
        assert_eq!(read(&mut reader), "");

        fs::write(&path, "4\n").unwrap();
        assert_eq!(read(&mut reader), "4\n");
        fs::remove_file(&path).unwrap();
        assert_eq!(read(&mut reader), "");
    }

    #[test]
    fn a_time_is_found_in_either_file_among_lines_of_any_length() {
        let (_root, folder) = StateFolder::temporary();
        let path = app_path(&folder, "web");
        let time = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let line = |index: u64| {
            let time = humantime::format_rfc3339_millis(time(1 + index / 2));
            format!(
                "{time} {}\n",
                "x".repeat((index * index * 37 % 3000) as usize)
            )
        };
        let lines = Vec::from_iter((0..40).map(line));
        append(&older_path(&path), &lines[..21].concat());
        append(
            &path,
            &(lines[21..].concat() + "1970-01-01T00:00:00.000Z unfinished"),
        );
        for (second, count) in (0..23).flat_map(|it| [0, 3, 30, 99].map(|count| (it, count))) {
            let mut reader = LogReader::new(&folder, None);
            reader.skip_to(time(second)).unwrap();
            // What was skipped must not come back, even with no filter.
            reader.since = Time::default();
            reader.skip_to_last(count).unwrap();
            let first = (2 * second.clamp(1, 21) as usize - 2).max(40 - count.min(40));
            assert!(
                read(&mut reader) == lines[first..].concat(),
                "{second} {count}"
            );
        }
    }

    #[test]
    fn logs_are_merged_by_time() {
        let (_root, folder) = StateFolder::temporary();
        let line = |second: u8| format!("2027-01-02T09:43:0{second}.000Z x\n");
        append(&app_path(&folder, "zso"), &(line(1) + &line(4)));
        append(&app_path(&folder, "web"), &(line(2) + &line(5)));
        append(&supervisor_path(&folder), &line(3));
        let expected: String = (1..=5).map(line).collect();
        assert_eq!(read(&mut LogReader::new(&folder, None)), expected);
    }
}
