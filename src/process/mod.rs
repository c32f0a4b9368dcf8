//! Starts apps, hands them their sockets, and follows and signals their processes.

mod adopt;
mod caller;
mod family;
mod inspect;
mod launch;
mod leftovers;
mod tree;

pub use adopt::{Adopter, Finding, Offer};
pub use caller::SocketName;
pub use family::{Exit, Family, Tag};
pub use launch::Launch;
pub use leftovers::clear_leftovers;
pub use tree::Tree;
