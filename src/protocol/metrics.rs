//! The snapshot in Prometheus's text format. That format wants each metric's lines together, so
//! each has a text of its own, to which apps are added one at a time.
//!
//! An app's name has no character that a label would have to escape.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use super::counters::{BOUNDS, Count};
use super::{AppSnapshot, AppState, Snapshot, StopReason};

const STATES: [AppState; 8] = [
    AppState::Asleep,
    AppState::Starting,
    AppState::Running,
    AppState::Frozen,
    AppState::Hibernated,
    AppState::Draining,
    AppState::Failing,
    AppState::Stopped,
];

/// Each is there from the beginning: Prometheus sees no increase in a series that begins at 1.
const REASONS: [StopReason; 9] = [
    StopReason::Idle,
    StopReason::MaxRequests,
    StopReason::MaxMemory,
    StopReason::MaxAge,
    StopReason::Exited,
    StopReason::Crashed,
    StopReason::Unhealthy,
    StopReason::Pressure,
    StopReason::Requested,
];

static BOUND_LABELS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let bounds = BOUNDS.iter().map(f64::to_string);
    bounds.chain(["+Inf".to_owned()]).collect()
});

struct Metric {
    name: &'static str,
    help: &'static str,
    shape: Shape,
}

enum Shape {
    Counter(fn(&AppSnapshot) -> u64),
    Gauge(fn(&AppSnapshot) -> u64),
    Seconds(fn(&AppSnapshot) -> f64),
    States,
    Stops,
    StartTimes,
}

const METRICS: [Metric; 15] = [
    Metric {
        name: "zso_app_state",
        help: "1 for the state that the app is in, 0 for the others.",
        shape: Shape::States,
    },
    Metric {
        name: "zso_app_starts_total",
        help: "Instances started, failed ones too.",
        shape: Shape::Counter(|app| app.starts),
    },
    Metric {
        name: "zso_app_start_duration_seconds",
        help: "The time from an instance's start until it was ready.",
        shape: Shape::StartTimes,
    },
    Metric {
        name: "zso_app_stops_total",
        help: "Instances that ended, by reason.",
        shape: Shape::Stops,
    },
    Metric {
        name: "zso_app_connections_total",
        help: "Connections that arrived.",
        shape: Shape::Counter(|app| app.connections),
    },
    Metric {
        name: "zso_app_open_connections",
        help: "Connections that the app has open.",
        shape: Shape::Gauge(|app| app.open),
    },
    Metric {
        name: "zso_app_queued_connections",
        help: "Clients that wait to be accepted.",
        shape: Shape::Gauge(|app| app.queued),
    },
    Metric {
        name: "zso_app_cut_connections_total",
        help: "Connections that were open when an app without graceful got its stop signal.",
        shape: Shape::Counter(|app| app.counters.get(Count::Cut)),
    },
    Metric {
        name: "zso_app_fallbacks_total",
        help: "Clients that got the fallback.",
        shape: Shape::Counter(|app| app.counters.get(Count::Fallbacks)),
    },
    Metric {
        name: "zso_app_memory_bytes",
        help: "The proportional set size of the app's processes.",
        shape: Shape::Gauge(|app| app.memory_bytes),
    },
    Metric {
        name: "zso_app_hibernated_bytes",
        help: "The memory that a hibernated app has on disk.",
        shape: Shape::Gauge(|app| app.hibernated_bytes),
    },
    Metric {
        name: "zso_app_last_memory_bytes",
        help: "The app's size when it was last measured in memory.",
        shape: Shape::Gauge(|app| app.last_memory_bytes),
    },
    Metric {
        name: "zso_app_saved_bytes",
        help: "The memory that the app saves now by being asleep or hibernated.",
        shape: Shape::Gauge(|app| app.saved_bytes),
    },
    Metric {
        name: "zso_app_asleep_seconds_total",
        help: "The time for which the app has had no process, or has been hibernated.",
        shape: Shape::Seconds(|app| app.asleep_seconds),
    },
    Metric {
        name: "zso_app_awake_seconds_total",
        help: "The rest of the time.",
        shape: Shape::Seconds(|app| app.awake_seconds),
    },
];

impl Metric {
    fn head(&self) -> String {
        let kind = match self.shape {
            Shape::Counter(_) | Shape::Seconds(_) | Shape::Stops => "counter",
            Shape::Gauge(_) | Shape::States => "gauge",
            Shape::StartTimes => "histogram",
        };
        head(self.name, kind, self.help)
    }

    fn write(&self, text: &mut String, app: &AppSnapshot) -> fmt::Result {
        let (name, own) = (self.name, format!("app=\"{}\"", app.name));
        match self.shape {
            Shape::Counter(value) | Shape::Gauge(value) => {
                writeln!(text, "{name}{{{own}}} {}", value(app))
            }
            Shape::Seconds(value) => writeln!(text, "{name}{{{own}}} {}", value(app)),
            Shape::States => STATES.iter().try_for_each(|&state| {
                let value = u8::from(state == app.state);
                writeln!(text, "{name}{{{own},state=\"{state}\"}} {value}")
            }),
            Shape::Stops => REASONS.iter().try_for_each(|reason| {
                let count = app.counters.get(Count::Stops(*reason));
                writeln!(text, "{name}{{{own},reason=\"{reason}\"}} {count}")
            }),
            Shape::StartTimes => {
                let mut count = 0;
                for (bucket, bound) in BOUND_LABELS.iter().enumerate() {
                    count += app.counters.get(Count::Ready(bucket));
                    writeln!(text, "{name}_bucket{{{own},le=\"{bound}\"}} {count}")?;
                }
                writeln!(text, "{name}_sum{{{own}}} {}", app.counters.start_seconds)?;
                writeln!(text, "{name}_count{{{own}}} {count}")
            }
        }
    }
}

fn head(name: &str, kind: &str, help: &str) -> String {
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")
}

/// The text of a snapshot, while it is being written.
pub struct Exposition {
    apps: std::vec::IntoIter<AppSnapshot>,
    /// One for each of `METRICS`, and then those of zso itself.
    texts: Vec<String>,
}

impl Exposition {
    pub fn of(snapshot: Snapshot) -> Exposition {
        let gauge = |name, help, labels: &str, value: u64| {
            format!("{}{name}{labels} {value}\n", head(name, "gauge", help))
        };
        let own = [
            gauge(
                "zso_saved_bytes",
                "The memory that all apps save now by being asleep or hibernated.",
                "",
                snapshot.saved_bytes,
            ),
            gauge(
                "zso_self_preservation",
                "1 while evictions are held because many health checks fail at once.",
                "",
                snapshot.self_preservation.into(),
            ),
            gauge(
                "zso_build_info",
                "1, with the version of zso.",
                concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}"),
                1,
            ),
        ];
        Exposition {
            apps: snapshot.apps.into_iter(),
            texts: METRICS.iter().map(Metric::head).chain(own).collect(),
        }
    }

    /// Adds one app. When none is left, returns the parts of the whole text.
    pub fn advance(&mut self) -> Option<Vec<String>> {
        let Some(app) = self.apps.next() else {
            return Some(std::mem::take(&mut self.texts));
        };
        for (metric, text) in METRICS.iter().zip(&mut self.texts) {
            metric.write(text, &app).expect("a String takes any text");
        }
        None
    }
}
