//! Cleans up after a supervisor that was killed. Only the holder of the lock may do that.

use anyhow::Context;

use super::{Result, output, target};
use crate::state::{Lock, StateFolder, text};
use crate::{listen, process};

/// Ends the processes of the lock's last holder. Returns what to tell the user, if any ran.
pub fn end(lock: &Lock) -> Option<String> {
    let ended = process::clear_leftovers(lock.previous_tag()?);
    let processes = text::count(ended as u64, "process");
    (ended > 0).then(|| format!("ended {processes} that a killed zso had left behind"))
}

/// Leaves the folder as a clean stop would have, unless a supervisor has it.
pub fn clear(folder: &StateFolder) -> Result {
    if !Lock::has_tag(folder) {
        return Ok(());
    }
    let Some(lock) = Lock::take(folder).with_context(|| target::unusable(folder))? else {
        return Ok(());
    };
    if let Some(message) = end(&lock) {
        output::note(message);
    }
    if let Ok(Some(config)) = target::load(folder) {
        listen::remove_dead_sockets(&config, folder.path());
    }
    folder
        .remove_control()
        .with_context(|| target::unusable(folder))?;
    lock.release();
    Ok(())
}
