//! The format of a log line. It starts with the time, in a fixed width that sorts as text:
//! `TIME web | output` or `TIME web: event`.

use std::fmt;
use std::num::NonZeroU64;
use std::time::SystemTime;

use crate::config::{AppConfig, AppName};
use crate::state::text;

/// Which log a line goes to, and the size at which that log rotates.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LogName {
    pub app: AppName,
    pub size: Option<NonZeroU64>,
}

impl LogName {
    pub fn of(app: &AppConfig) -> LogName {
        LogName {
            app: app.name.clone(),
            size: app.settings.log_size,
        }
    }
}

/// Who wrote a line.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    App(LogName),
    Supervisor,
}

impl Origin {
    pub fn name(&self) -> &str {
        match self {
            Origin::App(name) => &name.app,
            Origin::Supervisor => "zso",
        }
    }
}

pub(super) fn timestamp() -> impl fmt::Display {
    // humantime panics on a time before 1970.
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH))
}

/// Each line of `message` gets the time and the name, so that no line can look like another app's.
pub(super) fn message_lines(name: Option<&str>, message: fmt::Arguments<'_>) -> Vec<u8> {
    let prefix = match name {
        Some(name) => format!("{} {name}: ", timestamp()),
        None => format!("{} ", timestamp()),
    };
    let mut lines = String::new();
    for line in message.to_string().lines() {
        lines.extend([&prefix, &text::plain(line), "\n"]);
    }
    lines.into_bytes()
}

pub(super) fn count_lines(lines: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', lines).count() as u64
}

/// The line that says how many lines were dropped.
pub(super) fn dropped_line(origin: &Origin, count: u64, cause: &str) -> Vec<u8> {
    let lines = text::count(count, "line");
    message_lines(
        Some(origin.name()),
        format_args!("dropped {lines}: {cause}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_of_a_message_has_the_time_and_the_name() {
        let lines = message_lines(Some("web"), format_args!("failed\n\x1b[2Jbadly"));
        let lines = String::from_utf8(lines).unwrap();
        let lines: Vec<_> = lines.lines().map(|l| l.split_once(' ').unwrap()).collect();
        assert!(humantime::parse_rfc3339(lines[1].0).is_ok());
        assert_eq!([lines[0].1, lines[1].1], ["web: failed", "web: badly"]);
    }
}
