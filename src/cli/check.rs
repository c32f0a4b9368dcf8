//! `zso check`: finds what is wrong with the file, and starts and binds nothing.

use std::path::Path;

use super::{Error, Result, output, target};
use crate::config;
use crate::state::text;

pub fn execute(file: Option<&Path>) -> Result {
    let folder = target::file(file)?.ok_or_else(target::no_file)?;
    let config = target::load(&folder)?.ok_or_else(target::no_file)?;
    let path = text::plain(&folder.source().to_string());
    let problems = config::verify(&config);
    if problems.is_empty() {
        let apps = text::count(config.apps.len() as u64, "app");
        return output::result(&format!("{path} is valid: {apps}\n"));
    }
    let count = text::count(problems.len() as u64, "problem");
    let list = problems.join("\n  ");
    Err(Error::Usage(format!("{path} has {count}\n  {list}")))
}
