//! An instance that serves: when it has been idle for long enough to freeze or stop, and when
//! it has served, grown or lived enough to be replaced.

use std::time::{Duration, Instant};

use super::{GLANCE_BUSY, GLANCE_QUIET, Instance, Phase};
use crate::config::Settings;
use crate::policy::doom::{Doom, Manner};
use crate::policy::drain::Drain;
use crate::policy::idle::Idle;
use crate::policy::lease::Lease;
use crate::policy::{Action, Depth, Turn, after, earliest};
use crate::protocol::{Connection, Sight, StopReason};

/// How long an app is taken to work on a datagram that it has read.
const DATAGRAM_WORK: Duration = Duration::from_millis(250);

pub(super) fn idle_timeout(rules: &Settings) -> Option<Duration> {
    rules.idle_timeout.filter(|_| !rules.keep_awake)
}

impl Instance {
    /// A client has been there, or a user wants the instance awake.
    pub fn touch(&mut self, turn: &mut Turn<'_>) {
        self.thaw(turn);
        self.idle = Idle::Active(turn.now);
        self.asked_to_yield = false;
        self.busy.outdate();
    }

    pub(super) fn thaw(&mut self, turn: &mut Turn<'_>) {
        if let Phase::Frozen = self.phase {
            (self.phase, self.glance_at) = (Phase::Running, turn.now + GLANCE_BUSY);
            turn.act(Action::Resume(self.lane));
        }
    }

    pub fn ask_to_yield(&mut self, turn: &mut Turn<'_>) {
        self.thaw(turn);
        self.asked_to_yield = true;
    }

    pub fn is_asked_to_yield(&self) -> bool {
        self.asked_to_yield && !self.is_busy()
    }

    /// Dooms it for a reason of zso's own, unless it has work.
    pub fn condemn_if_free(&mut self, doom: Doom, turn: &mut Turn<'_>) {
        self.thaw(turn);
        if !self.is_ready()
            || self
                .busy
                .is_free(doom.manner == Manner::IfIdle, self.lane, turn)
        {
            self.condemn(doom, turn);
        }
    }

    pub fn glance_soon(&mut self, turn: &Turn<'_>) {
        let soon = turn.backoff(self.ready_at.unwrap_or(self.began), GLANCE_BUSY);
        self.glance_at = self.glance_at.min(soon);
    }

    pub fn renew_lease(&mut self) {
        self.lease = None;
    }

    pub(super) fn arrive(&mut self, clients: u32, turn: &mut Turn<'_>) {
        self.touch(turn);
        // The next client often comes because the first has been served.
        self.glance_at = self.glance_at.min(if self.is_ready() {
            turn.now + GLANCE_BUSY
        } else {
            turn.now
        });
        if self.recycle.count(clients, turn) && self.doom.is_none() {
            self.drain = Some(Drain::for_recycle(turn.now, true));
            self.recycle_now(turn);
            // The drain begins at once, and not after a look, or a fast app would overshoot.
            if turn.front() == self.lane && !turn.closed[!self.lane] {
                self.leave(true, turn);
            }
        }
    }

    pub(super) fn see_queues(&mut self, sight: &Sight, alone: bool, turn: &mut Turn<'_>) {
        self.stalls.resize(sight.queues.len(), Default::default());
        // Where zso accepts, it leaves the other lane's clients there until it can pass them on.
        let takes_both = alone
            && turn.rules.handoff.zso_accepts()
            && turn.front() == self.lane
            && !self.is_leaving();
        for (index, queues) in sight.queues.iter().enumerate() {
            let mut queue = queues[self.lane];
            if takes_both {
                queue.waiting += queues[!self.lane].waiting;
                queue.moved |= queues[!self.lane].moved;
            }
            self.stalls[index].see(queue, turn.now);
            if queue.blind || queue.waiting > 0 {
                self.touch(turn);
            }
            if queue.moved {
                self.doubt = None;
            }
            if queue.moved && queue.datagrams {
                self.occupied_until = self.occupied_until.max(turn.now + DATAGRAM_WORK);
            }
        }
    }

    pub(super) fn see_running(
        &mut self,
        connections: Option<&[Connection]>,
        waiting: u32,
        alone: bool,
        turn: &mut Turn<'_>,
    ) {
        let rules = turn.rules;
        self.lease = rules.health.as_ref().map(|health| {
            let mut lease = self.lease.unwrap_or(Lease::new(turn.now, health));
            if lease.advance(turn.now, health) {
                turn.act(Action::CheckHealth(self.lane));
            }
            lease
        });
        let Some(connections) = connections else {
            return;
        };
        let idle_for = self
            .idle
            .see(connections, rules.quiet_timeout, turn.now)
            .filter(|_| waiting == 0);
        if idle_for.is_none() {
            self.touch(turn);
        }
        let is_settled = self.doom.is_none() && turn.front() == self.lane;
        if is_settled {
            self.recycle.see(connections, waiting, self.began, turn);
            if self.recycle.is_due() && !rules.overlap {
                (self.drain).get_or_insert_with(|| Drain::for_recycle(turn.now, false));
            } else {
                self.drain = None;
            }
        }
        let (doom, clients) = (
            self.doom.unwrap_or(self.recycle_doom(rules)),
            self.clients_with(waiting),
        );
        let may_steer = self.drain.as_mut().is_none_or(|drain| {
            drain.see_serving(connections, clients, doom, turn);
            drain.is_calm() || !drain.can_wait(doom, turn)
        });
        if !is_settled {
            self.asked_to_yield = false;
            return;
        }

        let has_idled = |limit: Option<Duration>| {
            alone
                && limit
                    .zip(idle_for)
                    .is_some_and(|(limit, idle)| idle >= limit)
        };
        if self.is_too_big(rules) {
            self.condemn_if_free(Doom::new(StopReason::MaxMemory, Manner::Hurried), turn);
        } else if self.recycle.is_due() && may_steer {
            self.recycle_now(turn);
        } else if has_idled(idle_timeout(rules)) {
            self.condemn_if_free(Doom::new(StopReason::Idle, Manner::IfIdle), turn);
        } else if self.asked_to_yield && has_idled(Some(Duration::ZERO)) {
            self.condemn_if_free(Doom::new(StopReason::Pressure, Manner::IfIdle), turn);
        } else if has_idled(rules.freeze_after) {
            // A quiet connection could speak, and no signal would tell.
            if connections.iter().any(Connection::is_open) {
                self.unfrozen_until = turn.now + GLANCE_QUIET;
            } else if self.busy.is_free(true, self.lane, turn) {
                (self.phase, self.lease) = (Phase::Frozen, None);
                turn.act(Action::Freeze(self.lane));
            }
        }
        self.asked_to_yield &= alone;
    }

    pub(super) fn see_frozen(&mut self, turn: &mut Turn<'_>) {
        let rules = turn.rules;
        if rules.freeze_after.is_none()
            || turn.has_passed(self.last_active(), idle_timeout(rules))
            || turn.has_passed(self.began, rules.max_age)
        {
            self.thaw(turn);
        }
    }

    fn recycle_doom(&self, rules: &Settings) -> Doom {
        let reason = if self.recycle.has_served_enough(rules) {
            StopReason::MaxRequests
        } else {
            StopReason::MaxAge
        };
        Doom::new(reason, Manner::Calm).gently()
    }

    fn recycle_now(&mut self, turn: &mut Turn<'_>) {
        if self.is_ready() {
            self.condemn_if_free(self.recycle_doom(turn.rules), turn);
        }
    }

    /// How much a look at its connections has to show.
    pub fn depth(&self, now: Instant, rules: &Settings) -> Depth {
        let has_aged = after(self.began, rules.max_age).is_some_and(|at| now >= at);
        let is_watched = has_aged || self.recycle.deadline().is_some();
        match (&self.phase, &self.drain) {
            _ if self.move_at().is_some() => Depth::AllConnections,
            (Phase::Running, _) if rules.quiet_timeout.is_some() => Depth::AllConnections,
            (_, Some(drain)) if drain.is_cursory() => Depth::Turnover,
            (Phase::Running, None) if is_watched => Depth::Turnover,
            (Phase::Running, None) => Depth::AnyConnection,
            (_, Some(_) | None) => Depth::AllConnections,
        }
    }

    fn is_too_big(&self, rules: &Settings) -> bool {
        rules
            .max_memory
            .is_some_and(|limit| self.memory > limit.get())
    }

    /// When a look may next find a reason to freeze, stop or replace it.
    pub(super) fn rest_at(&self, alone: bool, rules: &Settings) -> Option<Instant> {
        if self.doom.is_some() || !alone || self.move_at().is_some() {
            return None;
        }
        let idle = idle_timeout(rules).map(|limit| self.idle.deadline(limit));
        let freeze = rules
            .freeze_after
            .map(|limit| self.idle.deadline(limit).max(self.unfrozen_until));
        // A drain that looks for a calm moment has its own deadline.
        let is_due = self.recycle.is_due() && self.drain.is_none();
        let at_once =
            (self.asked_to_yield || self.is_too_big(rules) || is_due).then_some(self.began);
        let aged = after(self.began, rules.max_age).filter(|_| !self.recycle.is_due());
        earliest([idle, freeze, at_once, aged, self.recycle.deadline()])
    }
}
