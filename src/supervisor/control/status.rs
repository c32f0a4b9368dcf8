//! Builds the snapshot that `zso status` and the admin port show. The connections of all its apps
//! are listed at once and off the loop, it is then built a few apps at a time, and their memory is
//! measured off the loop again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::config::{Handoff, human};
use crate::listen::{Diag, SocketTable};
use crate::process::Tree;
use crate::protocol::{AppDetails, AppSnapshot, AppState, Count, InstanceSnapshot, Lane, Snapshot};
use crate::state::text::count;
use crate::supervisor::app::ManagedApp;
use crate::supervisor::context::{Context, Finished, Requester};
use crate::supervisor::engine::Engine;
use crate::supervisor::ids::AppId;
use crate::supervisor::observe::connections;
use crate::supervisor::reactor::{Reactor, Timer};
use crate::supervisor::sockets::observer::queries;

pub const TURN: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Snapshots {
    in_turn: VecDeque<PartialSnapshot>,
    awaiting_sockets: Vec<PartialSnapshot>,
}

struct PartialSnapshot {
    requester: Requester,
    left: VecDeque<AppId>,
    with_details: bool,
    sockets: Option<SocketTable>,
    apps: Vec<AppSnapshot>,
    /// The roots of the trees whose memory is to be added, by the index in `apps`.
    trees: Vec<(usize, Tree)>,
}

impl Snapshots {
    pub fn request(
        &mut self,
        requester: Requester,
        ids: Vec<AppId>,
        with_details: bool,
        reactor: &mut Reactor,
    ) {
        self.in_turn.push_back(PartialSnapshot {
            requester,
            left: ids.into(),
            with_details,
            sockets: None,
            apps: Vec::new(),
            trees: Vec::new(),
        });
        reactor.again(Timer::Status);
    }

    pub fn on_sockets(&mut self, requester: Requester, table: SocketTable, reactor: &mut Reactor) {
        let is_it = |it: &mut PartialSnapshot| it.requester == requester;
        if let Some(mut partial) = self.awaiting_sockets.extract_if(.., is_it).next() {
            partial.sockets = Some(table);
            self.in_turn.push_back(partial);
            reactor.again(Timer::Status);
        }
    }

    /// Works on each in turn. One that needs no measuring is returned; the others come as
    /// [`Finished::Snapshot`].
    pub fn advance(
        &mut self,
        is_stopping: bool,
        engine: &mut Engine,
    ) -> Option<(Requester, Snapshot)> {
        let (mut partial, began) = (self.in_turn.pop_front()?, Instant::now());
        engine.cx.reactor.again(Timer::Status);
        if partial.sockets.is_none() && partial.ask_for_sockets(engine) {
            self.awaiting_sockets.push(partial);
            return None;
        }
        while let Some(id) = partial.left.pop_front() {
            partial.add(id, engine);
            if began.elapsed() > TURN {
                self.in_turn.push_back(partial);
                return None;
            }
        }
        let PartialSnapshot {
            requester,
            apps,
            trees,
            ..
        } = partial;
        let file = engine.cx.state_dir.folder().source().as_file();
        let mut snapshot = Snapshot {
            pid: Some(std::process::id()),
            config: file.map(|path| path.display().to_string()),
            self_preservation: engine.arbiter.is_preserving(),
            stopping: is_stopping,
            routes: None,
            replaced_program: None,
            upgrade_error: None,
            saved_bytes: apps.iter().map(|app| app.saved_bytes).sum(),
            apps,
        };
        if trees.is_empty() {
            return Some((requester, snapshot));
        }
        engine.cx.worker.run(move || {
            for (index, tree) in trees {
                snapshot.apps[index].memory_bytes += tree.with_descendants().memory();
            }
            Finished::Snapshot(requester, Box::new(snapshot))
        });
        None
    }
}

/// The open and the queued connections.
pub fn load(id: AppId, sockets: &SocketTable, engine: &mut Engine) -> (u64, u64) {
    let Engine {
        apps,
        jobs,
        conns,
        arbiter,
        cx,
        ..
    } = engine;
    if apps
        .get(id)
        .is_none_or(|app| !app.is_awake() && arbiter.waiting_for(app, apps).is_none())
    {
        return (0, 0);
    }
    apps.count_arrivals(cx);
    apps.report_arrivals(cx);
    let Some(app) = apps.get_mut(id) else {
        return (0, 0);
    };
    let held = connections(app, sockets, jobs, conns, cx);
    let open = held.0.iter().flatten().filter(|it| it.is_open()).count();
    let listeners = app.bound.listeners.iter_mut();
    let queued =
        listeners.flat_map(|it| Lane::BOTH.map(|lane| u64::from(it.waiting(lane, &cx.diag))));
    (open as u64, queued.sum())
}

impl PartialSnapshot {
    /// Returns whether they come as [`Finished::Sockets`]. Sleeping apps have none.
    fn ask_for_sockets(&mut self, engine: &mut Engine) -> bool {
        let apps = self.left.iter().filter_map(|&id| engine.apps.get(id));
        let awake = Vec::from_iter(apps.filter(|app| app.is_awake()));
        self.sockets = Some(SocketTable::default());
        if awake.is_empty() {
            return false;
        }
        engine.cx.processes.tracker.sort_orphans();
        let wanted = awake.iter().flat_map(|app| queries(&app.bound)).collect();
        let requester = self.requester;
        engine.cx.worker.run(move || {
            // What could not be read is asked for again app by app, which reports the error.
            let table = Diag::open().and_then(|diag| SocketTable::read(wanted, &diag));
            Finished::Sockets(requester, Box::new(table.unwrap_or_default()))
        });
        true
    }

    fn add(&mut self, id: AppId, engine: &mut Engine) {
        let (open, queued) = load(id, self.sockets.get_or_insert_default(), engine);
        let Engine {
            apps, arbiter, cx, ..
        } = engine;
        let Some(app) = apps.get(id) else { return };
        let mut instances: Vec<_> = app.all_instances().collect();
        instances.sort_by_key(|it| it.id().serial);
        (self.trees).extend(
            instances
                .iter()
                .map(|it| (self.apps.len(), cx.processes.tracker.roots(it.tags()))),
        );
        let both = instances
            .iter()
            .filter(|_| instances.len() > 1)
            .filter_map(|it| {
                let (state, share) = app.policy.instance(it.lane())?;
                let (pid, share) = (it.handle().pid(cx), share.percent());
                Some(InstanceSnapshot { pid, state, share })
            });
        let stats = cx.stats.get(id);
        let (history, listen) = (&stats.history, app.bound.addresses());
        let woken_by = history.woken_by.as_ref().map(|it| it.describe(&listen));
        let [asleep_seconds, awake_seconds] = cx.stats.times(id).map(|it| it.as_secs_f64());
        let details = self.with_details.then(|| {
            let dependents = arbiter.needs().dependents_of(id);
            let dependents = Vec::from_iter(dependents.map(|it| apps.name(it.0)));
            AppDetails {
                woken_by: woken_by.clone(),
                ..details(app, open + queued, &dependents, cx)
            }
        });
        self.apps.push(AppSnapshot {
            name: app.name().to_owned(),
            state: app.state(),
            listen,
            pid: app.main_instance().and_then(|it| it.handle().pid(cx)),
            starts: stats.counters.get(Count::Starts),
            connections: stats.counters.get(Count::Connections),
            open,
            queued,
            memory_bytes: 0,
            hibernated_bytes: app.policy.hibernated_bytes(),
            last_memory_bytes: history.last_bytes().max(app.policy.hibernated_bytes()),
            saved_bytes: match app.state() {
                AppState::Asleep => history.last_bytes(),
                _ => app.policy.hibernated_bytes(),
            },
            asleep_seconds,
            awake_seconds,
            woken_by,
            woken_at: (history.woken_at())
                .map(|it| humantime::format_rfc3339_seconds(it).to_string()),
            kept_awake_seconds: kept_for(app).map(|it| it.as_secs_f64()),
            breaker: app.policy.breaker(),
            last_stop: app.policy.last_stop(),
            last_error: stats.last_error.as_ref().map(|it| it.message.clone()),
            waiting_for: arbiter.waiting_for(app, apps),
            instances: both.collect(),
            counters: stats.counters.clone(),
            details,
        });
    }
}

/// What is left of `zso wake --for`, rounded up to seconds.
fn kept_for(app: &ManagedApp) -> Option<Duration> {
    let left = app.policy.kept_until()? - Instant::now();
    Some(Duration::from_secs(left.as_secs_f64().ceil() as u64))
}

fn details(app: &ManagedApp, connections: u64, dependents: &[&str], cx: &Context) -> AppDetails {
    let (settings, instance, stats) = (
        app.bound.settings(),
        app.main_instance(),
        cx.stats.get(app.id()),
    );
    let kept_awake_by = match (kept_for(app), settings.idle_timeout) {
        _ if settings.keep_awake => "keepAwake".to_owned(),
        (Some(left), _) => format!("zso wake --for, for another {}", human(left)),
        _ if app.policy.is_held() => format!("being needed by {}", dependents.join(", ")),
        _ if connections > 0 => count(connections, "open connection"),
        _ if app.policy.is_busy() => "work of its own (busy)".to_owned(),
        (None, None) => "having no idleTimeout".to_owned(),
        (None, Some(timeout)) => format!(
            "nothing; it sleeps {} after its last connection",
            human(timeout)
        ),
    };
    let is_server = app.state() == AppState::Running && settings.handoff != Handoff::Connection;
    AppDetails {
        uptime_seconds: instance.map(|it| it.origin().began.elapsed().as_secs_f64()),
        woken_by: None,
        kept_awake_by: is_server.then_some(kept_awake_by),
        status: instance.and_then(|it| it.status()).map(str::to_owned),
        gave_way: (stats.gave_way.as_deref().filter(|_| instance.is_none())).map(str::to_owned),
        other_ports: instance
            .map(|it| it.other_ports().to_vec())
            .unwrap_or_default(),
        last_lines: (stats.last_error.as_ref().map(|it| it.last_lines.clone())).unwrap_or_default(),
        settings: app.bound.config.describe(),
    }
}
