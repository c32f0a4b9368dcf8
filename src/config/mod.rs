//! Turns zso.toml, or flags, into checked types, so that other modules never see an invalid
//! setting. Each directory uses only those above it:
//!
//! - `model`: the checked types.
//! - `parse`: reads one value, such as a duration or an address.
//! - `schema`: the keys that exist. To add one, start in `schema/keys.rs`.
//! - `load`: reads whole files or flags, and checks the apps against each other.

mod error;
mod file;
mod load;
mod model;
mod parse;
mod schema;
mod spelling;
#[cfg(test)]
mod tests;
mod verify;

pub use error::{Diagnostic, Error, quoted};
pub use file::{MEGABYTE, read_file, read_text};
pub use load::{Flags, check_text, from_flags, load};
pub use model::{
    Address, AdminSettings, AppConfig, AppName, BreakerSettings, Check, CommandLine, Config,
    DrainQuiet, ExecContext, Fallback, Handoff, Health, Hook, HostName, Limits, Priority, Ready,
    RouteFormat, RouteSettings, SelfPreservation, Settings, UserAccount, program_paths, reachable,
};
pub use parse::env_file::read_env_file;
pub use parse::listen::localhost;
pub use parse::name::name_from_path;
pub use parse::units::{duration, human};
pub use schema::json::json_schema;
pub use spelling::{nearest, suggest};
pub use verify::{verify, verify_routes};
