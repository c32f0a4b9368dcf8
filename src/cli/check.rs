//! `zso check`: finds what is wrong with the file, and starts and binds nothing.

use std::collections::HashMap;
use std::path::Path;

use super::{Error, Result, output, target};
use crate::config::{self, AppConfig, Config, UserAccount};
use crate::process::{check_hibernation, support};
use crate::state::{StateFolder, text};

pub fn execute(file: Option<&Path>) -> Result {
    let folder = target::file(file)?.ok_or_else(target::no_file)?;
    let config = target::load(&folder)?.ok_or_else(target::no_file)?;
    warn_of_unused_settings(&config);
    let problems = [problems(&config, &folder), support::problems(&config)];
    fail_for(&problems.concat(), &folder)?;
    let path = text::plain(&folder.source().to_string());
    let apps = text::count(config.apps.len() as u64, "app");
    output::result(&format!("{path} is valid: {apps}\n"))
}

pub fn verify(config: &Config, folder: &StateFolder) -> Result {
    fail_for(&problems(config, folder), folder)
}

fn fail_for(problems: &[String], folder: &StateFolder) -> Result {
    if problems.is_empty() {
        return Ok(());
    }
    let path = text::plain(&folder.source().to_string());
    let count = text::count(problems.len() as u64, "problem");
    let list = problems.join("\n  ");
    Err(Error::Usage(format!("{path} has {count}\n  {list}")))
}

/// These are no errors: the file may be meant to be included by one that has `[routes]`, and a time
/// in `[defaults]` may be meant for other apps.
pub fn warn_of_unused_settings(config: &Config) {
    let overtaken = |app: &AppConfig| {
        let stop = ("idleTimeout", app.settings.idle_timeout);
        let freeze = ("freezeAfter", app.settings.freeze_after);
        let hibernate = ("hibernateAfter", app.settings.hibernate_after);
        // Under limits, `hibernateAfter` also says how the app gives way.
        let pairs = [(freeze, stop), (freeze, hibernate), (hibernate, stop)];
        let pairs = &pairs[..if config.limits.caps_running_apps() {
            2
        } else {
            3
        }];
        pairs.iter().find_map(|&((key, at), (deeper, deeper_at))| {
            let name = &app.name;
            (at? >= deeper_at?).then(|| {
                format!("app \"{name}\" never reaches {key}, because {deeper} comes first")
            })
        })
    };
    if let Some(warning) = config.apps.iter().find_map(overtaken) {
        output::warning(warning);
    }
    let mut with_hosts = config.apps.iter().filter(|app| !app.hosts.is_empty());
    if let (Some(app), None) = (with_hosts.next(), &config.routes) {
        output::warning(format_args!(
            "app \"{}\" has hosts, but there is no [routes] to tell a web server of them",
            app.name
        ));
    }
}

/// What would keep the apps from working on this machine, each with its app's name.
pub fn problems(config: &Config, folder: &StateFolder) -> Vec<String> {
    let (mut problems, mut by_user) = (config::verify(config), HashMap::new());
    for app in (config.apps.iter()).filter(|app| app.settings.hibernate_after.is_some()) {
        let check = || {
            let account = UserAccount::of(&app.settings).ok().flatten();
            check_hibernation(folder.path(), account.map(|it| it.uid))
        };
        if let Err(cause) = by_user.entry(&app.settings.user).or_insert_with(check) {
            problems.push(format!(
                "app \"{}\": cannot hibernate, so hibernateAfter only freezes it: {cause:#}",
                app.name
            ));
        }
    }
    problems
}
