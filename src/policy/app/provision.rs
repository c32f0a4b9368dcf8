//! Handles the clients that no instance is about to take, and starts instances.

use std::time::{Duration, Instant};

use super::{Admission, DesiredState, Lifecycle, overlaps};
use crate::config::Settings;
use crate::policy::fleet::StartRequest;
use crate::policy::instance::InstancePolicy;
use crate::policy::stop_request::StopRequest;
use crate::policy::{Action, ObserveDepth, PolicyContext, ShutdownMode};
use crate::protocol::{BreakerState, Lane, Observation, Share, StopReason};

/// The least time between two starts that no client asks for.
const REST: Duration = Duration::from_secs(1);

impl Lifecycle {
    /// `had_instance` is whether the app had one before this observation.
    pub(super) fn provision(
        &mut self,
        observation: &Observation,
        had_instance: bool,
        cx: &mut PolicyContext<'_>,
    ) {
        let (now, front, room) = (cx.now, cx.front(), self.room.take());
        if self.all().any(|instance| instance.stop_request.is_none()) {
            self.wake_requested = false;
        }
        if !self.must_run(cx.settings) {
            (self.awake_state.iter_mut()).for_each(|it| it.rest_until = None);
        }
        let unattended =
            |lane: &Lane| self.instances[*lane].is_none() && observation.waiting(*lane) > 0;
        self.owed.take_if(|lane| observation.waiting(*lane) == 0);
        let first = self.owed.unwrap_or(front);
        let unattended: Vec<Lane> = [first, !first].into_iter().filter(unattended).collect();
        let staying = Lane::BOTH.into_iter().find(|&lane| {
            self.instances[lane]
                .as_ref()
                .is_some_and(|i| !i.is_leaving())
        });
        let cooling = self.breaker.is_cooling(now);

        if self.is_out_of_service()
            || staying.is_none() && (cooling || room == Some(Admission::Denied))
        {
            self.wake_requested = false;
            if room == Some(Admission::Denied) && self.must_run(cx.settings) {
                // It asks again, and then waits without pressing.
                self.awake_state.get_or_insert_default().rest_until = Some(now + REST);
            }
            cx.actions
                .extend(unattended.into_iter().map(|lane| Action::Refuse {
                    lane,
                    address: None,
                }));
            if self.all().next().is_none()
                && let Some(awake_state) = &mut self.awake_state
            {
                awake_state.abandoned_queues = Default::default();
                awake_state.failing_since = None;
            }
            self.watch_breaker(observation, cx);
            return self.set_start_request(None);
        }
        self.watch_breaker(observation, cx);

        let urgent = !unattended.is_empty() || self.wake_requested;
        let wanted = urgent
            || self.is_kept_awake(cx.settings)
                && self.keep_awake_at(cx.settings).is_none_or(|at| now >= at);
        let clients = unattended.first().copied().unwrap_or(front);
        let lanes = match (
            self.instances[front].is_some(),
            self.instances[!front].is_some(),
        ) {
            _ if cooling || self.cleaning > 0 => None,
            (false, false) if wanted && cx.settings.delays_clients_until_ready() => {
                Some((clients, !clients))
            }
            (false, false) if wanted => Some((clients, clients)),
            (true, false) if unattended.is_empty() && self.awaits_successor(front, cx.settings) => {
                Some((front, !front))
            }
            (false, true)
                if urgent
                    && staying.is_none()
                    && !self.all().any(InstancePolicy::may_return_from_idle_stop)
                    && overlaps(cx.settings)
                    && !cx.settings.delays_clients_until_ready() =>
            {
                Some((front, front))
            }
            (true | false, _) => None,
        };
        let Some((steer_to, lane)) = lanes else {
            return self.set_start_request(None);
        };
        if room != Some(Admission::Granted) {
            // An app that is only being replaced has not given its room up.
            let incumbent = had_instance
                && !matches!(
                    self.last_stop,
                    Some(StopReason::Idle | StopReason::Pressure)
                );
            let start_request = self.start_request().unwrap_or(StartRequest {
                since: now,
                urgent,
                incumbent,
            });
            let since = if urgent && !start_request.urgent {
                now
            } else {
                start_request.since
            };
            return self.set_start_request(Some(StartRequest {
                since,
                urgent,
                ..start_request
            }));
        }

        cx.steer(steer_to, Share::NONE);
        if cx.settings.delays_clients_until_ready() && lane == front {
            // A client may have come to that lane since the observation.
            self.room = room;
            return cx.act(Action::Observe(ObserveDepth::Queues));
        }
        let other = !steer_to;
        if self.instances[other].is_none() && observation.waiting(other) > 0 {
            self.owed = Some(other);
        }
        self.breaker.attempt(now);
        let instance =
            self.instances[lane].insert(Box::new(InstancePolicy::start(lane, observation, cx)));
        if let Some(shutdown_mode) = self.shutting_down {
            instance.request_stop(StopRequest::shutting_down(shutdown_mode), cx);
        }
        (self.desired, self.wake_requested) = (DesiredState::Serve, false);
        self.awake_state.get_or_insert_default().rest_until =
            self.must_run(cx.settings).then(|| now + REST);
        self.set_start_request(None);
    }

    pub(super) fn is_out_of_service(&self) -> bool {
        self.desired == DesiredState::Refuse || self.shutting_down >= Some(ShutdownMode::Now)
    }

    /// Whether a client that waits will get an instance.
    pub(super) fn will_serve(&self, now: Instant) -> bool {
        !self.is_out_of_service() && !self.breaker.is_cooling(now)
    }

    pub(super) fn set_start_request(&mut self, start_request: Option<StartRequest>) {
        if start_request.is_some() || self.awake_state.is_some() {
            self.awake_state.get_or_insert_default().start_request = start_request;
        }
        self.awake_state.take_if(|awake_state| {
            awake_state.start_request.is_none()
                && awake_state.rest_until.is_none()
                && awake_state.kept_until.is_none()
                && awake_state.failing_since.is_none()
                && awake_state.abandoned_queues.is_empty()
        });
    }

    /// Where zso accepts, an instance can outlive the breaker's opening, and must get no client.
    fn watch_breaker(&mut self, observation: &Observation, cx: &mut PolicyContext<'_>) {
        for lane in Lane::BOTH {
            // The clients of a lane with no instance go to the other's.
            let instance = self.instances[lane]
                .as_ref()
                .or(self.instances[!lane].as_ref());
            let has_clients =
                observation.waiting(lane) > 0 && instance.is_some_and(|i| i.can_accept());
            if has_clients
                && cx.settings.handoff.zso_accepts()
                && self.breaker.state() == BreakerState::Open
            {
                if self.breaker.is_cooling(cx.now) {
                    cx.act(Action::Refuse {
                        lane,
                        address: None,
                    });
                } else {
                    self.breaker.attempt(cx.now);
                }
            }
        }
    }

    fn is_kept_awake(&self, settings: &Settings) -> bool {
        self.must_run(settings)
            && self.desired == DesiredState::Serve
            && self.shutting_down.is_none()
            && self.all().next().is_none()
    }

    /// When `keepAwake` may start it again.
    pub(super) fn keep_awake_at(&self, settings: &Settings) -> Option<Instant> {
        let rested = self
            .awake_state
            .as_ref()
            .and_then(|awake_state| awake_state.rest_until);
        rested
            .max(self.breaker.cooldown_end())
            .filter(|_| self.is_kept_awake(settings))
    }
}
