//! The forms of `listen`. Nothing here asks DNS, and only an address that says so is
//! reachable from other machines.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use toml::de::DeValue;

use super::app::{Address, Listen};
use super::error::{Fault, quoted};
use super::units;
use super::value::{self, Value};

/// The limit of sd_listen_fds(3) on a descriptor's name.
const MAX_NAME: usize = 255;

/// Each entry with its offset in the file. Paths may still be relative.
pub(super) fn parse(value: &Value) -> Result<Vec<(Listen, usize)>, Fault> {
    let all = match value.get_ref() {
        DeValue::Array(items) => items
            .iter()
            .map(|item| one(None, item))
            .collect::<Result<_, _>>()?,
        DeValue::Table(_) => value::entries(value)?
            .into_iter()
            .map(|entry| {
                check_name(entry.key).map_err(|fault| fault.at(entry.offset))?;
                one(Some(entry.key), entry.value)
            })
            .collect::<Result<_, _>>()?,
        _ => vec![one(None, value)?],
    };
    if all.is_empty() {
        Err(Fault::new("there is no address"))
    } else {
        Ok(all)
    }
}

fn one(name: Option<&str>, value: &Value) -> Result<(Listen, usize), Fault> {
    let offset = value.span().start;
    let address = address(value::text(value)?.trim()).map_err(|fault| fault.at(offset))?;
    Ok((
        Listen {
            name: name.map(Box::from),
            address,
        },
        offset,
    ))
}

fn check_name(name: &str) -> Result<(), Fault> {
    let is_allowed = |byte| matches!(byte, b' '..=b'~') && byte != b':';
    if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(Fault::new(format!(
        "{} cannot be a name in LISTEN_FDNAMES",
        quoted(name)
    ))
    .hint(format!(
        "a name is 1 to {MAX_NAME} printable ASCII characters other than \":\""
    )))
}

fn address(text: &str) -> Result<Address, Fault> {
    if let Some(path) = without_scheme(text, "unix:") {
        return unix(path);
    }
    if ["/", "./", "../", "~/"]
        .iter()
        .any(|start| text.starts_with(start))
    {
        return unix(text);
    }
    if without_scheme(text, "udp:").is_some() {
        return Err(Fault::new(
            "zso listens on TCP and Unix sockets, not on UDP",
        ));
    }
    tcp(without_scheme(text, "tcp:").unwrap_or(text)).map(Address::Tcp)
}

fn without_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(scheme.len())?;
    let rest = rest.trim_start();
    start
        .eq_ignore_ascii_case(scheme)
        .then(|| rest.strip_prefix("//").unwrap_or(rest))
}

fn unix(path: &str) -> Result<Address, Fault> {
    if path.starts_with('@') {
        return Err(Fault::new(format!(
            "{} is an abstract socket, which any user could reach",
            quoted(path)
        ))
        .hint("give a path, such as \"unix:app.sock\""));
    }
    if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(Fault::new(format!(
            "{} does not end in a file name",
            quoted(path)
        )));
    }
    Ok(Address::Unix(value::path(path)?.into()))
}

fn tcp(text: &str) -> Result<SocketAddr, Fault> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        // ::ffff:1.2.3.4 is 1.2.3.4, and must clash with it.
        return Ok(match address.ip().to_canonical() {
            ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
            IpAddr::V6(_) => address,
        });
    }
    let refuse = |cause: &str| Fault::new(format!("{} {cause}", quoted(text)));
    if text.contains("://") {
        return Err(
            refuse("is a URL").hint("give only the address and port, such as \"localhost:8080\"")
        );
    }
    if text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || text.eq_ignore_ascii_case("localhost")
    {
        return Err(refuse("has no port").hint("write it as \"127.0.0.1:8080\" or \"[::1]:8080\""));
    }
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let port = units::whole(port, u16::MAX.into())
        .map_err(|_| Fault::new(format!("{} is not a port from 0 to 65535", quoted(port))))?;
    let ip = match host.trim() {
        "" => Ipv4Addr::LOCALHOST,
        "*" => Ipv4Addr::UNSPECIFIED,
        host if host.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST,
        host if host.contains(':') => {
            return Err(refuse("is not an address and port").hint("an IPv6 address is written as \"[::1]:8080\""));
        }
        host => host.parse().map_err(|_| {
            Fault::new(format!("{} is not an IP address", quoted(host)))
                .hint("host names are not looked up; use an address, \"localhost\", or \"0.0.0.0\" for all")
        })?,
    };
    Ok(SocketAddr::from((ip, port as u16)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_address_it_says() {
        for (text, expected) in [
            ("8080", "127.0.0.1:8080"),
            (":8080", "127.0.0.1:8080"),
            ("LocalHost:8080", "127.0.0.1:8080"),
            ("0", "127.0.0.1:0"),
            ("*:80", "0.0.0.0:80"),
            ("0.0.0.0:80", "0.0.0.0:80"),
            ("[::]:80", "[::]:80"),
            ("[::1]:80", "[::1]:80"),
            ("[fe80::1%2]:80", "[fe80::1%2]:80"),
            ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
            ("tcp://10.0.0.1:80", "10.0.0.1:80"),
            ("TCP:80", "127.0.0.1:80"),
            ("unix:app.sock", "unix:app.sock"),
            ("unix:///run/a.sock", "unix:/run/a.sock"),
            ("/run/a.sock", "unix:/run/a.sock"),
        ] {
            assert_eq!(address(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_bad_address_says_what_is_wrong() {
        for (text, cause) in [
            ("", "not a port"),
            ("65536", "not a port"),
            ("-1", "not a port"),
            ("[::1]:70000", "not a port"),
            ("example.com:80", "not looked up"),
            ("10.0.0.1", "has no port"),
            ("[::1]", "has no port"),
            ("::1:80", "[::1]:8080"),
            (":::8080", "[::1]:8080"),
            ("http://localhost:80", "is a URL"),
            ("udp:69", "UDP"),
            ("unix:", "file name"),
            ("unix:/run/", "file name"),
            ("unix:@app", "abstract"),
        ] {
            let message = address(text).unwrap_err().in_place("").to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
