//! The whole configuration, and the settings that apply to all apps together.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use super::{AppConfig, RouteSettings};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Config {
    /// In the order of the file.
    pub apps: Vec<AppConfig>,
    pub admin: AdminSettings,
    pub routes: Option<RouteSettings>,
    pub limits: Limits,
    pub self_preservation: SelfPreservation,
}

/// The ports on which zso answers monitors and load balancers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AdminSettings {
    pub listen: Option<SocketAddr>,
    pub agent: Option<SocketAddr>,
    pub offline_delay: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    pub max_running: Option<NonZeroU32>,
    pub memory: Option<NonZeroU64>,
    pub min_free_memory: Option<NonZeroU64>,
    pub max_load: Option<f64>,
    pub max_starting: Option<NonZeroU32>,
}

impl Limits {
    /// Whether an app that runs may have to give way.
    pub fn caps_running_apps(&self) -> bool {
        self.max_running.is_some()
            || self.memory.or(self.min_free_memory).is_some()
            || self.max_load.is_some()
    }
}

impl Default for Limits {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as u32;
        let max_starting = NonZeroU32::new(2 * cores);
        Limits {
            max_running: None,
            memory: None,
            min_free_memory: None,
            max_load: None,
            max_starting,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SelfPreservation {
    pub enabled: bool,
    /// Above 0, and at most 1.
    pub threshold: f64,
    pub max_hold: Option<Duration>,
}

impl Default for SelfPreservation {
    fn default() -> Self {
        SelfPreservation {
            enabled: true,
            threshold: 0.85,
            max_hold: Some(Duration::from_secs(900)),
        }
    }
}
