//! Finds the supervisor that a command is for. In this order: that of the file in `--config`; one
//! started with flags in this directory; that of `ZSO_CONFIG`; that of the nearest zso.toml.
//!
//! A supervisor is found by its state folder, so its file may be broken or gone by now.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::unistd::geteuid;

use super::{Error, Result, output};
use crate::config::{self, Config};
use crate::state::{ConfigSource, Lock, StateFolder};

pub const FILE_NAME: &str = "zso.toml";
const SYSTEM_FILE: &str = "/etc/zso/zso.toml";
pub const NO_FILE: &str = "there is no zso.toml here, in a parent directory or in /etc/zso";

/// For the commands that deal with a supervisor that has been started.
pub fn supervisor(named: Option<&Path>) -> Result<Option<StateFolder>> {
    if named.is_none()
        && let Some(folder) = flags_supervisor()?
    {
        return Ok(Some(folder));
    }
    file(named)
}

/// The supervisor that was given flags in this directory, if it runs or was killed.
pub fn flags_supervisor() -> Result<Option<StateFolder>> {
    // None is found from a directory that was deleted, but a file still can be named.
    let Ok(dir) = env::current_dir() else {
        return Ok(None);
    };
    Ok(Some(folder(ConfigSource::Flags(dir))?).filter(is_in_use))
}

pub fn file(named: Option<&Path>) -> Result<Option<StateFolder>> {
    let variable = env::var_os("ZSO_CONFIG").filter(|path| !path.is_empty());
    if let Some(path) = named.or(variable.as_deref().map(Path::new)) {
        let inside = path.is_dir().then(|| path.join(FILE_NAME));
        return file_folder(inside.as_deref().unwrap_or(path)).map(Some);
    }
    for (depth, dir) in working_directory()?.ancestors().enumerate() {
        let path = dir.join(FILE_NAME);
        let folder = file_folder(&path)?;
        if is_in_use(&folder) {
            return Ok(Some(folder));
        }
        if path.symlink_metadata().is_err() {
            continue;
        }
        if depth == 0 || is_trusted(&path) {
            return Ok(Some(folder));
        }
        let path = path.display();
        output::warning(format_args!("ignoring {path}: it belongs to another user"));
    }
    let system = Path::new(SYSTEM_FILE);
    let folder = folder(ConfigSource::file(system).unwrap_or(ConfigSource::File(system.into())))?;
    Ok((system.exists() || is_in_use(&folder)).then_some(folder))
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
        Some(folder) if Lock::has_tag(folder) => format!(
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

fn file_folder(path: &Path) -> Result<StateFolder> {
    let source = ConfigSource::file(path)
        .map_err(|error| Error::Usage(format!("cannot read {}: {error}", path.display())))?;
    folder(source)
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
