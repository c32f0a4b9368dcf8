//! Stops an app that keeps failing from being started again and again, and never for good.

use std::time::{Duration, Instant};

use crate::protocol::BreakerState;

const FAILURES: u32 = 3;
const COOLDOWN: Duration = Duration::from_secs(5);
const LONGEST_COOLDOWN: Duration = Duration::from_secs(60);
/// An instance that has served for this long has shown that the app can start.
pub const WINDOW: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Breaker {
    /// Failures in a row.
    failures: u32,
    state: State,
}

#[derive(Debug, Default, Clone, Copy)]
enum State {
    #[default]
    Closed,
    /// No timer ends this: the first client after `until` does.
    Open {
        until: Instant,
    },
    Trial,
}

impl Breaker {
    /// Whether an instance may start now. A start after the cooldown is the trial.
    pub fn admit(&mut self, now: Instant) -> bool {
        match self.state {
            State::Open { until } if now < until => return false,
            State::Open { .. } => self.state = State::Trial,
            State::Closed | State::Trial => {}
        }
        true
    }

    pub fn end_cooldown(&mut self, now: Instant) {
        if let State::Open { until } = &mut self.state {
            *until = now;
        }
    }

    /// Clients are served again, but an early crash still adds to the earlier failures.
    pub fn close(&mut self) {
        self.state = State::Closed;
    }

    /// Returns the number of failures and the cooldown, if this opens the breaker.
    pub fn fail(&mut self, now: Instant) -> Option<(u32, Duration)> {
        self.failures = self.failures.saturating_add(1);
        let doublings = self.failures.checked_sub(FAILURES)?;
        let cooldown = COOLDOWN
            .saturating_mul(2u32.saturating_pow(doublings))
            .min(LONGEST_COOLDOWN);
        self.state = State::Open {
            until: now + cooldown,
        };
        Some((self.failures, cooldown))
    }

    pub fn state(&self) -> BreakerState {
        match self.state {
            State::Closed => BreakerState::Closed,
            State::Open { .. } => BreakerState::Open,
            State::Trial => BreakerState::Trial,
        }
    }
}
