//! Shows each instance the sight, and keeps the breaker by what comes of it.

use std::mem::replace;
use std::time::{Duration, Instant};

use super::Facts;
use crate::config::{Handoff, Hook, Settings};
use crate::policy::breaker::Opening;
use crate::policy::{Action, Failure, Gate, Haste, Notice, Outcome, Turn};
use crate::protocol::{BreakerState, Lane, Sight, StopReason};

/// A trial connection that has not failed after this long has passed.
const TRIAL: Duration = Duration::from_secs(1);

impl Facts {
    pub(super) fn follow(&mut self, lane: Lane, sight: &Sight, turn: &mut Turn<'_>) {
        turn.closed = self.closed(turn.rules);
        let alone = self.is_alone();
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let (was_ready, had_failed) = (instance.is_ready(), instance.failure.is_some());
        // After a reload, the sockets' next owner takes the clients that are left.
        let last = self.retiring > Some(Haste::Gentle);
        let ended = instance.see(sight, alone, last, turn);
        let (ready, failure) = (instance.is_ready(), instance.failure);
        // An instance that fails every check still lives as long as its lease.
        let is_suspect = self.last_stop == Some(StopReason::Unhealthy)
            && turn.rules.health.is_some()
            && !instance.has_passed_check;
        let is_old = !is_suspect && ready && turn.now >= instance.began + turn.rules.breaker.window;
        // Once only: an old instance's long life is no credit to its replacements.
        let did_well = (is_old && !had_failed || ready && ended.is_some() && failure.is_none())
            && !replace(&mut instance.credited, true);

        // Under `connection` an instance is only zso's readiness to accept, and proves nothing.
        if ready && turn.rules.handoff != Handoff::Connection {
            if !was_ready {
                self.close_breaker(turn);
            }
            if did_well {
                self.breaker.forgive();
            }
        }
        if self
            .trial_end(turn.rules)
            .is_some_and(|end| turn.now >= end)
        {
            self.close_breaker(turn);
        }
        if failure.is_some() && !had_failed {
            self.note_failure(lane, turn);
        }
        if let Some(reason) = ended {
            if ready && sight.waiting(lane) > 0 {
                self.waking
                    .get_or_insert_default()
                    .leftovers
                    .pass_over(lane, sight, turn);
            }
            self.instances[lane] = None;
            self.last_stop = Some(reason);
            self.cleaning += u8::from(turn.hook(lane, Hook::Stopped, Some(reason)));
        }
    }

    pub(super) fn note_failure(&mut self, lane: Lane, turn: &mut Turn<'_>) {
        let opening = self.breaker.fail(turn.now, &turn.rules.breaker);
        self.tell_opening(opening, lane, turn);
        let failure = self.instances[lane]
            .as_ref()
            .and_then(|instance| instance.failure);
        match &mut self.instances[!lane] {
            // The replacement has failed, so the old instance goes on.
            Some(old)
                if !old.is_leaving()
                    && old
                        .doom
                        .is_some_and(|doom| doom.is_replacement() && !doom.is_automatic()) =>
            {
                // Unless a further restart has been asked for since.
                if !self.summoned {
                    old.pardon(turn);
                }
            }
            // Its clients have waited as long as they should.
            None if failure == Some(Failure::NeverReady) => {
                turn.actions.extend(Lane::BOTH.map(|lane| Action::Refuse {
                    lane,
                    address: None,
                }));
            }
            Some(_) | None => {}
        }
    }

    /// Returns whether the breaker has changed.
    pub(super) fn count(&mut self, outcome: Outcome, turn: &mut Turn<'_>) -> bool {
        let (now, rules, before) = (turn.now, &turn.rules.breaker, self.breaker.state());
        let opening = match outcome {
            Outcome::Good(count) => {
                self.close_breaker(turn);
                if turn.rules.handoff == Handoff::Connection {
                    self.breaker.forgive();
                }
                self.breaker.count(count, 0, now, rules)
            }
            Outcome::Crashed => self
                .breaker
                .fail(now, rules)
                .or_else(|| self.breaker.count(0, 1, now, rules)),
            Outcome::Refused(_) if before == BreakerState::Trial => self.breaker.fail(now, rules),
            // A server that is exiting refuses for a moment, and its next instance will serve.
            Outcome::Refused(count) => self.breaker.count(0, count, now, rules),
        };
        self.tell_opening(opening, turn.front(), turn);
        self.breaker.state() != before
    }

    fn tell_opening(&self, opening: Opening, lane: Lane, turn: &mut Turn<'_>) {
        if let Some((cause, cooldown)) = opening {
            turn.act(Action::Tell(
                lane,
                Notice::BreakerOpened { cause, cooldown },
            ));
            turn.hook(
                lane,
                Hook::Failing,
                self.instances[lane]
                    .as_ref()
                    .and_then(|instance| Some(instance.doom?.reason)),
            );
        }
    }

    fn close_breaker(&mut self, turn: &mut Turn<'_>) {
        if self.breaker.close() {
            turn.act(Action::Tell(turn.front(), Notice::BreakerClosed));
        }
    }

    /// When the one connection that zso has let through counts as a success.
    pub(super) fn trial_end(&self, rules: &Settings) -> Option<Instant> {
        let tried = rules.handoff == Handoff::Connection
            && self.all().any(|instance| instance.gate == Gate::One);
        self.breaker
            .trial_since()
            .filter(|_| tried)
            .map(|since| since + TRIAL)
    }

    /// Says for how many clients zso may accept, where it does that.
    pub(super) fn adjust_gates(&mut self, turn: &mut Turn<'_>) {
        let allowed = match self.breaker.state() {
            BreakerState::Closed => Gate::Open,
            BreakerState::Trial => Gate::One,
            BreakerState::Open => Gate::Closed,
        };
        for lane in Lane::BOTH
            .into_iter()
            .filter(|_| turn.rules.handoff.zso_accepts())
        {
            let Some(instance) = &mut self.instances[lane] else {
                continue;
            };
            let gate = if instance.can_accept() {
                allowed
            } else {
                Gate::Closed
            };
            if replace(&mut instance.gate, gate) != gate {
                turn.actions.push(Action::Admit(lane, gate));
            }
        }
    }
}
