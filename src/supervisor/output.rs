//! Moves what a process writes from its pipe to the app's log.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use memchr::memmem;
use mio::Interest;
use mio::unix::pipe::{self, Receiver, Sender};

use super::Supervisor;
use super::reactor::{AppId, Reactor, Source};
use crate::config::App;
use crate::protocol::Lane;
use crate::state::{Capture, LogName, Logs};

/// How long output is left unread while the disk is behind.
const PAUSE: Duration = Duration::from_millis(10);
/// Enough reads to empty the largest pipe that an ordinary user can make.
const LAST_READS: usize = 17;

pub struct Output {
    pipe: Option<Receiver>,
    capture: Capture,
    watch: Option<Watch>,
}

/// A text to look out for, which may be split between two reads.
struct Watch {
    text: String,
    window: Vec<u8>,
    seen: bool,
}

impl Output {
    pub fn new(app: &App) -> Output {
        Output {
            pipe: None,
            capture: Capture::new(LogName::of(app)),
            watch: None,
        }
    }

    /// Returns the end that processes write to.
    pub fn open(&mut self, reactor: &Reactor, source: Source) -> io::Result<Sender> {
        let (writer, reader) = pipe::new()?;
        writer.set_nonblocking(false)?;
        reactor.watch(&reader, source, Interest::READABLE)?;
        self.pipe = Some(reader);
        Ok(writer)
    }

    pub fn pipe(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.pipe.as_ref().map(std::os::fd::AsFd::as_fd)
    }

    pub fn watch_for(&mut self, text: &str) {
        self.watch = Some(Watch {
            text: text.to_owned(),
            window: Vec::new(),
            seen: false,
        });
    }

    /// Whether the text has shown, once.
    fn take_sighting(&mut self) -> bool {
        self.watch.take_if(|watch| watch.seen).is_some()
    }

    /// Reads once. Returns when to read again without being told.
    pub fn pump(&mut self, logs: &Logs, buffer: &mut [u8]) -> Option<Duration> {
        let bytes = match self.pipe.as_mut()?.read(buffer) {
            Ok(length @ 1..) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Ok(0) | Err(_) => {
                self.pipe = None;
                return None;
            }
        };
        self.capture.feed(logs, bytes);
        if let Some(Watch { text, window, seen }) = &mut self.watch {
            window.extend_from_slice(bytes);
            *seen |= memmem::find(window, text.as_bytes()).is_some();
            window.drain(..window.len().saturating_sub(text.len()));
        }
        Some(if logs.is_behind() {
            PAUSE
        } else {
            Duration::ZERO
        })
    }

    /// Logs all that has been written, and returns the last lines.
    pub fn last_words(&mut self, logs: &Logs, buffer: &mut [u8]) -> Vec<String> {
        for _ in 0..LAST_READS {
            if self.pump(logs, buffer).is_none() {
                break;
            }
        }
        self.capture.finish(logs);
        self.capture.last_lines()
    }
}

impl Supervisor {
    pub(super) fn on_output(&mut self, id: AppId, lane: Lane) {
        let source = Source::Output(id, lane);
        let Some(run) = self
            .apps
            .get_mut(id)
            .and_then(|entry| entry.runs[lane].as_mut())
        else {
            return;
        };
        if self.reactor.has_timer(source) {
            return;
        }
        if let Some(pause) = run.output.pump(&self.logs, self.conduit.buffer()) {
            self.reactor.set_timer_in(source, pause);
        }
        if run.output.take_sighting() {
            self.sign(id, lane);
        }
    }

    pub(super) fn last_words(&mut self, id: AppId, lane: Lane) -> Vec<String> {
        let run = self.apps[id].runs[lane].as_mut();
        run.map(|run| run.output.last_words(&self.logs, self.conduit.buffer()))
            .unwrap_or_default()
    }
}
