//! hosts.allow and hosts.deny, as hosts_access(5) and hosts_options(5) describe them. They bind
//! the services of a super-server that calls libwrap, which zso does not.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::input::Location;
use super::ip_set::{IpSet, leading_octets};
use super::service::Collector;
use super::system::SystemFiles;
use crate::config::{Diagnostic, Error, localhost, quoted};

struct AccessRule {
    place: Location,
    daemons: Vec<String>,
    clients: Vec<String>,
    allows: bool,
    /// Those besides the verdict.
    options: Vec<String>,
}

pub struct TcpWrappers {
    /// The first that matches decides, and a client that none matches is admitted.
    rules: Vec<AccessRule>,
    answers: HashMap<String, IpSet>,
}

impl TcpWrappers {
    pub fn read(system: &SystemFiles) -> Result<TcpWrappers, Error> {
        let mut rules = Vec::new();
        for (name, allows) in [("hosts.allow", true), ("hosts.deny", false)] {
            let Some(source) = system.file(name)? else {
                continue;
            };
            let mut lines = source.lines();
            while let Some((place, line)) = lines.next() {
                let mut line = line.to_lowercase();
                while line.ends_with('\\') {
                    line.pop();
                    line += &lines.next().map_or("", |(_, next)| next).to_lowercase();
                }
                rules.push(AccessRule::parse(place, &line, allows)?);
            }
        }
        let answers = HashMap::new();
        Ok(TcpWrappers { rules, answers })
    }

    /// `daemon` is the server's name, without its folder.
    pub fn admitted(&mut self, daemon: &str, collector: &mut Collector) -> Result<IpSet, Error> {
        let daemon = daemon.to_lowercase();
        if !self.answers.contains_key(&daemon) {
            let clients = self.decide(&daemon, collector)?;
            self.answers.insert(daemon.clone(), clients);
        }
        Ok(self.answers[&daemon].clone())
    }

    fn decide(&self, daemon: &str, collector: &mut Collector) -> Result<IpSet, Error> {
        let mut rules = Vec::new();
        for rule in &self.rules {
            if rule.names(daemon)? {
                rule.check_options(daemon, collector)?;
                rules.push(rule);
            }
        }
        // Past the last refusal everyone is admitted, whatever the rules there say.
        while rules.pop_if(|rule| rule.allows).is_some() {}

        let mut admitted = IpSet::all();
        for run in rules.chunk_by(|a, b| a.allows == b.allows).rev() {
            let matched: Result<Vec<_>, _> = run.iter().map(|rule| rule.matched(daemon)).collect();
            let matched = IpSet::union(matched?);
            admitted = match run[0].allows {
                true => IpSet::union([admitted, matched]),
                false => admitted.difference(&matched),
            };
        }
        Ok(admitted)
    }
}

impl AccessRule {
    fn parse(place: Location, line: &str, mut allows: bool) -> Result<AccessRule, Error> {
        let (mut in_brackets, mut previous) = (false, ' ');
        let mut fields = line.split(|c| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            let is_escaped = std::mem::replace(&mut previous, c) == '\\';
            c == ':' && !in_brackets && !is_escaped
        });
        let (Some(daemons), Some(clients)) = (fields.next(), fields.next()) else {
            return Err(place.error("the rule has no \":\" between daemons and clients"));
        };
        let mut options = Vec::new();
        for option in fields.filter_map(|field| words(field).into_iter().next()) {
            match option.as_str() {
                "allow" => allows = true,
                "deny" => allows = false,
                _ => options.push(option),
            }
        }
        Ok(AccessRule {
            place,
            daemons: words(daemons),
            clients: words(clients),
            allows,
            options,
        })
    }

    fn refuse(&self, word: &str, daemon: &str) -> Error {
        let (word, daemon) = (quoted(word), quoted(daemon));
        let cause = format!("{word} restricts {daemon} in a way that allowFrom cannot express");
        self.place.locate(Diagnostic::new(cause).hint(
            "use plain names of daemons and numeric addresses, or run the server through tcpd",
        ))
    }

    fn names(&self, daemon: &str) -> Result<bool, Error> {
        let mut matches = false;
        for list in self.daemons.rsplit(|word| word == "except") {
            let mut listed = false;
            for word in list {
                let name = word.split('@').next().unwrap_or(word);
                let is_named = matches!(name, "all" | "known")
                    || name == daemon
                    || (name.starts_with('.') && daemon.ends_with(name))
                    || (name.ends_with('.') && daemon.starts_with(name));
                let is_port = name.parse::<u16>().is_ok();
                if (is_named && name != word) || name.contains(['*', '?']) || is_port {
                    return Err(self.refuse(word, daemon));
                }
                listed |= is_named;
            }
            matches = listed && !matches;
        }
        Ok(matches)
    }

    fn check_options(&self, daemon: &str, collector: &mut Collector) -> Result<(), Error> {
        const HARMLESS: [&str; 8] = [
            "spawn",
            "severity",
            "banners",
            "keepalive",
            "linger",
            "rfc931",
            "nice",
            "setenv",
        ];
        for option in &self.options {
            // Whatever is done to a client that is refused, it stays refused.
            if self.allows && !HARMLESS.contains(&option.as_str()) {
                return Err(self.refuse(option, daemon));
            }
            let (option, daemon) = (quoted(option), quoted(daemon));
            collector.warn(&self.place, format!("{option} is dropped for {daemon}"));
        }
        Ok(())
    }

    fn matched(&self, daemon: &str) -> Result<IpSet, Error> {
        let mut matched = IpSet::default();
        for list in self.clients.rsplit(|word| word == "except") {
            let read = |word: &String| pattern(word).ok_or_else(|| self.refuse(word, daemon));
            let listed: Result<Vec<_>, _> = list.iter().map(read).collect();
            matched = IpSet::union(listed?).difference(&matched);
        }
        Ok(matched)
    }
}

fn words(field: &str) -> Vec<String> {
    let words = field.split([' ', '\t', ',', '=']);
    (words.filter(|word| !word.is_empty()).map(str::to_owned)).collect()
}

/// `None` for what depends on names, users or other files.
fn pattern(word: &str) -> Option<IpSet> {
    let bare = word.replace(['[', ']'], "");
    let net: IpNet = match (word, bare.split_once('/')) {
        ("all", _) => return Some(IpSet::all()),
        ("localhost", _) => return Some(IpSet::of(localhost())),
        (_, Some((ip, mask))) => match mask.parse::<Ipv4Addr>() {
            Ok(mask) => IpNet::with_netmask(ip.parse().ok()?, mask.into()).ok()?,
            Err(_) => bare.parse().ok()?,
        },
        (_, None) => match word.strip_suffix('.') {
            Some(octets) => leading_octets(octets)?,
            None => bare.parse::<IpAddr>().ok()?.into(),
        },
    };
    // libwrap compares the masked client with the address as it is written.
    Some(match net {
        IpNet::V4(_) if net != net.trunc() => IpSet::default(),
        IpNet::V4(_) => IpSet::of([net]),
        IpNet::V6(_) => IpSet::of([net]).intersection(&IpSet::ipv6()),
    })
}
