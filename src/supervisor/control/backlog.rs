//! Gives a command to its apps a few at a time. A thousand restarts at once would keep the loop
//! and the cores from every other app's clients.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::config::AppName;
use crate::protocol::Command;
use crate::supervisor::ids::AppId;

/// So many apps may be starting or stopping for one command before the next has to wait.
const WINDOW: usize = 4;
/// One that takes longer is waiting for something, and no longer holds the others up.
const HOLD: Duration = Duration::from_millis(10);

/// The apps that a caller's command has not reached yet.
pub struct Backlog {
    pub caller: usize,
    pub command: Command,
    left: VecDeque<(AppId, AppName)>,
    at_work: Vec<(AppId, Instant)>,
}

impl Backlog {
    pub fn new(caller: usize, command: Command, apps: VecDeque<(AppId, AppName)>) -> Backlog {
        Backlog {
            caller,
            command,
            left: apps,
            at_work: Vec::new(),
        }
    }

    /// The next app, if it may have the command now.
    pub fn next(&mut self, now: Instant) -> Option<(AppId, AppName)> {
        self.at_work.retain(|&(_, since)| now < since + HOLD);
        let has_room = self.at_work.len() < WINDOW;
        has_room.then(|| self.left.pop_front()).flatten()
    }

    pub fn on_begun(&mut self, app: AppId, now: Instant) {
        self.at_work.push((app, now));
    }

    pub fn on_answered(&mut self, app: AppId) {
        self.at_work.retain(|&(id, _)| id != app);
    }

    pub fn give_up(&mut self) -> Vec<AppName> {
        self.left.drain(..).map(|(_, name)| name).collect()
    }

    /// When `next` will have an app. `None` if none is left.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let oldest = self
            .at_work
            .first()
            .filter(|_| self.at_work.len() >= WINDOW);
        (!self.left.is_empty()).then(|| oldest.map_or(now, |&(_, since)| since + HOLD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_app_follows_when_one_has_answered_or_takes_long() {
        let apps = (0..6).map(|id| (AppId(id), "web".into())).collect();
        let (mut backlog, now) = (Backlog::new(0, Command::Start, apps), Instant::now());
        while let Some((id, _)) = backlog.next(now) {
            backlog.on_begun(id, now);
        }
        assert_eq!(backlog.due(now), Some(now + HOLD));
        backlog.on_answered(AppId(2));
        assert_eq!(backlog.next(now).map(|it| it.0), Some(AppId(4)));
        backlog.on_begun(AppId(4), now);
        assert_eq!(backlog.next(now), None);
        assert_eq!(backlog.next(now + HOLD).map(|it| it.0), Some(AppId(5)));
        assert_eq!(backlog.due(now), None);
    }
}
