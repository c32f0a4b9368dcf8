//! Replaces the descriptors of a process that waits in a system call.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};

use super::caller::Caller;
use super::inspect;
use crate::sys::process::{register_as, unregister_as};
use crate::sys::seccomp::{Call, Calls};
use crate::sys::socket::set_nonblocking;

pub struct Descriptors<'a> {
    calls: &'a Calls,
    call: &'a Call,
    /// With their inodes.
    sockets: Vec<(RawFd, u64)>,
    epolls: Vec<RawFd>,
}

impl<'a> Descriptors<'a> {
    /// All but `own`, the socket that the call is about.
    pub fn read(calls: &'a Calls, call: &'a Call, own: RawFd) -> Descriptors<'a> {
        let (sockets, epolls) = inspect::sockets_and_epolls(call.thread, own);
        Descriptors {
            calls,
            call,
            sockets,
            epolls,
        }
    }

    /// Where the caller has the socket with this inode.
    pub fn of(&self, inode: u64) -> impl Iterator<Item = RawFd> {
        let copies = self.sockets.iter().filter(move |it| it.1 == inode);
        copies.map(|it| it.0)
    }

    /// Puts `socket` in place of `fd`, with its flags and its place in any epoll. `old` is what
    /// was there, if that stays open. Returns why an epoll does not have `socket`, if so.
    pub fn replace(
        &self,
        fd: RawFd,
        socket: BorrowedFd<'_>,
        old: Option<BorrowedFd<'_>>,
    ) -> io::Result<Option<io::Error>> {
        let thread = self.call.thread;
        let flags = inspect::descriptor_flags(thread, fd)?;
        let registrations: Vec<_> = (self.epolls.iter())
            .filter_map(|&epoll| Some((epoll, inspect::registration(thread, epoll, fd)?)))
            .collect();
        // This fails if the caller has gone, so what /proc said above was about the caller.
        (self.calls).replace(self.call, fd, socket, flags & libc::O_CLOEXEC != 0)?;
        set_nonblocking(socket, flags & libc::O_NONBLOCK != 0)?;
        let mut unwatched = None;
        for (epoll, event) in registrations {
            let carry = || {
                let epoll = Caller(thread).descriptor(epoll)?;
                old.map_or(Ok(()), |old| unregister_as(epoll.as_fd(), old, fd))?;
                register_as(epoll.as_fd(), socket, fd, event)
            };
            // The listener is still registered if the app adopted it under this number before.
            let failure = carry()
                .err()
                .filter(|error| error.kind() != io::ErrorKind::AlreadyExists);
            unwatched = unwatched.or(failure);
        }
        Ok(unwatched)
    }
}
