//! `zso reload`: has the supervisor apply its file.

use std::path::Path;

use anyhow::anyhow;

use super::{Error, Result, client, output, target};
use crate::protocol::{Reply, Request};
use crate::state::text;

pub fn execute(file: Option<&Path>) -> Result {
    let running = client::connect_or_fail(file, &[])?;
    let not_running = || target::not_running(Some(&running.folder));
    let mut replies = running.send(&Request::Reload)?.ok_or_else(not_running)?;
    match replies.next()? {
        Some(Reply::Reloaded(summary)) => {
            let path = text::plain(&running.folder.source().to_string());
            output::result(&format!("reloaded {path}: {summary}\n"))?;
            // What follows may be that the web server has not got its routes.
            replies.next().map(drop)
        }
        Some(Reply::BadFile(error)) => Err(Error::Usage(error)),
        Some(_) | None => Err(anyhow!("zso ({}) exited before it was done", running.holder).into()),
    }
}
