//! Runs the apps: gives each event to its policy, and carries out what follows, until none is left.
//! Commands, reloads and the shutdown are outside it, and steer it by posting events.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::actions::Effects;
use super::apps::Apps;
use super::conns::fallback;
use super::conns::table::Connections;
use super::context::{Context, EnvFor, Variables};
use super::history::WakeCause;
use super::ids::AppId;
use super::instance::Instance;
use super::instance::jobs::Jobs;
use super::limits::Arbiter;
use super::needs::Pools;
use super::observe;
use super::processes::Owner;
use super::reactor::{Io, Timer};
use super::sizes::Sizes;
use super::sockets::bound_app::BoundApp;
use super::wakes;
use crate::config::Fallback;
use crate::policy::{Action, Event, InstanceEvent, LogEvent, ObserveDepth};
use crate::protocol::{AppState, Connection, Lane, PerLane};
use crate::serve::Readable;

pub struct Engine {
    pub apps: Apps,
    pub jobs: Jobs,
    pub conns: Connections,
    pub arbiter: Arbiter,
    pub sizes: Sizes,
    pub cx: Context,
    /// An observation waits until the policy has had all other events, so that its reply is the
    /// latest.
    looks: BTreeMap<AppId, ObserveDepth>,
    pools: Pools,
}

impl Engine {
    pub fn new(cx: Context) -> Engine {
        Engine {
            apps: Apps::default(),
            jobs: Jobs::default(),
            conns: Connections::default(),
            arbiter: Arbiter::new(),
            cx,
            looks: BTreeMap::new(),
            sizes: Sizes::default(),
            pools: Pools::default(),
        }
    }

    /// Does the next thing that is due. Returns whether there was any.
    pub fn step(&mut self) -> bool {
        self.apps.report_arrivals(&mut self.cx);
        if let Some((id, event)) = self.cx.events.next_event() {
            self.handle(id, event);
        } else if let Some(job) = self.jobs.next_finished() {
            self.with_app(job.spec.app, |effects| effects.on_job_end(job));
        } else if let Some((id, depth)) = self.looks.pop_first() {
            self.observe(id, depth);
        } else {
            return self.serve_fallbacks() || self.arbiter.decide(&self.apps, &mut self.cx);
        }
        true
    }

    pub fn with_app(&mut self, id: AppId, act: impl FnOnce(&mut Effects<'_>)) {
        let next_serial = self.apps.last_serial() + 1;
        if let Some(app) = self.apps.get_mut(id) {
            let (jobs, conns, cx) = (&mut self.jobs, &mut self.conns, &mut self.cx);
            act(&mut Effects {
                app,
                jobs,
                conns,
                cx,
                next_serial,
            });
        }
    }

    fn handle(&mut self, id: AppId, event: Event) {
        let (now, mut look) = (Instant::now(), None);
        let Some(app) = self.apps.get_mut(id) else {
            return;
        };
        let is_observation = matches!(event, Event::Observed(_));
        let has_client = matches!(event, Event::On(_, InstanceEvent::Arrived { .. }));
        let actions = app.policy.handle(event, now, app.bound.settings());
        self.note_wake(id, &actions, has_client);
        self.with_app(id, |effects| {
            for action in actions {
                log::trace!("{}: {action:?}", effects.app.name());
                match action {
                    Action::Observe(depth) => look = Some(depth),
                    action => effects.carry_out(action),
                }
            }
        });
        if let Some(depth) = look {
            let deepest = self.looks.entry(id).or_default();
            *deepest = depth.max(*deepest);
        }
        self.apps.update_awake(id);
        if let Some(app) = self.apps.get(id) {
            let deadline = app.policy.deadline(now, app.bound.settings());
            self.cx
                .reactor
                .set_lax_timer(Timer::Policy(id), now, deadline);
            self.arbiter.update(app, &mut self.cx);
            if !app.is_awake() {
                self.pools.forget(id);
                self.sizes.forget(id);
            }
            let is_in_memory = app.is_awake() && app.policy.hibernated_bytes() == 0;
            self.cx.stats.set_awake(id, is_in_memory);
            let may_wake = matches!(app.state(), AppState::Starting | AppState::Draining)
                || app.policy.is_hibernating() && !app.policy.is_on_disk();
            if is_observation && !may_wake {
                self.cx.wakes.stop_expecting(id);
            }
        }
    }

    /// Finds out who wakes the app, if `actions` do that.
    fn note_wake(&mut self, id: AppId, actions: &[Action], has_client: bool) {
        let Some(app) = self.apps.get(id) else { return };
        for action in actions {
            let (fallback, delay) = match action {
                Action::Start(_) | Action::StartAside(_) if !app.is_awake() => {
                    let dependents = self.arbiter.needs().awake_dependents_of(id);
                    let dependent = dependents.filter_map(|it| self.apps.get(it)).next();
                    (
                        Some(wakes::standing_cause(app, dependent)),
                        wakes::HEAD_START,
                    )
                }
                Action::Restore(_) | Action::Log(_, LogEvent::Thawed) => {
                    (has_client.then_some(WakeCause::ClientOf(0)), Duration::ZERO)
                }
                _ => continue,
            };
            wakes::begin(&app.bound, fallback, delay, &mut self.cx);
        }
    }

    /// For after a reload has changed the apps or their `needs`.
    pub fn link_needs(&mut self) {
        for id in self.arbiter.link_needs(&self.apps, &mut self.cx) {
            self.pools.forget(id);
        }
    }

    fn observe(&mut self, id: AppId, mut depth: ObserveDepth) {
        let needs = self.arbiter.needs();
        let has_pools = self.pools.has_any(id) || needs.dependents_of(id).next().is_some();
        if has_pools && depth == ObserveDepth::AnyConnection {
            depth = ObserveDepth::AllConnections;
        }
        let Engine {
            apps,
            jobs,
            conns,
            cx,
            ..
        } = self;
        if let Some(app) = apps.get_mut(id) {
            observe::tend_lanes(app, cx);
        }
        apps.count_arrivals(cx);
        if let Some(app) = apps.get_mut(id) {
            let mut observation = observe::observe(app, depth, jobs, conns, cx);
            let is_complete = depth == ObserveDepth::AllConnections;
            if let (true, Some(held), Some(app)) =
                (has_pools, &mut observation.connections, apps.get(id))
            {
                if is_complete && app.state() == AppState::Running {
                    let dependents = needs.dependents_of(id).filter_map(|it| apps.get(it.0));
                    let dependents = Vec::from_iter(dependents);
                    (self.pools).learn(app, held.0.iter().flatten(), &dependents, conns, cx);
                }
                self.pools.mark(id, held.0.iter_mut().flatten());
            }
            if let Some(app) = apps.get(id) {
                let is_idle = |held: &PerLane<Vec<Connection>>| {
                    !held
                        .0
                        .iter()
                        .flatten()
                        .any(|it| it.is_open() && !it.is_pooled)
                };
                let is_idle = observation.connections.as_ref().is_some_and(is_idle);
                self.sizes.consider(app, is_idle, cx);
            }
            apps.report_arrivals(cx);
            cx.events.post(id, Event::Observed(observation));
        }
    }

    /// Returns whether any client was waiting for that.
    fn serve_fallbacks(&mut self) -> bool {
        let unserved = self.conns.take_unserved();
        for clients in unserved.chunk_by(|a, b| a.0 == b.0) {
            let keys = clients.iter().map(|&(_, key)| key).collect();
            let Some(app) = self.apps.get(clients[0].0) else {
                continue;
            };
            let other = match &app.bound.settings().fallback {
                Fallback::App(name) => self.apps.by_name(name).map(|other| &other.bound),
                Fallback::Text { .. } | Fallback::File { .. } | Fallback::Redirect { .. } => None,
            };
            fallback::serve(&app.bound, other, keys, &mut self.conns, &mut self.cx);
        }
        !unserved.is_empty()
    }

    pub fn each_instance(
        &mut self,
        id: AppId,
        act: fn(&mut Instance, &mut BoundApp, &mut Context),
    ) {
        if let Some(app) = self.apps.get_mut(id) {
            app.each_instance(|instance, app| act(instance, app, &mut self.cx));
        }
    }

    pub fn on_binds(&mut self, id: AppId) {
        let Some(app) = self.apps.get_mut(id) else {
            return;
        };
        let is_alone = app.all_instances().count() == 1;
        let mut has_new_lanes = false;
        for instance in app.instances.0.iter_mut().flatten() {
            let state = app.policy.instance(instance.lane()).map(|it| it.0);
            let is_starting = state == Some(AppState::Starting);
            has_new_lanes |= instance.on_binds(is_starting, is_alone, &mut app.bound, &mut self.cx);
        }
        if has_new_lanes {
            app.watch_lanes(&mut self.cx);
        }
    }

    pub fn on_connection(&mut self, key: usize, readable: Readable) {
        let closed = self.conns.on_ready(key, readable, &mut self.cx);
        if let Some((instance, app)) = closed.and_then(|id| self.apps.instance_mut(id)) {
            instance.on_relay_end(key, app, &mut self.conns, &mut self.cx);
        }
    }

    pub fn on_job(&mut self, key: usize) {
        if let Some(spec) = self.jobs.spec(key)
            && let Some(app) = self.apps.get_mut(spec.app)
        {
            let instance = app
                .all_instances()
                .find(|it| Some(it.id()) == spec.instance);
            let lane = instance.map(Instance::lane);
            self.jobs.on_ready(key, &mut app.bound, lane, &mut self.cx);
        }
    }

    pub fn on_env_file(&mut self, reader: EnvFor, variables: anyhow::Result<Variables>) {
        let Engine {
            apps,
            jobs,
            conns,
            cx,
            ..
        } = self;
        match reader {
            EnvFor::Instance(id) => {
                if let Some((instance, app)) = apps.instance_mut(id) {
                    instance.on_env_file(variables, app, jobs, conns, cx);
                }
            }
            EnvFor::Job(key) => {
                if let Some(app) = jobs.spec(key).and_then(|spec| apps.get(spec.app)) {
                    jobs.on_env_file(key, variables, &app.bound, cx);
                }
            }
        }
    }

    /// A child has ended, or has stopped or gone on.
    pub fn on_child_signal(&mut self) {
        let Engine {
            apps,
            jobs,
            conns,
            cx,
            ..
        } = self;
        for id in cx.processes.take_suspending() {
            cx.events.post(id, Event::Tick);
        }
        for (owner, exit) in cx.processes.reap() {
            match owner {
                Owner::Job(key) => jobs.on_exit(key, exit, cx),
                Owner::Supervisor => {
                    cx.processes.keep_own_exit(exit);
                    cx.reactor.again(Io::Subprocess);
                }
                Owner::Instance(id) => {
                    if let Some((instance, app)) = apps.instance_mut(id) {
                        instance.on_exit(exit, app, conns, cx);
                    }
                }
            }
        }
    }

    /// Something has happened to the file of a Unix socket.
    pub fn on_paths(&mut self) {
        let Engine { apps, cx, .. } = self;
        let Some(changes) = cx.path_watch.as_ref().map(|it| it.read()) else {
            return;
        };
        for app in apps.iter() {
            if (app.bound.listeners.iter()).any(|it| it.has_lost_path(&changes)) {
                let is_changing = |lane| {
                    let state = app.instance_state(lane);
                    !matches!(state, None | Some(AppState::Running | AppState::Frozen))
                };
                let is_urgent = Lane::BOTH.into_iter().any(is_changing);
                cx.state_dir.on_lost_path(is_urgent, &mut cx.reactor);
            }
        }
    }

    /// Makes again what has been deleted: the state folder, and the files of Unix sockets.
    pub fn repair(&mut self) {
        self.cx.state_dir.begin_repair(&mut self.cx.reactor);
        self.apps
            .iter_mut()
            .for_each(|app| _ = app.repair_paths(&mut self.cx));
    }
}
