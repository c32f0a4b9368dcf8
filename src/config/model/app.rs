//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Address, AppName, CommandLine, ExecContext, Listen, Settings};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AppConfig {
    pub name: AppName,
    pub command: CommandLine,
    /// Never empty. The order is that of the descriptors.
    pub listen: SmallVec<[Listen; 1]>,
    pub home: Arc<ExecContext>,
    pub settings: Arc<Settings>,
}

impl AppConfig {
    pub fn has_address(&self, kind: fn(&Address) -> bool) -> bool {
        self.listen.iter().any(|listen| kind(&listen.address))
    }
}
