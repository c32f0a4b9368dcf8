//! Finds out beforehand whether apps can hibernate here, by trying it on a shell.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::Context;
use nix::unistd::{Pid, Uid};

use super::TIMEOUT;
use super::image::ImageWriter;
use crate::process::inject::Injector;
use crate::process::seize::{Seized, as_tracer};

/// For an app that runs as `user`, with `folder` as the state folder. That need not exist yet.
pub fn check_hibernation(folder: &Path, user: Option<Uid>) -> anyhow::Result<()> {
    let mut command = Command::new("/bin/sh");
    command.env_clear().stdin(Stdio::piped());
    if let Some(user) = user {
        command.uid(user.as_raw());
    }
    // With no shell, or no right to that user, there is nothing to learn from it.
    if let Ok(mut shell) = command.spawn() {
        let pid = Pid::from_raw(shell.id() as i32);
        let result = as_tracer(|| {
            let deadline = Instant::now() + TIMEOUT;
            let process = Seized::new(pid, deadline)?.context("a test process has ended")?;
            Injector::new(&process, deadline).map(drop)
        });
        let _ = shell.kill();
        let _ = shell.wait();
        result?;
    }
    let nearest = folder.ancestors().find(|folder| folder.is_dir());
    ImageWriter::create(nearest.unwrap_or(Path::new("."))).map(drop)
}
