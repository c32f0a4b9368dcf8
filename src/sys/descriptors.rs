//! Keeps the last descriptors free for what needs one only for a moment.
//!
//! Without them zso could not read /proc, write a log or hear a command. So whatever would hold
//! a descriptor for long, and can wait or fail instead, asks here first.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

const RESERVE: u64 = 32;

/// Fails as the kernel would if the reserve were not there.
pub fn check_room() -> io::Result<()> {
    check_number(io::stdin().as_fd().try_clone_to_owned()?.as_fd())
}

/// The same, for what can be closed again. A new descriptor has the lowest free number.
pub fn check_number(new: BorrowedFd<'_>) -> io::Result<()> {
    match new.as_raw_fd() as u64 + RESERVE < getrlimit(Resource::RLIMIT_NOFILE)?.0 {
        true => Ok(()),
        false => Err(Errno::EMFILE.into()),
    }
}
