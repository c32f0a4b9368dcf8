//! The supervisor's own end: after `offlineDelay`, after every app's end, and after the last
//! client that it has taken.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::app::ManagedApp;
use super::control::commands::PROGRESS_PERIOD;
use super::control::progress::{self, ProgressLog};
use super::engine::Engine;
use super::events::Milestone;
use super::ids::AppId;
use super::instance::jobs::Purpose;
use super::reactor::Timer;
use super::sockets::observer::list;
use crate::config::human;
use crate::listen::{FarEnd, Listener, NextOwner};
use crate::policy::{Event, ShutdownMode, StopOrder, first_to_stop};

/// How long a stop waits for handshakes that began before it.
const LAST_HANDSHAKES: Duration = Duration::from_secs(1);
/// How long it waits for slow clients to read what zso still has for them.
const LAST_REPLIES: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub enum Shutdown {
    #[default]
    Serving,
    /// The admin ports say so, and clients are served as before until this time.
    Announced(Instant, ShutdownMode),
    Stopping(Box<Stopping>),
}

/// What follows the stop. New clients queue for it, wherever the sockets outlive this zso.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sequel {
    /// By systemd, which has stored the sockets.
    Restart,
    Upgrade,
}

pub struct Stopping {
    shutdown_mode: ShutdownMode,
    /// The apps that are stopping now, in their order, and those that serve until these have.
    group: Vec<AppId>,
    order: StopOrder<AppId>,
    later: BTreeSet<AppId>,
    /// Each pair of apps of which the file says that the first uses the second.
    declared: Vec<(AppId, AppId)>,
    /// Of the last instance that was started before the group's stop.
    last_serial: u64,
    sequel: Option<Sequel>,
    /// Since when every app has been gone.
    apps_gone: Option<Instant>,
    /// Nothing was left to do at the end of the last turn.
    was_settled: bool,
    logged: ProgressLog,
}

impl Shutdown {
    pub fn has_begun(&self) -> bool {
        !matches!(self, Shutdown::Serving)
    }

    pub fn is_announced(&self) -> bool {
        matches!(self, Shutdown::Announced(..))
    }

    /// How the apps are being stopped, if they are.
    pub fn shutdown_mode(&self) -> Option<ShutdownMode> {
        match self {
            Shutdown::Stopping(stopping) => Some(stopping.shutdown_mode),
            Shutdown::Serving | Shutdown::Announced(..) => None,
        }
    }

    pub fn is_for_upgrade(&self) -> bool {
        matches!(self, Shutdown::Stopping(stopping) if stopping.sequel == Some(Sequel::Upgrade))
    }

    pub fn are_apps_gone(&self, engine: &Engine) -> bool {
        matches!(self, Shutdown::Stopping(stopping) if stopping.are_apps_gone(engine))
    }

    pub fn request(
        &mut self,
        shutdown_mode: ShutdownMode,
        offline_delay: Option<Duration>,
        engine: &mut Engine,
    ) {
        match (&mut *self, offline_delay) {
            (Shutdown::Stopping(stopping), _) if shutdown_mode < ShutdownMode::Now => {
                stopping.sequel = None
            }
            (Shutdown::Announced(..), _) if shutdown_mode < ShutdownMode::Now => {}
            (Shutdown::Serving, Some(delay)) if shutdown_mode < ShutdownMode::Now => {
                log::info!("reporting draining for {} before the stop", human(delay));
                let until = Instant::now() + delay;
                engine.cx.reactor.set_timer(Timer::Shutdown, until);
                *self = Shutdown::Announced(until, shutdown_mode);
            }
            (_, Some(_) | None) => self.stop(shutdown_mode, None, Vec::new(), engine),
        }
    }

    /// `routed` has the web server among the apps, if it is one, paired with each of its sites.
    pub fn request_sequel(
        &mut self,
        sequel: Sequel,
        routed: Vec<(AppId, AppId)>,
        engine: &mut Engine,
    ) {
        match self {
            Shutdown::Serving => {
                let mut declared = routed;
                for id in engine.apps.iter().map(ManagedApp::id) {
                    let needed = engine.arbiter.needs().needed_by(id);
                    declared.extend(needed.into_iter().map(|it| (id, it)));
                }
                self.stop(ShutdownMode::Drain, Some(sequel), declared, engine)
            }
            // systemd waits for an exit, which an upgrade would not bring.
            Shutdown::Stopping(stopping) => stopping.sequel = stopping.sequel.and(Some(sequel)),
            Shutdown::Announced(..) => {}
        }
    }

    fn stop(
        &mut self,
        shutdown_mode: ShutdownMode,
        sequel: Option<Sequel>,
        declared: Vec<(AppId, AppId)>,
        engine: &mut Engine,
    ) {
        match (self.shutdown_mode(), sequel) {
            (None, Some(Sequel::Upgrade)) => log::info!("stopping the apps for an upgrade"),
            (None, _) => log::info!("stopping"),
            (Some(_), _) => {}
        }
        let shutdown_mode = self
            .shutdown_mode()
            .unwrap_or(shutdown_mode)
            .max(shutdown_mode);
        let (none, now) = (BTreeSet::new, Instant::now());
        let mut stopping = Box::new(Stopping {
            shutdown_mode,
            group: Vec::new(),
            order: StopOrder::new(none(), none(), Vec::new(), shutdown_mode, now),
            later: engine.apps.iter().map(ManagedApp::id).collect(),
            declared,
            last_serial: 0,
            sequel,
            apps_gone: None,
            was_settled: false,
            logged: ProgressLog::default(),
        });
        stopping.begin_next_group(engine);
        *self = Shutdown::Stopping(stopping);
        let cx = &mut engine.cx;
        cx.events
            .announce(Milestone::NoStart(None, "zso is stopping".to_owned()));
        cx.reactor
            .set_timer_within(Timer::Progress, PROGRESS_PERIOD);
        if shutdown_mode == ShutdownMode::Abort {
            engine.jobs.cancel(|job| job.purpose != Purpose::Stop, cx);
        }
    }

    /// For an app that a reload has installed too late.
    pub fn adopt(&self, app: &mut ManagedApp) -> Option<Event> {
        let Shutdown::Stopping(stopping) = self else {
            return None;
        };
        leave_sockets(app, stopping.sequel);
        Some(Event::Shutdown(stopping.shutdown_mode))
    }

    /// Tells the apps whose time has come. Returns whether anything happened.
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        let now = Instant::now();
        match self {
            &mut Shutdown::Announced(until, shutdown_mode) if now >= until => {
                self.stop(shutdown_mode, None, Vec::new(), engine)
            }
            Shutdown::Serving | Shutdown::Announced(..) => {}
            Shutdown::Stopping(stopping) => {
                let is_gone = |&id: &AppId| {
                    engine
                        .apps
                        .get(id)
                        .is_none_or(|it| it.policy.has_shut_down())
                };
                if !stopping.later.is_empty() && stopping.group.iter().all(is_gone) {
                    stopping.begin_next_group(engine);
                }
                let is_finishing = |id| {
                    let mut instances = engine
                        .apps
                        .get(id)
                        .into_iter()
                        .flat_map(ManagedApp::all_instances);
                    instances.any(|it| it.id().serial <= stopping.last_serial)
                };
                for (id, event) in stopping.order.advance(is_finishing, now) {
                    engine.cx.events.post(id, event);
                }
                if let Some(at) = stopping.order.deadline(now) {
                    engine.cx.reactor.set_timer(Timer::Shutdown, at);
                }
                if stopping.are_apps_gone(engine) {
                    stopping.seal_the_rest(engine);
                }
            }
        }
        !engine.cx.events.is_empty()
    }

    /// Says in the log what a stop by signal is waiting for.
    pub fn log_progress(&mut self, engine: &mut Engine) {
        if let Shutdown::Stopping(stopping) = self {
            let awake: Vec<_> = engine.apps.awake().map(ManagedApp::id).collect();
            let lines = progress::lines(&awake, "a second Ctrl-C or TERM", None, engine);
            (stopping.logged.keep_new(lines).iter()).for_each(|line| log::info!("{line}"));
            (engine.cx.reactor).set_timer_within(Timer::Progress, PROGRESS_PERIOD);
        }
    }

    /// A client can still complete its handshake after the seal, so the end comes only after a
    /// whole turn in which none was under way and none had come. Ask once a turn.
    pub fn is_complete(&mut self, engine: &mut Engine) -> bool {
        let Shutdown::Stopping(stopping) = self else {
            return false;
        };
        let was_settled = std::mem::take(&mut stopping.was_settled);
        if !stopping.are_apps_gone(engine) {
            return false;
        }
        let waited = stopping
            .apps_gone
            .get_or_insert_with(Instant::now)
            .elapsed();
        let is_replying = stopping.shutdown_mode != ShutdownMode::Abort
            && waited < LAST_REPLIES
            && engine.conns.are_waiting();
        if was_settled && !is_replying {
            return true;
        }
        let ports = engine.cx.diag.handshaking_ports();
        let listeners = engine.apps.iter().flat_map(|app| &app.bound.listeners);
        let mut own = listeners
            .filter(|it| it.is_closing())
            .filter_map(|it| it.address().port());
        let is_shaking = waited < LAST_HANDSHAKES && own.any(|port| ports.contains(&port));
        stopping.was_settled = !is_shaking && !is_replying;
        let delay = if stopping.was_settled {
            Duration::ZERO
        } else {
            PERIOD
        };
        engine.cx.reactor.set_timer_within(Timer::Shutdown, delay);
        false
    }
}

impl Stopping {
    fn begin_next_group(&mut self, engine: &mut Engine) {
        let is_orderly = self.shutdown_mode < ShutdownMode::Now;
        let calls = if is_orderly {
            calls_between_apps(engine)
        } else {
            Vec::new()
        };
        let group = first_to_stop(&self.later, &self.declared, &calls);
        self.later.retain(|id| !group.contains(id));
        for app in engine.apps.iter_mut().filter(|it| group.contains(&it.id())) {
            leave_sockets(app, self.sequel);
        }
        let awake = engine.apps.awake().map(ManagedApp::id);
        let awake = awake
            .filter(|id| is_orderly && group.contains(id))
            .collect();
        self.group = group.iter().copied().collect();
        self.order = StopOrder::new(group, awake, calls, self.shutdown_mode, Instant::now());
        self.last_serial = engine.apps.last_serial();
    }

    fn are_apps_gone(&self, Engine { apps, jobs, .. }: &Engine) -> bool {
        apps.all_asleep() && jobs.is_empty() && apps.iter().all(|app| app.policy.has_shut_down())
    }

    /// Seals what has stayed open although no restart is to come, so that its queue is served.
    fn seal_the_rest(&mut self, Engine { apps, cx, .. }: &mut Engine) {
        let sequel = self.sequel;
        let is_due = |it: &Listener| match sequel {
            None => !it.is_closing(),
            Some(Sequel::Restart) => !it.is_closing() && !it.outlives_zso(),
            Some(Sequel::Upgrade) => false,
        };
        for app in apps
            .iter_mut()
            .filter(|app| app.bound.listeners.iter().any(is_due))
        {
            app.each_listener("turn new clients away", cx, |it| {
                if is_due(it) { it.seal() } else { Ok(()) }
            });
            cx.events.post(app.id(), Event::Tick);
            self.was_settled = false;
        }
    }
}

fn leave_sockets(app: &mut ManagedApp, sequel: Option<Sequel>) {
    let next = match sequel {
        None => NextOwner::SocketUnit,
        Some(Sequel::Restart) => NextOwner::Zso,
        Some(Sequel::Upgrade) => NextOwner::Upgrade,
    };
    for listener in app
        .bound
        .listeners
        .iter_mut()
        .filter(|it| !it.has_next_owner())
    {
        listener.set_next_owner(next);
    }
}

/// Each pair of apps of which the first is connected to the second, or needs it.
fn calls_between_apps(
    Engine {
        apps, arbiter, cx, ..
    }: &mut Engine,
) -> Vec<(AppId, AppId)> {
    let (mut callees, mut calls) = (HashMap::new(), Vec::new());
    let are_several = apps.awake().nth(1).is_some();
    for app in apps.awake().filter(|_| are_several) {
        let needed = arbiter.needs().needed_by(app.id());
        calls.extend(needed.into_iter().map(|it| (app.id(), it)));
        for seen in list(&app.bound, &cx.diag).unwrap_or_default() {
            if let FarEnd::Held(inode) = cx.diag.far_end(&seen) {
                callees.insert(inode, app.id());
            }
        }
    }
    for instance in apps
        .awake()
        .filter(|_| !callees.is_empty())
        .flat_map(ManagedApp::all_instances)
    {
        let (tree, caller) = (instance.tree(cx), instance.id().app);
        calls.extend(
            tree.sockets()
                .filter_map(|it| Some((caller, *callees.get(&it.inode)?))),
        );
    }
    calls
}
