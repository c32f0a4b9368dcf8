//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share one `Settings`.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, thread};

use super::Settings;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct App {
    pub name: Arc<str>,
    pub command: Command,
    /// Never empty. The order is that of the descriptors.
    pub listen: Box<[Listen]>,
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

/// Moves the apps to memory of their own. The parse leaves them strewn over the pages that it
/// has freed, and a new thread allocates from other ones.
pub fn compact(apps: Vec<&mut App>) {
    if apps.is_empty() {
        return;
    }
    let copy = || {
        let mut copies = HashMap::new();
        let apps = apps.iter().map(|app| {
            let settings = copies.entry(Arc::as_ptr(&app.settings));
            let settings = settings
                .or_insert_with(|| Arc::new(Settings::clone(&app.settings)))
                .clone();
            App {
                name: (*app.name).into(),
                command: app.command.clone(),
                listen: app.listen.clone(),
                settings,
            }
        });
        apps.collect::<Vec<_>>()
    };
    let copies = thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, copy)
            .ok()?
            .join()
            .ok()
    });
    apps.into_iter()
        .zip(copies.into_iter().flatten())
        .for_each(|(app, copy)| *app = copy);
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
