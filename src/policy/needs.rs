//! `needs`: tells each app what the apps that need it, its *dependents*, are doing.
//!
//! A needed app wakes when a dependent does, and runs for as long as one does. An app needs
//! all that it can reach through `needs`, so a whole chain wakes at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// How awake a dependent is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wakefulness {
    #[default]
    Asleep,
    /// It takes no room, but keeps its connections.
    Hibernated,
    Frozen,
    /// It is being stopped or replaced.
    Leaving,
    Awake,
}

/// What one dependent asks of an app, or all of them together.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Need {
    pub wakefulness: Wakefulness,
    /// A user has asked it to stop, and it has yet to.
    pub is_finishing: bool,
}

/// What a needed app hears when one of its dependents has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NeedChange {
    pub need: Need,
    /// That dependent has just woken.
    pub wakes: bool,
    /// When it last had a client.
    pub used_at: Option<Instant>,
}

/// What keeps an instance from resting, beside its own clients.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hold {
    #[default]
    None,
    /// It may stand still, and stop unless a hibernated dependent is connected to it.
    Pool,
    /// It may stand still.
    Alive,
    Running,
}

struct Dependent<Id> {
    need: Need,
    used_at: Option<Instant>,
    /// The apps that have been told of it.
    needed: BTreeSet<Id>,
}

pub struct Needs<Id> {
    /// Of the apps that have the key. There is no loop.
    direct: BTreeMap<Id, Box<[Id]>>,
    /// Those of them that are not asleep.
    dependents: BTreeMap<Id, Dependent<Id>>,
}

impl<Id> Default for Needs<Id> {
    fn default() -> Self {
        Needs {
            direct: BTreeMap::new(),
            dependents: BTreeMap::new(),
        }
    }
}

impl<Id: Copy + Ord> Needs<Id> {
    /// Sets who needs whom, and returns what the apps must hear of that. Apps that a reload is
    /// stopping come last: their old `needs` are dropped where they would close a loop.
    pub fn link(&mut self, apps: impl Iterator<Item = (Id, Box<[Id]>)>) -> Vec<(Id, NeedChange)> {
        self.direct.clear();
        for (app, needed) in apps {
            self.direct.insert(app, needed);
            if self.needed_by(app).contains(&app) {
                self.direct.remove(&app);
            }
        }
        let mut changes = Vec::new();
        for app in Vec::from_iter(self.dependents.keys().copied()) {
            let needed = self.needed_by(app);
            let Some(dependent) = self.dependents.get_mut(&app) else {
                continue;
            };
            let before = std::mem::replace(&mut dependent.needed, needed.clone());
            let (used_at, is_awake) = (
                dependent.used_at,
                dependent.need.wakefulness == Wakefulness::Awake,
            );
            let changed = before.symmetric_difference(&needed);
            changes.extend(changed.map(|&it| (it, is_awake && needed.contains(&it), used_at)));
        }
        self.dependents.retain(|_, it| !it.needed.is_empty());
        let change = |(app, wakes, used_at)| self.change(app, wakes, used_at);
        changes.into_iter().map(change).collect()
    }

    /// Takes in what an app is doing and when it last had a client, and returns what the apps that
    /// it needs must hear of that.
    pub fn update(
        &mut self,
        app: Id,
        (need, used_at): (Need, Option<Instant>),
    ) -> Vec<(Id, NeedChange)> {
        if !self.direct.contains_key(&app) {
            return Vec::new();
        }
        let mut dependent = self.dependents.remove(&app).unwrap_or_else(|| Dependent {
            need: Need::default(),
            used_at,
            needed: self.needed_by(app),
        });
        let before = std::mem::replace(&mut dependent.need, need);
        dependent.used_at = dependent.used_at.max(used_at);
        let (used_at, told) = (
            dependent.used_at,
            (need != before).then(|| dependent.needed.clone()),
        );
        if need != Need::default() {
            self.dependents.insert(app, dependent);
        }
        let wakes =
            need.wakefulness == Wakefulness::Awake && before.wakefulness != need.wakefulness;
        let change = |needed| self.change(needed, wakes, used_at);
        told.into_iter().flatten().map(change).collect()
    }

    fn change(&self, app: Id, wakes: bool, used_at: Option<Instant>) -> (Id, NeedChange) {
        let need = self.need_for(app);
        let change = NeedChange {
            need,
            wakes,
            used_at,
        };
        (app, change)
    }

    pub fn need_for(&self, app: Id) -> Need {
        let needs = self.dependents_of(app).map(|(_, need)| need);
        needs.fold(Need::default(), |all, one| Need {
            wakefulness: all.wakefulness.max(one.wakefulness),
            is_finishing: all.is_finishing || one.is_finishing,
        })
    }

    /// The apps that need it and are not asleep.
    pub fn dependents_of(&self, app: Id) -> impl Iterator<Item = (Id, Need)> {
        let dependents = self.dependents.iter();
        dependents.filter_map(move |(&id, it)| it.needed.contains(&app).then_some((id, it.need)))
    }

    pub fn awake_dependents_of(&self, app: Id) -> impl Iterator<Item = Id> {
        let dependents = self.dependents_of(app);
        dependents.filter_map(|(id, need)| (need.wakefulness == Wakefulness::Awake).then_some(id))
    }

    /// All that the app needs, directly or not.
    pub fn needed_by(&self, app: Id) -> BTreeSet<Id> {
        let direct = |app| self.direct.get(&app).into_iter().flatten().copied();
        let (mut needed, mut left) = (BTreeSet::new(), Vec::from_iter(direct(app)));
        while let Some(next) = left.pop() {
            if needed.insert(next) {
                left.extend(direct(next));
            }
        }
        needed
    }

    /// The most apps that one which is awake has to run with, itself included.
    pub fn largest_group(&self) -> usize {
        let sizes = (self.dependents.values())
            .filter(|it| it.need.wakefulness > Wakefulness::Hibernated)
            .map(|it| it.needed.len());
        1 + sizes.max().unwrap_or(0)
    }
}
