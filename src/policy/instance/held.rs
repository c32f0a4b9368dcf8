//! An instance that others keep awake. Its idle time runs meanwhile, and the connections of the
//! apps that need it do not count: their clients do.

use std::time::{Duration, Instant};

use super::{InstancePolicy, POLL_BUSY};
use crate::policy::PolicyContext;
use crate::policy::idle::Idle;
use crate::policy::needs::Hold;
use crate::protocol::Connection;

impl InstancePolicy {
    pub(in crate::policy) fn set_hold(&mut self, hold: Hold, cx: &mut PolicyContext<'_>) {
        if hold == Hold::Running && self.hold != hold {
            self.thaw_for_client(cx);
        }
        self.hold = hold;
        self.asked_to_yield &= hold == Hold::None;
    }

    pub fn count_use(&mut self, at: Instant) {
        self.idle.count_use(at);
    }

    /// `limit`, if it may be stopped for being idle.
    pub(super) fn stop_limit(&self, limit: Option<Duration>) -> Option<Duration> {
        limit.filter(|_| self.hold == Hold::None)
    }

    /// `limit`, if it may be made to stand still.
    pub(super) fn pause_limit(&self, limit: Option<Duration>) -> Option<Duration> {
        limit.filter(|_| self.hold < Hold::Running)
    }

    /// When to look at the connections for a `limit`, which is `in_force` or not. The end of the
    /// last one has to be found either way.
    pub(super) fn idle_deadline(
        &self,
        limit: Option<Duration>,
        in_force: fn(&Self, Option<Duration>) -> Option<Duration>,
    ) -> Option<Instant> {
        let limit = match self.idle {
            Idle::Active(_) => limit,
            Idle::Since(_) => in_force(self, limit),
        };
        Some(self.idle.deadline(limit?).max(self.pool_check_at))
    }

    /// Whether it has yet to close the connections of a dependent that has ended. A drain would
    /// take them for clients.
    pub(super) fn is_closing_pool(&mut self, all: &[Connection], cx: &PolicyContext<'_>) -> bool {
        let is_quiet =
            |it: &Connection| (cx.settings.quiet_timeout).is_some_and(|q| it.silent >= q);
        let is_closing =
            self.hold == Hold::None && all.iter().any(|it| it.is_pooled && !is_quiet(it));
        if is_closing {
            self.pool_check_at = cx.now + POLL_BUSY;
        }
        is_closing
    }

    /// Whether the connection could speak while the instance stands still, and no signal tell. A
    /// dormant dependent cannot, and wakes the instance when it wakes itself.
    pub(super) fn could_speak(&self, connection: &Connection) -> bool {
        connection.is_open() && !(connection.is_pooled && self.hold == Hold::Alive)
    }
}
