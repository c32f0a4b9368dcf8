//! The life of one instance, from its start to the end of its last process.
//!
//! This file has its phases and what each piece of news does to them. `starting`, `running`
//! and `leaving` say what a look does in each phase, `moving` takes it to the other lane, and
//! `trouble` finds its failures.

mod leaving;
mod moving;
mod running;
mod starting;
mod trouble;

use std::time::{Duration, Instant};

use self::moving::Mobility;
use super::busy::Busy;
use super::doom::{Doom, Manner};
use super::drain::Drain;
use super::idle::Idle;
use super::lease::{Lease, Standing};
use super::recycle::{LONGEST_BATCH, Recycle};
use super::stall::Stall;
use super::{Action, Failure, Gate, News, Notice, Turn, after, earliest};
use crate::config::Settings;
use crate::protocol::{AppState, Lane, Sight, StopReason};

/// The longest times between two looks at the queues.
const GLANCE_STARTING: Duration = Duration::from_millis(50);
const GLANCE_BUSY: Duration = Duration::from_millis(250);
const GLANCE_QUIET: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Phase {
    Starting,
    Running,
    Frozen,
    /// New clients are steered away.
    Draining,
    /// The drain has ended, and the processes are told to stand still for a last look.
    Suspending {
        since: Instant,
        still: bool,
    },
    Stopping {
        since: Instant,
        remind_after: Option<Duration>,
        killed: bool,
    },
}

#[derive(Debug, Clone, Copy)]
struct Exit {
    clean: bool,
    gone: bool,
}

/// Whether the `draining` hook has told others that the instance is going.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Announcement {
    None,
    Pending,
    Made,
}

#[derive(Debug)]
pub struct Instance {
    lane: Lane,
    phase: Phase,
    pub began: Instant,
    pub ready_at: Option<Instant>,
    /// Set in every phase from `Draining` on.
    pub doom: Option<Doom>,
    /// Set from `Draining` on, and in `Running` while it waits for a calm moment.
    drain: Option<Drain>,
    mobility: Mobility,
    pub has_moved: bool,
    /// It does not have its lane yet: see [`Action::StartAside`].
    pub is_aside: bool,
    pub failure: Option<Failure>,
    /// The breaker has been told that it did well.
    pub credited: bool,
    pub gate: Gate,
    announcement: Announcement,
    /// From this time on it is taken to accept nothing more, and its queue is left to the next.
    abandoned_at: Option<Instant>,
    /// The time that it has asked for, to start or to stop.
    extended_to: Option<Instant>,
    /// What no look has followed yet: an exit, the sign of readiness, a `shutdown`.
    exit: Option<Exit>,
    signed: bool,
    shut: bool,
    /// It has sent `STOPPING=1`, perhaps before a look showed it to be ready.
    says_stopping: bool,
    /// Unless it accepts a connection by then, it has ended, well or with this failure.
    doubt: Option<(Instant, Option<Failure>)>,
    /// Until when it may still be working on what it has, though zso can see nothing.
    occupied_until: Instant,
    /// No freeze is tried before this time.
    unfrozen_until: Instant,
    glance_at: Instant,
    idle: Idle,
    /// The fleet wants its room, if it is idle.
    asked_to_yield: bool,
    /// What its processes last weighed.
    pub memory: u64,
    recycle: Recycle,
    busy: Busy,
    lease: Option<Lease>,
    pub has_passed_check: bool,
    stalls: Vec<Stall>,
}

impl Instance {
    pub fn state(&self) -> AppState {
        match self.phase {
            Phase::Starting => AppState::Starting,
            Phase::Running
                if self.announcement == Announcement::None
                    && (self.doom.is_none() || self.drain.is_none()) =>
            {
                AppState::Running
            }
            Phase::Frozen => AppState::Frozen,
            Phase::Running
            | Phase::Draining
            | Phase::Suspending { .. }
            | Phase::Stopping { .. } => AppState::Draining,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.ready_at.is_some()
    }

    /// Whether its drain has begun.
    pub fn is_leaving(&self) -> bool {
        match self.phase {
            Phase::Starting | Phase::Running | Phase::Frozen => false,
            Phase::Draining | Phase::Suspending { .. } | Phase::Stopping { .. } => true,
        }
    }

    /// Whether it could take a client now.
    pub fn can_accept(&self) -> bool {
        match self.phase {
            Phase::Running | Phase::Frozen | Phase::Draining => {
                self.is_ready() && self.abandoned_at.is_none()
            }
            Phase::Starting | Phase::Suspending { .. } | Phase::Stopping { .. } => false,
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Stopping { .. })
    }

    /// Whether it is giving up its turn under `exclusive`, and could still keep it.
    pub fn ends_turn(&self) -> bool {
        self.doom.is_some_and(Doom::ends_turn) && self.can_accept()
    }

    pub fn is_busy(&self) -> bool {
        self.busy.is_busy()
    }

    pub fn clients(&self) -> u64 {
        self.recycle.clients
    }

    pub fn last_active(&self) -> Instant {
        self.idle.last_active()
    }

    pub fn standing(&self) -> Option<Standing> {
        self.lease
            .filter(|_| matches!(self.phase, Phase::Running))
            .map(|lease| lease.standing)
    }

    pub fn has_expired(&self) -> bool {
        self.standing() == Some(Standing::Expired)
    }

    /// Returns whether the news calls for a look.
    pub fn hear(&mut self, news: News, turn: &mut Turn<'_>) -> bool {
        match news {
            News::Arrived { clients } => self.arrive(clients, turn),
            News::Suspended { all } => self.suspended(all, turn),
            News::Extend(time) => self.extended_to = self.extended_to.max(Some(turn.now + time)),
            News::Busy(busy) => self.busy.hear(busy, turn.now),
            News::Healthy(healthy) => {
                self.has_passed_check |= healthy;
                if let (Some(lease), Some(health)) = (&mut self.lease, &turn.rules.health) {
                    lease.hear(healthy, turn.now, health);
                }
            }
            News::Weighed { bytes } => self.memory = bytes,
            News::Ready => self.signed = true,
            News::Exited { clean, gone } => {
                self.exit = Some(Exit {
                    clean: clean && self.exit.is_none_or(|exit| exit.clean),
                    gone,
                });
            }
            News::Shut => self.shut = true,
            News::Unreachable => self.cast_doubt(Some(Failure::Unreachable), turn.now),
            News::Stopping => self.stop_by_itself(turn),
            News::Announced => self.announced(turn),
        }
        !matches!(
            news,
            News::Arrived { .. }
                | News::Suspended { .. }
                | News::Extend(_)
                | News::Healthy(_)
                | News::Weighed { .. }
        )
    }

    /// Moves on by what a look has shown. Returns why it ended, if no process is left.
    /// `alone` is whether the app has no other instance, and `last` whether none will follow.
    pub fn see(
        &mut self,
        sight: &Sight,
        alone: bool,
        last: bool,
        turn: &mut Turn<'_>,
    ) -> Option<StopReason> {
        let lane = self.lane;
        let waiting = sight.waiting(lane);
        let connections = sight
            .connections
            .as_ref()
            .map(|connections| &*connections[lane]);
        self.see_queues(sight, alone, turn);
        self.see_readiness(sight, turn);
        if let Some(reason) = self.see_exit(sight, turn) {
            let clients = self.recycle.clients.saturating_sub(waiting.into());
            turn.act(Action::Tell(lane, Notice::Ended { reason, clients }));
            return Some(reason);
        }
        if !self.is_stopping() && self.failure.is_none() {
            self.see_trouble(connections, waiting, turn);
        }

        // One that was told to leave as it started still has to serve its queue.
        if matches!(self.phase, Phase::Draining) && !self.is_ready() && waiting > 0 {
            self.see_starting(turn);
        }
        match (&self.phase, connections) {
            (Phase::Starting, _) => self.see_starting(turn),
            (Phase::Running, connections) => self.see_running(connections, waiting, alone, turn),
            (Phase::Frozen, _) => self.see_frozen(turn),
            (Phase::Draining, Some(connections)) => {
                self.see_draining(connections, sight, alone, last, turn)
            }
            (Phase::Suspending { still: true, .. }, Some(connections)) => {
                self.see_still(connections, waiting, last, turn)
            }
            (Phase::Suspending { still: false, .. }, _) => turn.act(Action::Suspend(lane)),
            (Phase::Stopping { .. }, _) => self.see_stopping(turn),
            (Phase::Draining | Phase::Suspending { still: true, .. }, None) => {}
        }

        self.glance_at = match self.phase {
            Phase::Starting => turn.backoff(self.began, GLANCE_STARTING),
            Phase::Running | Phase::Draining if waiting > 0 => {
                turn.backoff(self.began, GLANCE_BUSY)
            }
            Phase::Running | Phase::Frozen | Phase::Draining => {
                turn.backoff(self.began, GLANCE_QUIET)
            }
            Phase::Suspending { since, .. } | Phase::Stopping { since, .. } => {
                turn.backoff(since, GLANCE_BUSY)
            }
        };
        None
    }

    /// When the connections must be looked at next.
    pub fn census_at(&self, alone: bool, rules: &Settings) -> Option<Instant> {
        let trouble = self.trouble_at(rules);
        match &self.phase {
            Phase::Starting => trouble,
            Phase::Running => earliest([
                trouble,
                self.busy.defer(self.rest_at(alone, rules)),
                self.drain_at(),
                self.move_at(),
            ]),
            Phase::Draining => earliest([trouble, self.drain_at()]),
            Phase::Suspending { since, still, .. } => still.then_some(*since),
            Phase::Frozen | Phase::Stopping { .. } => None,
        }
    }

    /// When it must be looked at next.
    pub fn deadline(&self, alone: bool, rules: &Settings) -> Option<Instant> {
        let limit = match self.phase {
            Phase::Starting => self.start_deadline(rules),
            Phase::Running => self.lease.map(|lease| lease.deadline()),
            Phase::Frozen => {
                let idle = after(self.last_active(), running::idle_timeout(rules));
                return earliest([idle, after(self.began, rules.max_age)]);
            }
            Phase::Stopping {
                since,
                killed: false,
                ..
            } => self.kill_at(since, rules),
            Phase::Draining | Phase::Suspending { .. } | Phase::Stopping { .. } => None,
        };
        earliest([Some(self.glance_at), self.census_at(alone, rules), limit])
    }

    /// How long its arrivals may go unread.
    pub fn batch(&self, now: Instant, rules: &Settings) -> Duration {
        if self.doom.is_some() {
            LONGEST_BATCH
        } else {
            self.recycle.batch(now, rules)
        }
    }

    fn manner(&self) -> Manner {
        self.doom.map_or(Manner::IfIdle, |doom| doom.manner)
    }
}
