//! What the supervisor remembers of each app's past.

use std::ops::{Index, IndexMut};

use super::reactor::AppId;
use crate::protocol::Counters;

/// By app, in one block: a block for each would lie among its instance's memory, and keep that
/// from being returned. It is empty until an app has a past.
#[derive(Default)]
pub struct Histories {
    apps: Vec<History>,
    blank: History,
}

#[derive(Default)]
pub struct History {
    pub counters: Counters,
    remarks: Option<Box<Remarks>>,
}

/// What few apps have.
#[derive(Default)]
struct Remarks {
    trouble: Option<Trouble>,
    gave_way: Option<String>,
}

/// An app's last error.
pub struct Trouble {
    pub error: String,
    pub last_lines: Vec<String>,
    /// It is a suspicion, which the instance's first `accept` disproves.
    pub until_ready: bool,
}

impl Histories {
    pub fn take(&mut self, id: AppId) -> Option<History> {
        self.apps.get_mut(id).map(std::mem::take)
    }

    pub fn clear_trouble(&mut self, id: AppId) {
        if let Some(history) = self.apps.get_mut(id) {
            history.forget(|remarks| remarks.trouble = None);
        }
    }

    pub fn shrink(&mut self) {
        self.apps.shrink_to_fit();
    }
}

impl Index<AppId> for Histories {
    type Output = History;

    fn index(&self, id: AppId) -> &History {
        self.apps.get(id).unwrap_or(&self.blank)
    }
}

impl IndexMut<AppId> for Histories {
    fn index_mut(&mut self, id: AppId) -> &mut History {
        if id >= self.apps.len() {
            self.apps.resize_with(id + 1, History::default);
        }
        &mut self.apps[id]
    }
}

impl History {
    pub fn trouble(&self) -> Option<&Trouble> {
        self.remarks.as_ref()?.trouble.as_ref()
    }

    pub fn set_trouble(&mut self, trouble: Trouble) -> &mut Trouble {
        self.remarks.get_or_insert_default().trouble.insert(trouble)
    }

    pub fn clear_suspicion(&mut self) {
        self.forget(|remarks| _ = remarks.trouble.take_if(|trouble| trouble.until_ready));
    }

    /// Why the fleet last asked it to stop.
    pub fn gave_way(&self) -> Option<&str> {
        self.remarks.as_ref()?.gave_way.as_deref()
    }

    pub fn set_gave_way(&mut self, why: String) {
        self.remarks.get_or_insert_default().gave_way = Some(why);
    }

    pub fn clear_gave_way(&mut self) {
        self.forget(|remarks| remarks.gave_way = None);
    }

    fn forget(&mut self, clear: impl FnOnce(&mut Remarks)) {
        self.remarks.take_if(|remarks| {
            clear(remarks);
            remarks.trouble.is_none() && remarks.gave_way.is_none()
        });
    }
}
