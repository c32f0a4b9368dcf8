//! zso's promises, checked on the real binary with the test server. Needs only Rust and a shell.

#[path = "../rig/mod.rs"]
pub mod rig;

mod admin;
mod ageing;
mod allow_from;
mod app_messages;
mod awake;
mod bad_input;
mod breaker;
mod commands;
mod completing;
mod connection;
mod exclusive;
mod failing;
mod fallback;
mod finding;
mod freezing;
mod handoff;
mod health;
mod hooks;
mod idle;
mod import;
mod including;
mod init;
mod kernels;
mod limits;
mod listening;
mod logs;
mod mismatches;
mod notify;
mod overlap;
mod preservation;
mod proxy;
mod ready;
mod recycle;
mod reference;
mod reload;
mod settings;
mod shortage;
mod starting;
mod status;
mod stdin;
mod stopping;
mod trees;
mod udp;
mod users;
