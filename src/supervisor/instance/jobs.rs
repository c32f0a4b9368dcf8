//! Runs an app's hooks, checks and `stopCommand`: as its user, beside the loop, for a limited
//! time, and leaving no process behind.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Context as _;
use mio::Interest;
use nix::sys::signal::Signal;

use super::handle::Handle;
use super::output::Output;
use crate::config::{CommandLine, Hook};
use crate::policy::lateness;
use crate::process::{CheckConnects, ChildExit, Tag, credentials};
use crate::protocol::{Lane, StopReason};
use crate::supervisor::context::{Context, EnvFor, Variables};
use crate::supervisor::ids::{AppId, Counter, InstanceId};
use crate::supervisor::processes::Owner;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Hook(Hook, Option<StopReason>),
    Stop,
    Busy,
    Check(CheckKind),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckKind {
    Readiness,
    Health,
}

impl Purpose {
    /// Such a command runs all the time, and its output would bury the app's.
    pub fn is_check(self) -> bool {
        matches!(self, Purpose::Busy | Purpose::Check(_))
    }
}

#[derive(Clone)]
pub struct JobSpec {
    pub app: AppId,
    /// A hook may have none, or outlive it.
    pub instance: Option<InstanceId>,
    /// The value of `ZSO_PID`.
    pub pid: Option<u32>,
    pub purpose: Purpose,
    pub command: CommandLine,
}

impl JobSpec {
    pub fn of(instance: Handle, purpose: Purpose, command: &CommandLine, cx: &Context) -> JobSpec {
        JobSpec {
            app: instance.id.app,
            instance: Some(instance.id),
            pid: instance.pid(cx),
            purpose,
            command: command.clone(),
        }
    }
}

pub struct FinishedJob {
    pub spec: JobSpec,
    pub result: Result<(), String>,
    pub last_lines: Vec<String>,
}

struct Job {
    spec: JobSpec,
    /// `None` while its `envFile` is read.
    tag: Option<Tag>,
    output: Output,
    check_connects: Option<CheckConnects>,
    deadline: Option<Instant>,
    /// Its result is known, and its last processes are being killed.
    is_done: bool,
}

#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<usize, Job>,
    keys: Counter,
    finished: VecDeque<FinishedJob>,
    /// The instances whose checks cannot run under a seccomp filter.
    unfiltered: HashSet<InstanceId>,
}

impl Jobs {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    fn of(&self, app: AppId) -> impl Iterator<Item = &Job> {
        self.jobs.values().filter(move |job| job.spec.app == app)
    }

    pub fn purposes(&self, app: AppId) -> impl Iterator<Item = Purpose> {
        self.of(app).map(|job| job.spec.purpose)
    }

    pub fn tags(&self, app: AppId) -> Vec<Tag> {
        self.of(app).filter_map(|job| job.tag).collect()
    }

    pub fn spec(&self, key: usize) -> Option<&JobSpec> {
        Some(&self.jobs.get(&key)?.spec)
    }

    /// Each job that is started comes out here, once.
    pub fn next_finished(&mut self) -> Option<FinishedJob> {
        self.finished.pop_front()
    }

    pub fn start(&mut self, spec: JobSpec, app: &BoundApp, cx: &mut Context) {
        let settings = app.settings();
        let timeout = match spec.purpose {
            Purpose::Check(CheckKind::Health) => settings.health.as_ref().map(|it| it.timeout),
            // The policy ends it with the instance, at `stopTimeout`.
            Purpose::Stop => None,
            Purpose::Hook(..) | Purpose::Busy | Purpose::Check(CheckKind::Readiness) => {
                settings.start_timeout
            }
        };
        let (key, deadline) = (self.keys.next(), timeout.map(|it| Instant::now() + it));
        let job = Job {
            spec,
            tag: None,
            output: Output::new(&app.config),
            check_connects: None,
            deadline,
            is_done: false,
        };
        self.jobs.insert(key, job);
        cx.reactor.set_timer(Io::Job(key), deadline);
        if let Some(variables) = app.read_env_file(EnvFor::Job(key), cx) {
            self.on_env_file(key, Ok(variables), app, cx);
        }
    }

    pub fn on_env_file(
        &mut self,
        key: usize,
        variables: anyhow::Result<Variables>,
        app: &BoundApp,
        cx: &mut Context,
    ) {
        match variables.and_then(|variables| self.spawn(key, &variables, app, cx)) {
            Ok(true) => {}
            Ok(false) => self.restart_unfiltered(key, app, cx),
            Err(error) => self.finish(key, Err(format!("could not be started: {error:#}")), cx),
        }
    }

    /// Returns false if it should have had a filter, and has none that works.
    fn spawn(
        &mut self,
        key: usize,
        variables: &Variables,
        app: &BoundApp,
        cx: &mut Context,
    ) -> anyhow::Result<bool> {
        let job = self.jobs.get_mut(&key).context("it was cancelled")?;
        let JobSpec {
            instance,
            pid,
            purpose,
            ..
        } = job.spec;
        let mut launch = app.launch(&job.spec.command, variables);
        pid.iter()
            .for_each(|pid| launch.set("ZSO_PID", pid.to_string()));
        if let Purpose::Hook(hook, reason) = purpose {
            launch.set("ZSO_EVENT", hook.name());
            launch.set(
                "ZSO_REASON",
                reason.map(|it| it.to_string()).unwrap_or_default(),
            );
        }
        if purpose.is_check() && instance.is_some_and(|id| !self.unfiltered.contains(&id)) {
            launch.filter(CheckConnects::filter());
        }
        let writer = (!purpose.is_check()).then(|| job.output.open(&cx.reactor, Io::Job(key)));
        let writer = writer.transpose()?;
        let writer = writer.as_ref().map(AsFd::as_fd);
        let spawned = (cx.processes).spawn(Owner::Job(key), launch, &[None, writer, writer]);
        let (tag, notifier) = spawned.context("cannot start a process")?;
        job.tag = Some(tag);
        let Some(notifier) = notifier else {
            return Ok(true);
        };
        let is_watched = |check_connects: &CheckConnects| {
            cx.reactor
                .watch(check_connects, Io::Job(key), Interest::READABLE)
                .is_ok()
        };
        job.check_connects = notifier.ok().map(CheckConnects::new).filter(is_watched);
        Ok(job.check_connects.is_some())
    }

    fn restart_unfiltered(&mut self, key: usize, app: &BoundApp, cx: &mut Context) {
        let Some(job) = self.jobs.get_mut(&key).filter(|job| !job.is_done) else {
            return;
        };
        job.is_done = true;
        kill(job.tag, cx);
        let spec = job.spec.clone();
        self.unfiltered.extend(spec.instance);
        self.start(spec, app, cx);
    }

    /// `lane` is that of the job's instance, if that still runs.
    pub fn on_ready(
        &mut self,
        key: usize,
        app: &mut BoundApp,
        lane: Option<Lane>,
        cx: &mut Context,
    ) {
        let Some(job) = self.jobs.get_mut(&key) else {
            return;
        };
        // It may have had to wait for zso.
        if let Some(late) = job.deadline.and_then(|at| lateness(at, Instant::now())) {
            job.deadline = Some(Instant::now() + late);
        }
        if job.deadline.take_if(|at| Instant::now() >= *at).is_some() {
            return self.finish(key, Err("took too long".to_owned()), cx);
        }
        cx.reactor.set_timer(Io::Job(key), job.deadline);
        job.output.on_ready(Io::Job(key), cx);
        if let (Some(check_connects), Some(lane)) = (&job.check_connects, lane) {
            let addresses: Vec<_> = app.listeners.iter().map(|it| it.address()).collect();
            let user = app.identity.as_deref().map(credentials);
            let dial = |index: usize| app.listeners[index].probe(lane, user.as_ref(), &cx.diag);
            if check_connects.serve(&addresses, dial).is_err() {
                self.restart_unfiltered(key, app, cx);
            }
        }
    }

    pub fn on_exit(&mut self, key: usize, death: ChildExit, cx: &mut Context) {
        if let Some(job) = self.jobs.get_mut(&key).filter(|_| death.gone) {
            job.tag = None;
        }
        let result = match death.exit.is_success() {
            true => Ok(()),
            false => Err(death.exit.to_string()),
        };
        self.finish(key, result, cx);
    }

    /// Gives its result, unless it has one, and ends what is left of it.
    fn finish(&mut self, key: usize, result: Result<(), String>, cx: &mut Context) {
        let Some(job) = self.jobs.get_mut(&key) else {
            return;
        };
        kill(job.tag, cx);
        let last_lines = job.output.flush(cx);
        if !std::mem::replace(&mut job.is_done, true) {
            let spec = job.spec.clone();
            self.finished.push_back(FinishedJob {
                spec,
                result,
                last_lines,
            });
        }
        if job.tag.is_none() {
            self.jobs.remove(&key);
            cx.reactor.set_timer(Io::Job(key), None);
        }
    }

    /// Returns whether there was any such job.
    pub fn cancel(&mut self, is_meant: impl Fn(&JobSpec) -> bool, cx: &mut Context) -> bool {
        let meant = self
            .jobs
            .iter()
            .filter(|(_, job)| is_meant(&job.spec) && !job.is_done);
        let keys: Vec<usize> = meant.map(|(&key, _)| key).collect();
        for &key in &keys {
            self.finish(key, Err("was killed by SIGKILL".to_owned()), cx);
        }
        !keys.is_empty()
    }

    pub fn on_instance_end(&mut self, id: InstanceId, cx: &mut Context) {
        self.unfiltered.remove(&id);
        self.cancel(|job| job.instance == Some(id) && job.purpose.is_check(), cx);
    }
}

fn kill(tag: Option<Tag>, cx: &mut Context) {
    cx.processes.tracker.tree(tag).signal(Signal::SIGKILL);
}
