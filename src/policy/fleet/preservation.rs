//! Evicts an instance whose lease has run out, unless so many miss their renewal at once that
//! the fault is probably not theirs.

use std::time::Instant;

use super::Ruling;
use crate::config::SelfPreservation;
use crate::policy::after;
use crate::policy::lease::Standing;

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
    pub fn decide(
        &mut self,
        watched: &[(usize, Standing)],
        now: Instant,
        rules: &SelfPreservation,
        rulings: &mut Vec<Ruling>,
    ) -> Option<Instant> {
        let at_least = |least| {
            watched
                .iter()
                .filter(move |&&(_, standing)| standing >= least)
                .map(|&(app, _)| app)
        };
        let missed = at_least(Standing::Missed).count();
        let renewing = (watched.len() - missed) as f64;
        let is_mass =
            rules.enabled && missed >= 2 && renewing < rules.threshold * watched.len() as f64;
        match (*self, is_mass) {
            (Preservation::Off, true) => {
                *self = Preservation::Holding { since: now };
                rulings.push(Ruling::Hold {
                    missed,
                    watched: watched.len(),
                });
                return after(now, rules.max_hold);
            }
            (Preservation::Holding { since }, true) => {
                let end = after(since, rules.max_hold);
                if end.is_none_or(|end| now < end) {
                    return end;
                }
                *self = Preservation::Spent;
                rulings.push(Ruling::Release { recovered: false });
            }
            (Preservation::Holding { .. }, false) => {
                *self = Preservation::Off;
                rulings.push(Ruling::Release { recovered: true });
                // Their next check may well pass too.
                rulings.extend(at_least(Standing::Missed).map(Ruling::FreshLease));
                return None;
            }
            (Preservation::Spent, true) => {}
            (Preservation::Off | Preservation::Spent, false) => *self = Preservation::Off,
        }
        rulings.extend(at_least(Standing::Expired).map(Ruling::Evict));
        None
    }
}
