//! The listeners that an instance may adopt, and how well each suits the address that it binds.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::path::Path;

use socket2::{Domain, Socket, Type};

use super::caller::Caller;
use crate::config::Address;
use crate::sys::socket::make_unreachable;

pub struct Offer<'a> {
    pub socket: BorrowedFd<'a>,
    pub address: Address,
    /// The port that the app binds for it, if that is not the listener's own.
    pub app_port: Option<u16>,
}

impl Offer<'_> {
    pub(super) fn inet(&self) -> Option<SocketAddr> {
        match self.address {
            Address::Tcp(address) | Address::Udp(address) => Some(address),
            Address::Unix(_) => None,
        }
    }

    /// A decoy for a descriptor that has the listener, and may be accepting on it.
    pub(super) fn stand_in(&self, is_other_family: bool) -> io::Result<Socket> {
        let is_ipv6 = self.inet().is_some_and(|it| it.is_ipv6()) != is_other_family;
        let decoy = decoy(is_ipv6, self.address.is_udp())?;
        if !self.address.is_udp() {
            decoy.listen(1)?;
        }
        Ok(decoy)
    }

    /// An app that asks for an IPv4 socket may have no room for an IPv6 address. It could then
    /// tell no client's, and send no datagram. Most TCP servers do have room, so they may have a
    /// listener that also takes the IPv4 clients that they asked for.
    pub(super) fn can_serve(&self, asked: SocketAddr) -> bool {
        self.inet().is_some_and(|own| {
            asked.is_ipv6() || own.is_ipv4() || self.address.is_tcp() && own.ip().is_unspecified()
        })
    }
}

/// The offers that stand for the port of `asked`, the closest to it first.
pub fn on_port(asked: SocketAddr, is_udp: bool, offers: &[Offer<'_>]) -> Vec<usize> {
    let mut matching: Vec<_> = (offers.iter().enumerate())
        .filter_map(|(index, offer)| {
            let address = offer.inet().filter(|_| offer.address.is_udp() == is_udp)?;
            let distance = (
                offer.app_port.unwrap_or(address.port()) != asked.port(),
                address.ip() != asked.ip().to_canonical(),
                address.is_ipv4() != asked.is_ipv4(),
            );
            (!distance.0 || address.port() == asked.port()).then_some((distance, index))
        })
        .collect();
    matching.sort_unstable();
    matching.into_iter().map(|(_, index)| index).collect()
}

/// The offer that the caller means by the path `given`, seen from its descriptor `dir`.
pub fn at_path(caller: Caller, dir: RawFd, given: &Path, offers: &[Offer<'_>]) -> Option<usize> {
    offers.iter().position(
        |offer| matches!(&offer.address, Address::Unix(ours) if caller.means(dir, given, ours)),
    )
}

/// A bound socket that nobody can reach. It is of the family that was asked for, since apps go
/// on to set that family's options.
pub fn decoy(is_ipv6: bool, is_udp: bool) -> io::Result<Socket> {
    let loopback = match is_ipv6 {
        // ::1 may be switched off; the mapped address is always there.
        true => SocketAddr::from((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), 0)),
        false => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
    };
    let kind = if is_udp { Type::DGRAM } else { Type::STREAM };
    let decoy = Socket::new(Domain::for_address(loopback), kind, None)?;
    if is_ipv6 {
        decoy.set_only_v6(false)?;
    }
    decoy.bind(&loopback.into())?;
    make_unreachable(decoy.as_fd())?;
    Ok(decoy)
}
