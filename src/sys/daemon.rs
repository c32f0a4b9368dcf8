//! Putting the supervisor in the background, and waiting for its exit from another process.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::c_uint;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{self, ForkResult, Pid};

/// The two sides of a fork, joined by a pipe.
pub enum Side {
    Parent {
        child: Pid,
        report: PipeReader,
    },
    /// Leads a session of its own, and has no descriptor but stdio and `report`.
    Child {
        report: PipeWriter,
    },
}

/// The caller must have started no thread, and hold no descriptor that the child would use or drop.
pub fn fork() -> io::Result<Side> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: with one thread, no lock is held and no state is half changed in the child.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok(Side::Parent {
            child,
            report: reader,
        });
    }
    drop(reader);
    // This fails only for a group's leader, which a new child is not.
    let _ = unistd::setsid();
    // An inherited pipe or lock would keep whoever started zso waiting for good.
    let keep = writer.as_raw_fd() as c_uint;
    for (first, last) in [(3, keep - 1), (keep + 1, c_uint::MAX)] {
        // SAFETY: nothing in this process owns these descriptors. An empty range is refused.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
    Ok(Side::Child { report: writer })
}

/// Lets go of the starter's terminal, pipes and working directory.
pub fn detach() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    std::env::set_current_dir("/")
}

/// Refers to one process, also after its pid has gone to another.
pub struct ExitWatch(OwnedFd);

impl ExitWatch {
    pub fn open(pid: NonZeroU32) -> io::Result<ExitWatch> {
        // SAFETY: the call takes two integers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.get(), 0) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(ExitWatch(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Returns whether the process has exited within that time.
    pub fn wait(&self, milliseconds: u16) -> io::Result<bool> {
        let mut exit = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        match poll(&mut exit, milliseconds) {
            Err(Errno::EINTR) => Ok(false),
            result => Ok(result? > 0),
        }
    }
}
