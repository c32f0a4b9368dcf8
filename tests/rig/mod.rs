//! What both suites use to drive the real binary.
//!
//! A test owns a [`Project`]: a folder, a state folder and ports that no other test has. It waits
//! for events and not for time, its clients never retry, and it fails if it leaves a process behind.

mod binaries;
mod client;
mod datagrams;
mod fleet;
mod flood;
mod host;
mod journal;
mod kernel;
mod network;
mod port;
pub mod processes;
mod project;
mod running;
mod status;
mod streams;
mod variants;
mod wait;

pub use client::{Address, Connection, Facts, Peer, Reply};
pub use datagrams::UdpClient;
pub use fleet::serve_all;
pub use flood::{Flood, Load, Tally};
pub use host::Host;
pub use network::{Machine, Network};
pub use port::Port;
pub use project::{Project, declare, serve};
pub use running::{Outcome, Running};
pub use status::AppStatus;
pub use variants::in_parallel;
pub use wait::{DEADLINE, holds_for, wait_for, wait_until};

/// Asserts that `text` has each of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}
