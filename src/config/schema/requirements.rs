//! Which keys go together. A key that would do nothing for an app is refused where the app sets
//! it, and left out where it comes from `[defaults]`.

use std::collections::HashMap;

use crate::config::model::{Address, AppConfig, Check, CommandLine, Fallback, Handoff, Ready};
use crate::config::spelling::nearest;

#[derive(Clone, Copy)]
pub struct Requirement {
    pub what: &'static str,
    pub is_met: fn(&AppConfig) -> bool,
}

pub const PORT: Requirement = Requirement {
    what: "a TCP or UDP address, and a handoff other than \"connection\" and \"proxy\"",
    is_met: |app| {
        app.has_address(|address| address.port().is_some()) && !app.settings.handoff.zso_accepts()
    },
};
pub const TCP_SERVER: Requirement = Requirement {
    what: "a TCP address, and a handoff other than \"connection\"",
    is_met: |app| app.has_address(Address::is_tcp) && (SERVER.is_met)(app),
};
pub const STREAM: Requirement = Requirement {
    what: "a TCP or Unix address",
    is_met: |app| app.has_address(|address| !address.is_udp()),
};
pub const UNIX: Requirement = Requirement {
    what: "a Unix socket",
    is_met: |app| app.has_address(Address::is_unix),
};
pub const SERVER: Requirement = Requirement {
    what: "a server that outlives its connections, so a handoff other than \"connection\"",
    is_met: |app| app.settings.handoff != Handoff::Connection,
};
pub const OWN_SERVER: Requirement = Requirement {
    what: "a server among zso's own processes, so neither handoff \"connection\" nor \"proxy\" with a stopCommand",
    is_met: |app| (SERVER.is_met)(app) && !app.settings.is_external(),
};
pub const HIBERNATION: Requirement = Requirement {
    what: "a server among zso's own processes, so neither handoff \"connection\" nor a stopCommand",
    is_met: |app| app.settings.may_hibernate(),
};
pub const PROXY: Requirement = Requirement {
    what: "handoff = \"proxy\"",
    is_met: |app| app.settings.handoff == Handoff::Proxy,
};
pub const ACCEPTS: Requirement = Requirement {
    what: "handoff = \"connection\" or \"proxy\"",
    is_met: |app| app.settings.handoff.zso_accepts(),
};
pub const TWO_COPIES: Requirement = Requirement {
    what: "an app that can run twice, so neither handoff \"connection\" or \"proxy\" nor exclusive",
    is_met: |app| !app.settings.handoff.zso_accepts() && app.settings.exclusive.is_none(),
};
pub const OVERLAP: Requirement = Requirement {
    what: "overlap = true",
    is_met: |app| app.settings.overlap,
};
pub const ARGV: Requirement = Requirement {
    what: "a command that is a list",
    is_met: |app| matches!(app.command, CommandLine::Argv(_)),
};

/// What is wrong with the app as a whole, and the key to blame. These hold wherever the keys
/// were set, because leaving one out would open a port or hand out a half-started server.
pub fn conflict(app: &AppConfig) -> Option<(&'static str, &'static str)> {
    let settings = &app.settings;
    let (handoff, upstream, ready) = (settings.handoff, &settings.upstream, &settings.ready);
    let has_udp = app.has_address(Address::is_udp);
    let probes_http =
        (settings.health.iter()).any(|health| matches!(health.check, Some(Check::Http { .. })));
    let conflicts = [
        (
            handoff == Handoff::Stdin && app.listen.len() > 1,
            "listen",
            "handoff \"stdin\" passes one socket, so listen takes one address",
        ),
        (
            handoff.zso_accepts() && has_udp,
            "listen",
            "UDP has no connections to hand off or relay; use handoff \"auto\", \"fds\" or \"stdin\"",
        ),
        (
            handoff == Handoff::Proxy && upstream.is_none(),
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
            settings.allow_from.is_some() && app.has_address(Address::is_unix),
            "allowFrom",
            "allowFrom cannot be enforced on a Unix socket; use socketMode and socketOwner there",
        ),
        (
            ready.is_some() && has_udp,
            "ready",
            "ready cannot hold back datagrams, so it does not go with a UDP address",
        ),
        (
            matches!(ready, Some(Ready::Check(Check::Command(_)))) && handoff != Handoff::Proxy,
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
pub fn bad_fallback(apps: &[AppConfig]) -> Option<(usize, String)> {
    let target = |app: &AppConfig| match &app.settings.fallback {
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
                let nearest = nearest(&name, by_name.keys().copied());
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
