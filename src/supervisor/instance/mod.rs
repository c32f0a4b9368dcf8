//! One run of an app, from its start to the end of its last process. The policy decides; this
//! does it, and reports what comes of it.
//!
//! `start`, `stop`, `accept`, `dormancy`, `moves` and `notify` are the instance's operations. The
//! other files are the pieces that it is made of, and know nothing of the whole but its `Handle`.

mod accept;
mod activity;
mod binds;
mod checks;
mod dormancy;
mod habits;
pub mod handle;
pub mod jobs;
pub mod messages;
mod moves;
mod notify;
mod output;
mod signals;
mod start;
mod stop;

use std::time::Instant;

use self::activity::Activity;
use self::binds::Binds;
use self::checks::Checks;
use self::dormancy::Dormancy;
use self::habits::HabitWatch;
use self::handle::Handle;
use self::jobs::{JobSpec, Jobs, Purpose};
use self::output::Output;
use self::signals::StopSignals;
use super::conns::per_connection::PerConnection;
use super::conns::proxy::Proxy;
use super::conns::table::Connections;
use super::context::Context;
use super::ids::InstanceId;
use super::reactor::Io;
use super::sockets::bound_app::BoundApp;
use super::sockets::observer::{Holder, Observer};
use super::sockets::self_connections::SelfConnections;
use crate::listen::SocketInfo;
use crate::policy::{AcceptLimit, InstanceEvent};
use crate::process::{Exit, Killer, NotifySocket, Tag, Tree};
use crate::protocol::{Connection, Lane};

pub struct Instance {
    handle: Handle,
    origin: StartCause,
    delivery: Delivery,
    output: Output,
    notify: Option<NotifySocket>,
    /// What it last said of itself with `STATUS=`.
    status: Option<String>,
    activity: Activity,
    binds: Binds,
    pub habits: HabitWatch,
    checks: Checks,
    observer: Observer,
    dormancy: Dormancy,
    stop: StopState,
}

/// How it began.
pub struct StartCause {
    pub began: Instant,
    /// A digest of what its `command` was started with, once it has been.
    pub fingerprint: Option<u64>,
}

/// How it gets its clients.
enum Delivery {
    /// It accepts them itself, or has not been started yet.
    Direct,
    PerConnection(Box<PerConnection>, AcceptLimit, EnvFile),
    Proxy(Proxy, AcceptLimit),
}

/// Each connection's process gets what the `envFile` holds when its client has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EnvFile {
    Stale,
    /// For the clients of this lane.
    Reading(Lane),
    Fresh,
}

#[derive(Default)]
struct StopState {
    stage: StopStage,
    /// The processes that have been told to stand still.
    suspended: Tree,
    signals: Option<StopSignals>,
    killer: Killer,
    self_connections: Option<SelfConnections>,
    /// How its first process ended, or its first that failed.
    exit: Option<Exit>,
    /// The last output of a `starting` hook that has failed.
    hook_lines: Vec<String>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum StopStage {
    #[default]
    NotAsked,
    /// `stopCommand` is running.
    Asking,
    Asked,
}

impl Instance {
    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn id(&self) -> InstanceId {
        self.handle.id
    }

    pub fn lane(&self) -> Lane {
        self.handle.lane
    }

    pub fn origin(&self) -> &StartCause {
        &self.origin
    }

    pub fn status(&self) -> Option<&str> {
        self.status.as_deref()
    }

    pub fn other_ports(&self) -> &[String] {
        self.binds.other_ports()
    }

    pub fn evidence(&self) -> messages::Evidence<'_> {
        messages::Evidence {
            exit: self.stop.exit.as_ref(),
            has_sign: self.checks.has_sign(),
            bad_status: self.checks.bad_status(),
            hint: self.dormancy.loss.as_deref().or(self.binds.hint()),
            guess: self.binds.guess(),
        }
    }

    /// Whether it accepts its clients itself.
    pub fn is_direct(&self) -> bool {
        matches!(self.delivery, Delivery::Direct)
    }

    pub fn tags(&self) -> Vec<Tag> {
        match &self.delivery {
            Delivery::PerConnection(it, ..) => it.children().chain(it.orphans()).collect(),
            Delivery::Direct | Delivery::Proxy(..) => self.handle.tag.into_iter().collect(),
        }
    }

    pub fn tree(&self, cx: &mut Context) -> Tree {
        cx.processes.tracker.tree(self.tags())
    }

    /// Lacks those that have been orphaned since any tree was last listed. To find them, the
    /// kernel would list the first processes of all apps.
    fn known_tree(&self, cx: &Context) -> Tree {
        cx.processes.tracker.roots(self.tags()).with_descendants()
    }

    pub fn on_output(&mut self, app: &mut BoundApp, cx: &mut Context) {
        self.output.on_ready(Io::Output(app.id), cx);
        if self.output.take_match() {
            self.checks.on_sign(self.handle, app, cx);
        }
    }

    /// Logs all that it has written, and returns the last lines.
    pub fn last_lines(&mut self, cx: &mut Context) -> Vec<String> {
        [
            std::mem::take(&mut self.stop.hook_lines),
            self.output.flush(cx),
        ]
        .concat()
    }

    /// Returns whether the app's lanes have been replaced.
    pub fn on_binds(
        &mut self,
        is_starting: bool,
        is_alone: bool,
        app: &mut BoundApp,
        cx: &mut Context,
    ) -> bool {
        let outcome = (self.binds).on_ready(self.handle.lane, is_starting, is_alone, app, cx);
        if let Some(error) = outcome.failure {
            self.fail_start(error, cx);
        } else if let Some(sign) = outcome.stray {
            self.restart_if_it_dialled(sign, app, cx);
        }
        outcome.has_new_lanes
    }

    pub fn on_probe(&mut self, app: &mut BoundApp, cx: &mut Context) {
        self.checks.on_probe(self.handle, app, cx);
    }

    pub fn check_readiness(&mut self, app: &mut BoundApp, jobs: &mut Jobs, cx: &mut Context) {
        let tree = || cx.processes.tracker.tree(self.handle.tag);
        if let Some(rested) = self.activity.measure(tree) {
            (self.handle).report(InstanceEvent::Resting(!rested.is_zero()), cx);
            self.binds.advise(rested, app, cx);
        }
        if self.origin.fingerprint.is_some() {
            self.checks.check_readiness(self.handle, app, jobs, cx);
        }
    }

    pub fn check_health(&mut self, app: &mut BoundApp, jobs: &mut Jobs, cx: &mut Context) {
        self.checks.check_health(self.handle, app, jobs, cx);
    }

    pub fn ask_busy(&self, app: &BoundApp, jobs: &mut Jobs, cx: &mut Context) {
        if let Some(command) = &app.settings().busy {
            jobs.start(
                JobSpec::of(self.handle, Purpose::Busy, command, cx),
                app,
                cx,
            );
        }
    }

    /// Its connections, if zso has accepted them all and so need not ask the kernel.
    pub fn known_connections(&self, conns: &Connections) -> Option<Vec<Connection>> {
        match &self.delivery {
            Delivery::Direct => None,
            // A process may have left its connection to another.
            Delivery::PerConnection(it, ..)
                if it.children().len() == 0 && it.orphans().len() > 0 =>
            {
                None
            }
            Delivery::PerConnection(it, ..) => Some(
                it.children()
                    .map(|tag| Connection::unanswered(tag.into()))
                    .collect(),
            ),
            Delivery::Proxy(proxy, _) => {
                let now = Instant::now();
                Some(
                    proxy
                        .relays()
                        .filter_map(|key| conns.relayed(key, now))
                        .collect(),
                )
            }
        }
    }

    /// Those of the app's connections that are this instance's clients.
    pub fn connections_among(
        &mut self,
        listed: &[SocketInfo],
        has_sibling: bool,
        app: &BoundApp,
        jobs: &Jobs,
        cx: &mut Context,
    ) -> Vec<Connection> {
        let holder = Holder {
            tags: self.tags(),
            job_tags: jobs.tags(app.id),
            probe: self.checks.probe_peer(),
            has_sibling,
        };
        (self.observer).held(app, listed, &holder, &mut cx.processes.tracker, &cx.diag)
    }

    /// One connection that is still open, if that is quick to find.
    pub fn any_connection(&self, cx: &Context) -> Option<Connection> {
        self.observer.any_connection(&cx.diag)
    }

    /// Its open connections by its descriptors, if those can tell.
    pub fn connections_by_descriptors(
        &mut self,
        app: &BoundApp,
        cx: &mut Context,
    ) -> Option<Vec<Connection>> {
        let is_tcp = app.listeners.iter().all(|it| it.address().is_tcp());
        if !is_tcp || !self.is_direct() || self.checks.is_under_way() {
            return None;
        }
        let tree = self.tree(cx);
        (self.observer).by_descriptors(app, self.handle.lane, &tree, self.binds.decoys())
    }
}
