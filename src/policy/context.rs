//! What the parts of the policy share while they handle one event.

use std::time::{Duration, Instant};

use super::action::Action;
use crate::config::{Hook, Settings};
use crate::protocol::{Lane, PerLane, Share, StopReason};

/// Where new clients go: to `front`, but for `share` of them.
#[derive(Debug, Default, Clone, Copy)]
pub struct Steering {
    pub front: Lane,
    pub share: Share,
    pub changed_at: Option<Instant>,
}

pub struct PolicyContext<'a> {
    pub now: Instant,
    pub settings: &'a Settings,
    pub steering: &'a mut Steering,
    /// The lanes whose instance must get no new clients.
    pub closed: PerLane<bool>,
    pub actions: Vec<Action>,
}

impl PolicyContext<'_> {
    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn front(&self) -> Lane {
        self.steering.front
    }

    pub fn steer(&mut self, front: Lane, share: Share) {
        if (self.steering.front, self.steering.share) != (front, share) {
            *self.steering = Steering {
                front,
                share,
                changed_at: Some(self.now),
            };
            self.act(Action::Steer(front, share));
        }
    }

    pub fn steer_away_from(&mut self, lane: Lane) {
        if !self.closed[!lane] {
            self.steer(!lane, Share::NONE);
        }
    }

    /// The latest time at which a handshake can have begun on the lane.
    pub fn last_steered_to(&self, lane: Lane) -> Instant {
        let Steering {
            front,
            share,
            changed_at,
        } = *self.steering;
        changed_at
            .filter(|_| lane != front && share == Share::NONE)
            .unwrap_or(self.now)
    }

    /// Returns whether the app has that hook.
    pub fn hook(&mut self, lane: Lane, hook: Hook, reason: Option<StopReason>) -> bool {
        let exists = self.settings.hook(hook).is_some();
        if exists {
            self.act(Action::Hook(lane, hook, reason));
        }
        exists
    }

    /// When to look again at something that has lasted since `began`: soon at first, then
    /// less and less often.
    pub fn backoff(&self, began: Instant, longest: Duration) -> Instant {
        self.now + ((self.now - began) / 8).clamp(Duration::from_millis(1), longest)
    }

    pub fn has_passed(&self, began: Instant, limit: Option<Duration>) -> bool {
        limit.is_some_and(|limit| self.now >= began + limit)
    }
}

pub fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}

pub fn after(began: Instant, limit: Option<Duration>) -> Option<Instant> {
    limit.map(|limit| began + limit)
}

/// For how long zso itself was stalled, if it has met a deadline so late that it must have been.
pub fn lateness(deadline: Instant, now: Instant) -> Option<Duration> {
    const STALL: Duration = Duration::from_millis(250);
    Some(now.saturating_duration_since(deadline)).filter(|&late| late > STALL)
}
