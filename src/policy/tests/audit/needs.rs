//! A needed app runs while an app that needs it does, and is never stopped to make room for one.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::Audit;
use crate::config::Handoff;
use crate::policy::needs::Wakefulness;
use crate::policy::tests::site::Site;
use crate::policy::{BlockedBy, Event, Fleet, FleetDecision};
use crate::protocol::{AppState, BreakerState, Command};

/// The rest between two starts that no client asks for.
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Clone, Copy)]
pub struct NeedRecord {
    /// A user has told it to stop or hibernate, and it has not been started since.
    is_dismissed: bool,
    /// For how long it has had no process though it was needed.
    absence: Duration,
}

impl NeedRecord {
    pub fn on_event(&mut self, event: &Event) {
        self.is_dismissed |= matches!(
            event,
            Event::Command(Command::Sleep { .. } | Command::Stop { .. } | Command::Hibernate)
                | Event::Shutdown(_)
                | Event::WindDown(_)
        );
    }

    pub fn on_start(&mut self, site: &Site, now: Instant) {
        self.absence = Duration::ZERO;
        // One that is shutting down is started for its last clients.
        self.is_dismissed &= site.app.weight(now, &site.settings).is_none();
    }
}

fn is_serving(site: &Site) -> bool {
    matches!(site.state(), AppState::Starting | AppState::Running) && site.is_awake()
}

impl Audit {
    /// Before `span` passes, in which nothing happens.
    pub fn judge_needs(&mut self, sites: &[Site], fleet: &Fleet<usize>, span: Range<Instant>) {
        for (app, site) in sites.iter().enumerate() {
            let dependents =
                (0..sites.len()).filter(|&it| fleet.needs.needed_by(it).contains(&app));
            let dependents = Vec::from_iter(dependents.map(|it| &sites[it]));
            let is_needed = dependents.iter().any(|it| is_serving(it));
            let is_frozen =
                site.processes.0.iter().flatten().any(|it| it.frozen) && !site.app.is_hibernating();
            self.forbid(
                app,
                is_needed && is_frozen && !self.needs[app].is_dismissed,
                "it stood still while needed",
            );
            let is_limited = fleet.blocked_by(app).is_some_and(|it| match it {
                BlockedBy::Holder(_) => false,
                // A user has hibernated it and now stops it. A client would bring it back at once.
                BlockedBy::Stops => !self.needs[app].is_dismissed,
                _ => true,
            });
            self.forbid(
                app,
                is_needed && is_limited,
                "it waited for room while needed",
            );

            let record = &mut self.needs[app];
            let is_missed = dependents
                .iter()
                .any(|it| is_serving(it) && it.app.demand().0.wakefulness == Wakefulness::Awake);
            let is_excused = record.is_dismissed
                || site.is_cleaning()
                || site.settings.handoff == Handoff::Connection
                || site.app.breaker() != BreakerState::Closed
                || fleet.blocked_by(app).is_some();
            record.absence =
                match is_missed && (!site.is_awake() || site.app.is_on_disk()) && !is_excused {
                    true => record.absence + (span.end - span.start),
                    false => Duration::ZERO,
                };
            let is_absent = record.absence > LONGEST_ABSENCE;
            self.forbid(app, is_absent, "it slept while needed");
        }
    }

    pub fn judge_decision(
        &mut self,
        sites: &[Site],
        fleet: &Fleet<usize>,
        decision: FleetDecision<usize>,
    ) {
        if let FleetDecision::Yield { app, to, .. } = decision {
            let is_in_use = |&it: &usize| {
                Some(it) == to || sites[it].is_awake() && !sites[it].app.is_hibernating()
            };
            let mut in_use = (0..sites.len()).filter(is_in_use);
            let is_needed = in_use.any(|it| fleet.needs.needed_by(it).contains(&app));
            self.forbid(app, is_needed, "it was asked for its room while needed");
        }
    }
}
