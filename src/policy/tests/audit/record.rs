//! What has been asked of an instance and done to it, as far as that shows outside the policy.

use std::time::Instant;

use crate::config::Settings;
use crate::policy::{Event, Haste, News, Verdict};
use crate::protocol::{Lane, Order};

#[derive(Debug, Default)]
pub struct Record {
    began: Option<Instant>,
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
    pub retiring: Option<Haste>,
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

impl Record {
    /// The record of the instance that starts on the same lane.
    pub fn next(&self, is_aside: bool, now: Instant) -> Record {
        let mut record = Record {
            began: Some(now),
            is_aside,
            ..Record::default()
        };
        // A reload's next owner has instances of its own.
        if let Some(haste) = self.retiring.filter(|&haste| haste > Haste::Gentle) {
            record.retire(haste, now);
        }
        record
    }

    /// Returns whether the instance has changed its lane.
    pub fn hear(&mut self, lane: Lane, event: &Event, rules: &Settings, now: Instant) -> bool {
        let mut is_due = false;
        match *event {
            Event::Order(Order::Stop { now }) => {
                (is_due, self.is_urgent) = (true, true);
                self.is_hasty |= now;
            }
            Event::Order(Order::Restart { now } | Order::Sleep { now }) => {
                is_due = true;
                self.is_hasty |= now;
            }
            // It makes a restart of an idle stop.
            Event::Order(Order::Wake) => is_due = self.draining_since.is_some(),
            Event::Retire(haste) => self.retire(haste, now),
            Event::WindDown(haste) => {
                is_due = true;
                self.retiring = self.retiring.max(Some(haste));
            }
            Event::Verdict(Verdict::EndTurn) => self.ends_turn = true,
            Event::Verdict(Verdict::KeepTurn) => self.ends_turn = false,
            Event::On(it, News::Arrived { clients }) if it == lane => {
                self.clients += u64::from(clients)
            }
            Event::On(it, News::Weighed { bytes }) if it == lane => self.memory = bytes,
            Event::Moved(has_moved) if std::mem::take(&mut self.is_moving) => {
                if has_moved {
                    return !std::mem::take(&mut self.is_aside);
                }
                (is_due, self.is_immovable) = (true, true);
            }
            _ => {}
        }
        let is_too_big = (rules.max_memory).is_some_and(|limit| self.memory > limit.get());
        self.is_urgent |= is_too_big;
        if is_due
            || is_too_big
            || (rules.max_requests).is_some_and(|limit| self.clients >= limit.get())
            || (self.began.zip(rules.max_age)).is_some_and(|(began, age)| now >= began + age)
        {
            self.due_since.get_or_insert(now);
        }
        false
    }

    fn retire(&mut self, haste: Haste, now: Instant) {
        self.retiring = self.retiring.max(Some(haste));
        self.due_since.get_or_insert(now);
        self.is_urgent |= haste > Haste::Gentle;
        self.is_hasty |= haste >= Haste::Now;
    }

    pub fn fail(&mut self, now: Instant) {
        self.has_failed = true;
        self.due_since.get_or_insert(now);
    }

    /// Whether its drain can have lasted for `drainTimeout`.
    pub fn is_overdue(&self, rules: &Settings, now: Instant) -> bool {
        let since = (self.due_since).map(|due| self.draining_since.map_or(due, |it| it.min(due)));
        (since.zip(rules.drain_timeout)).is_some_and(|(since, timeout)| now >= since + timeout)
    }

    /// Whether it could not wait for the other lane to become free.
    pub fn may_be_exposed(&self) -> bool {
        self.is_hasty || self.has_failed
    }
}
