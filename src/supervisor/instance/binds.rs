//! Answers an instance's `bind` calls, and keeps what they show that may explain a failure.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use log::Level;
use mio::Interest;

use crate::config::Address;
use crate::process::{Adopter, BindEvent, SocketName};
use crate::protocol::Lane;
use crate::supervisor::context::Context;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::sys::spawn::SeccompFd;

/// How many of the other addresses that an instance binds are remembered.
const OTHER_PORTS: usize = 16;

#[derive(Default)]
pub struct Binds {
    adopter: Option<Adopter>,
    /// It has no adopter, but a filter that keeps its tag.
    pub has_guard: bool,
    has_adopted: bool,
    other_ports: Vec<String>,
    hint: Option<String>,
}

impl Binds {
    /// Takes on the seccomp filter of a new process, if it has one.
    pub fn listen(&mut self, notifier: SeccompFd, app: &BoundApp, cx: &Context) -> io::Result<()> {
        match notifier {
            Some(Ok(notifier)) => {
                (cx.reactor).watch(&notifier, Io::Binds(app.id), Interest::READABLE)?;
                self.adopter = Some(Adopter::new(notifier));
            }
            Some(Err(error)) => self.hint = Some(adoption_hint(&error)),
            None => {}
        }
        Ok(())
    }

    pub fn has_filter(&self) -> bool {
        self.adopter.is_some() || self.has_guard
    }

    /// The addresses that it has bound and zso does not hold.
    pub fn other_ports(&self) -> &[String] {
        &self.other_ports
    }

    /// What may explain a failure to start.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    pub fn on_ready(&mut self, lane: Lane, is_starting: bool, app: &BoundApp, cx: &mut Context) {
        let Some(adopter) = &mut self.adopter else {
            return;
        };
        let mut events = Vec::new();
        if adopter.serve(&app.offers(lane), &mut events) {
            cx.reactor.again(Io::Binds(app.id));
        }
        for event in events {
            match event {
                BindEvent::Adopted { asked, got } => {
                    self.has_adopted = true;
                    self.hint = match (asked, &got) {
                        (SocketName::Inet(asked), &(Address::Tcp(got) | Address::Udp(got))) => {
                            family_hint(asked, got)
                        }
                        _ => None,
                    };
                    cx.stats.clear_suspicion(app.id);
                    app.log(Level::Debug, format_args!("adopted {got}"), cx);
                }
                BindEvent::Elsewhere(name) => self.on_other_address(name, is_starting, app, cx),
                BindEvent::Decoy(asked) => {
                    let line =
                        format!("also bound {asked}, which stays closed as it is not in listen");
                    app.log(Level::Debug, line, cx);
                }
                BindEvent::Failed(error) => {
                    let hint = adoption_hint(&error);
                    if self.hint.replace(hint.clone()).as_ref() != Some(&hint) {
                        app.log(Level::Warn, hint, cx);
                    }
                }
            }
        }
    }

    fn on_other_address(
        &mut self,
        name: SocketName,
        is_starting: bool,
        app: &BoundApp,
        cx: &mut Context,
    ) {
        let shown = match &name {
            SocketName::Inet(address) => address.to_string(),
            SocketName::Unix(path) => format!("unix:{}", path.display().to_string().escape_debug()),
        };
        if self.other_ports.len() >= OTHER_PORTS || self.other_ports.contains(&shown) {
            return;
        }
        self.other_ports.push(shown.clone());
        let own = app.listeners[0].address();
        let hint = match (name, app.first_port()) {
            _ if self.has_adopted || !is_starting => None,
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
            return app.log(Level::Debug, format_args!("also bound {shown}"), cx);
        };
        self.hint = Some(hint.clone());
        app.set_error(Level::Warn, hint, cx).until_ready = true;
    }
}

fn adoption_hint(error: &io::Error) -> String {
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
