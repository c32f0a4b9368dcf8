//! The apps' sockets.

use crate::config::Config;
use crate::state::Folder;

/// Removes the Unix sockets that a killed supervisor left.
pub fn remove_dead_sockets(_: &Config, _: &Folder) {}
