//! Brings an instance to the clients that wait on the other lane: those that were held back
//! until it was ready, came during a drain that was called off, or were left by a crash or a late
//! handshake. A connection cannot change its listener, but a process can, and so it sees each
//! client's own address.

use std::time::{Duration, Instant};

use super::{InstancePolicy, MoveState};
use crate::policy::history::Handshakes;
use crate::policy::{Action, PolicyContext};
use crate::protocol::{Lane, Observation, Share};

const LONGEST_PERIOD: Duration = Duration::from_millis(50);

impl InstancePolicy {
    pub fn is_moving(&self) -> bool {
        matches!(self.move_state, MoveState::Moving)
    }

    pub fn is_movable(&self) -> bool {
        !matches!(self.move_state, MoveState::Immovable)
    }

    /// Takes the next step towards a move.
    pub fn follow_clients(&mut self, observation: &Observation, cx: &mut PolicyContext<'_>) {
        let lane = self.lane;
        // It may never take these, and nobody else would be served until it had.
        let mut queues = observation.lane(lane).zip(&self.stalls);
        if !self.is_aside && queues.any(|(queue, stall)| queue.waiting > 0 && !stall.is_served()) {
            self.stay();
            self.poll_queues_soon(cx);
            return cx.steer(lane, Share::NONE);
        }
        if let MoveState::Settled = self.move_state {
            self.move_state = MoveState::Preparing {
                since: cx.now,
                observe_at: cx.now,
                handshakes: (cx.front() == lane).then(|| Handshakes::since(cx.now)),
            };
            if cx.front() == lane {
                return cx.steer(!lane, Share::NONE);
            }
        }
        let MoveState::Preparing {
            since,
            observe_at,
            handshakes,
        } = &mut self.move_state
        else {
            return;
        };
        let is_handshaking = match (handshakes, &observation.connections) {
            (Some(_), None) => return,
            (Some(handshakes), Some(seen)) => handshakes.remain(&seen[lane], cx.now),
            (None, _) => false,
        };
        *observe_at = cx.backoff(*since, LONGEST_PERIOD);
        if self.is_aside || !is_handshaking && observation.waiting(lane) == 0 {
            self.move_state = MoveState::Moving;
            cx.act(Action::Move(lane));
        }
    }

    /// Gives up a move that has not begun.
    pub fn stay(&mut self) {
        if let MoveState::Preparing { .. } = self.move_state {
            self.move_state = MoveState::Settled;
        }
    }

    /// Returns the lane that it is on now.
    pub fn end_move(&mut self, has_moved: bool) -> Lane {
        self.move_state = match has_moved {
            true => MoveState::Settled,
            false => MoveState::Immovable,
        };
        self.has_moved |= has_moved;
        if has_moved && !std::mem::take(&mut self.is_aside) {
            self.lane = !self.lane;
        }
        self.lane
    }

    /// When the connections must be looked at for a move.
    pub(super) fn move_at(&self) -> Option<Instant> {
        match self.move_state {
            MoveState::Preparing { observe_at, .. } => Some(observe_at),
            MoveState::Settled | MoveState::Moving | MoveState::Immovable => None,
        }
    }
}
