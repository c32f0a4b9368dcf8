//! Holds what the policy does to its promises. It judges by the model, in which it changes nothing.

use std::time::Instant;

use super::site::Site;
use crate::config::Handoff;
use crate::policy::{Action, Event, Failure, Notice};
use crate::protocol::{AppState, Lane, Order, PerLane};

/// What has been done to the instance on a lane.
#[derive(Default)]
struct Record {
    draining_since: Option<Instant>,
    /// A user has asked for a stop with no drain.
    hasty: bool,
    failed: bool,
    signalled_at: Option<Instant>,
    /// It may take clients with it when it dies of that signal, or of KILL.
    may_lose: bool,
}

pub struct Audit {
    records: Vec<PerLane<Record>>,
    /// The first promise that has been broken.
    pub breach: Option<String>,
}

impl Audit {
    pub fn new(apps: usize) -> Audit {
        Audit {
            records: (0..apps).map(|_| PerLane::default()).collect(),
            breach: None,
        }
    }

    fn forbid(&mut self, app: usize, has_happened: bool, breach: &str) {
        if has_happened {
            self.breach.get_or_insert(format!("app {app}: {breach}"));
        }
    }

    /// Before the policy is told.
    pub fn hear(&mut self, app: usize, event: &Event) {
        if matches!(event, Event::Order(Order::Stop { now: true })) {
            for record in &mut self.records[app].0 {
                record.hasty = true;
            }
        }
    }

    /// Before the action is carried out.
    pub fn judge(&mut self, sites: &[Site], app: usize, action: Action, now: Instant) {
        let (site, rules) = (&sites[app], &sites[app].rules);
        match action {
            Action::Start(lane) => {
                self.records[app][lane] = Record::default();
                let may_overlap = rules.overlap || rules.handoff == Handoff::Connection;
                let is_second = site.processes[lane].is_some() || site.is_awake() && !may_overlap;
                self.forbid(app, is_second, "two instances ran at once");
                let is_rival = |(index, other): (usize, &Site)| {
                    index != app && other.is_awake() && other.rules.exclusive == rules.exclusive
                };
                let is_taken = rules.exclusive.is_some() && sites.iter().enumerate().any(is_rival);
                self.forbid(app, is_taken, "two apps of one exclusive name ran at once");
            }
            Action::Signal(lane) => {
                let record = &mut self.records[app][lane];
                let is_overdue = (record.draining_since.zip(rules.drain_timeout))
                    .is_some_and(|(since, timeout)| now >= since + timeout);
                let may_cut = record.hasty || is_overdue;
                (record.signalled_at, record.may_lose) = (Some(now), may_cut || record.failed);
                // Where zso accepts, the gate keeps them from the instance.
                let is_exposed =
                    !record.may_lose && !rules.handoff.zso_accepts() && site.is_reached(lane);
                self.forbid(
                    app,
                    !may_cut && site.owes_answer(lane, now),
                    "the stop signal came while a connection was unanswered",
                );
                self.forbid(
                    app,
                    is_exposed,
                    "new clients could be accepted after the stop signal",
                );
            }
            Action::Kill(lane) if site.processes[lane].is_some() => {
                let is_overdue = (self.records[app][lane].signalled_at.zip(rules.stop_timeout))
                    .is_some_and(|(at, timeout)| now >= at + timeout);
                self.forbid(app, !is_overdue, "KILL came before the stop timeout");
            }
            Action::Tell(lane, Notice::Failed(failure)) => {
                self.records[app][lane].failed = true;
                let is_healthy = (site.processes[lane].as_ref())
                    .is_some_and(|process| !process.server.fails_checks);
                self.forbid(
                    app,
                    failure == Failure::Evicted && is_healthy,
                    "a healthy instance was evicted",
                );
            }
            _ => {}
        }
    }

    /// After the policy has handled an event.
    pub fn note_drains(&mut self, app: usize, site: &Site, now: Instant) {
        for lane in Lane::BOTH {
            let is_draining = matches!(site.app.instance(lane), Some((AppState::Draining, _)));
            let since = &mut self.records[app][lane].draining_since;
            *since = is_draining.then(|| since.unwrap_or(now));
        }
    }

    /// The instance has died at zso's hands, and a client of it has no answer.
    pub fn judge_loss(&mut self, app: usize, lane: Lane) {
        self.forbid(
            app,
            !self.records[app][lane].may_lose,
            "a client was accepted after the stop signal, and lost",
        );
    }

    /// When nothing is left to do, and the loop would wait for a timer.
    pub fn judge_timer(&mut self, sites: &[Site]) {
        let is_asleep = |site: &Site| {
            !site.is_awake()
                && !site.rules.keep_awake
                && site.app.presence(&site.rules) == Default::default()
        };
        if sites.iter().all(is_asleep) {
            self.breach
                .get_or_insert("a timer was set while every app slept".to_owned());
        }
    }
}
