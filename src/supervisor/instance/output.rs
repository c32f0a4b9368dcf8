//! Moves what a process writes from its pipe to the app's log.

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use memchr::memmem;
use mio::Interest;
use mio::unix::pipe::{self, Receiver, Sender};

use crate::config::AppConfig;
use crate::process::allow_reopening;
use crate::state::{LogName, OutputCapture};
use crate::supervisor::context::Context;
use crate::supervisor::reactor::{Io, Reactor};

/// How long output is left unread while the disk is behind.
const PAUSE: Duration = Duration::from_millis(10);
/// Enough reads to empty the largest pipe that an ordinary user can make.
const LAST_READS: usize = 17;

pub struct Output {
    pipe: Option<Receiver>,
    capture: OutputCapture,
    watch: Option<TextSearch>,
    paused_until: Option<Instant>,
}

/// A text to look out for, which may be split between two reads.
struct TextSearch {
    text: String,
    window: Vec<u8>,
    seen: bool,
}

impl Output {
    pub fn new(app: &AppConfig) -> Output {
        Output {
            pipe: None,
            capture: OutputCapture::new(LogName::of(app)),
            watch: None,
            paused_until: None,
        }
    }

    /// Returns the end that processes write to.
    pub fn open(&mut self, reactor: &Reactor, io: Io) -> io::Result<Sender> {
        let (writer, reader) = pipe::new()?;
        writer.set_nonblocking(false)?;
        allow_reopening(&writer)?;
        reactor.watch(&reader, io, Interest::READABLE)?;
        self.pipe = Some(reader);
        Ok(writer)
    }

    pub fn watch_for(&mut self, text: &str) {
        self.watch = Some(TextSearch {
            text: text.to_owned(),
            window: Vec::new(),
            seen: false,
        });
    }

    /// Whether the text has shown, once.
    pub fn take_match(&mut self) -> bool {
        self.watch.take_if(|watch| watch.seen).is_some()
    }

    /// Reads once, unless the log is behind, and sets the timer of `io` if there may be more.
    pub fn on_ready(&mut self, io: Io, cx: &mut Context) {
        let now = Instant::now();
        if let Some(until) = self.paused_until.filter(|&until| now < until) {
            cx.reactor.set_timer_within(io, until - now);
        } else if self.read(cx) {
            self.paused_until = cx.logs.is_behind().then_some(now + PAUSE);
            let pause = self.paused_until.map_or(Duration::ZERO, |_| PAUSE);
            cx.reactor.set_timer_within(io, pause);
        }
    }

    /// Returns whether there was anything.
    fn read(&mut self, cx: &mut Context) -> bool {
        let (Some(pipe), buffer) = (&mut self.pipe, cx.buffer.buffer()) else {
            return false;
        };
        let bytes = match pipe.read(buffer) {
            Ok(length @ 1..) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
            Ok(0) | Err(_) => {
                self.pipe = None;
                return false;
            }
        };
        self.capture.feed(&cx.logs, bytes);
        if let Some(TextSearch { text, window, seen }) = &mut self.watch {
            window.extend_from_slice(bytes);
            *seen |= memmem::find(window, text.as_bytes()).is_some();
            window.drain(..window.len().saturating_sub(text.len()));
        }
        true
    }

    /// Logs all that has been written, and returns the last lines.
    pub fn flush(&mut self, cx: &mut Context) -> Vec<String> {
        (0..LAST_READS).all(|_| self.read(cx));
        self.capture.finish(&cx.logs);
        self.capture.last_lines()
    }
}
