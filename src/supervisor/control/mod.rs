//! How zso is asked and commanded: the control socket, and the admin ports.

pub mod admin;
mod backlog;
pub mod commands;
mod goal;
pub mod progress;
pub mod socket;
pub mod status;
