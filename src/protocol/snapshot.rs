//! The state of a supervisor at one moment. Its JSON is what `zso status --json` prints.

use serde::{Deserialize, Serialize};

use super::counters::Counters;
use super::states::{AppState, BreakerState, StopReason};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    /// `None` while no supervisor runs.
    pub pid: Option<u32>,
    /// `None` for an app that was given by flags.
    pub config: Option<String>,
    pub self_preservation: bool,
    /// The supervisor is on its way out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopping: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routes: Option<RoutesSnapshot>,
    /// The path of the supervisor's program, if another file is there now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_program: Option<String>,
    /// What went wrong in the last upgrade, after its check had passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade_error: Option<String>,
    /// The sum over `apps`.
    #[serde(default)]
    pub saved_bytes: u64,
    pub apps: Vec<AppSnapshot>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoutesSnapshot {
    pub file: String,
    /// The file is being written, or `onChange` runs.
    pub updating: bool,
    pub error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppSnapshot {
    pub name: String,
    pub state: AppState,
    pub listen: Vec<String>,
    pub pid: Option<u32>,
    pub starts: u64,
    pub connections: u64,
    pub open: u64,
    pub queued: u64,
    pub memory_bytes: u64,
    /// The memory that it has on disk.
    #[serde(default)]
    pub hibernated_bytes: u64,
    /// Its size when it was last measured in memory.
    #[serde(default)]
    pub last_memory_bytes: u64,
    /// The memory that it would use now if it did not sleep.
    #[serde(default)]
    pub saved_bytes: u64,
    /// With no process, or hibernated.
    #[serde(default)]
    pub asleep_seconds: f64,
    #[serde(default)]
    pub awake_seconds: f64,
    /// The cause of its last wake, and its time in RFC 3339.
    pub woken_by: Option<String>,
    pub woken_at: Option<String>,
    /// What is left of `zso wake --for`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_awake_seconds: Option<f64>,
    pub breaker: BreakerState,
    pub last_stop: Option<StopReason>,
    pub last_error: Option<String>,
    /// Why an app that has clients has no instance yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
    /// The old instance and the new one, while there are two.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub instances: Vec<InstanceSnapshot>,
    #[serde(skip)]
    pub counters: Counters,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub details: Option<AppDetails>,
}

impl AppSnapshot {
    /// From 0 to 1. `None` if it has had no time under zso.
    pub fn share_asleep(&self) -> Option<f64> {
        let total = self.asleep_seconds + self.awake_seconds;
        (total > 0.0).then(|| self.asleep_seconds / total)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InstanceSnapshot {
    pub pid: Option<u32>,
    pub state: AppState,
    /// Of the new clients, in percent.
    pub share: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AppDetails {
    pub uptime_seconds: Option<f64>,
    /// As in the [`AppSnapshot`].
    pub woken_by: Option<String>,
    pub kept_awake_by: Option<String>,
    /// What the app last said of itself with `STATUS=`.
    pub status: Option<String>,
    /// Why zso made it give way, if that is how it last stopped.
    pub gave_way: Option<String>,
    /// Addresses that the instance bound and zso does not hold.
    pub other_ports: Vec<String>,
    /// The app's last output before `last_error`.
    pub last_lines: Vec<String>,
    /// The settings in force, as key and value in the words of zso.toml.
    pub settings: Vec<(String, String)>,
}
