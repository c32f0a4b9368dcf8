//! Learns which calls beside `bind` an app's instances have to send to zso. Each such call waits
//! for the loop, so an app that does not need that should not pay for it.
//!
//! A deleted path loses clients, so `unlink` is watched until an instance has run its course
//! without touching the path. An app that dials its address only fails to start, so `connect` is
//! watched once that has happened, and the start is made again.

use std::os::unix::process::ExitStatusExt;

use log::Level;

use super::{Instance, StopStage};
use crate::listen::FarEnd;
use crate::policy::InstanceEvent;
use crate::process::{Exit, Habits};
use crate::protocol::Lane;
use crate::supervisor::context::Context;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::supervisor::stats::Adoption;

#[derive(Default)]
pub struct HabitWatch {
    watched: Habits<bool>,
    /// The clients that were waiting before it could have dialled.
    clients_before: u32,
    pub was_ready: bool,
}

/// What an instance has done in place of binding its address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    /// It has bound port 0, as many runtimes do for reasons of their own.
    AnyPort,
    /// It has bound another address, or has ended.
    GaveUp,
}

impl HabitWatch {
    /// Returns what the filter of a new instance has to watch.
    pub fn begin(
        &mut self,
        fingerprint: Option<u64>,
        lane: Lane,
        app: &BoundApp,
        cx: &mut Context,
    ) -> Habits<bool> {
        let (known, of) = &mut cx.stats.get_mut(app.id).habits;
        let fingerprint = fingerprint.unwrap_or(0) as u32;
        if std::mem::replace(of, fingerprint) != fingerprint {
            known.deletes_path = None;
            // Under `overlap` the call would reach the old instance, and go unnoticed.
            known.dials_first.take_if(|dials| !*dials);
        }
        if app
            .listeners
            .iter()
            .filter(|it| it.take_was_deleted())
            .count()
            > 0
        {
            known.deletes_path.take_if(|deletes| !*deletes);
        }
        self.clients_before = app.announced(lane);
        self.watched = Habits {
            deletes_path: known.deletes_path.unwrap_or(true),
            dials_first: known.dials_first.unwrap_or(false),
        };
        self.watched
    }
}

impl Instance {
    /// Whether it has yet to serve, and one of the connections that wait looks like its own.
    fn has_dialled(&self, sign: Sign, app: &mut BoundApp, cx: &mut Context) -> bool {
        if self.habits.was_ready || self.habits.watched.dials_first || !self.binds.is_unbound() {
            return false;
        }
        let lane = self.lane();
        let waiting = app
            .listeners
            .iter_mut()
            .map(|it| it.waiting(lane, &cx.diag));
        let waiting: u32 = waiting.sum();
        if waiting <= self.habits.clients_before {
            return false;
        }
        let probes = app.queue_length(lane, &cx.diag).saturating_sub(waiting);
        let own: Vec<_> = (self.tree(cx).sockets().map(|it| FarEnd::Held(it.inode))).collect();
        let ends = app.listeners.iter().flat_map(|it| it.queued_ends(&cx.diag));
        let ends: Vec<FarEnd> = ends.collect();
        let closed = ends.iter().filter(|&&end| end == FarEnd::Closed).count();
        ends.iter().any(|end| own.contains(end)) || sign == Sign::GaveUp && closed > probes as usize
    }

    pub(super) fn restart_if_it_dialled(&self, sign: Sign, app: &mut BoundApp, cx: &mut Context) {
        let is_unknown = cx.stats.get(app.id).habits.0.dials_first.is_none();
        if is_unknown && self.stop.stage == StopStage::NotAsked && self.has_dialled(sign, app, cx) {
            cx.stats.get_mut(app.id).habits.0.dials_first = Some(true);
            let line = "seems to have dialled its own address and found it taken; \
                        starting it again, and that call will be refused";
            app.log(Level::Info, line, cx);
            self.handle.report(InstanceEvent::Misstarted, cx);
        }
    }

    /// For an instance that has ended.
    pub fn learn_habits(&self, app: &mut BoundApp, cx: &mut Context) {
        let adoption = &mut cx.stats.get_mut(app.id).adoption;
        *adoption = match self.binds.adoption() {
            Adoption::NoBind if *adoption == Adoption::Impossible => Adoption::Impossible,
            latest => latest,
        };
        let (
            Some(shown),
            HabitWatch {
                watched, was_ready, ..
            },
        ) = (self.binds.shown(), &self.habits)
        else {
            return;
        };
        let has_dialled = self.has_dialled(Sign::GaveUp, app, cx);
        let (known, of) = &mut cx.stats.get_mut(app.id).habits;
        if self.origin.fingerprint.map(|it| it as u32) != Some(*of) {
            return;
        }
        let stop_signal = app.settings().stop_signal as i32;
        let has_finished = *was_ready
            && matches!(&self.stop.exit, Some(exit @ Exit::Ran(status))
            if exit.is_success() || status.signal() == Some(stop_signal));
        if shown.deletes_path {
            known.deletes_path = Some(true);
        } else if watched.deletes_path && has_finished {
            known.deletes_path.get_or_insert(false);
        }
        if has_dialled {
            known.dials_first = Some(true);
        } else if watched.dials_first && *was_ready {
            known.dials_first = Some(shown.dials_first && !self.binds.is_unbound());
        }
    }
}
