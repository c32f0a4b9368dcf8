//! zso, a socket activator for Linux. docs/architecture.md explains the layout.

mod config;
mod protocol;
mod state;

fn main() {}
