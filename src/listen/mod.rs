//! Holds the listening sockets, steers new clients between lanes, and counts and looks at
//! connections without accepting them.

mod aside;
mod connections;
mod diag;
mod folder;
mod ghosts;
mod holder;
mod inet;
mod inherit;
mod listener;
mod programs;
mod queue;
mod store;
mod tally;
mod unix;

use std::fs::File;
use std::path::Path;
use std::rc::Rc;

pub use diag::{Diag, FarEnd, Peer, Seen, is_local};
pub use ghosts::has_spoken;
pub use holder::why_not_bound;
pub use inet::{KEEP_ALIVE, own_port, source_for};
pub use inherit::{Heritage, key, remove_paths};
pub use listener::Listener;
pub use store::{Change, Store};
pub use unix::Ownership;

use crate::config::{Address, Config};

/// Removes the socket files that a killed zso has left.
pub fn remove_dead_sockets(config: &Config, state_dir: &Path) {
    let Ok(state_dir) = File::open(state_dir).map(|dir| Rc::new(dir.into())) else {
        return;
    };
    for (app, listen) in config
        .apps
        .iter()
        .flat_map(|app| app.listen.iter().map(move |listen| (app, listen)))
    {
        let owner = Ownership {
            distrust: app.settings.user.is_some(),
            ..Ownership::default()
        };
        if let Address::Unix(path) = &listen.address
            && let Ok(path) = unix::SocketPath::new(path, 0, owner, &state_dir)
        {
            path.remove_dead();
        }
    }
}
