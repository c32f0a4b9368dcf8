//! A listener that only zso's probes reach. An instance starts on it when it must get no client
//! before it is ready, and clients wait on both lanes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::listener::{Endpoint, Listener, ProbeListener};
use crate::protocol::Lane;
use crate::sys::socket::set_signals;

impl Listener {
    pub fn open_aside(&mut self, lane: Lane) -> io::Result<()> {
        let (socket, file) = match &self.place {
            Endpoint::Unix(path) => {
                let (socket, file) = path.bind_nameless()?;
                self.listen(&socket)?;
                (socket, Some(file))
            }
            Endpoint::Inet(_) => (self.new_lane(&[])?.ok_or(io::ErrorKind::Unsupported)?, None),
        };
        set_signals(socket.as_fd(), false)?;
        self.aside = Some(Box::new(ProbeListener { lane, socket, file }));
        Ok(())
    }

    /// Returns whether there was one.
    pub fn close_aside(&mut self, lane: Lane) -> bool {
        self.aside.take_if(|aside| aside.lane == lane).is_some()
    }

    pub(super) fn aside(&self, lane: Lane) -> Option<&ProbeListener> {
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
