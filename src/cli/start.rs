//! `zso start`: the supervisor in the background.
//!
//! The child takes the lock and binds, then tells the parent through a pipe how that went.
//! So the command returns only when every socket listens, or when the child is gone.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::path::Path;
use std::process;

use anyhow::{Context, anyhow};
use clap::Args;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::client::{self, RunningSupervisor};
use super::launch::{LaunchTarget, launch};
use super::{Result, app_command, check, output, status, target};
use crate::config::{Config, Flags};
use crate::process::support;
use crate::protocol::Command;
use crate::state::{RunMode, StateFolder, text};
use crate::sys::daemon::{self, Side};

#[derive(Debug, Args)]
pub struct StartArgs {
    /// Apps to put back in service after `zso stop APP`
    #[arg(value_name = "APP", conflicts_with = "listen")]
    apps: Vec<String>,

    #[command(flatten)]
    pub flags: Flags,
}

#[derive(Serialize, Deserialize)]
enum StartOutcome {
    Listening {
        cleared: Option<String>,
    },
    /// Another process took the lock first.
    LockTaken,
    Failed(String),
}

pub fn execute(file: Option<&Path>, StartArgs { apps, flags }: StartArgs) -> Result {
    if !apps.is_empty()
        && let Some(folder) = target::supervisor(file)?
        && let Some(running) = client::connect(&folder, &apps, false)?
    {
        return app_command::send(&running, Command::Start, apps);
    }
    let launch_target = LaunchTarget::new(file, flags)?;
    let folder = &launch_target.folder;
    let mut has_waited = false;
    // The winner of a race may yet fail, and then it is this command's turn again.
    loop {
        if let Some(running) = client::connect(folder, &apps, false)? {
            // One that is stopping will not serve, so this start comes after it.
            if running.snapshot.stopping {
                if !std::mem::replace(&mut has_waited, true) {
                    output::note(format_args!("waiting for zso ({}) to stop", running.holder));
                }
                std::thread::sleep(client::RETRY_INTERVAL * 10);
                continue;
            }
            already_running(&running, &launch_target);
            return Ok(());
        }
        let config = launch_target.config()?;
        target::check_names(&apps, &target::app_names(&config), folder.source())?;
        let (child, report) = match daemon::fork().context("cannot start a process")? {
            Side::Parent { child, report } => (child, report),
            Side::Child { report } => process::exit(supervise(config, &launch_target, report)),
        };
        match await_report(child, report)? {
            StartOutcome::Listening { cleared } => {
                cleared.into_iter().for_each(output::note);
                return started(folder, &config);
            }
            StartOutcome::LockTaken => {}
            StartOutcome::Failed(error) => return Err(anyhow!(error).into()),
        }
    }
}

/// Runs in the child. Returns its exit code.
fn supervise(config: Config, launch_target: &LaunchTarget, mut pipe: PipeWriter) -> i32 {
    let launched = daemon::detach()
        .context("cannot detach from the terminal")
        .and_then(|()| launch(config, launch_target, RunMode::Background));
    let report = match &launched {
        Ok(Some(launched)) => StartOutcome::Listening {
            cleared: launched.cleared.clone(),
        },
        Ok(None) => StartOutcome::LockTaken,
        Err(error) => StartOutcome::Failed(format!("{error:#}")),
    };
    // The start holds even if the parent was interrupted meanwhile.
    let _ = pipe.write_all(&serde_json::to_vec(&report).unwrap_or_default());
    drop(pipe);
    match launched {
        Ok(Some(launched)) => launched.serve().map_or(1, |()| 0),
        _ => 1,
    }
}

/// Unless the child listens, it has exited when this returns.
fn await_report(child: Pid, mut pipe: PipeReader) -> Result<StartOutcome> {
    let mut report = Vec::new();
    pipe.read_to_end(&mut report)
        .context("cannot hear from the new supervisor")?;
    let report = serde_json::from_slice(&report);
    if !matches!(report, Ok(StartOutcome::Listening { .. })) {
        let _ = waitpid(child, None);
    }
    Ok(report.map_err(|_| anyhow!("zso died while it was starting; `zso logs` may say why"))?)
}

fn started(folder: &StateFolder, config: &Config) -> Result {
    let running = client::connect(folder, &[], false)?;
    let running = running.context("zso stopped right after its start; `zso logs` says why")?;
    let headline = format!("started zso ({}) for {}", running.holder, folder.source());
    let listening = status::listening(&running.snapshot.apps);
    output::result(&format!("{}\n{listening}", text::plain(&headline)))?;
    running.wait_for_routes()?;
    check::warn_of_unused_settings(config);
    support::problems(config).iter().for_each(output::warning);
    // No reason to fail: a command can be put in place before its first client comes.
    let problems = check::problems(config, folder);
    match &problems[..] {
        [] => {}
        [only] => output::warning(only),
        [first, more @ ..] => output::warning(format_args!(
            "{first}\n  and {} more, which `zso check` lists",
            more.len()
        )),
    }
    Ok(())
}

fn already_running(running: &RunningSupervisor, launch_target: &LaunchTarget) {
    let (holder, source) = (running.holder, launch_target.folder.source());
    output::note(format_args!(
        "zso is already running ({holder}) for {source}"
    ));
    if launch_target.has_flags() {
        output::note("  it keeps the flags that it was started with; `zso stop` stops it");
    }
}
