//! The part of applying a file that can fail: finding each app's user, and binding the sockets
//! that zso does not hold yet. It changes nothing that runs.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::anyhow;
use smallvec::SmallVec;

use super::Supervisor;
use super::history::History;
use super::reactor::AppId;
use super::reload::Rejection;
use crate::config::{self, Address, App, Identity};
use crate::listen::{Listener, Ownership, why_not_bound};
use crate::policy::{self};

/// A socket, by its app and its place in that app's `listen`.
pub type Held = (AppId, usize);

pub enum Slot {
    Fresh(Listener),
    Kept(Held),
}

/// An app of the new file, with all that it needs.
pub struct Plan {
    pub app: App,
    pub identity: Option<Rc<Identity>>,
    pub owner: Ownership,
    pub rank: u32,
    pub slots: SmallVec<[Slot; 1]>,
    /// The running app of the same name.
    pub namesake: Option<AppId>,
    /// What the namesake has left, once it is gone.
    pub past: Option<(History, policy::App)>,
    pub wake: bool,
}

impl Supervisor {
    /// Finds or binds every app's sockets. Dropping the plans undoes it.
    pub(super) fn plan(&mut self, apps: Vec<App>) -> Result<Vec<Plan>, Rejection> {
        let names: HashMap<&str, AppId> = self
            .apps
            .iter()
            .map(|(id, entry)| (&*entry.app.name, id))
            .collect();
        let sockets = self
            .apps
            .iter()
            .flat_map(|(id, entry)| (0..entry.listeners.len()).map(move |index| (id, index)));
        let mut free: HashMap<Address, Held> = sockets
            .map(|(id, index)| (self.apps[id].listeners[index].address(), (id, index)))
            .collect();
        let mut identities = HashMap::new();
        let mut found = Vec::with_capacity(apps.len());
        for app in &apps {
            // Port 0 stays the port that it has become.
            let mut find = |address: &Address| match (address.port(), names.get(&*app.name)) {
                (Some(0), Some(&id)) => {
                    let mut own = self.apps[id]
                        .app
                        .listen
                        .iter()
                        .zip(&self.apps[id].listeners);
                    own.find_map(|(listen, listener)| {
                        (listen.address == *address).then(|| free.remove(&listener.address()))?
                    })
                }
                _ => free.remove(address),
            };
            found.push(
                app.listen
                    .iter()
                    .map(|listen| find(&listen.address))
                    .collect::<SmallVec<[_; 1]>>(),
            );
        }
        let closing: HashMap<Option<u16>, Vec<Held>> =
            free.into_iter()
                .fold(HashMap::new(), |mut closing, (address, held)| {
                    closing.entry(address.port()).or_default().push(held);
                    closing
                });

        let mut plans = Vec::with_capacity(apps.len());
        for ((app, found), rank) in apps.into_iter().zip(found).zip(0..) {
            let settings = &app.settings;
            let bad = |cause: String| Rejection::BadFile(format!("app {:?}: {cause}", app.name));
            let identity = identities.entry((settings.user.clone(), settings.group.clone()));
            let identity = identity
                .or_insert_with(|| Identity::of(settings).map(|identity| identity.map(Rc::new)))
                .clone()
                .map_err(bad)?;
            let (uid, gid) = settings
                .socket_owner
                .resolve(identity.as_deref())
                .map_err(bad)?;
            config::verify_allow_from(&app).map_err(bad)?;
            let owner = Ownership {
                uid,
                gid,
                distrust: identity.is_some(),
            };
            let slot = |(index, found): (usize, Option<Held>)| match found {
                Some(held) => Ok(Slot::Kept(held)),
                None => {
                    let port = app.listen[index].address.port().filter(|&port| port != 0);
                    let beside = port.and_then(|_| closing.get(&port)).into_iter().flatten();
                    let beside: Vec<&Listener> = beside
                        .map(|&(id, index)| &self.apps[id].listeners[index])
                        .collect();
                    self.bind(&app, index, owner, &beside).map(Slot::Fresh)
                }
            };
            let mut slots = SmallVec::with_capacity(found.len());
            for found in found.into_iter().enumerate() {
                slots.push(slot(found).map_err(Rejection::Failed)?);
            }
            let namesake = names.get(&*app.name).copied();
            let wake = namesake.is_some_and(|id| self.awake.contains(&id));
            plans.push(Plan {
                app,
                identity,
                owner,
                rank,
                slots,
                namesake,
                past: None,
                wake,
            });
        }
        Ok(plans)
    }

    /// `beside` are zso's own sockets on the same port, which are about to close.
    fn bind(
        &self,
        app: &App,
        index: usize,
        owner: Ownership,
        beside: &[&Listener],
    ) -> anyhow::Result<Listener> {
        let address = &app.listen[index].address;
        let inherited = self
            .heritage
            .resume(app, index, owner, &self.state_dir, self.store(), &self.diag)
            .transpose();
        let bind = || Listener::bind(address, &app.settings, owner, &self.state_dir, beside);
        inherited.unwrap_or_else(bind).map_err(|error| {
            let cause = why_not_bound(address, &error, &self.diag);
            anyhow!("cannot listen on {address} for app {:?}: {cause}", app.name)
        })
    }
}

impl Slot {
    pub fn held(&self) -> Option<Held> {
        match self {
            Slot::Kept(held) => Some(*held),
            Slot::Fresh(_) => None,
        }
    }

    pub fn into_fresh(self) -> Option<Listener> {
        match self {
            Slot::Fresh(listener) => Some(listener),
            Slot::Kept(_) => None,
        }
    }
}
