//! Finds queued connections that are no clients. Many servers connect to their own address as they
//! stop, to wake the thread that accepts. That connection would start the app again, for ever.

use std::mem::MaybeUninit;

use nix::unistd::geteuid;
use socket2::Socket;

use super::diag::{Diag, FarEnd};
use super::listener::{Listener, Place};
use crate::protocol::{Lane, Stage};
use crate::sys::socket::inode;

impl Listener {
    /// Whether everybody in the queues has hung up without a word, or is one of `own`.
    ///
    /// A Unix queue does not show who has said something: see [`has_spoken`]. Such a client is
    /// queued again, which only root can do in another user's name.
    pub fn has_only_ghosts(&self, own: &[u64], diag: &Diag) -> bool {
        match &self.place {
            Place::Inet(port) if port.is_udp => false,
            Place::Inet(_) => self.connections(diag).is_ok_and(|all| {
                let mut queued = all.iter().filter(|seen| seen.inode == 0 && seen.is_live);
                queued.all(|seen| {
                    let is_silent = seen.connection.stage == Stage::Unused;
                    own.contains(&seen.cookie) || is_silent && diag.far_end(seen) == FarEnd::Closed
                })
            }),
            Place::Unix(path) if path.is_shared() && !geteuid().is_root() => false,
            Place::Unix(_) => {
                (Lane::BOTH.iter().filter_map(|&lane| self.socket(lane))).all(|lane| {
                    let peers = diag.unix_queue(inode(lane) as u32);
                    peers.is_ok_and(|peers| peers.iter().all(|&peer| peer == FarEnd::Closed))
                })
            }
        }
    }
}

pub fn has_spoken(client: &Socket) -> bool {
    (client.peek(&mut [MaybeUninit::uninit()])).is_ok_and(|length| length > 0)
}
