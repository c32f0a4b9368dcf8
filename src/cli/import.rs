//! `zso import`: prints a zso.toml for another super-server's file, or nothing at all.

use std::path::PathBuf;

use clap::Args;

use super::{Result, output};
use crate::import::import;

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// An inetd.conf, an xinetd file or folder, or a zero.config
    #[arg(value_name = "FILE")]
    file: PathBuf,

    /// Where services, group, hosts.allow and hosts.deny are, for the files of another machine
    #[arg(long, value_name = "DIR", default_value = "/etc")]
    etc: PathBuf,

    /// What to run, for a zero.config
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub fn execute(arguments: ImportArgs) -> Result {
    let imported = import(&arguments.file, &arguments.command, &arguments.etc)?;
    imported.warnings.iter().for_each(output::warning);
    output::result(&imported.toml)
}
