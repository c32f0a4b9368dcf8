//! Lets the fleet decide between apps, carries its rulings out and says why, and supplies the
//! weights and readings that it decides by.

use std::time::{Duration, Instant};

use log::Level;

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::policy::{Event, Limit, Machine, News, Obstacle, Ruling, Verdict};
use crate::process::machine;
use crate::protocol::Lane;

const WEIGHING_PERIOD: Duration = Duration::from_secs(1);
/// Weighing all apps takes at most one part in this many of the loop's time.
const WEIGHING_SHARE: u32 = 50;

impl Supervisor {
    /// Returns whether there was a ruling.
    pub(super) fn arbitrate(&mut self) -> bool {
        let now = Instant::now();
        if !self.fleet.is_due(now) {
            return false;
        }
        let reading = self.fleet.wants_reading(now).then(|| Machine {
            free_memory: machine::free_memory().unwrap_or(u64::MAX),
            load: machine::load().unwrap_or(0.0),
        });
        let rulings = self.fleet.decide(now, reading);
        self.reactor.set_timer(Source::Fleet, self.fleet.deadline());
        rulings.iter().for_each(|&ruling| self.enforce(ruling));
        !rulings.is_empty()
    }

    fn enforce(&mut self, ruling: Ruling) {
        let (id, verdict) = match ruling {
            Ruling::Start(id) => (id, Verdict::Start),
            Ruling::Wait(id, obstacle) => {
                let level = if obstacle == Obstacle::MaxStarting {
                    Level::Debug
                } else {
                    Level::Info
                };
                return self.note(
                    id,
                    level,
                    format_args!("waiting for {}", self.awaited(id, obstacle)),
                );
            }
            Ruling::Refuse(id, obstacle) => {
                let error = format!(
                    "gave up waiting for {}, so its clients get the fallback",
                    self.awaited(id, obstacle)
                );
                self.cancel_starts(Some(id), &error);
                self.complain(id, Level::Warn, error);
                (id, Verdict::Refuse)
            }
            Ruling::Yield { app, limit, to } => {
                let for_whom = to.map_or(String::new(), |to| {
                    format!(" for {}", self.apps[to].app.name)
                });
                self.histories[app]
                    .set_gave_way(format!("to make room{for_whom} ({})", key(limit)));
                (app, Verdict::Yield)
            }
            Ruling::EndTurn { app, to } => {
                let (name, group) = (&self.apps[to].app.name, self.group(app));
                let why = format!("to pass {group} on to {name}");
                self.histories[app].set_gave_way(why);
                (app, Verdict::EndTurn)
            }
            Ruling::KeepTurn(id) => (id, Verdict::KeepTurn),
            Ruling::Evict(id) => (id, Verdict::Evict),
            Ruling::FreshLease(id) => (id, Verdict::FreshLease),
            Ruling::Hold { missed, watched } => {
                return self.proclaim(Level::Error, &format!(
                    "self-preservation is on: {missed} of {watched} watched apps have missed their health check, \
                     so the fault is probably not theirs and none is evicted"
                ));
            }
            Ruling::Release { recovered: true } => {
                return self.proclaim(
                    Level::Warn,
                    "self-preservation is off: health checks pass again",
                );
            }
            Ruling::Release { recovered: false } => {
                return self.proclaim(
                    Level::Warn,
                    "self-preservation is off: maxHold has passed, so evictions go on",
                );
            }
        };
        self.post(id, Event::Verdict(verdict));
    }

    /// Says it in the log of every app that it concerns.
    fn proclaim(&self, level: Level, message: &str) {
        log::log!(level, "{message}");
        for &id in self
            .awake
            .iter()
            .filter(|&&id| self.apps[id].app.settings.health.is_some())
        {
            self.note(id, level, format_args!("{message}"));
        }
    }

    fn group(&self, id: AppId) -> &str {
        self.apps[id]
            .app
            .settings
            .exclusive
            .as_deref()
            .unwrap_or_default()
    }

    /// Such as "gpu, held by llama".
    pub(super) fn awaited(&self, id: AppId, obstacle: Obstacle) -> String {
        match obstacle {
            Obstacle::MaxStarting => "its turn to start (maxStarting)".to_owned(),
            Obstacle::Limit(limit) => format!("room ({})", key(limit)),
            Obstacle::Holder(holder) => {
                let holder = self
                    .apps
                    .get(holder)
                    .map_or("another app", |holder| &holder.app.name);
                format!("{}, held by {holder}", self.group(id))
            }
        }
    }

    /// Has the app's memory measured from now on, if a limit needs it.
    pub(super) fn schedule_weighing(&mut self, id: AppId) {
        let is_needed =
            self.apps[id].app.settings.max_memory.is_some() || self.fleet.limits.memory.is_some();
        if is_needed && self.awake.contains(&id) {
            self.reactor
                .set_timer_within(Source::Scales(id), WEIGHING_PERIOD / 4);
        }
    }

    pub(super) fn on_scales(&mut self, id: AppId) {
        let began = Instant::now();
        let Some(entry) = self.apps.get(id) else {
            return;
        };
        // What is frozen does not grow.
        let is_needed =
            entry.app.settings.max_memory.is_some() || self.fleet.limits.memory.is_some();
        let goes_on = is_needed && entry.all_runs().any(|run| !run.frozen);
        for lane in Lane::BOTH {
            let bytes = self.tree(id, lane).memory();
            self.report(id, lane, News::Weighed { bytes });
        }
        if goes_on {
            let fair = began.elapsed() * WEIGHING_SHARE * self.awake.len() as u32;
            self.reactor
                .set_timer_in(Source::Scales(id), WEIGHING_PERIOD.max(fair));
        }
    }
}

fn key(limit: Limit) -> &'static str {
    match limit {
        Limit::MaxRunning => "maxRunning",
        Limit::Memory => "memory",
        Limit::MinFreeMemory => "minFreeMemory",
        Limit::MaxLoad => "maxLoad",
    }
}
