//! One app from the flags of `zso run` and `zso start`. Each flag goes through its key's
//! parser, as text.

use std::path::Path;

use toml::Spanned;
use toml::de::DeValue;

use super::app_list::AppList;
use crate::config::error::{Diagnostic, Error};
use crate::config::model::shell::{self, LineType};
use crate::config::model::{Config, Handoff};
use crate::config::parse::name;
use crate::config::parse::value::Value;
use crate::config::schema::keys::{AppBuilder, KEYS};

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "One app with no file")]
pub struct Flags {
    /// Where to listen: 8080 (loopback), 0.0.0.0:80, [::]:80 or unix:app.sock; may be repeated
    #[arg(long, value_name = "ADDR", requires = "command")]
    pub listen: Vec<String>,

    /// Stop the app this long after its last connection closed, such as 60 or 5min
    #[arg(long, value_name = "TIME", requires = "listen")]
    #[arg(allow_negative_numbers = true)]
    pub idle_timeout: Option<String>,

    /// Move the app's memory to disk this long after its last connection closed
    #[arg(long, value_name = "TIME", requires = "listen")]
    #[arg(allow_negative_numbers = true)]
    pub hibernate_after: Option<String>,

    /// Replace the app after this many connections
    #[arg(long, value_name = "N", requires = "listen")]
    #[arg(allow_negative_numbers = true)]
    pub max_requests: Option<String>,

    /// The port that the app binds, if it is not the one in --listen
    #[arg(long, value_name = "PORT", requires = "listen")]
    pub app_port: Option<String>,

    /// How the app gets its sockets: auto (the default), fds, stdin or connection
    #[arg(long, value_name = "KIND", requires = "listen")]
    pub handoff: Option<String>,

    /// The app finishes its own requests on TERM, so zso need not wait for its connections
    #[arg(long, requires = "listen")]
    pub graceful: bool,

    /// The server and its arguments
    #[arg(last = true, requires = "listen")]
    pub command: Vec<String>,
}

/// `dir` is absolute. It is the app's working directory and gives it its name.
pub fn from_flags<'a>(flags: &'a Flags, dir: &Path) -> Result<Config, Error> {
    let command = match flags.command.as_slice() {
        [word] if !is_plain_word(word) => text(word),
        words => list(words),
    };
    let optional = |flag: &'a Option<String>| flag.as_deref().map(text);
    let graceful = flags.graceful.then(|| text("true"));
    let given = [
        ("--listen", "listen", Some(list(&flags.listen))),
        (
            "--idle-timeout",
            "idleTimeout",
            optional(&flags.idle_timeout),
        ),
        (
            "--hibernate-after",
            "hibernateAfter",
            optional(&flags.hibernate_after),
        ),
        (
            "--max-requests",
            "maxRequests",
            optional(&flags.max_requests),
        ),
        ("--app-port", "appPort", optional(&flags.app_port)),
        ("--handoff", "handoff", optional(&flags.handoff)),
        ("--graceful", "graceful", graceful),
        ("-- COMMAND", "command", Some(command)),
    ];

    let mut builder = AppBuilder::default();
    let mut own = Vec::new();
    for (flag, name, value) in given {
        let Some(value) = value else { continue };
        let key = KEYS
            .iter()
            .find(|key| key.name == name)
            .expect("each flag has a key");
        key.apply(&mut builder, &value)
            .map_err(|error| error.in_place(flag))?;
        own.push((key, 0));
    }

    if builder.settings.handoff == Handoff::Proxy {
        let error = Diagnostic::new("\"proxy\" needs an upstream, which only a zso.toml can give");
        return Err(error.in_place("--handoff"));
    }
    // What can still be wrong is the addresses: two that clash, or none that suits a flag.
    let mut app_list = AppList::default();
    app_list
        .add(name::name_from_path(dir).into(), builder, &own, dir)
        .map_err(|error| error.in_place("--listen"))?;
    Ok(Config {
        apps: app_list.into_apps(),
        ..Config::default()
    })
}

fn text(text: &str) -> Value<'_> {
    Spanned::new(0..0, DeValue::String(text.into()))
}

fn list(items: &[String]) -> Value<'_> {
    let items = items.iter().map(|item| text(item));
    Spanned::new(0..0, DeValue::Array(items.collect()))
}

/// Whether a shell would take `word` as a program's name and nothing else.
fn is_plain_word(word: &str) -> bool {
    matches!(shell::classify(word), LineType::Plain(words) if words == [word])
}
