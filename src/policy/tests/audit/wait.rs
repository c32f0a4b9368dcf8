//! A new client waits for the app's stop and start, and for at most a second more. It gets the
//! fallback only if the app cannot serve it.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::record::FailureRecord;
use crate::policy::ShutdownMode;
use crate::policy::tests::site::Site;
use crate::protocol::{BreakerState, Lane, PerLane};

const LONGEST_STALL: Duration = Duration::from_secs(1);

/// For how long each client has waited for nothing but the policy, or `None` once an
/// exception has applied to it.
#[derive(Default)]
pub struct Waits(Vec<Option<Duration>>);

impl Waits {
    fn stall(&mut self, client: usize) -> &mut Option<Duration> {
        if client >= self.0.len() {
            self.0.resize(client + 1, Some(Duration::ZERO));
        }
        &mut self.0[client]
    }

    /// An exception applies to the clients that are queued now.
    pub fn excuse(&mut self, site: &Site) {
        let queued = Lane::BOTH.into_iter().flat_map(|lane| site.queued(lane));
        for client in queued {
            *self.stall(client) = None;
        }
    }

    /// Returns a client that will have waited too long when `span` has passed.
    pub fn pass(
        &mut self,
        site: &Site,
        records: &PerLane<FailureRecord>,
        is_limited: bool,
        span: &Range<Instant>,
    ) -> Option<usize> {
        let queued = Lane::BOTH.into_iter().flat_map(|lane| site.queued(lane));
        let mut queued = queued.peekable();
        queued.peek()?;
        if is_exception(site, records, is_limited, span.start) {
            self.excuse(site);
            return None;
        }
        if is_apps_time(site, span.start) {
            return None;
        }
        queued.find(|&client| {
            let stall = self.stall(client);
            *stall = stall.map(|stall| stall + (span.end - span.start));
            *stall > Some(LONGEST_STALL)
        })
    }
}

/// Whether an instance is starting, stopping, being moved or getting its memory back.
fn is_apps_time(site: &Site, now: Instant) -> bool {
    let mut processes = site.processes.0.iter().flatten();
    site.is_moving()
        || site.is_restoring()
        || site.is_cleaning()
        || processes.any(|process| process.is_signalled || !process.has_booted(now))
}

/// Every exception to the promise.
fn is_exception(
    site: &Site,
    records: &PerLane<FailureRecord>,
    is_limited: bool,
    now: Instant,
) -> bool {
    let of_instance = |lane: Lane| {
        let record = &records[lane];
        site.processes[lane].as_ref().is_some_and(|process| {
            let server = process.server;
            let is_failing = record.has_failed
                || server.never_accepts
                || server.quota.is_some()
                || site.ignores_clients(lane);
            // A stop, `maxMemory` or a turn. An eviction is a failure.
            let is_for_good = record.is_urgent || record.ends_turn;
            record.is_overdue(&site.settings, now)
                || is_for_good
                || record.is_immovable
                || is_failing
                || process.is_full()
        })
    };
    is_limited
        || site.app.breaker() != BreakerState::Closed
        || Lane::BOTH.into_iter().any(of_instance)
}

/// Every reason to give the fallback to clients of an address that the server listens on, but
/// for the fleet's refusal.
pub fn may_refuse(site: &Site, records: &PerLane<FailureRecord>, now: Instant) -> bool {
    let of_instance = |lane: Lane| {
        let record = &records[lane];
        let is_last = record.shutting_down > Some(ShutdownMode::Gentle)
            && (record.is_hasty || record.is_overdue(&site.settings, now));
        record.has_failed || record.is_limited || is_last
    };
    !site.app.is_in_service()
        || site.app.breaker() != BreakerState::Closed
        || Lane::BOTH.into_iter().any(of_instance)
}
