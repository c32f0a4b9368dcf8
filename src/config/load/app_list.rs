//! Collects the apps, and runs the checks that need all of an app's keys, or all apps. Files and
//! flags both go through here, so they allow the same things.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::addresses::AddressTable;
use super::routes::{HostTable, why_unreachable};
use crate::config::error::Diagnostic;
use crate::config::file::MEGABYTE;
use crate::config::model::{Address, AppConfig, AppName, ExecContext, Fallback, Listen, Settings};
use crate::config::schema::keys::{AppBuilder, AppKey, KEYS, KeyDefault};
use crate::config::schema::{needs, requirements};

/// Each app gets a copy of the `env` of `[defaults]`, so a small file could ask for any amount.
const MAX_ENV_OF_ALL_APPS: usize = 128 * MEGABYTE;

/// The apps read so far.
#[derive(Default)]
pub struct AppList {
    apps: Vec<AppConfig>,
    homes: HashSet<Arc<ExecContext>>,
    settings: HashSet<Arc<Settings>>,
    pub addresses: AddressTable,
    hosts: HostTable,
    env_bytes: usize,
    /// Where each app set its `fallback`.
    fallback_offsets: Vec<Option<usize>>,
    needs_offsets: Vec<Option<usize>>,
}

impl AppList {
    /// `own` is the keys that the app set itself, with their offsets.
    pub fn add(
        &mut self,
        name: AppName,
        mut builder: AppBuilder,
        own: &[(&AppKey, usize)],
        base: &Path,
    ) -> Result<(), Diagnostic> {
        let offset_of = |name: &str| Some(own.iter().find(|(key, _)| key.name == name)?.1);
        let is_own = |key: &AppKey| offset_of(key.name).is_some();
        if let (Some(&(_, offset)), None) = (builder.hosts.first(), offset_of("listen")) {
            let address = Address::Tcp((Ipv4Addr::LOCALHOST, 0).into());
            builder.listen.push((
                Listen {
                    name: None,
                    address,
                },
                offset,
            ));
        }
        let is_set =
            |key: &AppKey| is_own(key) || key.name == "listen" && !builder.listen.is_empty();
        let is_missing = |key: &&AppKey| key.default == KeyDefault::Required && !is_set(key);
        if let Some(key) = KEYS.iter().find(is_missing) {
            let cause = format!("app \"{name}\" has no \"{}\"", key.name);
            return Err(Diagnostic::new(cause).hint(key.usage()));
        }

        let (mut home, mut settings) = (builder.home, builder.settings);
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

        for (host, offset) in &builder.hosts {
            (self.hosts.add(&name, host)).map_err(|error| error.at(*offset))?;
        }
        let listen = builder.listen.into_iter().map(|(mut listen, offset)| {
            if let Address::Unix(path) = &mut listen.address {
                *path = resolve(&home.dir, path).into();
            }
            self.addresses
                .add(&name, &listen.address)
                .map_err(|error| error.at(offset))?;
            Ok(listen)
        });
        let mut app = AppConfig {
            listen: listen.collect::<Result<_, Diagnostic>>()?,
            hosts: builder.hosts.into_iter().map(|(host, _)| host).collect(),
            command: builder.command.expect("command is a required key"),
            home: Arc::new(home),
            settings: Arc::new(settings),
            name,
        };

        let error_at = |key, cause| {
            offset_of(key)
                .into_iter()
                .fold(Diagnostic::new(cause), Diagnostic::at)
        };
        for key in KEYS {
            let Some(need) = key.unmet_requirement(&app) else {
                continue;
            };
            let as_set = is_own(key).then(|| app.settings.clone());
            (key.clear)(Arc::make_mut(&mut app.settings));
            // Setting the default is harmless, and a key from [defaults] is meant for other apps.
            if as_set.is_some_and(|as_set| as_set != app.settings) {
                let cause = format!("{} in app \"{}\" needs {need}", key.name, app.name);
                return Err(error_at(key.name, cause));
            }
        }
        if let Some((key, cause)) = requirements::conflict(&app) {
            return Err(error_at(key, format!("app \"{}\": {cause}", app.name)));
        }
        if let Some(cause) = why_unreachable(&app) {
            return Err(error_at("hosts", format!("app \"{}\": {cause}", app.name)));
        }
        // If [defaults] names an app as the fallback, that app must not fall back to itself.
        if app.settings.fallback == Fallback::App(app.name.clone())
            && offset_of("fallback").is_none()
        {
            Arc::make_mut(&mut app.settings).fallback = Fallback::default();
        }
        self.fallback_offsets.push(offset_of("fallback"));
        // The apps that [defaults] names are there for the others.
        if offset_of("needs").is_none() && app.settings.needs.contains(&app.name) {
            Arc::make_mut(&mut app.settings).needs.clear();
        }
        self.needs_offsets.push(offset_of("needs"));

        intern(&mut self.homes, &mut app.home);
        intern(&mut self.settings, &mut app.settings);
        self.apps.push(app);
        Ok(())
    }

    fn count_env(&mut self, home: &ExecContext) -> Result<(), Diagnostic> {
        let sizes = home
            .env
            .iter()
            .map(|pair| size_of_val(pair) + pair.0.len() + pair.1.len());
        self.env_bytes += sizes.sum::<usize>();
        if self.env_bytes <= MAX_ENV_OF_ALL_APPS {
            return Ok(());
        }
        let limit = MAX_ENV_OF_ALL_APPS / MEGABYTE;
        let cause = format!("the env of all apps together is larger than {limit} MiB");
        let hint = "move the variables of [defaults] to an envFile";
        Err(Diagnostic::new(cause).hint(hint))
    }

    /// The first app with a bad `fallback.app`, and the error, with an offset in that app's file.
    pub fn bad_fallback(&self) -> Option<(&str, Diagnostic)> {
        let (index, cause) = requirements::bad_fallback(&self.apps)?;
        let name = &*self.apps[index].name;
        let error = Diagnostic::new(format!("bad fallback in app \"{name}\": {cause}"));
        let offset = self.fallback_offsets[index];
        Some((name, offset.into_iter().fold(error, Diagnostic::at)))
    }

    /// As `bad_fallback`, for `needs`.
    pub fn bad_needs(&self) -> Option<(&str, Diagnostic)> {
        let (index, error) = needs::check(&self.apps).err()?;
        let name = &*self.apps[index].name;
        let error = error.context(format!("bad needs in app \"{name}\""));
        let offset = self.needs_offsets[index];
        Some((name, offset.into_iter().fold(error, Diagnostic::at)))
    }

    pub fn into_apps(mut self) -> Vec<AppConfig> {
        self.apps.shrink_to_fit();
        self.apps
    }
}

/// Makes equal values share one allocation.
fn intern<T: Eq + Hash>(known: &mut HashSet<Arc<T>>, value: &mut Arc<T>) {
    match known.get(value) {
        Some(equal) => *value = equal.clone(),
        None => drop(known.insert(value.clone())),
    }
}

/// Drops `.` and doubled slashes. `..` stays, since what precedes it may be a symlink.
pub fn resolve(base: &Path, path: &Path) -> PathBuf {
    base.join(path).components().collect()
}
