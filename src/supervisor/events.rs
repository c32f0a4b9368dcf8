//! What one part of the supervisor leaves for another. The loop delivers it before it waits again.

use std::collections::VecDeque;

use super::ids::{AppId, InstanceId};
use crate::policy::{Event, InstanceEvent};
use crate::protocol::Lane;

/// Something that a command, or systemd, may be waiting for.
pub enum Milestone {
    /// The instance is ready, or has failed to start.
    Started(InstanceId, Result<String, String>),
    /// The instance has hibernated, or cannot.
    Hibernated(InstanceId, Result<String, String>),
    /// An instance of the app has ended.
    Ended(AppId),
    /// The start of this app, or of any, will not come, for this reason.
    NoStart(Option<AppId>, String),
    /// A reload has changed or removed the app.
    Replaced(AppId),
    /// A reload has put the app in the place of another, which was awake or not.
    Installed(AppId, bool),
    /// A line for whoever waits for the app.
    Warning(AppId, String),
    /// The replacement is ready, and the old instance on this lane may still have clients.
    Overlapping(AppId, Lane),
    ReloadBegun,
    /// The file has been accepted, or rejected with nothing changed.
    ReloadChecked(Result<(), Rejection>),
    /// Every app of the file has its sockets; with what has changed, and why the web server has
    /// not got its routes.
    ReloadDone(String, Option<String>),
}

pub enum Rejection {
    BadFile(String),
    Failed(anyhow::Error),
}

impl From<Rejection> for anyhow::Error {
    fn from(rejection: Rejection) -> anyhow::Error {
        match rejection {
            Rejection::BadFile(error) => anyhow::Error::msg(error),
            Rejection::Failed(error) => error,
        }
    }
}

#[derive(Default)]
pub struct Events {
    for_policies: VecDeque<(AppId, Event)>,
    milestones: VecDeque<Milestone>,
}

impl Events {
    pub fn post(&mut self, app: AppId, event: Event) {
        self.for_policies.push_back((app, event));
    }

    pub fn report(&mut self, app: AppId, lane: Lane, event: InstanceEvent) {
        self.post(app, Event::On(lane, event));
    }

    pub fn announce(&mut self, milestone: Milestone) {
        self.milestones.push_back(milestone);
    }

    pub fn next_event(&mut self) -> Option<(AppId, Event)> {
        self.for_policies.pop_front()
    }

    pub fn next_milestone(&mut self) -> Option<Milestone> {
        self.milestones.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.for_policies.is_empty() && self.milestones.is_empty()
    }

    pub fn shrink(&mut self) {
        self.for_policies.shrink_to(16);
        self.milestones.shrink_to(4);
    }
}
