//! What an xinetd service runs, as whom, and within which limits.

use std::collections::BTreeMap;

use super::attributes::{Settings, limit, yes_or_no};
use super::syntax::{Attribute, Operator};
use crate::config::error::{Error, Fault, quoted};
use crate::config::import::machine::{Machine, port_number};
use crate::config::import::service::{Found, Handoff, Server, Transport};

/// Each with its option of prlimit(1).
const RLIMITS: [(&str, &str); 6] = [
    ("rlimit_as", "as"),
    ("rlimit_cpu", "cpu"),
    ("rlimit_data", "data"),
    ("rlimit_files", "nofile"),
    ("rlimit_rss", "rss"),
    ("rlimit_stack", "stack"),
];

pub fn program(settings: &Settings, name_in_args: bool) -> Result<Server, Error> {
    let line = settings
        .get("server")
        .ok_or_else(|| settings.missing("server"))?;
    let arguments = settings
        .get("server_args")
        .into_iter()
        .flat_map(|line| &line.values);
    line.value(|program| {
        let name = (!name_in_args).then_some(program).into_iter();
        let argv: Vec<&str> = name.chain(arguments.map(String::as_str)).collect();
        Server::executing(program, &argv)
    })
}

/// An app needs a command, so one that only waits stands in for the server elsewhere.
pub fn redirect(line: &Attribute, machine: &Machine) -> Result<Server, Error> {
    let server = || {
        let [host, port] = &line.values[..] else {
            return Err(Fault::new("it takes a host and a port"));
        };
        let upstream = (machine.addresses(host, |_| true)?[0], port_number(port)?);
        Ok(Server {
            handoff: Handoff::Proxy(upstream.into()),
            ..Server::executing("/bin/sleep", &["sleep", "infinity"])?
        })
    };
    server().map_err(|fault| line.place.blame(fault.about("bad redirect")))
}

pub fn complete(
    server: &mut Server,
    settings: &Settings,
    transport: Transport,
    machine: &Machine,
    found: &mut Found,
) -> Result<(), Error> {
    server.user = settings.word("user")?.map(str::to_owned);
    server.group = settings.word("group")?.map(str::to_owned);
    server.env = env(settings)?;
    if server.handoff == Handoff::Auto {
        let waits = settings.value("wait", yes_or_no)?;
        let waits = waits.ok_or_else(|| settings.missing("wait"))?;
        server.handoff = found.handoff(settings.place, transport, waits);
        check_groups(server, settings, machine)?;
        confine(server, settings, found)?;
    }
    // A service that waits has one instance anyway.
    if let Some(instances) = settings.value("instances", limit)?
        && server.handoff != Handoff::Stdin
    {
        server
            .limits
            .push(("maxConnections", instances.unwrap_or(0)));
    }
    Ok(())
}

fn env(settings: &Settings) -> Result<BTreeMap<String, String>, Error> {
    let mut env = BTreeMap::new();
    for line in [settings.defaults, &settings.own]
        .map(|block| block.lines("env"))
        .concat()
    {
        if line.operator == Operator::Remove {
            return Err(line.place.error("env does not take \"-=\""));
        }
        for word in &line.values {
            let fault = || {
                line.place
                    .error(format!("{} in env is not NAME=value", quoted(word)))
            };
            let (name, value) = word.split_once('=').ok_or_else(fault)?;
            env.insert(name.to_owned(), value.to_owned());
        }
    }
    Ok(env)
}

/// xinetd withholds a user's supplementary groups unless it is told otherwise; zso does not.
fn check_groups(server: &Server, settings: &Settings, machine: &Machine) -> Result<(), Error> {
    let grants = settings.value("groups", yes_or_no)? == Some(true);
    match (
        &server.user,
        settings.get("groups").or(settings.get("user")),
    ) {
        (Some(user), Some(line))
            if !grants && user != "root" && machine.has_further_groups(user) =>
        {
            let cause = format!(
                "zso would give the server the supplementary groups of {}, which xinetd withholds",
                quoted(user)
            );
            let hint = "accept that with groups = yes, or choose a user that has none";
            Err(line.place.blame(Fault::new(cause).hint(hint)))
        }
        _ => Ok(()),
    }
}

/// Puts programs in front of the command that set its umask, limits and priority, and then exec.
fn confine(server: &mut Server, settings: &Settings, found: &mut Found) -> Result<(), Error> {
    let mut front: Vec<String> = Vec::new();
    let mut restriction = settings.get("umask");
    if let Some(mask) = settings.value("umask", umask)? {
        let script = format!("umask {mask:03o} && exec \"$@\"");
        front.extend(["/bin/sh", "-c", &script, "sh"].map(str::to_owned));
    }
    let mut options = Vec::new();
    for (name, option) in RLIMITS {
        match (settings.get(name), settings.value(name, amount)?.flatten()) {
            (Some(line), Some(amount)) => {
                options.push(format!("--{option}={amount}"));
                restriction = Some(line);
            }
            (Some(line), None) => found.warn(
                &line.place,
                format!("{name} is dropped: the server inherits zso's limit"),
            ),
            (None, _) => {}
        }
    }
    if !options.is_empty() {
        front.push("prlimit".to_owned());
        front.extend(options);
    }
    if let Some(line) = restriction.filter(|_| server.program.is_some()) {
        let cause = format!(
            "{} cannot be kept for a server that NAMEINARGS renames",
            line.name
        );
        return Err(line.place.error(cause));
    }
    if let Some(line) = settings.get("nice") {
        let fault = |_| Fault::new("it is not a whole number");
        match line.value(|word| word.parse::<i8>().map_err(fault))? {
            0 => {}
            step @ 1.. if server.program.is_none() => {
                front.extend(["nice".to_owned(), format!("-n{step}")])
            }
            _ => found.warn(
                &line.place,
                "nice is dropped: the server inherits zso's priority",
            ),
        }
    }
    server.command.splice(..0, front);
    Ok(())
}

fn umask(word: &str) -> Result<u16, Fault> {
    let mask = u16::from_str_radix(word, 8)
        .ok()
        .filter(|&mask| mask <= 0o777);
    mask.ok_or_else(|| Fault::new(format!("{} is not an octal mask", quoted(word))))
}

fn amount(word: &str) -> Result<Option<u64>, Fault> {
    let (digits, unit) = match (word.strip_suffix(['K', 'k']), word.strip_suffix(['M', 'm'])) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (word, 1),
    };
    Ok(limit::<u64>(digits)?.map(|count| count.saturating_mul(unit)))
}
