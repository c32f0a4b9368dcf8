//! Stops an app that keeps failing from being tried again and again, and never for good.

use std::time::{Duration, Instant};

use super::BreakerTrip;
use crate::config::BreakerSettings;
use crate::protocol::BreakerState;

/// Doubling stops here, unless the first cooldown is longer.
const LONGEST_COOLDOWN: Duration = Duration::from_secs(60);

/// An app that has not failed, as most never do, keeps nothing.
#[derive(Debug, Default)]
pub struct Breaker(Option<Box<FailureRecord>>);

#[derive(Debug, Default)]
struct FailureRecord {
    state: State,
    /// Failures in a row.
    failures: u32,
    /// How often it has opened since the app last did well.
    openings: u32,
    window: Option<Window>,
}

#[derive(Debug, Default, Clone, Copy)]
enum State {
    #[default]
    Closed,
    /// No timer ends this: the first client after `until` does.
    Open {
        until: Instant,
    },
    Trial {
        since: Instant,
    },
}

/// The connections that zso accepted since `since`.
#[derive(Debug, Clone, Copy)]
struct Window {
    since: Instant,
    all: u32,
    errors: u32,
}

/// Why the breaker has opened, and for how long.
pub type BreakerOpening = Option<(BreakerTrip, Duration)>;

impl Breaker {
    fn record(&mut self) -> &mut FailureRecord {
        self.0.get_or_insert_default()
    }

    fn inner(&self) -> State {
        self.0.as_ref().map_or(State::Closed, |record| record.state)
    }

    pub fn cooldown_end(&self) -> Option<Instant> {
        match self.inner() {
            State::Open { until } => Some(until),
            State::Closed | State::Trial { .. } => None,
        }
    }

    pub fn trial_since(&self) -> Option<Instant> {
        match self.inner() {
            State::Trial { since } => Some(since),
            State::Closed | State::Open { .. } => None,
        }
    }

    pub fn is_cooling(&self, now: Instant) -> bool {
        self.cooldown_end().is_some_and(|until| now < until)
    }

    /// Notes a try, which after a cooldown is the trial.
    pub fn attempt(&mut self, now: Instant) {
        if self.state() != BreakerState::Closed {
            self.record().state = State::Trial { since: now };
        }
    }

    pub fn end_cooldown(&mut self, now: Instant) {
        if self.cooldown_end().is_some() {
            self.record().state = State::Open { until: now };
        }
    }

    /// Clients are served again, but an early crash still adds to the earlier failures.
    /// Returns whether that is a change.
    pub fn close(&mut self) -> bool {
        let was_trial = self.trial_since().is_some();
        if was_trial {
            self.record().state = State::Closed;
        }
        was_trial
    }

    /// The app has done well, so its failures are no longer in a row.
    pub fn reset_failures(&mut self) {
        if let Some(record) = self
            .0
            .as_mut()
            .filter(|record| matches!(record.state, State::Closed))
        {
            (record.failures, record.openings) = (0, 0);
        }
        self.0
            .take_if(|record| matches!(record.state, State::Closed) && record.window.is_none());
    }

    pub fn fail(&mut self, now: Instant, settings: &BreakerSettings) -> BreakerOpening {
        let in_trial = self.trial_since().is_some();
        let record = self.record();
        record.failures = record.failures.saturating_add(1);
        let failures = record.failures;
        self.open_if(
            in_trial || failures >= settings.failures.get(),
            BreakerTrip::InARow(failures),
            now,
            settings,
        )
    }

    /// Counts connections towards `errorPercent`.
    pub fn count(
        &mut self,
        good: u32,
        errors: u32,
        now: Instant,
        settings: &BreakerSettings,
    ) -> BreakerOpening {
        let percent = settings.error_percent?.get();
        let window = &mut self.record().window;
        window.take_if(|window| now >= window.since + settings.window);
        let window = window.get_or_insert(Window {
            since: now,
            all: 0,
            errors: 0,
        });
        window.all = window.all.saturating_add(good + errors);
        window.errors = window.errors.saturating_add(errors);
        let Window {
            all,
            errors: failed,
            ..
        } = *window;
        let too_many = all >= settings.volume
            && u64::from(failed) * 100 >= u64::from(all) * u64::from(percent);
        self.open_if(
            errors > 0 && too_many,
            BreakerTrip::Rate {
                errors: failed,
                of: all,
            },
            now,
            settings,
        )
    }

    fn open_if(
        &mut self,
        due: bool,
        cause: BreakerTrip,
        now: Instant,
        settings: &BreakerSettings,
    ) -> BreakerOpening {
        // What was under way when it opened does not lengthen the cooldown.
        if !due || self.is_cooling(now) {
            return None;
        }
        let record = self.record();
        let doubled = settings
            .cooldown
            .saturating_mul(2u32.saturating_pow(record.openings));
        let cooldown = doubled.min(LONGEST_COOLDOWN).max(settings.cooldown);
        record.openings = record.openings.saturating_add(1);
        (record.state, record.window) = (
            State::Open {
                until: now + cooldown,
            },
            None,
        );
        Some((cause, cooldown))
    }

    pub fn state(&self) -> BreakerState {
        match self.inner() {
            State::Closed => BreakerState::Closed,
            State::Open { .. } => BreakerState::Open,
            State::Trial { .. } => BreakerState::Trial,
        }
    }
}
