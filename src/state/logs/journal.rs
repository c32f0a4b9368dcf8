//! The form of console lines that go to systemd's journal: a priority in front, and no time,
//! since the journal has its own.

use std::env;
use std::os::fd::AsFd;

use log::Level;
use nix::sys::stat::fstat;

use crate::state::text;

/// Whether the stream leads to the journal. The variable alone does not say: it is inherited
/// by processes whose output goes elsewhere.
pub fn receives(stream: impl AsFd) -> bool {
    env::var("JOURNAL_STREAM").is_ok_and(|named| {
        fstat(stream).is_ok_and(|stat| named == format!("{}:{}", stat.st_dev, stat.st_ino))
    })
}

/// Puts the priority before each line. No control character is kept: the journal would show
/// the line as a blob, and after a NUL it would read the app's text as a priority.
pub fn entries<'a>(level: Level, lines: impl Iterator<Item = &'a str>) -> String {
    let priority = match level {
        Level::Error => 3,
        Level::Warn => 4,
        Level::Info => 6,
        Level::Debug | Level::Trace => 7,
    };
    lines
        .map(|line| format!("<{priority}>{}\n", text::plain(line)))
        .collect()
}

/// As [`entries`], for lines as the log files have them.
pub(super) fn entries_of_log(level: Level, lines: &[u8]) -> Vec<u8> {
    let lines = String::from_utf8_lossy(lines);
    let untimed = lines.lines().filter_map(|line| line.split_once(' '));
    entries(level, untimed.map(|(_time, rest)| rest)).into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_app_cannot_choose_its_priority() {
        let lines = b"TIME web | <0>a\0<0>b\nTIME web | \x1b[31mred\n";
        assert_eq!(
            String::from_utf8(entries_of_log(Level::Info, lines)).unwrap(),
            "<6>web | <0>a<0>b\n<6>web | red\n"
        );
    }
}
