//! The supervisor's own end: after every app's, and after the last client that it has taken.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::listen::{FarEnd, Listener};
use crate::policy::{Event, Haste, StopOrder};

/// How long a stop waits for handshakes that began before it.
const LAST_HANDSHAKES: Duration = Duration::from_secs(1);
/// How long it waits for slow clients to read what zso still has for them.
const LAST_REPLIES: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_millis(10);

pub struct Retirement {
    pub haste: Haste,
    /// Of the last instance that was started before the stop.
    last_serial: u64,
    pub told: Vec<String>,
    order: Option<StopOrder>,
    /// Since when every app has been gone.
    apps_gone: Option<Instant>,
    /// Nothing was left to do at the end of the last turn.
    settled: bool,
    /// It began for a restart, so the sockets that outlive zso were not sealed.
    began_for_restart: bool,
    /// No stop has been asked for since.
    is_for_restart: bool,
}

impl Supervisor {
    pub(super) fn retire(&mut self, haste: Haste) {
        let is_new = self.retiring.is_none();
        let retirement = self.retiring.get_or_insert_with(|| {
            log::info!("stopping");
            Retirement {
                haste,
                last_serial: 0,
                told: Vec::new(),
                order: None,
                apps_gone: None,
                settled: false,
                began_for_restart: false,
                is_for_restart: false,
            }
        });
        retirement.haste = retirement.haste.max(haste);
        retirement.is_for_restart = false;
        self.notify_stopping();
        self.cancel_starts(None, "zso is stopping");
        self.reactor
            .set_timer_within(Source::Progress, Duration::from_secs(1));
        if haste >= Haste::Now || is_new {
            let apps = self.apps.iter().map(|(id, _)| id).collect();
            let (awake, calls) = match haste >= Haste::Now {
                true => Default::default(),
                false => (self.awake.clone(), self.calls_between_apps()),
            };
            let (order, serial) = (
                StopOrder::new(apps, awake, calls, haste, Instant::now()),
                self.serial,
            );
            for retirement in self.retiring.iter_mut() {
                (retirement.order, retirement.last_serial) = (Some(order.clone()), serial);
            }
            self.stop_in_order();
        }
        if haste == Haste::Abort {
            self.kill_jobs_where(|job| !job.is_stop());
        }
    }

    /// Each pair of apps of which the first is connected to the second.
    fn calls_between_apps(&mut self) -> Vec<(AppId, AppId)> {
        let mut callees = HashMap::new();
        for &id in self.awake.iter().filter(|_| self.awake.len() > 1) {
            let listeners = self.apps[id].listeners.iter();
            for seen in listeners
                .flat_map(|it| it.connections(&self.diag))
                .flatten()
            {
                if let FarEnd::Held(inode) = self.diag.far_end(&seen) {
                    callees.insert(inode, id);
                }
            }
        }
        let mut calls = Vec::new();
        for &id in self.awake.iter().filter(|_| !callees.is_empty()) {
            let tree = self
                .family
                .tree(self.apps[id].all_runs().flat_map(|run| run.tags()));
            calls.extend(
                tree.sockets()
                    .filter_map(|it| Some((id, *callees.get(&it.inode)?))),
            );
        }
        calls
    }

    fn stop_in_order(&mut self) {
        let Some(Retirement {
            order: Some(order),
            last_serial,
            ..
        }) = &mut self.retiring
        else {
            return;
        };
        let is_finishing = |id| {
            (self.apps.get(id)).is_some_and(|it: &super::Entry| {
                it.all_runs().any(|run| run.id.serial <= *last_serial)
            })
        };
        let now = Instant::now();
        self.events.extend(order.advance(is_finishing, now));
        if let Some(at) = order.deadline(now) {
            self.reactor.set_timer(Source::Retirement, at);
        }
    }

    /// Instances drain, and new clients queue for the next zso wherever the sockets outlive this one.
    pub(super) fn retire_for_restart(&mut self) {
        if !self.is_leaving(None) {
            self.retire(Haste::Drain);
            for retirement in self.retiring.iter_mut() {
                (retirement.began_for_restart, retirement.is_for_restart) = (true, true);
            }
        }
    }

    /// Whether the socket goes on queueing new clients while the instances drain. A socket
    /// unit's always does: it cannot be sealed, and an instance may be on its lane.
    pub(super) fn stays_open(&self, listener: &Listener) -> bool {
        self.retiring.as_ref().is_some_and(|retirement| {
            retirement.began_for_restart && listener.outlives_zso()
                || listener.unit_lane().is_some() && !listener.is_closing()
        })
    }

    /// Seals what has stayed open although no restart is to come, so that its queue is served.
    /// Returns whether there was any.
    fn seal_the_rest(&mut self) -> bool {
        let is_for_restart = self
            .retiring
            .as_ref()
            .is_some_and(|retirement| retirement.is_for_restart);
        let is_due = |listener: &Listener| {
            !(listener.is_closing() || is_for_restart && listener.outlives_zso())
        };
        let ids: Vec<_> = self
            .apps
            .iter()
            .filter(|(_, entry)| entry.listeners.iter().any(is_due))
            .map(|(id, _)| id)
            .collect();
        for &id in &ids {
            self.each_listener(id, "turn new clients away", |listener, _| {
                if is_due(listener) {
                    listener.seal()
                } else {
                    Ok(())
                }
            });
            self.post(id, Event::Nudge);
        }
        !ids.is_empty()
    }

    /// A client can still complete its handshake after the seal, so the end comes only after a
    /// whole turn in which none was under way and none had come.
    pub(super) fn has_retired(&mut self) -> bool {
        while {
            self.stop_in_order();
            !self.events.is_empty()
        } {
            self.settle_events();
        }
        let Some(retirement) = &mut self.retiring else {
            return false;
        };
        let was_settled = std::mem::take(&mut retirement.settled);
        if !self.awake.is_empty()
            || !self.jobs.is_empty()
            || !self
                .apps
                .iter()
                .all(|(_, entry)| entry.policy.has_retired())
        {
            return false;
        }
        if self.seal_the_rest() {
            self.settle_events();
            self.reactor
                .set_timer_in(Source::Retirement, Duration::ZERO);
            return false;
        }
        let Some(retirement) = &mut self.retiring else {
            return false;
        };
        let waited = retirement
            .apps_gone
            .get_or_insert_with(Instant::now)
            .elapsed();
        let is_replying =
            retirement.haste != Haste::Abort && waited < LAST_REPLIES && self.clients.are_waiting();
        if was_settled && !is_replying {
            return true;
        }
        let ports = self.diag.handshaking_ports();
        let mut own = self
            .apps
            .iter()
            .flat_map(|(_, entry)| &entry.listeners)
            .filter(|listener| listener.is_closing())
            .filter_map(|listener| listener.address().port());
        let is_shaking = waited < LAST_HANDSHAKES && own.any(|port| ports.contains(&port));
        retirement.settled = !is_shaking && !is_replying;
        self.reactor.set_timer_in(
            Source::Retirement,
            if retirement.settled {
                Duration::ZERO
            } else {
                PERIOD
            },
        );
        false
    }
}
