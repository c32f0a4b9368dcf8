//! Keeps a service manager informed: readiness, a status line, and signs of life.
//!
//! The watchdog is fed from the loop, so a loop that hangs is noticed. It is the only timer that
//! runs while nothing happens.

mod notifier;

use std::env;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use self::notifier::Notifier;
use super::apps::Apps;
use super::reactor::{Reactor, Timer};
use crate::listen::FdStore;
use crate::protocol::AppState;

/// How long after an event the status line is brought up to date.
const STATUS_DELAY: Duration = Duration::from_millis(250);
const EXTENSION: Duration = Duration::from_secs(30);
const EXTENSION_INTERVAL: Duration = Duration::from_millis(500);
/// How soon a manager whose queue was full is tried again.
const RETRY: Duration = Duration::from_millis(20);
const NAMES_IN_STATUS: usize = 3;

pub struct Systemd {
    notifier: Notifier,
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

    pub fn store(&self) -> Rc<FdStore> {
        self.notifier.store.clone()
    }

    /// Waits until the manager has acted on everything. For before the loop and after it.
    pub fn settle(&mut self) {
        self.notifier.settle();
    }

    /// After the start, and after a reload however it went.
    pub fn on_ready(&mut self, apps: &Apps) {
        if !self.is_stopping {
            self.status = status_line(apps, false);
            self.notifier
                .log_event(format!("READY=1\nSTATUS={}", self.status));
        }
    }

    pub fn on_reloading(&mut self) {
        if !self.is_stopping {
            let now =
                clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
            (self.notifier).log_event(format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
        }
    }

    /// From now on the manager's stop timeout is extended.
    pub fn on_stopping(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.notifier.log_event("STOPPING=1".into());
            self.review = Some(Instant::now());
        }
    }

    /// Ends a turn of the loop. `is_eventful` is whether it was for anything but this.
    pub fn end_turn(
        &mut self,
        is_eventful: bool,
        apps: &Apps,
        are_apps_stopping: bool,
        reactor: &mut Reactor,
    ) {
        let now = Instant::now();
        if self.review.is_some_and(|at| at <= now) {
            self.review = self.is_stopping.then_some(now + EXTENSION_INTERVAL);
            // zso's own timeouts end every stop, and they may be longer than the unit's.
            if self.is_stopping {
                (self.notifier).log_event(format!("EXTEND_TIMEOUT_USEC={}", EXTENSION.as_micros()));
            }
            let status = status_line(apps, are_apps_stopping);
            if status != self.status {
                self.notifier.log_event(format!("STATUS={status}"));
                self.status = status;
            }
        } else if is_eventful {
            self.review.get_or_insert(now + STATUS_DELAY);
        }
        if let Some((interval, due)) = self.watchdog.as_mut().filter(|(_, due)| *due <= now) {
            *due = now + *interval;
            self.notifier.log_event("WATCHDOG=1".into());
        }
        let retry = (!self.notifier.flush()).then_some(now + RETRY);
        let times = [self.review, self.watchdog.map(|(_, due)| due), retry];
        reactor.set_timer(Timer::Systemd, times.into_iter().flatten().min());
    }
}

/// Such as `2 running (api, web), 40 asleep`.
fn status_line(apps: &Apps, is_stopping: bool) -> String {
    let mut groups: Vec<(AppState, Vec<&str>)> = Vec::new();
    for app in apps.iter() {
        let state = app.state();
        match groups.iter_mut().find(|(known, _)| *known == state) {
            Some((_, names)) => names.push(app.name()),
            None => groups.push((state, vec![app.name()])),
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
    let apps = match groups.is_empty() {
        true => "no apps".into(),
        false => groups.iter().map(describe).collect::<Vec<_>>().join(", "),
    };
    if is_stopping {
        format!("stopping: {apps}")
    } else {
        apps
    }
}
