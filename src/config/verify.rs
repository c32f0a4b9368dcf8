//! Checks that valid apps can start on this machine: that their programs, folders and users
//! exist. It changes nothing.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use nix::unistd::{AccessFlags, Uid, eaccess};

use super::error::{Error, quoted};
use super::file::read_file;
use super::model::{
    Address, AppConfig, Config, Fallback, RouteSettings, UserAccount, program_paths,
};
use super::parse::env_file::read_env_file;

/// The `PATH` that each `envFile` sets, so that one shared by many apps is read once.
type EnvFiles<'a> = HashMap<(&'a Path, Option<Uid>), Result<Option<String>, Error>>;

/// One message for each problem, naming its app.
pub fn verify(config: &Config) -> Vec<String> {
    let mut env_files = EnvFiles::new();
    let mut known = HashMap::new();
    let mut messages = Vec::new();
    for app in &config.apps {
        // Apps with equal settings share them, and often a program too.
        let kind = (
            Arc::as_ptr(&app.home),
            Arc::as_ptr(&app.settings),
            app.command.program(),
        );
        let problems = match (known.entry(kind)).or_insert_with(|| problems(app, &mut env_files)) {
            Ok(shared) => [shared.clone(), address_problems(app)].concat(),
            Err(bad_dir) => vec![bad_dir.clone()],
        };
        messages.extend(
            problems
                .iter()
                .map(|problem| format!("app \"{}\": {problem}", app.name)),
        );
    }
    messages.extend(verify_routes(config).err());
    messages
}

/// The file of routes is replaced by a rename, which must not hit a device, a link, or what
/// somebody else has written.
pub fn verify_routes(config: &Config) -> Result<(), String> {
    let Some(file) = config.routes.as_ref().map(|routes| &routes.file) else {
        return Ok(());
    };
    let parent = file.parent().unwrap_or(file);
    let cause = match (
        file.symlink_metadata(),
        folder(parent, AccessFlags::W_OK | AccessFlags::X_OK),
    ) {
        (Ok(found), _) if found.is_symlink() => "it is a symlink; name its target".to_owned(),
        (Ok(found), _) if !found.is_file() => "it is not a regular file".to_owned(),
        (Ok(found), _) if found.len() > 0 && !is_own_routes(file) => {
            "it holds something that zso did not write; name a file for the routes alone".to_owned()
        }
        (_, Err(cause)) => format!("folder {}: {cause}", parent.display()),
        (_, Ok(())) => return Ok(()),
    };
    Err(format!(
        "cannot write the routes to {}: {cause}",
        file.display()
    ))
}

fn is_own_routes(path: &Path) -> bool {
    let mut start = [0; RouteSettings::MARK.len()];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == RouteSettings::MARK.as_bytes()
}

/// Fails for a bad `dir`: most else is looked for in it, and would only repeat that.
fn problems<'a>(app: &'a AppConfig, env_files: &mut EnvFiles<'a>) -> Result<Vec<String>, String> {
    let dir = &app.home.dir;
    folder(dir, AccessFlags::X_OK)
        .map_err(|cause| format!("cannot use dir {}: {cause}", dir.display()))?;
    let mut problems = Vec::new();
    match path_var(app, env_files) {
        Ok(path_var) => problems.extend(program(app, path_var).err()),
        Err(error) => problems.push(format!("bad envFile: {error}")),
    }
    let identity = UserAccount::of(&app.settings);
    problems.extend(
        identity
            .and_then(|identity| app.settings.socket_owner.resolve(identity.as_ref()))
            .err(),
    );
    if let Fallback::File { path, .. } = &app.settings.fallback {
        problems.extend(
            read_file(path, Fallback::MAX_FILE)
                .err()
                .map(|error| format!("bad fallback: {error}")),
        );
    }
    Ok(problems)
}

fn address_problems(app: &AppConfig) -> Vec<String> {
    let mut problems = Vec::new();
    for listen in &app.listen {
        if let Address::Unix(path) = &listen.address
            && let Err(cause) = socket(path)
        {
            problems.push(format!("cannot listen on {}: {cause}", listen.address));
        }
    }
    problems
}

/// `env` wins over `envFile`, and that over zso's own environment.
fn path_var<'a>(
    app: &'a AppConfig,
    env_files: &mut EnvFiles<'a>,
) -> Result<Option<OsString>, Error> {
    let find = |env: &[(String, String)]| {
        env.iter()
            .find(|(name, _)| name == "PATH")
            .map(|(_, value)| value.clone())
    };
    let identity = UserAccount::of(&app.settings).ok().flatten();
    let from_file = match &app.home.env_file {
        Some(path) => env_files
            .entry((path, identity.as_ref().map(|identity| identity.uid)))
            .or_insert_with(|| read_env_file(path, identity.as_ref()).map(|env| find(&env)))
            .clone()?,
        None => None,
    };
    Ok(find(&app.home.env)
        .or(from_file)
        .map(OsString::from)
        .or_else(|| match identity {
            Some(_) => Some(UserAccount::PATH.into()),
            None => std::env::var_os("PATH"),
        }))
}

fn program(app: &AppConfig, path_var: Option<OsString>) -> Result<(), String> {
    let dir = &app.home.dir;
    let program = app
        .settings
        .program
        .clone()
        .unwrap_or_else(|| app.command.program());
    let mut denied = None;
    for path in program_paths(&program, path_var.as_deref()) {
        let path = dir.join(path.strip_prefix(".").unwrap_or(&path));
        if path.is_file() && eaccess(&path, AccessFlags::X_OK).is_ok() {
            return Ok(());
        }
        denied = denied.or(path.exists().then_some(path));
    }
    let name = quoted(&program);
    Err(match denied {
        Some(path) => format!("{} is not an executable file", path.display()),
        None if program.contains('\u{a0}') => {
            format!("program {name} is not found; it has a no-break space, so use an ordinary one")
        }
        None if program.contains(' ') => {
            format!("program {name} is not found; in a list, each argument is an item of its own")
        }
        None if program.starts_with('/') => format!("program {name} is not found"),
        None if program.contains('/') => {
            format!("program {name} is not found in {}", dir.display())
        }
        None if dir.join(&program).is_file() => {
            format!(
                "program {name} is not found on PATH; for the one in the app's dir, write ./{program}"
            )
        }
        None => format!("program {name} is not found on PATH"),
    })
}

fn socket(path: &Path) -> Result<(), String> {
    let parent = path.parent().unwrap_or(path);
    folder(parent, AccessFlags::W_OK | AccessFlags::X_OK)
        .map_err(|cause| format!("folder {}: {cause}", parent.display()))?;
    match path.symlink_metadata() {
        Ok(found) if !found.file_type().is_socket() => {
            Err("something that is not a socket is there".to_owned())
        }
        _ => Ok(()),
    }
}

fn folder(path: &Path, access: AccessFlags) -> Result<(), &'static str> {
    if path.exists() && !path.is_dir() {
        return Err("Not a directory");
    }
    eaccess(path, access).map_err(|errno| errno.desc())
}
