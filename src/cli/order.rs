//! `zso wake`, `sleep`, `restart`, and `start` and `stop` with an app: one order to the
//! supervisor, and its outcome for each app.

use std::path::Path;

use anyhow::anyhow;

use super::client::{self, Running};
use super::{Error, Result, output, target};
use crate::protocol::{Order, Reply, Request};
use crate::state::text;

pub fn execute(file: Option<&Path>, order: Order, apps: Vec<String>) -> Result {
    let folder = target::supervisor(file)?.ok_or_else(|| target::not_running(None))?;
    let running = client::reach(&folder, &apps, false)?;
    let running = running.ok_or_else(|| target::not_running(Some(&folder)))?;
    carry_out(&running, order, apps)
}

pub fn carry_out(running: &Running, order: Order, apps: Vec<String>) -> Result {
    let Running { folder, holder, .. } = running;
    let replies = running.send(&Request::Order { order, apps })?;
    let mut replies = replies.ok_or_else(|| target::not_running(Some(folder)))?;
    output::note(format_args!("using {}", folder.source()));
    let mut outcome_of_all = Ok(());
    loop {
        match replies.next()? {
            Some(Reply::Done { app, outcome }) => {
                output::result(&format!("{app}: {}\n", text::plain(&outcome)))?;
            }
            Some(Reply::Failed { app, error }) => {
                output::error(format_args!("{app}: {error}"));
                outcome_of_all = Err(Error::Reported);
            }
            Some(Reply::End) => return outcome_of_all,
            Some(_) => {}
            None => return Err(anyhow!("zso ({holder}) exited before it was done").into()),
        }
    }
}
