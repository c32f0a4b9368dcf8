//! Tells how long an instance has had no connection.
//!
//! The kernel announces a connection's arrival but not its end, so the end is found by
//! looking. Arrivals put the next look off, and a busy app is not looked at at all.

use std::time::{Duration, Instant};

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
            Idle::Active(at) => at + (timeout / 8).clamp(SHORTEST_PERIOD, LONGEST_PERIOD),
            Idle::Since(at) => at + timeout,
        }
    }

    /// Notes that a look found no connection. Returns for how long there has been none.
    pub fn see_none(&mut self, now: Instant) -> Duration {
        match *self {
            Idle::Since(at) => now - at,
            Idle::Active(_) => {
                *self = Idle::Since(now);
                Duration::ZERO
            }
        }
    }
}
