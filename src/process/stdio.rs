//! The pipes that an app has in place of a terminal.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::stat::{Mode, fchmod};

/// An input on which nothing comes, and which never ends: some servers exit when theirs does.
/// It is its own writer, so zso need not keep one.
pub fn endless_input() -> io::Result<File> {
    let (reader, _writer) = io::pipe()?;
    allow_reopening(&reader)?;
    let path = format!("/proc/self/fd/{}", reader.as_raw_fd());
    File::options().read(true).write(true).open(path)
}

/// Lets a process of any user open its own pipe again, as /dev/stderr. That gives nobody else
/// access: the only path to a pipe is through /proc, for those who may trace its holder.
pub fn allow_reopening(pipe: impl AsFd) -> io::Result<()> {
    Ok(fchmod(pipe, Mode::from_bits_truncate(0o666))?)
}
