//! An idle instance whose processes stand still: frozen, or hibernated with its memory on disk.
//!
//! A frozen instance goes on at once. A hibernated one needs room from the fleet and then its
//! memory back, and nothing else is done to it before that.

use std::time::{Duration, Instant};

use super::{InstancePolicy, POLL_BUSY, POLL_QUIET, Phase, idle_timeout};
use crate::config::Settings;
use crate::policy::fleet::Residence;
use crate::policy::needs::Hold;
use crate::policy::stop_request::StopMode;
use crate::policy::{Action, LogEvent, PolicyContext, after, earliest};
use crate::protocol::{AppState, Connection};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Frozen,
    Saving {
        since: Instant,
    },
    Saved,
    /// It waits for room. If nobody `calls` for it, then only to be stopped.
    Wanted {
        calls: bool,
    },
    Restoring {
        since: Instant,
    },
}

#[derive(Debug, Default)]
pub(super) struct Hibernation {
    /// The memory that it has on disk.
    bytes: u64,
    /// When a user asked for it.
    asked_at: Option<Instant>,
    /// No other save is tried before it has had a client.
    has_failed: bool,
    /// It has been given room only to be stopped, and that has yet to be decided.
    pub is_back_to_stop: bool,
}

/// What a hibernated instance wants its memory back for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RestoreFor {
    Clients,
    Stop,
    /// It is to stop, and has clients to serve first.
    LastClients,
}

/// After how long an idle instance stands still.
fn freeze_after(settings: &Settings) -> Option<Duration> {
    [settings.freeze_after, settings.hibernate_after]
        .into_iter()
        .flatten()
        .min()
}

impl InstancePolicy {
    pub(super) fn stage(&self) -> Option<Stage> {
        match self.phase {
            Phase::Dormant(stage) => Some(stage),
            _ => None,
        }
    }

    /// Whether it could not run now, even if it were resumed.
    pub fn is_hibernating(&self) -> bool {
        self.stage().is_some_and(|stage| stage != Stage::Frozen)
    }

    pub fn is_saving(&self) -> bool {
        matches!(self.stage(), Some(Stage::Saving { .. }))
    }

    pub fn is_on_disk(&self) -> bool {
        self.stage() == Some(Stage::Saved)
    }

    pub fn hibernated_bytes(&self) -> u64 {
        self.hibernation.bytes
    }

    pub fn is_asked_to_hibernate(&self) -> bool {
        self.hibernation.asked_at.is_some()
    }

    pub(super) fn dormant_state(&self) -> AppState {
        match (self.stop_request, self.hibernation.bytes) {
            (Some(_), _) => AppState::Draining,
            (None, 0) => AppState::Frozen,
            (None, 1..) => AppState::Hibernated,
        }
    }

    pub fn residence(&self) -> Residence {
        let bytes = self.hibernation.bytes;
        match (self.stage(), self.restore_for()) {
            (_, Some(RestoreFor::Stop)) => Residence::AwaitsStop { bytes },
            (Some(Stage::Saved | Stage::Wanted { .. }), _) => Residence::OnDisk,
            _ if self.hibernation.is_back_to_stop => Residence::BackToStop { bytes },
            (Some(Stage::Frozen | Stage::Saving { .. } | Stage::Restoring { .. }) | None, _) => {
                Residence::InMemory
            }
        }
    }

    pub fn ask_to_hibernate(&mut self, cx: &PolicyContext<'_>) {
        if !self.is_on_disk() {
            (self.hibernation.asked_at, self.unfrozen_until) = (Some(cx.now), cx.now);
        }
    }

    pub fn cancel_hibernation(&mut self) {
        self.hibernation.asked_at = None;
    }

    /// Whether it would give way by hibernating.
    pub(super) fn can_hibernate(&self, settings: &Settings) -> bool {
        settings.hibernate_after.is_some() && !self.hibernation.has_failed
    }

    /// For a running instance that nothing is to stop. `idle_for` is `None` if it has clients.
    pub(super) fn freeze_if_due(
        &mut self,
        connections: &[Connection],
        idle_for: Option<Duration>,
        cx: &mut PolicyContext<'_>,
    ) {
        let is_asked = self.is_asked_to_hibernate() && cx.now >= self.occupied_until;
        let is_due = |idle_for| {
            is_asked
                || self.asked_to_yield
                || self
                    .pause_limit(freeze_after(cx.settings))
                    .is_some_and(|limit| idle_for >= limit)
        };
        if !idle_for.is_some_and(is_due) {
            return;
        }
        // A quiet connection could speak, and no signal would tell.
        if connections.iter().any(|it| self.could_speak(it)) {
            if !is_asked {
                self.unfrozen_until = cx.now + POLL_QUIET;
            }
        } else if is_asked || self.busy.is_free(true, self.lane, cx) {
            (self.phase, self.lease) = (Phase::Dormant(Stage::Frozen), None);
            cx.act(Action::Freeze(self.lane));
            if !self.save_if_due(cx) {
                cx.act(Action::Log(self.lane, LogEvent::Frozen));
            }
        }
    }

    /// Puts the next look off while a user waits for its connections to end.
    pub(super) fn await_last_connection(&mut self, cx: &PolicyContext<'_>) {
        if let Some(since) = self.hibernation.asked_at {
            self.unfrozen_until = cx.backoff(since, POLL_BUSY);
        }
    }

    /// When an observation may next find a reason to freeze it.
    pub(super) fn freeze_at(&self, settings: &Settings) -> Option<Instant> {
        let at = self.idle_deadline(freeze_after(settings), Self::pause_limit);
        Some(self.hibernation.asked_at.or(at)?.max(self.unfrozen_until))
    }

    fn save_at(&self, settings: &Settings) -> Option<Instant> {
        let at = match self.asked_to_yield {
            true => Some(self.began),
            false => after(self.last_active(), settings.hibernate_after),
        };
        (self.hibernation.asked_at).or(at.filter(|_| self.can_hibernate(settings)))
    }

    fn save_if_due(&mut self, cx: &mut PolicyContext<'_>) -> bool {
        let is_due = self.save_at(cx.settings).is_some_and(|at| cx.now >= at);
        if is_due {
            self.phase = Phase::Dormant(Stage::Saving { since: cx.now });
            cx.act(Action::Hibernate(self.lane));
        }
        is_due
    }

    fn stop_at(&self, settings: &Settings) -> Option<Instant> {
        let idle = after(self.last_active(), self.stop_limit(idle_timeout(settings)));
        // If it came to rest with its recycle due, a sleeping app's connections hold that up.
        let aged = after(self.began, settings.max_age).filter(|_| !self.recycle.is_due());
        earliest([idle, aged])
    }

    pub(super) fn dormant_deadline(&self, stage: Stage, settings: &Settings) -> Option<Instant> {
        match stage {
            Stage::Frozen => earliest([self.stop_at(settings), self.save_at(settings)]),
            Stage::Saving { .. } | Stage::Saved => self.stop_at(settings),
            Stage::Wanted { .. } | Stage::Restoring { .. } => None,
        }
    }

    pub(super) fn observe_dormant(&mut self, stage: Stage, cx: &mut PolicyContext<'_>) {
        if self.mode() == StopMode::Abort {
            // To read its memory back could take longer than it has.
            self.hibernation = Hibernation::default();
            return self.kill_at_once(cx);
        }
        if self.stop_at(cx.settings).is_some_and(|at| cx.now >= at) {
            return self.thaw(cx);
        }
        let may_stay = (freeze_after(cx.settings).is_some() || self.hibernation.has_failed)
            && self.hold < Hold::Running;
        if stage == Stage::Frozen && !self.save_if_due(cx) && (self.asked_to_yield || !may_stay) {
            self.thaw(cx);
        }
    }

    /// Has it run again, as soon as it can.
    pub(super) fn thaw(&mut self, cx: &mut PolicyContext<'_>) {
        match self.stage() {
            Some(Stage::Frozen) => {
                self.go_on(cx);
                cx.act(Action::Log(self.lane, LogEvent::Thawed));
            }
            Some(Stage::Saving { .. }) => self.restore(cx),
            Some(Stage::Saved) => self.phase = Phase::Dormant(Stage::Wanted { calls: false }),
            Some(Stage::Wanted { .. } | Stage::Restoring { .. }) | None => {}
        }
    }

    /// As `thaw`, for a client or a user who waits.
    pub fn thaw_for_client(&mut self, cx: &mut PolicyContext<'_>) {
        self.thaw(cx);
        self.hibernation.has_failed = false;
        if let Phase::Dormant(Stage::Wanted { calls }) = &mut self.phase {
            *calls = true;
        }
    }

    fn go_on(&mut self, cx: &mut PolicyContext<'_>) {
        (self.phase, self.poll_queues_at) = (Phase::Running, cx.now + POLL_BUSY);
        cx.act(Action::Resume(self.lane));
    }

    pub fn restore_for(&self) -> Option<RestoreFor> {
        let Some(Stage::Wanted { calls }) = self.stage() else {
            return None;
        };
        Some(match (calls, self.stop_request) {
            (true, None) => RestoreFor::Clients,
            (true, Some(_)) => RestoreFor::LastClients,
            (false, _) => RestoreFor::Stop,
        })
    }

    pub fn restore(&mut self, cx: &mut PolicyContext<'_>) {
        self.hibernation.is_back_to_stop = self.restore_for() == Some(RestoreFor::Stop);
        self.phase = Phase::Dormant(Stage::Restoring { since: cx.now });
        cx.act(Action::Restore(self.lane));
    }

    /// What it was wanted for has been refused, or called off.
    pub fn stay_hibernated(&mut self) {
        if self.restore_for().is_some() {
            self.phase = Phase::Dormant(Stage::Saved);
            self.stalls.iter_mut().for_each(|stall| stall.forget_wait());
        }
    }

    pub(super) fn on_saved(&mut self, bytes: u64, cx: &mut PolicyContext<'_>) {
        // Otherwise it has been told to come back meanwhile.
        if let Some(Stage::Saving { since }) = self.stage() {
            self.phase = Phase::Dormant(Stage::Saved);
            (self.hibernation.bytes, self.hibernation.asked_at) = (bytes.max(1), None);
            let event = LogEvent::Hibernated {
                bytes,
                after: cx.now - since,
                gave_way: std::mem::take(&mut self.asked_to_yield),
            };
            cx.act(Action::Log(self.lane, event));
        }
    }

    pub(super) fn on_in_memory(&mut self, cx: &mut PolicyContext<'_>) {
        match self.stage() {
            Some(Stage::Restoring { since }) => {
                self.go_on(cx);
                self.stalls.iter_mut().for_each(|it| it.restart(cx.now));
                if std::mem::take(&mut self.hibernation.bytes) > 0 {
                    let event = LogEvent::Restored {
                        after: cx.now - since,
                        to_stop: self.hibernation.is_back_to_stop,
                    };
                    cx.act(Action::Log(self.lane, event));
                }
            }
            Some(Stage::Saving { .. }) => {
                self.phase = Phase::Dormant(Stage::Frozen);
                (self.hibernation.has_failed, self.hibernation.asked_at) = (true, None);
            }
            Some(Stage::Frozen | Stage::Saved | Stage::Wanted { .. }) | None => {}
        }
    }
}
