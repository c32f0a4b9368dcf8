//! Starts apps, hands them their sockets, and follows and signals their processes.

mod adopt;
mod caller;
mod check_connects;
mod descriptors;
mod hibernate;
mod inject;
mod inspect;
mod killer;
mod launch;
mod leftovers;
pub mod machine;
mod mover;
mod notify;
mod offer;
mod seize;
mod stdio;
pub mod support;
#[cfg(test)]
mod tests;
mod thaw;
mod tracker;
mod tree;

pub use adopt::{Adopter, BindEvent, Binder, Habits};
pub use caller::SocketName;
pub use check_connects::CheckConnects;
pub use hibernate::{Hibernation, HibernationEvent, check_hibernation};
pub use killer::Killer;
pub use launch::{Launch, as_app, credentials, env_from_file, fingerprint};
pub use leftovers::clear_leftovers;
pub use mover::{ListenerSwap, move_listeners};
pub use notify::{Notification, NotifySocket};
pub use offer::Offer;
pub use stdio::{allow_reopening, endless_input};
pub use thaw::Thaw;
pub use tracker::{ChildExit, Exit, Gone, ProcessTracker, Tag};
pub use tree::{HeldSocket, Tree};
