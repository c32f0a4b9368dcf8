//! `[admin]`: the ports on which zso itself answers monitors and balancers.

use std::net::SocketAddr;
use std::time::Duration;

use super::app::Address;
use super::claims::Claims;
use super::error::Fault;
use super::kind::Kind;
use super::listen;
use super::tables::{Field, field};
use super::value::{self, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Admin {
    pub listen: Option<SocketAddr>,
    pub agent: Option<SocketAddr>,
    pub offline_delay: Option<Duration>,
}

/// The addresses are with their offsets in the file.
#[derive(Default)]
pub(super) struct AdminDraft {
    listen: Option<(SocketAddr, usize)>,
    agent: Option<(SocketAddr, usize)>,
    offline_delay: Option<Duration>,
}

const TCP: Kind = Kind::Text(r#"a port such as 9100, or an address such as "10.0.0.2:9100""#);

pub(super) static ADMIN: &[Field<AdminDraft>] = &[
    field(
        "listen",
        TCP,
        "Where zso answers /metrics, /status and /health.",
        |admin, value| address(value).map(|address| admin.listen = address),
    ),
    field(
        "agent",
        TCP,
        "Where zso answers HAProxy's agent-check.",
        |admin, value| address(value).map(|address| admin.agent = address),
    ),
    field(
        "offlineDelay",
        Kind::Duration,
        "How long a stop reports draining, and goes on serving, before it begins.",
        |admin, value| value::time_limit(value).map(|time| admin.offline_delay = time),
    ),
];

fn address(value: &Value) -> Result<Option<(SocketAddr, usize)>, Fault> {
    value::limit(value, |text| match listen::address(text)? {
        Address::Tcp(address) if address.port() == 0 => Err(Fault::new(
            "with port 0, no monitor could know where to ask",
        )),
        Address::Tcp(address) => Ok((address, value.span().start)),
        Address::Udp(_) | Address::Unix(_) => Err(Fault::new("an admin port is a TCP address")),
    })
}

impl AdminDraft {
    /// `claims` has the addresses of all apps.
    pub fn finish(self, claims: &Claims) -> Result<Admin, Fault> {
        let mut own = Claims::default();
        for (key, port) in [("listen", self.listen), ("agent", self.agent)] {
            let Some((address, offset)) = port else {
                continue;
            };
            let address = Address::Tcp(address);
            let clash = |other: String| {
                Fault::new(format!(
                    "{key} in [admin] is {address}, which clashes with {other}"
                ))
                .hint("give each a port of its own")
                .at(offset)
            };
            if let Some((app, other)) = claims.holder(&address) {
                return Err(clash(format!("{other} of app \"{app}\"")));
            }
            own.add(&key.into(), &address)
                .map_err(|_| clash("listen in [admin]".to_owned()))?;
        }
        Ok(Admin {
            listen: self.listen.map(|(address, _)| address),
            agent: self.agent.map(|(address, _)| address),
            offline_delay: self.offline_delay,
        })
    }
}
