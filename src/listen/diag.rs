//! Asks the kernel about sockets that zso does not hold, through `sock_diag` netlink.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::{Nla, TcpInfo};
use netlink_packet_sock_diag::inet::{self, InetRequest, InetResponse, SocketId};
use netlink_packet_sock_diag::unix::{self, ShowFlags, UnixRequest, UnixResponse};
use netlink_packet_sock_diag::{SockDiagMessage, constants};
use socket2::{Domain, Protocol, Socket, Type};

use crate::protocol::{Connection, ConnectionStage};
use crate::sys::socket::inode;

/// A peer that has acknowledged nothing for this long, of all that was sent again, is gone.
const UNACKNOWLEDGED: Duration = Duration::from_secs(120);
const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// A connection on one of zso's addresses.
#[derive(Debug, Clone, Copy)]
pub struct SocketInfo {
    pub connection: Connection,
    /// 0 while no process has it: before `accept`, and after `close`.
    pub inode: u64,
    pub peer: Option<Peer>,
    /// For TCP, the address that the client dialled.
    pub local: Option<SocketAddr>,
    /// For TCP, the kernel's number for it, which grows with each that it shows.
    pub cookie: u64,
    /// The app has not closed its side.
    pub is_live: bool,
}

/// What has become of the socket at the other end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FarEnd {
    /// A process of this machine has it, with this inode. It may have shut down its half.
    Held(u64),
    Closed,
    /// It is on another machine, or zso cannot tell.
    Unknown,
}

/// The other end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Inet(SocketAddr),
    /// With its inode, which is 0 once it is closed.
    Unix(u64),
}

impl Peer {
    /// How a socket of zso's own shows as the other end.
    pub fn of(socket: &Socket) -> Peer {
        let inet = socket
            .local_addr()
            .ok()
            .and_then(|address| address.as_socket());
        inet.map_or_else(
            || Peer::Unix(inode(socket.as_fd())),
            |own| Peer::Inet((own.ip(), own.port()).into()),
        )
    }
}

impl SocketInfo {
    /// A connection for which the kernel keeps no counters, as for a Unix one.
    pub fn opaque(inode: u64) -> SocketInfo {
        SocketInfo {
            connection: Connection::unanswered(inode),
            inode,
            peer: None,
            local: None,
            cookie: 0,
            is_live: true,
        }
    }
}

impl FarEnd {
    fn of(inode: u64) -> FarEnd {
        match inode {
            0 => FarEnd::Closed,
            inode => FarEnd::Held(inode),
        }
    }
}

pub struct Diag(Socket);

impl Diag {
    pub fn open() -> io::Result<Diag> {
        let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
        Ok(Diag(Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::DGRAM,
            Some(protocol),
        )?))
    }

    /// The TCP connections that a listener on `address` has made or is making.
    pub fn tcp_connections(&self, address: SocketAddr) -> io::Result<Vec<SocketInfo>> {
        use inet::StateFlags as State;
        let states =
            State::all() - State::LISTEN - State::TIME_WAIT - State::CLOSE - State::SYN_SENT;
        let mut seen = Vec::new();
        self.inet(constants::IPPROTO_TCP, address, states, |socket| {
            let id = &socket.header.socket_id;
            let is_own = address.ip().is_unspecified() || id.source_address == address.ip();
            if is_own && !has_vanished(socket) {
                let connection = connection(socket);
                let peer =
                    SocketAddr::new(id.destination_address.to_canonical(), id.destination_port);
                seen.push(SocketInfo {
                    connection,
                    inode: socket.header.inode.into(),
                    peer: Some(Peer::Inet(peer)),
                    cookie: u64::from_ne_bytes(id.cookie),
                    is_live: [constants::TCP_ESTABLISHED, constants::TCP_CLOSE_WAIT]
                        .contains(&socket.header.state),
                    local: Some(SocketAddr::new(
                        id.source_address.to_canonical(),
                        id.source_port,
                    )),
                });
            }
        })?;
        Ok(seen)
    }

    /// The connection, if a process still has it. The kernel looks up just this one.
    pub fn find_again(&self, seen: &SocketInfo) -> Option<Connection> {
        let (Some(local), Some(Peer::Inet(peer))) = (seen.local, seen.peer) else {
            let sockets = self.unix(seen.inode as u32, ShowFlags::empty(), 0).ok()?;
            return sockets.first().map(|_| seen.connection);
        };
        let socket = self
            .tcp_socket(local, peer, seen.cookie.to_ne_bytes())
            .ok()??;
        let is_held = u64::from(socket.header.inode) == seen.inode && !has_vanished(&socket);
        is_held.then_some(seen.connection)
    }

    pub fn far_end(&self, seen: &SocketInfo) -> FarEnd {
        match (seen.local, seen.peer) {
            (Some(local), Some(Peer::Inet(peer))) => self.tcp_far_end(local, peer),
            (_, Some(Peer::Unix(inode))) => FarEnd::of(inode),
            (None, Some(Peer::Inet(_))) | (_, None) => FarEnd::Unknown,
        }
    }

    pub fn tcp_far_end(&self, local: SocketAddr, peer: SocketAddr) -> FarEnd {
        if !is_local(local, peer) {
            return FarEnd::Unknown;
        }
        match self.tcp_socket(peer, local, ANY_COOKIE) {
            Ok(socket) => FarEnd::of(socket.map_or(0, |socket| socket.header.inode.into())),
            Err(_) => FarEnd::Unknown,
        }
    }

    fn tcp_socket(
        &self,
        local: SocketAddr,
        peer: SocketAddr,
        cookie: [u8; 8],
    ) -> io::Result<Option<Box<InetResponse>>> {
        let request = InetRequest {
            family: if local.is_ipv4() {
                constants::AF_INET
            } else {
                constants::AF_INET6
            },
            protocol: constants::IPPROTO_TCP,
            extensions: inet::ExtensionFlags::INFO,
            states: inet::StateFlags::all(),
            socket_id: SocketId {
                source_port: local.port(),
                destination_port: peer.port(),
                source_address: local.ip(),
                destination_address: peer.ip(),
                interface_id: 0,
                cookie,
            },
        };
        let mut found = None;
        let asked = self.ask(SockDiagMessage::InetRequest(request), 0, |reply| {
            // With no such connection, the kernel shows the listener that would make one.
            if let SockDiagMessage::InetResponse(socket) = reply {
                found = Some(socket).filter(|it| it.header.state != constants::TCP_LISTEN);
            }
        });
        match asked {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            Ok(()) | Err(_) => Ok(found),
        }
    }

    /// The ports on which a handshake is under way.
    pub fn handshaking_ports(&self) -> Vec<u16> {
        let mut ports = Vec::new();
        for any in every_family(0) {
            let _ = self.inet(
                constants::IPPROTO_TCP,
                any,
                inet::StateFlags::SYN_RECV,
                |socket| ports.push(socket.header.socket_id.source_port),
            );
        }
        ports
    }

    /// The sockets in `states` with the family and the port, unless 0, of `address`. The IPv4
    /// clients of a dual-stack listener belong to its family.
    pub fn inet(
        &self,
        protocol: u8,
        address: SocketAddr,
        states: inet::StateFlags,
        mut each: impl FnMut(&InetResponse),
    ) -> io::Result<()> {
        let (family, any) = match address {
            SocketAddr::V4(_) => (constants::AF_INET, SocketId::new_v4()),
            SocketAddr::V6(_) => (constants::AF_INET6, SocketId::new_v6()),
        };
        let request = InetRequest {
            family,
            protocol,
            extensions: inet::ExtensionFlags::INFO,
            states,
            socket_id: SocketId {
                source_port: address.port(),
                ..any
            },
        };
        self.ask(SockDiagMessage::InetRequest(request), NLM_F_DUMP, |reply| {
            if let SockDiagMessage::InetResponse(socket) = reply {
                each(&socket);
            }
        })
    }

    /// Every Unix socket that a process has, with the file that it is bound to.
    pub fn unix_sockets(&self) -> io::Result<Vec<UnixResponse>> {
        self.unix(0, ShowFlags::VFS | ShowFlags::PEER, NLM_F_DUMP)
    }

    /// The other ends of the connections in a Unix listener's queue.
    pub fn unix_queue(&self, inode: u32) -> io::Result<Vec<FarEnd>> {
        let listener = self.unix(inode, ShowFlags::ICONS, 0)?.pop();
        let peers = listener
            .iter()
            .filter_map(UnixResponse::pending_connections);
        Ok(peers
            .flatten()
            .map(|&inode| FarEnd::of(inode.into()))
            .collect())
    }

    pub fn unix_queue_length(&self, inode: u32) -> io::Result<u32> {
        let listener = self.unix(inode, ShowFlags::RQLEN, 0)?.pop();
        listener
            .and_then(|listener| listener.number_of_pending_connection())
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn unix(&self, inode: u32, show_flags: ShowFlags, flags: u16) -> io::Result<Vec<UnixResponse>> {
        let state_flags = unix::StateFlags::all();
        let request = UnixRequest {
            state_flags,
            inode,
            show_flags,
            cookie: ANY_COOKIE,
        };
        let mut sockets = Vec::new();
        self.ask(SockDiagMessage::UnixRequest(request), flags, |reply| {
            if let SockDiagMessage::UnixResponse(socket) = reply {
                sockets.push(*socket);
            }
        })?;
        Ok(sockets)
    }

    /// The kernel makes each part of its reply inside the call that sends or reads, so this
    /// never waits.
    fn ask(
        &self,
        request: SockDiagMessage,
        flags: u16,
        mut each: impl FnMut(SockDiagMessage),
    ) -> io::Result<()> {
        let mut message = NetlinkMessage::from(request);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let mut buffer = vec![0; 32 * 1024];
        let length = message.buffer_len();
        message.serialize(&mut buffer[..length]);
        self.0.send(&buffer[..length])?;

        // A part that cannot be parsed must not end the reading, or the rest would be taken
        // for the next reply.
        let mut result = Ok(());
        loop {
            let length = (&self.0).read(&mut buffer)?;
            for part in parts(&buffer[..length]) {
                match part {
                    Ok(NetlinkPayload::InnerMessage(reply)) => each(reply),
                    Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                    Ok(NetlinkPayload::Done(done)) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    Ok(NetlinkPayload::Done(_)) => return result,
                    Ok(_) => {}
                    Err(error) => result = Err(error),
                }
            }
            if flags & NLM_F_DUMP == 0 {
                return result;
            }
        }
    }
}

/// The messages of one datagram. Each starts with its length, and is padded to four bytes.
fn parts(mut rest: &[u8]) -> impl Iterator<Item = io::Result<NetlinkPayload<SockDiagMessage>>> {
    std::iter::from_fn(move || {
        let length = (u32::from_ne_bytes(*rest.first_chunk()?) as usize).clamp(1, rest.len());
        let part = NetlinkMessage::deserialize(&rest[..length]);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        let part = part.map_err(|error| io::Error::other(error.to_string()));
        Some(part.map(|part| part.payload))
    })
}

pub(super) fn every_family(port: u16) -> [SocketAddr; 2] {
    [
        (Ipv4Addr::UNSPECIFIED, port).into(),
        (Ipv6Addr::UNSPECIFIED, port).into(),
    ]
}

/// Whether the machine has so many sockets in `TIME_WAIT` that a listing, which walks over them
/// all, takes longer than reading a server's descriptors.
pub fn listing_is_slow() -> bool {
    const MANY: u32 = 2000;
    let counts = std::fs::read_to_string("/proc/net/sockstat").unwrap_or_default();
    let waiting = counts
        .split_whitespace()
        .skip_while(|&word| word != "tw")
        .nth(1);
    waiting
        .and_then(|it| it.parse().ok())
        .is_some_and(|it: u32| it > MANY)
}

/// Whether both ends of a connection are on this machine.
pub fn is_local(local: SocketAddr, peer: SocketAddr) -> bool {
    let peer = peer.ip().to_canonical();
    peer.is_loopback() || peer == local.ip().to_canonical()
}

fn tcp_info(socket: &InetResponse) -> Option<&TcpInfo> {
    socket.nlas.iter().find_map(|nla| match nla {
        Nla::TcpInfo(info) => Some(info),
        _ => None,
    })
}

/// Keep-alive finds a silent peer that is gone. With data in flight the kernel would go on
/// trying for a quarter of an hour.
fn has_vanished(socket: &InetResponse) -> bool {
    tcp_info(socket).is_some_and(|info| {
        info.retransmits > 0 && Duration::from_millis(info.last_ack_recv.into()) > UNACKNOWLEDGED
    })
}

fn connection(socket: &InetResponse) -> Connection {
    let (header, info) = (&socket.header, tcp_info(socket));
    let since = |ms: u32| Duration::from_millis(ms.into());
    let stage = match info {
        // With TCP Fast Open a process can hold a connection in this state.
        _ if header.state == constants::TCP_SYN_RECV && header.inode == 0 => {
            ConnectionStage::HalfOpen
        }
        Some(info) if info.data_segs_in == 0 && info.data_segs_out == 0 => ConnectionStage::Unused,
        Some(info) if header.recv_queue == 0 && header.send_queue == 0 && spoke_last(info) => {
            ConnectionStage::Answered
        }
        _ => ConnectionStage::Unanswered,
    };
    let silent = since(info.map_or(0, |info| info.last_data_sent.min(info.last_data_recv)));
    Connection {
        // The inode is also how a process's descriptors name it.
        id: match header.inode {
            0 => u64::from_ne_bytes(header.socket_id.cookie) | 1 << 63,
            inode => inode.into(),
        },
        stage,
        silent,
        is_pooled: false,
    }
}

/// The kernel's times are in ticks of up to 10 ms, so a quick answer ties with its request.
/// Then it came last if the client has acknowledged something since, or has only asked once.
fn spoke_last(info: &TcpInfo) -> bool {
    let tie_break = info.last_ack_recv < info.last_data_recv || info.data_segs_in <= 1;
    info.data_segs_out > 0
        && (info.last_data_sent < info.last_data_recv
            || info.last_data_sent == info.last_data_recv && tie_break)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn message(kind: u16, body: &[u8]) -> Vec<u8> {
        let length = 16 + body.len();
        let mut bytes = [
            &(length as u32).to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &[0; 10],
            body,
        ]
        .concat();
        bytes.resize(length.next_multiple_of(4), 0);
        bytes
    }

    proptest! {
        #[test]
        fn the_end_is_found_after_any_parts_that_make_no_sense(
            bodies in vec((prop_oneof![Just(constants::AF_UNIX), Just(constants::AF_INET), any::<u8>()], vec(any::<u8>(), 0..120)), 0..8),
        ) {
            let mut datagram = Vec::new();
            for (family, rest) in &bodies {
                datagram.extend(message(constants::SOCK_DIAG_BY_FAMILY, &[&[*family], &rest[..]].concat()));
            }
            datagram.extend(message(libc::NLMSG_DONE as u16, &[0; 4]));
            let parts = Vec::from_iter(parts(&datagram));
            prop_assert_eq!(parts.len(), bodies.len() + 1);
            prop_assert!(matches!(parts.last(), Some(Ok(NetlinkPayload::Done(_)))));
        }

        #[test]
        fn any_lengths_come_to_an_end(words in vec(prop_oneof![0..40_u32, any::<u32>()], 0..40)) {
            let datagram = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
            prop_assert!(parts(&datagram).take(100).count() <= words.len());
        }
    }
}
