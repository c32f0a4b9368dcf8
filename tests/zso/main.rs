//! zso's promises, checked on the real binary with the test server. Needs only Rust and a shell.

#[path = "../rig/mod.rs"]
pub mod rig;

mod admin;
mod ageing;
mod bad_input;
mod commands;
mod completing;
mod failing;
mod finding;
mod freezing;
mod handoff;
mod hooks;
mod idle;
mod import;
mod including;
mod init;
mod listening;
mod logs;
mod notify;
mod overlap;
mod recycle;
mod reference;
mod reload;
mod settings;
mod starting;
mod status;
mod stopping;
mod trees;
