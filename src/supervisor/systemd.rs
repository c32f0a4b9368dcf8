//! Keeps a service manager informed: readiness, a status line, and signs of life.
//!
//! The watchdog is fed from the loop, so a loop that hangs is noticed. It is the only timer that
//! runs while nothing happens.

use std::env;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use super::Supervisor;
use super::entry::Entry;
use super::notifier::Notifier;
use super::reactor::{AppId, Source};
use crate::config::App;
use crate::listen::{self, Store};
use crate::protocol::AppState;

/// How long after an event the status line is brought up to date.
const STATUS_DELAY: Duration = Duration::from_millis(250);
const EXTENSION: Duration = Duration::from_secs(30);
const EXTENSION_INTERVAL: Duration = Duration::from_millis(500);
/// How soon a manager whose queue was full is tried again.
const RETRY: Duration = Duration::from_millis(20);
const NAMES_IN_STATUS: usize = 3;

pub struct Systemd {
    pub notifier: Notifier,
    /// The time between two signs of life, and when the next is due.
    watchdog: Option<(Duration, Instant)>,
    status: String,
    /// When the status line is to be looked at again.
    review: Option<Instant>,
    is_stopping: bool,
}

impl Systemd {
    /// `None` if no manager listens.
    pub fn connect() -> Option<Systemd> {
        let name = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty())?;
        let notifier = Notifier::open(&name)
            .inspect_err(|error| {
                log::warn!("cannot reach the service manager at NOTIFY_SOCKET={name:?}: {error}")
            })
            .ok()?;
        let number = |name| env::var(name).ok()?.parse::<u64>().ok();
        let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let limit = number("WATCHDOG_USEC").filter(|&limit| limit > 0 && is_ours);
        let watchdog = limit.map(|limit| (Duration::from_micros(limit / 2), Instant::now()));
        Some(Systemd {
            notifier,
            watchdog,
            status: String::new(),
            review: None,
            is_stopping: false,
        })
    }
}

impl Supervisor {
    pub(super) fn store(&self) -> Option<&Rc<Store>> {
        self.systemd.as_ref().map(|systemd| &systemd.notifier.store)
    }

    /// Closes the stored sockets that the file no longer has: they may be in the way of new ones.
    pub(super) fn review_heritage(&mut self, apps: &[App]) {
        let store = self.store().cloned();
        let paths = self.heritage.prune(apps, store.as_deref());
        if let Some(systemd) = &mut self.systemd
            && !systemd.notifier.store.changes.borrow().is_empty()
        {
            systemd.notifier.settle();
        }
        listen::remove_paths(&paths, &self.state_dir);
    }

    /// For whenever an app's lanes may have changed.
    pub(super) fn deposit(&mut self, id: AppId) {
        let Some(systemd) = &self.systemd else { return };
        let Entry { app, listeners, .. } = &mut self.apps[id];
        for (index, listener) in listeners.iter_mut().enumerate() {
            listener.deposit(&systemd.notifier.store, listen::key(app, index));
        }
    }

    /// After the start, and after a reload however it went.
    pub(super) fn notify_ready(&mut self) {
        let Some(status) = self.systemd.is_some().then(|| self.status_line()) else {
            return;
        };
        if let Some(systemd) = self.systemd.as_mut().filter(|systemd| !systemd.is_stopping) {
            systemd.notifier.tell(format!("READY=1\nSTATUS={status}"));
            systemd.status = status;
        }
    }

    pub(super) fn notify_reloading(&mut self) {
        if let Some(systemd) = self.systemd.as_mut().filter(|systemd| !systemd.is_stopping) {
            let now =
                clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
            systemd
                .notifier
                .tell(format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
            systemd.notifier.flush();
        }
    }

    pub(super) fn notify_stopping(&mut self) {
        if let Some(systemd) = self.systemd.as_mut().filter(|systemd| !systemd.is_stopping) {
            systemd.notifier.tell("STOPPING=1".into());
            (systemd.is_stopping, systemd.review) = (true, Some(Instant::now()));
        }
    }

    /// Ends a turn of the loop. `eventful` is whether it was for anything but this.
    pub(super) fn tend_systemd(&mut self, eventful: bool) {
        let Some(systemd) = &self.systemd else { return };
        let now = Instant::now();
        let status = systemd
            .review
            .is_some_and(|at| at <= now)
            .then(|| self.status_line());
        let Some(systemd) = &mut self.systemd else {
            return;
        };
        if let Some(status) = status {
            systemd.review = systemd.is_stopping.then_some(now + EXTENSION_INTERVAL);
            // zso's own timeouts end every stop, and they may be longer than the unit's.
            if systemd.is_stopping {
                systemd
                    .notifier
                    .tell(format!("EXTEND_TIMEOUT_USEC={}", EXTENSION.as_micros()));
            }
            if status != systemd.status {
                systemd.notifier.tell(format!("STATUS={status}"));
                systemd.status = status;
            }
        } else if eventful {
            systemd.review.get_or_insert(now + STATUS_DELAY);
        }
        if let Some((interval, due)) = systemd.watchdog.as_mut().filter(|(_, due)| *due <= now) {
            *due = now + *interval;
            systemd.notifier.tell("WATCHDOG=1".into());
        }
        let retry = (!systemd.notifier.flush()).then_some(now + RETRY);
        let times = [systemd.review, systemd.watchdog.map(|(_, due)| due), retry];
        self.reactor
            .set_timer(Source::Systemd, times.into_iter().flatten().min());
    }

    /// Such as `2 running (api, web), 40 asleep`.
    fn status_line(&self) -> String {
        let mut groups: Vec<(AppState, Vec<&str>)> = Vec::new();
        for (_, entry) in &self.apps {
            let state = entry.policy.state(&entry.app.settings);
            match groups.iter_mut().find(|(known, _)| *known == state) {
                Some((_, names)) => names.push(&entry.app.name),
                None => groups.push((state, vec![&entry.app.name])),
            }
        }
        groups.sort_by_key(|&(state, _)| (state == AppState::Asleep, state as u8));
        let describe = |(state, names): &(AppState, Vec<&str>)| {
            let shown = names[..names.len().min(NAMES_IN_STATUS)].join(", ");
            match names.len() {
                count if *state == AppState::Asleep => format!("{count} {state}"),
                count @ ..=NAMES_IN_STATUS => format!("{count} {state} ({shown})"),
                count => format!("{count} {state} ({shown}, ...)"),
            }
        };
        let apps = if groups.is_empty() {
            "no apps".into()
        } else {
            groups.iter().map(describe).collect::<Vec<_>>().join(", ")
        };
        if self.retiring.is_some() {
            format!("stopping: {apps}")
        } else {
            apps
        }
    }
}
