//! Tells what an app's `bind` calls show, and what to do where they explain a failure.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use log::Level;

use super::Supervisor;
use super::reactor::AppId;
use crate::config::Address;
use crate::process::{Finding, SocketName};
use crate::protocol::{AppState, Lane};

/// How many of the other addresses that an instance binds are remembered.
const OTHER_PORTS: usize = 16;

impl Supervisor {
    pub(super) fn tell_finding(&mut self, id: AppId, lane: Lane, finding: Finding) {
        let entry = &mut self.apps[id];
        let (first_port, starting) = (
            entry.first_port(),
            entry
                .policy
                .instance(lane)
                .is_some_and(|(state, _)| state == AppState::Starting),
        );
        let Some(run) = &mut entry.runs[lane] else {
            return;
        };
        match finding {
            Finding::Adopted { asked, got } => {
                run.adopted = true;
                run.hint = match (asked, &got) {
                    (SocketName::Inet(asked), &(Address::Tcp(got) | Address::Udp(got))) => {
                        family_hint(asked, got)
                    }
                    _ => None,
                };
                self.histories[id].clear_suspicion();
                self.note(id, Level::Debug, format_args!("adopted {got}"));
            }
            Finding::Elsewhere(name) => {
                let shown = match &name {
                    SocketName::Inet(address) => address.to_string(),
                    SocketName::Unix(path) => {
                        format!("unix:{}", path.display().to_string().escape_debug())
                    }
                };
                if run.other_ports.len() >= OTHER_PORTS || run.other_ports.contains(&shown) {
                    return;
                }
                run.other_ports.push(shown.clone());
                let own = entry.listeners[0].address();
                let hint = match (name, first_port) {
                    _ if run.adopted || !starting => None,
                    (SocketName::Inet(address), Some(port)) => Some(format!(
                        "bound port {0}, but zso listens on {port}; set appPort = {0}, or have the app use $PORT",
                        address.port()
                    )),
                    (_, None) => Some(format!(
                        "bound {shown}, but zso listens on {own}; have the app listen there"
                    )),
                    (SocketName::Unix(_), Some(_)) => None,
                };
                let Some(hint) = hint else {
                    return self.note(id, Level::Debug, format_args!("also bound {shown}"));
                };
                run.hint = Some(hint.clone());
                self.record(id, Level::Warn, hint, Vec::new()).until_ready = true;
            }
            Finding::Decoy(asked) => {
                self.note(
                    id,
                    Level::Debug,
                    format_args!("also bound {asked}, which stays closed as it is not in listen"),
                );
            }
            Finding::Failed(error) => {
                let hint = adoption_hint(&error);
                if run.hint.replace(hint.clone()).as_ref() != Some(&hint) {
                    self.note(id, Level::Warn, format_args!("{hint}"));
                }
            }
        }
    }
}

pub(super) fn adoption_hint(error: &io::Error) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::EBUSY) => {
            "zso itself runs under a seccomp listener, and the kernel allows only one".to_owned()
        }
        Some(libc::EACCES | libc::EPERM) => {
            "zso may not look into its process, which is not dumpable or is shielded from ptrace"
                .to_owned()
        }
        _ => error.to_string(),
    };
    format!(
        "zso cannot take over the app's own bind: {cause}; an app that accepts on descriptor 3 works (handoff = \"fds\"), and any other behind handoff = \"proxy\""
    )
}

/// Most servers cope with a listener of the other family. This is for one that then fails.
fn family_hint(asked: SocketAddr, mut got: SocketAddr) -> Option<String> {
    let (family, ip): (_, IpAddr) =
        match (asked.is_ipv6(), got.is_ipv6(), got.ip().is_unspecified()) {
            (true, false, false) => ("IPv6", Ipv6Addr::LOCALHOST.into()),
            (true, false, true) => ("IPv6", Ipv6Addr::UNSPECIFIED.into()),
            (false, true, false) => ("IPv4", Ipv4Addr::LOCALHOST.into()),
            (false, true, true) => ("IPv4", Ipv4Addr::UNSPECIFIED.into()),
            (true, true, _) | (false, false, _) => return None,
        };
    got.set_ip(ip);
    Some(format!(
        "it asked for an {family} socket and got the other kind; if that is the cause, set listen = \"{got}\""
    ))
}
