//! Decides when an instance that gets no new clients has finished with the ones it has.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::doom::Manner;
use super::{Turn, after, earliest};
use crate::config::Settings;
use crate::protocol::{Connection, Stage};

/// How long a handshake that began before the drain may hold it.
const HANDSHAKE: Duration = Duration::from_secs(1);
/// For how long a drain that began at a calm moment is expected to end at once.
const BRIEF: Duration = Duration::from_millis(5);
const LONGEST_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub struct Drain {
    began: Instant,
    /// Since when a client or a user has been waiting for the drain to end.
    awaited_since: Option<Instant>,
    /// The handshakes that were under way at the first full look. Later ones are on the other lane.
    handshakes: Option<HashSet<u64>>,
    /// Its looks need only show that no connection is open. Clients wait through each full look,
    /// and the one at the suspended instance has to be made anyway.
    pub cursory: bool,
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
    pub fn new(now: Instant, manner: Manner) -> Drain {
        Drain {
            began: now,
            awaited_since: None,
            handshakes: None,
            cursory: manner == Manner::Calm,
            look_at: now,
        }
    }

    pub fn hurry(&mut self, now: Instant) {
        if self.awaited_since.is_none() {
            (self.awaited_since, self.look_at) = (Some(now), now);
        }
    }

    /// `owes` is whether it has clients beside these connections, or `None` if it will take no more.
    pub fn see(
        &mut self,
        connections: &[Connection],
        owes: Option<bool>,
        manner: Manner,
        turn: &Turn<'_>,
    ) -> Progress {
        self.look_at = turn.backoff(self.began, LONGEST_PERIOD);
        let mut half_open = connections.iter().filter(|c| !c.is_open()).map(|c| c.id);
        let shaking = !self.cursory && {
            let handshakes = (self.handshakes).get_or_insert_with(|| half_open.clone().collect());
            turn.now < self.began + HANDSHAKE && half_open.any(|id| handshakes.contains(&id))
        };
        self.cursory &= turn.now < self.began + BRIEF;
        let unfinished = connections
            .iter()
            .filter(|connection| self.is_held_by(connection, manner, turn))
            .count();
        if unfinished == 0 && owes.is_none_or(|owes| !owes && !shaking) {
            Progress::Done
        } else if self.is_overdue(manner, turn) {
            Progress::Overdue(unfinished)
        } else {
            Progress::Waiting
        }
    }

    pub fn is_overdue(&self, manner: Manner, turn: &Turn<'_>) -> bool {
        self.end(manner, turn.rules)
            .is_some_and(|end| turn.now >= end)
    }

    fn end(&self, manner: Manner, rules: &Settings) -> Option<Instant> {
        match manner {
            Manner::IfIdle => None,
            Manner::Calm | Manner::Hurried | Manner::Patient | Manner::Firm => {
                after(self.began, rules.drain_timeout)
            }
            Manner::Now | Manner::Abort => Some(self.began),
        }
    }

    /// An idle keep-alive connection looks just like a response that has paused, so it is
    /// given up only for somebody who waits.
    fn is_held_by(&self, connection: &Connection, manner: Manner, turn: &Turn<'_>) -> bool {
        let is_quiet = |quiet| connection.silent >= quiet;
        match (
            connection.stage,
            self.awaited_since.zip(turn.rules.drain_quiet),
        ) {
            (Stage::HalfOpen, _) => false,
            _ if manner == Manner::IfIdle => !turn.rules.quiet_timeout.is_some_and(is_quiet),
            (Stage::Unanswered, _) | (Stage::Answered { .. }, None) => true,
            (Stage::Answered { since_request }, Some((awaited_since, quiet))) => {
                // A client that keeps asking is never silent. A stream has been writing for
                // most of the time since its request.
                let between_requests = turn.now - awaited_since >= quiet
                    && since_request < quiet
                    && connection.silent * 2 >= since_request;
                !is_quiet(quiet) && !between_requests
            }
        }
    }

    /// When the connections must be looked at next.
    pub fn deadline(&self, manner: Manner, rules: &Settings) -> Option<Instant> {
        earliest([Some(self.look_at), self.end(manner, rules)])
    }
}
