//! What a process is started with: its arguments, its folder, its user and its environment.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::{AccessFlags, eaccess, geteuid};

use crate::config::{self, AppConfig, CommandLine, ExecContext, UserAccount};
use crate::sys::credentials::Credentials;
use crate::sys::seccomp::Filter;
use crate::sys::spawn::SpawnSpec;

/// Variables that were meant for zso itself, and would mislead an app.
const NOT_INHERITED: &[&str] = &[
    "LISTEN_",
    "NOTIFY_SOCKET",
    "WATCHDOG_",
    "JOURNAL_STREAM",
    "FDSTORE",
    "REMOTE_ADDR",
    "REMOTE_PORT",
    "ZSO_APP",
    "ZSO_EVENT",
    "ZSO_IDLE_TIMEOUT",
    "ZSO_MAX_REQUESTS",
    "ZSO_PID",
    "ZSO_REASON",
    "ZSO_HANDOVER",
];

/// zso's own variables, as the kernel takes them.
static OWN: LazyLock<Vec<CString>> = LazyLock::new(|| {
    let entries = std::env::vars_os().filter_map(|(name, value)| entry(name, &value).ok());
    entries
        .filter(|entry| !is_among(entry, NOT_INHERITED))
        .collect()
});

fn is_among(entry: &CStr, prefixes: &[&str]) -> bool {
    prefixes
        .iter()
        .any(|prefix| entry.to_bytes().starts_with(prefix.as_bytes()))
}

fn c_string(text: impl Into<OsString>) -> io::Result<CString> {
    Ok(CString::new(text.into().into_vec())?)
}

fn entry(mut name: OsString, value: &OsStr) -> io::Result<CString> {
    name.extend([OsStr::new("="), value]);
    c_string(name)
}

#[derive(Clone)]
pub struct Launch {
    program: String,
    argv: Vec<String>,
    dir: PathBuf,
    /// What it has beside, or in place of, the variables that it inherits.
    env: BTreeMap<OsString, OsString>,
    pid_variables: Vec<&'static str>,
    filter: Option<Filter>,
    guard: Option<Filter>,
    credentials: Option<Credentials>,
}

pub fn credentials(identity: &UserAccount) -> Credentials {
    Credentials::new(identity.uid, identity.gid, &identity.groups)
}

/// Does `work` with the rights of the app's user: what lies in its folder is the app's, and may
/// be a link to anything.
pub fn as_app<T>(identity: Option<&UserAccount>, work: impl FnOnce() -> T) -> io::Result<T> {
    match identity {
        Some(identity) => credentials(identity).during(work),
        None => Ok(work()),
    }
}

pub fn env_from_file(
    home: &ExecContext,
    identity: Option<&UserAccount>,
) -> anyhow::Result<Vec<(String, String)>> {
    let Some(path) = &home.env_file else {
        return Ok(Vec::new());
    };
    Ok(as_app(identity, || config::read_env_file(path, identity))??)
}

/// A digest of all that an instance cannot change its mind about once it is started.
pub fn fingerprint(app: &AppConfig, from_file: &[(String, String)]) -> u64 {
    let settings = &app.settings;
    let names: Vec<_> = app.listen.iter().map(|listen| &listen.name).collect();
    let env = from_file.iter().chain(&app.home.env);
    let env: BTreeMap<_, _> = env.map(|(name, value)| (name, value)).collect();
    let mut hasher = DefaultHasher::new();
    (&app.command, &settings.program, &app.home.dir, env, names).hash(&mut hasher);
    (&settings.user, &settings.group, &settings.exclusive).hash(&mut hasher);
    (settings.app_port, settings.watchdog()).hash(&mut hasher);
    hasher.finish()
}

impl Launch {
    /// Runs `argv`, which is not empty, as zso's own user and in its environment.
    pub fn as_supervisor(argv: Vec<String>, dir: &Path) -> Launch {
        Launch {
            program: argv[0].clone(),
            argv,
            dir: dir.to_owned(),
            env: [("PWD".into(), dir.into())].into(),
            pid_variables: Vec::new(),
            filter: None,
            guard: None,
            credentials: None,
        }
    }

    /// Runs `command` in the app's folder, as its user and in its environment, in which `env`
    /// overrides `port`, that overrides `from_file`, and that zso's own.
    pub fn new(
        app: &AppConfig,
        identity: Option<&UserAccount>,
        command: &CommandLine,
        from_file: &[(String, String)],
        port: Option<u16>,
    ) -> Launch {
        let settings = &*app.settings;
        let mut launch = Launch::as_supervisor(command.argv(), &app.home.dir);
        launch.credentials = identity.map(credentials);
        (launch.env).extend(identity.into_iter().flat_map(UserAccount::environment));
        let port = port.map(|port| ("PORT".to_owned(), port.to_string()));
        for (name, value) in from_file.iter().chain(&port).chain(&app.home.env) {
            launch.set(name, value);
        }
        launch.set("ZSO_APP", &*app.name);
        if let Some(timeout) = settings.idle_timeout {
            launch.set("ZSO_IDLE_TIMEOUT", timeout.as_secs_f64().to_string());
        }
        if let Some(limit) = settings.max_requests {
            launch.set("ZSO_MAX_REQUESTS", limit.to_string());
        }
        launch
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.env.insert(name.into(), value.as_ref().into());
    }

    /// Sets a variable unless the app's own settings do.
    pub fn set_unless_configured(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.entry(name.into()).or_insert_with(|| value.into());
    }

    /// Executes this, whatever the first argument says.
    pub fn execute(&mut self, program: &str) {
        program.clone_into(&mut self.program);
    }

    /// Announces the app's sockets as descriptors 3 and up, as `sd_listen_fds` expects.
    pub fn announce_sockets(&mut self, app: &AppConfig) {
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

    /// Keeps the processes from losing their tag. Call it after `filter`. Without one, it is done
    /// only for root, who alone can run `su` with no password.
    pub fn keep_tag(&mut self) {
        match self.filter.take() {
            Some(filter) => self.filter = Some(filter.keeping_locks_limit()),
            None if self.credentials.is_none() && geteuid().is_root() => {
                self.guard = Some(Filter::allowing_all().keeping_locks_limit());
            }
            None => {}
        }
    }

    /// Sets the variable, unless the app or zso's own environment does.
    pub fn set_default(&mut self, name: &str, value: &str) {
        if self.credentials.is_some() || std::env::var_os(name).is_none() {
            self.set_unless_configured(name, value);
        }
    }

    /// Whether a shell that was started so would find `program`. It reads the disk.
    pub fn finds(&self, program: &str) -> bool {
        let is_runnable = |path: PathBuf| {
            let path = self.dir.join(path);
            path.is_file() && eaccess(&path, AccessFlags::X_OK).is_ok()
        };
        let search = || self.paths_of(program).into_iter().any(is_runnable);
        match &self.credentials {
            Some(credentials) => credentials.during(search).unwrap_or(true),
            None => search(),
        }
    }

    fn paths_of(&self, program: &str) -> Vec<PathBuf> {
        let path = self.env.get(OsStr::new("PATH")).cloned();
        config::program_paths(
            program,
            path.or_else(|| std::env::var_os("PATH")).as_deref(),
        )
    }

    pub(super) fn program(&self) -> &str {
        &self.program
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn into_spec(
        self,
        locks_limit: [u64; 2],
        files_limit: [u64; 2],
    ) -> io::Result<SpawnSpec> {
        let programs = self.paths_of(&self.program);
        let is_inherited = |entry: &&CString| {
            let name = entry
                .to_bytes()
                .split(|&byte| byte == b'=')
                .next()
                .unwrap_or_default();
            self.credentials.is_none() && !self.env.contains_key(OsStr::from_bytes(name))
        };
        let mut env: Vec<_> = OWN
            .iter()
            .filter(is_inherited)
            .map(|entry| Cow::Borrowed(&**entry))
            .collect();
        for (name, value) in self.env {
            env.push(entry(name, &value)?.into());
        }
        Ok(SpawnSpec {
            programs: programs
                .into_iter()
                .map(c_string)
                .collect::<io::Result<_>>()?,
            argv: self
                .argv
                .into_iter()
                .map(c_string)
                .collect::<io::Result<_>>()?,
            env,
            pid_variables: self.pid_variables,
            dir: c_string(self.dir)?,
            locks_limit,
            files_limit,
            filter: self.filter,
            guard: self.guard,
            credentials: self.credentials,
        })
    }
}
