//! The supervisor's own end: after every app's, and after the last client that it has taken.

use std::time::{Duration, Instant};

use super::Supervisor;
use super::reactor::Source;
use crate::policy::{Event, Haste};

/// How long a stop waits for handshakes that began before it.
const LAST_HANDSHAKES: Duration = Duration::from_secs(1);
/// How long it waits for slow clients to read what zso still has for them.
const LAST_REPLIES: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_millis(10);

pub struct Retirement {
    pub haste: Haste,
    /// Since when every app has been gone.
    apps_gone: Option<Instant>,
    /// Nothing was left to do at the end of the last turn.
    settled: bool,
}

impl Supervisor {
    pub(super) fn retire(&mut self, haste: Haste) {
        let retirement = self.retiring.get_or_insert_with(|| {
            log::info!("stopping");
            Retirement {
                haste,
                apps_gone: None,
                settled: false,
            }
        });
        retirement.haste = retirement.haste.max(haste);
        self.cancel_starts(None, "zso is stopping");
        self.events
            .extend(self.apps.iter().map(|(id, _)| (id, Event::Retire(haste))));
        if haste == Haste::Abort {
            self.kill_jobs_where(|job| !job.is_stop());
        }
    }

    /// A client can still complete its handshake after the seal, so the end comes only after a
    /// whole turn in which none was under way and none had come.
    pub(super) fn has_retired(&mut self) -> bool {
        let Some(retirement) = &mut self.retiring else {
            return false;
        };
        let was_settled = std::mem::take(&mut retirement.settled);
        if !self.awake.is_empty()
            || !self.jobs.is_empty()
            || !self
                .apps
                .iter()
                .all(|(_, entry)| entry.policy.has_retired())
        {
            return false;
        }
        let waited = retirement
            .apps_gone
            .get_or_insert_with(Instant::now)
            .elapsed();
        let is_replying =
            retirement.haste != Haste::Abort && waited < LAST_REPLIES && self.clients.are_waiting();
        if was_settled && !is_replying {
            return true;
        }
        let ports = self.diag.handshaking_ports();
        let mut own = self
            .apps
            .iter()
            .flat_map(|(_, entry)| &entry.listeners)
            .filter_map(|listener| listener.address().port());
        let is_shaking = waited < LAST_HANDSHAKES && own.any(|port| ports.contains(&port));
        retirement.settled = !is_shaking && !is_replying;
        self.reactor.set_timer_in(
            Source::Retirement,
            if retirement.settled {
                Duration::ZERO
            } else {
                PERIOD
            },
        );
        false
    }
}
