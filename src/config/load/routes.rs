//! Checks `hosts` and `[routes]`, so that every route can be written and leads to one app.

use std::collections::HashMap;
use std::path::Path;

use crate::config::error::Diagnostic;
use crate::config::model::{Address, AppConfig, AppName, HostName, RouteSettings, reachable};
use crate::config::schema::sections::RoutesTable;

/// Of the path in a socket address.
const MAX_SOCKET_PATH: usize = 107;
/// Caddy or nginx gives these a meaning even between quotes.
const NOT_IN_PATHS: &str = "\"\\${}:|";

/// The host names of the apps read so far.
#[derive(Default)]
pub struct HostTable(HashMap<HostName, AppName>);

impl HostTable {
    pub fn add(&mut self, app: &AppName, host: &HostName) -> Result<(), Diagnostic> {
        let cause = match self.0.insert(host.clone(), app.clone()) {
            None => return Ok(()),
            Some(other) if other == *app => format!("app \"{app}\" lists the host {host} twice"),
            Some(other) => format!("apps \"{other}\" and \"{app}\" both have the host {host}"),
        };
        Err(Diagnostic::new(cause).hint("a host name leads to one app"))
    }
}

/// Why a web server on this machine could not reach an app that has `hosts`.
pub fn why_unreachable(app: &AppConfig) -> Option<String> {
    let Some(index) = app.routed_address() else {
        return (!app.hosts.is_empty()).then(|| "hosts needs a TCP or Unix address".to_owned());
    };
    match &app.listen[index].address {
        Address::Tcp(address) | Address::Udp(address) => {
            let source = reachable(*address).ip();
            (!app.settings.allows(source)).then(|| {
                format!("allowFrom keeps out {source}, from which the web server connects; add it")
            })
        }
        Address::Unix(path) => {
            let is_plain = |c: char| !c.is_control() && !NOT_IN_PATHS.contains(c);
            let is_usable =
                |path: &str| path.len() <= MAX_SOCKET_PATH && path.chars().all(is_plain);
            (!path.to_str().is_some_and(is_usable)).then(|| {
                format!(
                    "a web server cannot be given the socket {path:?}; its path may have \
                     {MAX_SOCKET_PATH} bytes, and none of {NOT_IN_PATHS}"
                )
            })
        }
    }
}

/// `main` is the file that may have the table, and `base` is where its paths start.
pub fn check_routes(
    table: RoutesTable,
    apps: &[AppConfig],
    main: &Path,
    base: &Path,
) -> Result<Option<RouteSettings>, Diagnostic> {
    let Some(offset) = table.offset else {
        return Ok(None);
    };
    let error = |cause: &str, hint: &str| Diagnostic::new(cause).hint(hint).at(offset);
    let Some(format) = table.format else {
        return Err(error("[routes] has no \"format\"", "give caddy or nginx"));
    };
    let Some(file) = table.file else {
        let hint = "give the path that the web server will import or include";
        return Err(error("[routes] has no \"file\"", hint));
    };
    let file = super::app_list::resolve(base, &file);
    if (file.canonicalize().ok()).is_some_and(|file| main.canonicalize().ok() == Some(file)) {
        let hint = "zso replaces that file, so give it one of its own";
        return Err(error("file in [routes] is this very file", hint));
    }
    let port_of = |app: &AppConfig| app.listen[app.routed_address()?].address.port();
    if let Some(port) = table.port
        && let Some(app) = apps.iter().find(|app| port_of(app) == Some(port.get()))
    {
        let name = &app.name;
        let cause =
            format!("port in [routes] is {port}, where app \"{name}\" listens for its hosts");
        return Err(error(
            &cause,
            "it is the web server's port, so leave that app's listen out",
        ));
    }
    Ok(Some(RouteSettings {
        format,
        file,
        port: table.port,
        directives: table.directives,
        on_change: table.on_change,
    }))
}
