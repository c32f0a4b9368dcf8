//! inetd.conf, as Debian's openbsd-inetd and GNU inetutils read it.

use std::net::IpAddr;
use std::path::Path;

use super::daemon::Daemon;
use super::input::{InputFile, Location};
use super::ip_set::IpSet;
use super::service::{
    ANY_ADDRESS, ANY_IPV4, Collector, ImportedService, ServerSpec, Transport, basename,
};
use super::system::SystemFiles;
use super::tcp_wrappers::TcpWrappers;
use crate::config::{Address, Diagnostic, Error, quoted};

const SOCKET_TYPES: [&str; 5] = ["stream", "dgram", "raw", "rdm", "seqpacket"];
const FIELDS: &str =
    "a line has a service, socket type, protocol, wait or nowait, user, server and arguments";

#[derive(Clone, Copy, PartialEq, Eq)]
enum IpVersion {
    Both,
    /// IPv4, and the IPv6 addresses that the line spells out.
    Unstated,
    V4,
    V6,
}

pub fn is_entry(line: &str) -> bool {
    let second = line.split_whitespace().nth(1).unwrap_or_default();
    SOCKET_TYPES.contains(&second.to_lowercase().as_str())
}

pub fn read(
    source: &InputFile,
    system: &SystemFiles,
    collector: &mut Collector,
) -> Result<(), Error> {
    let calls_libwrap = |word: &str| word.starts_with('-') && word.contains('l');
    let mut wrappers = match option(system, "openbsd-inetd", calls_libwrap)? {
        Some(_) => Some(TcpWrappers::read(system)?),
        None => None,
    };
    if let Some(place) = option(system, "inetutils-inetd", |word| word == "--resolve")? {
        let why = "zso looks up no names, and sets neither TCPLOCALHOST nor TCPREMOTEHOST";
        collector.warn(&place, format!("--resolve is dropped: {why}"));
    }
    let mut hosts = "*";
    for (place, words) in entries(source) {
        if let Some(default) = default_hosts(&words) {
            hosts = default;
            continue;
        }
        let service = service(&place, &words, hosts, system, collector);
        let Some(mut service) = service.map_err(|error| place.locate(error))? else {
            continue;
        };
        // tcpd stays in the command, and goes on applying the rules itself.
        if let Some(wrappers) = &mut wrappers
            && basename(words[5]) != "tcpd"
            && !service.listen[0].is_unix()
        {
            let admitted = wrappers.admitted(basename(&service.server.command[0]), collector)?;
            service.clients = service.clients.intersection(&admitted);
        }
        collector.add(service);
    }
    Ok(())
}

/// The line of the package's file in /etc/default that starts inetd with such an option.
fn option(
    system: &SystemFiles,
    package: &str,
    is_it: impl Fn(&str) -> bool,
) -> Result<Option<Location>, Error> {
    let file = system.file(&format!("default/{package}"))?;
    let mut lines = file.iter().flat_map(InputFile::lines);
    let found = lines.find(|(_, line)| line.split([' ', '\t', '=', '"', '\'']).any(&is_it));
    Ok(found.map(|(place, _)| place))
}

/// An indented line continues the entry above, unless it is plainly one of its own.
fn entries(source: &InputFile) -> Vec<(Location, Vec<&str>)> {
    let mut entries: Vec<(Location, Vec<&str>)> = Vec::new();
    for (place, line) in source.lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let stands_alone = is_entry(line) || default_hosts(&words).is_some();
        match entries.last_mut() {
            Some((_, above)) if line.starts_with([' ', '\t']) && !stands_alone => {
                above.extend(words);
            }
            _ => entries.push((place, words)),
        }
    }
    entries
}

/// A line such as "127.0.0.1:" holds for the lines below it.
fn default_hosts<'a>(words: &[&'a str]) -> Option<&'a str> {
    match words {
        [only] => only.strip_suffix(':'),
        _ => None,
    }
}

fn service(
    place: &Location,
    words: &[&str],
    default_hosts: &str,
    system: &SystemFiles,
    collector: &mut Collector,
) -> Result<Option<ImportedService>, Diagnostic> {
    let &[first, kind, protocol, wait, user, program, ref argv @ ..] = words else {
        return Err(Diagnostic::new("too few fields for a line of inetd.conf").hint(FIELDS));
    };
    let bad = |what: &str, word: &str| {
        Diagnostic::new(format!("{} is not {what}", quoted(word))).hint(FIELDS)
    };
    let [kind, protocol, wait] = [kind, protocol, wait].map(str::to_lowercase);
    if !SOCKET_TYPES.contains(&kind.as_str()) {
        return Err(bad("a socket type", &kind));
    }
    let (protocol, buffers) = protocol.split_once(',').unwrap_or((&protocol, ""));
    let (hosts, name) = first.rsplit_once(':').unwrap_or((default_hosts, first));

    let transport = match Transport::of_socket_type(&kind) {
        _ if program.eq_ignore_ascii_case("internal") => Err("it is built into inetd"),
        _ if protocol.starts_with("rpc/") => Err("zso does not register RPC services"),
        _ if name.starts_with("tcpmux/") => Err("zso has no TCPMUX"),
        Some(Transport::Udp) if protocol == "unix" => Err("zso has no Unix datagram sockets"),
        known => known.ok_or("zso has only stream and dgram sockets"),
    };
    let transport = match transport {
        Ok(transport) => transport,
        Err(why) => {
            collector.skip(place, name, why);
            return Ok(None);
        }
    };

    let mut clients = IpSet::all();
    let listen = if protocol == "unix" {
        vec![Address::Unix(
            Path::new("/").join(name.trim_start_matches('/')).into(),
        )]
    } else {
        let suffix = protocol.strip_prefix(transport.protocol());
        let family = match suffix {
            Some("") if system.daemon != Daemon::DualStackInetd => IpVersion::Unstated,
            Some("" | "46") => IpVersion::Both,
            Some("4") => IpVersion::V4,
            Some("6" | "6only") => IpVersion::V6,
            _ => return Err(bad(&format!("a protocol for a {kind} socket"), protocol)),
        };
        let port = system.port(name, transport)?;
        let mapped =
            suffix == Some("46") || suffix == Some("6") && system.daemon == Daemon::GnuInetd;
        let (ips, families) = addresses(hosts, family, mapped, system)?;
        if family == IpVersion::Unstated
            && system.daemon != Daemon::GnuInetd
            && addresses(hosts, IpVersion::Both, mapped, system)?.0 != ips
        {
            collector.assume_ipv4(place, "write tcp46 or udp46");
        }
        clients = families;
        let socket = |ip| transport.address(ip, port);
        ips.into_iter().map(socket).collect()
    };

    let (mode, rate) = wait.split_once(['.', ':', '/']).unwrap_or((&wait, ""));
    if !matches!(mode, "wait" | "nowait") {
        return Err(bad("wait or nowait", mode));
    }
    if !rate.is_empty() {
        let why = "zso queues clients, and never shuts a busy service";
        let message = format!("the limit in {} is dropped: {why}", quoted(&wait));
        collector.warn(place, message);
    }
    if !buffers.is_empty() {
        let message = format!(
            "{} is dropped: the kernel sizes the buffers",
            quoted(buffers)
        );
        collector.warn(place, message);
    }
    if let Some(word) = argv.iter().find(|word| word.starts_with(['#', '"', '\''])) {
        let why = "inetd.conf has no quoting, and no comments at the end of a line";
        let message = format!("{} stays an argument as it is: {why}", quoted(word));
        collector.warn(place, message);
    }

    let account = user.split_once(':').or_else(|| user.split_once('.'));
    let server = ServerSpec {
        handoff: collector.handoff(place, transport, mode == "wait"),
        user: Some(account.map_or(user, |(user, _)| user).to_owned()),
        group: account.map(|(_, group)| group.to_owned()),
        ..ServerSpec::executing(program, argv)?
    };
    let name = match name.parse::<u16>() {
        Ok(port) => format!("{}-{port}", basename(&server.command[0])),
        Err(_) => name.to_owned(),
    };
    Ok(Some(ImportedService {
        place: place.clone(),
        name,
        listen,
        clients,
        server,
    }))
}

/// Where to listen, and the families that may connect there. inetd's IPv6 sockets take IPv4
/// clients only if they are `mapped`.
fn addresses(
    hosts: &str,
    family: IpVersion,
    mapped: bool,
    system: &SystemFiles,
) -> Result<(Vec<IpAddr>, IpSet), Diagnostic> {
    let mut ips = Vec::new();
    for host in hosts.split(',') {
        let is_wanted = |ip: &IpAddr| match family {
            IpVersion::Both => true,
            IpVersion::Unstated => ip.is_ipv4() || host.contains(':'),
            IpVersion::V4 => ip.is_ipv4(),
            IpVersion::V6 => ip.is_ipv6(),
        };
        match host {
            "*" => ips.extend([ANY_IPV4, ANY_ADDRESS].into_iter().filter(is_wanted)),
            _ => ips.extend(system.addresses(host, is_wanted)?),
        }
    }
    if !ips.contains(&ANY_ADDRESS) {
        return Ok((ips, IpSet::all()));
    }
    let takes_ipv4 = mapped || ips.contains(&ANY_IPV4);
    ips.retain(|&ip| ip != ANY_IPV4);
    let clients = if takes_ipv4 { IpSet::all } else { IpSet::ipv6 };
    Ok((ips, clients()))
}
