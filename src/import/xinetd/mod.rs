//! xinetd's files, as xinetd.conf(5) describes them. Where it is silent, xinetd 2.3.15.3 is the
//! model.

mod access;
mod attributes;
mod server;
mod syntax;

use std::net::IpAddr;
use std::path::Path;

use super::daemon::Daemon;
use super::input::{IncludeStack, InputFile, Location};
use super::ip_set::IpSet;
use super::service::{ANY_ADDRESS, ANY_IPV4, Collector, ImportedService, Transport, basename};
use super::system::{SystemFiles, port_number};
use super::tcp_wrappers::TcpWrappers;
use crate::config::{Diagnostic, Error, quoted};
use attributes::{Attributes, MergedAttributes, limit, yes_or_no};
pub use syntax::is_directive;
use syntax::{Attribute, Block, XinetdConfig};

const TYPES: &[&str] = &["RPC", "INTERNAL", "TCPMUX", "TCPMUXPLUS", "UNLISTED"];
#[rustfmt::skip]
const FLAGS: &[&str] = &[
    "IPV4", "IPV6", "NAMEINARGS", "NOLIBWRAP", "REUSE", "INTERCEPT", "DISABLE",
    "NORETRY", "NODELAY", "KEEPALIVE", "IDONLY", "SENSOR", "LABELED",
];

/// With no `source`, `path` is a folder of service files.
pub fn read(
    path: &Path,
    source: Option<&InputFile>,
    system: &SystemFiles,
    mut includes: IncludeStack,
    collector: &mut Collector,
) -> Result<(), Error> {
    let mut config = XinetdConfig::default();
    match source {
        Some(source) => config.add_file(source, &mut includes)?,
        None => config.add_folder(path, &Location::whole(path), &mut includes)?,
    }
    if config.defaults.is_empty() {
        config.defaults = outer_defaults(path)?;
    }
    let defaults = Attributes::check(&config.defaults, collector)?;
    let (enabled, disabled) = (defaults.words("enabled"), defaults.words("disabled"));
    let enables_all = defaults.lines("enabled").is_empty();
    let mut wrappers = TcpWrappers::read(system)?;

    for block in &config.services {
        let line = |name| block.attributes.iter().find(|line| line.name == name);
        let id = line("id").map_or(Ok(block.name.as_str()), |line| line.value(Ok))?;
        let is_off = line("disable").map_or(Ok(false), |line| line.value(yes_or_no))?
            || line("flags").is_some_and(|line| {
                line.values
                    .iter()
                    .any(|flag| flag.eq_ignore_ascii_case("disable"))
            });
        if is_off || disabled.contains(id) || !(enables_all || enabled.contains(id)) {
            collector.skip(&block.place, id, "it is disabled");
            continue;
        }
        let attrs = MergedAttributes {
            place: &block.place,
            own: Attributes::check(&block.attributes, collector)?,
            defaults: &defaults,
        };
        add(block, id, &attrs, system, &mut wrappers, collector)?;
    }
    Ok(())
}

/// A file in xinetd.d runs under the defaults of the xinetd.conf beside that folder.
fn outer_defaults(path: &Path) -> Result<Vec<Attribute>, Error> {
    let mut config = XinetdConfig::default();
    let paths = [std::path::absolute(path), path.canonicalize()];
    let mut folders = paths
        .iter()
        .flatten()
        .flat_map(|path| path.ancestors().take(2));
    let folder = folders.find(|folder| folder.ends_with("xinetd.d"));
    let main = folder.map(|folder| folder.with_file_name("xinetd.conf"));
    if let Some(main) = main.filter(|main| main.exists()) {
        let mut includes = IncludeStack::default();
        config.add_file(&includes.read(&main)?, &mut includes)?;
    }
    Ok(config.defaults)
}

fn add(
    block: &Block,
    id: &str,
    attrs: &MergedAttributes,
    system: &SystemFiles,
    wrappers: &mut TcpWrappers,
    collector: &mut Collector,
) -> Result<(), Error> {
    let flags = flags(attrs, collector)?;
    let has = |flag: &str| flags.iter().any(|set| set == flag);
    let transport = match transport(attrs)? {
        Ok(transport) => transport,
        Err(why) => {
            collector.skip(&block.place, id, why);
            return Ok(());
        }
    };
    if let Some(line) = attrs.get("access_times")
        && !line
            .values
            .iter()
            .any(|span| matches!(span.as_str(), "0:00-23:59" | "00:00-23:59"))
    {
        let error =
            Diagnostic::new("access_times cannot be carried over: zso has no opening hours")
                .hint("remove it, and have a timer run `zso stop APP` and `zso start APP`");
        return Err(line.place.locate(error));
    }

    let port = match attrs.value("port", port_number)? {
        Some(port) => port,
        None => (system.port(&block.name, transport)).map_err(|error| block.place.locate(error))?,
    };
    let is_wanted = |ip: &IpAddr| !has(if ip.is_ipv4() { "IPV6" } else { "IPV4" });
    let bound = attrs.value("bind", |host| system.addresses(host, is_wanted))?;
    let ip = match bound {
        Some(ips) => ips[0],
        None if has("IPV4") => ANY_IPV4,
        None if has("IPV6") || system.daemon == Daemon::DualStackXinetd => ANY_ADDRESS,
        None => {
            collector.assume_ipv4(&block.place, "add the flag IPv6");
            ANY_IPV4
        }
    };

    let (mut server, daemon) = match attrs.get("redirect") {
        Some(line) => (server::redirect(line, system)?, block.name.clone()),
        None => {
            let server = server::program(attrs, has("NAMEINARGS"))?;
            let daemon = basename(&server.command[0]).to_owned();
            (server, daemon)
        }
    };
    // tcpd stays in the command, and goes on applying the rules itself.
    let runs_tcpd = server.program.as_deref().map(basename) == Some("tcpd");
    server::complete(&mut server, attrs, transport, system, collector)?;

    let mut clients = access::admitted(attrs, ip, collector)?;
    if ip.is_ipv6() && attrs.value("v6only", yes_or_no)? == Some(true) {
        clients = clients.intersection(&IpSet::ipv6());
    }
    let libwrap = attrs.word("libwrap")?;
    if !has("NOLIBWRAP") && (!runs_tcpd || libwrap.is_some()) {
        clients = clients.intersection(&wrappers.admitted(libwrap.unwrap_or(&daemon), collector)?);
    }
    collector.add(ImportedService {
        place: block.place.clone(),
        name: id.to_owned(),
        listen: vec![transport.address(ip, port)],
        clients,
        server,
    });
    Ok(())
}

fn flags(attrs: &MergedAttributes, collector: &mut Collector) -> Result<Vec<String>, Error> {
    let flags = attrs.keywords("flags", FLAGS)?;
    let place = attrs.get("flags").map_or(attrs.place, |line| &line.place);
    for flag in &flags {
        let lack = match flag.as_str() {
            "IDONLY" => "zso does not ask clients' identd",
            "SENSOR" => "zso does not ban clients",
            "LABELED" => "zso does not set SELinux contexts",
            "NORETRY" | "NODELAY" | "KEEPALIVE" => {
                let message = format!("the flag {flag} is dropped: zso has no such key");
                collector.warn(place, message);
                continue;
            }
            _ => continue,
        };
        return Err(place.error(format!("the flag {flag} cannot be carried over: {lack}")));
    }
    Ok(flags)
}

/// Or the reason to leave the service out.
fn transport(attrs: &MergedAttributes) -> Result<Result<Transport, &'static str>, Error> {
    let types = attrs.keywords("type", TYPES)?;
    match types
        .iter()
        .map(String::as_str)
        .find(|&kind| kind != "UNLISTED")
    {
        Some("INTERNAL") => return Ok(Err("it is built into xinetd")),
        Some("RPC") => return Ok(Err("zso does not register RPC services")),
        Some(_) => return Ok(Err("zso has no TCPMUX")),
        None => {}
    }
    if attrs.value("instances", limit::<u32>)? == Some(Some(0)) {
        return Ok(Err("with instances = 0 it serves nobody"));
    }
    let kind = attrs.word("socket_type")?.map(str::to_lowercase);
    if matches!(kind.as_deref(), Some("raw" | "seqpacket")) {
        return Ok(Err("zso has only stream and dgram sockets"));
    }
    let read = |name, known: fn(&str) -> Option<Transport>, expected: &str| {
        let error = |word| Diagnostic::new(format!("{} is not {expected}", quoted(word)));
        attrs.value(name, |word| {
            known(&word.to_lowercase()).ok_or_else(|| error(word))
        })
    };
    let by_type = read("socket_type", Transport::of_socket_type, "stream or dgram")?;
    let by_protocol = read("protocol", Transport::of_protocol, "tcp or udp")?;
    if by_type.zip(by_protocol).is_some_and(|(a, b)| a != b) {
        return Err(attrs
            .place
            .error("socket_type and protocol do not go together"));
    }
    let transport = by_type.or(by_protocol);
    transport
        .map(Ok)
        .ok_or_else(|| attrs.missing("socket_type"))
}
