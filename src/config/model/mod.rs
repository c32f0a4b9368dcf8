//! The checked configuration, as the rest of zso uses it.

mod account;
mod address;
mod app;
mod command;
mod global;
mod routes;
mod settings;
pub mod shell;

pub use account::{SocketOwner, UserAccount};
pub use address::{Address, Listen, reachable};
pub use app::AppConfig;
pub use command::{CommandLine, program_paths};
pub use global::{AdminSettings, Config, Limits, SelfPreservation};
pub use routes::{HostName, RouteFormat, RouteSettings};
pub use settings::{
    AppName, BreakerSettings, Check, DrainQuiet, ExecContext, Fallback, Handoff, Health, Hook,
    Priority, Ready, Settings,
};
