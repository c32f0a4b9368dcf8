//! What `needs` takes beside the policy: the apps behind the names, and which of an app's
//! connections come from those that need it.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::app::{Listing, ManagedApp};
use super::apps::Apps;
use super::conns::table::Connections;
use super::context::Context;
use super::ids::AppId;
use super::sockets::observer::list;
use crate::listen::FarEnd;
use crate::protocol::Connection;

/// Each app that has `needs`, with the apps that it names. Those that a reload is stopping come
/// last.
pub fn resolve(apps: &Apps) -> impl Iterator<Item = (AppId, Box<[AppId]>)> {
    let has_needs = |app: &&ManagedApp| !app.bound.settings().needs.is_empty();
    let mut dependents = Vec::from_iter(apps.iter().filter(has_needs));
    dependents.sort_by_key(|app| app.listing != Listing::Current);
    let named = apps.iter().filter(|_| !dependents.is_empty());
    let ids: HashMap<&str, AppId> = named.map(|app| (app.name(), app.id())).collect();
    dependents.into_iter().map(move |app| {
        let names = app.bound.settings().needs.iter();
        let needed = names.filter_map(|name| ids.get(&**name).copied());
        (app.id(), needed.collect())
    })
}

/// For each needed app, whether each of its connections, by id, comes from an app that needs it.
/// That is asked once, and so is still known when the other end has closed.
#[derive(Default)]
pub struct Pools(BTreeMap<AppId, HashMap<u64, bool>>);

impl Pools {
    pub fn has_any(&self, app: AppId) -> bool {
        self.0.contains_key(&app)
    }

    pub fn forget(&mut self, app: AppId) {
        self.0.remove(&app);
    }

    /// Takes in all the app's connections, and looks up those that are new.
    pub fn learn<'a>(
        &mut self,
        app: &ManagedApp,
        connections: impl Iterator<Item = &'a Connection>,
        dependents: &[&ManagedApp],
        conns: &Connections,
        cx: &mut Context,
    ) {
        let (known, mut found) = (self.0.remove(&app.id()).unwrap_or_default(), None);
        let open = connections.filter(|it| it.is_open()).map(|it| {
            let look_up = || {
                let found = found.get_or_insert_with(|| pooled(app, dependents, conns, cx));
                found.contains(&it.id)
            };
            (it.id, known.get(&it.id).copied().unwrap_or_else(look_up))
        });
        let open: HashMap<_, _> = open.collect();
        if open.values().any(|&is_pooled| is_pooled) {
            self.0.insert(app.id(), open);
        }
    }

    pub fn mark<'a>(&self, app: AppId, connections: impl Iterator<Item = &'a mut Connection>) {
        if let Some(known) = self.0.get(&app) {
            connections.for_each(|it| it.is_pooled = known.get(&it.id) == Some(&true));
        }
    }
}

/// The ids of the app's connections whose other end one of `dependents` has.
fn pooled(
    app: &ManagedApp,
    dependents: &[&ManagedApp],
    conns: &Connections,
    cx: &mut Context,
) -> HashSet<u64> {
    let mut theirs = HashSet::new();
    for instance in dependents.iter().flat_map(|it| it.all_instances()) {
        theirs.extend(instance.tree(cx).sockets().map(|socket| socket.inode));
    }
    if theirs.is_empty() {
        return theirs;
    }
    let relays: HashMap<u64, u64> = conns.relays_of(app.id()).collect();
    let listed = list(&app.bound, &cx.diag).unwrap_or_default();
    (listed.iter())
        .filter(|seen| matches!(cx.diag.far_end(seen), FarEnd::Held(it) if theirs.contains(&it)))
        .map(|seen| *relays.get(&seen.inode).unwrap_or(&seen.connection.id))
        .collect()
}
