//! Starts an instance: its `starting` hook, its `envFile`, and then its command with its sockets.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Context as _;
use mio::Interest;

use super::handle::Handle;
use super::jobs::{FinishedJob, JobSpec, Jobs, Purpose};
use super::output::Output;
use super::{Delivery, EnvFile, Instance, StartCause, StopStage};
use crate::config::{Handoff, Hook, Ready};
use crate::policy::{AcceptLimit, InstanceEvent};
use crate::process::{Adopter, Exit, Launch, NotifySocket, endless_input, fingerprint};
use crate::protocol::{Count, Lane};
use crate::supervisor::conns::per_connection::PerConnection;
use crate::supervisor::conns::table::Connections;
use crate::supervisor::context::{Context, EnvFor, Variables};
use crate::supervisor::ids::InstanceId;
use crate::supervisor::processes::Owner;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::supervisor::stats::Adoption;
use crate::sys::descriptors::check_room;
use crate::sys::socket::set_nonblocking;

impl Instance {
    pub fn start(
        id: InstanceId,
        lane: Lane,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        cx: &mut Context,
    ) -> Instance {
        let mut instance = Instance {
            handle: Handle {
                id,
                lane,
                tag: None,
            },
            origin: StartCause {
                began: Instant::now(),
                fingerprint: None,
            },
            delivery: Delivery::Direct,
            output: Output::new(&app.config),
            notify: None,
            status: None,
            activity: Default::default(),
            binds: Default::default(),
            habits: Default::default(),
            checks: Default::default(),
            observer: Default::default(),
            dormancy: Default::default(),
            stop: Default::default(),
        };
        let clients = app.announced(lane);
        instance
            .handle
            .report(InstanceEvent::Arrived { clients }, cx);
        // Under `connection` each process counts.
        app.count(
            Count::Starts,
            (app.settings().handoff != Handoff::Connection).into(),
            cx,
        );
        match app.settings().hook(Hook::Starting) {
            Some(command) => {
                let purpose = Purpose::Hook(Hook::Starting, None);
                jobs.start(JobSpec::of(instance.handle, purpose, command, cx), app, cx);
            }
            None => instance.read_env_file(app, cx),
        }
        instance
    }

    pub fn on_job_end(
        &mut self,
        job: FinishedJob,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        match (job.spec.purpose, job.result) {
            (Purpose::Hook(Hook::Starting, _), _) if self.stop.stage != StopStage::NotAsked => {
                self.report_if_gone(true, app, conns, cx);
            }
            (Purpose::Hook(Hook::Starting, _), Ok(())) => {
                // The app itself has the whole of `startTimeout`.
                if let Some(timeout) = app.settings().start_timeout {
                    self.handle.report(InstanceEvent::Extend(timeout), cx);
                }
                self.read_env_file(app, cx);
            }
            (Purpose::Hook(Hook::Starting, _), Err(cause)) => {
                self.stop.hook_lines = job.last_lines;
                self.fail_start(format!("the starting hook failed: {cause}"), cx);
            }
            (Purpose::Hook(Hook::Draining, _), _) => {
                self.handle.report(InstanceEvent::Announced, cx)
            }
            (Purpose::Hook(Hook::Ready | Hook::Stopped | Hook::Failing, _), _) => {}
            (Purpose::Stop, result) => self.on_stop_command(result.is_ok(), app, jobs, conns, cx),
            (Purpose::Busy, result) => self.handle.report(InstanceEvent::Busy(result.is_ok()), cx),
            (Purpose::Check(kind), result) => {
                (self.checks).finish(kind, result.is_ok(), self.handle, app, cx)
            }
        }
    }

    fn read_env_file(&mut self, app: &BoundApp, cx: &mut Context) {
        if let Some(variables) = app.read_env_file(EnvFor::Instance(self.id()), cx) {
            self.launch(Ok(variables), app, cx);
        }
    }

    pub fn on_env_file(
        &mut self,
        variables: anyhow::Result<Variables>,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        if let (Delivery::PerConnection(it, _, env_file), Some(notify)) =
            (&mut self.delivery, &self.notify)
        {
            let launch = variables.map(|variables| command(app, &variables, notify));
            it.set_template(launch.map_err(|error| format!("{error:#}")));
            if let EnvFile::Reading(lane) = std::mem::replace(env_file, EnvFile::Fresh) {
                self.accept_clients(lane, app, conns, cx);
            }
        } else if self.stop.stage == StopStage::NotAsked {
            self.launch(variables, app, cx);
            // The policy asked before there was anything to ask.
            if app.settings().handoff.zso_accepts() || app.queue_length(self.lane(), &cx.diag) == 0
            {
                self.check_readiness(app, jobs, cx);
            }
        }
    }

    fn launch(&mut self, variables: anyhow::Result<Variables>, app: &BoundApp, cx: &mut Context) {
        if let Err(error) = variables.and_then(|variables| self.spawn(&variables, app, cx)) {
            self.fail_start(format!("{error:#}"), cx);
        }
    }

    pub(super) fn fail_start(&mut self, cause: String, cx: &mut Context) {
        self.stop.exit = Some(Exit::NeverRan(cause));
        let gone = self.handle.tag.is_none();
        self.handle
            .report(InstanceEvent::Exited { clean: false, gone }, cx);
    }

    fn spawn(
        &mut self,
        variables: &Variables,
        app: &BoundApp,
        cx: &mut Context,
    ) -> anyhow::Result<()> {
        check_room().context("zso is out of descriptors (ulimit -Hn)")?;
        let (settings, offers) = (app.settings(), app.offers(self.lane()));
        anyhow::ensure!(
            offers.len() == app.listeners.len(),
            "cannot open a second listener"
        );
        let notify = NotifySocket::open().context("cannot open a notify socket")?;
        (cx.reactor).watch(&notify, Io::Notify(app.id), Interest::READABLE)?;
        let mut launch = command(app, variables, self.notify.insert(notify));
        if let Some(Ready::Log(text)) = &settings.ready {
            self.output.watch_for(text);
        }
        let output = self.output.open(&cx.reactor, Io::Output(app.id));
        let output = output.context("cannot make a pipe for its output")?;

        for offer in &offers {
            // The flag is shared with every earlier instance. Apps expect it as `socket` leaves it.
            set_nonblocking(offer.socket, settings.handoff.zso_accepts())?;
        }
        let fingerprint = Some(fingerprint(&app.config, variables));
        let adoption = cx.stats.get(app.id).adoption;
        let mut fds = vec![None, Some(output.as_fd()), Some(output.as_fd())];
        match settings.handoff {
            Handoff::Auto | Handoff::Fds => {
                let may_bind =
                    settings.handoff == Handoff::Auto && adoption != Adoption::Impossible;
                if !may_bind || !app.is_told_to_bind() {
                    launch.announce_sockets(&app.config);
                }
                fds.extend(offers.iter().map(|offer| Some(offer.socket)));
                if settings.handoff == Handoff::Auto {
                    let watched = self.habits.begin(fingerprint, self.handle.lane, app, cx);
                    launch.filter(Adopter::filter(&offers, watched));
                }
            }
            Handoff::Stdin => fds[0] = Some(offers[0].socket),
            Handoff::Proxy => {
                self.delivery = Delivery::Proxy(Default::default(), AcceptLimit::Closed)
            }
            Handoff::Connection => {
                let spawner = Box::new(PerConnection::new(launch, output));
                self.delivery =
                    Delivery::PerConnection(spawner, AcceptLimit::Closed, EnvFile::Fresh);
                self.origin.fingerprint = fingerprint;
                return Ok(());
            }
        }
        let is_direct = self.is_direct();
        let keepers = app.listeners.iter().filter(|_| is_direct);
        let keepers: Result<Vec<_>, _> = keepers.map(|it| it.trap_keeper()).collect();
        let keepers = keepers.context("cannot enforce allowFrom")?;
        fds.extend(keepers.iter().flatten().map(|it| Some(it.as_fd())));
        let input = fds[0].is_none().then(endless_input).transpose();
        let input = input.context("cannot make a pipe for its input")?;
        fds[0] = fds[0].or(input.as_ref().map(AsFd::as_fd));
        // Python holds back what it prints to a pipe, and loses that at the stop signal.
        launch.set_default("PYTHONUNBUFFERED", "1");
        launch.keep_tag();
        let spawned = cx.processes.spawn(Owner::Instance(self.id()), launch, &fds);
        let (tag, notifier) = spawned.context("cannot start a process")?;
        (self.handle.tag, self.origin.fingerprint) = (Some(tag), fingerprint);
        log::debug!("{}: started{}", app.config.name, self.handle.with_pid(cx));
        self.binds.has_guard = cx.processes.tracker.has_guard(tag);
        self.binds.listen(notifier, app, cx)?;
        if let Some(pid) = self
            .handle
            .pid(cx)
            .filter(|_| adoption == Adoption::Adopted)
        {
            self.binds.prepare(pid, &offers);
        }
        Ok(())
    }
}

/// What the app's `command` is started with.
fn command(app: &BoundApp, variables: &Variables, notify: &NotifySocket) -> Launch {
    let mut launch = app.launch(&app.config.command, variables);
    if let Some(program) = &app.settings().program {
        launch.execute(program);
    }
    launch.set("NOTIFY_SOCKET", &notify.name);
    if let Some(interval) = app.settings().watchdog() {
        launch.set("WATCHDOG_USEC", interval.as_micros().to_string());
    }
    launch
}
