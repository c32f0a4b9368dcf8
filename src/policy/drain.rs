//! Decides when an instance that gets no new clients has finished with the ones it has.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Turn, earliest};
use crate::config::Lifecycle;
use crate::protocol::{Connection, Stage, StopReason};

/// How long a handshake that began before the drain may hold it.
const HANDSHAKE: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub struct Drain {
    pub reason: StopReason,
    /// The instance accepts no more, so its queue is left to the next.
    pub abandoned: bool,
    pub skipped: bool,
    began: Instant,
    /// Since when a client or a user has been waiting for the drain to end.
    awaited_since: Option<Instant>,
    /// The handshakes that were under way at the first look. Later ones are on the other lane.
    handshakes: Option<HashSet<u64>>,
    look_at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Waiting,
    Done,
    /// Time is up, with this many connections unfinished.
    Overdue(usize),
}

impl Drain {
    pub fn new(reason: StopReason, now: Instant) -> Drain {
        Drain {
            reason,
            abandoned: false,
            skipped: false,
            began: now,
            awaited_since: None,
            handshakes: None,
            look_at: now,
        }
    }

    pub fn hurry(&mut self, now: Instant) {
        if self.awaited_since.is_none() {
            (self.awaited_since, self.look_at) = (Some(now), now);
        }
    }

    pub fn see(&mut self, connections: &[Connection], waiting: u32, turn: &Turn<'_>) -> Progress {
        self.look_at = turn.backoff(self.began, LONGEST_PERIOD);
        let mut half_open = connections.iter().filter(|c| !c.is_open()).map(|c| c.id);
        let handshakes = self
            .handshakes
            .get_or_insert_with(|| half_open.clone().collect());
        let shaking =
            turn.now < self.began + HANDSHAKE && half_open.any(|id| handshakes.contains(&id));
        let unfinished = connections
            .iter()
            .filter(|connection| self.is_held_by(connection, turn))
            .count();
        if unfinished == 0 && (self.abandoned || waiting == 0 && !shaking) {
            Progress::Done
        } else if self.is_overdue(turn) {
            Progress::Overdue(unfinished)
        } else {
            Progress::Waiting
        }
    }

    pub fn is_overdue(&self, turn: &Turn<'_>) -> bool {
        self.skipped || turn.has_passed(self.began, turn.rules.drain_timeout)
    }

    /// An idle keep-alive connection looks just like a response that has paused, so it is
    /// given up only for somebody who waits.
    fn is_held_by(&self, connection: &Connection, turn: &Turn<'_>) -> bool {
        match (
            connection.stage,
            self.awaited_since.zip(turn.rules.drain_quiet),
        ) {
            (Stage::HalfOpen, _) => false,
            (Stage::Unanswered, _) | (Stage::Answered { .. }, None) => true,
            (
                Stage::Answered {
                    since_request,
                    silent,
                },
                Some((awaited_since, quiet)),
            ) => {
                // A client that keeps asking is never silent. A download asked long ago.
                let between_requests = turn.now - awaited_since >= quiet && since_request < quiet;
                silent < quiet && !between_requests
            }
        }
    }

    /// When the connections must be looked at next.
    pub fn deadline(&self, rules: &Lifecycle) -> Option<Instant> {
        let overdue = rules.drain_timeout.map(|timeout| self.began + timeout);
        earliest([
            Some(self.look_at),
            overdue,
            self.skipped.then_some(self.began),
        ])
    }
}
