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
use crate::policy::{Action, Failure, Notice, Turn, after};
use crate::protocol::{Connection, Share, StopReason};

const SUSPEND_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_REMINDER: Duration = Duration::from_millis(500);
const LAST_REMINDER: Duration = Duration::from_secs(5);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

impl Instance {
    pub fn condemn(&mut self, doom: Doom, turn: &mut Turn<'_>) {
        self.thaw(turn);
        self.doom = Some(self.doom.map_or(doom, |earlier| earlier.merge(doom)));
    }

    /// Calls the doom off, and puts the instance back to work.
    pub fn pardon(&mut self, turn: &mut Turn<'_>) {
        if self.is_leaving() {
            turn.steer(self.lane, Share::NONE);
            self.phase = Phase::Running;
        }
        self.doom = None;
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

    /// Takes the next step towards the drain of a doomed instance.
    pub fn leave(&mut self, turn: &mut Turn<'_>) {
        let Some(doom) = self.doom.filter(|_| !self.is_leaving()) else {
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
        turn.steer_away_from(self.lane);
        self.phase = Phase::Draining(Drain::new(turn.now, doom.manner));
        if doom.manner == Manner::IfIdle {
            self.suspend(turn);
        } else {
            self.busy.outdate();
        }
    }

    /// Somebody is waiting for it to be gone.
    pub fn hurry(&mut self, now: Instant) {
        if let Phase::Draining(drain) = &mut self.phase {
            drain.hurry(now);
        }
    }

    fn progress(&mut self, connections: &[Connection], waiting: u32, turn: &Turn<'_>) -> Progress {
        let occupied = turn.now < self.occupied_until;
        let abandoned = self.abandoned_at.is_some_and(|at| turn.now >= at);
        let owes = (occupied || !abandoned).then_some(occupied || waiting > 0);
        let manner = self.manner();
        match &mut self.phase {
            Phase::Draining(drain) | Phase::Suspending { drain, .. } => {
                drain.see(connections, owes, manner, turn)
            }
            Phase::Starting | Phase::Running | Phase::Frozen | Phase::Stopping { .. } => {
                Progress::Waiting
            }
        }
    }

    /// Whether its own work could still keep it.
    fn heeds_busy(&self) -> bool {
        self.is_ready() && self.doom.is_some_and(Doom::is_automatic)
    }

    pub(super) fn defer_drain(&self, deadline: Option<Instant>) -> Option<Instant> {
        if self.heeds_busy() {
            self.busy.defer(deadline)
        } else {
            deadline
        }
    }

    pub(super) fn see_draining(
        &mut self,
        connections: &[Connection],
        waiting: u32,
        alone: bool,
        turn: &mut Turn<'_>,
    ) {
        let progress = self.progress(connections, waiting, turn);
        if progress == Progress::Waiting {
            self.busy.outdate();
        } else if !self.heeds_busy()
            || self
                .busy
                .is_free(progress == Progress::Done, self.lane, turn)
        {
            self.suspend(turn);
        } else if self.busy.is_busy() && alone {
            // One of its last clients has begun a job. New ones cannot wait for that.
            self.pardon(turn);
        }
    }

    /// A running app could accept between the last look and the signal; a suspended one cannot.
    fn suspend(&mut self, turn: &mut Turn<'_>) {
        if let Phase::Draining(drain) = &mut self.phase {
            drain.cursory = false;
            self.phase = Phase::Suspending {
                drain: drain.clone(),
                since: turn.now,
                still: false,
            };
            self.glance_at = turn.backoff(turn.now, SUSPEND_TIMEOUT);
            turn.act(Action::Suspend(self.lane));
        }
    }

    /// Takes in whether every process has stopped. One may be unable to, in a slow system call.
    pub(super) fn suspended(&mut self, all: bool, turn: &mut Turn<'_>) {
        let manner = self.manner();
        if let Phase::Suspending {
            drain,
            since,
            still,
        } = &mut self.phase
        {
            let timed_out = turn.now >= *since + SUSPEND_TIMEOUT;
            *still = all || timed_out && drain.is_overdue(manner, turn);
            if !*still && timed_out {
                self.resume(turn);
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
        match self.progress(connections, waiting, turn) {
            Progress::Waiting => return self.resume(turn),
            Progress::Done => {}
            Progress::Overdue(unfinished) => {
                // The next instance would not take those of an address that this one ignores.
                for (address, stall) in self.stalls.iter().enumerate().filter(|_| waiting > 0) {
                    if last || self.is_ready() && !self.is_abandoned() && !stall.is_served() {
                        turn.act(Action::Refuse {
                            lane: self.lane,
                            address: Some(address),
                        });
                    }
                }
                if unfinished > 0 {
                    turn.act(Action::Tell(
                        self.lane,
                        Notice::Cut {
                            connections: unfinished,
                        },
                    ));
                }
            }
        }
        self.phase = Phase::Stopping {
            since: turn.now,
            remind_after: Some(FIRST_REMINDER),
            killed: false,
        };
        turn.act(Action::Signal(self.lane));
    }

    fn resume(&mut self, turn: &mut Turn<'_>) {
        let Phase::Suspending { drain, .. } = &self.phase else {
            return;
        };
        self.phase = Phase::Draining(drain.clone());
        if self.manner() == Manner::IfIdle {
            self.pardon(turn);
            self.touch(turn);
        }
        turn.act(Action::Resume(self.lane));
    }

    /// An app that is stopping by itself accepts no more, and needs no signal.
    pub(super) fn stop_by_itself(&mut self, turn: &mut Turn<'_>) {
        self.says_stopping = true;
        if let Phase::Running = self.phase {
            self.condemn(
                Doom {
                    reason: StopReason::Exited,
                    manner: Manner::Firm,
                },
                turn,
            );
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
