//! Takes ownership of the descriptors that `LISTEN_FDS` announces, or that an upgrade passes on.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, fcntl};

const FIRST: RawFd = 3;
/// A spawn copies every descriptor below the ones that it passes, so these stay free for it.
const LOW: RawFd = 64;

/// Each descriptor with its name, closed on exec. Only the first call returns any.
pub fn take() -> Vec<(String, OwnedFd)> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| env::var(name).ok()?.parse::<RawFd>().ok();
    let is_for_us = number("LISTEN_PID") == Some(std::process::id() as RawFd);
    let count = number("LISTEN_FDS").filter(|_| is_for_us && !TAKEN.swap(true, Ordering::Relaxed));
    let names = env::var("LISTEN_FDNAMES").unwrap_or_default();
    let names = names.split(':').chain(std::iter::repeat(""));
    let owned: Vec<_> = (FIRST..FIRST.saturating_add(count.unwrap_or(0)))
        .map_while(own)
        .map(move_up)
        .collect();
    names.map(str::to_owned).zip(owned).collect()
}

/// `None` if no such descriptor was inherited, or it has been taken. Whatever zso opens is closed
/// on exec, and nothing that came through an exec is.
pub fn own(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the commands take and return integers. The descriptor is open and was inherited,
    // so nothing in this process owns it.
    unsafe {
        if fd < FIRST || libc::fcntl(fd, libc::F_GETFD) != 0 {
            return None;
        }
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        Some(OwnedFd::from_raw_fd(fd))
    }
}

/// Frees a low number, if there is room.
pub fn move_up(fd: OwnedFd) -> OwnedFd {
    match (fd.as_raw_fd() < LOW).then(|| fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(LOW))) {
        // SAFETY: a duplicate is new, so nothing else owns it.
        Some(Ok(moved)) => unsafe { OwnedFd::from_raw_fd(moved) },
        Some(Err(_)) | None => fd,
    }
}

/// The path by which this program was executed, with no link resolved.
pub fn executed_path() -> Option<PathBuf> {
    // SAFETY: the value is null, or a C string that lasts as long as the process.
    let name = unsafe {
        let name = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        (!name.is_null()).then(|| CStr::from_ptr(name))?
    };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
