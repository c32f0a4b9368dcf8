//! Puts what happened to an app into words: for its log, its `lastError` and whoever waits.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use log::Level;

use super::Supervisor;
use super::entry::Trouble;
use super::reactor::AppId;
use crate::config::{Address, Handoff, human};
use crate::policy::{Failure, Notice};
use crate::process::{Exit, Finding, SocketName};
use crate::protocol::{Lane, StopReason};
use crate::state::LogName;

/// How many of the other addresses that an instance binds are remembered.
const OTHER_PORTS: usize = 16;

impl Supervisor {
    pub(super) fn note(&self, id: AppId, level: Level, message: fmt::Arguments<'_>) {
        self.logs
            .event(&LogName::of(&self.apps[id].app), level, message);
    }

    /// Makes it the app's last error, and logs it unless it is that already.
    pub(super) fn complain(&mut self, id: AppId, level: Level, error: String) {
        if self.apps[id]
            .trouble
            .as_ref()
            .is_none_or(|trouble| trouble.error != error)
        {
            self.record(id, level, error, Vec::new());
        }
    }

    fn record(&mut self, id: AppId, level: Level, error: String, last_lines: Vec<String>) {
        self.note(id, level, format_args!("{error}"));
        self.apps[id].trouble = Some(Box::new(Trouble {
            error,
            last_lines,
            until_ready: false,
        }));
    }

    pub(super) fn announce(&self) {
        // A line for each of thousands would make as many files.
        for (id, entry) in self.apps.iter().filter(|_| self.apps.len() <= 20) {
            let addresses: Vec<_> = entry
                .listeners
                .iter()
                .map(|listener| listener.address().to_string())
                .collect();
            self.note(
                id,
                Level::Info,
                format_args!("listening on {}", addresses.join(", ")),
            );
        }
    }

    pub(super) fn tell(&mut self, id: AppId, lane: Lane, notice: Notice) {
        let rules = self.apps[id].app.settings.lifecycle;
        let limit = |limit: Option<_>| human(limit.unwrap_or_default());
        match notice {
            Notice::Ready { after } => {
                let pid = self
                    .pid(id)
                    .map_or(String::new(), |pid| format!(" (pid {pid})"));
                self.note(
                    id,
                    Level::Info,
                    format_args!("woke{pid}, ready in {}", human(after)),
                );
                self.apps[id].trouble.take_if(|trouble| trouble.until_ready);
                self.settle_start(id, lane, Ok(format!("running{pid}")));
            }
            Notice::Failed(failure) => {
                let last_lines = self.last_words(id, lane);
                let error = self.explain(id, lane, failure);
                let with_lines = last_lines
                    .iter()
                    .fold(error.clone(), |text, line| format!("{text}\n  | {line}"));
                self.record(id, Level::Error, error, last_lines);
                self.settle_start(id, lane, Err(with_lines));
            }
            Notice::Unserved { address } => {
                let address = self.apps[id].listeners[address].address();
                let waited = limit(rules.start_timeout);
                let error = format!(
                    "accepted nothing on {address} in {waited}, so clients there get the fallback; have the app listen there too, or take it out of listen"
                );
                self.record(id, Level::Warn, error, Vec::new());
            }
            Notice::Cut { connections } => {
                let connections = count(connections as u64, "connection");
                self.record(
                    id,
                    Level::Warn,
                    format!("stopped before it had finished with {connections}"),
                    Vec::new(),
                );
            }
            Notice::Killed => {
                let signal = self.apps[id].app.settings.stop_signal;
                let last_lines = self.last_words(id, lane);
                self.record(
                    id,
                    Level::Warn,
                    format!("did not exit on {signal} in time (stopTimeout); sent SIGKILL"),
                    last_lines,
                );
            }
            Notice::BreakerOpened { failures, cooldown } => {
                let cooldown = human(cooldown);
                self.note(
                    id,
                    Level::Error,
                    format_args!(
                        "failed {failures} times in a row; clients get the fallback for {cooldown}"
                    ),
                );
            }
            Notice::Ended { reason, clients } => {
                let Some(run) = self.release(id, lane) else {
                    return;
                };
                let served = count(clients, "connection");
                match reason {
                    StopReason::Idle => self.note(
                        id,
                        Level::Info,
                        format_args!("asleep after {} idle", limit(rules.idle_timeout)),
                    ),
                    StopReason::MaxRequests => {
                        self.note(id, Level::Info, format_args!("recycled after {served}"))
                    }
                    StopReason::Exited => self.note(
                        id,
                        Level::Info,
                        format_args!("exited by itself after {served}"),
                    ),
                    StopReason::Requested => {
                        self.note(id, Level::Info, format_args!("stopped on request"))
                    }
                    // The failure has had its line.
                    StopReason::Crashed | StopReason::Unhealthy => {}
                }
                self.settle_end(id, run.number);
            }
        }
    }

    fn explain(&self, id: AppId, lane: Lane, failure: Failure) -> String {
        let entry = &self.apps[id];
        let run = entry.runs[lane].as_deref();
        let timeout = human(
            entry
                .app
                .settings
                .lifecycle
                .start_timeout
                .unwrap_or_default(),
        );
        let error = match (failure, run.and_then(|run| run.exit.as_ref())) {
            (Failure::NeverReady, _) => {
                format!("failed to start: accepted no connection within {timeout} (startTimeout)")
            }
            (Failure::Hung, _) => format!(
                "left its clients waiting for {timeout} (startTimeout) while it served none"
            ),
            (_, Some(Exit::NeverRan(cause))) => return format!("failed to start: {cause}"),
            (Failure::ExitedEarly, Some(exit)) => {
                format!("failed to start: {exit} before it accepted a connection")
            }
            (Failure::ExitedEarly, None) => {
                "failed to start: shut its socket down before it accepted a connection".to_owned()
            }
            (Failure::Crashed, exit) => format!(
                "crashed: {}",
                exit.map_or("ended".to_owned(), Exit::to_string)
            ),
        };
        let inherits_only = (entry.app.settings.handoff == Handoff::Fds && failure != Failure::Crashed)
            .then_some("with handoff = \"fds\" the app must accept on descriptor 3; \"auto\" also serves one that binds by itself");
        let hint = run.and_then(|run| run.hint.as_deref()).or(inherits_only);
        hint.map_or(error.clone(), |hint| format!("{error}; {hint}"))
    }

    pub(super) fn tell_finding(&mut self, id: AppId, lane: Lane, finding: Finding) {
        let entry = &mut self.apps[id];
        let (first_port, starting) = (
            entry.first_port(),
            entry.policy.state() == crate::protocol::AppState::Starting,
        );
        let Some(run) = &mut entry.runs[lane] else {
            return;
        };
        match finding {
            Finding::Adopted { asked, got } => {
                run.adopted = true;
                run.hint = match (asked, &got) {
                    (SocketName::Inet(asked), &Address::Tcp(got)) => family_hint(asked, got),
                    _ => None,
                };
                entry.trouble.take_if(|trouble| trouble.until_ready);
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
                self.note(id, Level::Warn, format_args!("{hint}"));
                self.apps[id].trouble = Some(Box::new(Trouble {
                    error: hint,
                    last_lines: Vec::new(),
                    until_ready: true,
                }));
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
        "zso cannot take over the app's own bind: {cause}; an app that accepts on descriptor 3 works (handoff = \"fds\")"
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

/// Such as "1 app" or "2 apps".
pub(super) fn count(number: u64, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}
