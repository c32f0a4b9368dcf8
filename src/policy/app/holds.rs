//! What keeps an app awake with no client: the apps that need it, and `zso wake --for`.

use std::time::Instant;

use super::{AppPolicy, Lifecycle};
use crate::config::{Handoff, Settings};
use crate::policy::PolicyContext;
use crate::policy::instance::InstancePolicy;
use crate::policy::needs::{Hold, Need, NeedChange, Wakefulness};
use crate::policy::stop_request::{StopMode, StopRequest};
use crate::protocol::StopReason;

impl AppPolicy {
    /// What it asks of the apps that it needs, and when it last had a client.
    pub fn demand(&self) -> (Need, Option<Instant>) {
        let lifecycle = &self.lifecycle;
        let is_between_instances =
            lifecycle.cleaning > 0 || lifecycle.start_request().is_some_and(|it| it.incumbent);
        let wakefulness = (lifecycle.all().map(InstancePolicy::wakefulness))
            .chain(is_between_instances.then_some(Wakefulness::Leaving));
        let mut stop_requests = lifecycle.all().filter_map(|it| it.stop_request);
        let need = Need {
            wakefulness: wakefulness.max().unwrap_or_default(),
            is_finishing: stop_requests.any(|it| it.reason == StopReason::Requested),
        };
        (need, lifecycle.all().map(InstancePolicy::last_active).max())
    }

    /// Whether another app or `zso wake --for` keeps it from being stopped as idle.
    pub fn is_held(&self) -> bool {
        self.lifecycle.all().any(|instance| !instance.may_stop())
    }

    /// When `zso wake --for` ends.
    pub fn kept_until(&self) -> Option<Instant> {
        self.lifecycle.kept_until()
    }
}

impl Lifecycle {
    pub(super) fn on_need(&mut self, change: NeedChange, cx: &mut PolicyContext<'_>) {
        self.need = change.need;
        self.wake_requested |= change.wakes && self.is_serving() && has_server(cx.settings);
        if change.wakes {
            self.all_mut().for_each(|it| it.thaw_for_client(cx));
        }
        if let Some(at) = change.used_at {
            self.all_mut().for_each(|instance| instance.count_use(at));
        }
    }

    pub(super) fn kept_until(&self) -> Option<Instant> {
        self.awake_state.as_ref()?.kept_until
    }

    /// Of two such requests, the one that ends later holds.
    pub(super) fn keep_until(&mut self, until: Instant) {
        let kept_until = &mut self.awake_state.get_or_insert_default().kept_until;
        *kept_until = Some(until).max(*kept_until);
    }

    pub(super) fn stop_keeping(&mut self) {
        (self.awake_state.iter_mut()).for_each(|it| it.kept_until = None);
    }

    /// Whether an instance that ends is to be followed by another, with no client.
    pub(super) fn must_run(&self, settings: &Settings) -> bool {
        let is_held = self.need.wakefulness == Wakefulness::Awake || self.kept_until().is_some();
        settings.keep_awake || is_held && has_server(settings)
    }

    pub(super) fn hold(&self) -> Hold {
        match self.need.wakefulness {
            _ if self.kept_until().is_some() => Hold::Running,
            Wakefulness::Asleep => Hold::None,
            Wakefulness::Hibernated => Hold::Pool,
            Wakefulness::Frozen => Hold::Alive,
            Wakefulness::Leaving | Wakefulness::Awake => Hold::Running,
        }
    }

    pub(super) fn adjust_holds(&mut self, cx: &mut PolicyContext<'_>) {
        if self.kept_until().is_some_and(|until| cx.now >= until) {
            self.stop_keeping();
        }
        let hold = self.hold();
        (self.all_mut()).for_each(|instance| instance.set_hold(hold, cx));
    }

    /// Whether this stop has to wait for that of a dependent.
    pub(super) fn stops_later(&self, stop_request: StopRequest) -> bool {
        self.need.is_finishing
            && stop_request.reason == StopReason::Requested
            && stop_request.mode < StopMode::Now
            && !stop_request.is_brief
    }
}

/// Under `connection` nothing runs between two clients, so there is nothing to keep awake.
fn has_server(settings: &Settings) -> bool {
    settings.handoff != Handoff::Connection
}
