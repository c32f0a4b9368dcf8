//! The decisions between apps: who may start, who gives way, and who is evicted.
//!
//! The fleet knows only the apps that are awake or want to be, so while all sleep it is empty
//! and has no deadline.

mod idlers;
mod preservation;
mod room;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::preservation::Preservation;
use super::earliest;
use super::lease::Standing;
use crate::config::{Handoff, Limits, SelfPreservation, Settings};

/// The time between two readings of the machine.
const READING_PERIOD: Duration = Duration::from_secs(1);

/// What the fleet knows of one app.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Presence {
    pub awake: bool,
    /// It has an instance that is not on its way out.
    pub(super) staying: bool,
    /// It is giving up its turn under `exclusive`, and could still keep it.
    pub(super) ends_turn: bool,
    pub(super) starting_since: Option<Instant>,
    /// When it last had a client, if it could be stopped for being idle.
    pub(super) last_active: Option<Instant>,
    pub(super) memory: u64,
    pub(super) standing: Option<Standing>,
    pub(super) want: Option<Want>,
}

/// An app's wish to start an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Want {
    pub since: Instant,
    /// A client or a user is waiting.
    pub urgent: bool,
    /// It already has room, and only replaces its instance.
    pub incumbent: bool,
}

/// What the fleet tells an app.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Start,
    /// The clients that wait get the fallback.
    Refuse,
    /// Stop, if idle.
    Yield,
    /// Finish the clients that you have, and stop.
    EndTurn,
    /// Nobody waits for your turn to end any more.
    KeepTurn,
    Evict,
    FreshLease,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    MaxRunning,
    Memory,
    MinFreeMemory,
    MaxLoad,
}

/// Why an app cannot start. Apps go by the supervisor's index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    MaxStarting,
    Limit(Limit),
    /// This app has its `exclusive` name, or is next to.
    Holder(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ruling {
    Start(usize),
    Wait(usize, Obstacle),
    Refuse(usize, Obstacle),
    Yield {
        app: usize,
        limit: Limit,
        to: Option<usize>,
    },
    EndTurn {
        app: usize,
        to: usize,
    },
    KeepTurn(usize),
    Evict(usize),
    FreshLease(usize),
    /// So many of the watched apps have missed their renewal that none is evicted.
    Hold {
        missed: usize,
        watched: usize,
    },
    /// That has ended, because they have recovered or by `maxHold`.
    Release {
        recovered: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Machine {
    pub free_memory: u64,
    pub load: f64,
}

struct Member {
    presence: Presence,
    rules: Arc<Settings>,
    obstacle: Option<Obstacle>,
    /// When it was last told to give way.
    asked_at: Option<Instant>,
}

pub struct Fleet {
    pub limits: Limits,
    pub self_preservation: SelfPreservation,
    members: BTreeMap<usize, Member>,
    /// Something has changed that may call for a ruling.
    changed: bool,
    review_at: Option<Instant>,
    machine: Option<(Instant, Machine)>,
    /// The limit that has been passed, and not yet left well behind.
    shortage: Option<Limit>,
    /// Since when any limit has been passed.
    excess_since: Option<Instant>,
    /// The app that was last asked to give way for that, and when it was last seen leaving.
    shed: Option<(usize, Instant)>,
    /// When a start last went ahead of its turn.
    favoured_at: Option<Instant>,
    preservation: Preservation,
}

impl Fleet {
    pub fn new(limits: Limits, self_preservation: SelfPreservation) -> Fleet {
        Fleet {
            limits,
            self_preservation,
            members: BTreeMap::new(),
            changed: false,
            review_at: None,
            machine: None,
            shortage: None,
            excess_since: None,
            shed: None,
            favoured_at: None,
            preservation: Preservation::default(),
        }
    }

    pub fn update(&mut self, app: usize, presence: Presence, rules: &Arc<Settings>) {
        let member = self.members.get_mut(&app);
        // A running app's clients come all the time, and call for no ruling.
        let essence = |presence: Presence| {
            (
                Presence {
                    last_active: None,
                    ..presence
                },
                presence.last_active.is_some(),
            )
        };
        let old = member.as_ref().map(|member| member.presence);
        self.changed |= essence(old.unwrap_or_default()) != essence(presence);
        if presence == Presence::default() {
            self.members.remove(&app);
        } else if let Some(member) = member {
            member.presence = presence;
            member.obstacle.take_if(|_| presence.want.is_none());
            if !Arc::ptr_eq(&member.rules, rules) {
                member.rules = rules.clone();
            }
        } else {
            let member = Member {
                presence,
                rules: rules.clone(),
                obstacle: None,
                asked_at: None,
            };
            self.members.insert(app, member);
        }
    }

    /// The limits have changed.
    pub fn review(&mut self) {
        self.changed = true;
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.changed || self.review_at.is_some_and(|at| now >= at)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.review_at
    }

    fn next_reading(&self, now: Instant) -> Option<Instant> {
        let matters = self.limits.min_free_memory.is_some() || self.limits.max_load.is_some();
        (matters && !self.members.is_empty())
            .then(|| self.machine.map_or(now, |(at, _)| at + READING_PERIOD))
    }

    /// Whether `decide` needs a reading of the machine.
    pub fn wants_reading(&self, now: Instant) -> bool {
        self.next_reading(now).is_some_and(|at| now >= at)
    }

    pub fn decide(&mut self, now: Instant, reading: Option<Machine>) -> Vec<Ruling> {
        self.changed = false;
        self.machine = reading.map(|machine| (now, machine)).or(self.machine);
        let mut rulings = Vec::new();
        let standings = self
            .members
            .iter()
            .filter_map(|(&app, member)| Some((app, member.presence.standing?)));
        let hold_end = self.preservation.decide(
            &standings.collect::<Vec<_>>(),
            now,
            &self.self_preservation,
            &mut rulings,
        );
        let retry = self.share_room(now, &mut rulings);
        self.review_at = earliest([
            hold_end,
            retry,
            self.next_reading(now).filter(|&at| at > now),
        ]);
        rulings
    }

    pub fn obstacle(&self, app: usize) -> Option<Obstacle> {
        self.members.get(&app)?.obstacle
    }

    pub fn is_preserving(&self) -> bool {
        self.preservation.is_holding()
    }
}

/// A process for one connection is no start in the sense of `maxStarting`.
fn takes_slot(rules: &Settings) -> bool {
    rules.handoff != Handoff::Connection
}
