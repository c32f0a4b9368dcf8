//! Parses the addresses of `listen` and `upstream`, and the ranges of `allowFrom`. Host names are
//! not looked up, and an address is loopback unless it says otherwise.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use toml::de::DeValue;

use super::units;
use super::value::{self, Value};
use crate::config::error::Diagnostic;
use crate::config::model::{Address, Listen};

/// The limit of sd_listen_fds(3) on a descriptor's name.
const MAX_NAME: usize = 255;
/// The kernel's filter for them must fit the 20 kB that older kernels give a socket.
const MAX_NETWORKS: usize = 64;

/// Each entry with its offset in the file. Paths may still be relative.
pub fn parse(value: &Value) -> Result<Vec<(Listen, usize)>, Diagnostic> {
    let all: Vec<_> = match value.get_ref() {
        DeValue::Table(_) => value::entries(value)?
            .into_iter()
            .map(|entry| {
                check_name(entry.key).map_err(|error| error.at(entry.offset))?;
                one(Some(entry.key), entry.value)
            })
            .collect(),
        _ => (value::items(value).iter().map(|item| one(None, item))).collect(),
    };
    if all.is_empty() {
        return Err(Diagnostic::new("there is no address"));
    }
    all.into_iter().collect()
}

fn one(name: Option<&str>, value: &Value) -> Result<(Listen, usize), Diagnostic> {
    let offset = value.span().start;
    let address = address(value::text(value)?.trim()).map_err(|error| error.at(offset))?;
    let name = name.map(Box::from);
    Ok((Listen { name, address }, offset))
}

pub fn upstream(value: &Value) -> Result<Address, Diagnostic> {
    match address(value::text(value)?.trim())? {
        Address::Udp(_) => Err(Diagnostic::new("zso does not relay UDP")),
        address if address.port() == Some(0) => Err(Diagnostic::new("nothing listens on port 0")),
        address => Ok(address),
    }
}

/// The value of `allowFrom`, with `None` for everyone.
pub fn networks(value: &Value) -> Result<Option<Vec<IpNet>>, Diagnostic> {
    // Not the words that turn a limit off: `false` or "never" would read as "nobody".
    if value::choice(value, &[("everyone", ())]).is_ok() {
        return Ok(None);
    }
    let mut networks = Vec::new();
    for item in value::items(value) {
        for word in value::text(item)?
            .split([',', ' '])
            .filter(|word| !word.is_empty())
        {
            networks.extend(network(word).map_err(|error| error.at(item.span().start))?);
        }
    }
    let networks = IpNet::aggregate(&networks);
    match networks.len() {
        0 => Err(Diagnostic::new("an empty list would let nobody in")),
        1..=MAX_NETWORKS => Ok(Some(networks)),
        _ => Err(
            Diagnostic::new(format!("there are more than {MAX_NETWORKS} ranges"))
                .hint("use the firewall for so many"),
        ),
    }
}

/// The addresses that the name "localhost" stands for.
pub fn localhost() -> [IpNet; 2] {
    [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(|ip: IpAddr| ip.into())
}

fn network(word: &str) -> Result<Vec<IpNet>, Diagnostic> {
    if word.eq_ignore_ascii_case("localhost") {
        return Ok(localhost().to_vec());
    }
    let network = word
        .parse()
        .or_else(|_| word.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| {
            Diagnostic::bad_value(word, "is not an address or a range")
                .hint("host names are not looked up; write \"10.0.0.1\" or \"10.0.0.0/8\"")
        })?;
    // The kernel shows such a client's packets as IPv4.
    let ip = network.addr().to_canonical();
    Ok(vec![match network.prefix_len().checked_sub(96) {
        Some(length) if ip.is_ipv4() => IpNet::new_assert(ip, length),
        _ => network,
    }])
}

fn check_name(name: &str) -> Result<(), Diagnostic> {
    let is_allowed = |byte| matches!(byte, b' '..=b'~') && byte != b':';
    if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(
        Diagnostic::bad_value(name, "cannot be a name in LISTEN_FDNAMES").hint(format!(
            "a name is 1 to {MAX_NAME} printable ASCII characters other than \":\""
        )),
    )
}

pub fn address(text: &str) -> Result<Address, Diagnostic> {
    if let Some(path) = without_scheme(text, "unix:") {
        return unix(path);
    }
    if ["/", "./", "../", "~/"]
        .iter()
        .any(|start| text.starts_with(start))
    {
        return unix(text);
    }
    if let Some(address) = without_scheme(text, "udp:") {
        return inet(address).map(Address::Udp);
    }
    inet(without_scheme(text, "tcp:").unwrap_or(text)).map(Address::Tcp)
}

fn without_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(scheme.len())?;
    let rest = rest.trim_start();
    start
        .eq_ignore_ascii_case(scheme)
        .then(|| rest.strip_prefix("//").unwrap_or(rest))
}

fn unix(path: &str) -> Result<Address, Diagnostic> {
    if path.starts_with('@') {
        return Err(Diagnostic::bad_value(
            path,
            "is an abstract socket, which any user could reach",
        )
        .hint("give a path, such as \"unix:app.sock\""));
    }
    if matches!(path.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(Diagnostic::bad_value(path, "does not end in a file name"));
    }
    Ok(Address::Unix(value::path(path)?.into()))
}

fn inet(text: &str) -> Result<SocketAddr, Diagnostic> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        // ::ffff:1.2.3.4 is 1.2.3.4, and must clash with it.
        return Ok(match address.ip().to_canonical() {
            ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
            IpAddr::V6(_) => address,
        });
    }
    let refuse = |cause| Diagnostic::bad_value(text, cause);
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
        .map_err(|_| Diagnostic::bad_value(port, "is not a port from 0 to 65535"))?;
    let ip = match host.trim() {
        "" => Ipv4Addr::LOCALHOST,
        "*" => Ipv4Addr::UNSPECIFIED,
        host if host.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST,
        host if host.contains(':') => {
            return Err(refuse("is not an address and port").hint("an IPv6 address is written as \"[::1]:8080\""));
        }
        host => host.parse().map_err(|_| {
            Diagnostic::bad_value(host, "is not an IP address")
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
            ("udp:69", "udp:127.0.0.1:69"),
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
            ("unix:", "file name"),
            ("unix:/run/", "file name"),
            ("unix:@app", "abstract"),
        ] {
            let message = address(text).unwrap_err().in_place("").to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
