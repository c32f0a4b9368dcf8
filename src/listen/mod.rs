//! Holds the listening sockets, steers new clients between lanes, and counts and looks at
//! connections without accepting them.

mod address_owner;
mod aside;
mod client;
mod connections;
mod counter;
mod diag;
mod folder;
mod hangups;
mod inet;
mod inherit;
mod listener;
mod next_owner;
mod path_watch;
mod programs;
mod queue;
mod repair;
mod store;
mod table;
mod trap;
mod unix;

use std::fs::File;
use std::path::Path;
use std::rc::Rc;

pub use address_owner::why_not_bound;
pub use client::{Client, ClientQuery, find_clients};
pub use diag::{Diag, FarEnd, Peer, SocketInfo, is_local, listing_is_slow};
pub use folder::Ownership;
pub use hangups::has_spoken;
pub use inet::{KEEP_ALIVE, own_port, source_for};
pub use inherit::{InheritedSockets, key, remove_paths};
pub use listener::{Listener, NextOwner};
pub use path_watch::PathWatch;
pub use store::{FdStore, StoreChange};
pub use table::{SocketQuery, SocketTable};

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
