//! The addresses that apps listen on.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Listen {
    /// The entry in `LISTEN_FDNAMES`, where `listen` is a table.
    pub name: Option<Box<str>>,
    pub address: Address,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Udp(SocketAddr),
    Unix(Box<Path>),
}

impl Address {
    pub fn is_tcp(&self) -> bool {
        matches!(self, Address::Tcp(_))
    }

    pub fn is_udp(&self) -> bool {
        matches!(self, Address::Udp(_))
    }

    pub fn is_unix(&self) -> bool {
        matches!(self, Address::Unix(_))
    }

    pub fn port(&self) -> Option<u16> {
        match self {
            Address::Tcp(address) | Address::Udp(address) => Some(address.port()),
            Address::Unix(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => write!(f, "{address}"),
            Address::Udp(address) => write!(f, "udp:{address}"),
            Address::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}
