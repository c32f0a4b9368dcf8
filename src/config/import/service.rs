//! What all three formats come down to, and how such services are fitted to zso's sockets.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use super::clients::Clients;
use super::source::Place;
use crate::config::error::{Fault, quoted};

pub const EVERY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
/// In zso this is always both families.
pub const EVERY_ADDRESS: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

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
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Socket {
    Ip(Transport, SocketAddr),
    Unix(String),
}

impl Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Socket::Ip(Transport::Tcp, address) => write!(f, "{address}"),
            Socket::Ip(Transport::Udp, address) => write!(f, "udp:{address}"),
            Socket::Unix(path) => write!(f, "unix:{path}"),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Handoff {
    #[default]
    Auto,
    Stdin,
    Connection,
    Proxy(SocketAddr),
}

/// Everything about a service but where, and for whom, it listens.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Server {
    pub command: Vec<String>,
    pub program: Option<String>,
    pub handoff: Handoff,
    pub dir: String,
    pub user: Option<String>,
    pub group: Option<String>,
    pub env: BTreeMap<String, String>,
    /// By their keys in zso.toml.
    pub limits: Vec<(&'static str, u32)>,
}

impl Server {
    /// As a super-server runs it: in "/", and with `argv`, if any, starting at argv[0].
    pub fn executing(program: &str, argv: &[&str]) -> Result<Server, Fault> {
        if !program.starts_with('/') {
            let cause = format!("the server {} is not an absolute path", quoted(program));
            return Err(Fault::new(cause));
        }
        let mut command: Vec<String> = argv.iter().map(|&word| word.to_owned()).collect();
        let is_renamed =
            (argv.first()).is_some_and(|&name| name != program && name != base(program));
        if !is_renamed {
            command.splice(..argv.len().min(1), [program.to_owned()]);
        }
        Ok(Server {
            command,
            program: is_renamed.then(|| program.to_owned()),
            dir: "/".to_owned(),
            ..Server::default()
        })
    }
}

/// The last part of a path.
pub fn base(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[derive(Debug, Clone)]
pub struct Service {
    pub place: Place,
    pub name: String,
    pub listen: Vec<Socket>,
    pub clients: Clients,
    pub server: Server,
}

impl Service {
    /// Those who could reach the sockets if nobody were turned away.
    pub fn reach(&self) -> Clients {
        Clients::union(self.listen.iter().map(|socket| match socket {
            Socket::Ip(_, address) if address.ip() == EVERY_ADDRESS => Clients::all(),
            Socket::Ip(_, address) if address.ip().to_canonical().is_ipv4() => Clients::ipv4(),
            Socket::Ip(..) => Clients::ipv6(),
            Socket::Unix(_) => Clients::all(),
        }))
    }

    /// Its transport and port, if its one socket is on `ip`.
    fn alone_on(&self, ip: IpAddr) -> Option<(Transport, u16)> {
        match self.listen[..] {
            [Socket::Ip(transport, at)] if at.ip() == ip => Some((transport, at.port())),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Found {
    pub services: Vec<Service>,
    pub warnings: Vec<String>,
}

impl Found {
    pub fn warn(&mut self, place: &Place, message: impl Display) {
        self.warnings.push(format!("{place}: {message}"));
    }

    pub fn leave_out(&mut self, place: &Place, name: &str, why: &str) {
        self.warn(
            place,
            format!("service {} is left out: {why}", quoted(name)),
        );
    }

    pub fn handoff(&mut self, place: &Place, transport: Transport, waits: bool) -> Handoff {
        if !waits && transport == Transport::Tcp {
            return Handoff::Connection;
        }
        if !waits {
            let change = "zso runs one server at a time on a UDP socket, as if the service waited";
            self.warn(place, change);
        }
        Handoff::Stdin
    }

    pub fn add(&mut self, mut service: Service) {
        let mut seen = HashSet::new();
        service.listen.retain(|socket| seen.insert(socket.clone()));
        service.clients = service.clients.within(&service.reach());
        if service.clients.is_empty() {
            self.leave_out(&service.place, &service.name, "it admits no client");
        } else {
            self.services.push(service);
        }
    }
}

/// One service for each app, with a valid name of its own.
pub fn arrange(services: Vec<Service>) -> Vec<Service> {
    let mut apps: Vec<_> = join_twins(services).into_iter().flat_map(split).collect();
    let mut taken = HashSet::new();
    let mut repeats: HashMap<String, usize> = HashMap::new();
    for app in &mut apps {
        // Leaves room for a number.
        let valid = crate::config::name::of_folder(Path::new(&app.name));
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
fn join_twins(services: Vec<Service>) -> Vec<Service> {
    let mut joined: Vec<Service> = Vec::new();
    let mut singles: HashMap<_, usize> = HashMap::new();
    for service in services {
        let v6 = service.alone_on(EVERY_ADDRESS);
        let v6 = v6.filter(|_| service.clients.within(&Clients::ipv4()).is_empty());
        if let Some(port) = v6.or(service.alone_on(EVERY_IPV4)) {
            if let Some(index) = singles.remove(&(port, v6.is_none()))
                && let twin = &mut joined[index]
                && twin.server == service.server
            {
                twin.listen = vec![Socket::Ip(port.0, (EVERY_ADDRESS, port.1).into())];
                twin.clients = Clients::union([twin.clients.clone(), service.clients]);
                continue;
            }
            singles.insert((port, v6.is_some()), joined.len());
        }
        joined.push(service);
    }
    joined
}

/// Descriptor 0 holds one socket, so such a service becomes one app for each address.
fn split(mut service: Service) -> Vec<Service> {
    if service.server.handoff != Handoff::Stdin {
        return vec![service];
    }
    let sockets = std::mem::take(&mut service.listen).into_iter();
    let parts = sockets.map(|socket| {
        let mut part = service.clone();
        part.listen = vec![socket];
        part.clients = part.clients.within(&part.reach());
        part
    });
    parts.filter(|part| !part.clients.is_empty()).collect()
}
