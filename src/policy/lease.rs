//! An instance's lease on life, which heartbeats and passed checks renew. Time in which zso
//! could not have heard one does not count against it.

use std::time::Instant;

use super::lateness;
use crate::config::Health;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeaseState {
    Renewing,
    /// It has missed its last renewal.
    Missed,
    Expired,
}

#[derive(Debug, Clone, Copy)]
pub struct Lease {
    pub lease_state: LeaseState,
    /// Since the last check was due.
    renewed: bool,
    check_at: Instant,
    expires_at: Instant,
}

impl Lease {
    pub fn new(now: Instant, health: &Health) -> Lease {
        Lease {
            lease_state: LeaseState::Renewing,
            renewed: true,
            check_at: now + health.interval,
            expires_at: now + health.lease,
        }
    }

    pub fn on_event(&mut self, healthy: bool, now: Instant, health: &Health) {
        if healthy {
            *self = Lease {
                check_at: self.check_at,
                ..Lease::new(now, health)
            };
        } else {
            self.miss(now, health);
        }
    }

    /// Every other instance gets its check before this one can expire, or a mass failure would
    /// look like a row of lone ones.
    fn miss(&mut self, now: Instant, health: &Health) {
        if self.lease_state == LeaseState::Renewing {
            self.lease_state = LeaseState::Missed;
            self.expires_at = self.expires_at.max(now + health.interval);
        }
    }

    /// Returns whether a check is due.
    pub fn advance(&mut self, now: Instant, health: &Health) -> bool {
        if let Some(late) = lateness(self.deadline(), now) {
            self.expires_at = (self.expires_at + late).max(now + health.interval);
            self.renewed = true;
        }
        let due = now >= self.check_at;
        if due {
            if !std::mem::take(&mut self.renewed) {
                self.miss(now, health);
            }
            self.check_at = now + health.interval;
        }
        if self.lease_state == LeaseState::Missed && now >= self.expires_at {
            self.lease_state = LeaseState::Expired;
        }
        due
    }

    pub fn deadline(&self) -> Instant {
        match self.lease_state {
            LeaseState::Missed => self.check_at.min(self.expires_at),
            LeaseState::Renewing | LeaseState::Expired => self.check_at,
        }
    }
}
