//! `zso run`: the supervisor in the foreground.

use std::path::Path;

use anyhow::anyhow;

use super::launch::{Plan, launch};
use super::{Result, client};
use crate::config::Flags;
use crate::state::Mode;

pub fn execute(file: Option<&Path>, flags: Flags) -> Result {
    let plan = Plan::new(file, flags)?;
    loop {
        if let Some(running) = client::reach(&plan.folder, &[], false)? {
            let (holder, source) = (running.holder, plan.folder.source());
            let way_out = "`zso stop` stops it, and `zso logs -f` shows its output";
            return Err(
                anyhow!("zso is already running ({holder}) for {source}\n  {way_out}").into(),
            );
        }
        if let Some(launched) = launch(plan.config()?, &plan.folder, Mode::Foreground)? {
            drop(plan);
            return launched.serve();
        }
    }
}
