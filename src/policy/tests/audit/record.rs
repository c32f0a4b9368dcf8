//! What has been asked of an instance and done to it, as far as that shows outside the policy.

use std::time::Instant;

use crate::config::Settings;
use crate::policy::{Event, FleetCommand, InstanceEvent, ShutdownMode};
use crate::protocol::{Command, Lane};

#[derive(Debug, Default)]
pub struct FailureRecord {
    pub began: Option<Instant>,
    pub was_ready: bool,
    clients: u64,
    memory: u64,
    /// When there first was a reason to stop it that `drainTimeout` applies to. An idle stop and
    /// the end of a turn are no such reasons.
    due_since: Option<Instant>,
    /// Since when its status has been `draining`.
    pub draining_since: Option<Instant>,
    /// It has been asked to go in a way that steers at once and for good.
    pub is_urgent: bool,
    /// Another app waits for its turn.
    pub ends_turn: bool,
    /// A user has asked for a stop with no drain.
    pub is_hasty: bool,
    pub has_failed: bool,
    /// It does not take every client that comes.
    pub is_limited: bool,
    /// The stop that its app is in, which holds for later instances too.
    pub shutting_down: Option<ShutdownMode>,
    /// The `draining` hook has run for a drain that nothing calls off.
    pub is_announced: bool,
    is_aside: bool,
    pub is_moving: bool,
    pub is_immovable: bool,
    /// How many connections it was reported to be cut with.
    pub counted: usize,
    pub signalled_at: Option<Instant>,
    /// Its drain was overdue then, and it had not taken its queue.
    pub has_left_queue: bool,
}

impl FailureRecord {
    /// The record of the instance that starts on the same lane.
    pub fn next(&self, is_aside: bool, now: Instant) -> FailureRecord {
        let mut record = FailureRecord {
            began: Some(now),
            is_aside,
            ..FailureRecord::default()
        };
        // A reload's next owner has instances of its own.
        if let Some(shutdown_mode) = self
            .shutting_down
            .filter(|&shutdown_mode| shutdown_mode > ShutdownMode::Gentle)
        {
            record.retire(shutdown_mode, now);
        }
        record
    }

    /// Returns whether the instance has changed its lane.
    pub fn on_event(
        &mut self,
        lane: Lane,
        event: &Event,
        settings: &Settings,
        now: Instant,
    ) -> bool {
        let mut is_due = false;
        match *event {
            Event::Command(Command::Stop { now }) => {
                (is_due, self.is_urgent) = (true, true);
                self.is_hasty |= now;
            }
            Event::Command(Command::Restart { now } | Command::Sleep { now }) => {
                is_due = true;
                self.is_hasty |= now;
            }
            // It makes a restart of an idle stop.
            Event::Command(Command::Wake | Command::WakeFor(_)) => {
                is_due = self.draining_since.is_some()
            }
            Event::Shutdown(shutdown_mode) => self.retire(shutdown_mode, now),
            Event::WindDown(shutdown_mode) => {
                is_due = true;
                self.shutting_down = self.shutting_down.max(Some(shutdown_mode));
            }
            Event::Fleet(FleetCommand::EndTurn) => self.ends_turn = true,
            Event::Fleet(FleetCommand::KeepTurn) => self.ends_turn = false,
            Event::On(it, InstanceEvent::Arrived { clients }) if it == lane => {
                self.clients += u64::from(clients)
            }
            Event::On(it, InstanceEvent::Memory { bytes }) if it == lane => self.memory = bytes,
            Event::Moved(has_moved) if std::mem::take(&mut self.is_moving) => {
                if has_moved {
                    return !std::mem::take(&mut self.is_aside);
                }
                (is_due, self.is_immovable) = (true, true);
            }
            _ => {}
        }
        let is_too_big = (settings.max_memory).is_some_and(|limit| self.memory > limit.get());
        self.is_urgent |= is_too_big;
        if is_due
            || is_too_big
            || (settings.max_requests).is_some_and(|limit| self.clients >= limit.get())
            || (self.began.zip(settings.max_age)).is_some_and(|(began, age)| now >= began + age)
        {
            self.due_since.get_or_insert(now);
        }
        false
    }

    fn retire(&mut self, shutdown_mode: ShutdownMode, now: Instant) {
        self.shutting_down = self.shutting_down.max(Some(shutdown_mode));
        self.due_since.get_or_insert(now);
        self.is_urgent |= shutdown_mode > ShutdownMode::Gentle;
        self.is_hasty |= shutdown_mode >= ShutdownMode::Now;
    }

    pub fn fail(&mut self, now: Instant) {
        self.has_failed = true;
        self.due_since.get_or_insert(now);
    }

    /// Whether its drain can have lasted for `drainTimeout`.
    pub fn is_overdue(&self, settings: &Settings, now: Instant) -> bool {
        let since = (self.due_since).map(|due| self.draining_since.map_or(due, |it| it.min(due)));
        (since.zip(settings.drain_timeout)).is_some_and(|(since, timeout)| now >= since + timeout)
    }

    /// Whether it could not wait for the other lane to become free.
    pub fn may_be_exposed(&self) -> bool {
        self.is_hasty || self.has_failed
    }
}
