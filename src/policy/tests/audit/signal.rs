//! When an instance may get its stop signal.

use std::time::{Duration, Instant};

use super::record::FailureRecord;
use crate::config::DrainQuiet;
use crate::policy::ShutdownMode;
use crate::policy::tests::site::{Held, Site};
use crate::protocol::{ConnectionStage, Lane};

/// The promise that a signal to the lane's instance would break now.
pub fn breach(site: &Site, lane: Lane, record: &FailureRecord, now: Instant) -> Option<String> {
    let (settings, process) = (&site.settings, site.processes[lane].as_ref()?);
    // Where zso accepts, the accept limit keeps them from the instance.
    if !record.may_be_exposed() && !settings.handoff.zso_accepts() && site.is_reached(lane) {
        return Some("new clients could be accepted after the stop signal".into());
    }
    let is_owed = |held: &&Held| held.is_working(now) && !may_cut(site, held, record, now);
    if let Some(held) = process.held.iter().find(is_owed) {
        let (client, age) = (held.client, now - held.accepted);
        return Some(format!(
            "the stop signal came early, {age:?} into client {client}'s connection: {record:#?}"
        ));
    }
    let cut = if settings.graceful {
        0
    } else {
        process.held.len()
    };
    (record.counted != cut).then(|| format!("{cut} were cut, and {} counted", record.counted))
}

/// Every case in which the signal need not wait for a request that is in progress.
fn may_cut(site: &Site, held: &Held, record: &FailureRecord, now: Instant) -> bool {
    let settings = &site.settings;
    let quiet = match settings.drain_quiet {
        DrainQuiet::Set(limit) => limit,
        DrainQuiet::Default if record.shutting_down == Some(ShutdownMode::Brief) => {
            Some(Duration::from_secs(5))
        }
        DrainQuiet::Default => (settings.drain_timeout).map(|it| it.max(Duration::from_secs(30))),
    };
    let shown = site.shown(held, now);
    let is_silent_for = |limit: Option<Duration>| limit.is_some_and(|it| shown.silent >= it);
    let has_had_its_time = record.is_overdue(settings, now)
        && (settings.drain_timeout).is_some_and(|timeout| now >= held.accepted + timeout);
    settings.graceful
        || record.is_hasty
        || has_had_its_time
        || shown.stage == ConnectionStage::Answered && is_silent_for(quiet)
        || is_silent_for(settings.quiet_timeout)
}
