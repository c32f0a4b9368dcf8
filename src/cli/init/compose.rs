//! A Compose file: the published port that zso relays to, and the commands for the stack.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::anyhow;
use serde_norway::Value;

use super::server::{Server, Stack};
use super::source;
use crate::cli::{Error, Result};
use crate::config;

/// In the order in which Compose looks for them.
const FILES: [&str; 4] = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yml",
    "docker-compose.yaml",
];

const TOOLS: [&str; 3] = ["docker compose", "docker-compose", "podman-compose"];

/// Ports inside a container that mean another protocol: SSH, mail, DNS, databases and queues.
const NOT_HTTP: [u16; 16] = [
    22, 25, 53, 587, 1025, 1433, 1521, 1883, 2181, 3306, 5432, 5672, 6379, 9092, 11211, 27017,
];

/// A TCP port of this machine that leads to a container.
struct Published {
    service: String,
    ip: IpAddr,
    port: u16,
    target: u16,
    /// The service's image is built from the project.
    is_built: bool,
}

impl Published {
    fn is_http(&self) -> bool {
        !NOT_HTTP.contains(&self.target)
    }
}

pub fn file(dir: &Path) -> Option<&'static str> {
    FILES.into_iter().find(|file| dir.join(file).is_file())
}

/// A stack that builds the project's own code, and not only the databases for it.
pub fn of_own_code(dir: &Path) -> Result<Option<Server>> {
    let ports = file(dir).and_then(|file| published(file, dir).ok());
    match ports.iter().flatten().any(|port| port.is_built) {
        true => detect(dir),
        false => Ok(None),
    }
}

pub fn detect(dir: &Path) -> Result<Option<Server>> {
    file(dir).map(|_| through(None, dir)).transpose()
}

/// The stack, served through the `wanted` port or else through the one that looks like its front.
pub fn through(wanted: Option<u16>, dir: &Path) -> Result<Server> {
    let missing = || anyhow!("found no {} in {}", FILES[0], dir.display());
    let file = file(dir).ok_or_else(missing)?;
    let all = published(file, dir)?;
    let front = match wanted {
        Some(port) => all.iter().find(|one| one.port == port),
        None => Some(front(file, &all)?),
    };
    // The port may come from a file that this one includes or extends.
    let port = front.map(|front| front.port).or(wanted).unwrap_or_default();
    let mut warnings = Vec::new();
    let ip = match front.map(|front| front.ip) {
        Some(ip) if !ip.is_unspecified() => ip,
        Some(ip) => {
            warnings.push(format!(
                "{file} opens port {port} to other machines, whose clients bypass zso\n  \
                 to close it, publish it on 127.0.0.1"
            ));
            match ip {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            }
        }
        None => {
            warnings.push(format!("{file} itself does not publish port {port}"));
            Ipv4Addr::LOCALHOST.into()
        }
    };
    let tool = TOOLS.into_iter().find(|tool| is_installed(tool));
    if tool.is_none() {
        warnings.push(format!("found none of {}", TOOLS.join(", ")));
    }
    let tool = tool.unwrap_or(TOOLS[0]);
    let scheme = match front {
        Some(front) if !front.is_http() => None,
        Some(front) if [443, 8443].contains(&front.target) => Some("https"),
        _ => Some("http"),
    };
    let upstream = SocketAddr::new(ip, port);
    Ok(Server {
        stack: Some(Stack {
            stop_command: format!("{tool} stop"),
            upstream,
            url: scheme.map(|scheme| format!("{scheme}://{upstream}/")),
            taken: all.iter().map(|one| one.port).chain([port]).collect(),
        }),
        slow_start: Some("Time to pull and build the images."),
        warnings,
        ..Server::new(file, format!("{tool} up -d"))
    })
}

fn front<'a>(file: &str, all: &'a [Published]) -> Result<&'a Published> {
    let mut found: Vec<_> = all.iter().collect();
    for is_likelier in [Published::is_http, |one: &Published| one.target == 80] {
        if found.iter().any(|one| is_likelier(one)) {
            found.retain(|one| is_likelier(one));
        }
    }
    found.dedup_by_key(|one| one.port);
    let listed = found
        .iter()
        .map(|one| format!("{} ({})", one.port, one.service));
    match found[..] {
        [one] => Ok(one),
        [] => Err(anyhow!(
            "{file} publishes no fixed TCP port\n  \
             add one to the service that clients use, as in ports: [\"127.0.0.1:8080:80\"]"
        ))?,
        [first, ..] => Err(anyhow!(
            "{file} publishes several ports: {}\n  choose one, as in `zso init --compose {}`",
            listed.collect::<Vec<_>>().join(", "),
            first.port
        ))?,
    }
}

/// Asks outside the project, so that the tool reads none of its files.
fn is_installed(tool: &str) -> bool {
    let mut words = tool.split(' ');
    let mut command = Command::new(words.next().unwrap_or(tool));
    command.args(words).arg("version").current_dir("/");
    let answer = command.stdin(Stdio::null()).output();
    answer.is_ok_and(|answer| answer.status.success())
}

/// Of the services that `up` starts, with what the override file adds or replaces.
fn published(file: &str, dir: &Path) -> Result<Vec<Published>> {
    let dotenv = config::read_env_file(&dir.join(".env"), None).unwrap_or_default();
    let variable = |name: &str| {
        let in_file = dotenv.iter().find(|(known, _)| known == name);
        (std::env::var(name).ok()).or(in_file.map(|(_, value)| value.clone()))
    };
    let stem = file.split('.').next().unwrap_or(file);
    let mut overrides = (["yml", "yaml"].map(|end| format!("{stem}.override.{end}"))).into_iter();
    let second = overrides.find(|name| dir.join(name).is_file());

    let (mut all, mut built, mut optional) = (Vec::<Published>::new(), Vec::new(), Vec::new());
    for file in [file].into_iter().chain(second.as_deref()) {
        let document = parse(file, dir)?;
        for (name, service) in document["services"].as_mapping().into_iter().flatten() {
            let name = scalar(name).unwrap_or_default();
            built.extend(service.get("build").map(|_| name.clone()));
            optional.extend(service.get("profiles").map(|_| name.clone()));
            // `!override` or `!reset`
            if let Value::Tagged(_) = service["ports"] {
                all.retain(|one| one.service != name);
            }
            let entries = service["ports"].as_sequence().into_iter().flatten();
            all.extend(entries.filter_map(|entry| port(&name, entry, &variable)));
        }
    }
    all.retain(|one| !optional.contains(&one.service));
    for one in &mut all {
        one.is_built = built.contains(&one.service);
    }
    Ok(all)
}

fn parse(file: &str, dir: &Path) -> Result<Value> {
    let bad = |error| Error::Usage(format!("{file} is not valid YAML: {error}"));
    let text = source::read(&dir.join(file))?;
    let mut document: Value = serde_norway::from_str(&text).map_err(bad)?;
    document.apply_merge().map_err(bad)?;
    Ok(document)
}

fn scalar(value: &Value) -> Option<String> {
    let number = value.as_u64().map(|number| number.to_string());
    number.or(value.as_str().map(str::to_owned))
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// `[IP:]PORT:TARGET[/tcp]`, or a table of these. With no port or with a range, the engine
/// chooses.
fn port(service: &str, entry: &Value, variable: Variables) -> Option<Published> {
    let text = |value| Some(interpolate(&scalar(value)?, variable));
    let short = text(entry).or_else(|| {
        let [ip, port, target, protocol] = ["host_ip", "published", "target", "protocol"]
            .map(|key| text(&entry[key]).unwrap_or_default());
        Some(format!("{ip}:{port}:{target}/{protocol}"))
    })?;
    let (mapping, protocol) = short.split_once('/').unwrap_or((&short, ""));
    let mut parts = mapping.rsplitn(3, ':');
    let (target, port) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let ip = match parts.next().filter(|ip| !ip.is_empty()) {
        Some(ip) => ip.trim_matches(['[', ']']).parse().ok()?,
        None => Ipv4Addr::UNSPECIFIED.into(),
    };
    (port != 0 && matches!(protocol, "" | "tcp")).then(|| Published {
        service: service.to_owned(),
        ip,
        port,
        target,
        is_built: false,
    })
}

/// Replaces `$NAME`, `${NAME}` and `${NAME:-default}`.
fn interpolate(text: &str, variable: Variables) -> String {
    let mut parts = text.split('$');
    let mut result = parts.next().unwrap_or_default().to_owned();
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let name_end = |text: &str| text.find(|c| !is_in_name(c)).unwrap_or(text.len());
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|part| part.split_once('}'));
        let (reference, after) = braced.unwrap_or_else(|| part.split_at(name_end(part)));
        let (name, operator) = reference.split_at(name_end(reference));
        let default = operator.trim_start_matches(':').strip_prefix('-');
        let value = variable(name).filter(|value| !value.is_empty());
        result.extend([value.as_deref().or(default).unwrap_or_default(), after]);
    }
    result
}
