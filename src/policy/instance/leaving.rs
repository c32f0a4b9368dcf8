//! How an instance goes.
//!
//! It never gets the stop signal while it could still accept, or holds a connection that it
//! may owe an answer, unless the drain's time is up: new clients are steered away, the drain
//! ends, the processes are suspended, and only a second look at them allows the signal.

use std::time::{Duration, Instant};

use super::{Announcement, InstancePolicy, Phase, RestoreFor};
use crate::config::{Hook, Settings};
use crate::policy::drain::{Drain, Progress};
use crate::policy::history::Clients;
use crate::policy::idle::Idle;
use crate::policy::needs::Hold;
use crate::policy::stop_request::{StopMode, StopRequest};
use crate::policy::{Action, Failure, LogEvent, PolicyContext, after};
use crate::protocol::{Connection, Observation, Share, StopReason};

const SUSPEND_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_REMINDER: Duration = Duration::from_millis(500);
const LAST_REMINDER: Duration = Duration::from_secs(5);
/// How long an instance that has never accepted gets to do so, before a restart.
const DEAF_AFTER: Duration = Duration::from_secs(1);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

impl InstancePolicy {
    pub fn request_stop(&mut self, stop_request: StopRequest, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        self.stop_request = Some(
            self.stop_request
                .map_or(stop_request, |earlier| earlier.merge(stop_request)),
        );
        if let Some(drain) = &mut self.drain {
            drain.observe_now(cx.now);
        }
    }

    /// Cancels the stop request, and puts the instance back to work.
    pub fn cancel_stop(&mut self, cx: &mut PolicyContext<'_>) {
        if self.is_leaving() {
            cx.steer(self.lane, Share::NONE);
            self.phase = Phase::Running;
        }
        (self.stop_request, self.drain) = (None, None);
        if self.restore_for() == Some(RestoreFor::Stop) {
            self.stay_hibernated();
        }
        // One that is pending is taken back when it has been made.
        if self.announcement == Announcement::Made {
            self.announced(cx);
        }
    }

    /// Whether a client would still call its stop off.
    pub fn may_return_from_idle_stop(&self) -> bool {
        self.is_leaving() && !self.is_stopping() && self.mode() == StopMode::IfIdle
    }

    /// Whether others must be told before it stops getting clients, and have not been.
    pub fn owes_announcement(&self, settings: &Settings) -> bool {
        let is_alive = self
            .failure
            .is_none_or(|failure| matches!(failure, Failure::Hung | Failure::Evicted));
        let has_ended = self
            .stop_request
            .is_some_and(|stop_request| stop_request.reason == StopReason::Exited);
        settings.hook(Hook::Draining).is_some()
            && matches!(self.phase, Phase::Running)
            && (is_alive && !has_ended && self.mode() < StopMode::Now)
            && self.announcement != Announcement::Made
    }

    pub(super) fn announced(&mut self, cx: &mut PolicyContext<'_>) {
        self.announcement = if self.stop_request.is_some() {
            Announcement::Made
        } else {
            Announcement::None
        };
        if self.stop_request.is_none() {
            cx.hook(self.lane, Hook::Ready, None);
        }
    }

    /// Takes the next step towards the drain of an instance that is to stop. `alone` is whether the
    /// app has no other instance, so that new clients would wait.
    pub fn leave(&mut self, alone: bool, cx: &mut PolicyContext<'_>) {
        let Some(stop_request) = self
            .stop_request
            .filter(|_| !self.is_leaving() && !self.is_moving() && !self.is_hibernating())
        else {
            return;
        };
        let is_wanted = matches!(self.idle, Idle::Active(_)) || self.hold > Hold::Pool;
        if stop_request.mode == StopMode::IfIdle && is_wanted {
            return self.cancel_stop(cx);
        }
        if self.owes_announcement(cx.settings) {
            if std::mem::replace(&mut self.announcement, Announcement::Pending)
                == Announcement::None
            {
                cx.hook(self.lane, Hook::Draining, Some(stop_request.reason));
            }
            return;
        }
        let serves = alone && self.can_accept() && !self.is_aside && !self.yields_queue(cx.now);
        let drain = self.drain.get_or_insert_with(|| Drain::new(cx.now));
        if serves && drain.can_wait(stop_request, cx) && !drain.is_calm() {
            return;
        }
        drain.has_successor = !alone;
        cx.steer_away_from(self.lane);
        drain.begin_attempt(cx.last_steered_to(self.lane), cx.now);
        self.stay();
        (self.phase, self.hibernation.is_back_to_stop) = (Phase::Draining, false);
        if stop_request.mode == StopMode::IfIdle {
            self.suspend(cx);
        } else {
            self.busy.outdate();
        }
    }

    /// Makes its drain one that nothing calls off.
    pub fn leave_for_good(&mut self, cx: &mut PolicyContext<'_>) {
        let stop_request = self
            .stop_request
            .filter(|stop_request| stop_request.mode != StopMode::IfIdle);
        let stop_request = stop_request.unwrap_or(StopRequest::requested(StopMode::Patient));
        self.stop_request = Some(StopRequest {
            can_wait: false,
            ..stop_request
        });
        self.leave(true, cx);
    }

    pub(super) fn clients_with(&self, waiting: u32) -> Clients {
        Clients {
            arrived: self.clients(),
            waiting,
        }
    }

    /// A restart is often the cure for an instance that accepts nothing, so its clients are left
    /// to the next. One that still works on its start could accept them after the signal.
    fn yields_queue(&self, now: Instant) -> bool {
        self.stop_request.is_some_and(StopRequest::is_restart)
            && !self.has_accepted()
            && (self.is_resting || self.is_ready())
            && (self.stalls.iter()).any(|stall| stall.has_lasted(DEAF_AFTER, now))
    }

    fn progress(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        cx: &PolicyContext<'_>,
    ) -> Progress {
        if self.mode() == StopMode::IfIdle && self.hold > Hold::Pool {
            return Progress::Waiting;
        }
        let occupied = cx.now < self.occupied_until;
        let accepts = !self.is_aside
            && self.abandoned_at.is_none_or(|at| cx.now < at)
            && !self.yields_queue(cx.now);
        let owes = (occupied || accepts).then_some(occupied || waiting > 0);
        let clients = self.clients_with(waiting);
        match (&mut self.drain, self.stop_request) {
            (Some(drain), Some(stop_request)) => {
                drain.observe_leaving(connections, clients, owes, stop_request, cx)
            }
            (None, _) | (_, None) => Progress::Waiting,
        }
    }

    fn is_overdue(&self, cx: &PolicyContext<'_>) -> bool {
        let drain = self.drain.as_ref().zip(self.stop_request);
        drain.is_some_and(|(drain, stop_request)| drain.is_overdue(stop_request, cx))
    }

    /// Whether its own work could still keep it.
    fn heeds_busy(&self) -> bool {
        self.is_ready() && self.stop_request.is_some_and(StopRequest::is_automatic)
    }

    /// When its drain needs an observation at the connections.
    pub(super) fn drain_at(&self, alone: bool) -> Option<Instant> {
        let deadline = self.drain.as_ref().map(Drain::deadline);
        // Alone, it goes back to its clients as soon as it is found busy.
        let awaits_job = self.is_leaving() && self.heeds_busy() && !(alone && self.is_busy());
        if self.stop_request.is_none() || awaits_job {
            self.busy.defer(deadline)
        } else {
            deadline
        }
    }

    pub(super) fn observe_draining(
        &mut self,
        connections: &[Connection],
        observation: &Observation,
        alone: bool,
        last: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        let (lane, waiting) = (self.lane, observation.waiting(self.lane));
        let progress = self.progress(connections, waiting, cx);
        let is_awaited = alone && observation.waiting(!lane) > 0;
        let has_client = is_awaited || !matches!(progress, Progress::Handshaking | Progress::Done);
        if self.mode() == StopMode::IfIdle && has_client {
            self.cancel_stop(cx);
            return self.touch(cx);
        }
        let is_overdue = self.is_overdue(cx);
        // Each client that it took now would have a whole `drainTimeout` of its own.
        if last && is_overdue && waiting > 0 && matches!(progress, Progress::Overdue(_)) {
            cx.act(Action::Refuse {
                lane,
                address: None,
            });
        }
        let can_return = alone && self.can_accept() && self.is_movable() && !self.is_aside;
        let (Some(drain), Some(stop_request)) = (&mut self.drain, self.stop_request) else {
            return;
        };
        match progress {
            Progress::Done => {
                return self.finish_drain(!is_overdue, alone, can_return && is_awaited, cx);
            }
            Progress::Stuck if can_return && drain.can_wait(stop_request, cx) => {
                drain.call_off(cx.now);
                self.phase = Phase::Running;
            }
            Progress::Overdue(connections) if is_awaited && stop_request.can_wait => {
                if !std::mem::replace(&mut drain.is_reported, true) {
                    cx.act(Action::Log(lane, LogEvent::Overdue { connections }));
                }
            }
            Progress::Waiting | Progress::Handshaking | Progress::Stuck | Progress::Overdue(_) => {}
        }
        self.busy.outdate();
    }

    /// `in_time` is whether all its clients have finished, any of whom may have begun a job.
    /// `will_move` is whether it would be moved to clients that wait, if it stayed.
    fn finish_drain(
        &mut self,
        in_time: bool,
        alone: bool,
        will_move: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        if !self.heeds_busy() || self.busy.is_free(in_time, self.lane, cx) {
            self.suspend(cx);
        } else if self.busy.is_busy() && alone {
            // New clients cannot wait for the job. To steer them back before a move would only
            // repeat the wait for handshakes.
            if will_move {
                self.phase = Phase::Running;
            }
            self.cancel_stop(cx);
        }
    }

    /// A running app could accept between the last observation and the signal; a suspended one
    /// cannot.
    fn suspend(&mut self, cx: &mut PolicyContext<'_>) {
        self.drain.iter_mut().for_each(Drain::end_partial);
        self.phase = Phase::Suspending {
            since: cx.now,
            still: false,
        };
        self.poll_queues_at = cx.backoff(cx.now, SUSPEND_TIMEOUT);
        cx.act(Action::Suspend(self.lane));
    }

    /// Takes in whether every process has stopped. One may be unable to, in a slow system call.
    pub(super) fn suspended(&mut self, all: bool, cx: &mut PolicyContext<'_>) {
        let is_overdue = self.is_overdue(cx);
        if let Phase::Suspending { since, still } = &mut self.phase {
            let timed_out = cx.now >= *since + SUSPEND_TIMEOUT;
            *still = all || timed_out && is_overdue;
            if !*still && timed_out {
                self.resume(Progress::Waiting, cx);
            }
        }
    }

    pub(super) fn observe_suspended(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        last: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        let progress = self.progress(connections, waiting, cx);
        if progress != Progress::Done {
            return self.resume(progress, cx);
        }
        // The next instance would not take those of an address that this one ignores.
        let gives_up = waiting > 0 && self.is_overdue(cx);
        let has_had_time = self.is_ready() && !self.is_abandoned() && self.mode() < StopMode::Now;
        for (address, stall) in self.stalls.iter().enumerate().filter(|_| gives_up) {
            if last || has_had_time && stall.is_ignored(cx.now) {
                cx.act(Action::Refuse {
                    lane: self.lane,
                    address: Some(address),
                });
            }
        }
        let drain = self.drain.as_ref().zip(self.stop_request);
        if let Some(cut) =
            drain.and_then(|(drain, stop_request)| drain.cut(connections, stop_request, cx))
        {
            cx.act(Action::Log(self.lane, LogEvent::Cut(cut)));
        }
        // Time that it had for its start is not for its stop.
        self.extended_to = None;
        self.phase = Phase::Stopping {
            since: cx.now,
            remind_after: Some(FIRST_REMINDER),
            killed: false,
        };
        cx.act(Action::Signal(self.lane));
    }

    fn resume(&mut self, progress: Progress, cx: &mut PolicyContext<'_>) {
        self.phase = Phase::Draining;
        // A handshake that is never completed is no client.
        if self.mode() == StopMode::IfIdle && progress != Progress::Handshaking {
            self.cancel_stop(cx);
            self.touch(cx);
        }
        cx.act(Action::Resume(self.lane));
    }

    /// An app that is stopping by itself accepts no more, and needs no signal.
    pub(super) fn stop_by_itself(&mut self, cx: &mut PolicyContext<'_>) {
        self.says_stopping = true;
        if let Phase::Running = self.phase {
            self.request_stop(StopRequest::new(StopReason::Exited, StopMode::Firm), cx);
            self.stay();
            cx.steer_away_from(self.lane);
            self.phase = Phase::Stopping {
                since: cx.now,
                remind_after: None,
                killed: false,
            };
        }
    }

    /// That is no failure, and its clients wait for the next instance.
    pub(super) fn cancel_start(&mut self, cx: &mut PolicyContext<'_>) {
        if matches!(self.phase, Phase::Starting) && self.failure.is_none() {
            self.request_stop(StopRequest::requested(StopMode::Firm), cx);
            cx.steer_away_from(self.lane);
            self.phase = Phase::Stopping {
                since: cx.now,
                remind_after: None,
                killed: false,
            };
            cx.act(Action::Signal(self.lane));
        }
    }

    pub(super) fn kill_at_once(&mut self, cx: &mut PolicyContext<'_>) {
        cx.steer_away_from(self.lane);
        self.phase = Phase::Stopping {
            since: cx.now,
            remind_after: None,
            killed: true,
        };
        cx.act(Action::Kill(self.lane));
    }

    pub(super) fn observe_stopping(&mut self, cx: &mut PolicyContext<'_>) {
        let Phase::Stopping { since, .. } = self.phase else {
            return;
        };
        let is_due = self
            .kill_at(since, cx.settings)
            .is_some_and(|at| cx.now >= at);
        let Phase::Stopping {
            remind_after,
            killed,
            ..
        } = &mut self.phase
        else {
            return;
        };
        if is_due {
            // Again at each observation: a process may have forked as it was killed.
            cx.act(Action::Kill(self.lane));
            if !std::mem::replace(killed, true) {
                cx.act(Action::Log(self.lane, LogEvent::Killed));
            }
        } else if cx.has_passed(since, *remind_after) {
            *remind_after = remind_after
                .map(|after| after * 2)
                .filter(|&after| after < LAST_REMINDER);
            cx.act(Action::Remind(self.lane));
        }
    }

    pub(super) fn kill_at(&self, since: Instant, settings: &Settings) -> Option<Instant> {
        let at = after(since, settings.stop_timeout)
            .map(|at| self.extended_to.map_or(at, |to| to.max(at)));
        at.into_iter()
            .chain((self.mode() == StopMode::Abort).then_some(since + ABORT_TIMEOUT))
            .min()
    }
}
