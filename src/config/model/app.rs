//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share them.

use std::sync::Arc;

use ecow::EcoVec;
use smallvec::SmallVec;

use super::{Address, AppName, CommandLine, ExecContext, HostName, Listen, Settings};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppConfig {
    pub name: AppName,
    pub command: CommandLine,
    /// Never empty. The order is that of the descriptors.
    pub listen: SmallVec<[Listen; 1]>,
    pub hosts: EcoVec<HostName>,
    pub home: Arc<ExecContext>,
    pub settings: Arc<Settings>,
}

impl AppConfig {
    pub fn has_address(&self, kind: fn(&Address) -> bool) -> bool {
        self.listen.iter().any(|listen| kind(&listen.address))
    }

    /// The place in `listen` of the address that its `hosts` lead to. `None` if it has none.
    pub fn routed_address(&self) -> Option<usize> {
        let first = self.listen.iter().position(|it| !it.address.is_udp());
        first.filter(|_| !self.hosts.is_empty())
    }

    /// The `Host` of a probe that has not been given one.
    pub fn probe_host(&self) -> &str {
        let first = self.hosts.iter().find(|host| !host.starts_with('*'));
        first.map_or("localhost", |host| host)
    }
}
