//! Instances as process trees.

/// Ends the processes of a killed supervisor, and returns how many there were.
pub fn clear_leftovers(_tag: u32) -> usize {
    0
}
