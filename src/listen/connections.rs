//! The connections that have been accepted from an address.

use std::io;
use std::os::fd::AsFd;

use netlink_packet_sock_diag::unix::UnixResponse;
use netlink_packet_sock_diag::unix::nlas::Nla;
use socket2::{SockAddr, Socket};

use super::diag::{Diag, Peer, SocketInfo};
use super::listener::{Endpoint, Listener};
use crate::sys::socket::inode;

impl Listener {
    /// Those of both lanes, but for those of Unix clients in other network namespaces, which
    /// the kernel files under the client's.
    pub fn connections(&self, diag: &Diag) -> io::Result<Vec<SocketInfo>> {
        match self.place {
            Endpoint::Inet(port) if port.is_udp => return Ok(Vec::new()),
            Endpoint::Inet(port) => return diag.tcp_connections(port.address),
            Endpoint::Unix(_) => {}
        }
        // An accepted socket is bound to the same file as its listener.
        fn file(socket: &UnixResponse) -> Option<&Nla> {
            socket.nlas.iter().find(|nla| matches!(nla, Nla::Vfs(_)))
        }
        let sockets = diag.unix_sockets()?;
        let lanes: Vec<u64> = self
            .lanes
            .0
            .iter()
            .flatten()
            .map(|lane| inode(lane.as_fd()))
            .collect();
        let (lanes, others): (Vec<_>, Vec<_>) = sockets
            .iter()
            .partition(|socket| lanes.contains(&socket.header.inode.into()));
        let files: Vec<&Nla> = lanes.into_iter().filter_map(file).collect();
        let accepted = others
            .into_iter()
            .filter(|socket| file(socket).is_some_and(|f| files.contains(&f)));
        let seen = |socket: &UnixResponse| SocketInfo {
            peer: socket.peer().map(|peer| Peer::Unix(peer.into())),
            ..SocketInfo::opaque(socket.header.inode.into())
        };
        Ok(accepted.map(seen).collect())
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
