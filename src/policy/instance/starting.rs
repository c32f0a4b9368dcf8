//! From the start until the instance is ready.

use std::time::{Duration, Instant};

use super::{Announcement, GLANCE_STARTING, Instance, Mobility, Phase};
use crate::config::{Hook, Settings};
use crate::policy::idle::Idle;
use crate::policy::{Action, Gate, Notice, Turn, after};
use crate::protocol::{Lane, Sight};

/// A start that takes this long is probed on every address, since the app may not serve the
/// one where the client waits.
const PROBE_ALL_AFTER: Duration = Duration::from_millis(250);
/// Any datagram would be a request, so a UDP app with no client is ready when it has lived this long.
const UNPROBED: Duration = Duration::from_secs(1);

/// Whether zso is told of readiness, and does not infer it from an `accept`.
fn is_told(rules: &Settings) -> bool {
    rules.ready.is_some() || rules.handoff.zso_accepts()
}

impl Instance {
    pub fn start(lane: Lane, sight: &Sight, turn: &mut Turn<'_>) -> Instance {
        let is_aside = turn.rules.holds_clients_back() && sight.waiting(lane) > 0;
        turn.act(match is_aside {
            true => Action::StartAside(lane),
            false => Action::Start(lane),
        });
        if sight.waiting(lane) == 0 || is_told(turn.rules) {
            turn.act(Action::Probe(lane));
        }
        Instance {
            lane,
            phase: Phase::Starting,
            began: turn.now,
            ready_at: None,
            doom: None,
            drain: None,
            mobility: Mobility::Settled,
            has_moved: false,
            is_aside,
            failure: None,
            credited: false,
            gate: Gate::Closed,
            announcement: Announcement::None,
            abandoned_at: None,
            extended_to: None,
            exit: None,
            signed: false,
            shut: false,
            says_stopping: false,
            doubt: None,
            occupied_until: turn.now,
            unfrozen_until: turn.now,
            glance_at: turn.backoff(turn.now, GLANCE_STARTING),
            idle: Idle::Active(turn.now),
            asked_to_yield: false,
            memory: 0,
            recycle: Default::default(),
            busy: Default::default(),
            lease: None,
            has_passed_check: false,
            stalls: vec![Default::default(); sight.queues.len()],
        }
    }

    pub(super) fn see_readiness(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        let mut queues = sight.lane(self.lane);
        let unprobed = turn.now >= self.began + UNPROBED
            && self.exit.is_none()
            && sight
                .lane(self.lane)
                .all(|queue| queue.datagrams && queue.waiting == 0);
        let ready = if is_told(turn.rules) {
            self.signed
        } else {
            unprobed || queues.any(|queue| queue.moved)
        };
        if !ready || self.is_ready() || self.failure.is_some() {
            return;
        }
        (self.ready_at, self.extended_to) = (Some(turn.now), None);
        self.stalls
            .iter_mut()
            .for_each(|stall| stall.restart(turn.now));
        self.touch(turn);
        turn.act(Action::Tell(
            self.lane,
            Notice::Ready {
                after: turn.now - self.began,
            },
        ));
        if let Phase::Starting = self.phase {
            self.phase = Phase::Running;
            turn.hook(self.lane, Hook::Ready, None);
            if self.says_stopping {
                self.stop_by_itself(turn);
            }
        }
    }

    pub(super) fn see_starting(&mut self, turn: &mut Turn<'_>) {
        let is_due = is_told(turn.rules) || turn.now >= self.began + PROBE_ALL_AFTER;
        // One that has failed never counts as ready, so each answer would lead to the next probe.
        if is_due && self.failure.is_none() {
            turn.act(Action::Probe(self.lane));
        }
    }

    pub(super) fn start_deadline(&self, rules: &Settings) -> Option<Instant> {
        after(self.began, rules.start_timeout)
            .map(|deadline| self.extended_to.map_or(deadline, |to| to.max(deadline)))
    }
}
