//! Tells how long an instance has had no connection.
//!
//! The kernel announces a connection's arrival but not its end, so the end is found by
//! looking. Arrivals put the next observation off, and a busy app is not looked at at all.

use std::time::{Duration, Instant};

use crate::protocol::Connection;

const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
const LONGEST_PERIOD: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub enum Idle {
    /// There was a connection at this time, and there may still be one.
    Active(Instant),
    /// There has been none since this time.
    Since(Instant),
}

impl Idle {
    /// When the connections must be looked at next.
    pub fn deadline(self, timeout: Duration) -> Instant {
        match self {
            Idle::Active(at) => at + (timeout / 4).clamp(SHORTEST_PERIOD, LONGEST_PERIOD),
            Idle::Since(at) => at + timeout,
        }
    }

    pub fn last_active(self) -> Instant {
        let (Idle::Active(at) | Idle::Since(at)) = self;
        at
    }

    /// An app that needs this one had a client at that time.
    pub fn count_use(&mut self, used_at: Instant) {
        if let Idle::Since(at) = self {
            *at = used_at.max(*at);
        }
    }

    /// Takes in an observation. Returns for how long there has been no connection that counts, or
    /// `None` if there is one.
    pub fn observe(
        &mut self,
        connections: &[Connection],
        quiet: Option<Duration>,
        now: Instant,
    ) -> Option<Duration> {
        let open = (connections.iter()).filter(|it| it.is_open() && !it.is_pooled);
        let quiet_for = open
            .map(|connection| connection.silent.checked_sub(quiet?))
            .min();
        let idle_for = match (*self, quiet_for) {
            (_, Some(None)) => None,
            (Idle::Active(_), _) => Some(Duration::ZERO),
            (Idle::Since(at), None) => Some(now - at),
            // It may have spoken, and fallen quiet again, between two observations.
            (Idle::Since(at), Some(Some(quiet_for))) => Some(quiet_for.min(now - at)),
        };
        *self = idle_for.map_or(Idle::Active(now), |idle_for| Idle::Since(now - idle_for));
        idle_for
    }
}
