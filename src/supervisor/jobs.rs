//! Runs an app's hooks, checks and `stopCommand`: as its user, beside the loop, for a limited
//! time, and leaving no process behind.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Context;
use log::Level;
use nix::sys::signal::Signal;

use super::entry::{RunId, Stop};
use super::output::Output;
use super::reactor::{AppId, Source};
use super::{Owner, Supervisor};
use crate::config::{Command, Hook};
use crate::policy::{Event, News};
use crate::process::{Death, Dials, Launch, Tag, credentials, env_from_file};
use crate::protocol::StopReason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Hook(Hook, Option<StopReason>),
    Stop,
    Busy,
    Check(Checking),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checking {
    Readiness,
    Health,
}

pub struct Job {
    pub run: RunId,
    purpose: Purpose,
    pub tag: Tag,
    /// For a check, with the command by which to run it again without them.
    dials: Option<(Dials, Command)>,
    output: Output,
    deadline: Option<Instant>,
    timed_out: bool,
    /// Its first process has ended.
    done: bool,
}

impl Job {
    pub fn is_stop(&self) -> bool {
        self.purpose == Purpose::Stop
    }
}

impl Purpose {
    /// Checks run all the time, and their output would bury the app's.
    fn is_quiet(self) -> bool {
        matches!(self, Purpose::Busy | Purpose::Check(_))
    }
}

impl Supervisor {
    pub(super) fn start_job(&mut self, run: RunId, purpose: Purpose, command: &Command) {
        if let Err(error) = self.spawn_job(run, purpose, command) {
            self.finish_job(
                run,
                purpose,
                Err(format!("could not be started: {error:#}")),
            );
        }
    }

    fn spawn_job(&mut self, run: RunId, purpose: Purpose, command: &Command) -> anyhow::Result<()> {
        let entry = &self.apps[run.app];
        let (settings, identity) = (&entry.app.settings, entry.identity.as_deref());
        let from_file = env_from_file(&entry.app.home, identity)?;
        let mut launch = Launch::new(
            &entry.app,
            identity,
            command,
            &from_file,
            entry.port_variable(),
        );
        if let Some(pid) = self.pid(run.app, run.lane) {
            launch.set("ZSO_PID", pid.to_string());
        }
        if let Purpose::Hook(hook, reason) = purpose {
            launch.set("ZSO_EVENT", hook.name());
            launch.set(
                "ZSO_REASON",
                reason.map(|reason| reason.to_string()).unwrap_or_default(),
            );
        }
        let timeout = match purpose {
            Purpose::Check(Checking::Health) => {
                settings.health.as_ref().map(|health| health.timeout)
            }
            // The policy ends it with the instance, at `stopTimeout`.
            Purpose::Stop => None,
            Purpose::Hook(..) | Purpose::Busy | Purpose::Check(Checking::Readiness) => {
                settings.start_timeout
            }
        };

        let index = self.jobs.vacant_key();
        let mut output = Output::new(&entry.app);
        let writer = (!purpose.is_quiet())
            .then(|| output.open(&self.reactor, Source::Job(index)))
            .transpose()?;
        let writer = writer.as_ref().map(AsFd::as_fd);
        let instance = entry.runs[run.lane].as_ref();
        if purpose.is_quiet() && instance.is_some_and(|it| !it.has_plain_checks) {
            launch.filter(Dials::filter());
        }
        let (tag, _, notifier) = self
            .family
            .spawn(launch, &[None, writer, writer])
            .context("cannot start a process")?;
        let dials = notifier.map(|notifier| {
            let dials = Dials::new(notifier?);
            self.reactor
                .watch(&dials, Source::Job(index), mio::Interest::READABLE)?;
            std::io::Result::Ok((dials, command.clone()))
        });
        let has_failed = matches!(dials, Some(Err(_)));
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        self.jobs.insert(Job {
            run,
            purpose,
            tag,
            dials: dials.and_then(Result::ok),
            output,
            deadline,
            timed_out: false,
            done: false,
        });
        self.owners.insert(tag, Owner::Job(index));
        self.reactor.set_timer(Source::Job(index), deadline);
        if has_failed {
            self.run_plainly(index, command);
        }
        Ok(())
    }

    /// Runs a check again with no filter, and all later ones too.
    fn run_plainly(&mut self, index: usize, command: &Command) {
        let job = &mut self.jobs[index];
        let (run, purpose) = (job.run, job.purpose);
        self.family.tree([job.tag]).signal(Signal::SIGKILL);
        if !std::mem::replace(&mut job.done, true)
            && let Some(instance) = self.run_mut(run)
        {
            instance.has_plain_checks = true;
            self.start_job(run, purpose, command);
        }
    }

    fn serve_dials(&mut self, index: usize) {
        let Some(Job {
            dials: Some((dials, command)),
            run,
            ..
        }) = self.jobs.get(index)
        else {
            return;
        };
        let entry = &mut self.apps[run.app];
        let addresses: Vec<_> = entry.listeners.iter().map(|it| it.address()).collect();
        let user = entry.identity.as_deref().map(credentials);
        let dial = |index: usize| entry.listeners[index].probe(run.lane, user.as_ref(), &self.diag);
        if dials.serve(&addresses, dial).is_err() {
            self.run_plainly(index, &command.clone());
        }
    }

    pub(super) fn on_job(&mut self, index: usize) {
        self.serve_dials(index);
        let Some(job) = self.jobs.get_mut(index) else {
            return;
        };
        let now = Instant::now();
        let again = job
            .output
            .pump(&self.logs, self.conduit.buffer())
            .map(|pause| now + pause);
        if job.deadline.take_if(|deadline| now >= *deadline).is_some() {
            job.timed_out = true;
            self.family.tree([job.tag]).signal(Signal::SIGKILL);
        }
        self.reactor
            .set_timer(Source::Job(index), again.or(job.deadline));
    }

    pub(super) fn on_job_death(&mut self, index: usize, death: Death) {
        let job = &mut self.jobs[index];
        let (run, purpose, was_done) =
            (job.run, job.purpose, std::mem::replace(&mut job.done, true));
        job.output.last_words(&self.logs, self.conduit.buffer());
        let result = match job.timed_out {
            _ if death.exit.is_success() => Ok(()),
            true => Err("took too long".to_owned()),
            false => Err(death.exit.to_string()),
        };
        // The app will not run, so the hook's last lines are those of the failed start.
        if matches!(purpose, Purpose::Hook(Hook::Starting, _)) && result.is_err() && !was_done {
            let output = std::mem::replace(&mut job.output, Output::new(&self.apps[run.app].app));
            if let Some(run) = self.run_mut(run) {
                run.output = output;
            }
        }
        if death.gone {
            self.jobs.remove(index);
            self.reactor.set_timer(Source::Job(index), None);
        } else {
            self.family.tree([death.tag]).signal(Signal::SIGKILL);
        }
        if !was_done {
            self.finish_job(run, purpose, result);
        }
    }

    fn finish_job(&mut self, run_id: RunId, purpose: Purpose, result: Result<(), String>) {
        let RunId { app: id, lane, .. } = run_id;
        let what = match purpose {
            Purpose::Hook(Hook::Starting, _) | Purpose::Busy | Purpose::Check(_) => None,
            Purpose::Hook(hook, _) => Some(format!("the {} hook", hook.name())),
            Purpose::Stop => Some("stopCommand".to_owned()),
        };
        if let (Some(what), Err(cause)) = (what, &result) {
            self.complain(id, Level::Warn, format!("{what} failed: {cause}"));
        }
        match (purpose, self.run_mut(run_id)) {
            (Purpose::Hook(Hook::Stopped, _), _) => self.events.push_back((id, Event::Cleaned)),
            (Purpose::Hook(Hook::Ready | Hook::Failing, _), _) | (_, None) => {}
            (Purpose::Hook(Hook::Draining, _), Some(_)) => self.report(id, lane, News::Announced),
            (Purpose::Hook(Hook::Starting, _), Some(run)) if run.stop != Stop::NotAsked => {
                self.report_if_gone(id, lane, true);
            }
            (Purpose::Hook(Hook::Starting, _), Some(_)) => match result {
                Ok(()) => {
                    // The app itself has the whole of `startTimeout`.
                    if let Some(timeout) = self.apps[id].app.settings.start_timeout {
                        self.report(id, lane, News::Extend(timeout));
                    }
                    self.launch(id, lane);
                }
                Err(cause) => {
                    self.fail_start(id, lane, format!("the starting hook failed: {cause}"))
                }
            },
            (Purpose::Stop, Some(run)) => {
                run.stop = Stop::Asked;
                // The signal is for an app that the command could not stop, and for what its
                // first process has left behind.
                if result.is_err()
                    || run.exit.is_some() && !self.apps[id].app.settings.is_external()
                {
                    self.signal(id, lane);
                } else {
                    self.report_if_gone(id, lane, true);
                }
            }
            (Purpose::Busy, Some(_)) => self.report(id, lane, News::Busy(result.is_ok())),
            (Purpose::Check(checking), Some(_)) => {
                self.finish_check(run_id, checking, result.is_ok())
            }
        }
    }

    pub(super) fn awaited_hook(&self, id: AppId) -> Option<Hook> {
        self.jobs
            .iter()
            .filter(|(_, job)| job.run.app == id)
            .find_map(|(_, job)| match job.purpose {
                Purpose::Hook(hook @ (Hook::Starting | Hook::Draining | Hook::Stopped), _) => {
                    Some(hook)
                }
                Purpose::Hook(Hook::Ready | Hook::Failing, _)
                | Purpose::Stop
                | Purpose::Busy
                | Purpose::Check(_) => None,
            })
    }

    /// Ends the commands that the instance waits for. Returns whether there was any.
    pub(super) fn kill_jobs(&mut self, run: RunId) -> bool {
        self.kill_jobs_where(|job| {
            job.run == run
                && matches!(
                    job.purpose,
                    Purpose::Stop | Purpose::Hook(Hook::Starting, _)
                )
        })
    }

    /// Ends the checks of an instance that has ended.
    pub(super) fn cancel_checks(&mut self, run: RunId) {
        self.kill_jobs_where(|job| job.run == run && job.purpose.is_quiet());
    }

    pub(super) fn kill_jobs_where(&mut self, is_meant: impl Fn(&Job) -> bool) -> bool {
        let tags: Vec<Tag> = self
            .jobs
            .iter()
            .filter(|(_, job)| is_meant(job) && !job.done)
            .map(|(_, job)| job.tag)
            .collect();
        self.family
            .tree(tags.iter().copied())
            .signal(Signal::SIGKILL);
        !tags.is_empty()
    }
}
