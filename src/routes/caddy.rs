//! Routes as sites of a Caddyfile. Caddy by itself passes on WebSockets, streams, uploads and the
//! `X-Forwarded` headers, and waits for a reply without a limit.

use super::{Route, indented};
use crate::config::{Address, RouteSettings};

pub fn render(settings: &RouteSettings, routes: &[Route<'_>]) -> String {
    routes.iter().map(|route| site(settings, route)).collect()
}

fn site(settings: &RouteSettings, route: &Route<'_>) -> String {
    let Route { app, timeout, .. } = route;
    let addresses = route.hosts.iter().map(|host| match settings.port {
        Some(port) => format!("http://{host}:{port}"),
        // With no scheme, Caddy would take a name such as "import" for its own word.
        None => format!("https://{host}"),
    });
    let addresses = addresses.collect::<Vec<_>>().join(", ");
    let directives = indented(&settings.directives, "\t");
    let access = route.allow_from.map_or(String::new(), |networks| {
        let networks: String = networks.iter().map(|it| format!(" {it}")).collect();
        format!("\t@strangers not remote_ip{networks}\n\trespond @strangers 403\n")
    });
    let upstream = match &route.upstream {
        Address::Unix(path) => format!("\"unix/{}\"", path.display()),
        address => address.to_string(),
    };
    format!(
        "
# {app}
{addresses} {{
{directives}{access}\treverse_proxy {upstream} {{
\t\theader_up X-Real-IP {{remote_host}}
\t\ttransport http {{
\t\t\tkeepalive off
\t\t\tdial_timeout {timeout}s
\t\t}}
\t}}
}}
"
    )
}
