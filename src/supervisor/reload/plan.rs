//! Finds each app's sockets among those that zso holds, and binds the others. It changes nothing
//! that runs: dropping the plans undoes it.

use std::collections::HashMap;

use anyhow::anyhow;
use smallvec::SmallVec;

use super::read::Lookup;
use crate::config::{Address, AppConfig};
use crate::listen::{InheritedSockets, Listener, why_not_bound};
use crate::policy;
use crate::supervisor::app::ManagedApp;
use crate::supervisor::apps::Apps;
use crate::supervisor::context::Context;
use crate::supervisor::ids::AppId;
use crate::supervisor::stats::AppStats;

/// A socket, by its app and its place in that app's `listen`.
pub type Held = (AppId, usize);

pub enum Slot {
    Fresh(Listener),
    Kept(Held),
}

/// An app of the new file, with all that it needs.
pub struct AppPlan {
    pub config: AppConfig,
    pub lookup: Lookup,
    pub rank: u32,
    pub slots: SmallVec<[Slot; 1]>,
    /// The running app of the same name.
    pub predecessor: Option<AppId>,
    pub was_awake: bool,
    /// What the predecessor has left, once it is gone.
    pub past: Option<Box<(Option<AppStats>, policy::AppPolicy)>>,
}

pub fn plan(
    wanted: Vec<AppConfig>,
    lookups: Vec<Lookup>,
    inherited: &InheritedSockets,
    apps: &Apps,
    cx: &Context,
) -> anyhow::Result<Vec<AppPlan>> {
    let by_name: HashMap<&str, &ManagedApp> = apps.iter().map(|app| (app.name(), app)).collect();
    let mut free: HashMap<Address, (Held, &Listener)> = HashMap::new();
    for app in apps.iter() {
        let sockets = app.bound.listeners.iter().enumerate();
        free.extend(sockets.map(|(index, it)| (it.address(), ((app.id(), index), it))));
    }
    let mut take =
        |app: &AppConfig, address: &Address| match (address.port(), by_name.get(&*app.name)) {
            // Port 0 stays the port that it has become.
            (Some(0), Some(old)) => (old.bound.config.listen.iter().zip(&old.bound.listeners))
                .find_map(|(listen, it)| {
                    (listen.address == *address).then(|| free.remove(&it.address()))?
                }),
            _ => free.remove(address),
        };
    let kept: Vec<SmallVec<[_; 1]>> = (wanted.iter())
        .map(|app| {
            app.listen
                .iter()
                .map(|it| Some(take(app, &it.address)?.0))
                .collect()
        })
        .collect();
    // A new socket may overlap with zso's own on the same port, which are about to close.
    let mut closing: HashMap<u16, Vec<&Listener>> = HashMap::new();
    for (port, listener) in free
        .into_iter()
        .filter_map(|(address, it)| Some((address.port()?, it.1)))
    {
        closing.entry(port).or_default().push(listener);
    }

    let mut plans = Vec::with_capacity(wanted.len());
    for (((config, lookup), kept), rank) in wanted.into_iter().zip(lookups).zip(kept).zip(0..) {
        let bind = |index: usize| {
            let (address, dir) = (&config.listen[index].address, cx.state_dir.dir());
            let beside = address.port().and_then(|port| closing.get(&port));
            let beside = beside.map(Vec::as_slice).unwrap_or_default();
            let resumed = inherited.resume(
                &config,
                index,
                lookup.owner,
                dir,
                cx.store.as_ref(),
                &cx.diag,
            );
            let bind = || Listener::bind(address, &config.settings, lookup.owner, dir, beside);
            resumed.transpose().unwrap_or_else(bind)
        };
        let keep = |(id, index): Held| {
            let listener = apps.get(id).map(|app| &app.bound.listeners[index]);
            listener.map_or(Ok(()), Listener::check_path)?;
            Ok(Slot::Kept((id, index)))
        };
        let slot = |(index, kept): (_, Option<Held>)| {
            let slot = kept.map_or_else(|| bind(index).map(Slot::Fresh), keep);
            slot.map_err(|error| {
                let address = &config.listen[index].address;
                let cause = why_not_bound(address, &error, &cx.diag);
                anyhow!(
                    "cannot listen on {address} for app {:?}: {cause}",
                    config.name
                )
            })
        };
        let predecessor = by_name.get(&*config.name);
        plans.push(AppPlan {
            slots: kept
                .into_iter()
                .enumerate()
                .map(slot)
                .collect::<Result<_, _>>()?,
            predecessor: predecessor.map(|app| app.id()),
            was_awake: predecessor.is_some_and(|app| app.is_awake()),
            past: None,
            config,
            lookup,
            rank,
        });
    }
    Ok(plans)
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
