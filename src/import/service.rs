//! A service in a form that is common to the three formats, and how services become apps.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use super::input::Location;
use super::ip_set::IpSet;
use crate::config::{Address, Diagnostic, Handoff, name_from_path, quoted};

pub const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
/// In zso this is always both families.
pub const ANY_ADDRESS: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

impl Transport {
    pub fn of_protocol(word: &str) -> Option<Transport> {
        let all = [Transport::Tcp, Transport::Udp];
        all.into_iter().find(|one| one.protocol() == word)
    }

    pub fn of_socket_type(word: &str) -> Option<Transport> {
        match word {
            "stream" => Some(Transport::Tcp),
            "dgram" => Some(Transport::Udp),
            _ => None,
        }
    }

    pub fn protocol(self) -> &'static str {
        match self {
            Transport::Tcp => "tcp",
            Transport::Udp => "udp",
        }
    }

    pub fn address(self, ip: IpAddr, port: u16) -> Address {
        match self {
            Transport::Tcp => Address::Tcp((ip, port).into()),
            Transport::Udp => Address::Udp((ip, port).into()),
        }
    }
}

/// What a service runs, and how.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ServerSpec {
    pub command: Vec<String>,
    pub program: Option<String>,
    pub handoff: Handoff,
    pub upstream: Option<SocketAddr>,
    pub dir: String,
    pub user: Option<String>,
    pub group: Option<String>,
    pub env: BTreeMap<String, String>,
    /// By their keys in zso.toml.
    pub limits: Vec<(&'static str, u32)>,
}

impl ServerSpec {
    /// As a super-server runs it: in "/", and with `argv`, if any, starting at argv[0].
    pub fn executing(program: &str, argv: &[&str]) -> Result<ServerSpec, Diagnostic> {
        if !program.starts_with('/') {
            let cause = format!("the server {} is not an absolute path", quoted(program));
            return Err(Diagnostic::new(cause));
        }
        let mut command: Vec<String> = argv.iter().map(|&word| word.to_owned()).collect();
        let is_renamed =
            (argv.first()).is_some_and(|&name| name != program && name != basename(program));
        if !is_renamed {
            command.splice(..argv.len().min(1), [program.to_owned()]);
        }
        Ok(ServerSpec {
            command,
            program: is_renamed.then(|| program.to_owned()),
            dir: "/".to_owned(),
            ..ServerSpec::default()
        })
    }
}

/// The last part of a path.
pub fn basename(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[derive(Debug, Clone)]
pub struct ImportedService {
    pub place: Location,
    pub name: String,
    pub listen: Vec<Address>,
    pub clients: IpSet,
    pub server: ServerSpec,
}

impl ImportedService {
    /// The clients that could connect if there were no access rules.
    pub fn possible_clients(&self) -> IpSet {
        IpSet::union(self.listen.iter().map(|address| match address {
            Address::Tcp(at) | Address::Udp(at) if at.ip() != ANY_ADDRESS => {
                match at.ip().to_canonical() {
                    IpAddr::V4(_) => IpSet::ipv4(),
                    IpAddr::V6(_) => IpSet::ipv6(),
                }
            }
            _ => IpSet::all(),
        }))
    }

    /// Its transport and port, if its one socket is on `ip`.
    fn alone_on(&self, ip: IpAddr) -> Option<(Transport, u16)> {
        match self.listen[..] {
            [Address::Tcp(at)] if at.ip() == ip => Some((Transport::Tcp, at.port())),
            [Address::Udp(at)] if at.ip() == ip => Some((Transport::Udp, at.port())),
            _ => None,
        }
    }
}

/// The services and warnings of an import so far.
#[derive(Default)]
pub struct Collector {
    pub services: Vec<ImportedService>,
    pub warnings: Vec<String>,
    has_assumed_ipv4: bool,
}

impl Collector {
    pub fn warn(&mut self, place: &Location, message: impl Display) {
        self.warnings.push(format!("{place}: {message}"));
    }

    /// Warns once an import that a service gets IPv4 alone for want of a sign that it had more.
    pub fn assume_ipv4(&mut self, place: &Location, way_out: &str) {
        if !std::mem::replace(&mut self.has_assumed_ipv4, true) {
            let change = "this and any other service with no IP version listens on IPv4 only";
            let why = "zso found no sign that the old daemon opened IPv6 too";
            self.warn(place, format!("{change}: {why}; for both, {way_out}"));
        }
    }

    pub fn skip(&mut self, place: &Location, name: &str, why: &str) {
        let message = format!("service {} is left out: {why}", quoted(name));
        self.warn(place, message);
    }

    pub fn handoff(&mut self, place: &Location, transport: Transport, waits: bool) -> Handoff {
        if !waits && transport == Transport::Tcp {
            return Handoff::Connection;
        }
        if !waits {
            let change = "zso runs one server at a time on a UDP socket, as if the service waited";
            self.warn(place, change);
        }
        Handoff::Stdin
    }

    pub fn add(&mut self, mut service: ImportedService) {
        let mut seen = HashSet::new();
        service.listen.retain(|socket| seen.insert(socket.clone()));
        service.clients = service.clients.intersection(&service.possible_clients());
        if service.clients.is_empty() {
            self.skip(&service.place, &service.name, "it admits no client");
        } else {
            self.services.push(service);
        }
    }
}

/// One service for each app, with a valid name of its own.
pub fn into_apps(services: Vec<ImportedService>) -> Vec<ImportedService> {
    let mut apps: Vec<_> = merge_dual_stack(services)
        .into_iter()
        .flat_map(split)
        .collect();
    let mut taken = HashSet::new();
    let mut repeats: HashMap<String, usize> = HashMap::new();
    for app in &mut apps {
        // Leaves room for a number.
        let valid = name_from_path(Path::new(&app.name));
        let stem: String = valid.chars().take(56).collect();
        app.name = stem.clone();
        while !taken.insert(app.name.clone()) {
            let count = repeats.entry(stem.clone()).or_insert(1);
            *count += 1;
            app.name = format!("{stem}-{count}");
        }
    }
    apps
}

/// An IPv4 and an IPv6-only service with one port and one server become one dual-stack app.
fn merge_dual_stack(services: Vec<ImportedService>) -> Vec<ImportedService> {
    let mut joined: Vec<ImportedService> = Vec::new();
    let mut singles: HashMap<_, usize> = HashMap::new();
    for service in services {
        let v6 = service.alone_on(ANY_ADDRESS);
        let v6 = v6.filter(|_| service.clients.intersection(&IpSet::ipv4()).is_empty());
        if let Some(port) = v6.or(service.alone_on(ANY_IPV4)) {
            if let Some(index) = singles.remove(&(port, v6.is_none()))
                && let twin = &mut joined[index]
                && twin.server == service.server
            {
                twin.listen = vec![port.0.address(ANY_ADDRESS, port.1)];
                twin.clients = IpSet::union([twin.clients.clone(), service.clients]);
                continue;
            }
            singles.insert((port, v6.is_some()), joined.len());
        }
        joined.push(service);
    }
    joined
}

/// Descriptor 0 holds one socket, so such a service becomes one app for each address.
fn split(mut service: ImportedService) -> Vec<ImportedService> {
    if service.server.handoff != Handoff::Stdin {
        return vec![service];
    }
    let sockets = std::mem::take(&mut service.listen).into_iter();
    let parts = sockets.map(|socket| {
        let mut part = service.clone();
        part.listen = vec![socket];
        part.clients = part.clients.intersection(&part.possible_clients());
        part
    });
    parts.filter(|part| !part.clients.is_empty()).collect()
}
