//! Turns zso.toml, or flags, into checked types. Past this module an invalid setting
//! cannot be represented.
//!
//! Every key of an app is one entry of the table in `keys`.

mod account;
mod admin;
mod app;
mod claims;
mod command;
mod document;
mod draft;
mod env_file;
mod error;
mod file;
mod flags;
mod import;
mod include;
mod keys;
mod kind;
mod listen;
mod name;
mod needs;
mod pattern;
mod schema;
mod settings;
mod shell;
mod spelling;
mod tables;
#[cfg(test)]
mod tests;
mod units;
mod value;
mod verify;

pub use account::Identity;
pub use admin::Admin;
pub use app::{Address, App, Command, Name};
pub use command::program_paths;
pub use document::load;
pub use env_file::read_env_file;
pub use error::Error;
pub use file::{read_file, read_text};
pub use flags::{Flags, from_flags};
pub use import::import;
pub use schema::schema;
pub use settings::{
    BreakerRules, Check, DrainQuiet, Fallback, Handoff, Health, Home, Hook, Limits, Priority,
    Ready, SelfPreservation, Settings,
};
pub use spelling::nearest;
pub use units::human;
pub use verify::{verify, verify_allow_from};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Config {
    /// In the order of the file.
    pub apps: Vec<App>,
    pub admin: Admin,
    pub limits: Limits,
    pub self_preservation: SelfPreservation,
}
