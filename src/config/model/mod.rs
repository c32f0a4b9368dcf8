//! The checked configuration, as the rest of zso uses it.

mod account;
mod address;
mod app;
mod command;
mod global;
mod settings;
pub mod shell;

pub use account::{SocketOwner, UserAccount};
pub use address::{Address, Listen};
pub use app::AppConfig;
pub use command::{CommandLine, program_paths};
pub use global::{AdminSettings, Config, Limits, SelfPreservation};
pub use settings::{
    AppName, BreakerSettings, Check, DrainQuiet, ExecContext, Fallback, Handoff, Health, Hook,
    Priority, Ready, Settings,
};
