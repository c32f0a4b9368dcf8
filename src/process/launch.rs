//! What a process is started with: its arguments, its folder and its environment.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use crate::config::{self, App, Command};
use crate::sys::seccomp::Filter;
use crate::sys::spawn::Recipe;

/// Variables that were meant for zso itself, and would mislead an app.
const NOT_INHERITED: [&str; 8] = [
    "LISTEN_",
    "NOTIFY_SOCKET",
    "WATCHDOG_",
    "JOURNAL_STREAM",
    "FDSTORE",
    "ZSO_APP",
    "ZSO_IDLE_TIMEOUT",
    "ZSO_MAX_REQUESTS",
];

pub struct Launch {
    argv: Vec<String>,
    dir: PathBuf,
    env: BTreeMap<OsString, OsString>,
    pid_variables: Vec<&'static str>,
    filter: Option<Filter>,
}

impl Launch {
    /// Runs `command` in the app's folder and environment, in which `env` overrides `port`,
    /// that overrides `envFile`, and that zso's own.
    pub fn new(app: &App, command: &Command, port: Option<u16>) -> Result<Launch, config::Error> {
        let settings = &*app.settings;
        let inherited = |(name, _): &(OsString, OsString)| {
            !NOT_INHERITED
                .iter()
                .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        };
        let mut launch = Launch {
            argv: command.argv(),
            dir: settings.dir.clone(),
            env: std::env::vars_os().filter(inherited).collect(),
            pid_variables: Vec::new(),
            filter: None,
        };
        launch.set("PWD", &settings.dir);
        let port = port.map(|port| ("PORT".to_owned(), port.to_string()));
        let from_file = settings
            .env_file
            .as_deref()
            .map(config::read_env_file)
            .transpose()?;
        for (name, value) in from_file.iter().flatten().chain(&port).chain(&settings.env) {
            launch.set(name, value);
        }
        launch.set("ZSO_APP", &*app.name);
        if let Some(timeout) = settings.lifecycle.idle_timeout {
            launch.set("ZSO_IDLE_TIMEOUT", timeout.as_secs_f64().to_string());
        }
        if let Some(limit) = settings.lifecycle.max_requests {
            launch.set("ZSO_MAX_REQUESTS", limit.to_string());
        }
        Ok(launch)
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    /// Announces the app's sockets as descriptors 3 and up, as `sd_listen_fds` expects.
    pub fn announce_sockets(&mut self, app: &App) {
        let names = app
            .listen
            .iter()
            .map(|listen| listen.name.as_deref().unwrap_or(&app.name));
        self.set("LISTEN_FDS", app.listen.len().to_string());
        self.set("LISTEN_FDNAMES", names.collect::<Vec<_>>().join(":"));
        self.env.remove(OsStr::new("LISTEN_PID"));
        self.pid_variables.push("LISTEN_PID");
    }

    pub fn filter(&mut self, filter: Filter) {
        self.filter = Some(filter);
    }

    pub(super) fn program(&self) -> &str {
        &self.argv[0]
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn into_recipe(
        self,
        locks_limit: [u64; 2],
        files_limit: [u64; 2],
    ) -> io::Result<Recipe> {
        fn c_string(text: impl Into<OsString>) -> io::Result<CString> {
            Ok(CString::new(text.into().into_vec())?)
        }
        let path = self.env.get(OsStr::new("PATH")).map(OsString::as_os_str);
        let programs = config::program_paths(self.program(), path);
        let entries = self.env.into_iter().map(|(mut entry, value)| {
            entry.extend([OsStr::new("="), &value]);
            entry
        });
        Ok(Recipe {
            programs: programs
                .into_iter()
                .map(c_string)
                .collect::<io::Result<_>>()?,
            argv: self
                .argv
                .into_iter()
                .map(c_string)
                .collect::<io::Result<_>>()?,
            env: entries.map(c_string).collect::<io::Result<_>>()?,
            pid_variables: self.pid_variables,
            dir: c_string(self.dir)?,
            locks_limit,
            files_limit,
            filter: self.filter,
        })
    }
}
