//! Finds the supervisor that a command is for. In this order: that of the file in `--config`; one
//! started with flags in this directory; that of `ZSO_CONFIG`; that of the nearest zso.toml.
//!
//! A supervisor is found by its state folder, so its file may be broken or gone by now, and a
//! symlink on the way to it may lead elsewhere.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, anyhow};
use nix::unistd::geteuid;

use super::{Error, Result, output};
use crate::config::{self, Config};
use crate::state::{ConfigSource, Lock, StateFolder};

pub const FILE_NAME: &str = "zso.toml";
const SYSTEM_FILE: &str = "/etc/zso/zso.toml";
pub const NO_FILE: &str = "there is no zso.toml here, in a parent directory or in /etc/zso";

/// How long a supervisor gets to make its deleted state folder again.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(8);

/// For the commands that deal with a supervisor that has been started.
pub fn supervisor(named: Option<&Path>) -> Result<Option<StateFolder>> {
    find(|search| {
        if named.is_none()
            && let Some(folder) = flags_supervisor()?
        {
            return Ok(Some(folder));
        }
        search.file(named)
    })
}

pub fn file(named: Option<&Path>) -> Result<Option<StateFolder>> {
    find(|search| search.file(named))
}

/// Searches again before it concludes that no supervisor runs, since one may be between the
/// deletion of its folder and the repair.
fn find(look: impl Fn(&mut Search) -> Result<Option<StateFolder>>) -> Result<Option<StateFolder>> {
    let mut search = Search::new();
    let mut found = look(&mut search)?;
    if !found.as_ref().is_some_and(is_in_use) {
        let began = Instant::now();
        while let Some(holder) = Lock::deleted_holder() {
            if began.elapsed() > REPAIR_TIMEOUT {
                return Err(Error::Failed(anyhow!(
                    "zso ({holder}) runs, but its state folder was deleted and is not back\n  \
                     if it is suspended, send it CONT; otherwise TERM stops it"
                )));
            }
            thread::sleep(Duration::from_millis(20));
        }
        search = Search::new();
        found = look(&mut search)?;
    }
    for path in search.ignored {
        let path = path.display();
        output::warning(format_args!("ignoring {path}: it belongs to another user"));
    }
    Ok(found)
}

/// The supervisor that was given flags in this directory, if it runs or was killed.
pub fn flags_supervisor() -> Result<Option<StateFolder>> {
    // None is found from a directory that was deleted, but a file still can be named.
    let Ok(dir) = env::current_dir() else {
        return Ok(None);
    };
    Ok(Some(folder(ConfigSource::Flags(dir))?).filter(is_in_use))
}

struct Search {
    /// The folders in use whose supervisor was given its file through a symlink.
    linked: Vec<StateFolder>,
    ignored: Vec<PathBuf>,
}

impl Search {
    fn new() -> Search {
        Search {
            linked: Vec::from_iter(StateFolder::all_recorded().into_iter().filter(is_in_use)),
            ignored: Vec::new(),
        }
    }

    fn file(&mut self, named: Option<&Path>) -> Result<Option<StateFolder>> {
        let variable = env::var_os("ZSO_CONFIG").filter(|path| !path.is_empty());
        if let Some(path) = named.or(variable.as_deref().map(Path::new)) {
            let inside = path.is_dir().then(|| path.join(FILE_NAME));
            return self.folder_of(inside.as_deref().unwrap_or(path)).map(Some);
        }
        for (depth, dir) in working_directory()?.ancestors().enumerate() {
            let path = as_entered(dir).join(FILE_NAME);
            let folder = self.folder_of(&path)?;
            if is_in_use(&folder) {
                return Ok(Some(folder));
            }
            if path.symlink_metadata().is_err() {
                continue;
            }
            if depth == 0 || is_trusted(&path) {
                return Ok(Some(folder));
            }
            self.ignored.push(path);
        }
        let system = Path::new(SYSTEM_FILE);
        let folder =
            (self.folder_of(system)).or_else(|_| folder(ConfigSource::File(system.into())))?;
        Ok((system.exists() || is_in_use(&folder)).then_some(folder))
    }

    /// That of the supervisor that was given this path, or else of one that has this file.
    fn folder_of(&self, path: &Path) -> Result<StateFolder> {
        let unreadable = |error| Error::Usage(format!("cannot read {}: {error}", path.display()));
        let real = ConfigSource::file(path).map_err(unreadable)?;
        let given = with_links(path).map_or(real.clone(), ConfigSource::File);
        let own = folder(real.clone())?;
        let leads_there = |folder: &&StateFolder| {
            let file = folder.source().as_file();
            file.is_some_and(|file| ConfigSource::file(file).is_ok_and(|it| it == real))
        };
        let found = (self.linked.iter().find(|it| *it.source() == given))
            .or_else(|| (self.linked.iter().find(leads_there)).filter(|_| !is_in_use(&own)));
        Ok(found.cloned().unwrap_or(own).with_source(given))
    }
}

/// The path made absolute with its symlinks kept. `None` for one with `..`, which would depend on
/// a folder that it only passes through.
fn with_links(path: &Path) -> Option<PathBuf> {
    let path = match path.is_absolute() {
        true => path.to_owned(),
        false => as_entered(&env::current_dir().ok()?).join(path),
    };
    let is_direct = path.components().all(|part| part != Component::ParentDir);
    is_direct.then(|| path.components().collect())
}

/// The working directory or a parent of it, by the path that the shell took there.
fn as_entered(dir: &Path) -> PathBuf {
    let entered = env::var_os("PWD").map(PathBuf::from).unwrap_or_default();
    let is_same = |it: &&Path| it.is_absolute() && it.canonicalize().is_ok_and(|it| it == dir);
    entered.ancestors().find(is_same).unwrap_or(dir).to_owned()
}

pub fn no_file() -> Error {
    Error::Usage(format!(
        "{NO_FILE}\n  `zso init` writes one for the project in this directory\n  \
         or name a file with --config, or serve one app with `zso start --listen ADDR -- COMMAND`"
    ))
}

pub fn working_directory() -> Result<PathBuf> {
    Ok(env::current_dir().context("cannot find the working directory")?)
}

/// The state folder of `source`, which is this user's if it exists.
pub fn folder(source: ConfigSource) -> Result<StateFolder> {
    let folder = StateFolder::of(source).context("cannot find the state folder")?;
    folder.exists().with_context(|| unusable(&folder))?;
    Ok(folder)
}

pub fn unusable(folder: &StateFolder) -> String {
    format!("cannot use the state folder {}", folder.path().display())
}

/// The settings of the folder's file. `None` for a supervisor that was given flags.
pub fn load(folder: &StateFolder) -> Result<Option<Config>> {
    Ok(folder.source().as_file().map(config::load).transpose()?)
}

/// Fails for the first of `names` that is not among `known`.
pub fn check_names(names: &[String], known: &[&str], source: &ConfigSource) -> Result {
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        Some(name) => {
            let nearest = config::nearest(name, known.iter().copied());
            Err(Error::unknown_app(name, nearest, source))
        }
        None => Ok(()),
    }
}

pub fn app_names(config: &Config) -> Vec<&str> {
    config.apps.iter().map(|app| &*app.name).collect()
}

/// Why no supervisor answered, and what to do about it.
pub fn not_running(folder: Option<&StateFolder>) -> Error {
    Error::NotRunning(match folder {
        None => format!("zso is not running, and {NO_FILE}"),
        Some(folder) if Lock::was_killed(folder) => format!(
            "zso is not running for {}: it was killed\n  \
             `zso start` or `zso stop` ends what it left behind",
            folder.source()
        ),
        Some(folder) => format!(
            "zso is not running for {}; `zso start` starts it",
            folder.source()
        ),
    })
}

fn is_in_use(folder: &StateFolder) -> bool {
    Lock::has_tag(folder) || Lock::holder(folder).is_ok_and(|holder| holder.is_some())
}

/// Anyone can put a file in a parent such as /tmp, or a link to a file of ours.
fn is_trusted(path: &Path) -> bool {
    [path.symlink_metadata(), path.metadata()]
        .into_iter()
        .flatten()
        .all(|file| file.uid() == 0 || file.uid() == geteuid().as_raw())
}
