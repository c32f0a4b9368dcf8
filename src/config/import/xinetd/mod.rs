//! xinetd's files, as xinetd.conf(5) describes them. Where it is silent, xinetd 2.3.15.3 is the
//! model.

mod access;
mod attributes;
mod server;
mod syntax;

use std::net::IpAddr;
use std::path::Path;

use super::clients::Clients;
use super::machine::{Machine, port_number};
use super::service::{EVERY_ADDRESS, EVERY_IPV4, Found, Service, Socket, Transport, base};
use super::source::{Place, Reader, Source};
use super::wrappers::Wrappers;
use crate::config::error::{Error, Fault, quoted};
use attributes::{Attributes, Settings, limit, yes_or_no};
pub use syntax::is_directive;
use syntax::{Attribute, Block, Tree};

const TYPES: &[&str] = &["RPC", "INTERNAL", "TCPMUX", "TCPMUXPLUS", "UNLISTED"];
#[rustfmt::skip]
const FLAGS: &[&str] = &[
    "IPV4", "IPV6", "NAMEINARGS", "NOLIBWRAP", "REUSE", "INTERCEPT", "DISABLE",
    "NORETRY", "NODELAY", "KEEPALIVE", "IDONLY", "SENSOR", "LABELED",
];

/// With no `source`, `path` is a folder of service files.
pub fn read(
    path: &Path,
    source: Option<&Source>,
    machine: &Machine,
    mut reader: Reader,
    found: &mut Found,
) -> Result<(), Error> {
    let mut tree = Tree::default();
    match source {
        Some(source) => tree.add_file(source, &mut reader)?,
        None => tree.add_folder(path, &Place::whole(path), &mut reader)?,
    }
    if tree.defaults.is_empty() {
        tree.defaults = outer_defaults(path)?;
    }
    let defaults = Attributes::check(&tree.defaults, found)?;
    let (enabled, disabled) = (defaults.words("enabled"), defaults.words("disabled"));
    let enables_all = defaults.lines("enabled").is_empty();
    let mut wrappers = Wrappers::read(machine)?;

    for block in &tree.services {
        let line = |name| block.attributes.iter().find(|line| line.name == name);
        let id = line("id").map_or(Ok(block.name.as_str()), |line| line.value(Ok))?;
        let is_off = line("disable").map_or(Ok(false), |line| line.value(yes_or_no))?
            || line("flags").is_some_and(|line| {
                line.values
                    .iter()
                    .any(|flag| flag.eq_ignore_ascii_case("disable"))
            });
        if is_off || disabled.contains(id) || !(enables_all || enabled.contains(id)) {
            found.leave_out(&block.place, id, "it is disabled");
            continue;
        }
        let settings = Settings {
            place: &block.place,
            own: Attributes::check(&block.attributes, found)?,
            defaults: &defaults,
        };
        add(block, id, &settings, machine, &mut wrappers, found)?;
    }
    Ok(())
}

/// A file in xinetd.d runs under the defaults of the xinetd.conf beside that folder.
fn outer_defaults(path: &Path) -> Result<Vec<Attribute>, Error> {
    let mut tree = Tree::default();
    let paths = [std::path::absolute(path), path.canonicalize()];
    let mut folders = paths
        .iter()
        .flatten()
        .flat_map(|path| path.ancestors().take(2));
    let folder = folders.find(|folder| folder.ends_with("xinetd.d"));
    let main = folder.map(|folder| folder.with_file_name("xinetd.conf"));
    if let Some(main) = main.filter(|main| main.exists()) {
        let mut reader = Reader::default();
        tree.add_file(&reader.read(&main)?, &mut reader)?;
    }
    Ok(tree.defaults)
}

fn add(
    block: &Block,
    id: &str,
    settings: &Settings,
    machine: &Machine,
    wrappers: &mut Wrappers,
    found: &mut Found,
) -> Result<(), Error> {
    let flags = flags(settings, found)?;
    let has = |flag: &str| flags.iter().any(|set| set == flag);
    let transport = match transport(settings)? {
        Ok(transport) => transport,
        Err(why) => {
            found.leave_out(&block.place, id, why);
            return Ok(());
        }
    };
    if let Some(line) = settings.get("access_times")
        && !line
            .values
            .iter()
            .any(|span| matches!(span.as_str(), "0:00-23:59" | "00:00-23:59"))
    {
        let fault = Fault::new("access_times cannot be carried over: zso has no opening hours")
            .hint("remove it, and have a timer run `zso stop APP` and `zso start APP`");
        return Err(line.place.blame(fault));
    }

    let port = match settings.value("port", port_number)? {
        Some(port) => port,
        None => (machine.port(&block.name, transport)).map_err(|fault| block.place.blame(fault))?,
    };
    let is_wanted = |ip: &IpAddr| !has(if ip.is_ipv4() { "IPV6" } else { "IPV4" });
    let bound = settings.value("bind", |host| machine.addresses(host, is_wanted))?;
    let ip = match bound {
        Some(ips) => ips[0],
        None if has("IPV4") => EVERY_IPV4,
        None => EVERY_ADDRESS,
    };

    let (mut server, daemon) = match settings.get("redirect") {
        Some(line) => (server::redirect(line, machine)?, block.name.clone()),
        None => {
            let server = server::program(settings, has("NAMEINARGS"))?;
            let daemon = base(&server.command[0]).to_owned();
            (server, daemon)
        }
    };
    // tcpd stays in the command, and goes on applying the rules itself.
    let runs_tcpd = server.program.as_deref().map(base) == Some("tcpd");
    server::complete(&mut server, settings, transport, machine, found)?;

    let mut clients = access::admitted(settings, ip, found)?;
    if ip.is_ipv6() && settings.value("v6only", yes_or_no)? == Some(true) {
        clients = clients.within(&Clients::ipv6());
    }
    let libwrap = settings.word("libwrap")?;
    if !has("NOLIBWRAP") && (!runs_tcpd || libwrap.is_some()) {
        clients = clients.within(&wrappers.admitted(libwrap.unwrap_or(&daemon), found)?);
    }
    found.add(Service {
        place: block.place.clone(),
        name: id.to_owned(),
        listen: vec![Socket::Ip(transport, (ip, port).into())],
        clients,
        server,
    });
    Ok(())
}

fn flags(settings: &Settings, found: &mut Found) -> Result<Vec<String>, Error> {
    let flags = settings.keywords("flags", FLAGS)?;
    let place = settings
        .get("flags")
        .map_or(settings.place, |line| &line.place);
    for flag in &flags {
        let lack = match flag.as_str() {
            "IDONLY" => "zso does not ask clients' identd",
            "SENSOR" => "zso does not ban clients",
            "LABELED" => "zso does not set SELinux contexts",
            "NORETRY" | "NODELAY" | "KEEPALIVE" => {
                found.warn(
                    place,
                    format!("the flag {flag} is dropped: zso has no such key"),
                );
                continue;
            }
            _ => continue,
        };
        return Err(place.error(format!("the flag {flag} cannot be carried over: {lack}")));
    }
    Ok(flags)
}

/// Or the reason to leave the service out.
fn transport(settings: &Settings) -> Result<Result<Transport, &'static str>, Error> {
    let types = settings.keywords("type", TYPES)?;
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
    if settings.value("instances", limit::<u32>)? == Some(Some(0)) {
        return Ok(Err("with instances = 0 it serves nobody"));
    }
    let kind = settings.word("socket_type")?.map(str::to_lowercase);
    if matches!(kind.as_deref(), Some("raw" | "seqpacket")) {
        return Ok(Err("zso has only stream and dgram sockets"));
    }
    let read = |name, known: fn(&str) -> Option<Transport>, expected: &str| {
        let fault = |word| Fault::new(format!("{} is not {expected}", quoted(word)));
        settings.value(name, |word| {
            known(&word.to_lowercase()).ok_or_else(|| fault(word))
        })
    };
    let by_type = read("socket_type", Transport::of_socket_type, "stream or dgram")?;
    let by_protocol = read("protocol", Transport::of_protocol, "tcp or udp")?;
    if by_type.zip(by_protocol).is_some_and(|(a, b)| a != b) {
        return Err(settings
            .place
            .error("socket_type and protocol do not go together"));
    }
    let transport = by_type.or(by_protocol);
    transport
        .map(Ok)
        .ok_or_else(|| settings.missing("socket_type"))
}
