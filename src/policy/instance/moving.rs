//! Brings an instance to the clients that wait on the other lane: those that were held back
//! until it was ready, came during a drain that was called off, or were left by a crash or a late
//! handshake. A connection cannot change its listener, but a process can, and so it sees each
//! client's own address.

use std::time::{Duration, Instant};

use super::Instance;
use crate::policy::watch::Handshakes;
use crate::policy::{Action, Turn};
use crate::protocol::{Lane, Share, Sight};

const LONGEST_PERIOD: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub enum Mobility {
    Settled,
    /// New clients go to the other lane, and it takes the last ones of its own.
    Preparing {
        since: Instant,
        look_at: Instant,
        /// `None` if no client has been steered to its lane lately.
        handshakes: Option<Handshakes>,
    },
    Moving,
    /// A move has failed.
    Immovable,
}

impl Instance {
    pub fn is_moving(&self) -> bool {
        matches!(self.mobility, Mobility::Moving)
    }

    pub fn is_movable(&self) -> bool {
        !matches!(self.mobility, Mobility::Immovable)
    }

    /// Takes the next step towards a move.
    pub fn follow_clients(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        let lane = self.lane;
        // It may never take these, and nobody else would be served until it had.
        let mut queues = sight.lane(lane).zip(&self.stalls);
        if !self.is_aside && queues.any(|(queue, stall)| queue.waiting > 0 && !stall.is_served()) {
            self.stay();
            self.glance_soon(turn);
            return turn.steer(lane, Share::NONE);
        }
        if let Mobility::Settled = self.mobility {
            self.mobility = Mobility::Preparing {
                since: turn.now,
                look_at: turn.now,
                handshakes: (turn.front() == lane).then(|| Handshakes::since(turn.now)),
            };
            if turn.front() == lane {
                return turn.steer(!lane, Share::NONE);
            }
        }
        let Mobility::Preparing {
            since,
            look_at,
            handshakes,
        } = &mut self.mobility
        else {
            return;
        };
        let is_handshaking = match (handshakes, &sight.connections) {
            (Some(_), None) => return,
            (Some(handshakes), Some(seen)) => handshakes.remain(&seen[lane], turn.now),
            (None, _) => false,
        };
        *look_at = turn.backoff(*since, LONGEST_PERIOD);
        if self.is_aside || !is_handshaking && sight.waiting(lane) == 0 {
            self.mobility = Mobility::Moving;
            turn.act(Action::Move(lane));
        }
    }

    /// Gives up a move that has not begun.
    pub fn stay(&mut self) {
        if let Mobility::Preparing { .. } = self.mobility {
            self.mobility = Mobility::Settled;
        }
    }

    /// Returns the lane that it is on now.
    pub fn end_move(&mut self, has_moved: bool) -> Lane {
        self.mobility = match has_moved {
            true => Mobility::Settled,
            false => Mobility::Immovable,
        };
        self.has_moved |= has_moved;
        if has_moved && !std::mem::take(&mut self.is_aside) {
            self.lane = !self.lane;
        }
        self.lane
    }

    /// When the connections must be looked at for a move.
    pub(super) fn move_at(&self) -> Option<Instant> {
        match self.mobility {
            Mobility::Preparing { look_at, .. } => Some(look_at),
            Mobility::Settled | Mobility::Moving | Mobility::Immovable => None,
        }
    }
}
