//! Chooses the app that gives way: the least important, and of those the longest idle.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::config::Priority;

/// An app that has had a client this recently is not idle, and one that has declined to give
/// way is left alone for this long.
pub const SETTLE: Duration = Duration::from_secs(1);
/// How long the first in line gets to fall idle. The observation that finds its last connection
/// closed counts as activity, so it can take two `SETTLE`s.
const PATIENCE: Duration = Duration::from_millis(2200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdleCandidate<Id> {
    App(Id),
    /// The first in line has only just had a client.
    Soon,
    Nobody,
}

/// Each app that may be idle, with when it was last active. The first to go is last.
pub struct IdleApps<Id>(Vec<(Priority, Instant, Id)>);

impl<Id: Copy + Ord> IdleApps<Id> {
    pub fn new(apps: impl Iterator<Item = (Priority, Instant, Id)>) -> IdleApps<Id> {
        let mut apps: Vec<_> = apps.collect();
        apps.sort_by_key(|&key| Reverse(key));
        IdleApps(apps)
    }

    pub fn spare(&mut self, apps: &BTreeSet<Id>) {
        self.0.retain(|(.., app)| !apps.contains(app));
    }

    /// For room that has been needed `since`.
    pub fn choose(&self, since: Instant, now: Instant) -> IdleCandidate<Id> {
        let is_idle = |&&(_, last_active, _): &&(_, Instant, _)| now >= last_active + SETTLE;
        if now < since + PATIENCE && self.0.last().is_some_and(|first| !is_idle(&first)) {
            return IdleCandidate::Soon;
        }
        let idle = self.0.iter().rfind(is_idle);
        idle.map_or(IdleCandidate::Nobody, |&(.., app)| IdleCandidate::App(app))
    }

    /// As `choose`, but the app is not chosen again.
    pub fn take(&mut self, since: Instant, now: Instant) -> IdleCandidate<Id> {
        let choice = self.choose(since, now);
        if let IdleCandidate::App(chosen) = choice {
            self.0.retain(|&(.., app)| app != chosen);
        }
        choice
    }
}
