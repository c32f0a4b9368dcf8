//! Parsers for single values. They do not know which key a value belongs to.

pub mod env_file;
pub mod host;
pub mod listen;
pub mod name;
pub mod units;
pub mod value;
