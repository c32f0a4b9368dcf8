//! An app while its keys are read, and the checks that need all of its keys or all apps.
//! Files and flags both end here, so they cannot differ in what they allow.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::app::{Address, App, Command, Listen, Name};
use super::claims::Claims;
use super::error::Fault;
use super::file::MEGABYTE;
use super::keys::{KEYS, Key, Unset};
use super::needs;
use super::settings::{Fallback, Home, Settings};

/// Each app gets a copy of the `env` of `[defaults]`, so a small file could ask for any amount.
const MAX_ENV_OF_ALL_APPS: usize = 128 * MEGABYTE;

/// Paths are as typed until `Fleet::add`, because `dir` may come after them.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub command: Option<Command>,
    /// With the offset of each in the file.
    pub listen: Vec<(Listen, usize)>,
    pub home: Home,
    pub settings: Settings,
}

impl Draft {
    /// Adds variables, in place of any of the same name.
    pub fn add_env(&mut self, env: Vec<(String, String)>) {
        let names: HashSet<&String> = env.iter().map(|(name, _)| name).collect();
        self.home.env.retain(|(name, _)| !names.contains(name));
        self.home.env.extend(env);
    }
}

/// One copy of each value, and the last that was asked for.
#[derive(Default)]
struct Shared<T>(HashSet<Arc<T>>, Option<Arc<T>>);

impl<T: Eq + Hash> Shared<T> {
    fn share(&mut self, value: &mut Arc<T>) {
        let Shared(all, last) = self;
        // Comparing is quicker than hashing, and neighbours are often alike.
        let equal = last.as_ref().filter(|&last| last == value);
        match equal.or_else(|| all.get(value)) {
            Some(equal) => *value = equal.clone(),
            None => drop(all.insert(value.clone())),
        }
        *last = Some(value.clone());
    }
}

/// The apps read so far.
#[derive(Default)]
pub(super) struct Fleet {
    apps: Vec<App>,
    homes: Shared<Home>,
    settings: Shared<Settings>,
    pub claims: Claims,
    env_bytes: usize,
    /// Where each app set its `fallback`.
    fallback_offsets: Vec<Option<usize>>,
}

impl Fleet {
    /// `own` is the keys that the app set itself, with their offsets.
    pub fn add(
        &mut self,
        name: Name,
        draft: Draft,
        own: &[(&Key, usize)],
        base: &Path,
    ) -> Result<(), Fault> {
        let is_own = |key: &Key| own.iter().any(|(other, _)| other.name == key.name);
        if let Some(key) = KEYS
            .iter()
            .find(|key| key.default == Unset::Required && !is_own(key))
        {
            return Err(
                Fault::new(format!("app \"{name}\" has no \"{}\"", key.name)).hint(key.usage()),
            );
        }

        let Draft {
            command,
            listen,
            mut home,
            mut settings,
        } = draft;
        home.dir = resolve(base, &home.dir);
        home.env_file = home.env_file.map(|path| resolve(&home.dir, &path));
        if let Some(Address::Unix(path)) = &mut settings.upstream {
            *path = resolve(&home.dir, path).into();
        }
        if let Fallback::File { path, .. } = &mut settings.fallback {
            *path = resolve(&home.dir, path);
        }
        home.env.shrink_to_fit();
        self.count_env(&home)?;

        let listen = listen.into_iter().map(|(mut listen, offset)| {
            if let Address::Unix(path) = &mut listen.address {
                *path = resolve(&home.dir, path).into();
            }
            self.claims
                .add(&name, &listen.address)
                .map_err(|fault| fault.at(offset))?;
            Ok(listen)
        });
        let mut app = App {
            listen: listen.collect::<Result<_, Fault>>()?,
            command: command.expect("command is a required key"),
            home: Arc::new(home),
            settings: Arc::new(settings),
            name,
        };

        let offset_of = |name: &str| {
            own.iter()
                .find(|(key, _)| key.name == name)
                .map(|&(_, offset)| offset)
        };
        let blame = |key: &str, fault: Fault| offset_of(key).into_iter().fold(fault, Fault::at);
        for key in KEYS {
            let Some(need) = key.unmet_need(&app) else {
                continue;
            };
            let as_set = is_own(key).then(|| app.settings.clone());
            (key.clear)(Arc::make_mut(&mut app.settings));
            // Saying what holds anyway does no harm, and one from [defaults] is for the other apps.
            if as_set.is_some_and(|as_set| as_set != app.settings) {
                return Err(blame(
                    key.name,
                    Fault::new(format!("{} in app \"{}\" needs {need}", key.name, app.name)),
                ));
            }
        }
        if let Some((key, cause)) = needs::conflict(&app) {
            return Err(blame(
                key,
                Fault::new(format!("app \"{}\": {cause}", app.name)),
            ));
        }
        // The app that [defaults] names as everyone's fallback is not its own.
        if app.settings.fallback == Fallback::App(app.name.clone())
            && offset_of("fallback").is_none()
        {
            Arc::make_mut(&mut app.settings).fallback = Fallback::default();
        }
        self.fallback_offsets.push(offset_of("fallback"));

        self.homes.share(&mut app.home);
        self.settings.share(&mut app.settings);
        self.apps.push(app);
        Ok(())
    }

    fn count_env(&mut self, home: &Home) -> Result<(), Fault> {
        let sizes = home
            .env
            .iter()
            .map(|pair| size_of_val(pair) + pair.0.len() + pair.1.len());
        self.env_bytes += sizes.sum::<usize>();
        if self.env_bytes <= MAX_ENV_OF_ALL_APPS {
            return Ok(());
        }
        let limit = MAX_ENV_OF_ALL_APPS / MEGABYTE;
        Err(Fault::new(format!(
            "the env of all apps together is larger than {limit} MiB"
        ))
        .hint("move the variables of [defaults] to an envFile"))
    }

    /// The app whose fallback leads nowhere, and the fault, with an offset in that app's file.
    pub fn bad_fallback(&self) -> Option<(&str, Fault)> {
        let (index, cause) = needs::bad_fallback(&self.apps)?;
        let name = &*self.apps[index].name;
        let fault = Fault::new(format!("bad fallback in app \"{name}\": {cause}"));
        let offset = self.fallback_offsets[index];
        Some((name, offset.into_iter().fold(fault, Fault::at)))
    }

    pub fn into_apps(mut self) -> Vec<App> {
        self.apps.shrink_to_fit();
        self.apps
    }
}

/// Drops `.` and doubled slashes. `..` stays, since what precedes it may be a symlink.
fn resolve(base: &Path, path: &Path) -> PathBuf {
    base.join(path).components().collect()
}
