//! The checked value of every key. `None` is a limit that is off, or a key that is not set.

use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ecow::EcoString;
use http::StatusCode;
use ipnet::IpNet;
use nix::sys::signal::Signal;

use super::{Address, CommandLine, SocketOwner, UserAccount};

/// An app's name. Most are short enough to need no allocation.
pub type AppName = EcoString;

/// An app's working directory and environment. Most apps differ in these, so they are kept out
/// of `Settings`, which many apps can then share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ExecContext {
    pub dir: PathBuf,
    pub env: Vec<(String, String)>,
    pub env_file: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Settings {
    /// What to execute, where that is not the first word of the command.
    pub program: Option<String>,
    pub user: Option<String>,
    pub group: Option<String>,
    pub handoff: Handoff,
    pub app_port: Option<NonZeroU16>,
    /// Set exactly under `Handoff::Proxy`.
    pub upstream: Option<Address>,
    pub allow_from: Option<Vec<IpNet>>,
    /// `None` is the kernel's maximum.
    pub backlog: Option<NonZeroU32>,
    pub socket_mode: u32,
    pub socket_owner: SocketOwner,
    pub ready: Option<Ready>,
    pub keep_awake: bool,
    /// Other apps, which exist and make no loop.
    pub needs: Vec<AppName>,
    pub idle_timeout: Option<Duration>,
    pub quiet_timeout: Option<Duration>,
    pub busy: Option<CommandLine>,
    pub freeze_after: Option<Duration>,
    pub hibernate_after: Option<Duration>,
    pub max_requests: Option<NonZeroU64>,
    pub max_memory: Option<NonZeroU64>,
    pub max_age: Option<Duration>,
    pub max_connections: Option<NonZeroU32>,
    pub start_timeout: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub drain_quiet: DrainQuiet,
    pub graceful: bool,
    pub stop_signal: Signal,
    pub stop_timeout: Option<Duration>,
    pub stop_command: Option<CommandLine>,
    pub overlap: bool,
    pub start_delay: Option<Duration>,
    pub warm_up: Option<Duration>,
    pub priority: Priority,
    pub exclusive: Option<Arc<str>>,
    pub log_size: Option<NonZeroU64>,
    pub breaker: BreakerSettings,
    pub fallback: Fallback,
    pub health: Option<Health>,
    /// At most one command for each hook.
    pub hooks: Vec<(Hook, CommandLine)>,
}

const fn seconds(seconds: u64) -> Option<Duration> {
    Some(Duration::from_secs(seconds))
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            program: None,
            user: None,
            group: None,
            handoff: Handoff::Auto,
            app_port: None,
            upstream: None,
            allow_from: None,
            backlog: None,
            socket_mode: 0o660,
            socket_owner: SocketOwner::default(),
            ready: None,
            keep_awake: false,
            needs: Vec::new(),
            idle_timeout: None,
            quiet_timeout: None,
            busy: None,
            freeze_after: None,
            hibernate_after: None,
            max_requests: None,
            max_memory: None,
            max_age: None,
            max_connections: NonZeroU32::new(256),
            start_timeout: seconds(60),
            drain_timeout: seconds(30),
            drain_quiet: DrainQuiet::Default,
            graceful: false,
            stop_signal: Signal::SIGTERM,
            stop_timeout: seconds(90),
            stop_command: None,
            overlap: false,
            start_delay: None,
            warm_up: None,
            priority: Priority::Normal,
            exclusive: None,
            log_size: NonZeroU64::new(10_000_000),
            breaker: BreakerSettings::default(),
            fallback: Fallback::default(),
            health: None,
            hooks: Vec::new(),
        }
    }
}

impl Settings {
    /// A `stopCommand` is the sign of a server that zso's own processes only stand for.
    pub fn may_hibernate(&self) -> bool {
        self.handoff != Handoff::Connection && self.stop_command.is_none()
    }

    pub fn hook(&self, hook: Hook) -> Option<&CommandLine> {
        self.hooks
            .iter()
            .find(|(known, _)| *known == hook)
            .map(|(_, command)| command)
    }

    /// For how long an answered connection must be silent to count as finished. By default that
    /// cuts no request that `drainTimeout` allows.
    pub fn quiet_limit(&self) -> Option<Duration> {
        match self.drain_quiet {
            DrainQuiet::Set(limit) => limit,
            DrainQuiet::Default => Some(self.drain_timeout?.max(Duration::from_secs(30))),
        }
    }

    /// The interval of `WATCHDOG=1`, if that is the app's health check.
    pub fn watchdog(&self) -> Option<Duration> {
        let health = self.health.as_ref()?;
        health.check.is_none().then_some(health.interval)
    }

    pub fn allows(&self, client: IpAddr) -> bool {
        self.allow_from
            .as_ref()
            .is_none_or(|networks| networks.iter().any(|network| network.contains(&client)))
    }

    /// Whether an instance starts on a lane that no client reaches, because it would accept
    /// before it can serve.
    pub fn delays_clients_until_ready(&self) -> bool {
        self.ready.is_some() && !self.handoff.zso_accepts()
    }

    /// Whether the server may live outside zso's process tree, as a container does.
    pub fn is_external(&self) -> bool {
        self.handoff == Handoff::Proxy && self.stop_command.is_some()
    }
}

impl UserAccount {
    /// `None` for an app that runs as zso's own user.
    pub fn of(settings: &Settings) -> Result<Option<UserAccount>, String> {
        UserAccount::look_up(settings.user.as_deref(), settings.group.as_deref())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum DrainQuiet {
    Default,
    Set(Option<Duration>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Handoff {
    #[default]
    Auto,
    Fds,
    Stdin,
    Connection,
    Proxy,
}

impl Handoff {
    pub const NAMES: &[(&str, Handoff)] = &[
        ("auto", Handoff::Auto),
        ("fds", Handoff::Fds),
        ("stdin", Handoff::Stdin),
        ("connection", Handoff::Connection),
        ("proxy", Handoff::Proxy),
    ];

    /// Whether zso accepts the connections, and not the app.
    pub fn zso_accepts(self) -> bool {
        matches!(self, Handoff::Connection | Handoff::Proxy)
    }
}

/// How zso learns that an instance can serve.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Ready {
    /// This text in its output.
    Log(String),
    Notify,
    Check(Check),
}

/// A readiness or health check.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Check {
    /// Both are safe to put in a request. Without a `host`, the app's own is sent.
    Http {
        path: String,
        host: Option<String>,
    },
    Command(CommandLine),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Health {
    /// `None` where the app sends `WATCHDOG=1` by itself.
    pub check: Option<Check>,
    pub interval: Duration,
    pub lease: Duration,
    pub timeout: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Hook {
    Starting,
    Ready,
    Draining,
    Stopped,
    Failing,
}

impl Hook {
    pub const fn name(self) -> &'static str {
        match self {
            Hook::Starting => "starting",
            Hook::Ready => "ready",
            Hook::Draining => "draining",
            Hook::Stopped => "stopped",
            Hook::Failing => "failing",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Priority {
    Low,
    Normal,
    High,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BreakerSettings {
    pub failures: NonZeroU32,
    pub error_percent: Option<NonZeroU32>,
    pub volume: u32,
    pub window: Duration,
    pub cooldown: Duration,
}

impl Default for BreakerSettings {
    fn default() -> Self {
        BreakerSettings {
            failures: const { NonZeroU32::new(3).unwrap() },
            error_percent: NonZeroU32::new(50),
            volume: 20,
            window: Duration::from_secs(10),
            cooldown: Duration::from_secs(5),
        }
    }
}

/// What a client gets when no instance can serve it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Fallback {
    /// With the status's own words if there is no body.
    Text {
        status: StatusCode,
        body: Option<String>,
    },
    File {
        status: StatusCode,
        path: PathBuf,
    },
    /// The location is safe to put in a header.
    Redirect {
        status: StatusCode,
        location: String,
    },
    /// Another app, which exists and has a TCP or Unix address.
    App(AppName),
}

impl Fallback {
    pub const MAX_FILE: usize = 1 << 20;
}

impl Default for Fallback {
    fn default() -> Self {
        Fallback::Text {
            status: StatusCode::SERVICE_UNAVAILABLE,
            body: None,
        }
    }
}
