//! The states of an app and the reasons for a stop, in the words that users see.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AppState {
    Asleep,
    Starting,
    Running,
    Frozen,
    Hibernated,
    Draining,
    Failing,
    Stopped,
    Offline,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BreakerState {
    Closed,
    Open,
    Trial,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StopReason {
    Idle,
    MaxRequests,
    MaxMemory,
    MaxAge,
    Exited,
    Crashed,
    Unhealthy,
    Pressure,
    Requested,
}

/// People read the same word that the JSON has.
macro_rules! display_as_in_json {
    ($($kind:ty),*) => {$(
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_in_json!(AppState, BreakerState, StopReason);
