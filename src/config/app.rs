//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share one `Settings`.

use std::fmt;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;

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
    /// The exact argv, never empty.
    Argv(Box<[Box<str>]>),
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
    Unix(Box<Path>),
}

impl Address {
    pub fn port(&self) -> Option<u16> {
        match self {
            Address::Tcp(address) => Some(address.port()),
            Address::Unix(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => write!(f, "{address}"),
            Address::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Settings {
    pub dir: PathBuf,
    pub env: Vec<(String, String)>,
    pub env_file: Option<PathBuf>,
    pub handoff: Handoff,
    pub app_port: Option<NonZeroU16>,
    /// `None` is the kernel's maximum.
    pub backlog: Option<NonZeroU32>,
    pub socket_mode: u32,
    pub stop_signal: Signal,
    pub log_size: Option<NonZeroU64>,
    pub lifecycle: Lifecycle,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            dir: PathBuf::from("."),
            env: Vec::new(),
            env_file: None,
            handoff: Handoff::Auto,
            app_port: None,
            backlog: None,
            socket_mode: 0o660,
            stop_signal: Signal::SIGTERM,
            log_size: NonZeroU64::new(10_000_000),
            lifecycle: Lifecycle::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Handoff {
    Auto,
    Fds,
}

/// The settings that the policy decides by. `None` is a limit that is off.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lifecycle {
    pub idle_timeout: Option<Duration>,
    pub max_requests: Option<NonZeroU64>,
    pub start_timeout: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub drain_quiet: Option<Duration>,
    pub stop_timeout: Option<Duration>,
}

impl Default for Lifecycle {
    fn default() -> Self {
        Lifecycle {
            idle_timeout: None,
            max_requests: None,
            start_timeout: Some(Duration::from_secs(60)),
            drain_timeout: Some(Duration::from_secs(30)),
            drain_quiet: Some(Duration::from_secs(5)),
            stop_timeout: Some(Duration::from_secs(90)),
        }
    }
}
