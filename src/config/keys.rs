//! The keys of an app, one entry each. Reading a file or a flag, the messages about a bad
//! value and `zso status APP` all work from this table.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::sync::Arc;

use self::Unset::{Is, Means};
use super::account::{self, SocketOwner};
use super::app::App;
use super::draft::Draft;
use super::error::Fault;
use super::kind::Kind;
use super::needs::{self, Need};
use super::settings::{DrainQuiet, Handoff, Priority, Settings};
use super::tables::{self, about};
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
    /// Undoes a key whose need is not met.
    pub clear: fn(&mut Settings),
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

const HANDOFFS: &[(&str, Handoff)] = &[
    ("auto", Handoff::Auto),
    ("fds", Handoff::Fds),
    ("stdin", Handoff::Stdin),
    ("connection", Handoff::Connection),
    ("proxy", Handoff::Proxy),
];

const PRIORITIES: &[(&str, Priority)] = &[
    ("low", Priority::Low),
    ("normal", Priority::Normal),
    ("high", Priority::High),
];

/// The entry for a key that is one field of `Settings`.
macro_rules! key {
    ($name:literal, $field:ident, $kind:expr, $default:expr, $needs:expr, $help:literal, $parse:expr, $show:expr) => {
        Key {
            name: $name,
            kind: $kind,
            help: $help,
            default: $default,
            needs: $needs,
            set: |app, value| $parse(value).map(|parsed| app.settings.$field = parsed),
            clear: |settings| settings.$field = Settings::default().$field,
            show: |app| Some(&app.settings.$field).and_then($show),
        }
    };
}

/// The entry for a duration that 0 turns off.
macro_rules! timeout {
    ($name:literal, $field:ident, $default:literal, $needs:expr, $help:literal) => {
        key!(
            $name,
            $field,
            Kind::Duration,
            Is($default),
            $needs,
            $help,
            value::time_limit,
            |time| { or_off(time.map(units::exact_duration)) }
        )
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
        clear: |_| {},
        show: |app| Some(app.command.to_string()),
    },
    Key {
        name: "listen",
        kind: Kind::Addresses,
        help: "Where clients connect.",
        default: Unset::Required,
        needs: None,
        set: |app, value| listen::parse(value).map(|listen| app.listen = listen),
        clear: |_| {},
        show: |app| {
            list(app.listen.iter().map(|listen| match &listen.name {
                Some(name) => format!("{name} = {}", listen.address),
                None => listen.address.to_string(),
            }))
        },
    },
    key! { "program", program, Kind::Path, Means("the command's first word"), Some(needs::ARGV),
    "The file to execute, where the command's first word is only the name that it is given.",
    optional_text, shown },
    Key {
        name: "dir",
        kind: Kind::Path,
        help: "The app's working directory.",
        default: Means("the file's folder"),
        needs: None,
        set: |app, value| value::path(&value::text(value)?).map(|dir| app.home.dir = dir),
        clear: |_| {},
        show: |app| Some(app.home.dir.display().to_string()),
    },
    Key {
        name: "env",
        kind: Kind::Variables,
        help: "Variables to add to the app's environment.",
        default: Means("none"),
        needs: None,
        set: |app, value| value::variables(value).map(|env| app.add_env(env)),
        clear: |_| {},
        // Values are often secrets.
        show: |app| list(app.home.env.iter().map(|(name, _)| name.clone())),
    },
    Key {
        name: "envFile",
        kind: Kind::Path,
        help: "A file of NAME=value lines, read at each start.",
        default: Means("none"),
        needs: None,
        set: |app, value| {
            let path = optional_text(value)?.as_deref().map(value::path);
            path.transpose().map(|path| app.home.env_file = path)
        },
        clear: |_| {},
        show: |app| Some(app.home.env_file.as_ref()?.display().to_string()),
    },
    key! { "user", user, Kind::Text("a user's name or number"), Means("zso's own"), None,
    "The user that the app, its hooks and its checks run as.",
    |value| account::name(&value::text(value)?), shown },
    key! { "group", group, Kind::Text("a group's name or number"), Means("the user's own"), None,
    "The group that they run as.",
    |value| account::name(&value::text(value)?), shown },
    key! { "handoff", handoff, Kind::Choice(|| words(HANDOFFS)), Is("auto"), None,
    "How the app gets its sockets.",
    |value| value::choice(value, HANDOFFS), |&handoff| word_for(HANDOFFS, handoff) },
    key! { "appPort", app_port, Kind::Port, Means("the port of listen"), Some(needs::PORT),
    "The port that the app binds, if it is not the first one in listen.",
    |value| port(value).map(Some), shown },
    key! { "upstream", upstream, Kind::Address, Means("none"), Some(needs::PROXY),
    "Where the app listens under handoff = \"proxy\".",
    |value| listen::upstream(value).map(Some), shown },
    key! { "allowFrom", allow_from, Kind::Networks, Means("everyone"), None,
    "The addresses and ranges that may connect.",
    listen::networks, |networks| list(networks.iter().flatten().map(ToString::to_string)) },
    key! { "backlog", backlog, Kind::Count, Means("the kernel's maximum"), Some(needs::STREAM),
    "How many clients may wait in a socket's queue.",
    small_count, shown },
    key! { "socketMode", socket_mode, Kind::Mode, Is("0660"), Some(needs::UNIX),
    "The permissions of the app's Unix sockets.",
    value::mode, |mode| Some(format!("{mode:04o}")) },
    key! { "socketOwner", socket_owner, Kind::Text(r#""user", "user:group" or ":group""#), Means("the app's user"), Some(needs::UNIX),
    "The owner of the app's Unix sockets.",
    |value| SocketOwner::parse(&value::text(value)?), |owner| Some(owner.to_string()).filter(|owner| !owner.is_empty()) },
    key! { "ready", ready, Kind::Table(r#"{ log = "Ready" }"#, || about(tables::READY)), Means("its first accepted connection"), Some(needs::SERVER),
    "The sign that a server which listens early can serve. Clients wait for it.",
    tables::ready, |ready| ready.as_ref().map(tables::show_ready) },
    key! { "keepAwake", keep_awake, Kind::Boolean, Is("false"), Some(needs::SERVER),
    "Start the app with zso, never stop it for idleness, and start it again after an exit.",
    value::boolean, |on| Some(on.to_string()) },
    timeout! { "idleTimeout", idle_timeout, "off", Some(needs::SERVER),
    "Stop the app once it has had no connection for this long." },
    timeout! { "quietTimeout", quiet_timeout, "off", Some(needs::TCP_SERVER),
    "A TCP connection that has moved no byte for this long does not keep the app awake." },
    key! { "busy", busy, Kind::Command, Means("none"), Some(needs::SERVER),
    "While this exits 0 the app has work of its own, and automatic stops and freezes wait.",
    command::optional, shown },
    timeout! { "freezeAfter", freeze_after, "off", Some(needs::OWN_SERVER),
    "Suspend the app once it has had no connection for this long." },
    key! { "maxRequests", max_requests, Kind::Count, Is("off"), Some(needs::SERVER),
    "Recycle an instance once it has had this many connections.",
    |value| value::count(value, u64::MAX).map(NonZeroU64::new), |count| or_off(shown(count)) },
    key! { "maxMemory", max_memory, Kind::Size, Is("off"), Some(needs::OWN_SERVER),
    "Recycle an instance once its processes use this much memory.",
    tables::size_limit, size },
    timeout! { "maxAge", max_age, "off", Some(needs::SERVER),
    "Recycle an instance at this age." },
    key! { "maxConnections", max_connections, Kind::Count, Is("256"), Some(needs::ACCEPTS),
    "How many connections are served at once. Further clients wait.",
    small_count, |count| or_off(shown(count)) },
    timeout! { "startTimeout", start_timeout, "60", None,
    "How long a new instance has to become ready." },
    key! { "graceful", graceful, Kind::Boolean, Is("false"), None,
    "The app finishes its own requests on stopSignal, so zso need not wait for its connections.",
    value::boolean, |on| Some(on.to_string()) },
    timeout! { "drainTimeout", drain_timeout, "30", None,
    "How long an open connection can delay the stop signal." },
    Key {
        name: "drainQuiet",
        kind: Kind::Duration,
        help: "How long an answered connection must be silent to count as finished in a drain.",
        default: Means("30, or drainTimeout if that is longer"),
        needs: Some(needs::SERVER),
        set: |app, value| {
            value::time_limit(value).map(|limit| app.settings.drain_quiet = DrainQuiet::Set(limit))
        },
        clear: |settings| settings.drain_quiet = DrainQuiet::Default,
        show: |app| or_off(app.settings.quiet_limit().map(units::exact_duration)),
    },
    key! { "stopSignal", stop_signal, Kind::Signal, Is("TERM"), None,
    "The signal that asks every process of an instance to exit.",
    value::stop_signal, |&signal| Some(value::signal_name(signal).to_owned()) },
    timeout! { "stopTimeout", stop_timeout, "90", None,
    "How long after the stop signal KILL follows." },
    key! { "stopCommand", stop_command, Kind::Command, Means("none"), Some(needs::SERVER),
    "What to run in place of the stop signal.",
    command::optional, shown },
    key! { "overlap", overlap, Kind::Boolean, Is("false"), Some(needs::TWO_COPIES),
    "Start a replacement before the old instance is stopped.",
    value::boolean, |on| Some(on.to_string()) },
    timeout! { "startDelay", start_delay, "off", Some(needs::OVERLAP),
    "How long a replacement gets no clients after it is ready." },
    timeout! { "warmUp", warm_up, "off", Some(needs::SERVER),
    "The time over which a new instance's share of the clients grows to all." },
    key! { "priority", priority, Kind::Choice(|| words(PRIORITIES)), Is("normal"), None,
    "Who gives way under [limits].",
    |value| value::choice(value, PRIORITIES), |&priority| word_for(PRIORITIES, priority) },
    key! { "exclusive", exclusive, Kind::Text(r#"a name such as "gpu""#), Means("none"), None,
    "Apps that share this name take turns.",
    group_name, shown },
    key! { "logSize", log_size, Kind::Size, Is("10MB"), None,
    "The size at which the app's log is rotated.",
    tables::size_limit, size },
    Key {
        name: "breaker",
        kind: Kind::Table("{ failures = 3, cooldown = 5 }", || about(tables::BREAKER)),
        help: "When a failing app is given a rest.",
        default: Means("3 failures and 5 s of cooldown"),
        needs: None,
        set: |app, value| {
            tables::read(value, "breaker", tables::BREAKER, &mut app.settings.breaker)
        },
        clear: |settings| settings.breaker = Default::default(),
        show: |app| Some(tables::show_breaker(&app.settings.breaker)),
    },
    key! { "fallback", fallback, Kind::Table(r#"{ status = 503, body = "Back soon" }"#, || about(tables::FALLBACK)), Means("a plain 503"), Some(needs::STREAM),
    "What a client gets whom no instance will serve.",
    tables::fallback, |fallback| Some(tables::show_fallback(fallback)) },
    key! { "health", health, Kind::Table(r#"{ http = "/healthz" }"#, || about(tables::HEALTH)), Means("none"), Some(needs::SERVER),
    "How a running instance shows that it is alive.",
    tables::health, |health| health.as_ref().map(tables::show_health) },
    Key {
        name: "hooks",
        kind: Kind::Table(r#"{ ready = "./register.sh" }"#, || about(tables::HOOKS)),
        help: "Commands to run as instances come and go.",
        default: Means("none"),
        needs: Some(needs::SERVER),
        set: |app, value| tables::read(value, "hooks", tables::HOOKS, &mut app.settings.hooks),
        clear: |settings| settings.hooks.clear(),
        show: |app| {
            list(
                app.settings
                    .hooks
                    .iter()
                    .map(|(hook, command)| format!("{} = {command}", hook.name())),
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

fn small_count(value: &Value) -> Result<Option<NonZeroU32>, Fault> {
    Ok(NonZeroU32::new(value::count(value, i32::MAX as u64)? as u32))
}

/// An empty text undoes what `[defaults]` has set.
fn optional_text(value: &Value) -> Result<Option<String>, Fault> {
    Ok(Some(value::text(value)?.into_owned()).filter(|text| !text.is_empty()))
}

fn group_name(value: &Value) -> Result<Option<Arc<str>>, Fault> {
    let name = optional_text(value)?.filter(|_| !value::is_off(value));
    name.iter().try_for_each(|name| super::name::check(name))?;
    Ok(name.map(Arc::from))
}

fn shown(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

fn size(limit: &Option<NonZeroU64>) -> Option<String> {
    or_off(limit.map(|size| units::exact_size(size.get())))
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
