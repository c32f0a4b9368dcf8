//! The event loop.

use crate::config::Config;
use crate::state::{Folder, Logs};

pub struct Supervisor;

impl Supervisor {
    pub fn new(_: Config, _: Folder, _: Logs, _tag: u32) -> anyhow::Result<Supervisor> {
        anyhow::bail!("this build has no supervisor")
    }

    pub fn run(self) -> anyhow::Result<()> {
        anyhow::bail!("this build has no supervisor")
    }
}
