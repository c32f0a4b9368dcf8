//! Finds out whether a supervisor could start on a file while another still holds its sockets.

use std::collections::HashSet;
use std::fs::File;
use std::rc::Rc;

use anyhow::{Context as _, anyhow};

use crate::config::{Address, Config};
use crate::listen::{Diag, Listener, own_port, why_not_bound};
use crate::state::StateFolder;
use crate::supervisor::reload::read::{Resolved, resolve};

pub fn check_start(config: Config, held: &[String], folder: &StateFolder) -> anyhow::Result<()> {
    rehearse(&resolve(config)?, held, folder)
}

/// Binds and closes each address that is not among those `held`.
pub fn rehearse(resolved: &Resolved, held: &[String], folder: &StateFolder) -> anyhow::Result<()> {
    let Resolved { config, lookups } = resolved;
    let dir = File::open(folder.path()).context("cannot open the state folder")?;
    let (dir, diag) = (Rc::new(dir.into()), Diag::open()?);
    let ports: HashSet<u16> = (held.iter())
        .filter_map(|address| address.rsplit(':').next()?.parse().ok())
        .collect();
    let held: HashSet<&str> = held.iter().map(String::as_str).collect();
    // The old holder of a port closes first, so only the IP address can be tried.
    let to_try = |address: &Address| {
        let mut trial = address.clone();
        if let Address::Tcp(inet) | Address::Udp(inet) = &mut trial
            && ports.contains(&inet.port())
        {
            inet.set_port(0);
        }
        Some(trial).filter(|_| !held.contains(&*address.to_string()))
    };
    let refusal = |address: &Address, owner: &str, error| {
        let cause = why_not_bound(address, &error, &diag);
        anyhow!("cannot listen on {address} for {owner}: {cause}")
    };
    for (app, lookup) in config.apps.iter().zip(lookups) {
        for address in app.listen.iter().map(|listen| &listen.address) {
            if let Some(trial) = to_try(address) {
                Listener::bind(&trial, &app.settings, lookup.owner, &dir, &[])
                    .map_err(|error| refusal(address, &format!("app {:?}", app.name), error))?;
            }
        }
    }
    for address in [config.admin.listen, config.admin.agent]
        .into_iter()
        .flatten()
        .map(Address::Tcp)
    {
        if let Some(Address::Tcp(trial)) = to_try(&address) {
            own_port(trial).map_err(|error| refusal(&address, "[admin]", error))?;
        }
    }
    Ok(())
}
