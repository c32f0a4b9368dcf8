//! Takes ownership of the descriptors that `LISTEN_FDS` announces.

use std::env;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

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
        .collect();
    names.map(str::to_owned).zip(owned).collect()
}

/// `None` if the count was too high. Whatever zso opens is closed on exec, and nothing that
/// came through an exec is.
fn own(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: the commands take and return integers. The descriptor is open and was inherited,
    // so nothing in this process owns it, and a duplicate is new.
    unsafe {
        if libc::fcntl(fd, libc::F_GETFD) != 0 {
            return None;
        }
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        let owned = OwnedFd::from_raw_fd(fd);
        match (fd < LOW).then(|| libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, LOW)) {
            Some(moved @ 0..) => Some(OwnedFd::from_raw_fd(moved)),
            Some(_) | None => Some(owned),
        }
    }
}
