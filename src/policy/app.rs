//! One app: what is wanted of it, which lane its new clients reach, and its instance.
//!
//! Every client that waits has an instance that will take it, or gets the fallback. An app
//! with no instance has no deadline.

use std::time::{Duration, Instant};

use super::breaker::{self, Breaker};
use super::instance::Instance;
use super::{Action, Event, Haste, Notice, Turn};
use crate::config::Lifecycle;
use crate::protocol::{AppState, BreakerState, Lane, Order, PerLane, Sight, StopReason};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Wish {
    #[default]
    Serve,
    /// Out of service: clients get the fallback.
    Refuse,
}

#[derive(Debug, Default)]
struct Facts {
    wish: Wish,
    /// The supervisor is stopping: no new client comes, and the queued ones are the last.
    retiring: Option<Haste>,
    /// An instance is wanted although no client may be waiting.
    summoned: bool,
    /// An app has at most one instance on each lane.
    instances: PerLane<Option<Box<Instance>>>,
    breaker: Breaker,
    last_stop: Option<StopReason>,
}

#[derive(Debug, Default)]
pub struct App {
    front: Lane,
    facts: Facts,
}

impl App {
    pub fn handle(&mut self, event: Event, now: Instant, rules: &Lifecycle) -> Vec<Action> {
        let mut turn = Turn {
            now,
            rules,
            front: &mut self.front,
            actions: Vec::new(),
        };
        let facts = &mut self.facts;
        let look = facts.apply(event, &mut turn);
        let connections = facts
            .all()
            .filter_map(|instance| instance.census_at(rules))
            .any(|at| at <= now);
        if look || connections {
            turn.act(Action::Look { connections });
        }
        turn.actions
    }

    /// When the app needs [`Event::Nudge`].
    pub fn deadline(&self, rules: &Lifecycle) -> Option<Instant> {
        self.facts
            .all()
            .filter_map(|instance| instance.deadline(rules))
            .min()
    }

    /// How long arrivals may go unread, if the app is awake.
    pub fn batch(&self, now: Instant, rules: &Lifecycle) -> Option<Duration> {
        self.facts
            .all()
            .map(|instance| instance.batch(now, rules))
            .min()
    }

    pub fn state(&self) -> AppState {
        match (self.facts.all().next(), self.facts.wish, self.breaker()) {
            (Some(instance), ..) => instance.state(),
            (None, Wish::Refuse, _) => AppState::Stopped,
            (None, Wish::Serve, BreakerState::Open) => AppState::Failing,
            (None, Wish::Serve, BreakerState::Closed | BreakerState::Trial) => AppState::Asleep,
        }
    }

    pub fn is_in_service(&self) -> bool {
        self.facts.wish == Wish::Serve
    }

    /// Whether the instance has had the stop signal.
    pub fn is_stopping(&self) -> bool {
        self.facts.all().any(Instance::is_stopping)
    }

    pub fn breaker(&self) -> BreakerState {
        self.facts.breaker.state()
    }

    pub fn last_stop(&self) -> Option<StopReason> {
        self.facts.last_stop
    }
}

impl Facts {
    fn all(&self) -> impl Iterator<Item = &Instance> {
        self.instances.0.iter().flatten().map(Box::as_ref)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.instances.0.iter_mut().flatten().map(Box::as_mut)
    }

    /// Returns whether the event calls for a look.
    fn apply(&mut self, event: Event, turn: &mut Turn<'_>) -> bool {
        match event {
            Event::Order(order) => self.obey(order, turn),
            Event::Retire(haste) => {
                if self.retiring.is_none() {
                    turn.act(Action::Seal);
                }
                (self.retiring, self.summoned) = (self.retiring.max(Some(haste)), false);
                self.dismiss(haste, turn);
            }
            Event::Nudge => {}
            Event::Exited { lane, clean, gone } => {
                self.instances[lane]
                    .iter_mut()
                    .for_each(|instance| instance.exit(clean, gone));
            }
            Event::Shut(lane) => self.instances[lane]
                .iter_mut()
                .for_each(|instance| instance.shut(turn)),
            Event::Arrived { lane, clients } => {
                self.instances[lane]
                    .iter_mut()
                    .for_each(|instance| instance.arrive(clients, turn));
                return false;
            }
            Event::Suspended { lane, all } => {
                self.instances[lane]
                    .iter_mut()
                    .for_each(|instance| instance.suspended(all, turn));
                return false;
            }
            Event::Seen(sight) => {
                Lane::BOTH
                    .into_iter()
                    .for_each(|lane| self.follow(lane, &sight, turn));
                self.provide(&sight, turn);
                return false;
            }
        }
        true
    }

    fn obey(&mut self, order: Order, turn: &mut Turn<'_>) {
        match order {
            Order::Start => self.wish = Wish::Serve,
            Order::Stop { now } => {
                (self.wish, self.summoned) = (Wish::Refuse, false);
                self.dismiss(if now { Haste::Now } else { Haste::Drain }, turn);
            }
            Order::Sleep => {
                self.summoned = false;
                self.dismiss(Haste::Drain, turn);
            }
            Order::Wake | Order::Restart
                if self.wish == Wish::Refuse || self.retiring.is_some() => {}
            Order::Wake => {
                self.summoned = true;
                self.breaker.end_cooldown(turn.now);
                self.all_mut().for_each(|instance| instance.touch(turn.now));
                if self
                    .all()
                    .any(|instance| instance.state() == AppState::Draining)
                {
                    self.dismiss(Haste::Drain, turn);
                }
            }
            Order::Restart => {
                self.summoned |=
                    self.all().next().is_some() || self.breaker.state() == BreakerState::Open;
                self.breaker = Breaker::default();
                self.dismiss(Haste::Drain, turn);
            }
        }
    }

    fn dismiss(&mut self, haste: Haste, turn: &mut Turn<'_>) {
        self.all_mut()
            .for_each(|instance| instance.dismiss(haste, turn));
    }

    /// Shows the lane's instance the sight, and tells the breaker what came of it.
    fn follow(&mut self, lane: Lane, sight: &Sight, turn: &mut Turn<'_>) {
        let Some(instance) = &mut self.instances[lane] else {
            return;
        };
        let (was_ready, had_failed) = (instance.ready, instance.failed);
        let ended = instance.see(sight, self.retiring.is_some(), turn);
        if instance.ready && !was_ready {
            self.breaker.close();
        }
        let proven =
            turn.now >= instance.began + breaker::WINDOW || ended.is_some() && !instance.failed;
        if instance.ready && !had_failed && proven {
            self.breaker = Breaker::default();
        }
        if instance.failed
            && !had_failed
            && let Some((failures, cooldown)) = self.breaker.fail(turn.now)
        {
            turn.act(Action::Tell(
                lane,
                Notice::BreakerOpened { failures, cooldown },
            ));
        }
        if ended.is_some() {
            (self.last_stop, self.instances[lane]) = (ended, None);
        }
    }

    /// Sees to the clients on lanes that have no instance.
    fn provide(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        let front = *turn.front;
        if self
            .all()
            .any(|instance| instance.state() != AppState::Draining)
        {
            self.summoned = false;
        }
        let unattended = |lane: &Lane| self.instances[*lane].is_none() && sight.waiting(*lane) > 0;
        let unattended: Vec<Lane> = [front, !front].into_iter().filter(unattended).collect();
        if unattended.is_empty() && !self.summoned {
            return;
        }
        if self.wish == Wish::Refuse
            || self.retiring > Some(Haste::Drain)
            || !self.breaker.admit(turn.now)
        {
            self.summoned = false;
            turn.actions
                .extend(unattended.into_iter().map(|lane| Action::Refuse {
                    lane,
                    address: None,
                }));
        } else if self.instances[front].is_some() {
            // A handshake that was in flight when zso steered has ended on the other lane.
            turn.actions
                .extend(unattended.into_iter().map(Action::Relay));
        } else if self.instances[!front].is_none() {
            let lane = unattended.first().copied().unwrap_or(front);
            self.instances[lane] = Some(Box::new(Instance::start(lane, sight, turn)));
            self.summoned = false;
            if let Some(haste) = self.retiring {
                self.dismiss(haste, turn);
            }
        }
    }
}
