//! Decides when an instance that is to stop begins to drain, and moves clients over to a new one.
//!
//! There are two lanes, and new clients must always reach one where no instance is leaving. So
//! an instance on the back lane leaves at once, and one in front waits until the back lane is
//! free or has a successor that can take over.

use std::time::{Duration, Instant};

use super::{Lifecycle, overlaps};
use crate::config::Settings;
use crate::policy::instance::InstancePolicy;
use crate::policy::stop_request::{StopMode, StopRequest};
use crate::policy::{Action, PolicyContext, ShutdownMode, Steering, warm_up};
use crate::protocol::{Lane, Observation, Queue, Share};

const RAMP_STEPS: u32 = 200;
const SHORTEST_STEP: Duration = Duration::from_millis(10);

/// When a successor gets its first client.
fn first_client_at(successor: &InstancePolicy, settings: &Settings) -> Option<Instant> {
    successor
        .ready_at
        .filter(|_| successor.stop_request.is_none())
        .map(|at| at + settings.start_delay.unwrap_or_default())
}

impl Lifecycle {
    /// Whether the instance in front stays until a successor has taken over. One that no client
    /// has come to is not worth that, and its successors might follow each other for ever.
    pub(super) fn awaits_successor(&self, front: Lane, settings: &Settings) -> bool {
        self.instances[front].as_ref().is_some_and(|instance| {
            let wanted = |stop_request: StopRequest| {
                stop_request.is_replacement()
                    && (instance.clients() > 0 || !stop_request.is_automatic())
            };
            overlaps(settings)
                && instance.is_ready()
                && !instance.is_leaving()
                && instance.stop_request.is_some_and(wanted)
        })
    }

    pub(super) fn hand_over(&mut self, observation: &Observation, cx: &mut PolicyContext<'_>) {
        let (front, settings) = (cx.front(), cx.settings);
        self.release(!front, observation, cx);
        let awaits_successor = self.awaits_successor(front, settings);
        let stays = self.instances[front]
            .as_ref()
            .is_some_and(|instance| !instance.is_leaving() && !instance.is_abandoned());
        let back = self.instances[!front].as_deref();
        let first_client_at = back.and_then(|successor| first_client_at(successor, settings));

        if awaits_successor {
            let time = first_client_at
                .and_then(|first_client_at| cx.now.checked_duration_since(first_client_at));
            let can_share = observation
                .queues
                .iter()
                .any(|queues| queues[front].divisible);
            let share = time.map_or(Share::NONE, |time| {
                if can_share {
                    warm_up::share_after(time, settings)
                } else {
                    Share::ALL
                }
            });
            cx.steer(front, share);
            if share == Share::ALL {
                self.release(front, observation, cx);
            }
        } else if !stays
            || back.is_none()
            || self.is_stop_requested(front, StopMode::Now)
            || first_client_at.is_some()
        {
            cx.steer(front, Share::NONE);
            self.release(front, observation, cx);
        }

        // A successor takes over when it is ready. One that could not wait for the back lane
        // loses its clients as soon as that is free.
        let front = cx.front();
        let stays = |instance: &InstancePolicy| instance.is_ready() && !instance.is_leaving();
        match [front, !front].map(|lane| self.instances[lane].as_deref()) {
            [Some(old), new] if old.is_leaving() && new.is_none_or(stays) => {
                cx.steer(!front, Share::NONE);
            }
            [Some(_) | None, Some(_) | None] => {}
        }
        let sole = Lane::BOTH.into_iter().find(|&lane| {
            self.instances[lane].as_deref().is_some_and(stays) && self.instances[!lane].is_none()
        });
        if let Some(lane) = sole {
            self.move_to_clients(lane, observation, cx);
        }
    }

    /// Gets every client to the app's only instance, which is on `lane`.
    fn move_to_clients(
        &mut self,
        lane: Lane,
        observation: &Observation,
        cx: &mut PolicyContext<'_>,
    ) {
        let (settings, is_serving) = (cx.settings, !self.is_out_of_service());
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let can_wait = instance
            .stop_request
            .is_some_and(|stop_request| stop_request.can_wait);
        let has_clients = |queue: Queue| queue.waiting > 0 || can_wait && queue.held_over > 0;
        if !is_serving || !instance.is_aside && !observation.lane(!lane).any(has_clients) {
            instance.stay();
            return cx.steer(lane, Share::NONE);
        }
        instance.touch(cx);
        if settings.handoff.zso_accepts() {
            cx.steer(lane, Share::NONE);
            cx.act(Action::Relay(!lane));
        } else if instance.is_movable() {
            instance.follow_clients(observation, cx);
        } else if instance.is_aside {
            // With one lane cleared, the next instance can start there.
            cx.act(Action::Relay(lane));
            instance.leave_for_good(cx);
        } else if settings.delays_clients_until_ready() && observation.waiting(!lane) > 0 {
            // They would be early for the next instance too.
            cx.steer(lane, Share::NONE);
            cx.act(Action::Relay(!lane));
            self.owed = Some(lane);
        } else {
            // The next instance gets their lane.
            instance.leave_for_good(cx);
        }
        // The seal waits for an observation that shows them gone, and the instance may not live
        // long.
        if self.shutting_down.is_some() && !self.sealed {
            instance.poll_queues_soon(cx);
        }
    }

    /// Turns new clients away, once those who send them have been told or have ended. The seal would keep zso
    /// from probing an instance whose clients are held back, so it waits for that too.
    pub(super) fn seal(&mut self, observation: &Observation, cx: &mut PolicyContext<'_>) {
        let is_unattended = |lane| self.instances[lane].is_none() && observation.waiting(lane) > 0;
        let will_serve = self.will_serve(cx.now)
            && (self.all().next().is_some() || self.start_request().is_some() || self.cleaning > 0);
        let can_fetch = |instance: &InstancePolicy| instance.has_moved && !instance.is_leaving();
        let will_probe = cx.settings.delays_clients_until_ready()
            && will_serve
            && !self.all().any(can_fetch)
            && Lane::BOTH.into_iter().any(is_unattended);
        // Sockets that have a next owner turn nobody away.
        let is_needed = (self.shutting_down.filter(|&it| it > ShutdownMode::Gentle))
            .is_some_and(|it| self.stops_later(StopRequest::shutting_down(it)));
        if self.shutting_down.is_some()
            && !self.sealed
            && !will_probe
            && !is_needed
            && !self
                .all()
                .any(|instance| instance.owes_announcement(cx.settings))
        {
            self.sealed = true;
            cx.act(Action::Seal);
        }
    }

    fn is_stop_requested(&self, lane: Lane, at_least: StopMode) -> bool {
        self.instances[lane]
            .as_ref()
            .and_then(|instance| instance.stop_request)
            .is_some_and(|stop_request| stop_request.mode >= at_least)
    }

    /// Lets the lane's instance go, if it is to stop and has had its turn.
    fn release(&mut self, lane: Lane, observation: &Observation, cx: &mut PolicyContext<'_>) {
        cx.closed = self.closed(cx.settings);
        let alone = self.is_alone();
        let held_back =
            cx.settings.delays_clients_until_ready() && alone && observation.waiting(!lane) > 0;
        let stop_request = self.instances[lane].as_ref().and_then(|it| it.stop_request);
        let stops_later = alone && stop_request.is_some_and(|it| self.stops_later(it));
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        if stops_later && !instance.is_abandoned() {
            return;
        }
        let owed = held_back || !instance.is_ready() && observation.waiting(lane) > 0;
        if !(owed
            && instance
                .stop_request
                .is_some_and(|stop_request| stop_request.mode == StopMode::Patient))
        {
            instance.leave(alone, cx);
        }
    }

    /// When the successor's share changes next.
    pub(super) fn ramp_at(
        &self,
        steering: Steering,
        now: Instant,
        settings: &Settings,
    ) -> Option<Instant> {
        let first_client_at = first_client_at(self.instances[!steering.front].as_ref()?, settings)?;
        let step = (settings.warm_up.unwrap_or_default() / RAMP_STEPS).max(SHORTEST_STEP);
        let is_ramping =
            self.awaits_successor(steering.front, settings) && steering.share != Share::ALL;
        is_ramping.then_some(if now < first_client_at {
            first_client_at
        } else {
            now + step
        })
    }
}
