//! Each app's counters and last error.

use super::ids::AppId;
use crate::process::Habits;
use crate::protocol::Counters;

/// Sorted by app, in one block: a block for each would lie among its instance's memory, and keep
/// that from being returned. An app that has never woken has no entry.
#[derive(Default)]
pub struct Stats {
    apps: Vec<(AppId, AppStats)>,
    blank: AppStats,
}

#[derive(Default)]
pub struct AppStats {
    pub counters: Counters,
    pub last_error: Option<Box<LastError>>,
    /// Why the fleet last asked it to stop.
    pub gave_way: Option<Box<str>>,
    /// What its instances have shown, and the fingerprint of what they were started with.
    pub habits: (Habits<Option<bool>>, u32),
}

pub struct LastError {
    pub message: String,
    pub last_lines: Vec<String>,
    /// It is a suspicion, which the instance's first `accept` disproves.
    pub until_ready: bool,
}

impl Stats {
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
