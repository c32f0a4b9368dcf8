//! A listener that only zso's probes reach. An instance starts on it when it must get no client
//! before it is ready, and clients wait on both lanes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use socket2::Socket;

use super::listener::{Listener, Place};
use crate::protocol::Lane;
use crate::sys::socket::set_signals;

pub(super) struct Aside {
    /// The lane that it stands in for.
    lane: Lane,
    socket: Socket,
    /// A Unix socket's file, which has no name.
    pub file: Option<OwnedFd>,
}

impl Listener {
    pub fn open_aside(&mut self, lane: Lane) -> io::Result<()> {
        let (socket, file) = match &self.place {
            Place::Unix(path) => {
                let (socket, file) = path.bind_nameless()?;
                self.listen(&socket)?;
                (socket, Some(file))
            }
            Place::Inet(_) => (self.new_lane(&[])?.ok_or(io::ErrorKind::Unsupported)?, None),
        };
        set_signals(socket.as_fd(), false)?;
        self.aside = Some(Box::new(Aside { lane, socket, file }));
        Ok(())
    }

    /// Returns whether there was one.
    pub fn close_aside(&mut self, lane: Lane) -> bool {
        self.aside.take_if(|aside| aside.lane == lane).is_some()
    }

    pub(super) fn aside(&self, lane: Lane) -> Option<&Aside> {
        self.aside.as_deref().filter(|aside| aside.lane == lane)
    }

    /// The socket that the lane's instance has.
    pub fn instance_socket(&self, lane: Lane) -> Option<BorrowedFd<'_>> {
        let aside = self.aside(lane).map(|aside| aside.socket.as_fd());
        aside.or(self.socket(lane))
    }

    /// The socket that the lane's instance gets by a move.
    pub fn next_socket(&self, lane: Lane) -> Option<BorrowedFd<'_>> {
        self.socket(self.aside(lane).map_or(!lane, |_| lane))
    }
}
