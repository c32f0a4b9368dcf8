//! An instance that serves: when it has been idle for long enough to freeze or stop, and when
//! it has served, grown or lived enough to be replaced.

use std::time::{Duration, Instant};

use super::{InstancePolicy, POLL_BUSY, POLL_QUIET, Phase, idle_timeout};
use crate::config::Settings;
use crate::policy::drain::Drain;
use crate::policy::idle::Idle;
use crate::policy::lease::Lease;
use crate::policy::stop_request::{StopMode, StopRequest};
use crate::policy::{Action, ObserveDepth, PolicyContext, after, earliest};
use crate::protocol::{Connection, Observation, StopReason};

/// How long an app is taken to work on a datagram that it has read.
const DATAGRAM_WORK: Duration = Duration::from_millis(250);

impl InstancePolicy {
    /// A client has been there, or a user wants the instance awake.
    pub fn touch(&mut self, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        self.idle = Idle::Active(cx.now);
        self.asked_to_yield = false;
        self.busy.outdate();
    }

    pub(super) fn thaw(&mut self, cx: &mut PolicyContext<'_>) {
        if let Phase::Frozen = self.phase {
            (self.phase, self.poll_queues_at) = (Phase::Running, cx.now + POLL_BUSY);
            cx.act(Action::Resume(self.lane));
        }
    }

    pub fn ask_to_yield(&mut self, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        self.asked_to_yield = true;
    }

    pub fn is_asked_to_yield(&self) -> bool {
        self.asked_to_yield && !self.is_busy()
    }

    /// Requests its stop for a reason of zso's own, unless it has work.
    pub fn request_stop_if_free(&mut self, stop_request: StopRequest, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        if !self.is_ready()
            || self
                .busy
                .is_free(stop_request.mode == StopMode::IfIdle, self.lane, cx)
        {
            self.request_stop(stop_request, cx);
        }
    }

    pub fn poll_queues_soon(&mut self, cx: &PolicyContext<'_>) {
        let soon = cx.backoff(self.ready_at.unwrap_or(self.began), POLL_BUSY);
        self.poll_queues_at = self.poll_queues_at.min(soon);
    }

    pub fn renew_lease(&mut self) {
        self.lease = None;
    }

    pub(super) fn arrive(&mut self, clients: u32, cx: &mut PolicyContext<'_>) {
        self.touch(cx);
        // The next client often comes because the first has been served.
        self.poll_queues_at = self.poll_queues_at.min(if self.is_ready() {
            cx.now + POLL_BUSY
        } else {
            cx.now
        });
        if self.recycle.count(clients, cx) && self.stop_request.is_none() {
            self.drain = Some(Drain::for_recycle(cx.now, true));
            self.recycle_now(cx);
            // The drain begins at once, and not after an observation, or a fast app would
            // overshoot.
            if cx.front() == self.lane && !cx.closed[!self.lane] {
                self.leave(true, cx);
            }
        }
    }

    pub(super) fn observe_queues(
        &mut self,
        observation: &Observation,
        alone: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        self.stalls
            .resize(observation.queues.len(), Default::default());
        // Where zso accepts, it leaves the other lane's clients there until it can pass them on.
        let takes_both = alone
            && cx.settings.handoff.zso_accepts()
            && cx.front() == self.lane
            && !self.is_leaving();
        for (index, queues) in observation.queues.iter().enumerate() {
            let mut queue = queues[self.lane];
            if takes_both {
                queue.waiting += queues[!self.lane].waiting;
                queue.moved |= queues[!self.lane].moved;
            }
            self.stalls[index].observe(queue, cx.now);
            if queue.blind || queue.waiting > 0 {
                self.touch(cx);
            }
            if queue.moved {
                self.suspicion = None;
            }
            if queue.moved && queue.datagrams {
                self.occupied_until = self.occupied_until.max(cx.now + DATAGRAM_WORK);
            }
        }
    }

    pub(super) fn observe_running(
        &mut self,
        connections: Option<&[Connection]>,
        waiting: u32,
        alone: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        let settings = cx.settings;
        self.lease = settings.health.as_ref().map(|health| {
            let mut lease = self.lease.unwrap_or(Lease::new(cx.now, health));
            if lease.advance(cx.now, health) {
                cx.act(Action::CheckHealth(self.lane));
            }
            lease
        });
        let Some(connections) = connections else {
            return;
        };
        let idle_for = self
            .idle
            .observe(connections, settings.quiet_timeout, cx.now)
            .filter(|_| waiting == 0);
        if idle_for.is_none() {
            self.touch(cx);
        }
        let is_settled = self.stop_request.is_none() && cx.front() == self.lane;
        if is_settled {
            self.recycle.observe(connections, waiting, self.began, cx);
            if self.recycle.is_due() && !settings.overlap {
                (self.drain).get_or_insert_with(|| Drain::for_recycle(cx.now, false));
            } else {
                self.drain = None;
            }
        }
        let (stop_request, clients) = (
            self.stop_request.unwrap_or(self.recycle_request(settings)),
            self.clients_with(waiting),
        );
        let may_steer = self.drain.as_mut().is_none_or(|drain| {
            drain.observe_serving(connections, clients, stop_request, cx);
            drain.is_calm() || !drain.can_wait(stop_request, cx)
        });
        if !is_settled {
            self.asked_to_yield = false;
            return;
        }

        let is_closing_pool = self.is_closing_pool(connections, cx);
        let idle_for = idle_for.filter(|_| !is_closing_pool);
        let has_idled = |limit: Option<Duration>| {
            alone
                && limit
                    .zip(idle_for)
                    .is_some_and(|(limit, idle)| idle >= limit)
        };
        if self.is_too_big(settings) {
            self.request_stop_if_free(
                StopRequest::new(StopReason::MaxMemory, StopMode::Hurried),
                cx,
            );
        } else if self.recycle.is_due() && may_steer {
            self.recycle_now(cx);
        } else if has_idled(self.stop_limit(idle_timeout(settings))) {
            self.request_stop_if_free(StopRequest::new(StopReason::Idle, StopMode::IfIdle), cx);
        } else if self.asked_to_yield && has_idled(Some(Duration::ZERO)) {
            self.request_stop_if_free(StopRequest::new(StopReason::Pressure, StopMode::IfIdle), cx);
        } else if has_idled(self.pause_limit(settings.freeze_after)) {
            // A quiet connection could speak, and no signal would tell.
            if connections.iter().any(|it| self.could_speak(it)) {
                self.unfrozen_until = cx.now + POLL_QUIET;
            } else if self.busy.is_free(true, self.lane, cx) {
                (self.phase, self.lease) = (Phase::Frozen, None);
                cx.act(Action::Freeze(self.lane));
            }
        }
        self.asked_to_yield &= alone;
    }

    pub(super) fn observe_frozen(&mut self, cx: &mut PolicyContext<'_>) {
        let settings = cx.settings;
        if settings.freeze_after.is_none()
            || cx.has_passed(self.last_active(), self.stop_limit(idle_timeout(settings)))
            || cx.has_passed(self.began, settings.max_age)
        {
            self.thaw(cx);
        }
    }

    fn recycle_request(&self, settings: &Settings) -> StopRequest {
        let reason = if self.recycle.has_served_enough(settings) {
            StopReason::MaxRequests
        } else {
            StopReason::MaxAge
        };
        StopRequest::new(reason, StopMode::Calm).gently()
    }

    fn recycle_now(&mut self, cx: &mut PolicyContext<'_>) {
        if self.is_ready() {
            self.request_stop_if_free(self.recycle_request(cx.settings), cx);
        }
    }

    /// How much an observation at its connections has to show.
    pub fn depth(&self, now: Instant, settings: &Settings) -> ObserveDepth {
        let has_aged = after(self.began, settings.max_age).is_some_and(|at| now >= at);
        let is_watched = has_aged || self.recycle.deadline().is_some();
        match (&self.phase, &self.drain) {
            _ if self.move_at().is_some() => ObserveDepth::AllConnections,
            (Phase::Running, _) if settings.quiet_timeout.is_some() => ObserveDepth::AllConnections,
            (_, Some(drain)) if drain.is_partial() => ObserveDepth::Turnover,
            (Phase::Running, None) if is_watched => ObserveDepth::Turnover,
            (Phase::Running, None) => ObserveDepth::AnyConnection,
            (_, Some(_) | None) => ObserveDepth::AllConnections,
        }
    }

    fn is_too_big(&self, settings: &Settings) -> bool {
        settings
            .max_memory
            .is_some_and(|limit| self.memory > limit.get())
    }

    /// When an observation may next find a reason to freeze, stop or replace it.
    pub(super) fn rest_at(&self, alone: bool, settings: &Settings) -> Option<Instant> {
        if self.stop_request.is_some() || !alone || self.move_at().is_some() {
            return None;
        }
        let idle = self.idle_deadline(idle_timeout(settings), Self::stop_limit);
        let freeze = self
            .idle_deadline(settings.freeze_after, Self::pause_limit)
            .map(|at| at.max(self.unfrozen_until));
        // A drain that looks for a calm moment has its own deadline.
        let is_due = self.recycle.is_due() && self.drain.is_none();
        let at_once = (self.is_too_big(settings) || is_due)
            .then_some(self.began)
            .or(self.asked_to_yield.then_some(self.pool_check_at));
        let aged = after(self.began, settings.max_age).filter(|_| !self.recycle.is_due());
        earliest([idle, freeze, at_once, aged, self.recycle.deadline()])
    }
}
