//! Suspends, signals and reaps an instance's processes, and finds when it has ended.
//! `policy/instance/leaving.rs` says when.

use super::habits::Sign;
use super::jobs::{JobSpec, Jobs, Purpose};
use super::signals::StopSignals;
use super::{Delivery, Instance, StopStage};
use crate::config::{Handoff, Hook};
use crate::policy::InstanceEvent;
use crate::process::ChildExit;
use crate::supervisor::conns::relay::pass_on;
use crate::supervisor::conns::table::Connections;
use crate::supervisor::context::Context;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::supervisor::sockets::self_connections::SelfConnections;

impl Instance {
    /// Reports whether every process has stopped. They are listed after that check, so none
    /// can have been forked unseen. Where zso accepts, it has only to stop doing so.
    pub fn suspend(&mut self, cx: &mut Context) {
        self.dormancy.finish_thaw();
        let mut all = true;
        if self.is_direct() {
            let has_stopped = self.stop.suspended.is_suspended();
            let tree = match has_stopped && !self.stop.suspended.is_empty() {
                true => self.tree(cx),
                false => self.known_tree(cx),
            };
            all = has_stopped && tree == self.stop.suspended;
            if !all {
                tree.suspend();
                self.stop.suspended = tree;
                cx.processes.expect_suspension(self.id().app);
            }
        }
        self.handle.report(InstanceEvent::Suspended { all }, cx);
    }

    /// Runs `stopCommand` or sends the stop signal: the first time to zso's own children, and
    /// then to every process that has not had it.
    pub fn signal(
        &mut self,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        let (settings, stage) = (app.config.settings.clone(), self.stop.stage);
        if stage == StopStage::NotAsked && self.is_direct() {
            self.stop.self_connections = SelfConnections::watch(app, &cx.diag);
        }
        match (&settings.stop_command, stage) {
            _ if self.origin.fingerprint.is_none() => {
                self.stop.stage = StopStage::Asked;
                if !self.cancel_jobs(jobs, cx) {
                    self.report_if_gone(true, app, conns, cx);
                }
            }
            (Some(command), StopStage::NotAsked) => {
                self.stop.stage = StopStage::Asking;
                // The command may have to talk to the app.
                self.resume(cx);
                jobs.start(
                    JobSpec::of(self.handle, Purpose::Stop, command, cx),
                    app,
                    cx,
                );
            }
            (Some(_), StopStage::Asking) => {}
            (Some(_) | None, _) => {
                let tree = match self.stop.suspended.is_empty() {
                    true => self.tree(cx),
                    false => self.known_tree(cx),
                };
                let roots = cx.processes.tracker.roots(self.tags());
                let first = match stage {
                    StopStage::NotAsked => roots.clone(),
                    StopStage::Asking | StopStage::Asked => tree.clone(),
                };
                match &mut self.stop.signals {
                    Some(signals) => signals.signal_the_rest(&tree, &roots, settings.stop_signal),
                    none => *none = Some(StopSignals::begin(first, &tree, settings.stop_signal)),
                }
                self.stop.stage = StopStage::Asked;
                self.report_if_gone(true, app, conns, cx);
            }
        }
    }

    pub(super) fn on_stop_command(
        &mut self,
        succeeded: bool,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        self.stop.stage = StopStage::Asked;
        // The signal is for an app that the command could not stop, and for what its first
        // process has left behind.
        if !succeeded || self.stop.exit.is_some() && !app.settings().is_external() {
            self.signal(app, jobs, conns, cx);
        } else {
            self.report_if_gone(true, app, conns, cx);
        }
    }

    pub fn repeat_signal(&mut self, app: &BoundApp, cx: &mut Context) {
        let tree = self.tree(cx);
        if let Some(signals) = &mut self.stop.signals {
            signals.repeat(&tree, app.settings().stop_signal);
        }
    }

    pub fn kill(
        &mut self,
        app: &mut BoundApp,
        jobs: &mut Jobs,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        let tree = self.tree(cx);
        self.stop.killer.kill(&tree);
        self.dormancy.discard();
        if self.stop.stage == StopStage::NotAsked {
            self.stop.stage = StopStage::Asked;
        }
        self.cancel_jobs(jobs, cx);
        self.report_if_gone(false, app, conns, cx);
    }

    /// Ends the commands that it waits for. Returns whether there was any.
    fn cancel_jobs(&self, jobs: &mut Jobs, cx: &mut Context) -> bool {
        let is_awaited =
            |purpose| matches!(purpose, Purpose::Stop | Purpose::Hook(Hook::Starting, _));
        jobs.cancel(
            |job| job.instance == Some(self.id()) && is_awaited(job.purpose),
            cx,
        )
    }

    pub fn on_exit(
        &mut self,
        death: ChildExit,
        app: &mut BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        if let Delivery::PerConnection(spawner, ..) = &mut self.delivery {
            spawner.on_exit(death, app, conns, cx);
            return self.accept_clients(self.lane(), app, conns, cx);
        }
        // What it said just before its end still counts.
        self.on_notify(app, cx);
        if death.gone {
            self.restart_if_it_dialled(Sign::GaveUp, app, cx);
        }
        // While the daemon that an app has left lives, its other processes may end as they like.
        let clean = death.exit.is_success() || !death.first && !death.gone;
        if (self.stop.exit.as_ref()).is_none_or(|exit| exit.is_success() && !clean) {
            self.stop.exit = Some(death.exit);
        }
        self.handle.tag.take_if(|_| death.gone);
        // Behind a proxy, the upstream shows whether what a command has left behind serves.
        let is_news = !clean
            || app.settings().handoff != Handoff::Proxy
            || self.stop.stage != StopStage::NotAsked;
        if !self.report_if_gone(clean, app, conns, cx) && is_news {
            self.handle
                .report(InstanceEvent::Exited { clean, gone: false }, cx);
        }
    }

    /// Tells the policy if no process is left, and no `stopCommand` has yet to run or end.
    pub(super) fn report_if_gone(
        &mut self,
        clean: bool,
        app: &mut BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) -> bool {
        let may_live_on = match self.stop.stage {
            StopStage::NotAsked => {
                app.settings().is_external() && self.origin.fingerprint.is_some()
            }
            StopStage::Asking => true,
            StopStage::Asked => false,
        };
        if may_live_on || !self.tags().is_empty() {
            return false;
        }
        if let Some(own) = self.stop.self_connections.take() {
            let was_own = |pid| self.stop.signals.iter().any(|it| it.has_seen(pid));
            for (address, client) in own.discard(app, was_own, cx) {
                pass_on(
                    client,
                    app,
                    app.listeners[address].front(),
                    address,
                    conns,
                    cx,
                );
            }
        }
        self.handle
            .report(InstanceEvent::Exited { clean, gone: true }, cx);
        true
    }

    /// With another instance beside it, whoever is in the queues will be accepted by that.
    pub fn watch_self_connections(
        &mut self,
        has_sibling: bool,
        app: &mut BoundApp,
        cx: &mut Context,
    ) {
        let own = self.stop.self_connections.take().filter(|_| !has_sibling);
        let tree = || cx.processes.tracker.tree(self.handle.tag);
        self.stop.self_connections = own.and_then(|own| own.update(app, tree, &cx.diag));
    }

    /// Lets go of what would outlive it.
    pub fn end(mut self, jobs: &mut Jobs, cx: &mut Context) {
        self.output.flush(cx);
        jobs.on_instance_end(self.id(), cx);
    }
}
