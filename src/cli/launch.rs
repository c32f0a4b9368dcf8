//! What `zso start` and `zso run` share: finding the configuration, and running a supervisor from
//! taking the lock to releasing it.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{panic, process as this_process};

use anyhow::Context;

use super::{Error, Result, leftovers, target};
use crate::config::{self, Config, Flags};
use crate::process;
use crate::state::{ConfigSource, Lock, Logs, RunMode, StateFolder};
use crate::supervisor::{Program, Startup, Supervisor};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const TAGS: u64 = 1 << 30;

/// What is to be started.
pub struct LaunchTarget {
    pub folder: StateFolder,
    pub program: Program,
    /// The settings, if flags gave them.
    given: Option<Config>,
}

impl LaunchTarget {
    pub fn new(file: Option<&Path>, flags: Flags) -> Result<LaunchTarget> {
        let program = Program::find();
        if flags.listen.is_empty() {
            let by_flags = target::flags_supervisor()?;
            if let Some(folder) = &by_flags {
                // What a killed one left may hold the very ports that the file wants.
                leftovers::clear(folder)?;
            }
            let folder = target::file(file)?.or(by_flags);
            let (folder, given) = (folder.ok_or_else(target::no_file)?, None);
            return Ok(LaunchTarget {
                folder,
                program,
                given,
            });
        }
        if file.is_some() {
            let message = "--config and --listen exclude each other: give a file or one app";
            return Err(Error::Usage(message.into()));
        }
        let dir = target::working_directory()?;
        Ok(LaunchTarget {
            given: Some(config::from_flags(&flags, &dir)?),
            folder: target::folder(ConfigSource::Flags(dir))?,
            program,
        })
    }

    pub fn has_flags(&self) -> bool {
        self.given.is_some()
    }

    /// Reads the file only now, so that a broken one does not hide a running supervisor.
    pub fn config(&self) -> Result<Config> {
        match &self.given {
            Some(config) => Ok(config.clone()),
            None => target::load(&self.folder)?.ok_or_else(target::no_file),
        }
    }
}

/// A supervisor that has the lock and all its sockets.
pub struct LaunchedSupervisor {
    supervisor: Supervisor,
    cleanup: Cleanup,
    /// What was done about the leftovers of a killed supervisor.
    pub cleared: Option<String>,
    /// The settings that cannot work on this machine.
    problems: Vec<String>,
}

/// What must be released after the supervisor has been dropped.
struct Cleanup {
    folder: StateFolder,
    lock: Rc<Lock>,
    logs: Logs,
    tag: u32,
}

/// `None` if another process has the lock. After an error nothing is bound.
pub fn launch(
    config: Config,
    LaunchTarget {
        folder, program, ..
    }: &LaunchTarget,
    mode: RunMode,
) -> anyhow::Result<Option<LaunchedSupervisor>> {
    let unusable = || target::unusable(folder);
    folder.create().map_err(|error| {
        let way_out = "set ZSO_STATE_DIR to a folder that this user can write to";
        anyhow::anyhow!("{}: {error}\n  {way_out}", unusable())
    })?;
    let Some(lock) = Lock::take(folder).with_context(unusable)? else {
        return Ok(None);
    };
    let startup = Startup {
        program: program.clone(),
        predecessor: None,
    };
    launch_with(lock, config, folder, mode, startup).map(Some)
}

pub fn launch_with(
    lock: Lock,
    config: Config,
    folder: &StateFolder,
    mode: RunMode,
    startup: Startup,
) -> anyhow::Result<LaunchedSupervisor> {
    let unusable = || target::unusable(folder);
    folder.record_source().with_context(unusable)?;
    let cleared = leftovers::end(&lock);
    let tag = (1 + RandomState::new().hash_one(()) % (TAGS - 1)) as u32;
    lock.record_tag(tag).with_context(unusable)?;

    let logs = Logs::new(folder.clone(), mode);
    logs.install().map_err(anyhow::Error::msg)?;
    if mode == RunMode::Background {
        let logs = logs.clone();
        panic::set_hook(Box::new(move |panic| {
            log::error!("{panic}");
            logs.flush(FLUSH_TIMEOUT);
        }));
    }
    // No `zso start` is there to print the error of a supervisor that an upgrade has started.
    let is_unattended = startup.predecessor.is_some() && mode == RunMode::Background;
    let problems = process::support::problems(&config);
    let lock = Rc::new(lock);
    let supervisor = Supervisor::new(
        config,
        folder.clone(),
        Rc::clone(&lock),
        logs.clone(),
        tag,
        startup,
    );
    let folder = folder.clone();
    let cleanup = Cleanup {
        folder,
        lock,
        logs,
        tag,
    };
    match supervisor {
        Ok(supervisor) => Ok(LaunchedSupervisor {
            supervisor,
            cleanup,
            cleared,
            problems,
        }),
        Err(error) => {
            if is_unattended {
                log::error!("error: {error:#}");
            }
            cleanup.end();
            Err(error)
        }
    }
}

impl LaunchedSupervisor {
    /// Returns when the supervisor has stopped. An error has gone to the log.
    pub fn serve(self) -> Result {
        for message in self.cleared.into_iter().chain(self.problems) {
            log::warn!("{message}");
        }
        let source = self.cleanup.folder.source();
        log::info!("started (pid {}) for {source}", this_process::id());
        let outcome = self.supervisor.run().and_then(|successor| {
            let Some(successor) = successor else {
                return Ok(());
            };
            self.cleanup.logs.flush(FLUSH_TIMEOUT);
            let Err(error) = successor.exec(&self.cleanup.lock);
            Err(error).context("cannot execute the new program, or the old one again")
        });
        match &outcome {
            Ok(()) => log::info!("stopped"),
            Err(error) => {
                log::error!("error: {error:#}");
                process::clear_leftovers(self.cleanup.tag);
            }
        }
        self.cleanup.end();
        outcome.map_err(|_| Error::Reported)
    }
}

impl Cleanup {
    fn end(self) {
        // A socket that stays is dead, and the next start replaces it.
        let _ = self.folder.remove_control();
        self.logs.flush(FLUSH_TIMEOUT);
        self.lock.release();
    }
}
