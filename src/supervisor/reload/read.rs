//! Reads the file, and all that it names outside itself: users, groups and `envFile`s.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use crate::config::{self, Config, UserAccount};
use crate::listen::Ownership;
use crate::process::{env_from_file, fingerprint, support};
use crate::supervisor::events::Rejection;

pub struct Resolved {
    pub config: Config,
    /// For each of `config.apps`.
    pub lookups: Vec<Lookup>,
}

pub struct Lookup {
    pub identity: Option<Arc<UserAccount>>,
    pub owner: Ownership,
    /// Of what an instance would be started with now. `None` if its `envFile` cannot be read.
    pub fingerprint: Option<u64>,
}

pub fn read(path: &Path) -> Result<Resolved, Rejection> {
    let config = config::load(path).map_err(|error| Rejection::BadFile(error.to_string()))?;
    (support::problems(&config).iter()).for_each(|problem| log::warn!("{problem}"));
    let mut resolved = resolve(config)?;
    for (app, lookup) in resolved.config.apps.iter().zip(&mut resolved.lookups) {
        let variables = env_from_file(&app.home, lookup.identity.as_deref());
        lookup.fingerprint = variables.ok().map(|variables| fingerprint(app, &variables));
    }
    Ok(resolved)
}

/// For the start, when no instance runs that could be out of date.
pub fn resolve(config: Config) -> Result<Resolved, Rejection> {
    config::verify_routes(&config).map_err(Rejection::BadFile)?;
    let mut identities = HashMap::new();
    let mut look_up = |app: &config::AppConfig| {
        let settings = &app.settings;
        let identity = identities.entry((settings.user.clone(), settings.group.clone()));
        let identity =
            identity.or_insert_with(|| UserAccount::of(settings).map(|it| it.map(Arc::new)));
        let identity = identity.clone()?;
        let (uid, gid) = settings.socket_owner.resolve(identity.as_deref())?;
        let is_unix = app.has_address(config::Address::is_unix);
        let owner = Ownership {
            uid,
            gid,
            distrust: identity.is_some(),
            has_guests: is_unix && Ownership::has_guests(settings.socket_mode, gid),
        };
        Ok(Lookup {
            identity,
            owner,
            fingerprint: None,
        })
    };
    let lookups = config.apps.iter().map(|app| {
        look_up(app)
            .map_err(|cause: String| Rejection::BadFile(format!("app {:?}: {cause}", app.name)))
    });
    let lookups = lookups.collect::<Result<_, _>>()?;
    Ok(Resolved { config, lookups })
}
