//! The apps' output and zso's events, on their way to the log files and the console.
//!
//! A caller only appends to bounded memory. One thread writes the files and another the
//! console, so neither a slow disk nor an unread pipe stalls the loop, or the other thread.
//!
//! Every line of a file starts with the time, in a fixed width that sorts as text:
//! `TIME web | output` or `TIME web: event`.

mod capture;
mod console;
mod files;
pub mod journal;
mod queue;
mod read;
pub mod text;

use std::fmt;
use std::io::{self, Write};
use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use log::{Level, LevelFilter};

pub use capture::Capture;
use console::Console;
use files::Files;
use queue::Queue;
pub use read::Reader;

use super::Folder;
use crate::config::{App, Name};

const FILE_QUEUE_CAP: usize = 8 << 20;
const FILE_QUEUE_HIGH_WATER: usize = 1 << 20;
const CONSOLE_QUEUE_CAP: usize = 2 << 20;
/// The files have everything, so a console that nobody reads is not worth a longer wait.
const CONSOLE_PATIENCE: Duration = Duration::from_millis(500);
/// The `log` target of events, whose messages already start with a name.
const EVENT: &str = "zso::event";

/// Which log a line goes to, and the size at which that log rotates.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LogName {
    pub app: Name,
    pub size: Option<NonZeroU64>,
}

impl LogName {
    pub fn of(app: &App) -> LogName {
        LogName {
            app: app.name.clone(),
            size: app.settings.log_size,
        }
    }
}

/// Whose lines these are.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Origin {
    App(LogName),
    Supervisor,
}

impl Origin {
    fn name(&self) -> &str {
        match self {
            Origin::App(name) => &name.app,
            Origin::Supervisor => "zso",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Output is copied to stdout and messages to stderr.
    Foreground,
    /// The supervisor's own messages go to zso.log.
    Background,
}

#[derive(Clone)]
pub struct Logs {
    files: Queue,
    console: Option<Queue>,
}

impl Logs {
    /// No thread starts before the first line.
    pub fn new(folder: Folder, mode: Mode) -> Logs {
        Logs {
            files: Queue::new("zso-log", FILE_QUEUE_CAP, Files::new(folder)),
            console: (mode == Mode::Foreground)
                .then(|| Queue::new("zso-console", CONSOLE_QUEUE_CAP, Console::new())),
        }
    }

    /// Makes these logs the destination of the `log` macros, at the level in `ZSO_LOG`.
    pub fn install(&self) -> Result<(), log::SetLoggerError> {
        let queue = self.console.as_ref().unwrap_or(&self.files).clone();
        let to_journal = self.console.is_some() && journal::receives(io::stderr());
        env_logger::Builder::new()
            .filter_level(LevelFilter::Info)
            .parse_env(env_logger::Env::new().filter("ZSO_LOG"))
            .format(move |out, record| {
                let name = (record.target() != EVENT).then_some("zso");
                let mut lines = message_lines(name, *record.args());
                if to_journal {
                    lines = journal::entries_of_log(record.level(), &lines);
                }
                out.write_all(&lines)
            })
            .target(env_logger::Target::Pipe(Box::new(Messages(queue))))
            .try_init()
    }

    /// Notes something that happened to an app, in the app's own log.
    pub fn event(&self, name: &LogName, level: Level, message: fmt::Arguments<'_>) {
        if !log::log_enabled!(target: EVENT, level) {
            return;
        }
        let lines = message_lines(Some(&name.app), message);
        self.files.push(Origin::App(name.clone()), lines);
        if self.console.is_some() {
            log::log!(target: EVENT, level, "{}: {message}", name.app);
        }
    }

    pub fn is_foreground(&self) -> bool {
        self.console.is_some()
    }

    /// Whether output comes faster than the disk takes it. Lines are dropped if that goes on.
    pub fn is_behind(&self) -> bool {
        self.files.weight() > FILE_QUEUE_HIGH_WATER
    }

    /// Waits for the files to be written, for at most `timeout`, and briefly for the console.
    pub fn flush(&self, timeout: Duration) {
        self.files.flush(timeout);
        if let Some(console) = &self.console {
            console.flush(timeout.min(CONSOLE_PATIENCE));
        }
    }
}

/// Takes whole records from env_logger.
struct Messages(Queue);

impl Write for Messages {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.push(Origin::Supervisor, lines.to_vec());
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn timestamp() -> impl fmt::Display {
    // humantime panics on a time before 1970.
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH))
}

/// Each line of `message` gets the time and the name, so that none can pass for another's.
fn message_lines(name: Option<&str>, message: fmt::Arguments<'_>) -> Vec<u8> {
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

fn count_lines(lines: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', lines).count() as u64
}

/// The line that stands in for lines that are missing.
fn gap_line(origin: &Origin, count: u64, cause: &str) -> Vec<u8> {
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
