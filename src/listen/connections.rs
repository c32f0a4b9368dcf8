//! The connections that have been accepted from an address.

use std::io;
use std::os::fd::AsFd;

use socket2::{SockAddr, Socket};

use super::diag::{Diag, SocketInfo};
use super::listener::{Endpoint, Listener};
use super::table::{SocketQuery, SocketTable};
use crate::sys::socket::inode;

impl Listener {
    /// Those of both lanes, but for those of Unix clients in other network namespaces, which
    /// the kernel files under the client's.
    pub fn connections(&self, diag: &Diag) -> io::Result<Vec<SocketInfo>> {
        let table = SocketTable::read(self.socket_query().into_iter().collect(), diag)?;
        Ok(self.connections_in(&table))
    }

    /// What a table has to answer for [`Listener::connections_in`].
    pub fn socket_query(&self) -> Option<SocketQuery> {
        match self.place {
            Endpoint::Inet(port) => (!port.is_udp).then(|| SocketQuery::tcp(port.address)),
            Endpoint::Unix(_) => Some(SocketQuery::Unix),
        }
    }

    pub fn connections_in(&self, table: &SocketTable) -> Vec<SocketInfo> {
        match self.place {
            Endpoint::Inet(port) if port.is_udp => Vec::new(),
            Endpoint::Inet(port) => table.tcp(port.address),
            Endpoint::Unix(_) => {
                let lanes = self.lanes.0.iter().flatten();
                table.unix(&Vec::from_iter(lanes.map(|lane| inode(lane.as_fd()))))
            }
        }
    }

    /// Whether `socket` is a Unix connection that was accepted from this address.
    pub fn has_accepted(&self, socket: &Socket) -> bool {
        let name = |socket: &Socket| socket.local_addr().ok().filter(SockAddr::is_unix);
        let is_lane = |own: SockAddr| {
            self.lanes
                .0
                .iter()
                .flatten()
                .filter_map(name)
                .any(|lane| lane == own)
        };
        socket.is_listener().is_ok_and(|listens| !listens) && name(socket).is_some_and(is_lane)
    }
}
