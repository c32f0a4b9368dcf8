//! Decides when a doomed instance begins to leave, and moves clients over to a new one.
//!
//! There are two lanes, and new clients must always reach one where no instance is leaving. So
//! an instance on the back lane leaves at once, and one in front waits until the back lane is
//! free or has a successor that can take over.

use std::time::{Duration, Instant};

use super::{Facts, overlaps};
use crate::config::Settings;
use crate::policy::doom::{Doom, Manner};
use crate::policy::instance::Instance;
use crate::policy::{Action, Steering, Turn};
use crate::protocol::{Lane, Queue, Share, Sight};

const LEAST_SHARE: f64 = 0.01;
const RAMP_STEPS: u32 = 200;
const SHORTEST_STEP: Duration = Duration::from_millis(10);

/// How much of the load an instance can take that has been getting clients for `time`.
pub(super) fn warmth(time: Duration, rules: &Settings) -> Share {
    let fraction = rules
        .warm_up
        .map_or(1.0, |warm_up| time.div_duration_f64(warm_up));
    Share::of(fraction.powi(2).max(LEAST_SHARE))
}

/// When a successor gets its first client.
fn debut(successor: &Instance, rules: &Settings) -> Option<Instant> {
    successor
        .ready_at
        .filter(|_| successor.doom.is_none())
        .map(|at| at + rules.start_delay.unwrap_or_default())
}

impl Facts {
    /// Whether the instance in front stays until a successor has taken over. One that no client
    /// has come to is not worth that, and its successors might follow each other for ever.
    pub(super) fn awaits_successor(&self, front: Lane, rules: &Settings) -> bool {
        self.instances[front].as_ref().is_some_and(|instance| {
            let wanted = |doom: Doom| {
                doom.is_replacement() && (instance.clients() > 0 || !doom.is_automatic())
            };
            overlaps(rules)
                && instance.is_ready()
                && !instance.is_leaving()
                && instance.doom.is_some_and(wanted)
        })
    }

    pub(super) fn hand_over(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        let (front, rules) = (turn.front(), turn.rules);
        self.release(!front, sight, turn);
        let awaits_successor = self.awaits_successor(front, rules);
        let stays = self.instances[front]
            .as_ref()
            .is_some_and(|instance| !instance.is_leaving() && !instance.is_abandoned());
        let back = self.instances[!front].as_deref();
        let debut = back.and_then(|successor| debut(successor, rules));

        if awaits_successor {
            let time = debut.and_then(|debut| turn.now.checked_duration_since(debut));
            let can_share = sight.queues.iter().any(|queues| queues[front].divisible);
            let share = time.map_or(Share::NONE, |time| {
                if can_share {
                    warmth(time, rules)
                } else {
                    Share::ALL
                }
            });
            turn.steer(front, share);
            if share == Share::ALL {
                self.release(front, sight, turn);
            }
        } else if !stays || back.is_none() || self.is_doomed(front, Manner::Now) || debut.is_some()
        {
            turn.steer(front, Share::NONE);
            self.release(front, sight, turn);
        }

        // A successor takes over when it is ready. One that could not wait for the back lane
        // loses its clients as soon as that is free.
        let front = turn.front();
        let stays = |instance: &Instance| instance.is_ready() && !instance.is_leaving();
        match [front, !front].map(|lane| self.instances[lane].as_deref()) {
            [Some(old), new] if old.is_leaving() && new.is_none_or(stays) => {
                turn.steer(!front, Share::NONE);
            }
            [Some(_) | None, Some(_) | None] => {}
        }
        let sole = Lane::BOTH.into_iter().find(|&lane| {
            self.instances[lane].as_deref().is_some_and(stays) && self.instances[!lane].is_none()
        });
        if let Some(lane) = sole {
            self.reunite(lane, sight, turn);
        }
    }

    /// Gets every client to the app's only instance, which is on `lane`.
    fn reunite(&mut self, lane: Lane, sight: &Sight, turn: &mut Turn<'_>) {
        let (rules, is_serving) = (turn.rules, !self.is_out_of_service());
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let can_wait = instance.doom.is_some_and(|doom| doom.can_wait);
        let has_clients = |queue: Queue| queue.waiting > 0 || can_wait && queue.held_over > 0;
        if !is_serving || !instance.is_aside && !sight.lane(!lane).any(has_clients) {
            instance.stay();
            return turn.steer(lane, Share::NONE);
        }
        instance.touch(turn);
        if rules.handoff.zso_accepts() {
            turn.steer(lane, Share::NONE);
            turn.act(Action::Relay(!lane));
        } else if instance.is_movable() {
            instance.follow_clients(sight, turn);
        } else if instance.is_aside {
            // With one lane cleared, the next instance can start there.
            turn.act(Action::Relay(lane));
            instance.leave_for_good(turn);
        } else if rules.holds_clients_back() && sight.waiting(!lane) > 0 {
            // They would be early for the next instance too.
            turn.steer(lane, Share::NONE);
            turn.act(Action::Relay(!lane));
            self.owed = Some(lane);
        } else {
            // The next instance gets their lane.
            instance.leave_for_good(turn);
        }
        // The seal waits for a look that shows them gone, and the instance may not live long.
        if self.retiring.is_some() && !self.sealed {
            instance.glance_soon(turn);
        }
    }

    /// Turns new clients away, once those who send them have been told. The seal would keep zso
    /// from probing an instance whose clients are held back, so it waits for that too.
    pub(super) fn seal(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        let is_unattended = |lane| self.instances[lane].is_none() && sight.waiting(lane) > 0;
        let will_serve = self.will_serve(turn.now)
            && (self.all().next().is_some() || self.want().is_some() || self.cleaning > 0);
        let can_fetch = |instance: &Instance| instance.has_moved && !instance.is_leaving();
        let will_probe = turn.rules.holds_clients_back()
            && will_serve
            && !self.all().any(can_fetch)
            && Lane::BOTH.into_iter().any(is_unattended);
        if self.retiring.is_some()
            && !self.sealed
            && !will_probe
            && !self.all().any(|instance| instance.owes_notice(turn.rules))
        {
            self.sealed = true;
            turn.act(Action::Seal);
        }
    }

    fn is_doomed(&self, lane: Lane, at_least: Manner) -> bool {
        self.instances[lane]
            .as_ref()
            .and_then(|instance| instance.doom)
            .is_some_and(|doom| doom.manner >= at_least)
    }

    /// Lets the lane's instance go, if it is doomed and has had its turn.
    fn release(&mut self, lane: Lane, sight: &Sight, turn: &mut Turn<'_>) {
        turn.closed = self.closed(turn.rules);
        let alone = self.is_alone();
        let held_back = turn.rules.holds_clients_back() && alone && sight.waiting(!lane) > 0;
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let owed = held_back || !instance.is_ready() && sight.waiting(lane) > 0;
        if !(owed
            && instance
                .doom
                .is_some_and(|doom| doom.manner == Manner::Patient))
        {
            instance.leave(alone, turn);
        }
    }

    /// When the successor's share changes next.
    pub(super) fn ramp_at(
        &self,
        steering: Steering,
        now: Instant,
        rules: &Settings,
    ) -> Option<Instant> {
        let debut = debut(self.instances[!steering.front].as_ref()?, rules)?;
        let step = (rules.warm_up.unwrap_or_default() / RAMP_STEPS).max(SHORTEST_STEP);
        let is_ramping =
            self.awaits_successor(steering.front, rules) && steering.share != Share::ALL;
        is_ramping.then_some(if now < debut { debut } else { now + step })
    }
}
