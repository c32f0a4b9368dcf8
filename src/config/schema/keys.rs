//! The keys of an app, one entry each. Reading a file or a flag, the messages about a bad
//! value and `zso status APP` all work from this table.

use std::collections::HashSet;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;

use self::KeyDefault::{Described, Literal, PerApp, Required};
use super::field::{ValueType, infos, read_table};
use super::needs;
use super::requirements::{self, Requirement};
use super::tables;
use crate::config::error::Diagnostic;
use crate::config::model::{
    AppConfig, CommandLine, DrainQuiet, ExecContext, Handoff, HostName, Listen, Priority, Settings,
};
use crate::config::parse::value::{self, Value};
use crate::config::parse::{host, listen, name, units};

pub struct AppKey {
    pub name: &'static str,
    pub kind: ValueType,
    pub help: &'static str,
    pub default: KeyDefault,
    /// An app that sets the key itself must meet this, or the key would do nothing.
    pub requires: Option<Requirement>,
    set: fn(&mut AppBuilder, &Value) -> Result<(), Diagnostic>,
    /// Resets the key, for an app that does not meet its requirement.
    pub clear: fn(&mut Settings),
    /// `None` leaves the key out of the description.
    show: fn(&AppConfig) -> Option<String>,
}

/// What applies to an app that does not set a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyDefault {
    /// Each app must set it, and `[defaults]` cannot.
    Required,
    /// It is empty, and `[defaults]` cannot set it.
    PerApp,
    /// The same as setting this text.
    Literal(&'static str),
    /// A default that cannot be written as a value, with its description.
    Described(&'static str),
}

/// An app while its keys are read. Paths are still relative, because `dir` may come later.
#[derive(Clone, Default)]
pub struct AppBuilder {
    pub command: Option<CommandLine>,
    /// With the offset of each in the file.
    pub listen: Vec<(Listen, usize)>,
    pub hosts: Vec<(HostName, usize)>,
    pub home: ExecContext,
    pub settings: Settings,
}

impl AppBuilder {
    /// Adds variables, in place of any of the same name.
    fn add_env(&mut self, env: Vec<(String, String)>) {
        let names: HashSet<&String> = env.iter().map(|(name, _)| name).collect();
        self.home.env.retain(|(name, _)| !names.contains(name));
        self.home.env.extend(env);
    }
}

const PRIORITIES: &[(&str, Priority)] = &[
    ("low", Priority::Low),
    ("normal", Priority::Normal),
    ("high", Priority::High),
];

/// One entry: name, type, default, requirement and help text, and then how to parse and show it.
macro_rules! key {
    // A key that is parsed into one field of `Settings`.
    ($name:literal, $field:ident, $kind:expr, $default:expr, $requires:expr, $help:literal, $parse:expr, $show:expr) => {
        key! { $name, $kind, $default, $requires, $help,
        set: |app, value| $parse(value).map(|parsed| app.settings.$field = parsed),
        clear: |settings| settings.$field = Settings::default().$field,
        show: |app| Some(&app.settings.$field).and_then($show) }
    };
    // A key that every app may set, and so is never cleared.
    ($name:literal, $kind:expr, $default:expr, $help:literal, set: $set:expr, show: $show:expr) => {
        key! { $name, $kind, $default, None, $help, set: $set, clear: |_| {}, show: $show }
    };
    ($name:literal, $kind:expr, $default:expr, $requires:expr, $help:literal, set: $set:expr, clear: $clear:expr, show: $show:expr) => {
        AppKey {
            name: $name,
            kind: $kind,
            help: $help,
            default: $default,
            requires: $requires,
            set: $set,
            clear: $clear,
            show: $show,
        }
    };
}

/// The entry for a duration that 0 turns off.
macro_rules! timeout {
    ($name:literal, $field:ident, $default:literal, $requires:expr, $help:literal) => {
        key! { $name, $field, ValueType::Duration, Literal($default), $requires, $help,
        value::time_limit, |time| or_off(time.map(units::exact_duration)) }
    };
}

pub static KEYS: &[AppKey] = &[
    key! { "command", ValueType::Command, Required, "What to run when a client connects.",
    set: |app, value| value::command(value).map(|command| app.command = Some(command)),
    show: |app| Some(app.command.to_string()) },
    key! { "listen", ValueType::Addresses, Required, "Where clients connect.",
    set: |app, value| listen::parse(value).map(|listen| app.listen = listen),
    show: |app| list(app.listen.iter().map(show_listen)) },
    key! { "hosts", ValueType::Hosts, PerApp, "The host names for [routes]. With them, listen defaults to a free loopback port.",
    set: |app, value| host::names(value).map(|hosts| app.hosts = hosts),
    show: |app| list(app.hosts.iter().map(ToString::to_string)) },
    key! { "program", program, ValueType::Path, Described("the command's first word"), Some(requirements::ARGV),
    "The file to execute, where the command's first word is only the name that it is given.",
    optional_text, shown },
    key! { "dir", ValueType::Path, Described("the file's folder"), "The app's working directory.",
    set: |app, value| value::path(&value::text(value)?).map(|dir| app.home.dir = dir),
    show: |app| Some(app.home.dir.display().to_string()) },
    // Only the names are shown, because values are often secrets.
    key! { "env", ValueType::Variables, Described("none"), "Variables to add to the app's environment.",
    set: |app, value| value::variables(value).map(|env| app.add_env(env)),
    show: |app| list(app.home.env.iter().map(|(name, _)| name.clone())) },
    key! { "envFile", ValueType::Path, Described("none"), "A file of NAME=value lines, read at each start.",
    set: |app, value| optional_path(value).map(|path| app.home.env_file = path),
    show: |app| Some(app.home.env_file.as_ref()?.display().to_string()) },
    key! { "user", user, ValueType::Text("a user's name or number"), Described("zso's own"), None,
    "The user that the app, its hooks and its checks run as.",
    |value| value::account(&value::text(value)?), shown },
    key! { "group", group, ValueType::Text("a group's name or number"), Described("the user's own"), None,
    "The group that they run as.",
    |value| value::account(&value::text(value)?), shown },
    key! { "handoff", handoff, ValueType::Choice(|| words(Handoff::NAMES)), Literal("auto"), None,
    "How the app gets its sockets.",
    |value| value::choice(value, Handoff::NAMES), |&handoff| word_for(Handoff::NAMES, handoff) },
    key! { "appPort", app_port, ValueType::Port, Described("the port of listen"), Some(requirements::PORT),
    "The port that the app binds, if it is not the first one in listen.",
    |value| port(value).map(Some), shown },
    key! { "upstream", upstream, ValueType::Address, Described("none"), Some(requirements::PROXY),
    "Where the app listens under handoff = \"proxy\".",
    |value| listen::upstream(value).map(Some), shown },
    key! { "allowFrom", allow_from, ValueType::Networks, Described("everyone"), None,
    "The addresses and ranges that may connect.",
    listen::networks, |networks| list(networks.iter().flatten().map(ToString::to_string)) },
    key! { "backlog", backlog, ValueType::Count, Described("the kernel's maximum"), Some(requirements::STREAM),
    "How many clients may wait in a socket's queue.",
    small_count, shown },
    key! { "socketMode", socket_mode, ValueType::Mode, Literal("0660"), Some(requirements::UNIX),
    "The permissions of the app's Unix sockets.",
    value::mode, |mode| Some(format!("{mode:04o}")) },
    key! { "socketOwner", socket_owner, ValueType::Text(r#""user", "user:group" or ":group""#), Described("the app's user"), Some(requirements::UNIX),
    "The owner of the app's Unix sockets.",
    value::socket_owner, |owner| Some(owner.to_string()).filter(|owner| !owner.is_empty()) },
    key! { "ready", ready, ValueType::Table(r#"{ log = "Ready" }"#, || infos(tables::READY)), Described("its first accepted connection"), Some(requirements::SERVER),
    "The sign that a server which listens early can serve. Clients wait for it.",
    tables::ready, |ready| ready.as_ref().map(tables::show_ready) },
    key! { "keepAwake", keep_awake, ValueType::Boolean, Literal("false"), Some(requirements::SERVER),
    "Start the app with zso, never stop it for idleness, and start it again after an exit.",
    value::boolean, |on| Some(on.to_string()) },
    key! { "needs", needs, ValueType::Names, Described("none"), None,
    "Apps that wake with this one, stay awake while it is, and stop after it.",
    needs::parse, |names| list(names.iter().map(ToString::to_string)) },
    timeout! { "idleTimeout", idle_timeout, "off", Some(requirements::SERVER),
    "Stop the app once it has had no connection for this long." },
    timeout! { "quietTimeout", quiet_timeout, "off", Some(requirements::TCP_SERVER),
    "A TCP connection that has moved no byte for this long does not keep the app awake." },
    key! { "busy", busy, ValueType::Command, Described("none"), Some(requirements::SERVER),
    "While this exits 0 the app has work of its own, and automatic stops and freezes wait.",
    value::optional_command, shown },
    timeout! { "freezeAfter", freeze_after, "off", Some(requirements::OWN_SERVER),
    "Suspend the app once it has had no connection for this long." },
    timeout! { "hibernateAfter", hibernate_after, "off", Some(requirements::HIBERNATION),
    "Move the app's memory to disk once it has had no connection for this long." },
    key! { "maxRequests", max_requests, ValueType::Count, Literal("off"), Some(requirements::SERVER),
    "Recycle an instance once it has had this many connections.",
    |value| value::count(value, u64::MAX).map(NonZeroU64::new), |count| or_off(shown(count)) },
    key! { "maxMemory", max_memory, ValueType::Size, Literal("off"), Some(requirements::OWN_SERVER),
    "Recycle an instance once its processes use this much memory.",
    value::size_limit, size },
    timeout! { "maxAge", max_age, "off", Some(requirements::SERVER),
    "Recycle an instance at this age." },
    key! { "maxConnections", max_connections, ValueType::Count, Literal("256"), Some(requirements::ACCEPTS),
    "How many connections are served at once. Further clients wait.",
    small_count, |count| or_off(shown(count)) },
    timeout! { "startTimeout", start_timeout, "60", None,
    "How long a new instance has to become ready." },
    key! { "graceful", graceful, ValueType::Boolean, Literal("false"), None,
    "The app finishes its own requests on stopSignal, so zso need not wait for its connections.",
    value::boolean, |on| Some(on.to_string()) },
    timeout! { "drainTimeout", drain_timeout, "30", None,
    "How long an open connection can delay the stop signal." },
    key! { "drainQuiet", ValueType::Duration, Described("30, or drainTimeout if that is longer"), Some(requirements::SERVER),
    "How long an answered connection must be silent to count as finished in a drain.",
    set: |app, value| value::time_limit(value).map(|limit| app.settings.drain_quiet = DrainQuiet::Set(limit)),
    clear: |settings| settings.drain_quiet = DrainQuiet::Default,
    show: |app| or_off(app.settings.quiet_limit().map(units::exact_duration)) },
    key! { "stopSignal", stop_signal, ValueType::Signal, Literal("TERM"), None,
    "The signal that asks every process of an instance to exit.",
    value::stop_signal, |&signal| Some(value::signal_name(signal).to_owned()) },
    timeout! { "stopTimeout", stop_timeout, "90", None,
    "How long after the stop signal KILL follows." },
    key! { "stopCommand", stop_command, ValueType::Command, Described("none"), Some(requirements::SERVER),
    "What to run in place of the stop signal.",
    value::optional_command, shown },
    key! { "overlap", overlap, ValueType::Boolean, Literal("false"), Some(requirements::TWO_COPIES),
    "Start a replacement before the old instance is stopped.",
    value::boolean, |on| Some(on.to_string()) },
    timeout! { "startDelay", start_delay, "off", Some(requirements::OVERLAP),
    "How long a replacement gets no clients after it is ready." },
    timeout! { "warmUp", warm_up, "off", Some(requirements::SERVER),
    "The time over which a new instance's share of the clients grows to all." },
    key! { "priority", priority, ValueType::Choice(|| words(PRIORITIES)), Literal("normal"), None,
    "Who gives way under [limits].",
    |value| value::choice(value, PRIORITIES), |&priority| word_for(PRIORITIES, priority) },
    key! { "exclusive", exclusive, ValueType::Text(r#"a name such as "gpu""#), Described("none"), None,
    "Apps that share this name take turns.",
    group_name, shown },
    key! { "logSize", log_size, ValueType::Size, Literal("10MB"), None,
    "The size at which the app's log is rotated.",
    value::size_limit, size },
    key! { "breaker", ValueType::Table("{ failures = 3, cooldown = 5 }", || infos(tables::BREAKER)), Described("3 failures and 5 s of cooldown"),
    "When a failing app is given a rest.",
    set: |app, value| read_table(value, "breaker", tables::BREAKER, &mut app.settings.breaker),
    show: |app| Some(tables::show_breaker(&app.settings.breaker)) },
    key! { "fallback", fallback, ValueType::Table(r#"{ status = 503, body = "Back soon" }"#, || infos(tables::FALLBACK)), Described("a plain 503"), Some(requirements::STREAM),
    "What a client gets whom no instance will serve.",
    tables::fallback, |fallback| Some(tables::show_fallback(fallback)) },
    key! { "health", health, ValueType::Table(r#"{ http = "/healthz" }"#, || infos(tables::HEALTH)), Described("none"), Some(requirements::SERVER),
    "How a running instance shows that it is alive.",
    tables::health, |health| health.as_ref().map(tables::show_health) },
    key! { "hooks", ValueType::Table(r#"{ ready = "./register.sh" }"#, || infos(tables::HOOKS)), Described("none"), Some(requirements::SERVER),
    "Commands to run as instances come and go.",
    set: |app, value| read_table(value, "hooks", tables::HOOKS, &mut app.settings.hooks),
    clear: |settings| settings.hooks.clear(),
    show: |app| list(app.settings.hooks.iter().map(|(hook, command)| format!("{} = {command}", hook.name()))) },
];

impl AppKey {
    pub fn apply(&self, builder: &mut AppBuilder, value: &Value) -> Result<(), Diagnostic> {
        (self.set)(builder, value).map_err(|error| error.at(value.span().start).hint(self.usage()))
    }

    pub fn is_per_app(&self) -> bool {
        matches!(self.default, Required | PerApp)
    }

    pub fn usage(&self) -> String {
        let forms = self.kind.forms();
        match self.default {
            Required | PerApp => format!("{} Give {forms}.", self.help),
            Literal(default) | Described(default) => {
                format!("Give {forms}. The default is {default}.")
            }
        }
    }

    /// What `app` lacks for this key to have an effect.
    pub fn unmet_requirement(&self, app: &AppConfig) -> Option<&'static str> {
        self.requires
            .as_ref()
            .filter(|need| !(need.is_met)(app))
            .map(|need| need.what)
    }
}

impl AppConfig {
    /// The settings in force, in the words of zso.toml. Of `env`, only the names.
    pub fn describe(&self) -> Vec<(String, String)> {
        KEYS.iter()
            .filter(|key| key.unmet_requirement(self).is_none())
            .filter_map(|key| Some((key.name.to_owned(), (key.show)(self)?)))
            .collect()
    }
}

fn small_count(value: &Value) -> Result<Option<NonZeroU32>, Diagnostic> {
    value::count_limit(value, i32::MAX as u32)
}

/// An empty text undoes what `[defaults]` has set.
fn optional_text(value: &Value) -> Result<Option<String>, Diagnostic> {
    Ok(Some(value::text(value)?.into_owned()).filter(|text| !text.is_empty()))
}

fn optional_path(value: &Value) -> Result<Option<PathBuf>, Diagnostic> {
    let text = optional_text(value)?;
    text.as_deref().map(value::path).transpose()
}

fn show_listen(Listen { name, address }: &Listen) -> String {
    match name {
        Some(name) => format!("{name} = {address}"),
        None => address.to_string(),
    }
}

fn group_name(value: &Value) -> Result<Option<Arc<str>>, Diagnostic> {
    let name = optional_text(value)?.filter(|_| !value::is_off(value));
    name.iter().try_for_each(|name| name::check(name))?;
    Ok(name.map(Arc::from))
}

fn shown(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

fn size(limit: &Option<NonZeroU64>) -> Option<String> {
    or_off(limit.map(|size| units::exact_size(size.get())))
}

pub(super) fn port(value: &Value) -> Result<NonZeroU16, Diagnostic> {
    let port = units::whole(&value::text(value)?, u16::MAX.into())?;
    NonZeroU16::new(port as u16)
        .ok_or_else(|| Diagnostic::new("0 is not a port that zso can recognize"))
}

fn or_off(limit: Option<String>) -> Option<String> {
    limit.or_else(|| Some("off".to_owned()))
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    let items: Vec<_> = items.collect();
    (!items.is_empty()).then(|| items.join(", "))
}

pub(super) fn words<T>(choices: &[(&'static str, T)]) -> Vec<&'static str> {
    choices.iter().map(|&(word, _)| word).collect()
}

fn word_for<T: PartialEq>(choices: &[(&str, T)], chosen: T) -> Option<String> {
    let found = choices.iter().find(|(_, choice)| *choice == chosen);
    found.map(|&(word, _)| word.to_owned())
}
