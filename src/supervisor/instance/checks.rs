//! Finds out whether an instance is ready, and whether it is healthy.

use std::time::{Duration, Instant};

use mio::Interest;

use super::handle::Handle;
use super::jobs::{CheckKind, JobSpec, Jobs, Purpose};
use crate::config::{Check, Handoff, Ready};
use crate::listen::Peer;
use crate::policy::InstanceEvent;
use crate::serve::{Next, Probe, ProbeRequest};
use crate::supervisor::conns::proxy::connect_upstream;
use crate::supervisor::context::Context;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;

/// The least time between two runs of a `ready` command.
const COMMAND_PERIOD: Duration = Duration::from_millis(100);
/// How long one request of `ready` may take. An app that has not yet begun to accept finds
/// at most one in its queue for each such time.
const READY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a container engine's port gets to drop a connection that leads nowhere.
const ENGINE_HOLD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Checks {
    /// It has given the sign that `ready` asks for.
    has_sign: bool,
    is_under_way: bool,
    last_ended: Option<Instant>,
    /// It may go on reading a reply after its result is known.
    probe: Option<(Probe, CheckKind)>,
    /// How the last probe shows among the instance's connections.
    probe_peer: Option<Peer>,
    /// The last status with which it has failed a probe, unless it has passed one since.
    bad_status: Option<u16>,
}

impl Checks {
    pub fn has_sign(&self) -> bool {
        self.has_sign
    }

    pub fn is_under_way(&self) -> bool {
        self.is_under_way
    }

    pub fn probe_peer(&self) -> Option<Peer> {
        self.probe_peer
    }

    pub fn bad_status(&self) -> Option<u16> {
        self.bad_status
    }

    pub fn check_readiness(
        &mut self,
        instance: Handle,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        cx: &mut Context,
    ) {
        let settings = app.config.settings.clone();
        let is_too_soon = self
            .last_ended
            .is_some_and(|at| at.elapsed() < COMMAND_PERIOD);
        match (
            settings.handoff,
            settings.ready.as_ref().filter(|_| !self.has_sign),
        ) {
            (Handoff::Connection, _) => instance.report(InstanceEvent::Ready, cx),
            (_, Some(Ready::Log(_) | Ready::Notify)) => {}
            (_, Some(Ready::Check(Check::Command(_)))) if is_too_soon => {}
            (_, Some(Ready::Check(check))) => {
                self.run(CheckKind::Readiness, check, instance, app, jobs, cx)
            }
            (Handoff::Proxy, None) => self.check_upstream(instance, app, cx),
            // An app with no client shows that it is ready by accepting a probe.
            (Handoff::Auto | Handoff::Fds | Handoff::Stdin, None) => {
                for listener in app.listeners.iter_mut().filter(|it| !it.is_udp()) {
                    if listener.length(instance.lane, &cx.diag) == 0 {
                        match listener.probe(instance.lane, None, &cx.diag) {
                            Ok(socket) => self.probe_peer = Some(Peer::of(&socket)),
                            Err(error) => {
                                log::debug!("cannot probe {}: {error}", listener.address())
                            }
                        }
                    }
                }
            }
        }
    }

    fn check_upstream(&mut self, instance: Handle, app: &mut BoundApp, cx: &mut Context) {
        let hold = match app.settings().is_external() && !self.has_sign {
            true => ENGINE_HOLD,
            false => Duration::ZERO,
        };
        self.ask(
            CheckKind::Readiness,
            ProbeRequest::Connect { hold },
            instance,
            app,
            cx,
        );
    }

    /// The instance has given the sign that `ready` asks for.
    pub fn on_sign(&mut self, instance: Handle, app: &mut BoundApp, cx: &mut Context) {
        self.has_sign = true;
        // Behind a proxy its clients cannot wait in its queue, so it must listen too.
        match app.settings().handoff {
            Handoff::Proxy => self.check_upstream(instance, app, cx),
            _ => instance.report(InstanceEvent::Ready, cx),
        }
    }

    pub fn check_health(
        &mut self,
        instance: Handle,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        cx: &mut Context,
    ) {
        let settings = app.config.settings.clone();
        if let Some(check) = settings
            .health
            .as_ref()
            .and_then(|health| health.check.as_ref())
        {
            self.run(CheckKind::Health, check, instance, app, jobs, cx);
        }
    }

    fn run(
        &mut self,
        kind: CheckKind,
        check: &Check,
        instance: Handle,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        cx: &mut Context,
    ) {
        match check {
            Check::Http { path, host } => {
                let host = host
                    .as_deref()
                    .unwrap_or(app.config.probe_host())
                    .to_owned();
                let path = path.clone();
                self.ask(kind, ProbeRequest::Get { path, host }, instance, app, cx)
            }
            Check::Command(_) if std::mem::replace(&mut self.is_under_way, true) => {}
            Check::Command(command) => jobs.start(
                JobSpec::of(instance, Purpose::Check(kind), command, cx),
                app,
                cx,
            ),
        }
    }

    fn ask(
        &mut self,
        kind: CheckKind,
        question: ProbeRequest,
        instance: Handle,
        app: &mut BoundApp,
        cx: &mut Context,
    ) {
        if std::mem::replace(&mut self.is_under_way, true) {
            return;
        }
        // Only the last probe is told apart from the instance's clients, so no earlier one may
        // stay.
        self.probe = None;
        let timeout = match (kind, &app.settings().health) {
            (CheckKind::Health, Some(health)) => health.timeout,
            (CheckKind::Health | CheckKind::Readiness, _) => READY_TIMEOUT,
        };
        let (io, is_direct) = (Io::Probe(app.id), app.settings().upstream.is_none());
        let server = match app
            .listeners
            .iter_mut()
            .find(|it| is_direct && !it.is_udp())
        {
            Some(listener) => listener.probe(instance.lane, None, &cx.diag),
            None => connect_upstream(app, None),
        };
        let both = Interest::READABLE | Interest::WRITABLE;
        let Some(server) = server
            .ok()
            .filter(|it| cx.reactor.watch(it, io, both).is_ok())
        else {
            return self.finish(kind, false, instance, app, cx);
        };
        cx.reactor.set_timer_within(io, timeout);
        self.probe_peer = Some(Peer::of(&server));
        self.probe = Some((Probe::new(server, question, Instant::now() + timeout), kind));
    }

    pub fn on_probe(&mut self, instance: Handle, app: &mut BoundApp, cx: &mut Context) {
        let (Some((probe, kind)), now) = (&mut self.probe, Instant::now()) else {
            return;
        };
        let (next, kind) = (probe.advance(cx.buffer.buffer(), now), *kind);
        let result = probe.take_result();
        self.bad_status = (probe.status().or(self.bad_status)).filter(|&status| status >= 400);
        match next {
            Next::Wait => (cx.reactor).set_timer_within(Io::Probe(app.id), probe.deadline - now),
            Next::Again => cx.reactor.again(Io::Probe(app.id)),
            Next::Close => self.probe = None,
        }
        if let Some(passed) = result {
            self.finish(kind, passed, instance, app, cx);
        }
    }

    pub fn finish(
        &mut self,
        kind: CheckKind,
        passed: bool,
        instance: Handle,
        app: &mut BoundApp,
        cx: &mut Context,
    ) {
        (self.is_under_way, self.last_ended) = (false, Some(Instant::now()));
        let needs_sign = !self.has_sign && app.settings().ready.is_some();
        match kind {
            CheckKind::Health => instance.report(InstanceEvent::Healthy(passed), cx),
            CheckKind::Readiness if passed && needs_sign => self.on_sign(instance, app, cx),
            CheckKind::Readiness if passed => instance.report(InstanceEvent::Ready, cx),
            CheckKind::Readiness => {}
        }
    }
}
