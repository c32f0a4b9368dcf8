//! From the start until the instance is ready.

use std::time::{Duration, Instant};

use super::{Announcement, InstancePolicy, MoveState, POLL_STARTING, Phase};
use crate::config::{Hook, Settings};
use crate::policy::idle::Idle;
use crate::policy::{AcceptLimit, Action, LogEvent, PolicyContext, after};
use crate::protocol::{Lane, Observation};

/// A start that takes this long is probed on every address, since the app may not serve the
/// one where the client waits.
const PROBE_ALL_AFTER: Duration = Duration::from_millis(250);
/// Any datagram would be a request, so a UDP app with no client is ready when it has lived this
/// long.
const UNPROBED: Duration = Duration::from_secs(1);

/// Whether zso is told of readiness, and does not infer it from an `accept`.
fn is_signalled(settings: &Settings) -> bool {
    settings.ready.is_some() || settings.handoff.zso_accepts()
}

impl InstancePolicy {
    pub fn start(
        lane: Lane,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) -> InstancePolicy {
        let is_aside = cx.settings.delays_clients_until_ready() && observation.waiting(lane) > 0;
        cx.act(match is_aside {
            true => Action::StartAside(lane),
            false => Action::Start(lane),
        });
        if observation.waiting(lane) == 0 || is_signalled(cx.settings) {
            cx.act(Action::Probe(lane));
        }
        InstancePolicy {
            lane,
            phase: Phase::Starting,
            began: cx.now,
            ready_at: None,
            stop_request: None,
            drain: None,
            move_state: MoveState::Settled,
            has_moved: false,
            is_aside,
            failure: None,
            credited: false,
            gate: AcceptLimit::Closed,
            announcement: Announcement::None,
            abandoned_at: None,
            extended_to: None,
            exit: None,
            signed: false,
            shut: false,
            is_resting: false,
            says_stopping: false,
            suspicion: None,
            occupied_until: cx.now,
            unfrozen_until: cx.now,
            hibernation: Default::default(),
            poll_queues_at: cx.backoff(cx.now, POLL_STARTING),
            idle: Idle::Active(cx.now),
            hold: Default::default(),
            pool_seen_at: None,
            asked_to_yield: false,
            memory: 0,
            recycle: Default::default(),
            busy: Default::default(),
            lease: None,
            has_passed_check: false,
            stalls: vec![Default::default(); observation.queues.len()],
        }
    }

    pub(super) fn observe_readiness(
        &mut self,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) {
        let mut queues = observation.lane(self.lane);
        let unprobed = cx.now >= self.began + UNPROBED
            && self.exit.is_none()
            && observation
                .lane(self.lane)
                .all(|queue| queue.datagrams && queue.waiting == 0);
        let ready = if is_signalled(cx.settings) {
            self.signed
        } else {
            unprobed || queues.any(|queue| queue.moved)
        };
        if !ready || self.is_ready() || self.failure.is_some() {
            return;
        }
        (self.ready_at, self.extended_to) = (Some(cx.now), None);
        self.stalls
            .iter_mut()
            .for_each(|stall| stall.restart(cx.now));
        self.touch(cx);
        cx.act(Action::Log(
            self.lane,
            LogEvent::Ready {
                after: cx.now - self.began,
            },
        ));
        if let Phase::Starting = self.phase {
            self.phase = Phase::Running;
            cx.hook(self.lane, Hook::Ready, None);
            if self.says_stopping {
                self.stop_by_itself(cx);
            }
        }
    }

    pub(super) fn observe_starting(&mut self, cx: &mut PolicyContext<'_>) {
        let is_due = is_signalled(cx.settings) || cx.now >= self.began + PROBE_ALL_AFTER;
        // One that has failed never counts as ready, so each answer would lead to the next probe.
        if is_due && self.failure.is_none() {
            cx.act(Action::Probe(self.lane));
        }
    }

    pub(super) fn start_deadline(&self, settings: &Settings) -> Option<Instant> {
        after(self.began, settings.start_timeout)
            .map(|deadline| self.extended_to.map_or(deadline, |to| to.max(deadline)))
    }
}
