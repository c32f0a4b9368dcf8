//! The keys that zso.toml may have, with the type, help text, default and parser of each.

pub mod field;
pub mod json;
pub mod keys;
pub mod needs;
pub mod requirements;
pub mod sections;
mod tables;
