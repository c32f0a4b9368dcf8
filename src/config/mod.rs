//! Turns zso.toml, or flags, into checked types. Past this module an invalid setting
//! cannot be represented.
//!
//! Every key of an app is one entry of the table in `keys`.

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
mod keys;
mod listen;
mod name;
mod shell;
mod spelling;
mod units;
mod value;
mod verify;

pub use app::{Address, App, Command, Handoff, Lifecycle, Listen, Settings};
pub use command::program_paths;
pub use document::load;
pub use env_file::read_env_file;
pub use error::Error;
pub use file::read_text;
pub use flags::{Flags, from_flags};
pub use import::import;
pub use spelling::nearest;
pub use units::human;
pub use verify::verify;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    /// In the order of the file.
    pub apps: Vec<App>,
}
