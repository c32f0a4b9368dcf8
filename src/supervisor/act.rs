//! Feeds events to the apps' policies and carries out what follows from them.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use log::Level;
use mio::Interest;

use super::Supervisor;
use super::entry::{Run, RunId};
use super::jobs::Purpose;
use super::reactor::{AppId, Source};
use crate::listen::{Diag, Listener};
use crate::policy::{Action, Depth, Event, News};
use crate::protocol::Lane;

impl Supervisor {
    /// Queues an event for an app's policy.
    pub(super) fn post(&mut self, id: AppId, event: Event) {
        self.events.push_back((id, event));
    }

    pub(super) fn report(&mut self, id: AppId, lane: Lane, news: News) {
        self.post(id, Event::On(lane, news));
    }

    /// Handles events, and those that they lead to, until none is left.
    pub(super) fn settle_events(&mut self) {
        // A look waits until the policy has heard all other news, so that its reply is the latest.
        let mut looks = BTreeMap::new();
        loop {
            self.report_arrivals();
            if let Some((id, event)) = self.events.pop_front() {
                if let Some(depth) = self.feed(id, event) {
                    let deepest: &mut Depth = looks.entry(id).or_default();
                    *deepest = depth.max(*deepest);
                }
            } else if let Some((id, depth)) = looks.pop_first() {
                let sight = self.look(id, depth);
                self.report_arrivals();
                self.post(id, Event::Seen(sight));
            } else if !self.arbitrate() && !self.advance_reload() {
                return;
            }
        }
    }

    /// Returns the look that the policy asks for, if any.
    fn feed(&mut self, id: AppId, event: Event) -> Option<Depth> {
        let (entry, now) = (self.apps.get_mut(id)?, Instant::now());
        let mut look = None;
        for action in entry.policy.handle(event, now, &entry.app.settings) {
            log::trace!("{}: {action:?}", self.apps[id].app.name);
            match action {
                Action::Look(depth) => look = Some(depth),
                action => self.act(id, action),
            }
        }
        let (policy, settings) = (&self.apps[id].policy, &self.apps[id].app.settings);
        self.reactor
            .set_lax_timer(Source::Policy(id), now, policy.deadline(now, settings));
        self.fleet.update(id, policy.presence(settings), settings);
        look
    }

    fn act(&mut self, id: AppId, action: Action) {
        if let Action::Steer(..)
        | Action::Start(_)
        | Action::StartAside(_)
        | Action::Probe(_)
        | Action::Relay(_) = action
            && self.reactor.has_timer(Source::Repair)
        {
            self.repair_paths(id);
        }
        match action {
            Action::Look(_) => unreachable!("`settle_events` does the looking"),
            Action::Steer(lane, share) => {
                let is_new = self.apps[id]
                    .listeners
                    .iter()
                    .any(|listener| listener.socket(lane).is_none());
                self.each_listener(id, "steer clients", |listener, _| {
                    listener.steer(lane, share)
                });
                if is_new {
                    self.attend_or_warn(id, lane);
                }
            }
            Action::Seal => self.seal(id),
            Action::Start(lane) => self.start(id, lane),
            Action::StartAside(lane) => {
                self.each_listener(id, "open a third listener", |it, _| it.open_aside(lane));
                self.start(id, lane);
            }
            Action::Move(lane) => self.begin_move(id, lane),
            Action::Probe(lane) => self.probe(id, lane),
            Action::Admit(lane, gate) => self.set_gate(id, lane, gate),
            Action::Refuse { lane, address } => self.refuse(id, lane, address),
            Action::Relay(lane) => self.relay_stragglers(id, lane),
            Action::Suspend(lane) => {
                let all = self.suspend(id, lane);
                self.report(id, lane, News::Suspended { all });
            }
            Action::Freeze(lane) => self.freeze(id, lane),
            Action::Resume(lane) => self.resume(id, lane),
            Action::Signal(lane) => self.signal(id, lane),
            Action::Remind(lane) => self.remind(id, lane),
            Action::Kill(lane) => self.kill(id, lane),
            Action::CheckHealth(lane) => self.check_health(id, lane),
            Action::AskBusy(lane) => {
                if let Some(command) = self.apps[id].app.settings.busy.clone() {
                    self.start_job(self.run_id(id, lane), Purpose::Busy, &command);
                }
            }
            Action::Hook(lane, hook, reason) => {
                if let Some(command) = self.apps[id].app.settings.hook(hook).cloned() {
                    self.start_job(self.run_id(id, lane), Purpose::Hook(hook, reason), &command);
                }
            }
            Action::Tell(lane, notice) => self.tell(id, lane, notice),
        }
    }

    /// With no instance on the lane, it names none.
    fn run_id(&self, app: AppId, lane: Lane) -> RunId {
        self.apps[app].runs[lane].as_ref().map_or(
            RunId {
                app,
                lane,
                serial: 0,
            },
            |run| run.id,
        )
    }

    pub(super) fn run_mut(&mut self, id: RunId) -> Option<&mut Run> {
        self.apps.get_mut(id.app)?.runs[id.lane]
            .as_deref_mut()
            .filter(|run| run.id == id)
    }

    fn seal(&mut self, id: AppId) {
        let kept: Vec<bool> = (0..self.apps[id].listeners.len())
            .map(|index| self.is_kept(id, index))
            .collect();
        let mut kept = kept.into_iter();
        self.each_listener(id, "turn new clients away", |listener, _| {
            match kept.next() {
                Some(true) => Ok(()),
                Some(false) | None => listener.seal(),
            }
        });
    }

    pub(super) fn each_listener(
        &mut self,
        id: AppId,
        purpose: &str,
        mut act: impl FnMut(&mut Listener, &Diag) -> io::Result<()>,
    ) {
        for index in 0..self.apps[id].listeners.len() {
            let listener = &mut self.apps[id].listeners[index];
            let mut outcome = act(listener, &self.diag);
            let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
            if listener.is_unix() && outcome.as_ref().is_err_and(is_missing) {
                if !self.repair_paths(id) {
                    continue;
                }
                outcome = act(&mut self.apps[id].listeners[index], &self.diag);
            }
            if let Err(error) = outcome {
                let address = self.apps[id].listeners[index].address();
                self.complain(
                    id,
                    Level::Error,
                    format!("cannot {purpose} on {address}: {error}"),
                );
            }
        }
    }

    /// Watches a lane for clients unless an app is accepting on it, and then only for
    /// `shutdown`, so that a running app's connections do not wake zso one by one.
    pub(super) fn attend(&mut self, id: AppId, lane: Lane) -> io::Result<()> {
        self.deposit(id);
        let entry = &self.apps[id];
        let is_taken = entry.runs[lane].as_ref().is_some_and(|run| !run.frozen)
            && !entry.app.settings.handoff.zso_accepts();
        // A listener is never writable, while each arrival wakes a wait for `PRIORITY` too.
        let interest = if is_taken {
            Interest::WRITABLE
        } else {
            Interest::READABLE
        };
        for trap in entry.listeners.iter().filter_map(Listener::trap) {
            self.reactor
                .rewatch(trap, Source::Trap(id), Interest::READABLE)?;
        }
        for listener in &entry.listeners {
            let Some(socket) = listener.socket(lane) else {
                continue;
            };
            let is_new = self.arrivals.route(socket, id);
            if is_taken && listener.is_udp() {
                // It becomes writable with each reply.
                self.reactor.unwatch(socket);
            } else if is_new {
                self.reactor
                    .watch(socket, Source::Lane(id, lane), interest)?;
            } else {
                self.reactor
                    .rewatch(socket, Source::Lane(id, lane), interest)?;
            }
        }
        Ok(())
    }

    pub(super) fn attend_or_warn(&mut self, id: AppId, lane: Lane) {
        if let Err(error) = self.attend(id, lane) {
            self.complain(
                id,
                Level::Error,
                format!("cannot watch its sockets: {error}"),
            );
        }
    }

    pub(super) fn on_trap(&mut self, id: AppId) {
        let listeners = self
            .apps
            .get(id)
            .into_iter()
            .flat_map(|entry| &entry.listeners);
        if listeners.filter(|listener| listener.empty_trap()).count() > 0 {
            self.reactor.set_timer(Source::Trap(id), Instant::now());
        }
    }

    pub(super) fn on_lane(&mut self, id: AppId, lane: Lane) {
        let Some(entry) = self.apps.get(id) else {
            return;
        };
        let Some(run) = &entry.runs[lane] else {
            return self.post(id, Event::Nudge);
        };
        match &run.desk {
            Some(desk) => {
                if desk.gate != crate::policy::Gate::Open {
                    self.post(id, Event::Nudge);
                }
                self.admit(id, lane, lane);
            }
            None if !run.frozen
                && entry
                    .listeners
                    .iter()
                    .any(|listener| listener.is_shut(lane)) =>
            {
                self.report(id, lane, News::Shut)
            }
            None => self.post(id, Event::Nudge),
        }
    }
}
