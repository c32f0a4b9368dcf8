//! One app from the flags of `zso run` and `zso start`. Each flag goes through its key's
//! parser, as text.

use std::path::Path;

use toml::Spanned;
use toml::de::DeValue;

use super::draft::{Draft, Fleet};
use super::error::{Error, Fault};
use super::keys::KEYS;
use super::value::Value;
use super::{Config, Handoff, command, name};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Flags {
    pub listen: Vec<String>,
    pub idle_timeout: Option<String>,
    pub max_requests: Option<String>,
    pub app_port: Option<String>,
    pub handoff: Option<String>,
    pub graceful: bool,
    /// The words after `--`.
    pub command: Vec<String>,
}

/// `dir` is absolute. It is the app's working directory and gives it its name.
pub fn from_flags(flags: &Flags, dir: &Path) -> Result<Config, Error> {
    let command = match flags.command.as_slice() {
        [word] if !command::is_plain_word(word) => text(word),
        words => list(words),
    };
    let given = [
        ("--listen", "listen", Some(list(&flags.listen))),
        (
            "--idle-timeout",
            "idleTimeout",
            flags.idle_timeout.as_deref().map(text),
        ),
        (
            "--max-requests",
            "maxRequests",
            flags.max_requests.as_deref().map(text),
        ),
        ("--app-port", "appPort", flags.app_port.as_deref().map(text)),
        ("--handoff", "handoff", flags.handoff.as_deref().map(text)),
        (
            "--graceful",
            "graceful",
            flags.graceful.then(|| text("true")),
        ),
        ("-- COMMAND", "command", Some(command)),
    ];

    let mut draft = Draft::default();
    let mut own = Vec::new();
    for (flag, name, value) in given {
        let Some(value) = value else { continue };
        let key = KEYS
            .iter()
            .find(|key| key.name == name)
            .expect("each flag has a key");
        key.apply(&mut draft, &value)
            .map_err(|fault| fault.in_place(flag))?;
        own.push((key, 0));
    }

    if draft.settings.handoff == Handoff::Proxy {
        let fault = Fault::new("\"proxy\" needs an upstream, which only a zso.toml can give");
        return Err(fault.in_place("--handoff"));
    }
    // What can still be wrong is the addresses: two that clash, or none that suits a flag.
    let mut fleet = Fleet::default();
    fleet
        .add(name::of_folder(dir).into(), draft, &own, dir)
        .map_err(|fault| fault.in_place("--listen"))?;
    Ok(Config {
        apps: fleet.into_apps(),
        ..Config::default()
    })
}

fn text(text: &str) -> Value<'_> {
    Spanned::new(0..0, DeValue::String(text.into()))
}

fn list(items: &[String]) -> Value<'_> {
    Spanned::new(
        0..0,
        DeValue::Array(items.iter().map(|item| text(item)).collect()),
    )
}
