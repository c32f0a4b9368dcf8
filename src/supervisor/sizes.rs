//! Measures each app now and then while it runs, so that its last size is known when it sleeps.
//! That needs no timer: it happens when the app is looked at anyway, and off the loop.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::app::ManagedApp;
use super::apps::Apps;
use super::budget::{CpuBudget, timed};
use super::context::{Context, Finished};
use super::ids::AppId;
use crate::config::Handoff;
use crate::process::Tree;
use crate::protocol::{AppState, Count};

/// A measurement holds a lock of the app's, which would delay its first reply.
const FIRST_DELAY: Duration = Duration::from_millis(20);
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Sizes {
    awake: BTreeMap<AppId, Schedule>,
    /// The roots of the trees that are next. One thread measures them all.
    due: BTreeMap<AppId, Tree>,
    is_measuring: bool,
    budget: CpuBudget,
}

struct Schedule {
    next_at: Instant,
    /// How many connections the app had had at its last measurement.
    connections: Option<u64>,
    is_draining: bool,
}

impl Sizes {
    /// For after each observation. `is_idle` is whether that has shown no client.
    pub fn consider(&mut self, app: &ManagedApp, is_idle: bool, cx: &mut Context) {
        let is_running = matches!(app.state(), AppState::Running | AppState::Draining)
            && !app.policy.is_stopping()
            && app.bound.settings().handoff != Handoff::Connection;
        let Some(instance) = app.main_instance().filter(|_| is_running) else {
            return;
        };
        let now = Instant::now();
        let schedule = self.awake.entry(app.id()).or_insert(Schedule {
            next_at: now + FIRST_DELAY,
            connections: None,
            is_draining: false,
        });
        let connections = Some(cx.stats.get(app.id()).counters.get(Count::Connections));
        let is_draining = app.state() == AppState::Draining;
        let was_draining = std::mem::replace(&mut schedule.is_draining, is_draining);
        // Its size now may be its last.
        let is_resting = !was_draining && (is_idle || is_draining);
        let is_due = now >= schedule.next_at || is_resting && schedule.connections != connections;
        if is_due && !self.budget.is_spent() {
            let period =
                (instance.origin().began.elapsed() / 2).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
            (schedule.next_at, schedule.connections) = (now + period, connections);
            (self.due).insert(app.id(), cx.processes.tracker.roots(instance.tags()));
            self.measure(cx);
        }
    }

    pub fn forget(&mut self, app: AppId) {
        self.awake.remove(&app);
    }

    fn measure(&mut self, cx: &mut Context) {
        if self.is_measuring || self.due.is_empty() {
            return;
        }
        self.is_measuring = true;
        let trees = std::mem::take(&mut self.due).into_iter();
        cx.worker.run(move || {
            let sizes = trees.map(|(id, roots)| (id, roots.with_descendants().memory()));
            let (sizes, took) = timed(|| sizes.collect());
            Finished::Sizes(sizes, took)
        });
    }

    pub fn on_measured(
        &mut self,
        sizes: &[(AppId, u64)],
        took: Duration,
        apps: &Apps,
        cx: &mut Context,
    ) {
        self.is_measuring = false;
        self.budget.spend(took);
        for (app, bytes) in sizes.iter().filter_map(|it| Some((apps.get(it.0)?, it.1))) {
            // Otherwise some of its memory may have gone while it was measured.
            let is_whole = app.state() == AppState::Running && bytes > 0;
            let history = &mut cx.stats.get_mut(app.id()).history;
            if is_whole || bytes > history.last_bytes() {
                history.set_last_bytes(bytes);
            }
        }
        self.measure(cx);
    }
}
