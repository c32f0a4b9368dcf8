//! `zso status --json` and `zso logs`, read as a user's script would read them.

use serde::Deserialize;
use serde_json::Value;

use super::{Address, Project, wait_for};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppStatus {
    pub name: String,
    pub state: String,
    pub listen: Vec<String>,
    pub pid: Option<u32>,
    pub starts: u64,
    pub connections: u64,
    pub open: u64,
    pub queued: u64,
    pub memory_bytes: u64,
    #[serde(default)]
    pub hibernated_bytes: u64,
    pub breaker: String,
    pub last_stop: Option<String>,
    pub last_error: Option<String>,
}

impl AppStatus {
    pub fn address(&self, index: usize) -> Address {
        match self.listen[index].strip_prefix("unix:") {
            Some(path) => Address::Unix(path.into()),
            None => Address::Tcp(self.listen[index].parse().unwrap()),
        }
    }
}

impl Project {
    #[track_caller]
    pub fn snapshot(&self) -> Value {
        serde_json::from_str(&self.zso("status --json").succeeds().stdout).unwrap()
    }

    #[track_caller]
    pub fn supervisor(&self) -> u32 {
        self.snapshot()["pid"].as_u64().unwrap() as u32
    }

    #[track_caller]
    pub fn apps(&self) -> Vec<AppStatus> {
        serde_json::from_value(self.snapshot()["apps"].take()).unwrap()
    }

    #[track_caller]
    pub fn app(&self, name: &str) -> AppStatus {
        let found = self.apps().into_iter().find(|app| app.name == name);
        found.expect("no such app")
    }

    #[track_caller]
    pub fn wait_for_app(&self, name: &str, condition: impl Fn(&AppStatus) -> bool) -> AppStatus {
        wait_for(&format!("the status of {name} to change"), || {
            Some(self.app(name)).filter(&condition)
        })
    }

    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) -> AppStatus {
        self.wait_for_app(name, |app| app.state == state)
    }

    /// Waits until one line of the app's log has all of `parts`, and returns the log.
    #[track_caller]
    pub fn wait_for_log(&self, name: &str, parts: &[&str]) -> String {
        wait_for(&format!("{parts:?} in the log of {name}"), || {
            let log = self.zso(&format!("logs {name} -n 1000")).succeeds().stdout;
            let found = (log.lines()).any(|line| parts.iter().all(|part| line.contains(part)));
            found.then_some(log)
        })
    }
}
