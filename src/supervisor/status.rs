//! Builds the snapshot. Looking at a running app takes milliseconds, so it is built a few apps
//! at a time, between the loop's other work.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::control::Stage;
use super::entry::Waker;
use super::reactor::AppId;
use super::tell::count;
use crate::config::human;
use crate::protocol::{AppDetails, AppSnapshot, AppState, Lane, Reply, Snapshot};

const TURN: Duration = Duration::from_millis(1);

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

impl Supervisor {
    pub(super) fn continue_status(&mut self, caller: usize) {
        let began = Instant::now();
        while let Stage::Status(job) = &mut self.control.callers[caller].stage {
            let (next, details) = (job.left.pop_front(), job.details);
            let Some(id) = next else {
                let apps = std::mem::take(&mut job.done);
                let config = self
                    .folder
                    .source()
                    .as_file()
                    .map(|path| path.display().to_string());
                let snapshot = Snapshot {
                    pid: Some(std::process::id()),
                    config,
                    self_preservation: false,
                    apps,
                };
                self.reply(caller, &Reply::Snapshot(snapshot));
                return self.reply(caller, &Reply::End);
            };
            let app = self.apps.contains(id).then(|| self.snapshot(id, details));
            if let Stage::Status(job) = &mut self.control.callers[caller].stage {
                job.done.extend(app);
            }
            if began.elapsed() > TURN {
                return;
            }
        }
    }

    pub(super) fn pid(&self, id: AppId) -> Option<u32> {
        let tag = self.apps[id].all_runs().max_by_key(|run| run.number)?.tag?;
        self.family.main_pid(tag).map(|pid| pid.as_raw() as u32)
    }

    /// The open and the queued connections.
    fn load(&mut self, id: AppId) -> (u64, u64) {
        if !self.awake.contains(&id) {
            return (0, 0);
        }
        self.collect_arrivals();
        self.report_arrivals();
        let (mut open, mut queued) = (0, 0);
        for lane in Lane::BOTH {
            open += self
                .connections(id, lane)
                .iter()
                .filter(|connection| connection.is_open())
                .count() as u64;
            let listeners = self.apps[id].listeners.iter_mut();
            queued += listeners
                .map(|listener| u64::from(listener.waiting(lane, &self.diag)))
                .sum::<u64>();
        }
        (open, queued)
    }

    fn snapshot(&mut self, id: AppId, details: bool) -> AppSnapshot {
        let (open, queued) = self.load(id);
        let memory_bytes = Lane::BOTH
            .into_iter()
            .map(|lane| self.tree(id, lane).memory())
            .sum();
        let entry = &self.apps[id];
        AppSnapshot {
            name: entry.app.name.to_string(),
            state: entry.policy.state(),
            listen: entry
                .listeners
                .iter()
                .map(|listener| listener.address().to_string())
                .collect(),
            pid: self.pid(id),
            starts: entry.starts,
            connections: entry.connections,
            open,
            queued,
            memory_bytes,
            breaker: entry.policy.breaker(),
            last_stop: entry.policy.last_stop(),
            last_error: entry.trouble.as_ref().map(|trouble| trouble.error.clone()),
            details: details.then(|| self.details(id, open + queued)),
        }
    }

    fn details(&self, id: AppId, connections: u64) -> AppDetails {
        let entry = &self.apps[id];
        let run = entry.all_runs().max_by_key(|run| run.number);
        let kept_awake_by = match entry.app.settings.lifecycle.idle_timeout {
            None => "having no idleTimeout".to_owned(),
            Some(_) if connections > 0 => count(connections, "open connection"),
            Some(timeout) => format!(
                "nothing; it sleeps {} after its last connection",
                human(timeout)
            ),
        };
        AppDetails {
            uptime_seconds: run.map(|run| run.began.elapsed().as_secs_f64()),
            woken_by: run.map(|run| match &run.woken_by {
                Waker::Command => "a command".to_owned(),
                Waker::Unknown(_) => "a client".to_owned(),
                Waker::Client(client) => client.clone(),
            }),
            kept_awake_by: (entry.policy.state() == AppState::Running).then_some(kept_awake_by),
            other_ports: run.map(|run| run.other_ports.clone()).unwrap_or_default(),
            last_lines: entry
                .trouble
                .as_ref()
                .map(|trouble| trouble.last_lines.clone())
                .unwrap_or_default(),
            settings: entry.app.describe(),
        }
    }

    /// What a command that waits for this app is waiting for.
    pub(super) fn progress(&mut self, id: AppId) -> String {
        let (open, queued) = self.load(id);
        let entry = &self.apps[id];
        let rules = &entry.app.settings.lifecycle;
        let at_most = |key, limit: Option<Duration>| {
            limit.map_or(String::new(), |limit| {
                format!(" ({key} is {})", human(limit))
            })
        };
        let what = if entry.policy.is_stopping() {
            format!(
                "it to exit on {}{}",
                entry.app.settings.stop_signal,
                at_most("stopTimeout", rules.stop_timeout)
            )
        } else if entry.policy.state() == AppState::Draining {
            let connections = if open > 0 {
                count(open, "open connection")
            } else {
                count(queued, "queued client")
            };
            format!(
                "{connections}{}",
                at_most("drainTimeout", rules.drain_timeout)
            )
        } else {
            format!(
                "it to accept a connection{}",
                at_most("startTimeout", rules.start_timeout)
            )
        };
        format!("{}: waiting for {what}", entry.app.name)
    }
}
