//! An instance that serves: when it has been idle for long enough to stop, and when
//! it has served, grown or lived enough to be replaced.

use std::time::{Duration, Instant};

use super::{InstancePolicy, POLL_BUSY, Phase, idle_timeout};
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
        self.thaw_for_client(cx);
        self.idle = Idle::Active(cx.now);
        self.asked_to_yield = false;
        self.busy.outdate();
    }

    pub fn ask_to_yield(&mut self, cx: &mut PolicyContext<'_>) {
        if self.is_on_disk() {
            // What it needs has the room.
            return self.request_stop(StopRequest::new(StopReason::Pressure, StopMode::IfIdle), cx);
        }
        if !self.can_hibernate(cx.settings) {
            self.thaw(cx);
        }
        self.asked_to_yield = !self.is_hibernating();
    }

    pub fn is_asked_to_yield(&self) -> bool {
        self.asked_to_yield && !self.is_busy()
    }

    /// Requests its stop for a reason of zso's own, unless it has work.
    pub fn request_stop_if_free(&mut self, stop_request: StopRequest, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        // One that hibernates is asked when its drain has ended.
        if !self.is_ready()
            || self.is_hibernating()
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
        self.await_last_connection(cx);
        let was_back_to_stop = std::mem::take(&mut self.hibernation.is_back_to_stop);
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

        let is_closing_pool = self.observe_pool(connections, cx);
        let idle_for = idle_for.filter(|_| !is_closing_pool);
        let has_idled = |limit: Option<Duration>| {
            alone
                && limit
                    .zip(idle_for)
                    .is_some_and(|(limit, idle)| idle >= limit)
        };
        let can_hibernate =
            self.can_hibernate(settings) && !connections.iter().any(|it| self.could_speak(it));
        if self.is_too_big(settings) {
            self.request_stop_if_free(
                StopRequest::new(StopReason::MaxMemory, StopMode::Hurried),
                cx,
            );
        } else if self.recycle.is_due() && may_steer {
            self.recycle_now(cx);
        } else if has_idled(self.stop_limit(idle_timeout(settings))) {
            self.request_stop_if_free(StopRequest::new(StopReason::Idle, StopMode::IfIdle), cx);
        } else if self.asked_to_yield
            && !can_hibernate
            && has_idled(self.stop_limit(Some(Duration::ZERO)))
        {
            self.request_stop_if_free(StopRequest::new(StopReason::Pressure, StopMode::IfIdle), cx);
        } else if alone {
            self.freeze_if_due(connections, idle_for, cx);
        }
        self.asked_to_yield &= alone;
        self.hibernation.is_back_to_stop = was_back_to_stop && self.busy.is_awaited();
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
        let freeze = self.freeze_at(settings);
        // A drain that looks for a calm moment has its own deadline.
        let is_due = self.recycle.is_due() && self.drain.is_none();
        let at_once = (self.is_too_big(settings) || is_due || self.hibernation.is_back_to_stop)
            .then_some(self.began)
            .or(self.asked_to_yield.then_some(self.after_pool(self.began)));
        let aged = after(self.began, settings.max_age).filter(|_| !self.recycle.is_due());
        earliest([
            idle,
            freeze,
            at_once,
            aged,
            self.recycle.deadline(),
            self.pool_deadline(),
        ])
    }
}
