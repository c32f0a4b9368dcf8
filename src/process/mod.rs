//! Starts apps, hands them their sockets, and follows and signals their processes.

mod adopt;
mod caller;
mod dials;
mod family;
mod inject;
mod inspect;
mod launch;
mod leftovers;
pub mod machine;
mod mover;
mod notify;
mod seize;
#[cfg(test)]
mod tests;
mod tree;

pub use adopt::{Adopter, Finding, Offer};
pub use caller::SocketName;
pub use dials::Dials;
pub use family::{Death, Exit, Family, Gone, Tag};
pub use launch::{Launch, as_app, credentials, env_from_file};
pub use leftovers::clear_leftovers;
pub use mover::{ListenerSwap, move_listeners};
pub use notify::{Notification, NotifySocket};
pub use tree::{HeldSocket, Tree};
