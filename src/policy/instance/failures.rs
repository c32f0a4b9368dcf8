//! Finds that an instance has ended, or has processes but does not serve.

use std::time::{Duration, Instant};

use super::{ExitReport, InstancePolicy, Phase};
use crate::config::Settings;
use crate::policy::stall::{AddressState, Stall};
use crate::policy::stop_request::{StopMode, StopRequest};
use crate::policy::{Action, Failure, LogEvent, PolicyContext, earliest, lateness};
use crate::protocol::{Connection, Observation, StopReason};

/// How long an instance that seems to have ended gets to exit, or to show that it serves.
const DOUBT: Duration = Duration::from_secs(1);

impl InstancePolicy {
    pub fn fail(&mut self, failure: Failure, cx: &mut PolicyContext<'_>) {
        if self.failure.is_some() || self.is_stopping() {
            return;
        }
        let reason = match failure {
            Failure::ExitedEarly | Failure::Crashed | Failure::Unreachable => StopReason::Crashed,
            Failure::NeverReady | Failure::Hung | Failure::Evicted => StopReason::Unhealthy,
        };
        self.failure = Some(failure);
        // One that only fails its check may still accept, and is given the time to.
        self.abandon(
            reason,
            cx.now
                + if failure == Failure::Evicted {
                    DOUBT
                } else {
                    Duration::ZERO
                },
            cx,
        );
        self.stop_request = self.stop_request.map(|stop_request| StopRequest {
            reason,
            ..stop_request
        });
        cx.act(Action::Log(self.lane, LogEvent::Failed(failure)));
    }

    /// An app waits for zso at its `bind` and at a full pipe, and may have been frozen with it. So
    /// time in which zso did not run counts against none of its deadlines.
    pub(super) fn excuse_stall(&mut self, cx: &PolicyContext<'_>) {
        let Some(late) = lateness(self.poll_queues_at, cx.now) else {
            return;
        };
        let deadline = match self.phase {
            Phase::Stopping { since, .. } => self.kill_at(since, cx.settings),
            _ => self
                .start_deadline(cx.settings)
                .filter(|_| !self.is_ready()),
        };
        self.extended_to = self.extended_to.max(deadline.map(|at| at + late));
        (self.stalls.iter_mut()).for_each(|stall| stall.postpone(late, cx.now));
    }

    /// Whether it has ever taken a client from a queue.
    pub fn has_accepted(&self) -> bool {
        self.stalls.iter().any(Stall::is_served)
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned_at.is_some()
    }

    fn abandon(&mut self, reason: StopReason, at: Instant, cx: &mut PolicyContext<'_>) {
        self.abandoned_at.get_or_insert(at);
        // One that exits while it is drained has only been quicker than zso.
        let reason = self
            .stop_request
            .filter(|stop_request| self.is_leaving() && stop_request.mode != StopMode::IfIdle)
            .map_or(reason, |stop_request| stop_request.reason);
        self.request_stop(StopRequest::new(reason, StopMode::Firm), cx);
    }

    pub(super) fn suspect(&mut self, failure: Option<Failure>, now: Instant) {
        self.suspicion.get_or_insert((now + DOUBT, failure));
    }

    pub(super) fn observe_exit(
        &mut self,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) -> Option<StopReason> {
        let ExitReport { clean, gone } = self.exit.take()?;
        // Were that no failure, it would be started again and again, for the same clients or
        // as the same replacement.
        let waiting = [self.lane, cx.front()].map(|lane| u64::from(observation.waiting(lane)));
        let served_none = self
            .stop_request
            .is_none_or(|stop_request| stop_request.mode == StopMode::Patient)
            && (waiting != [0, 0] || cx.front() != self.lane)
            && self.clients() <= waiting[0]
            && !observation.lane(self.lane).any(|queue| queue.datagrams);
        if self.is_stopping() {
            if !gone {
                cx.act(Action::Signal(self.lane));
            }
        } else if !self.is_ready() && (gone || !clean) || gone && clean && served_none {
            self.fail(Failure::ExitedEarly, cx);
        } else if !clean {
            self.fail(Failure::Crashed, cx);
        } else if gone {
            self.abandon(StopReason::Exited, cx.now, cx);
        } else if self.is_ready() {
            // What it has left is either a daemon or debris.
            self.suspect(None, cx.now);
            cx.act(Action::Probe(self.lane));
        }
        self.stop_request
            .filter(|_| gone)
            .map(|stop_request| stop_request.reason)
    }

    pub(super) fn observe_failures(
        &mut self,
        connections: Option<&[Connection]>,
        waiting: u32,
        cx: &mut PolicyContext<'_>,
    ) {
        let (lane, timeout) = (self.lane, cx.settings.start_timeout);
        if std::mem::take(&mut self.shut) && !self.is_abandoned() {
            // It is about to exit. New clients go to the other lane meanwhile.
            self.occupied_until = cx.now + DOUBT;
            return if self.is_ready() {
                self.abandon(StopReason::Exited, cx.now, cx)
            } else {
                self.fail(Failure::ExitedEarly, cx)
            };
        }
        if !self.is_ready() {
            if self
                .start_deadline(cx.settings)
                .is_some_and(|deadline| cx.now >= deadline)
            {
                self.fail(Failure::NeverReady, cx);
            }
            return;
        }
        let Some(connections) = connections else {
            return;
        };
        let holds_none = !connections.iter().any(Connection::is_open);
        match self.suspicion.take_if(|(until, _)| cx.now >= *until) {
            Some((_, Some(failure))) if waiting > 0 => return self.fail(failure, cx),
            Some((_, None)) if holds_none => {
                return self.abandon(StopReason::Exited, cx.now, cx);
            }
            Some((_, None)) => self.suspect(None, cx.now),
            Some((_, Some(_))) | None => {}
        }
        let mut is_hung = false;
        for address in 0..self.stalls.len() {
            match self.stalls[address].expire(timeout, cx.now) {
                // Where zso accepts, it takes from every address in turn.
                Some(known)
                    if known == AddressState::Served || cx.settings.handoff.zso_accepts() =>
                {
                    is_hung |= holds_none
                }
                None => {}
                Some(known) => {
                    cx.act(Action::Refuse {
                        lane,
                        address: Some(address),
                    });
                    if known == AddressState::Unknown {
                        cx.act(Action::Log(lane, LogEvent::Unserved { address }));
                    }
                }
            }
        }
        if is_hung {
            self.fail(Failure::Hung, cx);
        }
    }

    /// When the connections must be looked at to settle a suspicion.
    pub(super) fn failure_deadline(&self, settings: &Settings) -> Option<Instant> {
        let stall = self
            .stalls
            .iter()
            .filter_map(|stall| stall.deadline(settings.start_timeout))
            .min();
        earliest([stall, self.suspicion.map(|(until, _)| until)])
            .filter(|_| self.is_ready() && self.failure.is_none())
    }
}
