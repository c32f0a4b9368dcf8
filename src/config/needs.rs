//! Which keys go together. A key that would do nothing for an app is refused where the app sets
//! it, and left out where it comes from `[defaults]`.

use std::collections::HashMap;

use super::app::{Address, App};
use super::settings::{Check, Fallback, Handoff, Health, Ready, Settings};

#[derive(Clone, Copy)]
pub(super) struct Need {
    pub what: &'static str,
    pub is_met: fn(&App) -> bool,
}

pub(super) const PORT: Need = Need {
    what: "a TCP or UDP address, and a handoff other than \"connection\" and \"proxy\"",
    is_met: |app| {
        app.has_address(|address| address.port().is_some()) && !app.settings.handoff.zso_accepts()
    },
};
pub(super) const TCP_SERVER: Need = Need {
    what: "a TCP address, and a handoff other than \"connection\"",
    is_met: |app| app.has_address(Address::is_tcp) && (SERVER.is_met)(app),
};
pub(super) const STREAM: Need = Need {
    what: "a TCP or Unix address",
    is_met: |app| app.has_address(|address| !address.is_udp()),
};
pub(super) const UNIX: Need = Need {
    what: "a Unix socket",
    is_met: |app| app.has_address(Address::is_unix),
};
pub(super) const SERVER: Need = Need {
    what: "a server that outlives its connections, so a handoff other than \"connection\"",
    is_met: |app| app.settings.handoff != Handoff::Connection,
};
pub(super) const OWN_SERVER: Need = Need {
    what: "a server among zso's own processes, so neither handoff \"connection\" nor \"proxy\" with a stopCommand",
    is_met: |app| (SERVER.is_met)(app) && !app.settings.is_external(),
};
pub(super) const PROXY: Need = Need {
    what: "handoff = \"proxy\"",
    is_met: |app| app.settings.handoff == Handoff::Proxy,
};
pub(super) const ACCEPTS: Need = Need {
    what: "handoff = \"connection\" or \"proxy\"",
    is_met: |app| app.settings.handoff.zso_accepts(),
};
pub(super) const TWO_COPIES: Need = Need {
    what: "an app that can run twice, so neither handoff \"connection\" or \"proxy\" nor exclusive",
    is_met: |app| !app.settings.handoff.zso_accepts() && app.settings.exclusive.is_none(),
};
pub(super) const OVERLAP: Need = Need {
    what: "overlap = true",
    is_met: |app| app.settings.overlap,
};
pub(super) const ARGV: Need = Need {
    what: "a command that is a list",
    is_met: |app| matches!(app.command, super::Command::Argv(_)),
};

/// What is wrong with the app as a whole, and the key to blame. These hold wherever the keys
/// were set, because leaving one out would open a port or hand out a half-started server.
pub(super) fn conflict(app: &App) -> Option<(&'static str, &'static str)> {
    let Settings {
        handoff,
        upstream,
        allow_from,
        ready,
        health,
        ..
    } = &*app.settings;
    let has_udp = app.has_address(Address::is_udp);
    let probes_http = matches!(
        health,
        Some(Health {
            check: Some(Check::Http(_)),
            ..
        })
    );
    let conflicts = [
        (
            *handoff == Handoff::Stdin && app.listen.len() > 1,
            "listen",
            "handoff \"stdin\" passes one socket, so listen takes one address",
        ),
        (
            handoff.zso_accepts() && has_udp,
            "listen",
            "UDP has no connections to hand off or relay; use handoff \"auto\", \"fds\" or \"stdin\"",
        ),
        (
            *handoff == Handoff::Proxy && upstream.is_none(),
            "handoff",
            "handoff \"proxy\" needs an upstream: the address where the app listens",
        ),
        (
            app.listen
                .iter()
                .any(|listen| Some(&listen.address) == upstream.as_ref()),
            "upstream",
            "upstream is zso's own address; the app must listen on another",
        ),
        (
            allow_from.is_some() && app.has_address(Address::is_unix),
            "allowFrom",
            "allowFrom cannot be enforced on a Unix socket; use socketMode and socketOwner there",
        ),
        (
            ready.is_some() && has_udp,
            "ready",
            "ready cannot hold back datagrams, so it does not go with a UDP address",
        ),
        (
            matches!(ready, Some(Ready::Check(Check::Command(_)))) && *handoff != Handoff::Proxy,
            "ready",
            "a command can only reach the app before its clients under handoff \"proxy\"; use log, http or notify",
        ),
        (
            probes_http && !(STREAM.is_met)(app),
            "health",
            "an HTTP probe needs a TCP or Unix address",
        ),
    ];
    conflicts
        .into_iter()
        .find(|&(holds, ..)| holds)
        .map(|(_, key, cause)| (key, cause))
}

/// The first app whose `fallback` leads nowhere or in a circle, and what is wrong with it.
pub(super) fn bad_fallback(apps: &[App]) -> Option<(usize, String)> {
    let target = |app: &App| match &app.settings.fallback {
        Fallback::App(name) => Some(name.clone()),
        Fallback::Text { .. } | Fallback::File { .. } | Fallback::Redirect { .. } => None,
    };
    apps.iter().find_map(target)?;
    let by_name: HashMap<&str, usize> = apps
        .iter()
        .enumerate()
        .map(|(index, app)| (&*app.name, index))
        .collect();
    // The walk that first came to each app. One that an earlier walk passed is known to be good.
    let mut walks = vec![None; apps.len()];
    for first in 0..apps.len() {
        let mut chain = vec![first];
        let mut at = first;
        while walks[at].is_none()
            && let Some(name) = target(&apps[at])
        {
            walks[at] = Some(first);
            let Some(&next) = by_name.get(&*name) else {
                let nearest = super::nearest(&name, by_name.keys().copied());
                let hint = nearest.map_or(String::new(), |nearest| {
                    format!("; did you mean {nearest:?}?")
                });
                return Some((at, format!("there is no app {name:?}{hint}")));
            };
            if !(STREAM.is_met)(&apps[next]) {
                return Some((at, format!("app {name:?} has no TCP or Unix address")));
            }
            chain.push(next);
            if walks[next] == Some(first) {
                let names: Vec<&str> = chain.iter().map(|&index| &*apps[index].name).collect();
                return Some((at, format!("it makes a loop: {}", names.join(" -> "))));
            }
            at = next;
        }
    }
    None
}
