//! Holds what the policy does to its promises. It judges by the model, in which it changes nothing.

mod needs;
mod record;
mod retries;
mod signal;
mod wait;

use std::ops::Range;
use std::time::{Duration, Instant};

use self::needs::NeedRecord;
use self::record::FailureRecord;
use self::retries::Retries;
use self::wait::Waits;
use super::site::{Incident, Site};
use crate::config::{Handoff, Hook};
use crate::policy::{Action, Event, Failure, Fleet, FleetCommand, LogEvent};
use crate::protocol::{AppState, Lane, PerLane, StopReason};

/// A handshake that takes this long may end after the stop signal. zso cannot tell it from one
/// that will never end.
const SLOW_HANDSHAKE: Duration = Duration::from_millis(500);

pub struct Audit {
    records: Vec<PerLane<FailureRecord>>,
    waits: Vec<Waits>,
    retries: Vec<Retries>,
    needs: Vec<NeedRecord>,
    /// The fleet's last answer to each app was no.
    is_denied: Vec<bool>,
    /// The first promise that has been broken.
    pub breach: Option<String>,
}

impl Audit {
    pub fn new(apps: usize) -> Audit {
        Audit {
            records: (0..apps).map(|_| PerLane::default()).collect(),
            waits: (0..apps).map(|_| Waits::default()).collect(),
            needs: vec![NeedRecord::default(); apps],
            retries: vec![Retries::default(); apps],
            is_denied: vec![false; apps],
            breach: None,
        }
    }

    fn forbid(&mut self, app: usize, has_happened: bool, breach: &str) {
        if has_happened {
            self.breach.get_or_insert(format!("app {app}: {breach}"));
        }
    }

    /// Before the policy is told.
    pub fn on_event(&mut self, app: usize, site: &Site, event: &Event, now: Instant) {
        if let Event::Fleet(command @ (FleetCommand::Start | FleetCommand::Refuse)) = *event {
            self.is_denied[app] = command == FleetCommand::Refuse;
        }
        self.needs[app].on_event(event);
        if let Event::Observed(observation) = event {
            let has_clients = Lane::BOTH.iter().any(|&it| observation.waiting(it) > 0);
            self.retries[app].on_observation(has_clients);
        }
        let records = &mut self.records[app];
        let mut changes_lane = false;
        for lane in Lane::BOTH {
            records[lane].is_limited |= site.processes[lane]
                .as_ref()
                .is_some_and(|it| it.server.is_limited());
            changes_lane |= records[lane].on_event(lane, event, &site.settings, now);
        }
        if changes_lane {
            records.0.swap(0, 1);
        }
    }

    /// Before the action is carried out.
    pub fn judge(&mut self, sites: &[Site], app: usize, action: Action, now: Instant) {
        let (site, settings) = (&sites[app], &sites[app].settings);
        if let Action::Resume(lane)
        | Action::Suspend(lane)
        | Action::Signal(lane)
        | Action::Move(lane)
        | Action::Hibernate(lane)
        | Action::AskBusy(lane)
        | Action::CheckHealth(lane) = action
        {
            let lacks_memory = (site.processes[lane].as_ref()).is_some_and(|it| it.is_hibernating);
            self.forbid(app, lacks_memory, "an instance was used without its memory");
        }
        if let Action::Refuse { address: None, .. } | Action::Log(_, LogEvent::Ready { .. }) =
            action
        {
            self.retries[app].on_relief();
        }
        match action {
            Action::Log(lane, LogEvent::Ready { .. }) => self.records[app][lane].was_ready = true,
            Action::Start(lane) | Action::StartAside(lane) => {
                let is_aside = action == Action::StartAside(lane);
                self.records[app][lane] = self.records[app][lane].next(is_aside, now);
                self.needs[app].on_start(site, now);

                let may_overlap = settings.overlap || settings.handoff == Handoff::Connection;
                let is_second = site.processes[lane].is_some()
                    || site.is_moving()
                    || site.is_awake() && !may_overlap;
                self.forbid(app, is_second, "two instances ran at once");
                let is_rival = |(index, other): (usize, &Site)| {
                    index != app
                        && other.is_awake()
                        && other.settings.exclusive == settings.exclusive
                };
                let is_taken =
                    settings.exclusive.is_some() && sites.iter().enumerate().any(is_rival);
                self.forbid(app, is_taken, "two apps of one exclusive name ran at once");
            }
            Action::Move(lane) => {
                let record = &mut self.records[app][lane];
                let is_futile = record.is_immovable || record.signalled_at.is_some();
                record.is_moving = true;
                let is_blocked = site.is_moving() || site.processes[!lane].is_some();
                self.forbid(app, is_futile || is_blocked, "a move was out of place");
            }
            Action::Relay(_) if !settings.handoff.zso_accepts() => {
                let is_stuck = |lane| self.records[app][lane].is_immovable;
                let is_needed = settings.ready.is_some() && Lane::BOTH.into_iter().any(is_stuck);
                self.forbid(app, !is_needed, "clients were relayed without need");
            }
            Action::Refuse {
                lane,
                address: None | Some(0),
            } if site.queued(lane).next().is_some() => {
                let is_needed = self.retries[app].may_refuse(site, now)
                    || self.is_denied[app]
                    || wait::may_refuse(site, &self.records[app], now);
                self.forbid(app, !is_needed, "clients got the fallback without need");
            }
            Action::Signal(lane) => {
                let record = &mut self.records[app][lane];
                let breach = signal::breach(site, lane, record, now);
                record.signalled_at = Some(now);
                record.has_left_queue =
                    record.is_overdue(settings, now) && site.queued(lane).next().is_some();
                self.forbid(app, breach.is_some(), &breach.unwrap_or_default());
            }
            Action::Kill(lane) if site.processes[lane].is_some() => {
                let is_overdue = (self.records[app][lane]
                    .signalled_at
                    .zip(settings.stop_timeout))
                .is_some_and(|(at, timeout)| now >= at + timeout);
                self.forbid(app, !is_overdue, "KILL came before the stop timeout");
            }
            Action::Hook(lane, Hook::Draining, reason) => {
                // A client calls an idle stop off, and the app's own work any stop of zso's own.
                let is_final = match reason {
                    Some(StopReason::Idle | StopReason::Pressure) => false,
                    Some(StopReason::Requested) => true,
                    _ => settings.busy.is_none(),
                };
                let record = &mut self.records[app][lane];
                let is_repeated = std::mem::replace(&mut record.is_announced, is_final);
                self.forbid(app, is_repeated, "a hook ran twice in one drain");
            }
            Action::AskBusy(lane) => self.records[app][lane].is_announced = false,
            Action::Log(lane, LogEvent::Cut(cut)) => {
                self.records[app][lane].counted = cut.unfinished + cut.silent
            }
            Action::Log(lane, LogEvent::Failed(failure)) => {
                let record = &mut self.records[app][lane];
                record.fail(now);
                // The clients may be waiting for an older instance, and not for this start.
                let had_server = record.was_ready || site.processes[!lane].is_some();
                self.retries[app].on_failure(record.began, had_server);
                self.waits[app].excuse(site);
                // The restart that it was started for is called off.
                self.records[app][!lane].is_announced = false;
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

    /// A reload has put another app in its place, whose start gets its own time.
    pub fn on_heir(&mut self, app: usize) {
        self.retries[app] = Retries::default();
    }

    /// After the policy has handled an event.
    pub fn note_drains(&mut self, app: usize, site: &Site, now: Instant) {
        for lane in Lane::BOTH {
            let is_draining = matches!(site.app.instance(lane), Some((AppState::Draining, _)));
            let since = &mut self.records[app][lane].draining_since;
            *since = is_draining.then(|| since.unwrap_or(now));
        }
    }

    pub fn judge_incident(&mut self, app: usize, incident: Incident) {
        let (is_allowed, breach) = match incident {
            Incident::Lost(lane, latency) => (
                self.records[app][lane].may_be_exposed()
                    || self.records[app][lane].has_left_queue
                    || latency >= SLOW_HANDSHAKE,
                "a client was accepted after the stop signal, and lost",
            ),
            Incident::Premature => (false, "a client reached an instance before it was ready"),
            Incident::Disguised => (false, "a client from another machine was relayed"),
        };
        self.forbid(app, !is_allowed, breach);
    }

    /// Before `span` passes, in which nothing happens.
    pub fn judge_waits(&mut self, sites: &[Site], fleet: &Fleet<usize>, span: Range<Instant>) {
        for (app, site) in sites.iter().enumerate() {
            if !has_clients(site) {
                self.retries[app].on_relief();
            }
            if self.retries[app].is_overdue(site, span.start) && self.breach.is_none() {
                let (retries, now) = (self.retries[app], span.start);
                let breach = format!(
                    "a second startTimeout at {now:?}: {retries:?} {:#?}",
                    site.app
                );
                self.forbid(app, true, &breach);
            }
            let is_limited = fleet.blocked_by(app).is_some();
            let stalled = self.waits[app].pass(site, &self.records[app], is_limited, &span);
            if let Some(client) = stalled.filter(|_| self.breach.is_none()) {
                let breach = format!("client {client} was stalled: {:#?}", site.app);
                self.forbid(app, true, &breach);
            }
        }
    }

    /// When nothing is left to do, and the loop would wait for a timer.
    pub fn judge_timer(&mut self, sites: &[Site]) {
        let is_asleep = |site: &Site| {
            !site.is_awake()
                && !site.settings.keep_awake
                && site.app.kept_until().is_none()
                && site.app.summary(&site.settings) == Default::default()
        };
        if sites.iter().all(is_asleep) {
            self.breach
                .get_or_insert("a timer was set while every app slept".to_owned());
        }
    }
}

fn has_clients(site: &Site) -> bool {
    (Lane::BOTH.into_iter()).any(|lane| site.queued(lane).next().is_some())
}
