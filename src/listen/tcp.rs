//! The lanes of a TCP address: two listeners in one `SO_REUSEPORT` group, with a program that
//! sends every new connection to one of them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;

use socket2::{Domain, Socket, Type};

use crate::protocol::Lane;
use crate::sys::socket::steer_group;

/// Binds the first lane, without `SO_REUSEPORT`, so that a port in use is refused. Returns the
/// address with its real port.
pub fn bind_first(mut address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    // A socket gives up a port that the kernel chose when an app shuts it down, and keeps one
    // that it asked for. The chooser holds the port until the lane has it.
    let chooser;
    if address.port() == 0 {
        chooser = socket(address)?;
        chooser.bind(&address.into())?;
        chooser.set_reuse_address(true)?;
        address.set_port(
            chooser
                .local_addr()?
                .as_socket()
                .map_or(0, |chosen| chosen.port()),
        );
    }
    let lane = socket(address)?;
    lane.set_reuse_address(true)?;
    lane.bind(&address.into())?;
    Ok((lane, address))
}

pub fn bind_second(first: &Socket, address: SocketAddr) -> io::Result<Socket> {
    first.set_reuse_port(true)?;
    let lane = socket(address)?;
    lane.set_reuse_address(true)?;
    lane.set_reuse_port(true)?;
    lane.bind(&address.into())?;
    Ok(lane)
}

fn socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Options that an app sets before an adopted `bind` are lost, and servers that set this
    // one count on it: without it their replies take 40 ms.
    socket.set_tcp_nodelay(true)?;
    Ok(socket)
}

/// Sends new connections to `front`. The kernel numbers the group's members in the order in
/// which they began to listen, so `eldest` is the lane that has listened for longer.
pub fn steer(member: &Socket, front: Lane, eldest: Lane) -> io::Result<()> {
    steer_group(member.as_fd(), u32::from(front != eldest))
}

/// Where zso itself reaches a listener on `address`. A dual-stack listener takes IPv4 too,
/// which works where IPv6 is turned off.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}
