//! Tells when an instance has reached `maxRequests` or `maxAge`, and whether that moment is calm.
//!
//! An observation takes milliseconds on a busy machine, in which a fast app would overshoot its
//! limit. So its connections are watched from shortly before the limit, and a calm just before it
//! counts. If there was none, the drain looks for one.

use std::time::{Duration, Instant};

use super::PolicyContext;
use super::history::{Clients, ConnectionHistory, YOUNG};
use crate::config::Settings;
use crate::protocol::Connection;

/// How many connections before the limit the watch begins.
const LEAD: u64 = 128;
/// How many connections lie between two observations before the limit, and after the last.
const STRIDE: u64 = 8;
/// For this long after the limit, each arrival is worth an observation.
const EAGER: Duration = Duration::from_millis(20);

/// Arrivals are counted one by one for this many before the limit, and in batches before that.
const LIVE: u64 = 30;
const SHORTEST_CONNECTION: Duration = Duration::from_micros(10);
pub const LONGEST_BATCH: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub struct Recycle {
    pub clients: u64,
    /// The value of `clients` at the last observation.
    looked_at: u64,
    /// How many clients came while the last observation was made.
    look_length: u64,
    observe_at: Option<Instant>,
    history: ConnectionHistory,
    calm_at: Option<Instant>,
    due_since: Option<Instant>,
}

impl Recycle {
    /// Counts new clients, and tells whether they have made it due at a calm moment.
    pub fn count(&mut self, clients: u32, cx: &PolicyContext<'_>) -> bool {
        if self.clients == self.looked_at && self.history.has_observed() {
            self.look_length = clients.into();
        }
        self.clients += u64::from(clients);
        let margin = STRIDE.max(self.look_length * 3 / 2);
        let Some(remaining) = self.remaining(cx.settings) else {
            return false;
        };
        let calm_within = |span| self.calm_at.is_some_and(|at| cx.now - at < span);
        let look = match self.due_since {
            Some(since) => cx.now - since < EAGER,
            // With a replacement beside it, nobody waits for its connections.
            None if cx.settings.overlap => {
                self.due_since = (remaining == 0).then_some(cx.now);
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
                self.fall_due(cx.now);
                return calm;
            }
        };
        if look {
            self.observe_at = Some(cx.now);
        }
        false
    }

    fn fall_due(&mut self, now: Instant) {
        *self = Recycle {
            clients: self.clients,
            due_since: Some(now),
            observe_at: Some(now),
            ..Recycle::default()
        };
    }

    /// Whether the watch has begun.
    fn is_near(&self, settings: &Settings) -> bool {
        self.remaining(settings)
            .is_some_and(|remaining| remaining <= LEAD)
    }

    pub fn is_due(&self) -> bool {
        self.due_since.is_some()
    }

    pub fn has_served_enough(&self, settings: &Settings) -> bool {
        self.remaining(settings) == Some(0)
    }

    /// Takes in an observation at an instance that started at `began`.
    pub fn observe(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        began: Instant,
        cx: &PolicyContext<'_>,
    ) {
        // The limits may have changed since the watch began.
        let is_due =
            self.has_served_enough(cx.settings) || cx.has_passed(began, cx.settings.max_age);
        if is_due && !self.is_due() {
            self.fall_due(cx.now);
        } else if !is_due && (self.is_due() || !self.is_near(cx.settings)) {
            *self = Recycle {
                clients: self.clients,
                ..Recycle::default()
            };
            return;
        }
        (self.looked_at, self.observe_at) = (self.clients, None);
        if !is_due {
            let arrived = self.clients;
            (self.history).observe(connections, Clients { arrived, waiting }, cx.now);
            let open = connections.iter().filter(|connection| connection.is_open());
            self.calm_at = (self.history.are_young(open, YOUNG, cx.now)).then_some(cx.now);
        }
    }

    /// When the connections must be looked at next.
    pub fn deadline(&self) -> Option<Instant> {
        self.observe_at
    }

    /// How long arrivals may go unread without the limit being overshot.
    pub fn batch(&self, now: Instant, settings: &Settings) -> Duration {
        match self.remaining(settings) {
            _ if self.due_since.is_some_and(|since| now - since >= EAGER) => LONGEST_BATCH,
            None => LONGEST_BATCH,
            Some(..=LIVE) => Duration::ZERO,
            Some(remaining) => {
                let remaining = u32::try_from(remaining - LIVE).unwrap_or(u32::MAX);
                (SHORTEST_CONNECTION * remaining).min(LONGEST_BATCH)
            }
        }
    }

    fn remaining(&self, settings: &Settings) -> Option<u64> {
        Some(settings.max_requests?.get().saturating_sub(self.clients))
    }
}
