//! When an instance may get its stop signal.

use std::time::{Duration, Instant};

use super::record::Record;
use crate::config::DrainQuiet;
use crate::policy::Haste;
use crate::policy::tests::site::{Held, Site};
use crate::protocol::{Lane, Stage};

/// The promise that a signal to the lane's instance would break now.
pub fn breach(site: &Site, lane: Lane, record: &Record, now: Instant) -> Option<String> {
    let (rules, process) = (&site.rules, site.processes[lane].as_ref()?);
    // Where zso accepts, the gate keeps them from the instance.
    if !record.may_be_exposed() && !rules.handoff.zso_accepts() && site.is_reached(lane) {
        return Some("new clients could be accepted after the stop signal".into());
    }
    let is_owed = |held: &&Held| held.is_working(now) && !may_cut(site, held, record, now);
    if let Some(held) = process.held.iter().find(is_owed) {
        let (client, age) = (held.client, now - held.accepted);
        return Some(format!(
            "the stop signal came early, {age:?} into client {client}'s connection: {record:#?}"
        ));
    }
    let cut = if rules.graceful {
        0
    } else {
        process.held.len()
    };
    (record.counted != cut).then(|| format!("{cut} were cut, and {} counted", record.counted))
}

/// Every case in which the signal need not wait for a request that is in progress.
fn may_cut(site: &Site, held: &Held, record: &Record, now: Instant) -> bool {
    let rules = &site.rules;
    let quiet = match rules.drain_quiet {
        DrainQuiet::Set(limit) => limit,
        DrainQuiet::Default if record.retiring == Some(Haste::Brief) => {
            Some(Duration::from_secs(5))
        }
        DrainQuiet::Default => (rules.drain_timeout).map(|it| it.max(Duration::from_secs(30))),
    };
    let shown = site.shown(held, now);
    let is_silent_for = |limit: Option<Duration>| limit.is_some_and(|it| shown.silent >= it);
    let has_had_its_time = record.is_overdue(rules, now)
        && (rules.drain_timeout).is_some_and(|timeout| now >= held.accepted + timeout);
    rules.graceful
        || record.is_hasty
        || has_had_its_time
        || shown.stage == Stage::Answered && is_silent_for(quiet)
        || is_silent_for(rules.quiet_timeout)
}
