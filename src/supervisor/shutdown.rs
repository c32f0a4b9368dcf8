//! The supervisor's own end: after `offlineDelay`, after every app's end, and after the last
//! client that it has taken.

use std::collections::HashMap;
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
use crate::policy::{Event, ShutdownMode, StopOrder};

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

pub struct Stopping {
    shutdown_mode: ShutdownMode,
    command: StopOrder<AppId>,
    /// Of the last instance that was started before the stop.
    last_serial: u64,
    /// New clients queue for the next zso, wherever the sockets outlive this one.
    is_for_restart: bool,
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

    pub fn request(
        &mut self,
        shutdown_mode: ShutdownMode,
        offline_delay: Option<Duration>,
        engine: &mut Engine,
    ) {
        match (&mut *self, offline_delay) {
            (Shutdown::Stopping(stopping), _) if shutdown_mode < ShutdownMode::Now => {
                stopping.is_for_restart = false
            }
            (Shutdown::Announced(..), _) if shutdown_mode < ShutdownMode::Now => {}
            (Shutdown::Serving, Some(delay)) if shutdown_mode < ShutdownMode::Now => {
                log::info!("reporting draining for {} before the stop", human(delay));
                let until = Instant::now() + delay;
                engine.cx.reactor.set_timer(Timer::Shutdown, until);
                *self = Shutdown::Announced(until, shutdown_mode);
            }
            (_, Some(_) | None) => self.stop(shutdown_mode, false, engine),
        }
    }

    pub fn request_restart(&mut self, engine: &mut Engine) {
        if !self.has_begun() {
            self.stop(ShutdownMode::Drain, true, engine);
        }
    }

    fn stop(&mut self, shutdown_mode: ShutdownMode, is_for_restart: bool, engine: &mut Engine) {
        if self.shutdown_mode().is_none() {
            log::info!("stopping");
            (engine.apps.iter_mut()).for_each(|app| leave_sockets(app, is_for_restart));
        }
        let shutdown_mode = self
            .shutdown_mode()
            .unwrap_or(shutdown_mode)
            .max(shutdown_mode);
        let all = engine.apps.iter().map(ManagedApp::id).collect();
        let (awake, calls) = match shutdown_mode >= ShutdownMode::Now {
            true => Default::default(),
            false => (
                engine.apps.awake().map(ManagedApp::id).collect(),
                calls_between_apps(engine),
            ),
        };
        *self = Shutdown::Stopping(Box::new(Stopping {
            shutdown_mode,
            command: StopOrder::new(all, awake, calls, shutdown_mode, Instant::now()),
            last_serial: engine.apps.last_serial(),
            is_for_restart,
            apps_gone: None,
            was_settled: false,
            logged: ProgressLog::default(),
        }));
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
        leave_sockets(app, stopping.is_for_restart);
        Some(Event::Shutdown(stopping.shutdown_mode))
    }

    /// Tells the apps whose time has come. Returns whether anything happened.
    pub fn advance(&mut self, engine: &mut Engine) -> bool {
        let now = Instant::now();
        match self {
            &mut Shutdown::Announced(until, shutdown_mode) if now >= until => {
                self.stop(shutdown_mode, false, engine)
            }
            Shutdown::Serving | Shutdown::Announced(..) => {}
            Shutdown::Stopping(stopping) => {
                let is_finishing = |id| {
                    let mut instances = engine
                        .apps
                        .get(id)
                        .into_iter()
                        .flat_map(ManagedApp::all_instances);
                    instances.any(|it| it.id().serial <= stopping.last_serial)
                };
                for (id, event) in stopping.command.advance(is_finishing, now) {
                    engine.cx.events.post(id, event);
                }
                if let Some(at) = stopping.command.deadline(now) {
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
    fn are_apps_gone(&self, Engine { apps, jobs, .. }: &Engine) -> bool {
        apps.all_asleep() && jobs.is_empty() && apps.iter().all(|app| app.policy.has_shut_down())
    }

    /// Seals what has stayed open although no restart is to come, so that its queue is served.
    fn seal_the_rest(&mut self, Engine { apps, cx, .. }: &mut Engine) {
        let is_for_restart = self.is_for_restart;
        let is_due = |it: &Listener| !(it.is_closing() || is_for_restart && it.outlives_zso());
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

fn leave_sockets(app: &mut ManagedApp, is_for_restart: bool) {
    let next = if is_for_restart {
        NextOwner::Zso
    } else {
        NextOwner::SocketUnit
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
