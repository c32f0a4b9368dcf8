//! `zso status`: a snapshot as a table, as details or as JSON. With no supervisor, the
//! snapshot is made from the file.

mod details;
mod table;

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use bytesize::ByteSize;
use clap::Args;

use super::{Result, client, output, target};
use crate::config::AppConfig;
use crate::protocol::{AppDetails, AppSnapshot, AppState, BreakerState, Snapshot};
use crate::state::StateFolder;
pub use table::listening;

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// Apps to show in detail [default: a table of all]
    #[arg(value_name = "APP")]
    apps: Vec<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn execute(file: Option<&Path>, arguments: StatusArgs) -> Result {
    let folder = target::supervisor(file)?;
    let names = &arguments.apps;
    if let Some(folder) = &folder
        && let Some(mut running) = client::connect(folder, names, !names.is_empty())?
    {
        if names.is_empty() && !arguments.json {
            add_last_lines(&mut running.snapshot.apps, folder);
        }
        print(&running.snapshot, &arguments)?;
        if names.is_empty() && !arguments.json {
            let (holder, source) = (running.holder, folder.source());
            let states = count_states(&running.snapshot.apps);
            let saved = match running.snapshot.saved_bytes {
                0 => String::new(),
                bytes => format!("; {} saved", ByteSize(bytes)),
            };
            output::note(format_args!("zso ({holder}) for {source}: {states}{saved}"));
        }
        if running.snapshot.self_preservation && !arguments.json {
            output::note(
                "self-preservation is on: so many apps fail their health check that none is evicted",
            );
        }
        if !arguments.json {
            print_notices(running.snapshot);
        }
        return Ok(());
    }
    print(&offline(folder.as_ref(), names)?, &arguments)?;
    Err(target::not_running(folder.as_ref()))
}

fn print_notices(snapshot: Snapshot) {
    if let Some(program) = snapshot.replaced_program {
        output::note(format_args!(
            "{program} has been replaced since zso started; `zso upgrade` switches to it"
        ));
    }
    let errors = [
        snapshot.upgrade_error,
        snapshot.routes.and_then(|it| it.error),
    ];
    errors.into_iter().flatten().for_each(output::warning);
}

/// For the first apps that have an error. The table does without, if a reload has come between.
fn add_last_lines(apps: &mut [AppSnapshot], folder: &StateFolder) {
    const MOST: usize = 10;
    let failed = apps.iter_mut().filter(|app| app.last_error.is_some());
    let failed: Vec<_> = failed.take(MOST).collect();
    let names: Vec<_> = failed.iter().map(|app| app.name.clone()).collect();
    if !names.is_empty()
        && let Ok(Some(running)) = client::connect(folder, &names, true)
    {
        for app in failed {
            let same = running.snapshot.apps.iter().find(|it| it.name == app.name);
            app.details = same.and_then(|it| it.details.clone());
        }
    }
}

fn print(snapshot: &Snapshot, arguments: &StatusArgs) -> Result {
    if arguments.json {
        let json = serde_json::to_string_pretty(snapshot).context("cannot encode the status")?;
        // JSON lets these controls stand in a string, and a terminal would obey them.
        let json = ('\u{7f}'..='\u{9f}').fold(json, |json, control| match json.contains(control) {
            true => json.replace(control, &format!("\\u{:04x}", u32::from(control))),
            false => json,
        });
        output::written(io::stdout().write_all((json + "\n").as_bytes()))
    } else if arguments.apps.is_empty() {
        output::result(&table::render(&snapshot.apps, output::width()))
    } else {
        let apps: Vec<_> = snapshot.apps.iter().map(details::render).collect();
        output::result(&apps.join("\n"))
    }
}

fn offline(folder: Option<&StateFolder>, names: &[String]) -> Result<Snapshot> {
    let mut snapshot = Snapshot {
        pid: None,
        config: None,
        self_preservation: false,
        stopping: false,
        routes: None,
        replaced_program: None,
        upgrade_error: None,
        saved_bytes: 0,
        apps: Vec::new(),
    };
    if let Some(folder) = folder
        && let Some(config) = target::load(folder)?
    {
        target::check_names(names, &target::app_names(&config), folder.source())?;
        let wanted =
            |app: &&AppConfig| names.is_empty() || names.iter().any(|name| **name == *app.name);
        let apps = config.apps.iter().filter(wanted);
        snapshot.apps = apps
            .map(|app| offline_app(app, !names.is_empty()))
            .collect();
        snapshot.config = Some(folder.source().to_string());
    }
    Ok(snapshot)
}

fn offline_app(app: &AppConfig, details: bool) -> AppSnapshot {
    AppSnapshot {
        name: app.name.to_string(),
        state: AppState::Offline,
        listen: app.listen.iter().map(|l| l.address.to_string()).collect(),
        pid: None,
        starts: 0,
        connections: 0,
        open: 0,
        queued: 0,
        memory_bytes: 0,
        hibernated_bytes: 0,
        last_memory_bytes: 0,
        saved_bytes: 0,
        asleep_seconds: 0.0,
        awake_seconds: 0.0,
        woken_by: None,
        woken_at: None,
        kept_awake_seconds: None,
        breaker: BreakerState::Closed,
        last_stop: None,
        last_error: None,
        waiting_for: None,
        instances: Vec::new(),
        counters: Default::default(),
        details: details.then(|| AppDetails {
            settings: app.describe(),
            ..AppDetails::default()
        }),
    }
}

/// Such as `2 running, 298 asleep`.
fn count_states(apps: &[AppSnapshot]) -> String {
    let mut counts: Vec<(AppState, usize)> = Vec::new();
    for app in apps {
        match counts.iter_mut().find(|(state, _)| *state == app.state) {
            Some((_, count)) => *count += 1,
            None => counts.push((app.state, 1)),
        }
    }
    if counts.is_empty() {
        return "no apps".into();
    }
    counts.sort_by_key(|&(_, count)| count);
    let counts = counts
        .iter()
        .map(|(state, count)| format!("{count} {state}"));
    counts.collect::<Vec<_>>().join(", ")
}
