//! Carries out what an app's policy decides: one effect for each action.

use log::Level;

use super::app::ManagedApp;
use super::conns::relay::{ACCEPTS_PER_TURN, refuse_queue, relay_queue};
use super::conns::table::Connections;
use super::context::Context;
use super::events::Milestone;
use super::ids::InstanceId;
use super::instance::jobs::{FinishedJob, JobSpec, Jobs, Purpose};
use super::instance::{Instance, messages};
use super::reactor::Io;
use super::wakes;
use crate::config::{Handoff, Hook, human};
use crate::policy::{AcceptLimit, Action, Event, InstanceEvent, LogEvent};
use crate::protocol::{Count, Lane, StopReason};

/// While an instance has the lane, the policy does not ask again.
const WHOLE_QUEUE: usize = 4096;

/// One app, and all that an effect on it may touch.
pub struct Effects<'a> {
    pub app: &'a mut ManagedApp,
    pub jobs: &'a mut Jobs,
    pub conns: &'a mut Connections,
    pub cx: &'a mut Context,
    /// For an instance that is started now.
    pub next_serial: u64,
}

impl Effects<'_> {
    pub fn carry_out(&mut self, action: Action) {
        let Effects {
            app,
            jobs,
            conns,
            cx,
            ..
        } = self;
        let uses_paths = matches!(
            action,
            Action::Steer(..)
                | Action::Start(_)
                | Action::StartAside(_)
                | Action::Probe(_)
                | Action::Relay(_)
        );
        if uses_paths && cx.state_dir.needs_repair() {
            app.repair_paths(cx);
        }
        // The policy has an instance on a lane for as long as there is one here.
        macro_rules! on {
            ($lane:expr, $instance:ident => $effect:expr) => {
                if let Some($instance) = &mut app.instances[$lane] {
                    $effect
                }
            };
        }
        match action {
            Action::Observe(_) => unreachable!("the loop does the looking"),
            Action::Steer(lane, share) => {
                let is_new = app
                    .bound
                    .listeners
                    .iter()
                    .any(|it| it.socket(lane).is_none());
                app.each_listener("steer clients", cx, |it| it.steer(lane, share));
                if is_new {
                    app.watch_lane(lane, cx);
                }
            }
            Action::Seal => app.each_listener("turn new clients away", cx, |it| {
                match it.has_next_owner() {
                    true => Ok(()),
                    false => it.seal(),
                }
            }),
            Action::Start(lane) => self.start(lane),
            Action::StartAside(lane) => {
                app.each_listener("open a third listener", cx, |it| it.open_aside(lane));
                self.start(lane);
            }
            Action::Move(lane) => {
                on!(lane, it => if let Err(error) = it.begin_move(&app.bound, cx) {
                    let id = it.id();
                    self.on_moved(id, Err(error.into()));
                })
            }
            Action::Probe(lane) => on!(lane, it => it.check_readiness(&mut app.bound, jobs, cx)),
            Action::Admit(lane, gate) => on!(lane, it => {
                it.gate().into_iter().for_each(|old| *old = gate);
                it.accept_clients(lane, &mut app.bound, conns, cx);
            }),
            Action::Refuse { lane, address } => self.refuse(lane, address),
            Action::Relay(lane) if app.bound.settings().handoff.zso_accepts() => {
                on!(!lane, it => it.accept_clients(lane, &mut app.bound, conns, cx))
            }
            Action::Relay(lane) => {
                for address in self.addresses(lane, None) {
                    relay_queue(&mut self.app.bound, lane, address, self.conns, self.cx);
                }
            }
            Action::Suspend(lane) => on!(lane, it => it.suspend(cx)),
            Action::Freeze(lane) => on!(lane, it => {
                it.freeze(cx);
                app.watch_lane(lane, cx);
            }),
            Action::Resume(lane) => on!(lane, it => if it.resume(cx) {
                app.watch_lane(lane, cx);
            }),
            Action::Hibernate(lane) => on!(lane, it => it.hibernate(&app.bound, cx)),
            Action::Restore(lane) => on!(lane, it => it.restore()),
            Action::Signal(lane) => on!(lane, it => it.signal(&mut app.bound, jobs, conns, cx)),
            Action::Remind(lane) => on!(lane, it => it.repeat_signal(&app.bound, cx)),
            Action::Kill(lane) => on!(lane, it => it.kill(&mut app.bound, jobs, conns, cx)),
            Action::CheckHealth(lane) => on!(lane, it => it.check_health(&mut app.bound, jobs, cx)),
            Action::AskBusy(lane) => on!(lane, it => it.ask_busy(&app.bound, jobs, cx)),
            Action::Hook(lane, hook, reason) => self.run_hook(lane, hook, reason),
            Action::Log(lane, notice) => self.report(lane, notice),
        }
    }

    fn start(&mut self, lane: Lane) {
        let Effects { app, jobs, cx, .. } = self;
        app.each_listener("open a second listener", cx, |it| it.open(lane));
        let id = InstanceId {
            app: app.id(),
            serial: self.next_serial,
        };
        app.instances[lane] = Some(Box::new(Instance::start(
            id,
            lane,
            &mut app.bound,
            jobs,
            cx,
        )));
        app.watch_lane(lane, cx);
        cx.arrivals.end_batch(&mut cx.reactor);
    }

    /// Takes the lane back from an instance that has ended.
    fn end(&mut self, lane: Lane, reason: StopReason, clients: u64) {
        let Effects { app, jobs, cx, .. } = self;
        wakes::end(&app.bound, cx);
        if let Some(instance) = app.instances[lane].take() {
            instance.learn_habits(&mut app.bound, cx);
            instance.end(jobs, cx);
        }
        cx.reactor.set_timer(Io::Lane(app.id(), lane), None);
        if !app.is_awake() {
            cx.reactor.set_timer(Io::Probe(app.id()), None);
        }
        app.each_listener("listen again", cx, |it| it.revive(lane));
        app.watch_lane(lane, cx);

        let stats = cx.stats.get_mut(app.id());
        stats.counters.add(Count::Stops(reason), 1);
        stats.gave_way.take_if(|_| reason != StopReason::Pressure);
        if let Some(line) = messages::ended(
            reason,
            clients,
            stats.gave_way.as_deref(),
            app.bound.settings(),
        ) {
            app.bound.log(Level::Info, line, cx);
        }
        cx.events.announce(Milestone::Ended(app.id()));
    }

    /// One address or all, but for those whose clients on the lane are for the next owner.
    fn addresses(&self, lane: Lane, one: Option<usize>) -> Vec<usize> {
        let all = 0..self.app.bound.listeners.len();
        let meant = all.filter(|&address| one.is_none_or(|one| one == address));
        meant
            .filter(|&address| !self.app.is_held_over(lane, address))
            .collect()
    }

    fn refuse(&mut self, lane: Lane, address: Option<usize>) {
        let most = self.app.instances[lane]
            .as_ref()
            .map_or(ACCEPTS_PER_TURN, |_| WHOLE_QUEUE);
        for address in self.addresses(lane, address) {
            refuse_queue(
                &mut self.app.bound,
                lane,
                address,
                most,
                self.conns,
                self.cx,
            );
        }
    }

    fn run_hook(&mut self, lane: Lane, hook: Hook, reason: Option<StopReason>) {
        let Effects { app, jobs, cx, .. } = self;
        let Some(command) = app.bound.settings().hook(hook) else {
            return;
        };
        let instance = app.instances[lane].as_ref().map(|it| it.handle());
        let spec = JobSpec {
            app: app.id(),
            instance: instance.map(|it| it.id),
            pid: instance.and_then(|it| it.pid(cx)),
            purpose: Purpose::Hook(hook, reason),
            command: command.clone(),
        };
        jobs.start(spec, &app.bound, cx);
    }

    /// Tells the log, the statistics and whoever waits.
    fn report(&mut self, lane: Lane, notice: LogEvent) {
        let Effects { app, cx, .. } = self;
        let (has_sibling, bound) = (app.instances[!lane].is_some(), &app.bound);
        let (id, settings) = (bound.id, bound.settings());
        match (notice, &mut app.instances[lane]) {
            (LogEvent::Ready { after }, Some(instance)) => {
                let pid = instance.handle().with_pid(cx);
                instance.habits.was_ready = true;
                cx.stats.clear_suspicion(id);
                // Under `connection` each process has its own line.
                if settings.handoff != Handoff::Connection {
                    cx.stats.get_mut(id).counters.add_start_time(after);
                    let ready = format!("{pid}, ready in {}", human(after));
                    match has_sibling {
                        true => bound.log(Level::Info, format!("started a replacement{ready}"), cx),
                        false => wakes::log(bound, format!("woke{ready}"), cx),
                    }
                }
                if has_sibling && !settings.graceful {
                    cx.events.announce(Milestone::Overlapping(id, !lane));
                }
                (cx.events).announce(Milestone::Started(
                    instance.id(),
                    Ok(format!("running{pid}")),
                ));
            }
            (LogEvent::Failed(failure), Some(instance)) => {
                let lines = instance.last_lines(cx);
                let error = messages::failed(failure, instance.evidence(), settings);
                let quoted = lines.iter().map(|line| format!("\n  | {line}"));
                let told = Err(quoted.fold(error.clone(), |text, line| text + &line));
                bound.set_error(Level::Error, error, cx).last_lines = lines;
                cx.events.announce(Milestone::Started(instance.id(), told));
            }
            (LogEvent::Killed, Some(instance)) => {
                let lines = instance.last_lines(cx);
                bound
                    .set_error(Level::Warn, messages::killed(settings), cx)
                    .last_lines = lines;
            }
            (
                LogEvent::Hibernated {
                    bytes,
                    after,
                    gave_way,
                },
                Some(instance),
            ) => {
                let why = cx.stats.get_mut(id).gave_way.take().filter(|_| gave_way);
                bound.log(
                    Level::Info,
                    messages::hibernated(bytes, after, why.as_deref()),
                    cx,
                );
                let outcome = format!("hibernated{}", instance.handle().with_pid(cx));
                (cx.events).announce(Milestone::Hibernated(instance.id(), Ok(outcome)));
            }
            (
                LogEvent::Ready { .. }
                | LogEvent::Failed(_)
                | LogEvent::Killed
                | LogEvent::Hibernated { .. },
                None,
            ) => {}
            (LogEvent::Frozen, _) => bound.log(Level::Info, "frozen until its next client", cx),
            (LogEvent::Thawed, _) => wakes::log(bound, "thawed".to_owned(), cx),
            (LogEvent::Restored { after, to_stop }, _) => {
                let line = match to_stop {
                    true => format!("got its memory back in {}, to stop", human(after)),
                    false => format!("woke from hibernation in {}", human(after)),
                };
                wakes::log(bound, line, cx)
            }
            (LogEvent::Unserved { address }, _) => {
                let error = messages::unserved(&bound.listeners[address].address(), settings);
                bound.set_error(Level::Warn, error, cx);
            }
            (LogEvent::Overdue { connections }, _) => {
                let line = messages::overdue(connections);
                bound.log(Level::Warn, &line, cx);
                cx.events.announce(Milestone::Warning(id, line));
            }
            (LogEvent::Cut(cut), _) => {
                bound.count(Count::Cut, (cut.unfinished + cut.silent) as i64, cx);
                bound.set_error(Level::Warn, messages::cut(cut), cx);
                cx.events
                    .announce(Milestone::Warning(id, messages::cut(cut)));
            }
            (LogEvent::BreakerOpened { cause, cooldown }, _) => {
                bound.log(Level::Error, messages::breaker_opened(cause, cooldown), cx)
            }
            (LogEvent::BreakerClosed, _) => {
                bound.log(Level::Info, "passed its trial; the breaker is closed", cx)
            }
            (LogEvent::Ended { reason, clients }, _) => self.end(lane, reason, clients),
        }
    }

    /// A client has joined a queue where no app is accepting, or an app has shut its lane down.
    pub fn on_lane(&mut self, lane: Lane) {
        let Effects { app, conns, cx, .. } = self;
        let is_shut =
            app.is_accepting(lane) && app.bound.listeners.iter().any(|it| it.is_shut(lane));
        let gate = app.instances[lane]
            .as_mut()
            .and_then(|it| it.gate().copied());
        if is_shut {
            cx.events.report(app.id(), lane, InstanceEvent::Shut);
        } else if gate != Some(AcceptLimit::Open) {
            cx.events.post(app.id(), Event::Tick);
        }
        if let (Some(instance), Some(_)) = (&mut app.instances[lane], gate) {
            instance.accept_clients(lane, &mut app.bound, conns, cx);
        }
    }

    pub fn on_moved(&mut self, id: InstanceId, result: anyhow::Result<()>) {
        let Effects { app, cx, .. } = self;
        cx.events.post(id.app, Event::Moved(result.is_ok()));
        if let Err(cause) = result {
            let error = format!("cannot move it to its waiting clients: {cause:#}");
            return app.bound.set_error_once(Level::Warn, error, cx);
        }
        app.bound
            .log(Level::Debug, "moved to its waiting clients", cx);
        if let Some((instance, bound)) = app.instance_mut(id)
            && instance.end_move(bound)
        {
            (bound.listeners.iter()).for_each(|it| it.reset_options(!instance.lane()));
            let clients = bound.announced(instance.lane());
            instance
                .handle()
                .report(InstanceEvent::Arrived { clients }, cx);
            app.instances.0.swap(0, 1);
        }
        app.each_listener("enforce allowFrom", cx, |it| it.set_traps());
        app.watch_lanes(cx);
    }

    pub fn on_job_end(&mut self, job: FinishedJob) {
        let Effects {
            app,
            jobs,
            conns,
            cx,
            ..
        } = self;
        let what = match job.spec.purpose {
            Purpose::Hook(Hook::Starting, _) | Purpose::Busy | Purpose::Check(_) => None,
            Purpose::Hook(hook, _) => Some(format!("the {} hook", hook.name())),
            Purpose::Stop => Some("stopCommand".to_owned()),
        };
        if let (Some(what), Err(cause)) = (what, &job.result) {
            (app.bound).set_error_once(Level::Warn, format!("{what} failed: {cause}"), cx);
        }
        if let Purpose::Hook(Hook::Stopped, _) = job.spec.purpose {
            cx.events.post(app.id(), Event::Cleaned);
        } else if let Some((instance, bound)) =
            job.spec.instance.and_then(|id| app.instance_mut(id))
        {
            instance.on_job_end(job, bound, jobs, conns, cx);
        }
    }
}
