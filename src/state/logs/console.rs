//! Writes the apps' output to stdout and zso's messages to stderr, in the order they came.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use log::Level;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::journal;
use super::line::{Origin, dropped_line};
use super::queue::{Chunk, Sink};
use crate::state::text::EscapeFilter;

pub(super) struct ConsoleSink {
    stdout: EscapeFilter,
    stdout_is_journal: bool,
    stderr_is_journal: bool,
}

impl ConsoleSink {
    pub fn new() -> ConsoleSink {
        ConsoleSink {
            stdout: EscapeFilter::of_stdout(),
            stdout_is_journal: journal::receives(io::stdout()),
            stderr_is_journal: journal::receives(io::stderr()),
        }
    }
}

impl Sink for ConsoleSink {
    fn write(&mut self, batch: Vec<Chunk>) {
        for chunk in batch {
            if chunk.dropped > 0 {
                let cause = "the console was too slow; `zso logs` reads the files";
                let mut note = dropped_line(&chunk.origin, chunk.dropped, cause);
                if self.stderr_is_journal {
                    note = journal::entries_of_log(Level::Warn, &note);
                }
                write_all(io::stderr().as_fd(), &note);
            }
            match chunk.origin {
                Origin::App(_) if self.stdout_is_journal => {
                    let entries = journal::entries(
                        Level::Info,
                        String::from_utf8_lossy(&chunk.lines).lines(),
                    );
                    write_all(io::stdout().as_fd(), entries.as_bytes());
                }
                Origin::App(_) => write_all(io::stdout().as_fd(), &self.stdout.show(&chunk.lines)),
                Origin::Supervisor => write_all(io::stderr().as_fd(), &chunk.lines),
            }
        }
    }
}

/// Bypasses the standard library's lock, because a blocked write would keep it from the
/// main thread. A console that is gone is no error.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            // Whoever shares the pipe or terminal may have made it non-blocking.
            Err(Errno::EAGAIN | Errno::EINTR) => {
                let _ = poll(
                    &mut [PollFd::new(fd, PollFlags::POLLOUT)],
                    PollTimeout::NONE,
                );
            }
            Err(_) => return,
        }
    }
}
