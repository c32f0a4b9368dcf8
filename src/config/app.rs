//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share them.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use ecow::EcoString;
use smallvec::SmallVec;

use super::{Home, Settings};

/// An app's name. Most are short enough to need no allocation.
pub type Name = EcoString;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct App {
    pub name: Name,
    pub command: Command,
    /// Never empty. The order is that of the descriptors.
    pub listen: SmallVec<[Listen; 1]>,
    pub home: Arc<Home>,
    pub settings: Arc<Settings>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Command {
    /// The exact argv, never empty, with a NUL between its words.
    Argv(Box<str>),
    /// What one would type in a shell.
    Line(Box<str>),
}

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

impl App {
    pub fn has_address(&self, kind: fn(&Address) -> bool) -> bool {
        self.listen.iter().any(|listen| kind(&listen.address))
    }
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
