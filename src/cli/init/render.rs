//! The text of a new zso.toml. What came from the project is a quoted value or stays on its
//! comment's line.

use super::graceful;
use super::port::DetectedPort;
use super::server::{Server, Stack};
use crate::config::{Address, AppConfig};

pub fn file(app: &AppConfig, listen: &str, server: &Server, port: &DetectedPort) -> String {
    let is_bare = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    let name = if app.name.bytes().all(is_bare) {
        app.name.to_string()
    } else {
        quoted(&app.name)
    };
    let mut lines = vec![
        comment("After an edit, `zso check` finds mistakes and `zso reload` applies it."),
        format!("[apps.{name}]"),
    ];
    lines.extend(server.notes.iter().map(|note| comment(note)));
    lines.push(format!("command = {}", quoted(&server.command)));
    if let Some(file) = server.env_file {
        lines.push(format!("envFile = {}", quoted(file)));
    }
    match listen.parse::<u16>() {
        Ok(number) => lines.extend([
            comment(&format!(
                "For this machine alone; \"0.0.0.0:{number}\" opens it to others."
            )),
            format!("listen = {number}"),
        ]),
        Err(_) => lines.push(format!("listen = {}", quoted(listen))),
    }
    if let Address::Tcp(_) = app.listen[0].address {
        lines.extend(app_port(port));
    }
    if let Some(path) = server.ready_path {
        lines.push(comment(
            "Until this answers, the server shows a loading page with status 503.",
        ));
        lines.push(format!("ready.http = {}", quoted(path)));
    }
    lines.extend(server.stack.iter().flat_map(proxy));
    if let Some(name) = graceful::server(&server.command) {
        lines.push(comment(&format!(
            "{name} finishes its requests on TERM, so zso need not wait for its connections."
        )));
        lines.push("graceful = true".into());
    }
    if let Some(reason) = server.slow_start {
        lines.push(comment(reason));
        lines.push("startTimeout = \"10min\"".into());
    }
    lines.push(comment(
        "Seconds without a connection until the app is stopped. The next client wakes it.",
    ));
    lines.push("idleTimeout = 300".into());
    lines.join("\n") + "\n"
}

fn proxy(stack: &Stack) -> Vec<String> {
    let mut lines = vec![
        format!("stopCommand = {}", quoted(&stack.stop_command)),
        comment("zso relays its clients to the port that the container publishes."),
        "handoff = \"proxy\"".into(),
        format!("upstream = \"{}\"", stack.upstream),
        comment("That port accepts connections before the server in the container does."),
    ];
    // Unlike with `ready.http`, a 404 or a 401 will do. A gateway's error or no answer will not.
    let curl = "curl -gks --noproxy '*' -o /dev/null -w '%{http_code}'";
    let asks = |url| format!("{curl} {url} | grep -qvE '000|50[234]'");
    lines.push(match &stack.url {
        Some(url) => format!("ready.command = {}", quoted(&asks(url))),
        None => comment("So set ready.command to a command that exits 0 once the server answers."),
    });
    lines
}

fn app_port(port: &DetectedPort) -> Vec<String> {
    match port {
        DetectedPort::Variable => Vec::new(),
        DetectedPort::Fixed { number, source } => vec![
            comment(&format!(
                "The port that the app binds ({source}). It gets zso's socket in its place."
            )),
            format!("appPort = {number}"),
        ],
        DetectedPort::Unknown => vec![comment(
            "If the app ignores $PORT and binds another port, set appPort to that one.",
        )],
    }
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn comment(text: &str) -> String {
    format!("# {}", text.replace(char::is_control, " "))
}
