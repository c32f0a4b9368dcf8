//! Evicts an instance whose lease has run out, unless so many miss their renewal at once that
//! the fault is probably not theirs.

use std::time::Instant;

use super::FleetDecision;
use crate::config::SelfPreservation;
use crate::policy::after;
use crate::policy::lease::LeaseState;

#[derive(Debug, Default, Clone, Copy)]
pub enum Preservation {
    #[default]
    Off,
    Holding {
        since: Instant,
    },
    /// `maxHold` has passed. No new hold begins before this failure has ended.
    Spent,
}

impl Preservation {
    pub fn is_holding(self) -> bool {
        matches!(self, Preservation::Holding { .. })
    }

    /// Returns when the hold ends at the latest.
    pub fn decide<Id: Copy>(
        &mut self,
        watched: &[(Id, LeaseState)],
        now: Instant,
        settings: &SelfPreservation,
        decisions: &mut Vec<FleetDecision<Id>>,
    ) -> Option<Instant> {
        let at_least = |least| {
            watched
                .iter()
                .filter(move |&&(_, lease_state)| lease_state >= least)
                .map(|&(app, _)| app)
        };
        let missed = at_least(LeaseState::Missed).count();
        let renewing = (watched.len() - missed) as f64;
        let is_mass =
            settings.enabled && missed >= 2 && renewing < settings.threshold * watched.len() as f64;
        match (*self, is_mass) {
            (Preservation::Off, true) => {
                *self = Preservation::Holding { since: now };
                decisions.push(FleetDecision::Hold {
                    missed,
                    watched: watched.len(),
                });
                return after(now, settings.max_hold);
            }
            (Preservation::Holding { since }, true) => {
                let end = after(since, settings.max_hold);
                if end.is_none_or(|end| now < end) {
                    return end;
                }
                *self = Preservation::Spent;
                decisions.push(FleetDecision::Release { recovered: false });
            }
            (Preservation::Holding { .. }, false) => {
                *self = Preservation::Off;
                decisions.push(FleetDecision::Release { recovered: true });
                // Their next check may well pass too.
                decisions.extend(at_least(LeaseState::Missed).map(FleetDecision::FreshLease));
                return None;
            }
            (Preservation::Spent, true) => {}
            (Preservation::Off | Preservation::Spent, false) => *self = Preservation::Off,
        }
        decisions.extend(at_least(LeaseState::Expired).map(FleetDecision::Evict));
        None
    }
}
