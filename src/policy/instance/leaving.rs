//! How an instance goes.
//!
//! It never gets the stop signal while it could still accept, or holds a connection that it
//! may owe an answer, unless the drain's time is up: new clients are steered away, the drain
//! ends, the processes are suspended, and only a second look at them allows the signal.

use std::time::{Duration, Instant};

use super::{Announcement, Instance, Phase};
use crate::config::{Hook, Settings};
use crate::policy::doom::{Doom, Manner};
use crate::policy::drain::{Drain, Progress};
use crate::policy::idle::Idle;
use crate::policy::watch::Clients;
use crate::policy::{Action, Failure, Notice, Turn, after};
use crate::protocol::{Connection, Share, Sight, StopReason};

const SUSPEND_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_REMINDER: Duration = Duration::from_millis(500);
const LAST_REMINDER: Duration = Duration::from_secs(5);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

impl Instance {
    pub fn condemn(&mut self, doom: Doom, turn: &mut Turn<'_>) {
        self.thaw(turn);
        self.doom = Some(self.doom.map_or(doom, |earlier| earlier.merge(doom)));
        if let Some(drain) = &mut self.drain {
            drain.look_now(turn.now);
        }
    }

    /// Calls the doom off, and puts the instance back to work.
    pub fn pardon(&mut self, turn: &mut Turn<'_>) {
        if self.is_leaving() {
            turn.steer(self.lane, Share::NONE);
            self.phase = Phase::Running;
        }
        (self.doom, self.drain) = (None, None);
        // One that is pending is taken back when it has been made.
        if self.announcement == Announcement::Made {
            self.announced(turn);
        }
    }

    /// Whether others must be told before it stops getting clients, and have not been.
    pub fn owes_notice(&self, rules: &Settings) -> bool {
        let is_alive = self
            .failure
            .is_none_or(|failure| matches!(failure, Failure::Hung | Failure::Evicted));
        let has_ended = self
            .doom
            .is_some_and(|doom| doom.reason == StopReason::Exited);
        rules.hook(Hook::Draining).is_some()
            && matches!(self.phase, Phase::Running)
            && (is_alive && !has_ended && self.manner() < Manner::Now)
            && self.announcement != Announcement::Made
    }

    pub(super) fn announced(&mut self, turn: &mut Turn<'_>) {
        self.announcement = if self.doom.is_some() {
            Announcement::Made
        } else {
            Announcement::None
        };
        if self.doom.is_none() {
            turn.hook(self.lane, Hook::Ready, None);
        }
    }

    /// Takes the next step towards the drain of a doomed instance. `alone` is whether the app
    /// has no other instance, so that new clients would wait.
    pub fn leave(&mut self, alone: bool, turn: &mut Turn<'_>) {
        let Some(doom) = self
            .doom
            .filter(|_| !self.is_leaving() && !self.is_moving())
        else {
            return;
        };
        if doom.manner == Manner::IfIdle && matches!(self.idle, Idle::Active(_)) {
            return self.pardon(turn);
        }
        if self.owes_notice(turn.rules) {
            if std::mem::replace(&mut self.announcement, Announcement::Pending)
                == Announcement::None
            {
                turn.hook(self.lane, Hook::Draining, Some(doom.reason));
            }
            return;
        }
        let serves = alone && self.can_accept() && !self.is_aside;
        let drain = self.drain.get_or_insert_with(|| Drain::new(turn.now));
        if serves && drain.can_wait(doom, turn) && !drain.is_calm() {
            return;
        }
        drain.has_successor = !alone;
        turn.steer_away_from(self.lane);
        drain.begin_attempt(turn.last_steered_to(self.lane), turn.now);
        self.stay();
        self.phase = Phase::Draining;
        if doom.manner == Manner::IfIdle {
            self.suspend(turn);
        } else {
            self.busy.outdate();
        }
    }

    /// Makes its drain one that nothing calls off.
    pub fn leave_for_good(&mut self, turn: &mut Turn<'_>) {
        let doom = self.doom.filter(|doom| doom.manner != Manner::IfIdle);
        let doom = doom.unwrap_or(Doom::requested(Manner::Patient));
        self.doom = Some(Doom {
            can_wait: false,
            ..doom
        });
        self.leave(true, turn);
    }

    pub(super) fn clients_with(&self, waiting: u32) -> Clients {
        Clients {
            arrived: self.clients(),
            waiting,
        }
    }

    fn progress(&mut self, connections: &[Connection], waiting: u32, turn: &Turn<'_>) -> Progress {
        let occupied = turn.now < self.occupied_until;
        let accepts = !self.is_aside && self.abandoned_at.is_none_or(|at| turn.now < at);
        let owes = (occupied || accepts).then_some(occupied || waiting > 0);
        let clients = self.clients_with(waiting);
        match (&mut self.drain, self.doom) {
            (Some(drain), Some(doom)) => drain.see_leaving(connections, clients, owes, doom, turn),
            (None, _) | (_, None) => Progress::Waiting,
        }
    }

    fn is_overdue(&self, turn: &Turn<'_>) -> bool {
        let drain = self.drain.as_ref().zip(self.doom);
        drain.is_some_and(|(drain, doom)| drain.is_overdue(doom, turn))
    }

    /// Whether its own work could still keep it.
    fn heeds_busy(&self) -> bool {
        self.is_ready() && self.doom.is_some_and(Doom::is_automatic)
    }

    /// When its drain needs a look at the connections.
    pub(super) fn drain_at(&self) -> Option<Instant> {
        let deadline = self.drain.as_ref().map(Drain::deadline);
        if self.doom.is_none() || self.is_leaving() && self.heeds_busy() {
            self.busy.defer(deadline)
        } else {
            deadline
        }
    }

    pub(super) fn see_draining(
        &mut self,
        connections: &[Connection],
        sight: &Sight,
        alone: bool,
        last: bool,
        turn: &mut Turn<'_>,
    ) {
        let (lane, waiting) = (self.lane, sight.waiting(self.lane));
        let progress = self.progress(connections, waiting, turn);
        let is_awaited = alone && sight.waiting(!lane) > 0;
        let has_client = is_awaited || !matches!(progress, Progress::Handshaking | Progress::Done);
        if self.manner() == Manner::IfIdle && has_client {
            self.pardon(turn);
            return self.touch(turn);
        }
        let is_overdue = self.is_overdue(turn);
        // Each client that it took now would have a whole `drainTimeout` of its own.
        if last && is_overdue && waiting > 0 && matches!(progress, Progress::Overdue(_)) {
            turn.act(Action::Refuse {
                lane,
                address: None,
            });
        }
        let can_return = alone && self.can_accept() && self.is_movable() && !self.is_aside;
        let (Some(drain), Some(doom)) = (&mut self.drain, self.doom) else {
            return;
        };
        match progress {
            Progress::Done => return self.finish_drain(!is_overdue, alone, turn),
            Progress::Stuck if can_return && drain.can_wait(doom, turn) => {
                drain.call_off(turn.now);
                self.phase = Phase::Running;
            }
            Progress::Overdue(connections) if is_awaited && doom.can_wait => {
                if !std::mem::replace(&mut drain.is_reported, true) {
                    turn.act(Action::Tell(lane, Notice::Overdue { connections }));
                }
            }
            Progress::Waiting | Progress::Handshaking | Progress::Stuck | Progress::Overdue(_) => {}
        }
        self.busy.outdate();
    }

    /// `in_time` is whether all its clients have finished, any of whom may have begun a job.
    fn finish_drain(&mut self, in_time: bool, alone: bool, turn: &mut Turn<'_>) {
        if !self.heeds_busy() || self.busy.is_free(in_time, self.lane, turn) {
            self.suspend(turn);
        } else if self.busy.is_busy() && alone {
            // New clients cannot wait for the job.
            self.pardon(turn);
        }
    }

    /// A running app could accept between the last look and the signal; a suspended one cannot.
    fn suspend(&mut self, turn: &mut Turn<'_>) {
        self.drain.iter_mut().for_each(Drain::end_cursory);
        self.phase = Phase::Suspending {
            since: turn.now,
            still: false,
        };
        self.glance_at = turn.backoff(turn.now, SUSPEND_TIMEOUT);
        turn.act(Action::Suspend(self.lane));
    }

    /// Takes in whether every process has stopped. One may be unable to, in a slow system call.
    pub(super) fn suspended(&mut self, all: bool, turn: &mut Turn<'_>) {
        let is_overdue = self.is_overdue(turn);
        if let Phase::Suspending { since, still } = &mut self.phase {
            let timed_out = turn.now >= *since + SUSPEND_TIMEOUT;
            *still = all || timed_out && is_overdue;
            if !*still && timed_out {
                self.resume(Progress::Waiting, turn);
            }
        }
    }

    pub(super) fn see_still(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        last: bool,
        turn: &mut Turn<'_>,
    ) {
        let progress = self.progress(connections, waiting, turn);
        if progress != Progress::Done {
            return self.resume(progress, turn);
        }
        // The next instance would not take those of an address that this one ignores.
        let gives_up = waiting > 0 && self.is_overdue(turn);
        let has_had_time = self.is_ready() && !self.is_abandoned() && self.manner() < Manner::Now;
        for (address, stall) in self.stalls.iter().enumerate().filter(|_| gives_up) {
            if last || has_had_time && stall.is_ignored(turn.now) {
                turn.act(Action::Refuse {
                    lane: self.lane,
                    address: Some(address),
                });
            }
        }
        let drain = self.drain.as_ref().zip(self.doom);
        if let Some(cut) = drain.and_then(|(drain, doom)| drain.cut(connections, doom, turn)) {
            turn.act(Action::Tell(self.lane, Notice::Cut(cut)));
        }
        self.phase = Phase::Stopping {
            since: turn.now,
            remind_after: Some(FIRST_REMINDER),
            killed: false,
        };
        turn.act(Action::Signal(self.lane));
    }

    fn resume(&mut self, progress: Progress, turn: &mut Turn<'_>) {
        self.phase = Phase::Draining;
        // A handshake that is never completed is no client.
        if self.manner() == Manner::IfIdle && progress != Progress::Handshaking {
            self.pardon(turn);
            self.touch(turn);
        }
        turn.act(Action::Resume(self.lane));
    }

    /// An app that is stopping by itself accepts no more, and needs no signal.
    pub(super) fn stop_by_itself(&mut self, turn: &mut Turn<'_>) {
        self.says_stopping = true;
        if let Phase::Running = self.phase {
            self.condemn(Doom::new(StopReason::Exited, Manner::Firm), turn);
            self.stay();
            turn.steer_away_from(self.lane);
            self.phase = Phase::Stopping {
                since: turn.now,
                remind_after: None,
                killed: false,
            };
        }
    }

    pub(super) fn see_stopping(&mut self, turn: &mut Turn<'_>) {
        let Phase::Stopping { since, .. } = self.phase else {
            return;
        };
        let is_due = self
            .kill_at(since, turn.rules)
            .is_some_and(|at| turn.now >= at);
        let Phase::Stopping {
            remind_after,
            killed,
            ..
        } = &mut self.phase
        else {
            return;
        };
        if is_due {
            // Again at each look: a process may have forked as it was killed.
            turn.act(Action::Kill(self.lane));
            if !std::mem::replace(killed, true) {
                turn.act(Action::Tell(self.lane, Notice::Killed));
            }
        } else if turn.has_passed(since, *remind_after) {
            *remind_after = remind_after
                .map(|after| after * 2)
                .filter(|&after| after < LAST_REMINDER);
            turn.act(Action::Remind(self.lane));
        }
    }

    pub(super) fn kill_at(&self, since: Instant, rules: &Settings) -> Option<Instant> {
        let at =
            after(since, rules.stop_timeout).map(|at| self.extended_to.map_or(at, |to| to.max(at)));
        at.into_iter()
            .chain((self.manner() == Manner::Abort).then_some(since + ABORT_TIMEOUT))
            .min()
    }
}
