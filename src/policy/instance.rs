//! The life of one instance, from its start to the end of its last process.
//!
//! It never gets the stop signal while it could still accept, or holds a connection that it
//! may owe an answer, unless the drain's time is up: new clients are steered away, the drain
//! ends, the processes are suspended, and only a second look at them allows the signal.

use std::time::{Duration, Instant};

use super::drain::{Drain, Progress};
use super::idle::Idle;
use super::recycle::{LONGEST_BATCH, Moment, Recycle};
use super::stall::{Service, Stall};
use super::{Action, Failure, Haste, Notice, Turn, earliest};
use crate::config::Lifecycle;
use crate::protocol::{AppState, Connection, Lane, Sight, StopReason};

/// The longest times between two looks at the queues.
const GLANCE_STARTING: Duration = Duration::from_millis(50);
const GLANCE_BUSY: Duration = Duration::from_millis(250);
const GLANCE_QUIET: Duration = Duration::from_secs(5);
/// A start that takes this long is probed on every address, since the app may not serve the
/// one where the client waits.
const PROBE_ALL_AFTER: Duration = Duration::from_millis(250);
/// How long the processes that an exit has left get to show that they serve.
const DOUBT: Duration = Duration::from_secs(1);
const SUSPEND_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_REMINDER: Duration = Duration::from_millis(50);
const LAST_REMINDER: Duration = Duration::from_secs(4);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Phase {
    Starting,
    Running,
    Draining(Drain),
    /// The drain has ended, and the processes are told to stand still for a last look.
    Suspending {
        drain: Drain,
        since: Instant,
        still: bool,
    },
    Stopping {
        reason: StopReason,
        since: Instant,
        remind_after: Duration,
        killed: bool,
    },
}

#[derive(Debug, Clone, Copy)]
struct Exit {
    clean: bool,
    gone: bool,
}

#[derive(Debug)]
pub struct Instance {
    lane: Lane,
    phase: Phase,
    pub began: Instant,
    /// It has accepted a connection.
    pub ready: bool,
    pub failed: bool,
    /// It is given a moment, and not `stopTimeout`, to act on the stop signal.
    aborted: bool,
    /// An exit that no look has followed yet.
    exit: Option<Exit>,
    /// The first process has ended well, and what it left is either a daemon or debris.
    doubt_until: Option<Instant>,
    glance_at: Instant,
    idle: Idle,
    recycle: Recycle,
    stalls: Vec<Stall>,
}

impl Instance {
    pub fn start(lane: Lane, sight: &Sight, turn: &mut Turn<'_>) -> Instance {
        turn.steer(lane);
        turn.act(Action::Start(lane));
        if sight.waiting(lane) == 0 {
            turn.act(Action::Probe);
        }
        Instance {
            lane,
            phase: Phase::Starting,
            began: turn.now,
            ready: false,
            failed: false,
            aborted: false,
            exit: None,
            doubt_until: None,
            glance_at: turn.backoff(turn.now, GLANCE_STARTING),
            idle: Idle::Active(turn.now),
            recycle: Recycle::default(),
            stalls: vec![Stall::default(); sight.queues.len()],
        }
    }

    pub fn state(&self) -> AppState {
        match self.phase {
            Phase::Starting => AppState::Starting,
            Phase::Running => AppState::Running,
            Phase::Draining(_) | Phase::Suspending { .. } | Phase::Stopping { .. } => {
                AppState::Draining
            }
        }
    }

    /// Whether it has had the stop signal.
    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Stopping { .. })
    }

    pub fn touch(&mut self, now: Instant) {
        self.idle = Idle::Active(now);
    }

    pub fn arrive(&mut self, clients: u32, turn: &mut Turn<'_>) {
        self.touch(turn.now);
        // The next client often comes because the first has been served.
        self.glance_at = self.glance_at.min(if self.ready {
            turn.now + GLANCE_BUSY
        } else {
            turn.now
        });
        let moment = self.recycle.count(clients, turn);
        if let (Phase::Starting | Phase::Running, Some(moment)) = (&self.phase, moment) {
            self.begin_recycle(moment, turn);
        }
    }

    pub fn exit(&mut self, clean: bool, gone: bool) {
        self.exit = Some(Exit {
            clean: clean && self.exit.is_none_or(|exit| exit.clean),
            gone,
        });
    }

    /// An app that shuts its listener down is about to exit. New clients go to the other
    /// lane meanwhile, and it gets the same moment as any other that has ended.
    pub fn shut(&mut self, turn: &mut Turn<'_>) {
        turn.steer(!self.lane);
        self.doubt_until.get_or_insert(turn.now + DOUBT);
    }

    /// Drains it because a user or the supervisor wants it gone.
    pub fn dismiss(&mut self, haste: Haste, turn: &mut Turn<'_>) {
        self.aborted |= haste == Haste::Abort;
        if let Some(drain) = self.drain(StopReason::Requested, turn) {
            drain.hurry(turn.now);
            drain.skipped |= haste != Haste::Drain;
        }
    }

    fn begin_recycle(&mut self, moment: Moment, turn: &mut Turn<'_>) {
        if let (Some(drain), Moment::Forced) = (self.drain(StopReason::MaxRequests, turn), moment) {
            drain.hurry(turn.now);
        }
    }

    /// Gives up on an instance that will accept nothing more.
    fn abandon(&mut self, reason: StopReason, turn: &mut Turn<'_>) {
        if let Some(drain) = self.drain(reason, turn) {
            drain.abandoned = true;
        }
    }

    fn fail(&mut self, failure: Failure, turn: &mut Turn<'_>) {
        let reason = match failure {
            Failure::ExitedEarly | Failure::Crashed => StopReason::Crashed,
            Failure::NeverReady | Failure::Hung => StopReason::Unhealthy,
        };
        if !std::mem::replace(&mut self.failed, true)
            && let Some(drain) = self.drain(reason, turn)
        {
            (drain.reason, drain.abandoned) = (reason, true);
            turn.act(Action::Tell(self.lane, Notice::Failed(failure)));
        }
    }

    /// The drain, which begins now if it had not; none once the signal is out.
    fn drain(&mut self, reason: StopReason, turn: &mut Turn<'_>) -> Option<&mut Drain> {
        if let Phase::Starting | Phase::Running = self.phase {
            // With no process left there is nobody to keep the clients from.
            if !self.exit.is_some_and(|exit| exit.gone) {
                turn.steer(!self.lane);
            }
            self.phase = Phase::Draining(Drain::new(reason, turn.now));
        }
        match &mut self.phase {
            Phase::Draining(drain) | Phase::Suspending { drain, .. } => {
                // An idle stop is called off by a client. Any other reason must not be.
                if drain.reason == StopReason::Idle {
                    drain.reason = reason;
                }
                Some(drain)
            }
            Phase::Starting | Phase::Running | Phase::Stopping { .. } => None,
        }
    }

    /// Moves on by what a look has shown. Returns why it ended, if no process is left.
    pub fn see(&mut self, sight: &Sight, last: bool, turn: &mut Turn<'_>) -> Option<StopReason> {
        let lane = self.lane;
        let waiting = sight.waiting(lane);
        let connections = sight
            .connections
            .as_ref()
            .map(|connections| &*connections[lane]);
        self.see_queues(sight, turn);
        if let Some(reason) = self.see_exit(turn) {
            let clients = self.recycle.clients.saturating_sub(waiting.into());
            turn.act(Action::Tell(lane, Notice::Ended { reason, clients }));
            return Some(reason);
        }
        if !self.is_stopping() && !self.failed {
            self.see_trouble(connections, waiting, turn);
        }
        if let Phase::Draining(drain) = &mut self.phase
            && sight.waiting(!lane) > 0
        {
            drain.hurry(turn.now);
        }

        let stop_timeout = self.stop_timeout(turn.rules);
        match (&mut self.phase, connections) {
            (Phase::Starting, _) => {
                if turn.now >= self.began + PROBE_ALL_AFTER && *turn.front == lane {
                    turn.act(Action::Probe);
                }
            }
            (Phase::Running, Some(connections)) => self.see_running(connections, waiting, turn),
            (Phase::Draining(drain), Some(connections)) => {
                if drain.see(connections, waiting, turn) != Progress::Waiting {
                    self.suspend(turn);
                }
            }
            (
                Phase::Suspending {
                    drain, still: true, ..
                },
                Some(connections),
            ) => {
                match drain.see(connections, waiting, turn) {
                    Progress::Waiting => self.resume(turn),
                    Progress::Done => self.signal(0, turn),
                    Progress::Overdue(unfinished) => {
                        // No later instance would take them.
                        if last && waiting > 0 {
                            turn.act(Action::Refuse {
                                lane,
                                address: None,
                            });
                        }
                        self.signal(unfinished, turn);
                    }
                }
            }
            (Phase::Suspending { still: false, .. }, _) => turn.act(Action::Suspend(lane)),
            (
                Phase::Stopping {
                    since,
                    remind_after,
                    killed,
                    ..
                },
                _,
            ) => {
                if turn.has_passed(*since, stop_timeout) {
                    // Again at each look: a process may have forked as it was killed.
                    turn.act(Action::Kill(lane));
                    if !std::mem::replace(killed, true) {
                        turn.act(Action::Tell(lane, Notice::Killed));
                    }
                } else if *remind_after < LAST_REMINDER && turn.now >= *since + *remind_after {
                    *remind_after *= 2;
                    turn.act(Action::Remind(lane));
                }
            }
            (Phase::Running | Phase::Draining(_) | Phase::Suspending { .. }, None) => {}
        }

        self.glance_at = match self.phase {
            Phase::Starting => turn.backoff(self.began, GLANCE_STARTING),
            Phase::Running | Phase::Draining(_) if waiting > 0 => {
                turn.backoff(self.began, GLANCE_BUSY)
            }
            Phase::Running | Phase::Draining(_) => turn.backoff(self.began, GLANCE_QUIET),
            Phase::Suspending { since, .. } | Phase::Stopping { since, .. } => {
                turn.backoff(since, GLANCE_BUSY)
            }
        };
        None
    }

    fn see_queues(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        for (stall, queue) in self.stalls.iter_mut().zip(sight.lane(self.lane)) {
            stall.see(queue, turn.now);
        }
        if sight
            .lane(self.lane)
            .any(|queue| queue.moved || queue.blind || queue.waiting > 0)
        {
            self.touch(turn.now);
        }
        if !sight.lane(self.lane).any(|queue| queue.moved) {
            return;
        }
        if *turn.front == self.lane {
            self.doubt_until = None;
        }
        if !self.ready && !self.failed {
            self.ready = true;
            if let Phase::Starting = self.phase {
                self.phase = Phase::Running;
            }
            turn.act(Action::Tell(
                self.lane,
                Notice::Ready {
                    after: turn.now - self.began,
                },
            ));
        }
    }

    fn see_exit(&mut self, turn: &mut Turn<'_>) -> Option<StopReason> {
        let Exit { clean, gone } = self.exit?;
        if self.is_stopping() {
            if !gone {
                turn.act(Action::Signal(self.lane));
            }
        } else if !self.ready && (gone || !clean) {
            self.fail(Failure::ExitedEarly, turn);
        } else if !clean {
            self.fail(Failure::Crashed, turn);
        } else if gone {
            self.abandon(StopReason::Exited, turn);
        } else if self.ready {
            self.doubt_until = Some(turn.now + DOUBT);
            if *turn.front == self.lane {
                turn.act(Action::Probe);
            }
        }
        self.exit = None;
        match &self.phase {
            Phase::Draining(drain) | Phase::Suspending { drain, .. } => {
                gone.then_some(drain.reason)
            }
            Phase::Stopping { reason, .. } => gone.then_some(*reason),
            Phase::Starting | Phase::Running => None,
        }
    }

    /// Finds an instance that has processes but does not serve.
    fn see_trouble(
        &mut self,
        connections: Option<&[Connection]>,
        waiting: u32,
        turn: &mut Turn<'_>,
    ) {
        let (lane, patience) = (self.lane, turn.rules.start_timeout);
        if !self.ready && turn.has_passed(self.began, patience) {
            turn.act(Action::Refuse {
                lane,
                address: None,
            });
            return self.fail(Failure::NeverReady, turn);
        }
        let Some(connections) = connections else {
            return;
        };
        let holds_none = !connections.iter().any(Connection::is_open);
        if self
            .doubt_until
            .take_if(|until| turn.now >= *until)
            .is_some()
        {
            let draining = self.state() == AppState::Draining;
            let shut = !draining && *turn.front != lane;
            if !self.ready {
                return self.fail(Failure::ExitedEarly, turn);
            } else if !holds_none && !shut {
                self.doubt_until = Some(turn.now + DOUBT);
            } else if waiting > 0 || !draining {
                return self.abandon(StopReason::Exited, turn);
            }
        }
        for address in (0..self.stalls.len())
            .filter(|_| self.ready)
            .collect::<Vec<_>>()
        {
            match self.stalls[address].expire(patience, turn.now) {
                Some(Service::Served) if holds_none => self.fail(Failure::Hung, turn),
                Some(Service::Served) | None => {}
                Some(known @ (Service::Unknown | Service::Shunned)) => {
                    turn.act(Action::Refuse {
                        lane,
                        address: Some(address),
                    });
                    if known == Service::Unknown {
                        turn.act(Action::Tell(lane, Notice::Unserved { address }));
                    }
                }
            }
        }
    }

    fn see_running(&mut self, connections: &[Connection], waiting: u32, turn: &mut Turn<'_>) {
        if let Some(moment) = self.recycle.see(connections, waiting, turn) {
            return self.begin_recycle(moment, turn);
        }
        if waiting > 0 || connections.iter().any(Connection::is_open) {
            return self.touch(turn.now);
        }
        let idle_for = self.idle.see_none(turn.now);
        if turn
            .rules
            .idle_timeout
            .is_some_and(|timeout| idle_for >= timeout)
        {
            self.drain(StopReason::Idle, turn);
            self.suspend(turn);
        }
    }

    /// A running app could accept between the last look and the signal; a suspended one cannot.
    fn suspend(&mut self, turn: &mut Turn<'_>) {
        if let Phase::Draining(drain) = &self.phase {
            self.phase = Phase::Suspending {
                drain: drain.clone(),
                since: turn.now,
                still: false,
            };
            turn.act(Action::Suspend(self.lane));
        }
    }

    /// Takes in whether every process has stopped. One may be unable to, in a slow system call.
    pub fn suspended(&mut self, all: bool, turn: &mut Turn<'_>) {
        if let Phase::Suspending {
            drain,
            since,
            still,
        } = &mut self.phase
        {
            *still = all || drain.is_overdue(turn) && turn.now >= *since + SUSPEND_TIMEOUT;
            if !*still && turn.now >= *since + SUSPEND_TIMEOUT {
                self.resume(turn);
            }
        }
    }

    fn resume(&mut self, turn: &mut Turn<'_>) {
        let Phase::Suspending { drain, .. } = &self.phase else {
            return;
        };
        if drain.reason == StopReason::Idle {
            turn.steer(self.lane);
            self.phase = Phase::Running;
            self.touch(turn.now);
        } else {
            self.phase = Phase::Draining(drain.clone());
        }
        turn.act(Action::Resume(self.lane));
    }

    fn signal(&mut self, unfinished: usize, turn: &mut Turn<'_>) {
        let Phase::Suspending { drain, .. } = &self.phase else {
            return;
        };
        self.phase = Phase::Stopping {
            reason: drain.reason,
            since: turn.now,
            remind_after: FIRST_REMINDER,
            killed: false,
        };
        if unfinished > 0 {
            turn.act(Action::Tell(
                self.lane,
                Notice::Cut {
                    connections: unfinished,
                },
            ));
        }
        turn.act(Action::Signal(self.lane));
    }

    fn stop_timeout(&self, rules: &Lifecycle) -> Option<Duration> {
        rules
            .stop_timeout
            .into_iter()
            .chain(self.aborted.then_some(ABORT_TIMEOUT))
            .min()
    }

    /// When the connections must be looked at next.
    pub fn census_at(&self, rules: &Lifecycle) -> Option<Instant> {
        let stalls = self.stalls.iter().filter(|_| self.ready);
        let stall = stalls
            .filter_map(|stall| stall.deadline(rules.start_timeout))
            .min();
        let trouble = earliest([stall, self.doubt_until]).filter(|_| !self.failed);
        match &self.phase {
            Phase::Starting => trouble,
            Phase::Running => {
                let idle = rules
                    .idle_timeout
                    .map(|timeout| self.idle.deadline(timeout));
                earliest([trouble, idle, self.recycle.deadline(rules)])
            }
            Phase::Draining(drain) => earliest([trouble, drain.deadline(rules)]),
            Phase::Suspending { since, still, .. } => still.then_some(*since),
            Phase::Stopping { .. } => None,
        }
    }

    /// When it must be looked at next.
    pub fn deadline(&self, rules: &Lifecycle) -> Option<Instant> {
        let limit = match self.phase {
            Phase::Stopping {
                since,
                killed: false,
                ..
            } => self.stop_timeout(rules).map(|timeout| since + timeout),
            Phase::Starting => rules.start_timeout.map(|timeout| self.began + timeout),
            Phase::Running
            | Phase::Draining(_)
            | Phase::Suspending { .. }
            | Phase::Stopping { .. } => None,
        };
        earliest([Some(self.glance_at), self.census_at(rules), limit])
    }

    /// How long its arrivals may go unread.
    pub fn batch(&self, now: Instant, rules: &Lifecycle) -> Duration {
        match self.phase {
            Phase::Starting | Phase::Running => self.recycle.batch(now, rules),
            Phase::Draining(_) | Phase::Suspending { .. } | Phase::Stopping { .. } => LONGEST_BATCH,
        }
    }
}
