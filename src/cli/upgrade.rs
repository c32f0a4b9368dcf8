//! `zso upgrade`: the command, and what the new program does when the supervisor runs it.

use std::ffi::OsString;
use std::path::Path;

use anyhow::anyhow;

use super::launch::launch_with;
use super::{Error, Result, check, client, output, target};
use crate::config::{self, Config, Flags};
use crate::protocol::{Reply, Request};
use crate::state::{ConfigSource, Lock, RunMode, text};
use crate::supervisor::{
    ACCEPTANCE, Handover, Invocation, PassedSockets, Predecessor, Program, Startup, Unapplied,
    check_start,
};

type FlagParser = fn(&[OsString]) -> Result<Flags>;

pub fn execute(file: Option<&Path>) -> Result {
    let old = client::connect_or_fail(file, &[])?;
    let (folder, holder) = (&old.folder, old.holder);
    let busy = || anyhow!("zso ({holder}) is stopping or being upgraded");
    let mut replies = old.send(&Request::Upgrade)?.ok_or_else(busy)?;
    if let Some(Reply::BadFile(error)) = replies.next()? {
        return Err(Error::Usage(error));
    }
    let Some(new) = client::connect(folder, &[], false)?.filter(|new| new.holder == holder) else {
        return Err(anyhow!("zso ({holder}) has stopped instead; `zso logs` says why").into());
    };
    if let Some(error) = &new.snapshot.upgrade_error {
        return Err(anyhow!("{error}").into());
    }
    let headline = format!("upgraded zso ({holder}) for {}", folder.source());
    output::result(&(text::plain(&headline) + "\n"))?;
    new.wait_for_routes()
}

/// Runs in the new program.
pub fn succeed(invocation: Invocation, flags_in: FlagParser) -> Result {
    match invocation {
        Invocation::Check(handover) => {
            check::verify(&load(&handover, flags_in)?, &handover.folder())?;
            output::result(&format!("{ACCEPTANCE}zso {}\n", env!("CARGO_PKG_VERSION")))
        }
        Invocation::TakeOver(handover, lock, sockets) => {
            take_over(handover, lock, sockets, flags_in)
        }
    }
}

/// Fails if a supervisor could not start on it.
fn load(handover: &Handover, flags_in: FlagParser) -> Result<Config> {
    let folder = handover.folder();
    let config = match folder.source() {
        ConfigSource::File(_) => target::load(&folder)?.ok_or_else(target::no_file)?,
        ConfigSource::Flags(dir) => config::from_flags(&flags_in(&handover.arguments)?, dir)?,
    };
    check_start(config.clone(), &handover.addresses, &folder)?;
    Ok(config)
}

fn take_over(
    handover: Handover,
    lock: Lock,
    sockets: PassedSockets,
    flags_in: FlagParser,
) -> Result {
    // The apps have taken their time to stop, and the file may have changed since its check.
    let (config, failure) = match load(&handover, flags_in) {
        Ok(config) => (config, None),
        Err(Error::Failed(cause)) => (Config::default(), Some(format!("{cause:#}"))),
        Err(Error::Usage(cause)) => (Config::default(), Some(cause)),
        Err(error @ (Error::Reported | Error::NotRunning(_))) => return Err(error),
    };
    let mode = match handover.is_foreground {
        true => RunMode::Foreground,
        false => RunMode::Background,
    };
    let folder = handover.folder();
    let program = Program::at(handover.program.into(), handover.error.is_none());
    let awaits_reload = failure.is_some();
    let failure = failure.map(|cause| {
        format!("the file has gone bad during the upgrade; clients wait until you mend it and run `zso reload`\n{cause}")
    });
    let error = failure.or(handover.error);
    let predecessor = Some(Predecessor {
        sockets,
        unapplied: Unapplied {
            addresses: handover.addresses,
            out_of_service: handover.out_of_service,
        },
        error: error.clone(),
        awaits_reload,
    });
    let launched = launch_with(
        lock,
        config,
        &folder,
        mode,
        Startup {
            program,
            predecessor,
        },
    )?;
    error.into_iter().for_each(|error| log::error!("{error}"));
    launched.serve()
}
