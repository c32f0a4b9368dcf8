//! Runs a command of zso's own, which belongs to no app: beside the loop, for a limited time, and
//! leaving no process behind.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::Interest;
use mio::unix::pipe::{self, Receiver};
use nix::sys::signal::Signal;

use super::context::Context;
use super::processes::Owner;
use super::reactor::Io;
use crate::config::human;
use crate::process::{Exit, Launch, Tag};
use crate::state::text;

/// `onChange` may restart an app, which drains first.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Of its output, this many bytes are kept from the end.
const KEPT: usize = 4096;
/// Enough to empty the largest pipe that an ordinary user can make.
const READS_PER_TURN: usize = 17;

/// Poll it at each [`Io::Subprocess`].
pub struct Subprocess {
    tag: Tag,
    pipe: Receiver,
    output: Vec<u8>,
    deadline: Instant,
    /// Once it is known, the last processes are being killed.
    result: Option<Result<(), String>>,
    code: Option<i32>,
}

pub struct Completed {
    /// The error is such as "exited with status 1".
    pub result: Result<(), String>,
    pub code: Option<i32>,
    /// The end of its stdout and stderr.
    pub output: String,
}

impl Subprocess {
    pub fn start(
        launch: Launch,
        input: Option<BorrowedFd<'_>>,
        cx: &mut Context,
    ) -> io::Result<Subprocess> {
        let (writer, pipe) = pipe::new()?;
        writer.set_nonblocking(false)?;
        (cx.reactor).watch(&pipe, Io::Subprocess, Interest::READABLE)?;
        let fds = [input, Some(writer.as_fd()), Some(writer.as_fd())];
        let (tag, _) = cx.processes.spawn(Owner::Supervisor, launch, &fds)?;
        cx.reactor.set_timer_within(Io::Subprocess, TIMEOUT);
        Ok(Subprocess {
            tag,
            pipe,
            output: Vec::new(),
            deadline: Instant::now() + TIMEOUT,
            result: None,
            code: None,
        })
    }

    /// `None` while any of its processes is left.
    pub fn poll(&mut self, cx: &mut Context) -> Option<Completed> {
        if (0..READS_PER_TURN).all(|_| self.read(cx.buffer.buffer())) {
            cx.reactor.again(Io::Subprocess);
        }
        while let Some(death) = cx.processes.take_own_exit(self.tag) {
            if let (true, Exit::Ran(status)) = (death.first, &death.exit) {
                self.code = status.code();
            }
            let result = self.result.get_or_insert(match death.exit.is_success() {
                true => Ok(()),
                false => Err(death.exit.to_string()),
            });
            if death.gone {
                let (result, output) = (result.clone(), String::from_utf8_lossy(&self.output));
                let output = output.trim_end().to_owned();
                return Some(Completed {
                    result,
                    code: self.code,
                    output,
                });
            }
        }
        match self.deadline.checked_duration_since(Instant::now()) {
            Some(left) if self.result.is_none() => {
                cx.reactor.set_timer_within(Io::Subprocess, left)
            }
            _ if self.result.is_some() => self.kill(cx),
            _ => self.cancel(&format!("did not end within {}", human(TIMEOUT)), cx),
        }
        None
    }

    /// It fails for this reason, even if its first process has just succeeded.
    pub fn cancel(&mut self, why: &str, cx: &mut Context) {
        self.result = Some(Err(why.to_owned()));
        self.kill(cx);
    }

    fn kill(&self, cx: &mut Context) {
        (cx.processes.tracker.tree([self.tag])).signal(Signal::SIGKILL);
    }

    /// Returns whether there may be more.
    fn read(&mut self, buffer: &mut [u8]) -> bool {
        match self.pipe.read(buffer) {
            Ok(length) => {
                self.output.extend_from_slice(&buffer[..length]);
                self.output.drain(..self.output.len().saturating_sub(KEPT));
                length > 0
            }
            Err(error) => error.kind() == ErrorKind::Interrupted,
        }
    }
}

impl Completed {
    /// Its output, as further lines of a message.
    pub fn quoted_output(&self) -> String {
        let lines = self.output.lines();
        lines.map(|it| format!("\n  {}", text::plain(it))).collect()
    }
}
