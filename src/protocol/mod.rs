//! What the commands and the supervisor say to each other, and the snapshot that status renders.
//!
//! A client sends one [`Request`] as a line of JSON. The supervisor answers with lines of
//! [`Reply`] and closes the connection after the last.

mod counters;
mod metrics;
mod observation;
mod snapshot;
mod states;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use counters::{Count, Counters};
pub use metrics::Exposition;
pub use observation::{Connection, ConnectionStage, Lane, Observation, PerLane, Queue, Share};
pub use snapshot::{AppDetails, AppSnapshot, InstanceSnapshot, RoutesSnapshot, Snapshot};
pub use states::{AppState, BreakerState, StopReason};

/// An empty `apps` means every app.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    Status {
        apps: Vec<String>,
        details: bool,
    },
    /// Stops every app and then the supervisor, whose exit closes the connection.
    Shutdown {
        now: bool,
    },
    Reload,
    /// Stops every app and executes the installed program, which closes the connection.
    Upgrade,
    #[serde(rename = "order")]
    Command {
        #[serde(rename = "order")]
        command: Command,
        apps: Vec<String>,
    },
}

/// What a user can ask of one app.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Command {
    /// Put it back in service.
    Start,
    /// Take it out of service.
    Stop {
        now: bool,
    },
    Wake,
    /// Wake it, and keep it awake for this long.
    WakeFor(Duration),
    Hibernate,
    Sleep {
        now: bool,
    },
    Restart {
        now: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Snapshot(Snapshot),
    /// Why the request takes its time, such as "web: waiting for 2 connections".
    Progress(String),
    /// The order for this app was carried out; `outcome` is such as "running (pid 4250)".
    Done {
        app: String,
        outcome: String,
    },
    /// The order for this app failed; `error` may have several lines.
    Failed {
        app: String,
        error: String,
    },
    /// Nothing was done, because the supervisor has no app of this name.
    UnknownApp {
        name: String,
        nearest: Option<String>,
    },
    /// The file has been applied; with what has changed.
    Reloaded(String),
    /// Nothing was done, because of this fault in the file.
    BadFile(String),
    /// Nothing was done, or nothing more, for this reason.
    Refused(String),
    /// The request has been answered in full.
    End,
}
