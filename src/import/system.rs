//! What inetd and xinetd take from the rest of /etc and from the resolver.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use super::daemon::Daemon;
use super::input::InputFile;
use super::service::Transport;
use crate::config::{Diagnostic, Error, quoted};

pub struct SystemFiles {
    etc: PathBuf,
    ports: HashMap<(String, Transport), u16>,
    /// The users that some group lists as members.
    members: HashSet<String>,
    pub daemon: Daemon,
    pub resolve: fn(&str) -> io::Result<Vec<IpAddr>>,
}

impl SystemFiles {
    pub fn read(etc: &Path) -> Result<SystemFiles, Error> {
        if !etc.is_dir() {
            return Err(Diagnostic::new("not a folder").in_file(etc, &[]));
        }
        let mut system = SystemFiles {
            etc: etc.to_owned(),
            ports: HashMap::new(),
            members: HashSet::new(),
            daemon: Daemon::beside(etc),
            resolve: |host| Ok((host, 0).to_socket_addrs()?.map(|to| to.ip()).collect()),
        };
        for (_, line) in system.file("services")?.iter().flat_map(InputFile::lines) {
            system.add_service(line);
        }
        for (_, line) in system.file("group")?.iter().flat_map(InputFile::lines) {
            let members = line.split(':').nth(3).unwrap_or_default().split(',');
            system.members.extend(members.map(str::to_owned));
        }
        Ok(system)
    }

    /// A file that is there but cannot be read is an error: it may hold a restriction.
    pub fn file(&self, name: &str) -> Result<Option<InputFile>, Error> {
        let path = self.etc.join(name);
        match path.try_exists() {
            Ok(false) => Ok(None),
            _ => InputFile::read(&path).map(Some),
        }
    }

    /// A line of services(5): name, port/protocol, aliases.
    fn add_service(&mut self, line: &str) -> Option<()> {
        let mut words = line.split('#').next()?.split_whitespace();
        let name = words.next()?;
        let (port, protocol) = words.next()?.split_once('/')?;
        let (port, transport) = (port.parse().ok()?, Transport::of_protocol(protocol)?);
        for name in words.chain([name]) {
            let key = (name.to_lowercase(), transport);
            self.ports.entry(key).or_insert(port);
        }
        Some(())
    }

    /// `service` is a name or a number.
    pub fn port(&self, service: &str, transport: Transport) -> Result<u16, Diagnostic> {
        if service.bytes().all(|byte| byte.is_ascii_digit()) {
            return port_number(service);
        }
        let port = self.ports.get(&(service.to_lowercase(), transport));
        port.copied().ok_or_else(|| {
            let (service, file) = (quoted(service), self.etc.join("services"));
            let (protocol, file) = (transport.protocol(), file.display());
            Diagnostic::new(format!("{file} has no {protocol} service {service}"))
                .hint("give the port as a number")
        })
    }

    /// In the resolver's order. Never empty.
    pub fn addresses(
        &self,
        host: &str,
        is_wanted: impl Fn(&IpAddr) -> bool,
    ) -> Result<Vec<IpAddr>, Diagnostic> {
        let refuse = |cause: &str| Diagnostic::bad_value(host, cause);
        let mut all = match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => vec![ip],
            // An address has no place for the zone, and the resolver would read "010" as octal.
            Err(_) if host.contains('%') || !host.contains(char::is_alphabetic) => {
                return Err(refuse("is neither a plain IP address nor a host name"));
            }
            Err(_) => (self.resolve)(host)
                .map_err(|error| refuse(&format!("cannot be resolved: {error}")))?,
        };
        all.retain(is_wanted);
        if all.is_empty() {
            return Err(refuse("has no address of the service's IP version"));
        }
        Ok(all)
    }

    pub fn has_supplementary_groups(&self, user: &str) -> bool {
        self.members.contains(user)
    }
}

pub fn port_number(text: &str) -> Result<u16, Diagnostic> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| Diagnostic::bad_value(text, "is not a port from 1 to 65535"))
}
