//! zso's promises, checked on real, unmodified servers. `.ci/run` installs them; one that is
//! missing fails its test.
//!
//!     cargo test --release --test servers -- --test-threads=1 --nocapture
//!
//! `ZSO_TEST_FLOOD` sets the number of connections in a flood, which is 100,000 otherwise.

#[path = "../rig/mod.rs"]
pub mod rig;

mod balancing;
mod binds;
mod clock;
mod container;
mod cookbook;
mod databases;
mod deploys;
mod exchanges;
mod floods;
mod graceful;
mod hibernation;
mod idleness;
mod imported;
mod init;
mod lan;
mod lifecycle;
pub mod manager;
mod metrics;
mod nginx;
mod overload;
mod peers;
mod podman;
mod pools;
mod recipes;
mod relay;
mod routes;
mod samples;
mod signals;
mod site;
mod strangers;
mod super_servers;
mod systemd;
mod terminal;
mod timer;
mod upgrade;
mod waits;
