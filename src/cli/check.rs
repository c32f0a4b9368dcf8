//! `zso check`: finds what is wrong with the file, and starts and binds nothing.

use std::path::Path;

use super::{Error, Result, output, target};
use crate::config::{self, Config};
use crate::state::text;

pub fn execute(file: Option<&Path>) -> Result {
    let folder = target::file(file)?.ok_or_else(target::no_file)?;
    let config = target::load(&folder)?.ok_or_else(target::no_file)?;
    let path = text::plain(&folder.source().to_string());
    let problems = config::verify(&config);
    warn_of_unrouted_hosts(&config);
    if problems.is_empty() {
        let apps = text::count(config.apps.len() as u64, "app");
        return output::result(&format!("{path} is valid: {apps}\n"));
    }
    let count = text::count(problems.len() as u64, "problem");
    let list = problems.join("\n  ");
    Err(Error::Usage(format!("{path} has {count}\n  {list}")))
}

/// It is no error, because the file may be meant to be included by one that has the table.
pub fn warn_of_unrouted_hosts(config: &Config) {
    let mut with_hosts = config.apps.iter().filter(|app| !app.hosts.is_empty());
    if let (Some(app), None) = (with_hosts.next(), &config.routes) {
        output::warning(format_args!(
            "app \"{}\" has hosts, but there is no [routes] to tell a web server of them",
            app.name
        ));
    }
}
