//! One app: what is wanted of it, which lane its new clients reach, and its instances.
//!
//! This file takes in events and tells the state. After each look, `follow` moves the
//! instances on, `handover` brings new clients and the right instance together, and `provide` sees to it that
//! every client that waits has an instance that will take it, or gets the fallback.

mod follow;
mod handover;
mod provide;

use std::time::{Duration, Instant};

use super::breaker::Breaker;
use super::doom::{Doom, Manner};
use super::fleet::{Presence, Verdict, Want};
use super::instance::Instance;
use super::stall::Leftovers;
use super::{Action, Depth, Event, Failure, Haste, Steering, Turn, earliest};
use crate::config::{Handoff, Settings};
use crate::protocol::{AppState, BreakerState, Lane, Order, PerLane, Share, StopReason};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum Wish {
    #[default]
    Serve,
    /// As `Serve`, but `keepAwake` rests until the next start.
    Sleep,
    /// Out of service: clients get the fallback.
    Refuse,
}

/// The fleet's answer to a [`Want`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Room {
    Granted,
    Denied,
}

/// What only an app that is awake, or about to be, has to keep.
#[derive(Debug, Default)]
struct Waking {
    want: Option<Want>,
    /// `keepAwake` starts no instance before this time.
    rest_until: Option<Instant>,
    leftovers: Leftovers,
}

#[derive(Debug, Default)]
struct Facts {
    wish: Wish,
    /// No new client will come, and the queued ones are the last.
    retiring: Option<Haste>,
    sealed: bool,
    /// An instance is wanted although no client may be waiting.
    summoned: bool,
    /// The `stopped` hooks that are running.
    cleaning: u8,
    room: Option<Room>,
    /// The lane that gets the next instance while clients wait there: they have been passed
    /// over, and would starve if that were repeated.
    owed: Option<Lane>,
    waking: Option<Box<Waking>>,
    /// An app has at most one instance on each lane.
    instances: PerLane<Option<Box<Instance>>>,
    breaker: Breaker,
    last_stop: Option<StopReason>,
}

#[derive(Debug, Default)]
pub struct App {
    steering: Steering,
    facts: Facts,
}

/// Processes that each have their own connection never stand in each other's way.
fn overlaps(rules: &Settings) -> bool {
    rules.overlap || rules.handoff == Handoff::Connection
}

impl App {
    /// `front` is the lane that new clients reach now.
    pub fn new(front: Lane) -> App {
        App {
            steering: Steering {
                front,
                ..Steering::default()
            },
            facts: Facts::default(),
        }
    }

    /// Goes on from where the app of the same name left off.
    pub fn inherit(&mut self, old: &App) {
        (self.facts.wish, self.facts.last_stop) = (old.facts.wish, old.facts.last_stop);
    }

    pub fn handle(&mut self, event: Event, now: Instant, rules: &Settings) -> Vec<Action> {
        let facts = &mut self.facts;
        let mut turn = Turn {
            now,
            rules,
            steering: &mut self.steering,
            closed: facts.closed(rules),
            actions: Vec::new(),
        };
        let look = facts.apply(event, &mut turn);
        facts.adjust_gates(&mut turn);
        if facts.is_moving() {
            return turn.actions;
        }
        let alone = facts.is_alone();
        let is_due =
            |instance: &Instance| instance.census_at(alone, rules).is_some_and(|at| at <= now);
        let depth = match facts.all().any(is_due) {
            false => Depth::Queues,
            true if alone => facts
                .all()
                .map(|instance| instance.depth(now, rules))
                .max()
                .unwrap_or_default(),
            true => Depth::AllConnections,
        };
        if look || depth != Depth::Queues {
            turn.act(Action::Look(depth));
        }
        turn.actions
    }

    /// When the app needs [`Event::Nudge`]. One that is asleep and not kept awake never does.
    pub fn deadline(&self, now: Instant, rules: &Settings) -> Option<Instant> {
        let (facts, alone) = (&self.facts, self.facts.is_alone());
        if facts.is_moving() {
            return None;
        }
        let instances = facts
            .all()
            .filter_map(|instance| instance.deadline(alone, rules))
            .min();
        let own = [
            facts.ramp_at(self.steering, now, rules),
            facts.awakening(rules),
            facts.trial_end(rules),
        ];
        earliest([
            instances,
            own.into_iter().flatten().filter(|&at| at > now).min(),
        ])
    }

    /// How long arrivals may go unread, if the app is awake.
    pub fn batch(&self, now: Instant, rules: &Settings) -> Option<Duration> {
        self.facts
            .all()
            .map(|instance| instance.batch(now, rules))
            .min()
    }

    pub fn presence(&self, rules: &Settings) -> Presence {
        let facts = &self.facts;
        let staying = || facts.all().filter(|instance| instance.doom.is_none());
        let settled = staying().find(|instance| instance.is_ready() && facts.is_alone());
        let starting = facts
            .all()
            .find(|instance| instance.state() == AppState::Starting);
        Presence {
            awake: facts.all().next().is_some() || facts.cleaning > 0,
            staying: staying().any(|instance| !instance.is_asked_to_yield()),
            ends_turn: facts.all().any(Instance::ends_turn),
            starting_since: starting.map(|instance| instance.began),
            last_active: settled
                .filter(|instance| !rules.keep_awake && !instance.is_busy())
                .map(Instance::last_active),
            memory: facts.all().map(|instance| instance.memory).sum(),
            standing: staying().filter_map(Instance::standing).max(),
            want: facts.want(),
        }
    }

    pub fn state(&self, rules: &Settings) -> AppState {
        let facts = &self.facts;
        let front = facts.instances[self.steering.front].as_deref();
        let instance = front
            .into_iter()
            .chain(facts.all())
            .min_by_key(|instance| instance.is_leaving());
        match (instance, facts.wish, self.breaker()) {
            // Under `connection` and `proxy` the breaker can open while processes live on.
            (Some(instance), _, BreakerState::Open)
                if instance.can_accept() && rules.handoff.zso_accepts() =>
            {
                AppState::Failing
            }
            (Some(instance), ..) => instance.state(),
            (None, Wish::Refuse, _) => AppState::Stopped,
            (None, ..) if facts.want().is_some() => AppState::Starting,
            (None, _, BreakerState::Open) => AppState::Failing,
            (None, _, BreakerState::Closed | BreakerState::Trial) => AppState::Asleep,
        }
    }

    /// The state of the lane's instance, and its share of the new clients.
    pub fn instance(&self, lane: Lane) -> Option<(AppState, Share)> {
        let Steering { front, share, .. } = self.steering;
        let share = if lane == front { share.rest() } else { share };
        Some((self.facts.instances[lane].as_ref()?.state(), share))
    }

    /// The percentage of its full load that a balancer should send, or `None` while a client
    /// would get the fallback.
    pub fn weight(&self, now: Instant, rules: &Settings) -> Option<u8> {
        let facts = &self.facts;
        let serving = || {
            facts
                .all()
                .filter(|instance| instance.is_ready() && !instance.is_leaving())
        };
        let cooling = facts.breaker.is_cooling(now)
            && (serving().next().is_none() || rules.handoff.zso_accepts());
        let warmest = serving().filter_map(|instance| instance.ready_at).min();
        let warmth = handover::warmth(warmest.map_or(Duration::ZERO, |at| now - at), rules);
        (facts.wish != Wish::Refuse && facts.retiring.is_none() && !cooling)
            .then_some(warmth.percent())
    }

    pub fn is_in_service(&self) -> bool {
        self.facts.wish != Wish::Refuse
    }

    /// Whether it is retiring and nothing of it is left.
    pub fn has_retired(&self) -> bool {
        self.facts.sealed
            && self.facts.all().next().is_none()
            && self.facts.cleaning == 0
            && self.facts.want().is_none()
    }

    /// Whether an instance has had the stop signal.
    pub fn is_stopping(&self) -> bool {
        self.facts.all().any(Instance::is_stopping)
    }

    /// Whether its `busy` command last said so.
    pub fn is_busy(&self) -> bool {
        self.facts.all().any(Instance::is_busy)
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

    fn is_alone(&self) -> bool {
        self.all().count() < 2
    }

    /// Meanwhile it is not known which lane the instance has, so nothing is decided.
    fn is_moving(&self) -> bool {
        self.all().any(Instance::is_moving)
    }

    fn want(&self) -> Option<Want> {
        self.waking.as_ref()?.want
    }

    fn closed(&self, rules: &Settings) -> PerLane<bool> {
        let is_closed = |instance: &Instance| {
            instance.is_leaving() || !instance.is_ready() && rules.holds_clients_back()
        };
        PerLane(
            self.instances
                .0
                .each_ref()
                .map(|instance| instance.as_deref().is_some_and(is_closed)),
        )
    }

    /// Returns whether the event calls for a look.
    fn apply(&mut self, event: Event, turn: &mut Turn<'_>) -> bool {
        match event {
            Event::Order(order) => self.obey(order, turn),
            Event::Retire(haste) => {
                (self.retiring, self.summoned) = (self.retiring.max(Some(haste)), false);
                self.condemn(Doom::retiring(haste), turn);
            }
            Event::WindDown(haste) => self.sleep(Doom::retiring(haste).gently(), turn),
            Event::Moved(has_moved) => {
                let instance = self
                    .instances
                    .0
                    .iter_mut()
                    .find_map(|it| it.take_if(|it| it.is_moving()));
                if let Some(mut instance) = instance {
                    let lane = instance.end_move(has_moved);
                    self.instances[lane] = Some(instance);
                }
            }
            Event::Nudge => {}
            Event::Seen(_) if self.is_moving() => {}
            Event::On(lane, news) => {
                let Some(instance) = &mut self.instances[lane] else {
                    return false;
                };
                let doom = instance.doom;
                return instance.hear(news, turn) || instance.doom != doom;
            }
            Event::Cleaned => self.cleaning = self.cleaning.saturating_sub(1),
            Event::Served(outcome) => return self.count(outcome, turn),
            Event::Verdict(verdict) => self.submit(verdict, turn),
            Event::Seen(sight) => {
                let had_instance = self.all().next().is_some();
                if let Some(waking) = &mut self.waking {
                    waking
                        .leftovers
                        .see(&sight, |lane| self.instances[lane].is_some());
                }
                for lane in Lane::BOTH {
                    self.follow(lane, &sight, turn);
                }
                self.hand_over(&sight, turn);
                self.provide(&sight, had_instance, turn);
                self.seal(&sight, turn);
                return false;
            }
        }
        true
    }

    fn obey(&mut self, order: Order, turn: &mut Turn<'_>) {
        let doom = |now, manner| Doom::requested(if now { Manner::Now } else { manner });
        match order {
            Order::Start => self.wish = Wish::Serve,
            Order::Stop { now } => {
                (self.wish, self.summoned) = (Wish::Refuse, false);
                self.condemn(doom(now, Manner::Firm), turn);
            }
            Order::Sleep { now } => self.sleep(doom(now, Manner::Firm).gently(), turn),
            Order::Wake | Order::Restart { .. } if !self.is_serving() => {}
            Order::Wake => {
                self.summoned = true;
                self.breaker.end_cooldown(turn.now);
                for instance in self.all_mut() {
                    instance.touch(turn);
                    // The user waits for the next instance, so this one must not come back.
                    if instance
                        .doom
                        .is_some_and(|doom| doom.manner == Manner::IfIdle)
                    {
                        instance.condemn(Doom::requested(Manner::Hurried).gently(), turn);
                    }
                }
            }
            Order::Restart { now } => {
                self.summoned |=
                    self.all().next().is_some() || self.breaker.state() == BreakerState::Open;
                self.breaker = Breaker::default();
                self.condemn(doom(now, Manner::Hurried).gently(), turn);
            }
        }
    }

    fn sleep(&mut self, doom: Doom, turn: &mut Turn<'_>) {
        if self.is_serving() {
            (self.wish, self.summoned) = (Wish::Sleep, false);
        }
        self.condemn(doom, turn);
    }

    fn submit(&mut self, verdict: Verdict, turn: &mut Turn<'_>) {
        match verdict {
            Verdict::Start => self.room = Some(Room::Granted),
            Verdict::Refuse => self.room = Some(Room::Denied),
            Verdict::Yield => self
                .all_mut()
                .for_each(|instance| instance.ask_to_yield(turn)),
            Verdict::EndTurn => {
                let doom = Doom::new(StopReason::Pressure, Manner::Patient);
                self.all_mut()
                    .for_each(|instance| instance.condemn_if_free(doom, turn));
            }
            Verdict::KeepTurn => self
                .all_mut()
                .filter(|instance| instance.ends_turn())
                .for_each(|instance| instance.pardon(turn)),
            Verdict::Evict => {
                for lane in Lane::BOTH {
                    if let Some(instance) = self.instances[lane]
                        .as_mut()
                        .filter(|instance| instance.has_expired())
                    {
                        instance.fail(Failure::Evicted, turn);
                        self.summoned = self.is_serving();
                        self.note_failure(lane, turn);
                    }
                }
            }
            Verdict::FreshLease => self.all_mut().for_each(Instance::renew_lease),
        }
    }

    fn is_serving(&self) -> bool {
        self.wish != Wish::Refuse && self.retiring.is_none()
    }

    fn condemn(&mut self, doom: Doom, turn: &mut Turn<'_>) {
        self.all_mut()
            .for_each(|instance| instance.condemn(doom, turn));
    }
}
