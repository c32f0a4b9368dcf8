//! An app as the rest of zso sees it: checked, with defaults applied and paths absolute.
//!
//! Thousands of these stay in memory while their apps sleep, so they are small and
//! apps with equal settings share them.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Address, Command, Home, Listen, Name, Settings};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct App {
    pub name: Name,
    pub command: Command,
    /// Never empty. The order is that of the descriptors.
    pub listen: SmallVec<[Listen; 1]>,
    pub home: Arc<Home>,
    pub settings: Arc<Settings>,
}

impl App {
    pub fn has_address(&self, kind: fn(&Address) -> bool) -> bool {
        self.listen.iter().any(|listen| kind(&listen.address))
    }
}
