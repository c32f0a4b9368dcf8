//! The decisions between apps: who may start, who gives way, and who is evicted.
//!
//! The fleet knows only the apps that have an instance or want one. While all sleep or hibernate,
//! it has no deadline.

mod decision;
mod idle_apps;
mod preservation;
mod restores;
mod room;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::decision::{BlockedBy, FleetCommand, FleetDecision, Limit};
use self::preservation::Preservation;
use super::lease::LeaseState;
use super::{Needs, earliest};
use crate::config::{Handoff, Limits, SelfPreservation, Settings};

/// The time between two readings of the machine.
const READING_PERIOD: Duration = Duration::from_secs(1);

/// What the fleet knows of one app.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct AppSummary {
    pub awake: bool,
    /// It is not stopped for being idle.
    pub(super) is_kept: bool,
    /// It wants to start for an app that needs it, and that app's room includes it.
    pub(super) is_needed: bool,
    /// It can give way only when the hibernated apps that are connected to it have stopped.
    pub(super) is_pinned: bool,
    /// An app that needs it is to stop first.
    pub(super) stops_later: bool,
    pub(super) residence: Residence,
    /// It has an instance that is not on its way out.
    pub(super) staying: bool,
    /// It is giving up its turn under `exclusive`, and could still keep it.
    pub(super) ends_turn: bool,
    pub(super) starting_since: Option<Instant>,
    /// When it last had a client, if it could be stopped for being idle.
    pub(super) last_active: Option<Instant>,
    pub(super) memory: u64,
    pub(super) lease_state: Option<LeaseState>,
    pub(super) start_request: Option<StartRequest>,
}

/// Where the memory of an app's instance is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    #[default]
    InMemory,
    OnDisk,
    /// On disk, and it needs these bytes back to be stopped.
    AwaitsStop {
        bytes: u64,
    },
    /// It has been given room for that, and has yet to read these bytes.
    BackToStop {
        bytes: u64,
    },
}

impl Residence {
    /// Whether it counts as running.
    pub fn takes_room(self) -> bool {
        matches!(self, Residence::InMemory | Residence::BackToStop { .. })
    }
}

/// An app's request to start an instance, or to wake a hibernated one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct StartRequest {
    pub since: Instant,
    /// A client or a user is waiting.
    pub urgent: bool,
    /// It already has room, and only replaces its instance.
    pub incumbent: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Machine {
    pub free_memory: u64,
    pub load: f64,
}

struct Member<Id> {
    summary: AppSummary,
    settings: Arc<Settings>,
    blocked_by: Option<BlockedBy<Id>>,
    /// When it was last told to give way.
    asked_at: Option<Instant>,
}

impl<Id> Member<Id> {
    fn simply_runs(&self) -> bool {
        let summary = &self.summary;
        summary.staying
            && !summary.ends_turn
            && matches!(summary.residence, Residence::InMemory | Residence::OnDisk)
            && summary.starting_since.is_none()
            && summary.start_request.is_none()
            && summary.lease_state.is_none()
            && self.settings.exclusive.is_none()
    }
}

pub struct Fleet<Id> {
    pub limits: Limits,
    pub self_preservation: SelfPreservation,
    pub needs: Needs<Id>,
    members: BTreeMap<Id, Member<Id>>,
    /// The apps that no decision can concern. They are kept apart so that a decision costs the
    /// same however many apps simply run.
    bystanders: BTreeMap<Id, Member<Id>>,
    /// Something has changed that may call for a decision.
    changed: bool,
    review_at: Option<Instant>,
    machine: Option<(Instant, Machine)>,
    /// The limit that has been passed, and not yet left well behind.
    shortage: Option<Limit>,
    /// Since when any limit has been passed.
    excess_since: Option<Instant>,
    /// The app that was last asked to give way for that, and when it was last seen leaving.
    shed: Option<(Id, Instant)>,
    /// When a start last went ahead of its turn.
    favoured_at: Option<Instant>,
    preservation: Preservation,
}

impl<Id: Copy + Ord> Fleet<Id> {
    pub fn new(limits: Limits, self_preservation: SelfPreservation) -> Fleet<Id> {
        Fleet {
            limits,
            self_preservation,
            needs: Needs::default(),
            members: BTreeMap::new(),
            bystanders: BTreeMap::new(),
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

    pub fn update(&mut self, app: Id, summary: AppSummary, settings: &Arc<Settings>) {
        let member = (self.members.remove(&app)).or_else(|| self.bystanders.remove(&app));
        // A running app's clients come all the time, and call for no decision.
        let essence = |summary: AppSummary| {
            (
                AppSummary {
                    last_active: None,
                    ..summary
                },
                summary.last_active.is_some(),
            )
        };
        let old = member.as_ref().map(|member| member.summary);
        self.changed |= essence(old.unwrap_or_default()) != essence(summary);
        if summary == AppSummary::default() {
            return;
        }
        let (blocked_by, asked_at) = member.map_or((None, None), |it| (it.blocked_by, it.asked_at));
        let member = Member {
            summary,
            settings: settings.clone(),
            blocked_by: blocked_by.filter(|blocked_by| match blocked_by {
                BlockedBy::Stops => matches!(summary.residence, Residence::AwaitsStop { .. }),
                _ => summary.start_request.is_some(),
            }),
            asked_at,
        };
        match self.limits.caps_running_apps() || !member.simply_runs() {
            true => self.members.insert(app, member),
            false => self.bystanders.insert(app, member),
        };
    }

    /// The limits have changed.
    pub fn review(&mut self) {
        self.members.append(&mut self.bystanders);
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
        let is_active = |member: &Member<Id>| {
            member.summary.residence.takes_room() || member.summary.start_request.is_some()
        };
        (matters && self.members.values().any(is_active))
            .then(|| self.machine.map_or(now, |(at, _)| at + READING_PERIOD))
    }

    /// Whether `decide` needs a reading of the machine.
    pub fn wants_reading(&self, now: Instant) -> bool {
        self.next_reading(now).is_some_and(|at| now >= at) || self.has_stops_to_admit()
    }

    pub fn decide(&mut self, now: Instant, reading: Option<Machine>) -> Vec<FleetDecision<Id>> {
        self.changed = false;
        self.machine = reading.map(|machine| (now, machine)).or(self.machine);
        let mut decisions = Vec::new();
        let standings = self
            .members
            .iter()
            .filter_map(|(&app, member)| Some((app, member.summary.lease_state?)));
        let hold_end = self.preservation.decide(
            &standings.collect::<Vec<_>>(),
            now,
            &self.self_preservation,
            &mut decisions,
        );
        self.admit_stops(&mut decisions);
        let retry = self.share_room(now, &mut decisions);
        self.review_at = earliest([
            hold_end,
            retry,
            self.next_reading(now).filter(|&at| at > now),
        ]);
        decisions
    }

    pub fn blocked_by(&self, app: Id) -> Option<BlockedBy<Id>> {
        self.members.get(&app)?.blocked_by
    }

    pub fn is_preserving(&self) -> bool {
        self.preservation.is_holding()
    }
}

/// A process for one connection is no start in the sense of `maxStarting`.
fn takes_slot(settings: &Settings) -> bool {
    settings.handoff != Handoff::Connection
}
