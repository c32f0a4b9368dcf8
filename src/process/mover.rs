//! Moves a running instance to other listeners.

use std::os::fd::OwnedFd;

use super::tree::Tree;

/// Whoever holds `old` is to hold `new` in its place.
pub struct ListenerSwap {
    pub old: OwnedFd,
    pub new: OwnedFd,
}

/// Blocks, so it must not run on the loop's thread.
pub fn move_listeners(
    _roots: Tree,
    _swaps: &[ListenerSwap],
    _has_adoption_filter: bool,
) -> anyhow::Result<()> {
    anyhow::bail!("zso cannot do that on this architecture")
}
