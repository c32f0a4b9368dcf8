//! An instance that others keep awake. Its idle time runs meanwhile, and the connections of the
//! apps that need it do not count: their clients do.

use std::time::{Duration, Instant};

use super::dormant::Stage;
use super::{InstancePolicy, POLL_BUSY, POLL_QUIET};
use crate::config::Settings;
use crate::policy::PolicyContext;
use crate::policy::idle::Idle;
use crate::policy::needs::{Hold, Wakefulness};
use crate::protocol::Connection;

impl InstancePolicy {
    /// How awake it is, for the apps that it needs.
    pub fn wakefulness(&self) -> Wakefulness {
        let is_leaving = self.stop_request.is_some() || self.hibernation.is_back_to_stop;
        match self.stage() {
            Some(Stage::Saved | Stage::Wanted { .. }) => Wakefulness::Hibernated,
            Some(Stage::Frozen | Stage::Saving { .. }) => Wakefulness::Frozen,
            _ if is_leaving || self.is_asked_to_yield() => Wakefulness::Leaving,
            Some(Stage::Restoring { .. }) | None => Wakefulness::Awake,
        }
    }

    pub(in crate::policy) fn set_hold(&mut self, hold: Hold, cx: &mut PolicyContext<'_>) {
        if hold == Hold::Running && self.hold != hold {
            self.thaw_for_client(cx);
        }
        self.hold = hold;
        self.asked_to_yield &= hold <= Hold::Pool && !self.is_pinned(cx.settings);
    }

    pub fn count_use(&mut self, at: Instant) {
        self.idle.count_use(at);
    }

    /// Whether it may be stopped for being idle.
    pub fn may_stop(&self) -> bool {
        self.hold == Hold::None || self.hold == Hold::Pool && self.pool_seen_at.is_none()
    }

    /// Whether it could give its room up only by closing the connections of a hibernated app.
    pub fn is_pinned(&self, settings: &Settings) -> bool {
        self.hold == Hold::Pool && !self.may_stop() && !self.can_hibernate(settings)
    }

    pub(super) fn stop_limit(&self, limit: Option<Duration>) -> Option<Duration> {
        limit.filter(|_| self.may_stop())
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
        Some(self.after_pool(self.idle.deadline(limit?)))
    }

    /// Puts a look off while a pool is being closed.
    pub(super) fn after_pool(&self, at: Instant) -> Instant {
        let closing = self.pool_seen_at.filter(|_| self.hold == Hold::None);
        closing.map_or(at, |seen_at| at.max(seen_at + POLL_BUSY))
    }

    /// When to look whether it has closed the connections of a hibernated dependent.
    pub(super) fn pool_deadline(&self) -> Option<Instant> {
        Some(self.pool_seen_at.filter(|_| self.hold == Hold::Pool)? + POLL_QUIET)
    }

    /// Returns whether it has yet to close the connections of a dependent that has ended. A drain
    /// would take them for clients.
    pub(super) fn observe_pool(&mut self, all: &[Connection], cx: &PolicyContext<'_>) -> bool {
        let is_quiet =
            |it: &Connection| (cx.settings.quiet_timeout).is_some_and(|q| it.silent >= q);
        let has_pool = all.iter().any(|it| it.is_pooled && !is_quiet(it));
        self.pool_seen_at = has_pool.then_some(cx.now);
        has_pool && self.hold == Hold::None
    }

    /// Whether the connection could speak while the instance stands still, and no signal tell. A
    /// frozen or hibernated dependent cannot, and wakes the instance when it wakes itself.
    pub(super) fn could_speak(&self, connection: &Connection) -> bool {
        let is_mute = connection.is_pooled && matches!(self.hold, Hold::Pool | Hold::Alive);
        connection.is_open() && !is_mute
    }
}
