//! `zso wake`, `sleep`, `restart`, and `start` and `stop` with an app: sends one command to the
//! supervisor, and prints the result for each app.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;

use super::client::{self, RunningSupervisor};
use super::{Error, Result, output, target};
use crate::config::duration;
use crate::protocol::{Command, Reply, Request};
use crate::state::text;

/// Reads the value of `--for`.
pub fn wake_time(text: &str) -> std::result::Result<Duration, &'static str> {
    (duration(text.trim()).ok().filter(|time| !time.is_zero()))
        .ok_or("give a duration from 1 ms to 100 years, such as 90min or \"8 hours\"")
}

pub fn execute(file: Option<&Path>, command: Command, apps: Vec<String>) -> Result {
    send(&client::connect_or_fail(file, &apps)?, command, apps)
}

pub fn send(running: &RunningSupervisor, command: Command, apps: Vec<String>) -> Result {
    let RunningSupervisor { folder, holder, .. } = running;
    let replies = running.send(&Request::Command { command, apps })?;
    let mut replies = replies.ok_or_else(|| target::not_running(Some(folder)))?;
    output::note(format_args!("using {}", folder.source()));
    let mut result = Ok(());
    loop {
        match replies.next()? {
            Some(Reply::Done { app, outcome }) => {
                output::result(&format!("{app}: {}\n", text::plain(&outcome)))?;
            }
            Some(Reply::Failed { app, error }) => {
                output::error(format_args!("{app}: {error}"));
                result = Err(Error::Reported);
            }
            Some(Reply::End) => return result,
            Some(_) => {}
            None => return Err(anyhow!("zso ({holder}) exited before it was done").into()),
        }
    }
}
