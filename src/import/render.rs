//! Writes services as TOML, and has the loader read the result. Every text goes through the
//! TOML library's quoting.

use toml::{Table, Value};

use super::service::ImportedService;
use crate::config::{Address, Error, Handoff, check_text};

/// If the loader refuses the text, a binary search finds the first service that causes that.
pub fn checked(services: Vec<ImportedService>) -> Result<String, Error> {
    let tables: Vec<String> = services.iter().map(table).collect();
    let load = |count: usize| check_text(tables[..count].join("\n"));
    let Err(mut error) = load(tables.len()) else {
        return Ok(tables.join("\n"));
    };
    let (mut good, mut bad) = (0, tables.len());
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        match load(middle) {
            Ok(_) => good = middle,
            Err(earlier) => (bad, error) = (middle, earlier),
        }
    }
    Err(services[good]
        .place
        .locate(error.context("cannot be imported")))
}

fn table(service: &ImportedService) -> String {
    let server = &service.server;
    let name = &service.name;
    let is_bare = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let mut text = match name.bytes().all(is_bare) {
        true => format!("[apps.{name}]\n"),
        false => format!("[apps.{}]\n", Value::from(name.as_str())),
    };
    let mut set = |key: &str, value: Value| text += &format!("{key} = {value}\n");

    set("command", server.command.clone().into());
    if let Some(program) = &server.program {
        set("program", program.as_str().into());
    }
    let listen: Vec<String> = service.listen.iter().map(Address::to_string).collect();
    match &listen[..] {
        [one] => set("listen", one.as_str().into()),
        _ => set("listen", listen.into()),
    }
    if let [Address::Unix(_)] = service.listen[..] {
        // inetd opens its Unix sockets to every user.
        set("socketMode", "0666".into());
    }
    if service.clients != service.possible_clients() {
        let ranges = service.clients.ranges();
        let ranges: Vec<String> = ranges.iter().map(ToString::to_string).collect();
        set("allowFrom", ranges.into());
    }
    for &(name, handoff) in Handoff::NAMES {
        if handoff == server.handoff && handoff != Handoff::Auto {
            set("handoff", name.into());
        }
    }
    if let Some(upstream) = server.upstream {
        set("upstream", upstream.to_string().into());
    }
    for (key, account) in [("user", &server.user), ("group", &server.group)] {
        if let Some(account) = account {
            set(key, account.as_str().into());
        }
    }
    set("dir", server.dir.as_str().into());
    if !server.env.is_empty() {
        let env = server.env.clone().into_iter();
        let env: Table = env.map(|(name, value)| (name, value.into())).collect();
        set("env", env.into());
    }
    for &(key, limit) in &server.limits {
        set(key, limit.into());
    }
    text
}
