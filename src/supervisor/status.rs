//! Builds the snapshot. Looking at a running app takes milliseconds, so it is built a few apps
//! at a time, between the loop's other work.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::entry::Waker;
use super::reactor::AppId;
use crate::config::{Handoff, human};
use crate::protocol::{AppDetails, AppSnapshot, AppState, Count, InstanceSnapshot, Lane, Snapshot};
use crate::state::text::count;

pub const TURN: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct StatusJob {
    left: VecDeque<AppId>,
    details: bool,
    done: Vec<AppSnapshot>,
}

impl StatusJob {
    pub fn new(ids: Vec<AppId>, details: bool) -> StatusJob {
        StatusJob {
            left: ids.into(),
            details,
            done: Vec::new(),
        }
    }
}

/// How long a drain may wait for connections, and the ways around that.
pub fn drain_terms(rules: &crate::config::Settings, skip: &str) -> String {
    let limit = rules
        .drain_timeout
        .map_or("with no limit".to_owned(), |limit| {
            format!("for up to {} each", human(limit))
        });
    let graceful = if rules.graceful {
        ""
    } else {
        ", and graceful = true leaves them to the app"
    };
    format!("{limit} (drainTimeout); {skip} cuts them{graceful}")
}

impl Supervisor {
    /// Works on the job for one turn. Returns the snapshot when it is complete.
    pub(super) fn advance_status(&mut self, job: &mut StatusJob) -> Option<Snapshot> {
        let began = Instant::now();
        while let Some(id) = job.left.pop_front() {
            job.done.extend(
                self.apps
                    .contains(id)
                    .then(|| self.snapshot(id, job.details)),
            );
            if began.elapsed() > TURN {
                return None;
            }
        }
        Some(Snapshot {
            pid: Some(std::process::id()),
            config: self
                .folder
                .source()
                .as_file()
                .map(|path| path.display().to_string()),
            self_preservation: self.fleet.is_preserving(),
            stopping: self.is_leaving(None),
            apps: std::mem::take(&mut job.done),
        })
    }

    pub(super) fn pid(&self, id: AppId, lane: Lane) -> Option<u32> {
        self.family
            .main_pid(self.apps[id].runs[lane].as_ref()?.tag?)
            .map(|pid| pid.as_raw() as u32)
    }

    /// The lane of the instance that stands for the app: the newest that serves, else the newest.
    pub(super) fn main_lane(&self, id: AppId) -> Option<Lane> {
        let entry = &self.apps[id];
        let serves = |lane| {
            entry
                .policy
                .instance(lane)
                .is_some_and(|(state, _)| state == AppState::Running)
        };
        entry
            .all_runs()
            .max_by_key(|run| (serves(run.id.lane), run.id.serial))
            .map(|run| run.id.lane)
    }

    /// The open and the queued connections.
    fn load(&mut self, id: AppId) -> (u64, u64) {
        if !self.awake.contains(&id) && self.fleet.obstacle(id).is_none() {
            return (0, 0);
        }
        self.collect_arrivals();
        self.report_arrivals();
        let open = self
            .connections(id)
            .0
            .iter()
            .flatten()
            .filter(|connection| connection.is_open())
            .count();
        let listeners = self.apps[id].listeners.iter_mut();
        let queued = listeners.flat_map(|listener| {
            Lane::BOTH.map(|lane| u64::from(listener.waiting(lane, &self.diag)))
        });
        (open as u64, queued.sum())
    }

    fn snapshot(&mut self, id: AppId, details: bool) -> AppSnapshot {
        let (open, queued) = self.load(id);
        let memory_bytes = Lane::BOTH
            .into_iter()
            .map(|lane| self.tree(id, lane).memory())
            .sum();
        let entry = &self.apps[id];
        let history = &self.histories[id];
        let mut runs: Vec<_> = entry.all_runs().map(|run| run.id).collect();
        runs.sort_by_key(|run| run.serial);
        let instances = runs.iter().filter(|_| runs.len() > 1).filter_map(|run| {
            let (state, share) = entry.policy.instance(run.lane)?;
            Some(InstanceSnapshot {
                pid: self.pid(id, run.lane),
                state,
                share: share.percent(),
            })
        });
        AppSnapshot {
            name: entry.app.name.to_string(),
            state: entry.state(),
            listen: entry
                .listeners
                .iter()
                .map(|listener| listener.address().to_string())
                .collect(),
            pid: self.main_lane(id).and_then(|lane| self.pid(id, lane)),
            starts: history.counters.get(Count::Starts),
            connections: history.counters.get(Count::Connections),
            open,
            queued,
            memory_bytes,
            breaker: entry.policy.breaker(),
            last_stop: entry.policy.last_stop(),
            last_error: history.trouble().map(|trouble| trouble.error.clone()),
            waiting_for: self
                .fleet
                .obstacle(id)
                .map(|obstacle| self.awaited(id, obstacle)),
            instances: instances.collect(),
            counters: history.counters.clone(),
            details: details.then(|| self.details(id, open + queued)),
        }
    }

    fn details(&self, id: AppId, connections: u64) -> AppDetails {
        let entry = &self.apps[id];
        let settings = &entry.app.settings;
        let run = self
            .main_lane(id)
            .and_then(|lane| entry.runs[lane].as_deref());
        let kept_awake_by = match settings.idle_timeout {
            _ if settings.keep_awake => "keepAwake".to_owned(),
            _ if connections > 0 => count(connections, "open connection"),
            _ if entry.policy.is_busy() => "work of its own (busy)".to_owned(),
            None => "having no idleTimeout".to_owned(),
            Some(timeout) => format!(
                "nothing; it sleeps {} after its last connection",
                human(timeout)
            ),
        };
        AppDetails {
            uptime_seconds: run.map(|run| run.began.elapsed().as_secs_f64()),
            woken_by: run.map(|run| match &run.woken_by {
                Waker::Command if settings.keep_awake => "keepAwake".to_owned(),
                Waker::Command => "a command".to_owned(),
                Waker::Unknown(_) => "a client".to_owned(),
                Waker::Client(client) => client.clone(),
            }),
            kept_awake_by: (entry.state() == AppState::Running
                && settings.handoff != Handoff::Connection)
                .then_some(kept_awake_by),
            status: run.and_then(|run| run.status.clone()),
            gave_way: self.histories[id]
                .gave_way()
                .filter(|_| run.is_none())
                .map(str::to_owned),
            other_ports: run.map(|run| run.other_ports.clone()).unwrap_or_default(),
            last_lines: self.histories[id]
                .trouble()
                .map(|trouble| trouble.last_lines.clone())
                .unwrap_or_default(),
            settings: entry.app.describe(),
        }
    }

    /// What a command that waits for this app is waiting for.
    pub(super) fn progress(&mut self, id: AppId, skip: &str) -> String {
        let (open, queued) = self.load(id);
        let entry = &self.apps[id];
        let rules = &entry.app.settings;
        let at_most = |key, limit: Option<Duration>| {
            limit.map_or(String::new(), |limit| {
                format!(" ({key} is {})", human(limit))
            })
        };
        let is_starting = Lane::BOTH.iter().any(|&lane| {
            entry
                .policy
                .instance(lane)
                .is_some_and(|(state, _)| state == AppState::Starting)
        });
        let what = if let Some(obstacle) = self.fleet.obstacle(id) {
            self.awaited(id, obstacle)
        } else if let Some(hook) = self.awaited_hook(id) {
            format!(
                "its {} hook{}",
                hook.name(),
                at_most("startTimeout", rules.start_timeout)
            )
        } else if is_starting {
            format!(
                "it to be ready{}",
                at_most("startTimeout", rules.start_timeout)
            )
        } else if entry.policy.is_stopping() {
            let how = if rules.stop_command.is_some() {
                "stopCommand"
            } else {
                rules.stop_signal.as_str()
            };
            format!(
                "it to exit on {how}{}",
                at_most("stopTimeout", rules.stop_timeout)
            )
        } else if self.retiring.is_some() && open + queued == 0 {
            "the apps that may need it".to_owned()
        } else {
            let connections = if open > 0 {
                count(open, "open connection")
            } else {
                count(queued, "queued client")
            };
            format!("{connections}, {}", drain_terms(rules, skip))
        };
        format!("{}: waiting for {what}", entry.app.name)
    }
}
