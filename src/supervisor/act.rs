//! Feeds an event to an app's policy and carries out what follows from it.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use log::Level;
use mio::Interest;
use nix::sys::signal::Signal;

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::listen::{Diag, Listener};
use crate::policy::{Action, Event};
use crate::process::Tree;
use crate::protocol::Lane;

impl Supervisor {
    pub(super) fn feed(&mut self, id: AppId, event: Event) {
        if !self.apps.contains(id) {
            return;
        }
        let mut events = VecDeque::from([event]);
        // A look waits until the policy has heard all other news, so that its reply is the latest.
        let mut look = None;
        loop {
            while let Some(event) = events.pop_front() {
                let entry = &mut self.apps[id];
                for action in
                    entry
                        .policy
                        .handle(event, Instant::now(), &entry.app.settings.lifecycle)
                {
                    log::trace!("{}: {action:?}", self.apps[id].app.name);
                    match action {
                        Action::Look { connections } => look = look.max(Some(connections)),
                        action => events.extend(self.act(id, action)),
                    }
                }
            }
            let Some(connections) = look.take() else {
                break;
            };
            let sight = self.look(id, connections);
            events.extend(self.take_arrivals(id));
            events.push_back(Event::Seen(sight));
        }
        let entry = &self.apps[id];
        self.reactor.set_timer(
            Source::Policy(id),
            entry.policy.deadline(&entry.app.settings.lifecycle),
        );
    }

    /// Returns the action's reply, if it has one.
    fn act(&mut self, id: AppId, action: Action) -> Option<Event> {
        match action {
            Action::Look { .. } => unreachable!("`feed` does the looking"),
            Action::Steer(lane) => {
                self.each_listener(id, "steer clients", |listener, _| listener.steer(lane));
                self.attend_or_warn(id, lane);
            }
            Action::Seal => {
                self.each_listener(id, "turn new clients away", |listener, _| listener.seal())
            }
            Action::Probe => {
                for listener in &mut self.apps[id].listeners {
                    if let Err(error) = listener.probe(&self.diag) {
                        log::debug!("cannot probe {}: {error}", listener.address());
                    }
                }
            }
            Action::Start(lane) => return Some(self.start(id, lane)),
            Action::Refuse { lane, address } => self.refuse(id, lane, address),
            Action::Relay(lane) => self.relay_stragglers(id, lane),
            Action::Suspend(lane) => {
                return Some(Event::Suspended {
                    lane,
                    all: self.suspend(id, lane),
                });
            }
            Action::Resume(lane) => {
                std::mem::take(&mut self.apps[id].runs[lane].as_mut()?.suspended).resume()
            }
            Action::Signal(lane) => {
                let tree = self.tree(id, lane);
                let entry = &mut self.apps[id];
                let run = entry.runs[lane].as_mut()?;
                let fresh = tree.without(&run.signalled);
                run.was_booting |= !fresh.booting().is_empty();
                fresh.signal(entry.app.settings.stop_signal);
                fresh.resume();
                run.signalled.extend(fresh);
            }
            Action::Remind(lane) => {
                let tree = self.tree(id, lane);
                let entry = &self.apps[id];
                // An app that was forking workers goes on for a moment, and its own signal to
                // the last of them can be missed in the same way.
                if entry.runs[lane].as_ref()?.was_booting {
                    tree.booting().signal(entry.app.settings.stop_signal);
                }
            }
            Action::Kill(lane) => self.tree(id, lane).signal(Signal::SIGKILL),
            Action::Tell(lane, notice) => self.tell(id, lane, notice),
        }
        None
    }

    pub(super) fn tree(&mut self, id: AppId, lane: Lane) -> Tree {
        let tag = self.apps[id].runs[lane].as_ref().and_then(|run| run.tag);
        tag.map(|tag| self.family.tree(tag)).unwrap_or_default()
    }

    /// Returns whether every process has stopped. They are listed after that check, so none
    /// can have been forked unseen.
    fn suspend(&mut self, id: AppId, lane: Lane) -> bool {
        let stopped = self.apps[id].runs[lane]
            .as_ref()
            .is_some_and(|run| run.suspended.is_suspended());
        let tree = self.tree(id, lane);
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return true;
        };
        let all = stopped && tree == run.suspended;
        if !all {
            tree.suspend();
            run.suspended = tree;
        }
        all
    }

    pub(super) fn each_listener(
        &mut self,
        id: AppId,
        purpose: &str,
        mut act: impl FnMut(&mut Listener, &Diag) -> io::Result<()>,
    ) {
        for index in 0..self.apps[id].listeners.len() {
            let listener = &mut self.apps[id].listeners[index];
            if let Err(error) = act(listener, &self.diag) {
                let address = listener.address();
                self.complain(
                    id,
                    Level::Error,
                    format!("cannot {purpose} on {address}: {error}"),
                );
            }
        }
    }

    /// Watches a lane for clients while it has no instance, and else only for `shutdown`, so
    /// that a running app's connections do not wake zso one by one.
    pub(super) fn attend(&mut self, id: AppId, lane: Lane) -> io::Result<()> {
        let entry = &self.apps[id];
        let interest = if entry.runs[lane].is_some() {
            Interest::PRIORITY
        } else {
            Interest::READABLE
        };
        for socket in entry
            .listeners
            .iter()
            .filter_map(|listener| listener.socket(lane))
        {
            if self.arrivals.route(socket, id) {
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
}
