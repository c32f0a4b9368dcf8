//! Each app's counters, history and last error.

use std::time::{Duration, Instant};

use super::history::History;
use super::ids::AppId;
use crate::process::Habits;
use crate::protocol::Counters;

/// Sorted by app, in one block: a block for each would lie among its instance's memory, and keep
/// that from being returned. An app of the first file that has never woken has no entry.
pub struct Stats {
    began: Instant,
    apps: Vec<(AppId, AppStats)>,
    blank: AppStats,
}

#[derive(Default)]
pub struct AppStats {
    pub counters: Counters,
    pub history: History,
    pub last_error: Option<Box<LastError>>,
    /// Why the fleet last asked it to stop.
    pub gave_way: Option<Box<str>>,
    /// What its instances have shown, and the fingerprint of what they were started with.
    pub habits: (Habits<Option<bool>>, u32),
    pub adoption: Adoption,
}

/// What has come of the `bind` of an app's earlier instances.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Adoption {
    #[default]
    NoBind,
    Adopted,
    Impossible,
}

pub struct LastError {
    pub message: String,
    pub last_lines: Vec<String>,
    /// It is a suspicion, which the instance's first `accept` disproves.
    pub until_ready: bool,
}

impl Stats {
    pub fn new() -> Stats {
        Stats {
            began: Instant::now(),
            apps: Vec::new(),
            blank: AppStats::default(),
        }
    }

    /// For an app that a reload has added.
    pub fn add(&mut self, app: AppId) {
        self.get_mut(app).history = History::added_at(self.began.elapsed());
    }

    pub fn set_awake(&mut self, app: AppId, is_awake: bool) {
        if self.get(app).history.is_awake() != is_awake {
            let now = self.began.elapsed();
            self.get_mut(app).history.toggle_awake(now);
        }
    }

    /// For how long the app has been asleep, and awake.
    pub fn times(&self, app: AppId) -> [Duration; 2] {
        self.get(app).history.times(self.began.elapsed())
    }

    fn position(&self, app: AppId) -> Result<usize, usize> {
        self.apps.binary_search_by_key(&app, |entry| entry.0)
    }

    pub fn get(&self, app: AppId) -> &AppStats {
        (self.position(app)).map_or(&self.blank, |index| &self.apps[index].1)
    }

    pub fn get_mut(&mut self, app: AppId) -> &mut AppStats {
        let index = self.position(app).unwrap_or_else(|index| {
            self.apps.insert(index, (app, AppStats::default()));
            index
        });
        &mut self.apps[index].1
    }

    pub fn remove(&mut self, app: AppId) -> Option<AppStats> {
        Some(self.apps.remove(self.position(app).ok()?).1)
    }

    pub fn clear_error(&mut self, app: AppId) {
        if let Ok(index) = self.position(app) {
            self.apps[index].1.last_error = None;
        }
    }

    pub fn clear_suspicion(&mut self, app: AppId) {
        self.get_mut(app)
            .last_error
            .take_if(|error| error.until_ready);
    }

    pub fn shrink(&mut self) {
        self.apps.shrink_to_fit();
    }
}
