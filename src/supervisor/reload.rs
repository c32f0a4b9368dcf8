//! Applies a file, at the start and on a reload: all of it, or nothing.
//!
//! Everything that can fail comes first, and changes nothing. Then an app whose sockets and
//! handoff are the same takes its new settings in place. Any other retires under its old ones,
//! while the sockets that the file still has stay open and queue their clients, and its
//! successor takes them over when it has gone.

use std::collections::{HashMap, HashSet};

use log::Level;
use smallvec::SmallVec;

use super::Supervisor;
use super::entry::{Entry, fingerprint};
use super::plan::{Held, Plan, Slot};
use super::reactor::{AppId, Source};
use super::reread::Reading;
use crate::config::{App, Config};
use crate::listen::Listener;
use crate::policy::{self, Event, Haste};
use crate::process::env_from_file;
use crate::protocol::{Lane, Order, PerLane, Reply, Share};
use crate::state::text::count;

/// What is left to do of the last reload.
#[derive(Default)]
pub struct Transition {
    pub reading: Option<Reading>,
    /// The apps that wait for a socket, or for their namesake's end.
    pending: Vec<Plan>,
    /// The apps that are retiring, and whether the file still has their name.
    ghosts: HashMap<AppId, bool>,
    kept: HashSet<Held>,
    /// Another reload was asked for meanwhile.
    pub again: bool,
    pub summary: String,
}

impl Transition {
    pub fn is_under_way(&self) -> bool {
        self.reading.is_some() || !self.ghosts.is_empty()
    }
}

pub enum Rejection {
    BadFile(String),
    Failed(anyhow::Error),
}

/// Whether an instance that was started for one can be run by the rules of the other.
fn is_same_kind(old: &App, new: &App) -> bool {
    let kind = |app: &App| {
        (
            app.settings.handoff,
            app.settings.upstream.clone(),
            app.settings.stop_command.clone(),
            app.settings.ready.clone(),
        )
    };
    // What is said of stopping a new command need not hold for the old one.
    let stop = |app: &App| (app.settings.graceful, app.settings.stop_signal);
    let stops_alike = stop(old) == stop(new) || old.command == new.command;
    stops_alike && kind(old) == kind(new) && old.listen.len() == new.listen.len()
}

impl Supervisor {
    /// The apps of the file, in its order.
    pub(super) fn ids(&self) -> Vec<AppId> {
        let mut ids: Vec<AppId> = self
            .apps
            .iter()
            .map(|(id, _)| id)
            .filter(|&id| self.is_listed(id))
            .collect();
        ids.sort_by_key(|&id| self.apps[id].rank);
        ids
    }

    /// Whether the file still has the app's name.
    pub(super) fn is_listed(&self, id: AppId) -> bool {
        self.transition.ghosts.get(&id) != Some(&false)
    }

    pub(super) fn id_of(&self, name: &str) -> Option<AppId> {
        self.apps
            .iter()
            .find(|(_, entry)| *entry.app.name == *name)
            .map(|(id, _)| id)
    }

    pub(super) fn is_ghost(&self, id: AppId) -> bool {
        self.transition.ghosts.contains_key(&id)
    }

    /// Whether the socket stays open for another app, or another zso, when its own retires.
    pub(super) fn is_kept(&self, id: AppId, index: usize) -> bool {
        self.transition.kept.contains(&(id, index))
            || self.stays_open(&self.apps[id].listeners[index])
    }

    /// Whether the lane's clients are for the socket's next owner.
    pub(super) fn is_left_queued(&self, id: AppId, lane: Lane, index: usize) -> bool {
        let is_returned = self.apps[id].listeners[index].returned_lane() == Some(lane);
        (is_returned || self.is_kept(id, index)) && self.apps[id].runs[lane].is_none()
    }

    pub(super) fn apply(&mut self, config: Config) -> Result<(), Rejection> {
        let plans = self.plan(config.apps)?;
        self.set_admin(config.admin).map_err(Rejection::Failed)?;
        (self.fleet.limits, self.fleet.self_preservation) =
            (config.limits, config.self_preservation);
        self.fleet.review();

        let mut leaving: HashMap<AppId, bool> =
            self.apps.iter().map(|(id, _)| (id, false)).collect();
        let (mut added, mut changed) = (0, 0);
        self.apps
            .reserve_exact(plans.len().saturating_sub(self.apps.len()));
        for plan in plans {
            added += u64::from(plan.namesake.is_none());
            changed += u64::from(
                plan.namesake
                    .is_some_and(|id| self.apps[id].app != plan.app),
            );
            let keeps = |id, (index, slot): (usize, &Slot)| matches!(slot, Slot::Kept(held) if *held == (id, index));
            let stays = |&id: &AppId| {
                is_same_kind(&self.apps[id].app, &plan.app)
                    && plan.slots.iter().enumerate().all(|slot| keeps(id, slot))
            };
            if let Some(id) = plan.namesake.filter(stays) {
                leaving.remove(&id);
                self.update(id, plan);
                continue;
            }
            let kept: Vec<Held> = plan.slots.iter().filter_map(Slot::held).collect();
            leaving.extend(plan.namesake.map(|id| (id, true)));
            if kept.is_empty() && plan.namesake.is_none() {
                self.install(plan);
            } else {
                self.transition.kept.extend(kept);
                self.transition.pending.push(plan);
            }
        }
        let removed = leaving.values().filter(|&&is_named| !is_named).count();
        self.transition.summary = format!(
            "{} added, {changed} changed, {removed} removed",
            count(added, "app")
        );
        for &id in leaving.keys() {
            self.cancel_starts(
                Some(id),
                "was changed or removed by a reload before it was ready",
            );
            self.call_off_delay(
                id,
                "was changed or removed by a reload before it had stopped",
            );
            let has_heir = (0..self.apps[id].listeners.len()).all(|index| self.is_kept(id, index));
            self.post(
                id,
                Event::Retire(if has_heir {
                    Haste::Gentle
                } else {
                    Haste::Drain
                }),
            );
        }
        leaving.shrink_to_fit();
        self.transition.ghosts = leaving;
        Ok(())
    }

    fn update(&mut self, id: AppId, plan: Plan) {
        let entry = &mut self.apps[id];
        // What has not changed stays where it is, so that reloads do not spread zso's memory.
        let old = (entry.app != plan.app).then(|| std::mem::replace(&mut entry.app, plan.app));
        (entry.identity, entry.rank) = (plan.identity, plan.rank);
        let settings = entry.app.settings.clone();
        let is_outdated = match entry.newest_run().filter(|run| run.spawned) {
            Some(run) => env_from_file(&entry.app.home, entry.identity.as_deref())
                .is_ok_and(|env| fingerprint(&entry.app, &env) != run.fingerprint),
            None => old
                .as_ref()
                .is_some_and(|old| fingerprint(old, &[]) != fingerprint(&entry.app, &[])),
        };
        if old.is_none_or(|old| old.settings == settings) {
            entry
                .listeners
                .iter_mut()
                .for_each(|listener| listener.share_settings(&settings));
        } else {
            self.each_listener(id, "apply the new settings", |listener, _| {
                listener.configure(&settings, plan.owner)
            });
            Lane::BOTH
                .into_iter()
                .for_each(|lane| self.attend_or_warn(id, lane));
            self.post(id, Event::Nudge);
        }
        if is_outdated {
            self.note(
                id,
                Level::Info,
                format_args!("what it is started with has changed"),
            );
            self.histories.clear_trouble(id);
            self.post(id, Event::Order(Order::Restart { now: false }));
        }
        self.deposit(id);
        self.schedule_weighing(id);
    }

    /// Makes an app of a plan whose sockets are all its own.
    fn install(&mut self, plan: Plan) -> AppId {
        let Plan {
            app,
            identity,
            rank,
            slots,
            ..
        } = plan;
        let listeners: SmallVec<[Listener; 1]> =
            slots.into_iter().filter_map(Slot::into_fresh).collect();
        let front = listeners
            .iter()
            .map(Listener::front)
            .max()
            .unwrap_or_default();
        let keeps_awake = app.settings.keep_awake;
        let (policy, runs) = (policy::App::new(front), PerLane::default());
        let id = self.apps.insert(Entry {
            app,
            identity,
            rank,
            listeners,
            policy,
            runs,
        });
        self.each_listener(id, "steer clients", |listener, _| {
            listener.steer(front, Share::NONE)
        });
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.attend_or_warn(id, lane));
        self.arrivals.review(id);
        if keeps_awake {
            self.post(id, Event::Nudge);
        }
        id
    }

    /// Removes the apps that have retired and installs their successors. Returns whether
    /// anything happened.
    pub(super) fn advance_reload(&mut self) -> bool {
        let has_job = |id| self.jobs.iter().any(|(_, job)| job.run.app == id);
        let ghosts = self.transition.ghosts.keys().copied();
        let gone: Vec<AppId> = ghosts
            .filter(|&id| self.apps[id].policy.has_retired() && !has_job(id))
            .collect();
        let mut sockets = HashMap::new();
        let mut past = HashMap::new();
        for &id in &gone {
            self.transition.ghosts.remove(&id);
            self.reactor.set_timer(Source::Policy(id), None);
            let entry = self.apps.remove(id);
            self.fleet
                .update(id, Default::default(), &entry.app.settings);
            let kept = (0..)
                .map(|index| (id, index))
                .zip(entry.listeners)
                .filter(|(held, _)| self.transition.kept.remove(held));
            sockets.extend(kept);
            past.insert(
                id,
                (self.histories.take(id).unwrap_or_default(), entry.policy),
            );
        }
        for mut plan in std::mem::take(&mut self.transition.pending) {
            for slot in &mut plan.slots {
                if let Some(mut listener) = slot.held().and_then(|held| sockets.remove(&held)) {
                    // Its signals will go unheard until it has an app again.
                    listener.tallies.go_blind();
                    Lane::BOTH
                        .into_iter()
                        .filter_map(|lane| listener.socket(lane))
                        .for_each(|socket| self.reactor.unwatch(socket));
                    *slot = Slot::Fresh(listener);
                }
            }
            if let Some(past) = plan.namesake.and_then(|id| past.remove(&id)) {
                (plan.namesake, plan.past) = (None, Some(past));
            }
            if plan.namesake.is_some() || plan.slots.iter().any(|slot| slot.held().is_some()) {
                self.transition.pending.push(plan);
            } else {
                self.succeed(plan);
            }
        }

        if self.transition.pending.is_empty() && !self.transition.summary.is_empty() {
            let summary = std::mem::take(&mut self.transition.summary);
            self.answer_reload(&[Reply::Reloaded(summary), Reply::End]);
        }
        let again = !self.transition.is_under_way() && std::mem::take(&mut self.transition.again);
        if again {
            self.reload();
        }
        again || !gone.is_empty()
    }

    fn succeed(&mut self, mut plan: Plan) {
        let (past, wake, owner, settings) = (
            plan.past.take(),
            plan.wake,
            plan.owner,
            plan.app.settings.clone(),
        );
        let id = self.install(plan);
        self.each_listener(id, "apply the new settings", |listener, _| {
            listener.configure(&settings, owner)
        });
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.attend_or_warn(id, lane));
        if let Some((history, policy)) = past {
            self.histories[id] = history;
            self.apps[id].policy.inherit(&policy);
        }
        let event = match &self.retiring {
            Some(retirement) => Event::Retire(retirement.haste),
            None if wake => Event::Order(Order::Wake),
            None => Event::Nudge,
        };
        self.post(id, event);
    }
}
