//! `zso stop`. When it returns, the supervisor's process has exited and its apps are gone,
//! even if it had been killed. It sends no signal to a pid.

use std::path::Path;
use std::thread;

use anyhow::Context;
use clap::Args;

use super::client::{self, Running};
use super::{Result, leftovers, order, output, target};
use crate::protocol::{Order, Request};
use crate::state::{Lock, text};
use crate::sys::daemon::ExitWatch;

#[derive(Debug, Args)]
pub struct Arguments {
    /// Apps to take out of service until `zso start APP`; zso itself goes on
    #[arg(value_name = "APP")]
    apps: Vec<String>,

    /// Do not wait for connections to finish
    #[arg(long)]
    now: bool,
}

pub fn execute(file: Option<&Path>, Arguments { apps, now }: Arguments) -> Result {
    if !apps.is_empty() {
        return order::execute(file, Order::Stop { now }, apps);
    }
    let Some(folder) = target::supervisor(file)? else {
        target::not_running(None).print();
        return Ok(());
    };
    let running = client::reach(&folder, &[], false)?;
    if let Some(running) = &running {
        shut_down(running, now)?;
    }
    leftovers::clear(&folder)?;
    let source = folder.source();
    match running {
        Some(Running { holder, .. }) => {
            output::result(&(text::plain(&format!("stopped zso ({holder}) for {source}")) + "\n"))
        }
        None => {
            output::note(format_args!("zso is not running for {source}"));
            Ok(())
        }
    }
}

fn shut_down(running: &Running, now: bool) -> Result {
    let Running { folder, holder, .. } = running;
    let holds_lock = || {
        let found = Lock::holder(folder).with_context(|| target::unusable(folder));
        found.map(|found| found == Some(*holder))
    };
    let exit = holder.pid.and_then(|pid| ExitWatch::open(pid).ok());
    // While it still has the lock, its pid has not gone to a stranger.
    if !holds_lock()? {
        return Ok(());
    }
    if let Some(mut replies) = running.send(&Request::Shutdown { now })? {
        while replies.next()?.is_some() {}
    }
    match exit {
        Some(exit) => exit.wait().context("cannot wait for zso to exit")?,
        None => {
            while holds_lock()? {
                thread::sleep(client::RETRY);
            }
        }
    }
    Ok(())
}
