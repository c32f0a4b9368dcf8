//! Turns zso.toml, or flags, into checked types. Past this module an invalid setting
//! cannot be represented.

mod app;

pub use app::{Address, App, Command, Handoff, Lifecycle, Listen, Settings};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    /// In the order of the file.
    pub apps: Vec<App>,
}
