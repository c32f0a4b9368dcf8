//! Keeps the last descriptors free for what needs one only for a moment.
//!
//! Without them zso could not read /proc, write a log or hear a command. So whatever would hold
//! a descriptor for long, and can wait or fail instead, asks here first.

use std::io;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::Mode;

const RESERVE: u64 = 32;

/// Fails as the kernel would if the reserve were not there.
pub fn check_room() -> io::Result<()> {
    // A new descriptor gets the lowest free number.
    let lowest_free =
        open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?.as_raw_fd() as u64;
    match lowest_free + RESERVE < getrlimit(Resource::RLIMIT_NOFILE)?.0 {
        true => Ok(()),
        false => Err(Errno::EMFILE.into()),
    }
}
