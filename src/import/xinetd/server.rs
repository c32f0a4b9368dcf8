//! What an xinetd service runs, as whom, and within which limits.

use std::collections::BTreeMap;

use super::attributes::{MergedAttributes, limit, yes_or_no};
use super::syntax::{Attribute, Operator};
use crate::config::{Diagnostic, Error, Handoff, quoted};
use crate::import::service::{Collector, ServerSpec, Transport};
use crate::import::system::{SystemFiles, port_number};

/// Each with its option of prlimit(1).
const RLIMITS: [(&str, &str); 6] = [
    ("rlimit_as", "as"),
    ("rlimit_cpu", "cpu"),
    ("rlimit_data", "data"),
    ("rlimit_files", "nofile"),
    ("rlimit_rss", "rss"),
    ("rlimit_stack", "stack"),
];

pub fn program(attrs: &MergedAttributes, name_in_args: bool) -> Result<ServerSpec, Error> {
    let line = attrs.get("server").ok_or_else(|| attrs.missing("server"))?;
    let arguments = attrs
        .get("server_args")
        .into_iter()
        .flat_map(|line| &line.values);
    line.value(|program| {
        let name = (!name_in_args).then_some(program).into_iter();
        let argv: Vec<&str> = name.chain(arguments.map(String::as_str)).collect();
        ServerSpec::executing(program, &argv)
    })
}

/// An app needs a command, so one that only waits stands in for the server elsewhere.
pub fn redirect(line: &Attribute, system: &SystemFiles) -> Result<ServerSpec, Error> {
    let server = || {
        let [host, port] = &line.values[..] else {
            return Err(Diagnostic::new("it takes a host and a port"));
        };
        let upstream = (system.addresses(host, |_| true)?[0], port_number(port)?);
        Ok(ServerSpec {
            handoff: Handoff::Proxy,
            upstream: Some(upstream.into()),
            ..ServerSpec::executing("/bin/sleep", &["sleep", "infinity"])?
        })
    };
    server().map_err(|error| line.place.locate(error.context("bad redirect")))
}

pub fn complete(
    server: &mut ServerSpec,
    attrs: &MergedAttributes,
    transport: Transport,
    system: &SystemFiles,
    collector: &mut Collector,
) -> Result<(), Error> {
    server.user = attrs.word("user")?.map(str::to_owned);
    server.group = attrs.word("group")?.map(str::to_owned);
    server.env = env(attrs)?;
    if server.handoff == Handoff::Auto {
        let waits = attrs.value("wait", yes_or_no)?;
        let waits = waits.ok_or_else(|| attrs.missing("wait"))?;
        server.handoff = collector.handoff(attrs.place, transport, waits);
        check_groups(server, attrs, system)?;
        add_limit_commands(server, attrs, collector)?;
    }
    // A service that waits has one instance anyway.
    if let Some(instances) = attrs.value("instances", limit)?
        && server.handoff != Handoff::Stdin
    {
        server
            .limits
            .push(("maxConnections", instances.unwrap_or(0)));
    }
    Ok(())
}

fn env(attrs: &MergedAttributes) -> Result<BTreeMap<String, String>, Error> {
    let mut env = BTreeMap::new();
    for line in [attrs.defaults, &attrs.own]
        .map(|block| block.lines("env"))
        .concat()
    {
        if line.operator == Operator::Remove {
            return Err(line.place.error("env does not take \"-=\""));
        }
        for word in &line.values {
            let error = || {
                line.place
                    .error(format!("{} in env is not NAME=value", quoted(word)))
            };
            let (name, value) = word.split_once('=').ok_or_else(error)?;
            env.insert(name.to_owned(), value.to_owned());
        }
    }
    Ok(env)
}

/// xinetd withholds a user's supplementary groups unless it is told otherwise; zso does not.
fn check_groups(
    server: &ServerSpec,
    attrs: &MergedAttributes,
    system: &SystemFiles,
) -> Result<(), Error> {
    let grants = attrs.value("groups", yes_or_no)? == Some(true);
    match (&server.user, attrs.get("groups").or(attrs.get("user"))) {
        (Some(user), Some(line))
            if !grants && user != "root" && system.has_supplementary_groups(user) =>
        {
            let cause = format!(
                "zso would give the server the supplementary groups of {}, which xinetd withholds",
                quoted(user)
            );
            let hint = "accept that with groups = yes, or choose a user that has none";
            Err(line.place.locate(Diagnostic::new(cause).hint(hint)))
        }
        _ => Ok(()),
    }
}

/// Puts programs in front of the command that set its umask, limits and priority, and then exec.
fn add_limit_commands(
    server: &mut ServerSpec,
    attrs: &MergedAttributes,
    collector: &mut Collector,
) -> Result<(), Error> {
    let mut front: Vec<String> = Vec::new();
    let mut restriction = attrs.get("umask");
    if let Some(mask) = attrs.value("umask", umask)? {
        let script = format!("umask {mask:03o} && exec \"$@\"");
        front.extend(["/bin/sh", "-c", &script, "sh"].map(str::to_owned));
    }
    let mut options = Vec::new();
    for (name, option) in RLIMITS {
        match (attrs.get(name), attrs.value(name, amount)?.flatten()) {
            (Some(line), Some(amount)) => {
                options.push(format!("--{option}={amount}"));
                restriction = Some(line);
            }
            (Some(line), None) => collector.warn(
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
    if let Some(line) = attrs.get("nice") {
        let error = |_| Diagnostic::new("it is not a whole number");
        match line.value(|word| word.parse::<i8>().map_err(error))? {
            0 => {}
            step @ 1.. if server.program.is_none() => {
                front.extend(["nice".to_owned(), format!("-n{step}")])
            }
            _ => collector.warn(
                &line.place,
                "nice is dropped: the server inherits zso's priority",
            ),
        }
    }
    server.command.splice(..0, front);
    Ok(())
}

fn umask(word: &str) -> Result<u16, Diagnostic> {
    let mask = u16::from_str_radix(word, 8)
        .ok()
        .filter(|&mask| mask <= 0o777);
    mask.ok_or_else(|| Diagnostic::bad_value(word, "is not an octal mask"))
}

fn amount(word: &str) -> Result<Option<u64>, Diagnostic> {
    let (digits, unit) = match (word.strip_suffix(['K', 'k']), word.strip_suffix(['M', 'm'])) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (word, 1),
    };
    Ok(limit::<u64>(digits)?.map(|count| count.saturating_mul(unit)))
}
