//! Passes an observation to each instance, and updates the breaker with the outcome.

use std::mem::replace;
use std::time::{Duration, Instant};

use super::Lifecycle;
use crate::config::{Handoff, Hook, Settings};
use crate::policy::breaker::BreakerOpening;
use crate::policy::instance::InstancePolicy;
use crate::policy::stop_request::StopRequest;
use crate::policy::{AcceptLimit, Action, LogEvent, Outcome, PolicyContext, ShutdownMode};
use crate::protocol::{BreakerState, Lane, Observation, StopReason};

/// A trial connection that has not failed after this long has passed.
const TRIAL: Duration = Duration::from_secs(1);

impl Lifecycle {
    pub(super) fn advance_instances(
        &mut self,
        lane: Lane,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) {
        cx.closed = self.closed(cx.settings);
        let alone = self.is_alone();
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let (was_ready, had_failed) = (instance.is_ready(), instance.failure.is_some());
        // After a reload, the sockets' next owner takes the clients that are left.
        let last = self.shutting_down > Some(ShutdownMode::Gentle);
        let ended = instance.observe(observation, alone, last, cx);
        let (ready, failure) = (instance.is_ready(), instance.failure);
        // An instance that fails every check still lives as long as its lease.
        let is_suspect = self.last_stop == Some(StopReason::Unhealthy)
            && cx.settings.health.is_some()
            && !instance.has_passed_check;
        let is_old = !is_suspect && ready && cx.now >= instance.began + cx.settings.breaker.window;
        let (began, has_accepted) = (instance.began, instance.has_accepted());
        // Once only: an old instance's long life is no credit to its replacements.
        let did_well = (is_old && !had_failed || ready && ended.is_some() && failure.is_none())
            && !replace(&mut instance.credited, true);

        // Under `connection` an instance is only zso's readiness to accept, and proves nothing.
        if ready && cx.settings.handoff != Handoff::Connection {
            if !was_ready {
                self.close_breaker(cx);
            }
            if did_well {
                self.breaker.reset_failures();
            }
        }
        if self.trial_end(cx.settings).is_some_and(|end| cx.now >= end) {
            self.close_breaker(cx);
        }
        if failure.is_some() && !had_failed {
            // One that has been ready for longer than that did not fail at its start.
            if !ready || !has_accepted && !cx.has_passed(began, cx.settings.start_timeout) {
                let state = self.awake_state.get_or_insert_default();
                state.failing_since.get_or_insert(began);
            }
            self.record_failure(lane, cx);
        }
        if let Some(reason) = ended {
            if ready && observation.waiting(lane) > 0 {
                self.awake_state
                    .get_or_insert_default()
                    .abandoned_queues
                    .pass_over(lane, observation, cx);
            }
            self.instances[lane] = None;
            self.last_stop = Some(reason);
            self.cleaning += u8::from(cx.hook(lane, Hook::Stopped, Some(reason)));
        }
    }

    /// However often a start fails and is tried again, its clients wait for one `startTimeout`.
    pub(super) fn limit_retries(&mut self, observation: &Observation, cx: &mut PolicyContext<'_>) {
        let is_serving = self.all().any(|it| it.can_accept() && !it.is_leaving());
        let is_unserved = |lane: &Lane| {
            let instance = self.instances[*lane].as_deref();
            observation.waiting(*lane) > 0 && !instance.is_some_and(InstancePolicy::can_accept)
        };
        let lanes: Vec<Lane> = Lane::BOTH.into_iter().filter(is_unserved).collect();
        let Some(state) = &mut self.awake_state else {
            return;
        };
        let Some(since) = state.failing_since else {
            return;
        };
        // An older instance that is leaving says nothing about the starts.
        let has_accepted = (self.instances.0.iter().flatten()).any(|it| {
            it.has_accepted() && (!it.is_leaving() || it.began >= since && it.failure.is_none())
        });
        if has_accepted || Lane::BOTH.map(|lane| observation.waiting(lane)) == [0, 0] {
            state.failing_since = None;
        } else if !is_serving && cx.has_passed(since, cx.settings.start_timeout) {
            state.failing_since = None;
            let address = None;
            (cx.actions).extend(
                lanes
                    .into_iter()
                    .map(|lane| Action::Refuse { lane, address }),
            );
        }
    }

    pub(super) fn record_failure(&mut self, lane: Lane, cx: &mut PolicyContext<'_>) {
        let opening = self.breaker.fail(cx.now, &cx.settings.breaker);
        self.log_opening(opening, lane, cx);
        // If a replacement has failed, the old instance goes on, unless a further restart has been
        // asked for since.
        if let Some(old) = &mut self.instances[!lane]
            && !old.is_leaving()
            && old.stop_request.is_some_and(StopRequest::is_restart)
            && !self.wake_requested
        {
            old.cancel_stop(cx);
        }
    }

    /// Returns whether the breaker has changed.
    pub(super) fn count(&mut self, outcome: Outcome, cx: &mut PolicyContext<'_>) -> bool {
        let (now, settings, before) = (cx.now, &cx.settings.breaker, self.breaker.state());
        let opening = match outcome {
            Outcome::Good(count) => {
                self.close_breaker(cx);
                if cx.settings.handoff == Handoff::Connection {
                    self.breaker.reset_failures();
                }
                self.breaker.count(count, 0, now, settings)
            }
            Outcome::Crashed => self
                .breaker
                .fail(now, settings)
                .or_else(|| self.breaker.count(0, 1, now, settings)),
            Outcome::Refused(_) if before == BreakerState::Trial => {
                self.breaker.fail(now, settings)
            }
            // A server that is exiting refuses for a moment, and its next instance will serve.
            Outcome::Refused(count) => self.breaker.count(0, count, now, settings),
        };
        self.log_opening(opening, cx.front(), cx);
        self.breaker.state() != before
    }

    fn log_opening(&self, opening: BreakerOpening, lane: Lane, cx: &mut PolicyContext<'_>) {
        if let Some((cause, cooldown)) = opening {
            cx.act(Action::Log(
                lane,
                LogEvent::BreakerOpened { cause, cooldown },
            ));
            cx.hook(
                lane,
                Hook::Failing,
                self.instances[lane]
                    .as_ref()
                    .and_then(|instance| Some(instance.stop_request?.reason)),
            );
        }
    }

    fn close_breaker(&mut self, cx: &mut PolicyContext<'_>) {
        if self.breaker.close() {
            cx.act(Action::Log(cx.front(), LogEvent::BreakerClosed));
        }
    }

    /// When the one connection that zso has let through counts as a success.
    pub(super) fn trial_end(&self, settings: &Settings) -> Option<Instant> {
        let tried = settings.handoff == Handoff::Connection
            && self.all().any(|instance| instance.gate == AcceptLimit::One);
        self.breaker
            .trial_since()
            .filter(|_| tried)
            .map(|since| since + TRIAL)
    }

    /// Says for how many clients zso may accept, where it does that.
    pub(super) fn adjust_gates(&mut self, cx: &mut PolicyContext<'_>) {
        let allowed = match self.breaker.state() {
            BreakerState::Closed => AcceptLimit::Open,
            BreakerState::Trial => AcceptLimit::One,
            BreakerState::Open => AcceptLimit::Closed,
        };
        for lane in Lane::BOTH
            .into_iter()
            .filter(|_| cx.settings.handoff.zso_accepts())
        {
            let Some(instance) = &mut self.instances[lane] else {
                continue;
            };
            let gate = if instance.can_accept() {
                allowed
            } else {
                AcceptLimit::Closed
            };
            if replace(&mut instance.gate, gate) != gate {
                cx.actions.push(Action::Admit(lane, gate));
            }
        }
    }
}
