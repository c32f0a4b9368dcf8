//! `zso stop`. When it returns, the supervisor's process has exited and its apps are gone,
//! even if it had been killed. It sends no signal to a pid.

use std::path::Path;
use std::thread;

use anyhow::Context;
use clap::Args;

use super::client::{self, RunningSupervisor};
use super::{Result, app_command, leftovers, output, target};
use crate::protocol::{Command, Request};
use crate::state::{Lock, text};
use crate::sys::daemon::ExitWatch;

#[derive(Debug, Args)]
pub struct StopArgs {
    /// Apps to take out of service until `zso start APP`; zso itself goes on
    #[arg(value_name = "APP")]
    apps: Vec<String>,

    /// Do not wait for connections to finish
    #[arg(long)]
    now: bool,
}

pub fn execute(file: Option<&Path>, StopArgs { apps, now }: StopArgs) -> Result {
    if !apps.is_empty() {
        return app_command::execute(file, Command::Stop { now }, apps);
    }
    let Some(folder) = target::supervisor(file)? else {
        output::failure(&target::not_running(None));
        return Ok(());
    };
    let running = client::connect(&folder, &[], false)?;
    if let Some(running) = &running {
        shut_down(running, now)?;
    }
    leftovers::clear(&folder)?;
    let source = folder.source();
    match running {
        Some(RunningSupervisor { holder, .. }) => {
            output::result(&(text::plain(&format!("stopped zso ({holder}) for {source}")) + "\n"))
        }
        None => {
            output::note(format_args!("zso is not running for {source}"));
            Ok(())
        }
    }
}

fn shut_down(running: &RunningSupervisor, now: bool) -> Result {
    let RunningSupervisor { folder, holder, .. } = running;
    let holds_lock = || {
        let found = Lock::holder(folder).with_context(|| target::unusable(folder));
        found.map(|found| found == Some(*holder))
    };
    let exit = holder.pid.and_then(|pid| ExitWatch::open(pid).ok());
    // While it still has the lock, its pid has not been reused.
    if !holds_lock()? {
        return Ok(());
    }
    // A request that comes in the middle of an upgrade is lost, so it is repeated.
    loop {
        if let Some(mut replies) = running.send(&Request::Shutdown { now })? {
            while replies.next()?.is_some() {}
        }
        let has_exited = match &exit {
            Some(exit) => exit.wait(100).context("cannot wait for zso to exit")?,
            None => {
                thread::sleep(client::RETRY_INTERVAL);
                !holds_lock()?
            }
        };
        if has_exited {
            return Ok(());
        }
    }
}
