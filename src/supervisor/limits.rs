//! Lets the fleet's policy decide between apps, carries its decisions out and says why, and
//! supplies the memory sizes and readings of the machine that it decides by.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use log::Level;

use super::app::ManagedApp;
use super::apps::Apps;
use super::context::{Context, Finished};
use super::events::Milestone;
use super::history::WakeCause;
use super::ids::{AppId, InstanceId};
use super::needs;
use super::reactor::Timer;
use crate::config::{self, SelfPreservation};
use crate::policy::{
    BlockedBy, Event, Fleet, FleetCommand, FleetDecision, InstanceEvent, Limit, Machine, Needs,
};
use crate::process::machine;

const MEMORY_PERIOD: Duration = Duration::from_secs(1);
/// Measuring the memory of all apps takes at most one part in this many of a core.
const MEMORY_SHARE: u32 = 50;

pub struct Arbiter {
    fleet: Fleet<AppId>,
    /// The apps whose memory is being measured, or has a timer set for that.
    measured: BTreeSet<AppId>,
}

impl Arbiter {
    pub fn new() -> Arbiter {
        Arbiter {
            fleet: Fleet::new(Default::default(), Default::default()),
            measured: BTreeSet::new(),
        }
    }

    pub fn configure(&mut self, limits: config::Limits, self_preservation: SelfPreservation) {
        (self.fleet.limits, self.fleet.self_preservation) = (limits, self_preservation);
        self.fleet.review();
    }

    pub fn is_preserving(&self) -> bool {
        self.fleet.is_preserving()
    }

    pub fn needs(&self) -> &Needs<AppId> {
        &self.fleet.needs
    }

    /// Finds the apps that `needs` names. Returns those that have gained or lost a dependent.
    pub fn link_needs(&mut self, apps: &Apps, cx: &mut Context) -> Vec<AppId> {
        let changes = self.fleet.needs.link(needs::resolve(apps));
        for &(id, change) in &changes {
            cx.events.post(id, Event::Needed(change));
        }
        apps.awake().for_each(|app| self.update(app, cx));
        self.fleet.review();
        changes.into_iter().map(|(id, _)| id).collect()
    }

    /// For after the app's policy has acted, or its settings have changed.
    pub fn update(&mut self, app: &ManagedApp, cx: &mut Context) {
        let settings = &app.bound.config.settings;
        self.fleet
            .update(app.id(), app.policy.summary(settings), settings);
        for (id, change) in self.fleet.needs.update(app.id(), app.policy.demand()) {
            if change.wakes {
                (cx.wakes).expect(id, WakeCause::NeededBy(app.bound.config.name.clone()));
            }
            cx.events.post(id, Event::Needed(change));
        }
        if self.needs_memory(app) && self.measured.insert(app.id()) {
            (cx.reactor).set_timer_within(Timer::Memory(app.id()), MEMORY_PERIOD / 4);
        } else if !app.is_awake() && self.measured.remove(&app.id()) {
            cx.reactor.set_timer(Timer::Memory(app.id()), None);
        }
    }

    /// What is frozen does not grow.
    fn needs_memory(&self, app: &ManagedApp) -> bool {
        let has_limit = app
            .bound
            .settings()
            .max_memory
            .or(self.fleet.limits.memory)
            .is_some();
        has_limit && app.all_instances().any(|it| !it.is_frozen())
    }

    /// The kernel walks a process's page tables for its size, which takes 20 ms a gigabyte.
    pub fn measure(&self, app: &ManagedApp, cx: &mut Context) {
        let id = app.id();
        let trees: Vec<_> = app
            .all_instances()
            .map(|it| (it.id(), it.tree(cx)))
            .collect();
        cx.worker.run(move || {
            let began = Instant::now();
            let sizes = trees
                .iter()
                .map(|(id, tree)| (*id, tree.memory()))
                .collect();
            Finished::Memory(id, sizes, began.elapsed())
        });
    }

    pub fn on_measured(
        &mut self,
        app: &ManagedApp,
        sizes: &[(InstanceId, u64)],
        took: Duration,
        cx: &mut Context,
    ) {
        for &(id, bytes) in sizes {
            let instance = app.all_instances().find(|it| it.id() == id);
            instance.inspect(|it| it.handle().report(InstanceEvent::Memory { bytes }, cx));
        }
        if self.needs_memory(app) {
            let fair = took * MEMORY_SHARE * self.measured.len() as u32;
            (cx.reactor).set_timer_within(Timer::Memory(app.id()), MEMORY_PERIOD.max(fair));
        } else {
            self.measured.remove(&app.id());
        }
    }

    /// Returns whether there was a decision.
    pub fn decide(&mut self, apps: &Apps, cx: &mut Context) -> bool {
        let now = Instant::now();
        if !self.fleet.is_due(now) {
            return false;
        }
        let reading = self.fleet.wants_reading(now).then(|| Machine {
            free_memory: machine::free_memory().unwrap_or(u64::MAX),
            load: machine::load().unwrap_or(0.0),
        });
        let decisions = self.fleet.decide(now, reading);
        cx.reactor.set_timer(Timer::Fleet, self.fleet.deadline());
        decisions.iter().for_each(|&it| _ = enforce(it, apps, cx));
        !decisions.is_empty()
    }

    /// What keeps the app from starting, such as "gpu, held by llama".
    pub fn waiting_for(&self, app: &ManagedApp, apps: &Apps) -> Option<String> {
        Some(describe(self.fleet.blocked_by(app.id())?, app, apps))
    }
}

fn enforce(decision: FleetDecision<AppId>, apps: &Apps, cx: &mut Context) -> Option<()> {
    let (id, command) = match decision {
        FleetDecision::Start(id) => (id, FleetCommand::Start),
        FleetDecision::Wait(id, blocked_by) => {
            let app = apps.get(id)?;
            let level = match blocked_by {
                BlockedBy::MaxStarting => Level::Debug,
                BlockedBy::Limit(_) | BlockedBy::Holder(_) | BlockedBy::Stops => Level::Info,
            };
            app.bound.log(
                level,
                format_args!("waiting for {}", describe(blocked_by, app, apps)),
                cx,
            );
            return None;
        }
        FleetDecision::Refuse(id, blocked_by) => {
            let app = apps.get(id)?;
            let awaited = describe(blocked_by, app, apps);
            let error = format!("gave up waiting for {awaited}, so its clients get the fallback");
            cx.events
                .announce(Milestone::NoStart(Some(id), error.clone()));
            app.bound.set_error_once(Level::Warn, error, cx);
            (id, FleetCommand::Refuse)
        }
        FleetDecision::Yield { app, limit, to } => {
            let for_whom = to.map_or(String::new(), |to| format!(" for {}", apps.name(to)));
            let why = format!("to make room{for_whom} ({})", key(limit));
            cx.stats.get_mut(app).gave_way = Some(why.into());
            (app, FleetCommand::Yield)
        }
        FleetDecision::EndTurn { app, to } => {
            let why = format!("to pass {} on to {}", group(apps.get(app)?), apps.name(to));
            cx.stats.get_mut(app).gave_way = Some(why.into());
            (app, FleetCommand::EndTurn)
        }
        FleetDecision::KeepTurn(id) => (id, FleetCommand::KeepTurn),
        FleetDecision::Evict(id) => (id, FleetCommand::Evict),
        FleetDecision::FreshLease(id) => (id, FleetCommand::FreshLease),
        FleetDecision::Hold { missed, watched } => {
            let line = format!(
                "self-preservation is on: {missed} of {watched} watched apps have missed their health check, \
                 so the fault is probably not theirs and none is evicted"
            );
            return log_all(Level::Error, &line, apps, cx);
        }
        FleetDecision::Release { recovered } => {
            let why = match recovered {
                true => "health checks pass again",
                false => "maxHold has passed, so evictions go on",
            };
            return log_all(
                Level::Warn,
                &format!("self-preservation is off: {why}"),
                apps,
                cx,
            );
        }
    };
    cx.events.post(id, Event::Fleet(command));
    None
}

/// Says it in zso's own log, and in that of every app with a health check.
fn log_all(level: Level, line: &str, apps: &Apps, cx: &Context) -> Option<()> {
    log::log!(level, "{line}");
    let watched = apps
        .awake()
        .filter(|app| app.bound.settings().health.is_some());
    watched.for_each(|app| app.bound.log(level, line, cx));
    None
}

fn describe(blocked_by: BlockedBy<AppId>, app: &ManagedApp, apps: &Apps) -> String {
    match blocked_by {
        BlockedBy::MaxStarting => "its turn to start (maxStarting)".to_owned(),
        BlockedBy::Stops => "other apps to stop, since it needs its memory back to stop".to_owned(),
        BlockedBy::Limit(limit) => format!("room ({})", key(limit)),
        BlockedBy::Holder(holder) => format!("{}, held by {}", group(app), apps.name(holder)),
    }
}

fn group(app: &ManagedApp) -> &str {
    app.bound
        .settings()
        .exclusive
        .as_deref()
        .unwrap_or_default()
}

fn key(limit: Limit) -> &'static str {
    match limit {
        Limit::MaxRunning => "maxRunning",
        Limit::Memory => "memory",
        Limit::MinFreeMemory => "minFreeMemory",
        Limit::MaxLoad => "maxLoad",
    }
}
