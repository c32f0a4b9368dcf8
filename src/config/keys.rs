//! The keys of an app, one entry each. Reading a file or a flag, the messages about a bad
//! value and `zso status APP` all work from this table.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::time::Duration;

use super::app::{Address, App, Handoff};
use super::draft::Draft;
use super::error::Fault;
use super::value::{self, Value};
use super::{command, listen, units};

pub(super) struct Key {
    pub name: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    pub default: Unset,
    /// An app that sets the key itself must meet this, or the key would do nothing.
    pub needs: Option<Need>,
    set: fn(&mut Draft, &Value) -> Result<(), Fault>,
    /// `None` leaves the key out of the description.
    show: fn(&App) -> Option<String>,
}

/// What holds for an app that does not set a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unset {
    /// Each app must set it, and `[defaults]` cannot.
    Required,
    /// The same as setting this text.
    Is(&'static str),
    /// Something that no value spells, in words.
    Means(&'static str),
}

pub(super) struct Need {
    pub what: &'static str,
    pub is_met: fn(&App) -> bool,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Command,
    Addresses,
    Path,
    Variables,
    Choice(fn() -> Vec<&'static str>),
    Port,
    Count,
    Mode,
    Duration,
    Signal,
    Size,
}

impl Kind {
    fn forms(self) -> String {
        match self {
            Kind::Command => r#"a shell line such as "node server.js", or a list of arguments"#,
            Kind::Addresses => {
                r#"8080, "0.0.0.0:80", "[::1]:80" or "unix:app.sock", or a list or table of these"#
            }
            Kind::Path => "a path",
            Kind::Variables => r#"a table such as { NODE_ENV = "production" }"#,
            Kind::Choice(words) => return format!("one of {}", words().join(", ")),
            Kind::Port => "a port from 1 to 65535",
            Kind::Count => "a whole number",
            Kind::Mode => r#"octal digits such as "0600""#,
            Kind::Duration => r#"seconds, or text such as "90s" or "5 min""#,
            Kind::Signal => r#"a signal's name, such as "INT" or "SIGQUIT""#,
            Kind::Size => r#"bytes, or text such as "512kB" or "1GiB""#,
        }
        .to_owned()
    }
}

const HANDOFFS: &[(&str, Handoff)] = &[("auto", Handoff::Auto), ("fds", Handoff::Fds)];

pub(super) const TCP: Need = Need {
    what: "a TCP address",
    is_met: |app| {
        app.listen
            .iter()
            .any(|listen| matches!(listen.address, Address::Tcp(_)))
    },
};

const UNIX: Need = Need {
    what: "a Unix socket",
    is_met: |app| {
        app.listen
            .iter()
            .any(|listen| matches!(listen.address, Address::Unix(_)))
    },
};

/// The entry for a duration of `Lifecycle` that 0 turns off.
macro_rules! timeout {
    ($name:literal, $field:ident, $default:literal, $help:literal) => {
        Key {
            name: $name,
            kind: Kind::Duration,
            help: $help,
            default: Unset::Is($default),
            needs: None,
            set: |app, value| time_limit(value).map(|limit| app.settings.lifecycle.$field = limit),
            show: |app| or_off(app.settings.lifecycle.$field.map(units::exact_duration)),
        }
    };
}

pub(super) static KEYS: &[Key] = &[
    Key {
        name: "command",
        kind: Kind::Command,
        help: "What to run when a client connects.",
        default: Unset::Required,
        needs: None,
        set: |app, value| command::parse(value).map(|command| app.command = Some(command)),
        show: |app| Some(app.command.to_string()),
    },
    Key {
        name: "listen",
        kind: Kind::Addresses,
        help: "Where clients connect.",
        default: Unset::Required,
        needs: None,
        set: |app, value| listen::parse(value).map(|listen| app.listen = listen),
        show: |app| {
            list(app.listen.iter().map(|listen| match &listen.name {
                Some(name) => format!("{name} = {}", listen.address),
                None => listen.address.to_string(),
            }))
        },
    },
    Key {
        name: "dir",
        kind: Kind::Path,
        help: "The app's working directory.",
        default: Unset::Means("the file's folder"),
        needs: None,
        set: |app, value| value::path(&value::text(value)?).map(|dir| app.settings.dir = dir),
        show: |app| Some(app.settings.dir.display().to_string()),
    },
    Key {
        name: "env",
        kind: Kind::Variables,
        help: "Variables to add to the app's environment.",
        default: Unset::Means("none"),
        needs: None,
        set: |app, value| value::variables(value).map(|env| app.add_env(env)),
        // Values are often secrets.
        show: |app| list(app.settings.env.iter().map(|(name, _)| name.clone())),
    },
    Key {
        name: "envFile",
        kind: Kind::Path,
        help: "A file of NAME=value lines, read at each start.",
        default: Unset::Means("none"),
        needs: None,
        set: |app, value| {
            app.settings.env_file = match &*value::text(value)? {
                "" => None,
                path => Some(value::path(path)?),
            };
            Ok(())
        },
        show: |app| Some(app.settings.env_file.as_ref()?.display().to_string()),
    },
    Key {
        name: "handoff",
        kind: Kind::Choice(|| words(HANDOFFS)),
        help: "How the app gets its sockets.",
        default: Unset::Is("auto"),
        needs: None,
        set: |app, value| {
            value::choice(value, HANDOFFS).map(|handoff| app.settings.handoff = handoff)
        },
        show: |app| word_for(HANDOFFS, app.settings.handoff),
    },
    Key {
        name: "appPort",
        kind: Kind::Port,
        help: "The port that the app binds, if it is not that of its first TCP address.",
        default: Unset::Means("the port of listen"),
        needs: Some(TCP),
        set: |app, value| port(value).map(|port| app.settings.app_port = Some(port)),
        show: |app| Some(app.settings.app_port?.to_string()),
    },
    Key {
        name: "backlog",
        kind: Kind::Count,
        help: "How many clients may wait in a socket's queue.",
        default: Unset::Means("the kernel's maximum"),
        needs: None,
        set: |app, value| {
            count(value, i32::MAX as u64).map(|n| app.settings.backlog = NonZeroU32::new(n as u32))
        },
        show: |app| Some(app.settings.backlog?.to_string()),
    },
    Key {
        name: "socketMode",
        kind: Kind::Mode,
        help: "The permissions of the app's Unix sockets.",
        default: Unset::Is("0660"),
        needs: Some(UNIX),
        set: |app, value| value::mode(value).map(|mode| app.settings.socket_mode = mode),
        show: |app| Some(format!("{:04o}", app.settings.socket_mode)),
    },
    timeout!(
        "idleTimeout",
        idle_timeout,
        "off",
        "Stop the app once it has had no connection for this long."
    ),
    Key {
        name: "maxRequests",
        kind: Kind::Count,
        help: "Recycle an instance once it has had this many connections.",
        default: Unset::Is("off"),
        needs: None,
        set: |app, value| {
            count(value, u64::MAX).map(|n| app.settings.lifecycle.max_requests = NonZeroU64::new(n))
        },
        show: |app| or_off(app.settings.lifecycle.max_requests.map(|n| n.to_string())),
    },
    timeout!(
        "startTimeout",
        start_timeout,
        "60",
        "How long a new instance has to accept its first connection."
    ),
    timeout!(
        "drainTimeout",
        drain_timeout,
        "30",
        "How long open connections can delay the stop signal."
    ),
    timeout!(
        "drainQuiet",
        drain_quiet,
        "5",
        "How long an answered, silent connection can hold up a drain that somebody waits for."
    ),
    Key {
        name: "stopSignal",
        kind: Kind::Signal,
        help: "The signal that asks every process of an instance to exit.",
        default: Unset::Is("TERM"),
        needs: None,
        set: |app, value| value::stop_signal(value).map(|signal| app.settings.stop_signal = signal),
        show: |app| Some(value::signal_name(app.settings.stop_signal).to_owned()),
    },
    timeout!(
        "stopTimeout",
        stop_timeout,
        "90",
        "How long after the stop signal KILL follows."
    ),
    Key {
        name: "logSize",
        kind: Kind::Size,
        help: "The size at which the app's log is rotated.",
        default: Unset::Is("10MB"),
        needs: None,
        set: |app, value| {
            value::limit(value, units::size)
                .map(|size| app.settings.log_size = size.and_then(NonZeroU64::new))
        },
        show: |app| {
            or_off(
                app.settings
                    .log_size
                    .map(|size| units::exact_size(size.get())),
            )
        },
    },
];

impl Key {
    pub fn apply(&self, draft: &mut Draft, value: &Value) -> Result<(), Fault> {
        (self.set)(draft, value).map_err(|fault| fault.at(value.span().start).hint(self.usage()))
    }

    pub fn usage(&self) -> String {
        let forms = self.kind.forms();
        match self.default {
            Unset::Required => format!("{} Give {forms}.", self.help),
            Unset::Is(default) | Unset::Means(default) => {
                format!("Give {forms}. The default is {default}.")
            }
        }
    }

    /// What `app` lacks for this key to have an effect.
    pub fn unmet_need(&self, app: &App) -> Option<&'static str> {
        self.needs
            .as_ref()
            .filter(|need| !(need.is_met)(app))
            .map(|need| need.what)
    }
}

impl App {
    /// The settings in force, in the words of zso.toml. Of `env`, only the names.
    pub fn describe(&self) -> Vec<(String, String)> {
        KEYS.iter()
            .filter(|key| key.unmet_need(self).is_none())
            .filter_map(|key| Some((key.name.to_owned(), (key.show)(self)?)))
            .collect()
    }
}

fn time_limit(value: &Value) -> Result<Option<Duration>, Fault> {
    Ok(value::limit(value, units::duration)?.filter(|limit| !limit.is_zero()))
}

/// 0 where the limit is off.
fn count(value: &Value, max: u64) -> Result<u64, Fault> {
    Ok(value::limit(value, |text| units::whole(text, max))?.unwrap_or(0))
}

fn port(value: &Value) -> Result<NonZeroU16, Fault> {
    let port = units::whole(&value::text(value)?, u16::MAX.into())?;
    NonZeroU16::new(port as u16).ok_or_else(|| Fault::new("0 is not a port that zso can recognize"))
}

fn or_off(limit: Option<String>) -> Option<String> {
    limit.or_else(|| Some("off".to_owned()))
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    let items: Vec<_> = items.collect();
    (!items.is_empty()).then(|| items.join(", "))
}

fn words<T>(choices: &[(&'static str, T)]) -> Vec<&'static str> {
    choices.iter().map(|&(word, _)| word).collect()
}

fn word_for<T: PartialEq>(choices: &[(&str, T)], chosen: T) -> Option<String> {
    choices
        .iter()
        .find(|(_, choice)| *choice == chosen)
        .map(|&(word, _)| word.to_owned())
}
