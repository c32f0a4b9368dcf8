//! `zso init`: writes a zso.toml for the project in a folder. It runs none of the project's
//! code, never replaces a file, and leaves none that zso would refuse.

mod compose;
mod graceful;
mod node;
mod port;
mod project;
mod python;
mod render;
mod server;
mod source;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZeroU16;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::Args;

use super::{Error, Result, output, target};
use crate::config::{self, Address, Config};
use crate::state::text;
use port::DetectedPort;
use server::Server;

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

#[derive(Debug, Args)]
pub struct Arguments {
    /// Where to listen [default: the app's usual port on loopback, or the next free one]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,

    /// Serve the Compose file, through this published port [default: its web server's]
    #[arg(long, value_name = "PORT", conflicts_with = "command")]
    compose: Option<Option<NonZeroU16>>,

    /// The server and its arguments [default: found from the project's files]
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn execute(file: Option<&Path>, arguments: Arguments) -> Result {
    let Arguments {
        listen,
        compose,
        command,
    } = arguments;
    let path = destination(file)?;
    let dir = path.parent().unwrap_or(&path);
    if path.symlink_metadata().is_ok() {
        return Err(exists(&path));
    }
    let server = if let Some(port) = compose {
        compose::through(port.map(NonZeroU16::get), dir)?
    } else if command.is_empty() {
        project::detect(dir)?
    } else {
        let given = as_flags("0", command, dir)?;
        Server::new("the command line", given.apps[0].command.to_string())
    };
    let port = match server.stack {
        Some(_) => DetectedPort::Variable,
        None => port::of(&server.command, dir),
    };
    let listen = listen.unwrap_or_else(|| free_port(&port, &server).to_string());
    let app = as_flags(&listen, vec!["true".into()], dir)?.apps.remove(0);

    create(&path, &render::file(&app, &listen, &server, &port))?;
    let config = config::load(&path).map_err(|error| {
        let _ = fs::remove_file(&path);
        let origin = &server.origin;
        Error::Usage(format!("cannot use the command of {origin}: {error}"))
    })?;
    output::result(&summary(&path, file.is_some(), &server, &config))?;
    server.warnings.iter().for_each(output::warning);
    config::verify(&config).iter().for_each(output::warning);
    Ok(())
}

fn destination(named: Option<&Path>) -> Result<PathBuf> {
    let Some(named) = named else {
        return Ok(target::working_directory()?.join(target::FILE_NAME));
    };
    let path = path::absolute(named).context("cannot use --config")?;
    Ok(if path.is_dir() {
        path.join(target::FILE_NAME)
    } else {
        path
    })
}

/// Checks an address and a command as `zso run` would, and names the app.
fn as_flags(listen: &str, command: Vec<String>, dir: &Path) -> Result<Config> {
    let flags = config::Flags {
        listen: vec![listen.to_owned()],
        command,
        ..Default::default()
    };
    Ok(config::from_flags(&flags, dir)?)
}

fn free_port(port: &DetectedPort, server: &Server) -> u16 {
    let wanted = match *port {
        DetectedPort::Fixed { number, .. } if number >= FIRST_UNPRIVILEGED_PORT => number,
        _ => server.usual_port,
    };
    let taken = server.stack.as_ref().map_or(&[][..], |stack| &stack.taken);
    (wanted..=u16::MAX)
        .filter(|port| !taken.contains(port))
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .unwrap_or(wanted)
}

fn create(path: &Path, content: &str) -> Result {
    let failed = |error| anyhow!("cannot write {}: {error}", path.display()).into();
    let mut options = File::options();
    match options.write(true).create_new(true).mode(0o644).open(path) {
        Ok(mut file) => file.write_all(content.as_bytes()).map_err(|error| {
            let _ = fs::remove_file(path);
            failed(error)
        }),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(exists(path)),
        Err(error) => Err(failed(error)),
    }
}

fn exists(path: &Path) -> Error {
    let way_out = "`zso start` serves it; to begin again, move it away first";
    anyhow!(
        "{} exists, and is left as it is\n  {way_out}",
        path.display()
    )
    .into()
}

fn summary(path: &Path, is_named: bool, server: &Server, config: &Config) -> String {
    let app = &config.apps[0];
    let address = &app.listen[0].address;
    let quoted = |path: &Path| server::word(&path.to_string_lossy());
    let flag = if is_named {
        format!(" -c {}", quoted(path))
    } else {
        String::new()
    };
    let mut lines = vec![
        format!("wrote {} from {}", path.display(), server.origin),
        format!("  {}  {address}  {}", app.name, app.command),
        String::new(),
        "Next:".to_owned(),
    ];
    lines.extend(server.prepare.iter().map(|step| format!("  {step}")));
    lines.push(format!("  zso start{flag}"));
    let is_http = (server.stack.as_ref()).is_none_or(|stack| {
        stack
            .url
            .as_ref()
            .is_some_and(|url| url.starts_with("http:"))
    });
    lines.extend(match address {
        _ if !is_http => None,
        Address::Tcp(tcp) if tcp.port() != 0 => Some(format!("  curl http://{tcp}/")),
        Address::Unix(path) => Some(format!(
            "  curl --unix-socket {} http://localhost/",
            quoted(path)
        )),
        _ => None,
    });
    lines.push(format!("  zso status{flag}"));
    lines.iter().map(|line| text::plain(line) + "\n").collect()
}
