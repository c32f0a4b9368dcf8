//! What a reload does to the apps that run.
//!
//! An app whose sockets and handoff are the same takes its new settings in place. Any other stops
//! under its old ones, while the sockets that the file still has stay open, and its successor
//! takes them over when it has gone.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::take;

use anyhow::anyhow;
use log::Level;
use smallvec::SmallVec;

use super::plan::{AppPlan, Slot, plan};
use super::read::{Resolved, read};
use super::routes::Routes;
use crate::config::{AdminSettings, AppConfig};
use crate::listen::{InheritedSockets, Listener, NextOwner};
use crate::policy::{self, Event, ShutdownMode};
use crate::process::fingerprint;
use crate::protocol::{Command, Lane, PerLane, Share};
use crate::state::text::count;
use crate::supervisor::app::{Listing, ManagedApp};
use crate::supervisor::apps::Apps;
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::engine::Engine;
use crate::supervisor::events::{Milestone, Rejection};
use crate::supervisor::history::WakeCause;
use crate::supervisor::ids::AppId;
use crate::supervisor::sockets::bound_app::BoundApp;

pub struct Reloader {
    /// The sockets that systemd or an upgrade has passed on.
    pub inherited: InheritedSockets,
    pub routes: Routes,
    is_reading: bool,
    /// The apps that wait for a socket, or for their predecessor's end.
    pending: Vec<AppPlan>,
    leaving: BTreeSet<AppId>,
    /// Another reload was asked for meanwhile.
    is_requested: bool,
    /// What has changed, until that is done.
    summary: Option<String>,
}

impl Reloader {
    pub fn new(inherited: InheritedSockets) -> Reloader {
        Reloader {
            inherited,
            routes: Routes::default(),
            is_reading: false,
            pending: Vec::new(),
            leaving: BTreeSet::new(),
            is_requested: false,
            summary: None,
        }
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Whether no reload is under way, or asked for.
    pub fn is_idle(&self) -> bool {
        let is_busy = self.is_reading || self.is_requested || self.summary.is_some();
        !is_busy && self.leaving.is_empty()
    }

    /// It begins when the last reload is complete.
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    fn begin(&mut self, engine: &mut Engine) {
        engine.repair();
        let cx = &mut engine.cx;
        cx.events.announce(Milestone::ReloadBegun);
        let Some(path) = cx
            .state_dir
            .folder()
            .source()
            .as_file()
            .map(ToOwned::to_owned)
        else {
            let error = anyhow!("this zso was started with flags, and has no file to reload");
            return self.conclude(Err(Rejection::Failed(error)), cx);
        };
        self.is_reading = true;
        cx.worker
            .run(move || Finished::Config(Box::new(read(&path))));
    }

    /// Ends the reading, with the outcome of `apply` or why it has not come to that.
    pub fn conclude(&mut self, outcome: Result<(), Rejection>, cx: &mut Context) {
        self.is_reading = false;
        match &outcome {
            Ok(()) => log::info!("reloaded: {}", self.summary.as_deref().unwrap_or_default()),
            Err(Rejection::BadFile(error)) => {
                log::error!("cannot reload, so nothing has changed: {error}")
            }
            Err(Rejection::Failed(error)) => {
                log::error!("cannot reload, so nothing has changed: {error:#}")
            }
        }
        cx.events.announce(Milestone::ReloadChecked(outcome));
    }

    /// `configure_admin` is the last step that may fail.
    pub fn apply(
        &mut self,
        Resolved { config, lookups }: Resolved,
        engine: &mut Engine,
        configure_admin: impl FnOnce(AdminSettings, &Context) -> anyhow::Result<()>,
    ) -> Result<(), Rejection> {
        let Engine {
            apps, arbiter, cx, ..
        } = engine;
        let plans =
            plan(config.apps, lookups, &self.inherited, apps, cx).map_err(Rejection::Failed)?;
        configure_admin(config.admin, cx).map_err(Rejection::Failed)?;
        self.routes.configure(config.routes, &plans, apps);
        arbiter.configure(config.limits, config.self_preservation);

        let mut leaving: BTreeMap<_, _> = apps
            .iter()
            .map(|app| (app.id(), Listing::Removed))
            .collect();
        let (mut added, mut changed) = (0, 0);
        let is_first_file = apps.iter().len() == 0;
        apps.reserve(plans.len());
        for plan in plans {
            let old = plan.predecessor.and_then(|id| apps.get_mut(id));
            added += u64::from(old.is_none());
            changed += u64::from(
                old.as_ref()
                    .is_some_and(|old| old.bound.config != plan.config),
            );
            if let Some(app) = old.filter(|old| can_update(old, &plan)) {
                leaving.remove(&app.id());
                update(app, plan, cx);
                arbiter.update(app, cx);
            } else if is_unblocked(&plan) {
                let id = install(plan, apps, cx).id();
                if !is_first_file {
                    cx.stats.add(id);
                }
            } else {
                leaving.extend(plan.predecessor.map(|id| (id, Listing::Replaced)));
                self.pending.push(plan);
            }
        }
        for (id, index) in self
            .pending
            .iter()
            .flat_map(|plan| &plan.slots)
            .filter_map(Slot::held)
        {
            if let Some(app) = apps.get_mut(id) {
                app.bound.listeners[index].set_next_owner(NextOwner::App);
            }
        }
        let removed = leaving
            .values()
            .filter(|&&it| it == Listing::Removed)
            .count();
        let added = count(added, "app");
        self.summary = Some(format!(
            "{added} added, {changed} changed, {removed} removed"
        ));
        for (id, listing) in leaving {
            let Some(app) = apps.get_mut(id) else {
                continue;
            };
            app.listing = listing;
            let shutdown_mode = match app.bound.listeners.iter().all(Listener::has_next_owner) {
                true => ShutdownMode::Gentle,
                false => ShutdownMode::Drain,
            };
            self.leaving.insert(id);
            cx.events.announce(Milestone::Replaced(id));
            cx.events.post(id, Event::Shutdown(shutdown_mode));
        }
        engine.link_needs();
        Ok(())
    }

    /// Removes the apps that have stopped, installs their successors, and begins a reload that
    /// is due. Returns whether anything happened.
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        let Engine { apps, jobs, cx, .. } = engine;
        let is_gone = |&id: &AppId| {
            apps.get(id).is_some_and(|app| app.policy.has_shut_down())
                && jobs.purposes(id).next().is_none()
        };
        let gone: BTreeSet<AppId> = self.leaving.iter().copied().filter(is_gone).collect();
        if !gone.is_empty() {
            self.leaving.retain(|id| !gone.contains(id));
            self.hand_over(apps.remove(&gone), apps, cx);
            engine.link_needs();
        } else if self.routes.advance(self.pending.is_empty(), cx) {
            return true;
        } else if !self.routes.is_idle() {
            return false;
        } else if let Some(summary) = self.summary.take_if(|_| self.pending.is_empty()) {
            let error = self.routes.error().map(str::to_owned);
            cx.events.announce(Milestone::ReloadDone(summary, error));
        } else if !self.is_reading && self.leaving.is_empty() && take(&mut self.is_requested) {
            self.begin(engine);
        } else {
            return false;
        }
        true
    }

    fn hand_over(&mut self, gone: Vec<ManagedApp>, apps: &mut Apps, cx: &mut Context) {
        let (mut sockets, mut pasts) = (HashMap::new(), HashMap::new());
        for ManagedApp { bound, policy, .. } in gone {
            cx.reactor
                .set_timer(crate::supervisor::reactor::Timer::Policy(bound.id), None);
            pasts.insert(bound.id, (cx.stats.remove(bound.id), policy));
            sockets.extend((0..).map(|index| (bound.id, index)).zip(bound.listeners));
        }
        for plan in &mut self.pending {
            for slot in &mut plan.slots {
                if let Some(mut listener) = slot.held().and_then(|held| sockets.remove(&held)) {
                    listener.set_next_owner(NextOwner::Nobody);
                    // Its signals will go unheard until it has an app again.
                    listener.counters.mark_count_lost();
                    let lanes = Lane::BOTH
                        .into_iter()
                        .filter_map(|lane| listener.socket(lane));
                    lanes.for_each(|socket| cx.reactor.unwatch(socket));
                    *slot = Slot::Fresh(listener);
                }
            }
            if let Some(past) = plan.predecessor.and_then(|id| pasts.remove(&id)) {
                (plan.predecessor, plan.past) = (None, Some(Box::new(past)));
            }
        }
        // The sockets that close must be out of the way of their successors' programs.
        drop(sockets);
        for plan in self.pending.extract_if(.., |plan| is_unblocked(plan)) {
            succeed(plan, apps, cx);
        }
        let has_path = |app: &ManagedApp| app.bound.listeners.iter().any(Listener::is_unix);
        if self.pending.is_empty() && !apps.iter().any(has_path) {
            cx.close_path_watch();
        }
    }
}

fn is_unblocked(plan: &AppPlan) -> bool {
    plan.predecessor.is_none() && plan.slots.iter().all(|slot| slot.held().is_none())
}

/// Whether an instance that was started for `old` can be run by the plan's settings.
fn can_update(old: &ManagedApp, plan: &AppPlan) -> bool {
    let held = (0..old.bound.listeners.len()).map(|index| Some((old.id(), index)));
    is_same_kind(&old.bound.config, &plan.config) && held.eq(plan.slots.iter().map(Slot::held))
}

fn is_same_kind(old: &AppConfig, new: &AppConfig) -> bool {
    let (a, b) = (&old.settings, &new.settings);
    // What is said of stopping a new command need not hold for the old one.
    let stops_alike =
        (a.graceful, a.stop_signal) == (b.graceful, b.stop_signal) || old.command == new.command;
    stops_alike
        && (a.handoff, &a.upstream, &a.stop_command, &a.ready)
            == (b.handoff, &b.upstream, &b.stop_command, &b.ready)
}

fn update(
    app: &mut ManagedApp,
    AppPlan {
        config,
        lookup,
        rank,
        ..
    }: AppPlan,
    cx: &mut Context,
) {
    // What has not changed stays where it is, so that reloads do not spread zso's memory.
    let old =
        (app.bound.config != config).then(|| std::mem::replace(&mut app.bound.config, config));
    (app.bound.identity, app.rank) = (lookup.identity, rank);
    let settings = app.bound.config.settings.clone();
    let is_outdated = match app.newest_instance().and_then(|it| it.origin().fingerprint) {
        Some(running) => lookup.fingerprint.is_some_and(|wanted| wanted != running),
        None => (old.as_ref())
            .is_some_and(|old| fingerprint(old, &[]) != fingerprint(&app.bound.config, &[])),
    };
    if old.is_none_or(|old| old.settings == settings) {
        (app.bound.listeners.iter_mut()).for_each(|it| it.share_settings(&settings));
    } else {
        app.each_listener("apply the new settings", cx, |it| {
            it.configure(&settings, lookup.owner)
        });
        app.watch_lanes(cx);
        cx.events.post(app.id(), Event::Tick);
    }
    if is_outdated {
        app.bound
            .log(Level::Info, "what it is started with has changed", cx);
        cx.stats.clear_error(app.id());
        cx.wakes.expect(app.id(), WakeCause::Named("a reload"));
        cx.events
            .post(app.id(), Event::Command(Command::Restart { now: false }));
    }
    app.bound.update_store(cx);
}

/// Makes an app of a plan whose sockets are all its own.
fn install<'a>(plan: AppPlan, apps: &'a mut Apps, cx: &mut Context) -> &'a mut ManagedApp {
    let listeners: SmallVec<[_; 1]> = plan
        .slots
        .into_iter()
        .filter_map(Slot::into_fresh)
        .collect();
    let front = listeners
        .iter()
        .map(Listener::front)
        .max()
        .unwrap_or_default();
    let app = apps.insert(|id| ManagedApp {
        bound: BoundApp {
            id,
            config: plan.config,
            identity: plan.lookup.identity,
            listeners,
        },
        policy: policy::AppPolicy::new(front),
        instances: PerLane::default(),
        rank: plan.rank,
        listing: Listing::Current,
        is_going_offline: false,
    });
    app.each_listener("steer clients", cx, |it| it.steer(front, Share::NONE));
    app.watch_lanes(cx);
    cx.arrivals.mark_unreported(app.id());
    if app.bound.settings().keep_awake {
        cx.events.post(app.id(), Event::Tick);
    }
    app
}

/// Installs an app that has waited, with what its predecessor has left.
fn succeed(mut plan: AppPlan, apps: &mut Apps, cx: &mut Context) {
    let (past, was_awake, owner) = (plan.past.take(), plan.was_awake, plan.lookup.owner);
    let settings = plan.config.settings.clone();
    let app = install(plan, apps, cx);
    app.each_listener("apply the new settings", cx, |it| {
        it.configure(&settings, owner)
    });
    app.watch_lanes(cx);
    if let Some((stats, policy)) = past.map(|past| *past) {
        app.policy.inherit(&policy);
        stats
            .into_iter()
            .for_each(|stats| *cx.stats.get_mut(app.id()) = stats);
    } else {
        cx.stats.add(app.id());
    }
    cx.events
        .announce(Milestone::Installed(app.id(), was_awake));
}
