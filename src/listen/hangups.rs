//! Finds out whether the connections in a queue have been given up before anybody accepted them.

use std::collections::HashSet;
use std::mem::MaybeUninit;

use nix::unistd::geteuid;
use socket2::Socket;

use super::diag::{Diag, FarEnd, SocketInfo};
use super::listener::{Endpoint, Listener};
use crate::protocol::{ConnectionStage, Lane};
use crate::sys::socket::inode;

impl Listener {
    /// The other ends of the connections in the queues, but for those that are known to have sent
    /// something before they closed.
    pub fn queued_ends(&self, diag: &Diag) -> Vec<FarEnd> {
        if self.is_unix() {
            let lanes = Lane::BOTH.into_iter().filter_map(|lane| self.socket(lane));
            let queues = lanes.flat_map(|lane| diag.unix_queue(inode(lane) as u32));
            return queues.flatten().collect();
        }
        let all = self.connections(diag).unwrap_or_default().into_iter();
        let end = |seen: SocketInfo| {
            let is_silent = seen.connection.stage == ConnectionStage::Unused;
            Some(diag.far_end(&seen)).filter(|&end| is_silent || end != FarEnd::Closed)
        };
        let queued = all.filter(|seen| seen.inode == 0 && seen.is_live);
        queued.filter_map(end).collect()
    }

    /// Whether everybody in the queues has hung up without a word, or has a cookie of `own`.
    ///
    /// A Unix queue does not show who has said something: see [`has_spoken`]. Such a client is
    /// queued again, which only root can do in another user's name.
    pub fn has_no_client(&self, own: &HashSet<u64>, diag: &Diag) -> bool {
        match &self.place {
            Endpoint::Inet(port) if port.is_udp => false,
            Endpoint::Inet(_) => self.connections(diag).is_ok_and(|all| {
                let mut queued = all.iter().filter(|seen| seen.inode == 0 && seen.is_live);
                queued.all(|seen| {
                    let is_silent = seen.connection.stage == ConnectionStage::Unused;
                    own.contains(&seen.cookie) || is_silent && diag.far_end(seen) == FarEnd::Closed
                })
            }),
            Endpoint::Unix(path) if path.has_guests() && !geteuid().is_root() => false,
            Endpoint::Unix(_) => {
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
