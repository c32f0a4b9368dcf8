//! Answers an instance's `bind` calls, and keeps what they show that may explain a failure.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use log::Level;
use mio::Interest;
use nix::unistd::Pid;

use super::habits::Sign;
use crate::config::Address;
use crate::process::support::cannot_adopt;
use crate::process::{Adopter, BindEvent, Binder, Habits, Offer, SocketName, credentials};
use crate::protocol::Lane;
use crate::supervisor::context::Context;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::supervisor::stats::Adoption;
use crate::sys::spawn::SeccompFd;

/// How many of the other addresses that an instance binds are remembered.
const OTHER_PORTS: usize = 16;
/// An app that binds an address of each family binds the second within this time.
const SECOND_BIND: Duration = Duration::from_secs(2);
const ADVISE_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Binds {
    adopter: Option<Adopter>,
    /// It has no adopter, but a filter that keeps its tag.
    pub has_guard: bool,
    has_adopted: bool,
    other_ports: Vec<String>,
    /// Why a bind could not be adopted.
    hint: Option<String>,
    /// What may be why it accepts nothing.
    guess: Option<String>,
    /// The guess is about another address, and has not been logged.
    owes_advice: bool,
    /// When a `bind` that could not be adopted fails the start.
    misfit_due: Option<Instant>,
}

/// What the calls mean for the instance as a whole.
#[derive(Default)]
pub struct Outcome {
    pub failure: Option<String>,
    pub stray: Option<Sign>,
    pub has_new_lanes: bool,
}

impl Binds {
    /// Takes on the seccomp filter of a new process, if it has one.
    pub fn listen(&mut self, notifier: SeccompFd, app: &BoundApp, cx: &Context) -> io::Result<()> {
        match notifier {
            Some(Ok(notifier)) => {
                (cx.reactor).watch(&notifier, Io::Binds(app.id), Interest::READABLE)?;
                self.adopter = Some(Adopter::new(notifier));
            }
            Some(Err(error)) => self.hint = Some(cannot_adopt(&error)),
            None => {}
        }
        Ok(())
    }

    /// For an instance that is likely to bind.
    pub fn prepare(&mut self, pid: u32, offers: &[Offer<'_>]) {
        if let Some(adopter) = &mut self.adopter {
            adopter.prepare(Pid::from_raw(pid as i32), offers);
        }
    }

    pub fn decoys(&self) -> &[u64] {
        self.adopter.as_ref().map_or(&[], Adopter::decoys)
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

    pub fn guess(&self) -> Option<&str> {
        self.guess.as_deref()
    }

    /// Names the other address that it has bound, once its start has come to rest. Many servers
    /// bind a port for their peers or their admin first.
    pub fn advise(&mut self, rested: Duration, app: &BoundApp, cx: &mut Context) {
        if rested >= ADVISE_AFTER
            && std::mem::take(&mut self.owes_advice)
            && let Some(advice) = self.guess.clone()
        {
            app.set_error(Level::Warn, advice, cx).until_ready = true;
        }
    }

    /// Whether zso could have adopted a `bind`, and there has been none.
    pub fn is_unbound(&self) -> bool {
        self.adopter.is_some() && !self.has_adopted
    }

    pub fn adoption(&self) -> Adoption {
        match (self.has_adopted, &self.hint) {
            (true, _) => Adoption::Adopted,
            (false, Some(_)) => Adoption::Impossible,
            (false, None) => Adoption::NoBind,
        }
    }

    pub fn shown(&self) -> Option<Habits<bool>> {
        self.adopter.as_ref().map(Adopter::shown)
    }

    pub fn on_ready(
        &mut self,
        lane: Lane,
        is_starting: bool,
        is_alone: bool,
        app: &mut BoundApp,
        cx: &mut Context,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        let Some(adopter) = &mut self.adopter else {
            return outcome;
        };
        // A UDP app with no client counts as ready after a time, whatever it has done by then.
        let is_starting =
            is_starting || !self.has_adopted && app.listeners.iter().all(|it| it.is_udp());
        let binder = Binder {
            offers: &app.offers(lane),
            is_starting,
            user: app.identity.as_deref().map(credentials),
        };
        let mut events = Vec::new();
        if adopter.serve(&binder, &mut events) {
            cx.reactor.again(Io::Binds(app.id));
        }
        match adopter.misfit().filter(|_| is_starting) {
            Some((asked, offer)) => {
                let due = *(self.misfit_due).get_or_insert_with(|| Instant::now() + SECOND_BIND);
                match due.checked_duration_since(Instant::now()) {
                    Some(left) => cx.reactor.set_timer_within(Io::Binds(app.id), left),
                    None => {
                        outcome.failure = Some(misfit_error(asked, &binder.offers[offer].address))
                    }
                }
            }
            None => self.misfit_due = None,
        }
        for event in events {
            match event {
                BindEvent::Adopted { asked, got } => {
                    self.has_adopted = true;
                    self.hint = None;
                    self.owes_advice = false;
                    self.guess = match (asked, &got) {
                        (SocketName::Inet(asked), &(Address::Tcp(got) | Address::Udp(got))) => {
                            family_hint(asked, got)
                        }
                        _ => None,
                    };
                    cx.stats.clear_suspicion(app.id);
                    app.log(Level::Debug, format_args!("adopted {got}"), cx);
                }
                BindEvent::Elsewhere(name) => {
                    outcome.stray = Some(Sign::GaveUp);
                    self.on_other_address(name, is_starting, app, cx)
                }
                BindEvent::AnyPort => _ = outcome.stray.get_or_insert(Sign::AnyPort),
                // The lanes are one group, so another instance would lose its own.
                BindEvent::NeedsOtherFamily(address) if is_alone => {
                    switch_family(lane, address, app, cx);
                    outcome.has_new_lanes = true;
                }
                BindEvent::NeedsOtherFamily(_) => {}
                BindEvent::Decoy(asked) => {
                    let line =
                        format!("also bound {asked}, which stays closed as it is not in listen");
                    app.log(Level::Debug, line, cx);
                }
                BindEvent::Failed(error) => {
                    let hint = cannot_adopt(&error);
                    if self.hint.replace(hint.clone()).as_ref() != Some(&hint) {
                        app.log(Level::Warn, hint, cx);
                    }
                }
            }
        }
        outcome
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
        app.log(Level::Debug, format_args!("also bound {shown}"), cx);
        if hint.is_some() {
            (self.guess, self.owes_advice) = (hint, true);
        }
    }
}

fn switch_family(lane: Lane, address: usize, app: &mut BoundApp, cx: &mut Context) {
    let listener = &mut app.listeners[address];
    let (shown, has_queue) = (listener.address(), listener.length(lane, &cx.diag) > 0);
    let line = match listener.switch_family() {
        Ok(()) if !has_queue => return,
        Ok(()) => format!(
            "needs a socket of the other IP version for {shown}, and has one from now on; \
             the datagrams that were waiting are lost"
        ),
        Err(error) => format!("cannot get a socket of the other IP version for {shown}: {error}"),
    };
    app.log(Level::Warn, line, cx);
}

fn misfit_error(asked: SocketAddr, own: &Address) -> String {
    let (mut ipv4, mut ipv6) = (own.clone(), asked);
    if let Address::Tcp(it) | Address::Udp(it) = &mut ipv4 {
        ipv6.set_ip(it.ip());
        it.set_ip(loopback_or_any(it.ip().is_unspecified(), false));
    }
    format!(
        "it bound {asked}, an IPv4 address, and so cannot serve {own}; \
         set listen = \"{ipv4}\", or have the app bind {ipv6}"
    )
}

fn loopback_or_any(is_any: bool, is_ipv6: bool) -> IpAddr {
    match (is_any, is_ipv6) {
        (false, false) => Ipv4Addr::LOCALHOST.into(),
        (true, false) => Ipv4Addr::UNSPECIFIED.into(),
        (false, true) => Ipv6Addr::LOCALHOST.into(),
        (true, true) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// Most servers cope with a listener of the other family. This is for one that then fails.
fn family_hint(asked: SocketAddr, mut got: SocketAddr) -> Option<String> {
    if asked.is_ipv6() == got.is_ipv6() {
        return None;
    }
    let family = if asked.is_ipv6() { "IPv6" } else { "IPv4" };
    got.set_ip(loopback_or_any(got.ip().is_unspecified(), asked.is_ipv6()));
    Some(format!(
        "it asked for an {family} socket and got the other kind; if that is the cause, set listen = \"{got}\""
    ))
}
