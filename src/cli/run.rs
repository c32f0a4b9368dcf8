//! `zso run`: the supervisor in the foreground.

use std::path::Path;

use anyhow::anyhow;

use super::launch::{LaunchTarget, launch};
use super::{Result, client};
use crate::config::Flags;
use crate::state::RunMode;

pub fn execute(file: Option<&Path>, flags: Flags) -> Result {
    let launch_target = LaunchTarget::new(file, flags)?;
    loop {
        if let Some(running) = client::connect(&launch_target.folder, &[], false)? {
            let (holder, source) = (running.holder, launch_target.folder.source());
            let way_out = "`zso stop` stops it, and `zso logs -f` shows its output";
            return Err(
                anyhow!("zso is already running ({holder}) for {source}\n  {way_out}").into(),
            );
        }
        if let Some(launched) =
            launch(launch_target.config()?, &launch_target, RunMode::Foreground)?
        {
            drop(launch_target);
            return launched.serve();
        }
    }
}
