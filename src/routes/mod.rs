//! The part of a web server's configuration that sends each app's `hosts` to its socket.
//!
//! A route opens a connection for each request, so that zso counts requests and no pool keeps an
//! app awake. Names and paths are written as they are: `config` lets none through that could be
//! read as syntax.

mod caddy;
mod file;
mod nginx;

use std::time::Duration;

use ipnet::IpNet;

pub use file::RouteFile;

use crate::config::{Address, AppConfig, HostName, RouteFormat, RouteSettings, reachable};

/// On top of `startTimeout`. The same limit ends a silent WebSocket or stream.
const SILENCE: Duration = Duration::from_secs(24 * 60 * 60);
/// nginx counts milliseconds, on some machines in 31 bits.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 24 * 60 * 60);

pub struct Route<'a> {
    app: &'a str,
    hosts: &'a [HostName],
    upstream: Address,
    /// The app sees only the web server, so it is for that to keep strangers out.
    allow_from: Option<&'a [IpNet]>,
    /// How long the web server waits for the app, in seconds.
    timeout: u64,
}

impl Route<'_> {
    /// `bound` gives the real address for a place in the app's `listen`.
    pub fn of(app: &AppConfig, bound: impl FnOnce(usize) -> Option<Address>) -> Option<Route<'_>> {
        let upstream = match bound(app.routed_address()?)? {
            Address::Tcp(address) => Address::Tcp(reachable(address)),
            other => other,
        };
        let start = app.settings.start_timeout.unwrap_or(LONGEST_WAIT);
        Some(Route {
            app: &app.name,
            hosts: &app.hosts,
            upstream,
            allow_from: app.settings.allow_from.as_deref(),
            timeout: (start + SILENCE).min(LONGEST_WAIT).as_secs(),
        })
    }
}

pub fn render(settings: &RouteSettings, routes: &[Route<'_>]) -> RouteFile {
    let sites = match settings.format {
        RouteFormat::Caddy => caddy::render(settings, routes),
        RouteFormat::Nginx => nginx::render(settings, routes, has_ipv6()),
    };
    RouteFile {
        path: settings.file.clone(),
        text: format!(
            "{} from the hosts of its apps. Changes made here are lost.\n{sites}",
            RouteSettings::MARK
        ),
    }
}

/// nginx does not start if the kernel lacks a family that it is told to listen on.
fn has_ipv6() -> bool {
    let socket = socket2::Socket::new(socket2::Domain::IPV6, socket2::Type::STREAM, None);
    !socket.is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}

fn indented(lines: &str, indent: &str) -> String {
    let lines = lines.trim().lines();
    lines.map(|line| format!("{indent}{line}\n")).collect()
}
