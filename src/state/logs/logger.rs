//! Takes zso's messages and the apps' events, and queues them for the files and the console.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use log::{Level, LevelFilter};

use super::console::ConsoleSink;
use super::files::FileSink;
use super::journal;
use super::line::{LogName, Origin, message_lines};
use super::queue::LogQueue;
use crate::state::StateFolder;

const FILE_QUEUE_CAP: usize = 8 << 20;
const FILE_QUEUE_HIGH_WATER: usize = 1 << 20;
const CONSOLE_QUEUE_CAP: usize = 2 << 20;
/// The files have everything, so a console that nobody reads is not worth a longer wait.
const CONSOLE_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);
/// The `log` target of events, whose messages already start with a name.
const EVENT: &str = "zso::event";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunMode {
    /// Output is copied to stdout and messages to stderr.
    Foreground,
    /// The supervisor's own messages go to zso.log.
    Background,
}

#[derive(Clone)]
pub struct Logs {
    pub(super) files: LogQueue,
    pub(super) console: Option<LogQueue>,
}

impl Logs {
    /// No thread starts before the first line.
    pub fn new(folder: StateFolder, mode: RunMode) -> Logs {
        Logs {
            files: LogQueue::new("zso-log", FILE_QUEUE_CAP, FileSink::new(folder)),
            console: (mode == RunMode::Foreground)
                .then(|| LogQueue::new("zso-console", CONSOLE_QUEUE_CAP, ConsoleSink::new())),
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
            .target(env_logger::Target::Pipe(Box::new(QueueWriter(queue))))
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
        self.files.size() > FILE_QUEUE_HIGH_WATER
    }

    /// Waits for the files to be written, for at most `timeout`, and briefly for the console.
    pub fn flush(&self, timeout: Duration) {
        self.files.flush(timeout);
        if let Some(console) = &self.console {
            console.flush(timeout.min(CONSOLE_FLUSH_TIMEOUT));
        }
    }
}

/// Takes whole records from env_logger.
struct QueueWriter(LogQueue);

impl Write for QueueWriter {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        self.0.push(Origin::Supervisor, lines.to_vec());
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
