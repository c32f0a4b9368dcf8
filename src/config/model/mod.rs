//! The checked configuration, as the rest of zso uses it.

mod account;
mod address;
mod app;
mod command;
mod global;
mod settings;
pub mod shell;

pub use account::{Identity, SocketOwner};
pub use address::{Address, Listen};
pub use app::App;
pub use command::{Command, program_paths};
pub use global::{Admin, Config, Limits, SelfPreservation};
pub use settings::{
    BreakerRules, Check, DrainQuiet, Fallback, Handoff, Health, Home, Hook, Name, Priority, Ready,
    Settings,
};
