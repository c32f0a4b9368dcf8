//! Suspends, signals and reaps an instance's processes, and finds when it has ended.

use std::mem::take;

use nix::sys::signal::Signal;

use super::entry::Stop;
use super::jobs::Purpose;
use super::reactor::AppId;
use super::{Owner, Supervisor};
use crate::config::Handoff;
use crate::policy::{Event, News};
use crate::process::{Death, Tree};
use crate::protocol::Lane;

impl Supervisor {
    pub(super) fn tree(&mut self, id: AppId, lane: Lane) -> Tree {
        self.family
            .tree(self.apps[id].runs[lane].iter().flat_map(|run| run.tags()))
    }

    /// Returns whether every process has stopped. They are listed after that check, so none
    /// can have been forked unseen.
    pub(super) fn suspend(&mut self, id: AppId, lane: Lane) -> bool {
        let Some(run) = &self.apps[id].runs[lane] else {
            return true;
        };
        // Where zso accepts, it has only to stop doing so.
        if run.desk.is_some() {
            return true;
        }
        let stopped = run.suspended.is_suspended();
        let tree = self.tree(id, lane);
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return true;
        };
        let all = stopped && tree == run.suspended;
        if !all {
            tree.suspend();
            run.suspended = tree;
            self.suspending.insert(id);
        }
        all
    }

    pub(super) fn freeze(&mut self, id: AppId, lane: Lane) {
        let tree = self.tree(id, lane);
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        tree.suspend();
        (run.suspended, run.frozen) = (tree, true);
        self.attend_or_warn(id, lane);
        self.note(
            id,
            log::Level::Info,
            format_args!("frozen until its next client"),
        );
    }

    pub(super) fn resume(&mut self, id: AppId, lane: Lane) {
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        take(&mut run.suspended).resume();
        if take(&mut run.frozen) {
            self.attend_or_warn(id, lane);
            self.schedule_weighing(id);
            self.note(id, log::Level::Info, format_args!("thawed"));
        }
    }

    pub(super) fn signal(&mut self, id: AppId, lane: Lane) {
        let settings = self.apps[id].app.settings.clone();
        let (tree, is_awaited) = (self.tree(id, lane), self.queued(id) > 0);
        let roots = self
            .family
            .roots(self.apps[id].runs[lane].iter().flat_map(|run| run.tags()));
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        let (run_id, stop) = (run.id, run.stop);
        run.ghosts.take_if(|_| is_awaited && stop == Stop::NotAsked);
        match &settings.stop_command {
            _ if !run.spawned => {
                run.stop = Stop::Asked;
                if !self.kill_jobs(run_id) {
                    self.report_if_gone(id, lane, true);
                }
            }
            Some(command) if stop == Stop::NotAsked => {
                run.stop = Stop::Asking;
                // The command may have to talk to the app.
                take(&mut run.suspended).resume();
                self.start_job(run_id, Purpose::Stop, command);
            }
            Some(_) if stop == Stop::Asking => {}
            Some(_) | None => {
                // A parent that passes the signal on gets the chance to. A worker that had it from
                // zso as well could be killed by the second as it exits.
                let fresh = if stop == Stop::NotAsked {
                    roots
                } else {
                    tree.without(&run.signalled)
                };
                if stop == Stop::NotAsked {
                    run.was_booting = !tree.booting().is_empty();
                    run.unsignalled = tree.without(&fresh);
                }
                fresh.signal(settings.stop_signal);
                tree.resume();
                run.signalled.extend(fresh);
                run.stop = Stop::Asked;
                self.report_if_gone(id, lane, true);
            }
        }
    }

    /// Signals the processes that have not ended on their parent's word. An app that was forking
    /// workers goes on for a moment, and those can miss a signal, so they get it each time.
    pub(super) fn remind(&mut self, id: AppId, lane: Lane) {
        let tree = self.tree(id, lane);
        let entry = &mut self.apps[id];
        let Some(run) = &mut entry.runs[lane] else {
            return;
        };
        let left = tree.among(&run.unsignalled).without(&run.signalled);
        // One that is running may be exiting already, and is left until the next time.
        let mut due = if std::mem::replace(&mut run.reminded, true) {
            left
        } else {
            left.sleeping()
        };
        if run.was_booting {
            due.extend(tree.booting().sleeping().without(&due));
        }
        due.signal(entry.app.settings.stop_signal);
        run.signalled.extend(due);
    }

    pub(super) fn kill(&mut self, id: AppId, lane: Lane) {
        self.tree(id, lane).signal(Signal::SIGKILL);
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        let run_id = run.id;
        if run.stop == Stop::NotAsked {
            run.stop = Stop::Asked;
        }
        self.kill_jobs(run_id);
        self.report_if_gone(id, lane, false);
    }

    /// A child has ended, or has stopped or gone on.
    pub(super) fn on_child_signal(&mut self) {
        for id in take(&mut self.suspending) {
            self.post(id, Event::Nudge);
        }
        for death in self.family.reap() {
            let owner = if death.gone {
                self.owners.remove(&death.tag)
            } else {
                self.owners.get(&death.tag).copied()
            };
            match owner {
                Some(Owner::Instance(id, lane)) => self.on_instance_death(id, lane, death),
                Some(Owner::Connection(id, lane)) => self.on_child_death(id, lane, death),
                Some(Owner::Job(index)) => self.on_job_death(index, death),
                None => {}
            }
        }
    }

    fn on_instance_death(&mut self, id: AppId, lane: Lane, death: Death) {
        // What it said just before its end still counts.
        self.on_notify(id, lane);
        let entry = &mut self.apps[id];
        let (settings, Some(run)) = (&entry.app.settings, &mut entry.runs[lane]) else {
            return;
        };
        // While the daemon that an app has left lives, its other processes may end as they like.
        let clean = death.exit.is_success() || !death.first && !death.gone;
        if run
            .exit
            .as_ref()
            .is_none_or(|exit| exit.is_success() && !clean)
        {
            run.exit = Some(death.exit);
        }
        run.tag = run.tag.filter(|_| !death.gone);
        // Behind a proxy, the upstream shows whether what a command has left behind serves.
        let is_news = !clean || settings.handoff != Handoff::Proxy || run.stop != Stop::NotAsked;
        if !self.report_if_gone(id, lane, clean) && is_news {
            self.report(id, lane, News::Exited { clean, gone: false });
        }
    }

    /// Tells the policy if no process is left, and no `stopCommand` has yet to run or end.
    pub(super) fn report_if_gone(&mut self, id: AppId, lane: Lane, clean: bool) -> bool {
        let entry = &self.apps[id];
        let gone = entry.runs[lane].as_ref().is_some_and(|run| {
            let may_live_elsewhere =
                entry.app.settings.is_external() && run.spawned && run.stop == Stop::NotAsked;
            run.tags().next().is_none() && run.stop != Stop::Asking && !may_live_elsewhere
        });
        if gone {
            self.drop_ghosts(id, lane);
            self.report(id, lane, News::Exited { clean, gone });
        }
        gone
    }
}
