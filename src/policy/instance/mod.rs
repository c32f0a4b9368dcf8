//! The life of one instance, from its start to the end of its last process.
//!
//! This file has its phases and what each event does to them. `starting`, `running`, `dormant`
//! and `leaving` say what an observation does in each phase, `moving` takes it to the other lane,
//! and `failures` finds its failures.

mod dormant;
mod failures;
mod held;
mod leaving;
mod moving;
mod running;
mod starting;

use std::time::{Duration, Instant};

pub use self::dormant::RestoreFor;
use self::dormant::{Hibernation, Stage};
use super::busy::Busy;
use super::drain::Drain;
use super::history::Handshakes;
use super::idle::Idle;
use super::lease::{Lease, LeaseState};
use super::needs::Hold;
use super::recycle::{LONGEST_BATCH, Recycle};
use super::stall::Stall;
use super::stop_request::{StopMode, StopRequest};
use super::{AcceptLimit, Action, Failure, InstanceEvent, LogEvent, PolicyContext, earliest};
use crate::config::Settings;
use crate::protocol::{AppState, Lane, Observation, StopReason};

/// The longest times between two observations of the queues.
const POLL_STARTING: Duration = Duration::from_millis(50);
const POLL_BUSY: Duration = Duration::from_millis(250);
const POLL_QUIET: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Phase {
    Starting,
    Running,
    /// Frozen or hibernated.
    Dormant(Stage),
    /// New clients are steered away.
    Draining,
    /// The drain has ended, and the processes are told to stand still for a last observation.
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
struct ExitReport {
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
enum MoveState {
    Settled,
    /// New clients go to the other lane, and it takes the last ones of its own.
    Preparing {
        since: Instant,
        observe_at: Instant,
        /// `None` if no client has been steered to its lane lately.
        handshakes: Option<Handshakes>,
    },
    Moving,
    /// A move has failed.
    Immovable,
}

#[derive(Debug)]
pub struct InstancePolicy {
    lane: Lane,
    phase: Phase,
    pub began: Instant,
    pub ready_at: Option<Instant>,
    /// Set in every phase from `Draining` on.
    pub stop_request: Option<StopRequest>,
    /// Set from `Draining` on, and in `Running` while it waits for a calm moment.
    drain: Option<Drain>,
    move_state: MoveState,
    pub has_moved: bool,
    /// It does not have its lane yet: see [`Action::StartAside`].
    pub is_aside: bool,
    pub failure: Option<Failure>,
    /// The breaker has been told that it did well.
    pub credited: bool,
    pub gate: AcceptLimit,
    announcement: Announcement,
    /// From this time on it is taken to accept nothing more, and its queue is left to the next.
    abandoned_at: Option<Instant>,
    /// The time that it has asked for, to start or to stop.
    extended_to: Option<Instant>,
    /// What no observation has followed yet: an exit, the sign of readiness, a `shutdown`.
    exit: Option<ExitReport>,
    signed: bool,
    shut: bool,
    /// It is not ready, and does not seem to work on that.
    is_resting: bool,
    /// It has sent `STOPPING=1`, perhaps before an observation showed it to be ready.
    says_stopping: bool,
    /// Unless it accepts a connection by then, it has ended, well or with this failure.
    suspicion: Option<(Instant, Option<Failure>)>,
    /// Until when it may still be working on what it has, though zso can see nothing.
    occupied_until: Instant,
    /// No freeze is tried before this time.
    unfrozen_until: Instant,
    hibernation: Hibernation,
    poll_queues_at: Instant,
    idle: Idle,
    hold: Hold,
    /// When it was last looked at, if a dependent was connected to it then.
    pool_seen_at: Option<Instant>,
    /// The fleet wants its room, if it is idle.
    asked_to_yield: bool,
    /// The memory that its processes last used.
    pub memory: u64,
    recycle: Recycle,
    busy: Busy,
    lease: Option<Lease>,
    pub has_passed_check: bool,
    stalls: Vec<Stall>,
}

fn idle_timeout(settings: &Settings) -> Option<Duration> {
    settings.idle_timeout.filter(|_| !settings.keep_awake)
}

impl InstancePolicy {
    pub fn state(&self) -> AppState {
        match self.phase {
            Phase::Starting => AppState::Starting,
            Phase::Running
                if self.announcement == Announcement::None
                    && (self.stop_request.is_none() || self.drain.is_none()) =>
            {
                AppState::Running
            }
            Phase::Dormant(_) => self.dormant_state(),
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
            Phase::Starting | Phase::Running | Phase::Dormant(_) => false,
            Phase::Draining | Phase::Suspending { .. } | Phase::Stopping { .. } => true,
        }
    }

    /// Whether it could take a client now.
    pub fn can_accept(&self) -> bool {
        match self.phase {
            Phase::Running | Phase::Dormant(Stage::Frozen) | Phase::Draining => {
                self.is_ready() && self.abandoned_at.is_none()
            }
            Phase::Starting
            | Phase::Dormant(_)
            | Phase::Suspending { .. }
            | Phase::Stopping { .. } => false,
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Stopping { .. })
    }

    /// Whether it is giving up its turn under `exclusive`, and could still keep it.
    pub fn ends_turn(&self) -> bool {
        self.stop_request.is_some_and(StopRequest::ends_turn)
            && (self.can_accept() || self.is_hibernating())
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

    pub fn lease_state(&self) -> Option<LeaseState> {
        self.lease
            .filter(|_| matches!(self.phase, Phase::Running))
            .map(|lease| lease.lease_state)
    }

    pub fn has_expired(&self) -> bool {
        self.lease_state() == Some(LeaseState::Expired)
    }

    /// Returns whether the event calls for an observation.
    pub fn on_event(&mut self, event: InstanceEvent, cx: &mut PolicyContext<'_>) -> bool {
        match event {
            InstanceEvent::Arrived { clients } => self.arrive(clients, cx),
            InstanceEvent::Suspended { all } => self.suspended(all, cx),
            InstanceEvent::Saved { bytes } => self.on_saved(bytes, cx),
            InstanceEvent::InMemory => self.on_in_memory(cx),
            InstanceEvent::Extend(time) => {
                self.extended_to = self.extended_to.max(Some(cx.now + time))
            }
            InstanceEvent::Busy(busy) => self.busy.on_event(busy, cx.now),
            InstanceEvent::Healthy(healthy) => {
                self.has_passed_check |= healthy;
                if let (Some(lease), Some(health)) = (&mut self.lease, &cx.settings.health) {
                    lease.on_event(healthy, cx.now, health);
                }
            }
            InstanceEvent::Memory { bytes } => self.memory = bytes,
            InstanceEvent::Resting(is_resting) => self.is_resting = is_resting,
            InstanceEvent::Ready => self.signed = true,
            InstanceEvent::Exited { clean, gone } => {
                self.exit = Some(ExitReport {
                    clean: clean && self.exit.is_none_or(|exit| exit.clean),
                    gone,
                });
            }
            InstanceEvent::Shut => self.shut = true,
            InstanceEvent::Unreachable => self.suspect(Some(Failure::Unreachable), cx.now),
            InstanceEvent::Stopping => self.stop_by_itself(cx),
            InstanceEvent::Misstarted => self.cancel_start(cx),
            InstanceEvent::Announced => self.announced(cx),
        }
        self.restore_for().is_some()
            || !matches!(
                event,
                InstanceEvent::Arrived { .. }
                    | InstanceEvent::Suspended { .. }
                    | InstanceEvent::Extend(_)
                    | InstanceEvent::Resting(_)
                    | InstanceEvent::Healthy(_)
                    | InstanceEvent::Memory { .. }
            )
    }

    /// Moves on by what an observation has shown. Returns why it ended, if no process is left.
    /// `alone` is whether the app has no other instance, and `last` whether none will follow.
    pub fn observe(
        &mut self,
        observation: &Observation,
        alone: bool,
        last: bool,
        cx: &mut PolicyContext<'_>,
    ) -> Option<StopReason> {
        let lane = self.lane;
        let waiting = observation.waiting(lane);
        let connections = observation
            .connections
            .as_ref()
            .map(|connections| &*connections[lane]);
        self.excuse_stall(cx);
        self.observe_queues(observation, alone, cx);
        self.observe_readiness(observation, cx);
        if let Some(reason) = self.observe_exit(observation, cx) {
            let clients = self.recycle.clients.saturating_sub(waiting.into());
            cx.act(Action::Log(lane, LogEvent::Ended { reason, clients }));
            return Some(reason);
        }
        if !self.is_stopping() && !self.is_hibernating() && self.failure.is_none() {
            self.observe_failures(connections, waiting, cx);
        }

        // One that was told to leave as it started still has to serve its queue.
        if matches!(self.phase, Phase::Draining) && !self.is_ready() && waiting > 0 {
            self.observe_starting(cx);
        }
        match (&self.phase, connections) {
            (Phase::Starting, _) => self.observe_starting(cx),
            (Phase::Running, connections) => self.observe_running(connections, waiting, alone, cx),
            (&Phase::Dormant(stage), _) => self.observe_dormant(stage, cx),
            (Phase::Draining, Some(connections)) => {
                self.observe_draining(connections, observation, alone, last, cx)
            }
            (Phase::Suspending { still: true, .. }, Some(connections)) => {
                self.observe_suspended(connections, waiting, last, cx)
            }
            (Phase::Suspending { still: false, .. }, _) => cx.act(Action::Suspend(lane)),
            (Phase::Stopping { .. }, _) => self.observe_stopping(cx),
            (Phase::Draining | Phase::Suspending { still: true, .. }, None) => {}
        }

        self.poll_queues_at = match self.phase {
            Phase::Starting => cx.backoff(self.began, POLL_STARTING),
            Phase::Running | Phase::Draining if waiting > 0 => cx.backoff(self.began, POLL_BUSY),
            Phase::Running | Phase::Dormant(_) | Phase::Draining => {
                cx.backoff(self.began, POLL_QUIET)
            }
            Phase::Suspending { since, .. } | Phase::Stopping { since, .. } => {
                cx.backoff(since, POLL_BUSY)
            }
        };
        None
    }

    /// When the connections must be looked at next.
    pub fn poll_connections_at(&self, alone: bool, settings: &Settings) -> Option<Instant> {
        let failures = self.failure_deadline(settings);
        match &self.phase {
            Phase::Starting => failures,
            Phase::Running => earliest([
                failures,
                self.busy.defer(self.rest_at(alone, settings)),
                self.drain_at(alone),
                self.move_at(),
            ]),
            Phase::Draining => earliest([failures, self.drain_at(alone)]),
            Phase::Suspending { since, still, .. } => still.then_some(*since),
            Phase::Dormant(_) | Phase::Stopping { .. } => None,
        }
    }

    /// When it must be looked at next.
    pub fn deadline(&self, alone: bool, settings: &Settings) -> Option<Instant> {
        let limit = match self.phase {
            Phase::Starting => self.start_deadline(settings),
            Phase::Running => self.lease.map(|lease| lease.deadline()),
            Phase::Dormant(stage) => return self.dormant_deadline(stage, settings),
            Phase::Stopping {
                since,
                killed: false,
                ..
            } => self.kill_at(since, settings),
            Phase::Draining | Phase::Suspending { .. } | Phase::Stopping { .. } => None,
        };
        earliest([
            Some(self.poll_queues_at),
            self.poll_connections_at(alone, settings),
            limit,
        ])
    }

    /// How long its arrivals may go unread.
    pub fn batch(&self, now: Instant, settings: &Settings) -> Duration {
        if self.stop_request.is_some() {
            LONGEST_BATCH
        } else {
            self.recycle.batch(now, settings)
        }
    }

    fn mode(&self) -> StopMode {
        self.stop_request
            .map_or(StopMode::IfIdle, |stop_request| stop_request.mode)
    }
}
