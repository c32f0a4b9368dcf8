//! Finds out whether an instance is ready and healthy, and hears what it says of itself.

use std::time::{Duration, Instant};

use nix::unistd::{Pid, geteuid};

use super::Supervisor;
use super::clients::Service;
use super::entry::RunId;
use super::jobs::{Checking, Purpose};
use super::reactor::{AppId, Source};
use crate::config::{Check, Handoff, Ready};
use crate::listen::Peer;
use crate::policy::News;
use crate::process::Notification;
use crate::protocol::Lane;
use crate::serve::{Probe, Question};

/// The least time between two runs of a `ready` command.
const COMMAND_PERIOD: Duration = Duration::from_millis(100);
/// How long one request of `ready` may take. An app that has not yet begun to accept finds
/// at most one in its queue for each such time.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a container engine's port gets to drop a connection that leads nowhere.
const ENGINE_HOLD: Duration = Duration::from_millis(50);
const MESSAGES_PER_TURN: usize = 32;

impl Supervisor {
    pub(super) fn probe(&mut self, id: AppId, lane: Lane) {
        let entry = &mut self.apps[id];
        let settings = entry.app.settings.clone();
        let Some(run) = entry.runs[lane].as_mut().filter(|run| run.spawned) else {
            return;
        };
        let run_id = run.id;
        match (
            settings.handoff,
            settings.ready.as_ref().filter(|_| !run.signed),
        ) {
            (Handoff::Connection, _) => self.report(id, lane, News::Ready),
            (_, Some(Ready::Log(_) | Ready::Notify)) => {}
            (_, Some(Ready::Check(Check::Command(_))))
                if run
                    .checked_at
                    .is_some_and(|at| at.elapsed() < COMMAND_PERIOD) => {}
            (_, Some(Ready::Check(check))) => {
                self.check(run_id, Checking::Readiness, check, READY_TIMEOUT)
            }
            (Handoff::Proxy, None) => {
                let hold = if settings.is_external() && !run.signed {
                    ENGINE_HOLD
                } else {
                    Duration::ZERO
                };
                self.ask(
                    run_id,
                    Checking::Readiness,
                    Question::Connect { hold },
                    READY_TIMEOUT,
                );
            }
            (Handoff::Auto | Handoff::Fds | Handoff::Stdin, None) => {
                for listener in entry
                    .listeners
                    .iter_mut()
                    .filter(|listener| !listener.is_udp())
                {
                    if listener.length(lane, &self.diag) == 0 {
                        match listener.probe(lane, None, &self.diag) {
                            Ok(socket) => run.probe = Some(Peer::of(&socket)),
                            Err(error) => {
                                log::debug!("cannot probe {}: {error}", listener.address())
                            }
                        }
                    }
                }
            }
        }
    }

    /// The instance has given the sign that `ready` asks for.
    pub(super) fn sign(&mut self, id: AppId, lane: Lane) {
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        run.signed = true;
        // Behind a proxy its clients cannot wait in its queue, so it must listen too.
        if run.desk.is_some() {
            self.probe(id, lane)
        } else {
            self.report(id, lane, News::Ready)
        }
    }

    pub(super) fn check_health(&mut self, id: AppId, lane: Lane) {
        let entry = &self.apps[id];
        let settings = entry.app.settings.clone();
        if let (Some(run), Some(health)) = (&entry.runs[lane], &settings.health)
            && let Some(check) = &health.check
        {
            self.check(run.id, Checking::Health, check, health.timeout);
        }
    }

    fn check(&mut self, run: RunId, checking: Checking, check: &Check, timeout: Duration) {
        match check {
            Check::Http(path) => self.ask(run, checking, Question::Get(path.clone()), timeout),
            Check::Command(command) if self.begin_check(run) => {
                self.start_job(run, Purpose::Check(checking), command)
            }
            Check::Command(_) => {}
        }
    }

    /// Returns whether no other check is under way.
    fn begin_check(&mut self, run: RunId) -> bool {
        self.run_mut(run)
            .is_some_and(|run| !std::mem::replace(&mut run.checking, true))
    }

    fn ask(&mut self, run_id: RunId, checking: Checking, question: Question, timeout: Duration) {
        if !self.begin_check(run_id) {
            return;
        }
        self.end_probe(run_id);
        let entry = &mut self.apps[run_id.app];
        let server = match entry
            .listeners
            .iter_mut()
            .find(|listener| !listener.is_udp())
        {
            Some(listener) if entry.app.settings.upstream.is_none() => {
                listener.probe(run_id.lane, None, &self.diag)
            }
            Some(_) | None => entry.connect_upstream(None),
        };
        let Ok(server) = server else {
            return self.finish_check(run_id, checking, false);
        };
        let peer = Peer::of(&server);
        let probe = Probe::new(server, question, Instant::now() + timeout);
        let index = self.serve(Service::Probe(probe, checking), Some(run_id));
        if let Some(run) = self.run_mut(run_id) {
            (run.probe, run.probe_client) = (Some(peer), index);
        }
        if index.is_none() {
            self.finish_check(run_id, checking, false);
        }
    }

    pub(super) fn finish_check(&mut self, run_id: RunId, checking: Checking, passed: bool) {
        let RunId { app: id, lane, .. } = run_id;
        let Some(run) = self.run_mut(run_id) else {
            return;
        };
        (run.checking, run.checked_at) = (false, Some(Instant::now()));
        let was_signed = run.signed || self.apps[id].app.settings.ready.is_none();
        match checking {
            Checking::Health => self.report(id, lane, News::Healthy(passed)),
            Checking::Readiness if passed && was_signed => self.report(id, lane, News::Ready),
            Checking::Readiness if passed => self.sign(id, lane),
            Checking::Readiness => {}
        }
    }

    pub(super) fn on_notify(&mut self, id: AppId, lane: Lane) {
        for _ in 0..MESSAGES_PER_TURN {
            let Some(entry) = self.apps.get(id) else {
                return;
            };
            let Some(run) = &entry.runs[lane] else { return };
            let Some((sender, notifications)) =
                run.notify.as_ref().and_then(|notify| notify.receive())
            else {
                return;
            };
            // A helper that only sends the message may have ended already. Then its user must do.
            let is_instances = sender.is_some_and(|sender| {
                match self.family.tag_of(Pid::from_raw(sender.pid())) {
                    Ok(tag) => run.tags().any(|own| Some(own) == tag),
                    Err(crate::process::Gone) => {
                        sender.uid()
                            == entry
                                .identity
                                .as_ref()
                                .map_or(geteuid(), |app| app.uid)
                                .as_raw()
                    }
                }
            });
            for notification in notifications.into_iter().filter(|_| is_instances) {
                self.hear(id, lane, notification);
            }
        }
        self.reactor
            .set_timer_in(Source::Notify(id, lane), Duration::from_millis(1));
    }

    fn hear(&mut self, id: AppId, lane: Lane, notification: Notification) {
        let entry = &mut self.apps[id];
        let settings = &entry.app.settings;
        let has_watchdog = settings
            .health
            .as_ref()
            .is_some_and(|health| health.check.is_none());
        match notification {
            Notification::Status(text) => entry.runs[lane]
                .iter_mut()
                .for_each(|run| run.status = Some(text.clone())),
            // One connection's process does not speak for the others.
            _ if settings.handoff == Handoff::Connection => {}
            Notification::Ready if settings.ready == Some(Ready::Notify) => self.sign(id, lane),
            Notification::Heartbeat(healthy) if has_watchdog => {
                self.report(id, lane, News::Healthy(healthy))
            }
            Notification::Stopping if !settings.is_external() => {
                self.report(id, lane, News::Stopping)
            }
            Notification::Extend(time) => self.report(id, lane, News::Extend(time)),
            Notification::Ready | Notification::Heartbeat(_) | Notification::Stopping => {}
        }
    }
}
