//! Puts what happened to an app into words: for its log, its `lastError` and whoever waits.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use log::Level;

use super::Supervisor;
use super::history::Trouble;
use super::reactor::AppId;
use crate::config::{Handoff, human};
use crate::policy::{Cut, Failure, Notice, Trip};
use crate::process::Exit;
use crate::protocol::{Count, Lane, StopReason};
use crate::state::LogName;
use crate::state::text::count;

/// With more apps than this, a line for each at the start would only make as many files.
const FEW: usize = 20;

impl Supervisor {
    pub(super) fn note(&self, id: AppId, level: Level, message: fmt::Arguments<'_>) {
        self.logs
            .event(&LogName::of(&self.apps[id].app), level, message);
    }

    /// Makes it the app's last error, and logs it unless it is that already.
    pub(super) fn complain(&mut self, id: AppId, level: Level, error: String) {
        if self.histories[id]
            .trouble()
            .is_none_or(|trouble| trouble.error != error)
        {
            self.record(id, level, error, Vec::new());
        }
    }

    pub(super) fn record(
        &mut self,
        id: AppId,
        level: Level,
        error: String,
        last_lines: Vec<String>,
    ) -> &mut Trouble {
        self.note(id, level, format_args!("{error}"));
        self.histories[id].set_trouble(Trouble {
            error,
            last_lines,
            until_ready: false,
        })
    }

    pub(super) fn announce(&self) {
        for (id, entry) in self.apps.iter().filter(|_| self.apps.len() <= FEW) {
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
        let rules = self.apps[id].app.settings.clone();
        match notice {
            Notice::Ready { after } => {
                let pid = self.with_pid(id, lane);
                let what = if self.apps[id].runs[!lane].is_some() {
                    "started a replacement"
                } else {
                    "woke"
                };
                self.histories[id].clear_suspicion();
                // Under `connection` each process has its own line.
                if rules.handoff != Handoff::Connection {
                    self.histories[id].counters.add_start_time(after);
                    self.note(
                        id,
                        Level::Info,
                        format_args!("{what}{pid}, ready in {}", human(after)),
                    );
                }
                if self.apps[id].runs[!lane].is_some()
                    && !rules.graceful
                    && self.waiters.iter().any(|it| it.id == id)
                {
                    let open = self.connections(id)[!lane]
                        .iter()
                        .filter(|it| it.is_open())
                        .count();
                    let line = format!(
                        "{} on the old instance{}, {}",
                        count(open as u64, "connection")
                            + if open == 1 { " stays" } else { " stay" },
                        self.with_pid(id, !lane),
                        super::status::drain_terms(&rules, "--now")
                    );
                    if open > 0 {
                        self.tell_callers(id, &line);
                    }
                }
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
                let (address, waited) = (
                    self.apps[id].listeners[address].address(),
                    limit(rules.start_timeout),
                );
                let error = format!(
                    "accepted nothing on {address} in {waited}, so clients there get the fallback; \
                     have the app listen there too, or take it out of listen"
                );
                self.record(id, Level::Warn, error, Vec::new());
            }
            Notice::Overdue { connections } => {
                let connections = count(connections as u64, "younger connection");
                let line = format!(
                    "drainTimeout has passed, and new clients now wait for {connections}; overlap = true avoids that wait"
                );
                self.note(id, Level::Warn, format_args!("{line}"));
                self.tell_callers(id, &line);
            }
            Notice::Cut(Cut { unfinished, silent }) => {
                let all = unfinished + silent;
                self.histories[id].counters.add(Count::Cut, all as i64);
                let line = format!(
                    "cut {} at the stop signal ({unfinished} unfinished, {silent} silent)",
                    count(all as u64, "connection")
                );
                self.tell_callers(id, &line);
                self.record(id, Level::Warn, line, Vec::new());
            }
            Notice::Killed => {
                let how = if rules.stop_command.is_some() {
                    "stopCommand"
                } else {
                    rules.stop_signal.as_str()
                };
                let last_lines = self.last_words(id, lane);
                self.record(
                    id,
                    Level::Warn,
                    format!("did not exit on {how} in time (stopTimeout); sent SIGKILL"),
                    last_lines,
                );
            }
            Notice::BreakerOpened { cause, cooldown } => {
                let cause = match cause {
                    Trip::InARow(1) => "failed".to_owned(),
                    Trip::InARow(failures) => format!("failed {failures} times in a row"),
                    Trip::Rate { errors, of } => {
                        format!("failed {errors} of its last {of} connections")
                    }
                };
                self.note(
                    id,
                    Level::Error,
                    format_args!(
                        "{cause}; the breaker is open, with a trial in {}",
                        human(cooldown)
                    ),
                );
            }
            Notice::BreakerClosed => self.note(
                id,
                Level::Info,
                format_args!("passed its trial; the breaker is closed"),
            ),
            Notice::Ended { reason, clients } => self.tell_end(id, lane, reason, clients),
        }
    }

    fn tell_end(&mut self, id: AppId, lane: Lane, reason: StopReason, clients: u64) {
        self.release(id, lane);
        let rules = self.apps[id].app.settings.clone();
        let history = &mut self.histories[id];
        history.counters.add(Count::Stops(reason), 1);
        if reason != StopReason::Pressure {
            history.clear_gave_way();
        }
        let served = count(clients, "connection");
        let line = match reason {
            StopReason::Idle => Some(format!("asleep after {} idle", limit(rules.idle_timeout))),
            StopReason::MaxRequests => Some(format!("recycled after {served}")),
            StopReason::MaxMemory => rules.max_memory.map(|most| {
                format!(
                    "recycled for using more than {} (maxMemory)",
                    ByteSize(most.get())
                )
            }),
            StopReason::MaxAge => Some(format!("recycled after {} (maxAge)", limit(rules.max_age))),
            StopReason::Exited if rules.handoff == Handoff::Connection => None,
            StopReason::Exited => Some(format!("exited by itself after {served}")),
            StopReason::Pressure => history.gave_way().map(|why| format!("stopped {why}")),
            StopReason::Requested => Some("stopped on request".to_owned()),
            // The failure has had its line.
            StopReason::Crashed | StopReason::Unhealthy => None,
        };
        line.iter()
            .for_each(|line| self.note(id, Level::Info, format_args!("{line}")));
        self.settle_end(id);
    }

    fn explain(&self, id: AppId, lane: Lane, failure: Failure) -> String {
        let settings = &self.apps[id].app.settings;
        let run = self.apps[id].runs[lane].as_deref();
        let timeout = limit(settings.start_timeout);
        let upstream = settings
            .upstream
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        let (before, lacking) = match (&settings.ready, settings.handoff) {
            (Some(_), _) if !run.is_some_and(|run| run.signed) => {
                ("it was ready", "gave no sign of being ready".to_owned())
            }
            (_, Handoff::Proxy) => (
                "it took a connection",
                format!("nothing listened on {upstream}"),
            ),
            _ => (
                "it accepted a connection",
                "accepted no connection".to_owned(),
            ),
        };
        let error = match (failure, run.and_then(|run| run.exit.as_ref())) {
            (Failure::NeverReady, _) => {
                format!("failed to start: {lacking} within {timeout} (startTimeout)")
            }
            (Failure::Hung, _) => {
                return format!(
                    "left its clients waiting for {timeout} (startTimeout) while it served none"
                );
            }
            (Failure::Unreachable, _) => {
                return format!("no longer takes connections on {upstream}");
            }
            (Failure::Evicted, _) => {
                return format!(
                    "passed no health check for {}, and is replaced",
                    limit(settings.health.as_ref().map(|health| health.lease))
                );
            }
            (_, Some(Exit::NeverRan(cause))) => return format!("failed to start: {cause}"),
            (Failure::ExitedEarly, Some(exit)) => {
                format!("failed to start: {exit} before {before}")
            }
            (Failure::ExitedEarly, None) => {
                format!("failed to start: shut its socket down before {before}")
            }
            (Failure::Crashed, exit) => format!(
                "crashed: {}",
                exit.map_or("ended".to_owned(), Exit::to_string)
            ),
        };
        let by_handoff = match (settings.handoff, run.and_then(|run| run.exit.as_ref())) {
            _ if failure == Failure::Crashed => None,
            (Handoff::Fds, _) => Some(
                "with handoff = \"fds\" the app must accept on descriptor 3; \"auto\" also serves one that binds by itself",
            ),
            (Handoff::Proxy, Some(exit)) if exit.is_success() && !settings.is_external() => {
                Some("a command that only starts the server elsewhere needs a stopCommand")
            }
            _ => None,
        };
        let hint = run.and_then(|run| run.hint.as_deref()).or(by_handoff);
        hint.map_or(error.clone(), |hint| format!("{error}; {hint}"))
    }

    /// Such as " (pid 4250)".
    pub(super) fn with_pid(&self, id: AppId, lane: Lane) -> String {
        self.pid(id, lane)
            .map_or(String::new(), |pid| format!(" (pid {pid})"))
    }
}

fn limit(limit: Option<Duration>) -> String {
    human(limit.unwrap_or_default())
}
