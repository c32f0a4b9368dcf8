//! Chooses the moment at which an instance that has reached `maxRequests` or `maxAge` is replaced.
//!
//! Once new clients are steered away they wait for the old instance's connections, so zso
//! steers only at a calm moment: when the connections that it has been watching have closed
//! and no other is old. Until then the instance goes on serving everyone.
//!
//! A look takes milliseconds on a busy machine, in which a fast app would overshoot its limit.
//! So the watch begins shortly before the limit, and a calm just before it counts.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{Turn, earliest};
use crate::config::Settings;
use crate::protocol::Connection;

/// A connection older than this may stay for long. A calm older than this says nothing.
const YOUNG: Duration = Duration::from_millis(100);
/// How many connections before the limit the watch begins.
const LEAD: u64 = 128;
/// How many connections lie between two looks before the limit, and after the last.
const STRIDE: u64 = 8;
/// For this long after the limit, each arrival is worth a look.
const EAGER: Duration = Duration::from_millis(20);
const LONGEST_PERIOD: Duration = Duration::from_millis(250);

/// Arrivals are counted one by one for this many before the limit, and in batches before that.
const LIVE: u64 = 30;
const SHORTEST_CONNECTION: Duration = Duration::from_micros(10);
pub const LONGEST_BATCH: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub struct Recycle {
    pub clients: u64,
    /// The value of `clients` at the last look.
    looked_at: u64,
    /// How many clients came while the last look was made.
    look_length: u64,
    look_at: Option<Instant>,
    /// Until when each open connection counts as young; `None` before the watch has begun.
    watched: Option<HashMap<u64, Instant>>,
    /// The value of `clients` at the watch's first look.
    first_watched: Option<u64>,
    calm_at: Option<Instant>,
    due_since: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Calm,
    /// No calm moment came within `drainTimeout`.
    Forced,
}

impl Recycle {
    /// Counts new clients, and tells whether this is the moment.
    pub fn count(&mut self, clients: u32, turn: &Turn<'_>) -> Option<Moment> {
        if self.clients == self.looked_at && self.first_watched.is_some() {
            self.look_length = clients.into();
        }
        self.clients += u64::from(clients);
        let margin = STRIDE.max(self.look_length * 3 / 2);
        let remaining = self.remaining(turn.rules)?;
        let calm_within = |span| self.calm_at.is_some_and(|at| turn.now - at < span);
        let look = match self.due_since {
            Some(since) => turn.now - since < EAGER,
            // With a replacement beside it, nobody waits for its connections.
            None if turn.rules.overlap => {
                self.due_since = (remaining == 0).then_some(turn.now);
                remaining == 0
            }
            None if remaining > 0 => {
                (margin..=LEAD).contains(&remaining)
                    && self.clients >= self.looked_at + STRIDE
                    && !calm_within(YOUNG / 2)
            }
            None => {
                // A calm also holds if there has been no room for a later look.
                let calm = calm_within(YOUNG) || margin > STRIDE && calm_within(YOUNG * 3);
                self.fall_due(turn.now);
                return calm.then_some(Moment::Calm);
            }
        };
        if look {
            self.look_at = Some(turn.now);
        }
        None
    }

    fn fall_due(&mut self, now: Instant) {
        *self = Recycle {
            clients: self.clients,
            due_since: Some(now),
            look_at: Some(now),
            ..Recycle::default()
        };
    }

    /// Whether the watch has begun.
    fn is_near(&self, rules: &Settings) -> bool {
        self.remaining(rules)
            .is_some_and(|remaining| remaining <= LEAD)
    }

    pub fn is_due(&self) -> bool {
        self.due_since.is_some()
    }

    pub fn has_served_enough(&self, rules: &Settings) -> bool {
        self.remaining(rules) == Some(0)
    }

    /// Takes in a look, and tells whether this is the moment.
    pub fn see(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        began: Instant,
        turn: &Turn<'_>,
    ) -> Option<Moment> {
        // The limits may have changed since the watch began.
        let is_due =
            self.has_served_enough(turn.rules) || turn.has_passed(began, turn.rules.max_age);
        if is_due && !self.is_due() {
            self.fall_due(turn.now);
        } else if !is_due && (self.is_due() || !self.is_near(turn.rules)) {
            *self = Recycle {
                clients: self.clients,
                ..Recycle::default()
            };
            return None;
        }
        self.looked_at = self.clients;
        self.look_at = self
            .due_since
            .map(|since| turn.backoff(since, LONGEST_PERIOD));

        let open = connections.iter().filter(|connection| connection.is_open());
        let young_until = |id| match &self.watched {
            None => turn.now,
            Some(watched) => watched.get(&id).copied().unwrap_or(turn.now + YOUNG),
        };
        let watched: HashMap<_, _> = open
            .map(|connection| (connection.id, young_until(connection.id)))
            .collect();
        // Clients that are all still in the queue have not shown how long they stay.
        let accepted = self.clients.saturating_sub(waiting.into());
        let first_accepted = accepted >= *self.first_watched.get_or_insert(self.clients);
        if self.watched.is_some() || !watched.is_empty() || first_accepted {
            self.calm_at = watched
                .values()
                .all(|&until| until > turn.now)
                .then_some(turn.now);
            self.watched = Some(watched);
        }
        let since = self.due_since?;
        if self.calm_at == Some(turn.now) || turn.rules.overlap {
            return Some(Moment::Calm);
        }
        turn.has_passed(since, turn.rules.drain_timeout)
            .then_some(Moment::Forced)
    }

    /// When the connections must be looked at next.
    pub fn deadline(&self, rules: &Settings) -> Option<Instant> {
        let forced = self
            .due_since
            .zip(rules.drain_timeout)
            .map(|(since, timeout)| since + timeout);
        earliest([self.look_at, forced])
    }

    /// How long arrivals may go unread without the limit being overshot.
    pub fn batch(&self, now: Instant, rules: &Settings) -> Duration {
        match self.remaining(rules) {
            _ if self.due_since.is_some_and(|since| now - since >= EAGER) => LONGEST_BATCH,
            None => LONGEST_BATCH,
            Some(..=LIVE) => Duration::ZERO,
            Some(remaining) => {
                let remaining = u32::try_from(remaining - LIVE).unwrap_or(u32::MAX);
                (SHORTEST_CONNECTION * remaining).min(LONGEST_BATCH)
            }
        }
    }

    fn remaining(&self, rules: &Settings) -> Option<u64> {
        Some(rules.max_requests?.get().saturating_sub(self.clients))
    }
}
