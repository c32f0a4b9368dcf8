//! Finds that an instance has ended, or has processes but does not serve.

use std::time::{Duration, Instant};

use super::{Exit, Instance};
use crate::config::Settings;
use crate::policy::doom::{Doom, Manner};
use crate::policy::stall::Service;
use crate::policy::{Action, Failure, Notice, Turn, earliest};
use crate::protocol::{Connection, Sight, StopReason};

/// How long an instance that seems to have ended gets to exit, or to show that it serves.
const DOUBT: Duration = Duration::from_secs(1);

impl Instance {
    pub fn fail(&mut self, failure: Failure, turn: &mut Turn<'_>) {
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
            turn.now
                + if failure == Failure::Evicted {
                    DOUBT
                } else {
                    Duration::ZERO
                },
            turn,
        );
        self.doom = self.doom.map(|doom| Doom { reason, ..doom });
        turn.act(Action::Tell(self.lane, Notice::Failed(failure)));
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned_at.is_some()
    }

    fn abandon(&mut self, reason: StopReason, at: Instant, turn: &mut Turn<'_>) {
        self.abandoned_at.get_or_insert(at);
        // One that exits while it is drained has only been quicker than zso.
        let reason = self
            .doom
            .filter(|doom| self.is_leaving() && doom.manner != Manner::IfIdle)
            .map_or(reason, |doom| doom.reason);
        self.condemn(Doom::new(reason, Manner::Firm), turn);
    }

    pub(super) fn cast_doubt(&mut self, failure: Option<Failure>, now: Instant) {
        self.doubt.get_or_insert((now + DOUBT, failure));
    }

    pub(super) fn see_exit(&mut self, sight: &Sight, turn: &mut Turn<'_>) -> Option<StopReason> {
        let Exit { clean, gone } = self.exit.take()?;
        // Were that no failure, it would be started again and again, for the same clients or
        // as the same replacement.
        let waiting = [self.lane, turn.front()].map(|lane| u64::from(sight.waiting(lane)));
        let served_none = self.doom.is_none_or(|doom| doom.manner == Manner::Patient)
            && (waiting != [0, 0] || turn.front() != self.lane)
            && self.clients() <= waiting[0]
            && !sight.lane(self.lane).any(|queue| queue.datagrams);
        if self.is_stopping() {
            if !gone {
                turn.act(Action::Signal(self.lane));
            }
        } else if !self.is_ready() && (gone || !clean) || gone && clean && served_none {
            self.fail(Failure::ExitedEarly, turn);
        } else if !clean {
            self.fail(Failure::Crashed, turn);
        } else if gone {
            self.abandon(StopReason::Exited, turn.now, turn);
        } else if self.is_ready() {
            // What it has left is either a daemon or debris.
            self.cast_doubt(None, turn.now);
            turn.act(Action::Probe(self.lane));
        }
        self.doom.filter(|_| gone).map(|doom| doom.reason)
    }

    pub(super) fn see_trouble(
        &mut self,
        connections: Option<&[Connection]>,
        waiting: u32,
        turn: &mut Turn<'_>,
    ) {
        let (lane, patience) = (self.lane, turn.rules.start_timeout);
        if std::mem::take(&mut self.shut) && !self.is_abandoned() {
            // It is about to exit. New clients go to the other lane meanwhile.
            self.occupied_until = turn.now + DOUBT;
            return if self.is_ready() {
                self.abandon(StopReason::Exited, turn.now, turn)
            } else {
                self.fail(Failure::ExitedEarly, turn)
            };
        }
        if !self.is_ready() {
            if self
                .start_deadline(turn.rules)
                .is_some_and(|deadline| turn.now >= deadline)
            {
                self.fail(Failure::NeverReady, turn);
            }
            return;
        }
        let Some(connections) = connections else {
            return;
        };
        let holds_none = !connections.iter().any(Connection::is_open);
        match self.doubt.take_if(|(until, _)| turn.now >= *until) {
            Some((_, Some(failure))) if waiting > 0 => return self.fail(failure, turn),
            Some((_, None)) if holds_none => {
                return self.abandon(StopReason::Exited, turn.now, turn);
            }
            Some((_, None)) => self.cast_doubt(None, turn.now),
            Some((_, Some(_))) | None => {}
        }
        let mut is_hung = false;
        for address in 0..self.stalls.len() {
            match self.stalls[address].expire(patience, turn.now) {
                // Where zso accepts, it takes from every address in turn.
                Some(known) if known == Service::Served || turn.rules.handoff.zso_accepts() => {
                    is_hung |= holds_none
                }
                None => {}
                Some(known) => {
                    turn.act(Action::Refuse {
                        lane,
                        address: Some(address),
                    });
                    if known == Service::Unknown {
                        turn.act(Action::Tell(lane, Notice::Unserved { address }));
                    }
                }
            }
        }
        if is_hung {
            self.fail(Failure::Hung, turn);
        }
    }

    /// When the connections must be looked at to settle a suspicion.
    pub(super) fn trouble_at(&self, rules: &Settings) -> Option<Instant> {
        let stall = self
            .stalls
            .iter()
            .filter_map(|stall| stall.deadline(rules.start_timeout))
            .min();
        earliest([stall, self.doubt.map(|(until, _)| until)])
            .filter(|_| self.is_ready() && self.failure.is_none())
    }
}
