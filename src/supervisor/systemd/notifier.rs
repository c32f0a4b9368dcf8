//! Sends sd_notify messages. What the manager is too busy to take waits here, so that the loop
//! never does.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;

use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

use crate::listen::{FdStore, StoreChange};
use crate::sys::socket::poll_for;

/// How long a start or an exit waits for a manager that makes no progress.
const PATIENCE_MS: u16 = 30_000;
/// Of the messages that a manager does not read, the newest are kept.
const BACKLOG: usize = 64;

pub struct Notifier {
    socket: UnixDatagram,
    address: SocketAddr,
    /// They go ahead of the store's changes, of which there may be thousands.
    messages: VecDeque<String>,
    pub store: Rc<FdStore>,
    has_failed: bool,
}

impl Notifier {
    /// `name` is a path, or `@` and an abstract name.
    pub fn open(name: &OsStr) -> io::Result<Notifier> {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(name)?,
        };
        let socket = UnixDatagram::unbound()?;
        // Only a connected socket learns when the receiver has room again.
        socket.connect_addr(&address)?;
        socket.set_nonblocking(true)?;
        Ok(Notifier {
            socket,
            address,
            messages: VecDeque::new(),
            store: FdStore::new(),
            has_failed: false,
        })
    }

    pub fn log_event(&mut self, message: String) {
        if self.messages.len() == BACKLOG {
            self.messages.pop_front();
        }
        self.messages.push_back(message);
    }

    /// Sends what the manager has room for. Returns whether that was all.
    pub fn flush(&mut self) -> bool {
        while let Some(message) = self.messages.pop_front() {
            if !self.send(&message, None) {
                self.messages.push_front(message);
                return false;
            }
        }
        let store = self.store.clone();
        let mut changes = store.changes.borrow_mut();
        while let Some(change) = changes.front() {
            let is_sent = match change {
                // Unless told not to poll, systemd drops a socket that an app shuts down.
                StoreChange::Add(name, fd) => self.send(
                    &format!("FDSTORE=1\nFDPOLL=0\nFDNAME={name}"),
                    Some(fd.as_fd()),
                ),
                StoreChange::Remove(name) => {
                    self.send(&format!("FDSTOREREMOVE=1\nFDNAME={name}"), None)
                }
            };
            if !is_sent {
                return false;
            }
            changes.pop_front();
        }
        true
    }

    /// Waits until the manager has acted on everything. For before the loop and after it.
    pub fn settle(&mut self) {
        let wait =
            |fd: BorrowedFd<'_>, interest| !poll_for(fd, interest, PATIENCE_MS.into()).is_empty();
        let Ok((done, barrier)) = io::pipe() else {
            return;
        };
        while !(self.flush() && self.send("BARRIER=1", Some(barrier.as_fd()))) {
            if !wait(self.socket.as_fd(), PollFlags::POLLOUT) {
                return;
            }
        }
        drop(barrier);
        wait(done.as_fd(), PollFlags::POLLIN);
    }

    /// Returns false if the message is to be sent again later.
    fn send(&mut self, message: &str, fd: Option<BorrowedFd<'_>>) -> bool {
        let fds = fd.map(|fd| [fd.as_raw_fd()]);
        let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
        let text = [IoSlice::new(message.as_bytes())];
        let send = || {
            sendmsg::<()>(
                self.socket.as_raw_fd(),
                &text,
                rights.as_slice(),
                MsgFlags::MSG_NOSIGNAL,
                None,
            )
        };
        let sent = match send() {
            // A manager that has executed itself again has a new socket.
            Err(Errno::ECONNREFUSED | Errno::ENOTCONN)
                if self.socket.connect_addr(&self.address).is_ok() =>
            {
                send()
            }
            sent => sent,
        };
        match sent {
            Ok(_) => self.has_failed = false,
            Err(Errno::EAGAIN) => return false,
            Err(error) if !self.has_failed => {
                self.has_failed = true;
                log::warn!("cannot notify the service manager: {}", error.desc());
            }
            Err(_) => {}
        }
        true
    }
}
