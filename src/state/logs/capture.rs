//! Splits one instance's output into lines, and remembers the last few for error reports.
//! Its memory is bounded whatever the app writes.

use std::collections::VecDeque;
use std::mem;

use super::line::{LogName, Origin, count_lines, timestamp};
use super::logger::Logs;
use crate::state::text;

/// A longer line goes on in the next.
const LONGEST_LINE: usize = 16 << 10;
const CHUNK_SIZE: usize = 96 << 10;
const LAST_LINES: usize = 10;
const LONGEST_LAST_LINE: usize = 500;

#[derive(Debug)]
pub struct OutputCapture {
    name: LogName,
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    last: VecDeque<Box<[u8]>>,
}

impl OutputCapture {
    pub fn new(name: LogName) -> OutputCapture {
        OutputCapture {
            name,
            partial: Vec::new(),
            last: VecDeque::new(),
        }
    }

    pub fn feed(&mut self, logs: &Logs, output: &[u8]) {
        let mut joined = mem::take(&mut self.partial);
        let mut rest = output;
        if !joined.is_empty() {
            joined.extend_from_slice(output);
            rest = &joined;
        }

        let time = format!("{} ", timestamp());
        let prefix = format!("{time}{} | ", self.name.app);
        // A buffer that grows by doubling gets pages of its own, and faults each of them in.
        let room = |rest: &[u8]| rest.len() + prefix.len() * count_lines(rest) as usize;
        let mut lines = Vec::with_capacity(room(rest).min(CHUNK_SIZE));
        while let Some(line) = next_line(&mut rest) {
            let length = prefix.len() + line.len() + 1;
            if lines.len() + length > CHUNK_SIZE {
                let next = Vec::with_capacity((length + room(rest)).min(CHUNK_SIZE));
                self.send(
                    logs,
                    mem::replace(&mut lines, next),
                    time.len(),
                    prefix.len(),
                );
            }
            lines.extend_from_slice(prefix.as_bytes());
            lines.extend_from_slice(line);
            lines.push(b'\n');
        }
        self.send(logs, lines, time.len(), prefix.len());
        self.partial = rest.to_vec();
    }

    /// Writes a last line that has no newline.
    pub fn finish(&mut self, logs: &Logs) {
        if !self.partial.is_empty() {
            self.feed(logs, b"\n");
        }
    }

    /// The last lines that are not blank, oldest first, safe to print.
    pub fn last_lines(&self) -> Vec<String> {
        let all = self.last.iter().map(|line| &line[..]);
        let mut lines: Vec<_> = all
            .chain(non_blank(&self.partial))
            .map(|line| text::plain(&String::from_utf8_lossy(line)))
            .collect();
        lines.split_off(lines.len().saturating_sub(LAST_LINES))
    }

    /// Each of `lines` starts with `prefix` bytes, of which the first `time` are the time.
    fn send(&mut self, logs: &Logs, lines: Vec<u8>, time: usize, prefix: usize) {
        let newest: Vec<_> = lines
            .rsplit(|&byte| byte == b'\n')
            .filter_map(|line| non_blank(line.get(prefix..)?))
            .take(LAST_LINES)
            .collect();
        self.last.extend(newest.into_iter().rev().map(Box::from));
        self.last
            .drain(..self.last.len().saturating_sub(LAST_LINES));

        let origin = Origin::App(self.name.clone());
        if let Some(console) = &logs.console {
            let mut untimed = Vec::with_capacity(lines.len());
            let mut start = 0;
            for end in memchr::memchr_iter(b'\n', &lines) {
                untimed.extend_from_slice(&lines[start + time..=end]);
                start = end + 1;
            }
            console.push(origin.clone(), untimed);
        }
        logs.files.push(origin, lines);
    }
}

/// Takes a line off the front of `rest`, without its line ending.
fn next_line<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let window = &rest[..rest.len().min(LONGEST_LINE + 1)];
    if let Some(end) = memchr::memchr(b'\n', window) {
        let line = &rest[..end];
        *rest = &rest[end + 1..];
        return Some(line.strip_suffix(b"\r").unwrap_or(line));
    }
    (rest.len() > LONGEST_LINE).then(|| {
        let line = cut(rest, LONGEST_LINE);
        *rest = &rest[line.len()..];
        line
    })
}

fn non_blank(line: &[u8]) -> Option<&[u8]> {
    (!line.trim_ascii().is_empty()).then(|| cut(line, LONGEST_LAST_LINE))
}

/// At most `limit` bytes, and not half of a UTF-8 character.
fn cut(bytes: &[u8], limit: usize) -> &[u8] {
    if bytes.len() <= limit {
        return bytes;
    }
    let starts_character = |&at: &usize| bytes[at] & 0xc0 != 0x80;
    &bytes[..(limit - 3..=limit).rfind(starts_character).unwrap_or(limit)]
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use super::super::{RunMode, files};
    use super::*;
    use crate::state::StateFolder;

    /// The lines of the file without their time, and the last lines before `finish`.
    fn capture(pieces: &[&[u8]]) -> (Vec<String>, Vec<String>) {
        let (_root, folder) = StateFolder::temporary();
        let logs = Logs::new(folder.clone(), RunMode::Background);
        let mut capture = OutputCapture::new(LogName {
            app: "web".into(),
            size: None,
        });
        for piece in pieces {
            capture.feed(&logs, piece);
        }
        let last = capture.last_lines();
        capture.finish(&logs);
        assert_eq!(capture.last_lines(), last);
        logs.flush(Duration::from_secs(60));
        let log = fs::read_to_string(files::app_path(&folder, "web")).unwrap();
        let untimed = |line: &str| line.split_once(' ').unwrap().1.to_owned();
        (log.lines().map(untimed).collect(), last)
    }

    #[test]
    fn lines_are_whole_however_they_arrive() {
        let (lines, last) = capture(&[b"on", b"e\r", b"\n\ntwo\nlast ", b"words"]);
        assert_eq!(
            lines,
            ["web | one", "web | ", "web | two", "web | last words"]
        );
        assert_eq!(last, ["one", "two", "last words"]);
    }

    #[test]
    fn an_endless_line_is_split_between_characters() {
        let output = "€".repeat(100_000);
        let (lines, last) = capture(&output.as_bytes().chunks(4096).collect::<Vec<_>>());
        assert!(lines.iter().all(|line| line.len() <= LONGEST_LINE + 6));
        assert_eq!(lines.concat().replace("web | ", ""), output);
        assert!(last.iter().all(|line| line.len() <= LONGEST_LAST_LINE));
    }

    #[test]
    fn the_last_ten_lines_are_kept_and_harmless() {
        let output: String = (0..25).map(|n| format!("\x1b[2J{n}\n")).collect();
        let expected: Vec<_> = (15..25).map(|n| n.to_string()).collect();
        assert_eq!(capture(&[output.as_bytes()]).1, expected);
    }
}
