//! Ends processes by force, and containers before whatever runs them.
//!
//! The kernel gives the first process of a pid namespace no signal that it does not handle, so a
//! container often ignores TERM. Its engine has to outlive it, or the container's name, mounts and
//! state are left behind and the next start fails.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::inspect;
use super::tree::Tree;

/// How long the other processes have to clean up after a container.
const CLEAN_UP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Killer {
    spared_until: Option<Instant>,
}

impl Killer {
    /// Call it again until no process is left.
    pub fn kill(&mut self, tree: &Tree) {
        let inits = tree.0.iter().copied().filter(|&pid| inspect::is_init(pid));
        let (inits, now) = (Tree(inits.collect()), Instant::now());
        let time = if inits.is_empty() {
            Duration::ZERO
        } else {
            CLEAN_UP
        };
        if now < *self.spared_until.get_or_insert(now + time) {
            // The kernel ends the rest of each namespace.
            inits.signal(Signal::SIGKILL);
        } else {
            tree.signal(Signal::SIGKILL);
        }
    }
}
