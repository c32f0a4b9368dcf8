//! Starts that fail cost the clients who wait for them one `startTimeout`, and no more.

use std::time::{Duration, Instant};

use crate::policy::tests::site::Site;
use crate::protocol::{AppState, Lane};

/// zso looks at a starting instance more often than this.
const SLACK: Duration = Duration::from_millis(250);

/// Each time is when the first such instance began, of those that have failed since the queues
/// were last empty.
#[derive(Debug, Default, Clone, Copy)]
pub struct Retries {
    failing_since: Option<Instant>,
    /// Of those that were never ready and ran alone, with none ready since.
    unready_since: Option<Instant>,
    /// At the last observation. One that comes later has not waited for the start that failed.
    had_clients: bool,
}

impl Retries {
    pub fn on_failure(&mut self, began: Option<Instant>, had_server: bool) {
        let began = began.filter(|_| self.had_clients);
        self.failing_since = self.failing_since.or(began);
        self.unready_since = self.unready_since.or(began.filter(|_| !had_server));
    }

    /// An instance is ready, or the clients have had the fallback.
    pub fn on_relief(&mut self) {
        self.unready_since = None;
    }

    pub fn on_observation(&mut self, has_clients: bool) {
        if !has_clients {
            *self = Retries::default();
        }
        self.had_clients = has_clients;
    }

    pub fn may_refuse(&self, site: &Site, now: Instant) -> bool {
        has_passed(self.failing_since, site, now)
    }

    pub fn is_overdue(&self, site: &Site, now: Instant) -> bool {
        let states = Lane::BOTH.map(|lane| site.app.instance(lane).map(|it| it.0));
        states.contains(&None)
            && states.contains(&Some(AppState::Starting))
            && has_passed(self.unready_since.map(|since| since + SLACK), site, now)
    }
}

fn has_passed(since: Option<Instant>, site: &Site, now: Instant) -> bool {
    (since.zip(site.settings.start_timeout)).is_some_and(|(since, timeout)| now >= since + timeout)
}
