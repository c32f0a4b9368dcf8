//! Routes as `server` blocks for nginx's `http` block. Nothing is set outside them, where it
//! could clash with the rest of the configuration.

use super::{Route, indented};
use crate::config::{Address, HostName, RouteSettings};

/// A longer name does not fit the default `server_names_hash_bucket_size`.
const LONGEST_HASHED: usize = 46;

pub fn render(settings: &RouteSettings, routes: &[Route<'_>], has_ipv6: bool) -> String {
    let port = settings.port.map_or(80, u16::from);
    let mut head = format!("server {{\n    listen {port};\n");
    if has_ipv6 {
        head += &format!("    listen [::]:{port};\n");
    }
    head += &indented(&settings.directives, "    ");
    let mut text = format!(
        "
# Without a default_server, nginx gives an unknown name to the first server of the port.
{head}    server_name zso.invalid;
    location / {{
        return 404;
    }}
}}
"
    );
    // nginx takes the first pattern that matches, so the wildcards come last.
    for are_wildcards in [false, true] {
        for route in routes {
            let hosts = (route.hosts.iter()).filter(|host| host.starts_with('*') == are_wildcards);
            let names: Vec<_> = hosts.map(server_name).collect();
            if !names.is_empty() {
                text += &server(&head, &names.join(" "), route);
            }
        }
    }
    text
}

/// A wildcard stands for one part of a name, as with Caddy and in a certificate.
fn server_name(host: &HostName) -> String {
    match host.starts_with('*') || host.len() > LONGEST_HASHED {
        true => format!(
            "~^{}$",
            host.as_str().replace('.', r"\.").replace('*', "[^.]+")
        ),
        false => host.to_string(),
    }
}

fn server(head: &str, names: &str, route: &Route<'_>) -> String {
    let Route { app, timeout, .. } = route;
    let access = route.allow_from.map_or(String::new(), |networks| {
        let allowed = networks.iter().map(|it| format!("        allow {it};\n"));
        allowed.collect::<String>() + "        deny all;\n"
    });
    let upstream = match &route.upstream {
        Address::Unix(path) => format!("\"http://unix:{}:\"", path.display()),
        address => format!("http://{address}"),
    };
    format!(
        "
# {app}
{head}    server_name {names};
    set $zso_connection close;
    if ($http_upgrade) {{
        set $zso_connection upgrade;
    }}
    location / {{
{access}        proxy_pass {upstream};
        proxy_http_version 1.1;
        proxy_set_header Connection $zso_connection;
        proxy_set_header Upgrade $http_upgrade;
        proxy_set_header Host $http_host;
        proxy_set_header X-Forwarded-For $remote_addr;
        proxy_set_header X-Forwarded-Host $http_host;
        proxy_set_header X-Forwarded-Proto $scheme;
        proxy_set_header X-Real-IP $remote_addr;
        client_max_body_size 0;
        proxy_request_buffering off;
        proxy_buffering off;
        proxy_connect_timeout {timeout}s;
        proxy_send_timeout {timeout}s;
        proxy_read_timeout {timeout}s;
    }}
}}
"
    )
}
