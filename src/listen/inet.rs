//! The lanes of a TCP or UDP address: two sockets in one `SO_REUSEPORT` group, with a program
//! that says which of them a new client reaches.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::programs::{self, Routes};
use crate::config::{Address, reachable};
use crate::protocol::{Lane, Share};
use crate::sys::socket::{Program, attach};

/// Accepted sockets inherit this, so that a peer that has vanished keeps an app awake for two
/// minutes and not for good.
pub const KEEP_ALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Clone, Copy)]
pub struct InetSocket {
    /// With the real port, once a lane is bound.
    pub address: SocketAddr,
    pub is_udp: bool,
    /// The address is IPv4, and the sockets are IPv6 ones that are bound to its mapped form.
    pub is_mapped: bool,
    /// The kernel numbers a group's members in the order in which they joined it.
    pub eldest: Lane,
}

impl InetSocket {
    pub fn address(&self) -> Address {
        if self.is_udp {
            Address::Udp(self.address)
        } else {
            Address::Tcp(self.address)
        }
    }

    fn name(&self) -> SocketAddr {
        match self.address.ip() {
            IpAddr::V4(ip) if self.is_mapped => (ip.to_ipv6_mapped(), self.address.port()).into(),
            IpAddr::V4(_) | IpAddr::V6(_) => self.address,
        }
    }

    /// A socket that is not yet bound.
    pub fn socket(&self) -> io::Result<Socket> {
        let kind = if self.is_udp {
            Type::DGRAM
        } else {
            Type::STREAM
        };
        let socket = Socket::new(Domain::for_address(self.name()), kind.nonblocking(), None)?;
        if self.name().is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // With UDP, `SO_REUSEADDR` would let another user share the port.
        if !self.is_udp {
            socket.set_reuse_address(true)?;
            // A client that comes before the app has set its options misses them, and servers
            // that set this one count on it: without it their replies take 40 ms.
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_keepalive(&KEEP_ALIVE)?;
        } else if self.name().is_ipv4() {
            // Servers reply by it, and it is recorded as a datagram arrives: too early for the
            // app that this datagram wakes.
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        Ok(socket)
    }

    /// Binds without `SO_REUSEPORT`, so that a port in use is refused.
    pub fn bind_first(&mut self, lane: &Socket) -> io::Result<()> {
        // A TCP socket gives up a port that the kernel chose when an app shuts it down, and
        // keeps one that it asked for. The chooser holds the port until the lane has it.
        let chooser;
        if self.address.port() == 0 && !self.is_udp {
            chooser = Socket::new(Domain::for_address(self.address), Type::STREAM, None)?;
            self.bind(&chooser)?;
            chooser.set_reuse_address(true)?;
        }
        self.bind(lane)
    }

    pub fn bind_beside(&mut self, lane: &Socket, others: &[&Socket]) -> io::Result<()> {
        others
            .iter()
            .try_for_each(|other| other.set_reuse_port(true))?;
        lane.set_reuse_port(true)?;
        self.bind(lane)
    }

    fn bind(&mut self, socket: &Socket) -> io::Result<()> {
        socket.bind(&self.name().into())?;
        if self.address.port() == 0 {
            self.address.set_port(
                socket
                    .local_addr()?
                    .as_socket()
                    .map_or(0, |chosen| chosen.port()),
            );
        }
        Ok(())
    }

    /// The lane's number in the group.
    pub fn number(&self, lane: Lane) -> u32 {
        u32::from(lane != self.eldest)
    }

    /// Sends new clients to `front` but for `share` of them, and `exception` to the member with
    /// its number.
    pub fn steer(
        &self,
        member: &Socket,
        front: Lane,
        share: Share,
        allowed: Option<&[IpNet]>,
        exception: Option<(SocketAddr, u32)>,
    ) -> io::Result<()> {
        attach(
            member.as_fd(),
            Program::Steering,
            &programs::steering(Routes {
                front: self.number(front),
                share,
                allowed,
                exception,
            }),
        )
    }

    /// Where zso itself reaches the port.
    pub fn reachable(&self) -> SocketAddr {
        reachable(self.address)
    }
}

/// The address from which zso dials `target` for a client, where the kernel's choice would be
/// loopback and the client did not come from there: servers trust such a peer.
pub fn source_for(client: &Socket, target: IpAddr) -> io::Result<Option<IpAddr>> {
    let ip = |address: socket2::SockAddr| Some(address.as_socket()?.ip().to_canonical());
    // A client that has reset its connection has no address left, but may have sent something.
    let peer = client.peer_addr().or_else(|_| client.local_addr())?;
    let is_stranger = ip(peer).is_some_and(|peer| !peer.is_loopback());
    if !is_stranger || !target.is_loopback() && !target.is_unspecified() {
        return Ok(None);
    }
    let suits = |source: &IpAddr| {
        let needs_scope = matches!(source, IpAddr::V6(ip) if ip.is_unicast_link_local());
        source.is_ipv4() == target.is_ipv4() && !source.is_loopback() && !needs_scope
    };
    if let Some(dialled) = ip(client.local_addr()?).filter(suits) {
        return Ok(Some(dialled));
    }
    let own = getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    let source = own.into_iter().find(suits).ok_or_else(|| {
        io::Error::other(format!(
            "this machine has only loopback addresses from which to reach {target}"
        ))
    });
    source.map(Some)
}

/// A TCP listener from which zso itself accepts.
pub fn own_port(address: SocketAddr) -> io::Result<Socket> {
    let mut port = InetSocket {
        address,
        is_udp: false,
        is_mapped: false,
        eldest: Lane::A,
    };
    let socket = port.socket()?;
    port.bind_first(&socket)?;
    socket.listen(libc::SOMAXCONN)?;
    Ok(socket)
}
