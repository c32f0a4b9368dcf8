//! The keys of an app whose values are tables: `ready`, `health`, `breaker`, `fallback` and
//! `hooks`.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderValue, StatusCode, uri::PathAndQuery};

use super::field::{Field, FieldInfo, ValueType, field, read_table};
use crate::config::error::{Diagnostic, quoted};
use crate::config::model::{BreakerSettings, Check, CommandLine, Fallback, Health, Hook, Ready};
use crate::config::parse::value::{self, Value};
use crate::config::parse::{host, units};

/// The one that is set, of several fields that exclude each other.
fn one_of<T, const N: usize>(fields: [Option<T>; N], names: &str) -> Result<T, Diagnostic> {
    let mut given = fields.into_iter().flatten();
    let only = given.next().filter(|_| given.next().is_none());
    only.ok_or_else(|| Diagnostic::new(format!("it takes exactly one of {names}")))
}

const URL_PATH: ValueType = ValueType::Text(r#"a path such as "/healthz""#);
const HOST: ValueType = ValueType::Text(r#"a name such as "wiki.example.com""#);

fn url_path(value: &Value) -> Result<String, Diagnostic> {
    let text = value::text(value)?;
    match text.trim().parse::<PathAndQuery>() {
        Ok(path) if text.trim().starts_with('/') => Ok(path.to_string()),
        _ => Err(Diagnostic::bad_value(&text, "is not the path of a URL")),
    }
}

fn http_check(path: Option<String>, host: Option<String>) -> Result<Option<Check>, Diagnostic> {
    match (path, host) {
        (None, Some(_)) => Err(Diagnostic::new("host needs http, the path to ask for")),
        (path, host) => Ok(path.map(|path| Check::Http { path, host })),
    }
}

fn command_check(value: &Value) -> Result<Check, Diagnostic> {
    value::command(value).map(Check::Command)
}

fn period(value: &Value) -> Result<Duration, Diagnostic> {
    value::time_limit(value)?.ok_or_else(|| Diagnostic::new("it cannot be 0"))
}

fn non_empty(value: &Value) -> Result<String, Diagnostic> {
    let text = Some(value::text(value)?.into_owned()).filter(|text| !text.is_empty());
    text.ok_or_else(|| Diagnostic::new("the text is empty"))
}

#[derive(Default)]
pub struct ReadyTable {
    log: Option<String>,
    http: Option<String>,
    host: Option<String>,
    notify: bool,
    command: Option<Check>,
}

pub static READY: &[Field<ReadyTable>] = &[
    field! { "log", log, ValueType::Text("text"),
    "Ready when this text shows in the app's output.", non_empty },
    field! { "http", http, URL_PATH,
    "Ready when a GET of this path has a status below 400.", url_path },
    field! { "host", host, HOST, "The Host header of that GET.", host::header },
    field! { "notify", notify, ValueType::Boolean, "Ready when the app sends READY=1.", value::boolean },
    field! { "command", command, ValueType::Command, "Ready when this exits 0.", command_check },
];

pub fn ready(value: &Value) -> Result<Option<Ready>, Diagnostic> {
    if value::is_off(value) {
        return Ok(None);
    }
    let mut table = ReadyTable::default();
    read_table(value, "ready", READY, &mut table)?;
    let http = http_check(table.http, table.host)?;
    let [http, command] = [http, table.command].map(|check| check.map(Ready::Check));
    let notify = table.notify.then_some(Ready::Notify);
    let given = [table.log.map(Ready::Log), http, notify, command];
    one_of(given, "log, http, notify = true and command").map(Some)
}

#[derive(Default)]
pub struct HealthTable {
    http: Option<String>,
    host: Option<String>,
    command: Option<Check>,
    watchdog: bool,
    interval: Option<Duration>,
    lease: Option<Duration>,
    timeout: Option<Duration>,
}

pub static HEALTH: &[Field<HealthTable>] = &[
    field! { "http", http, URL_PATH,
    "Healthy while a GET of this path has a status below 400.", url_path },
    field! { "host", host, HOST, "The Host header of that GET.", host::header },
    field! { "command", command, ValueType::Command, "Healthy while this exits 0.", command_check },
    field! { "watchdog", watchdog, ValueType::Boolean,
    "Healthy while the app sends WATCHDOG=1.", value::boolean },
    field! { "interval", interval, ValueType::Duration, "The time between two checks.", period },
    field! { "lease", lease, ValueType::Duration,
    "How long an instance may go without passing one.", period },
    field! { "timeout", timeout, ValueType::Duration, "How long one check may take.", period },
];

pub fn health(value: &Value) -> Result<Option<Health>, Diagnostic> {
    if value::is_off(value) {
        return Ok(None);
    }
    let mut table = HealthTable::default();
    read_table(value, "health", HEALTH, &mut table)?;
    let interval = table.interval.unwrap_or(Duration::from_secs(30));
    let lease = table.lease.unwrap_or(Duration::from_secs(90));
    if lease < interval {
        let (lease, interval) = (units::human(lease), units::human(interval));
        let cause =
            format!("a lease of {lease} would run out between checks that are {interval} apart");
        let hint = "make lease at least as long as interval";
        return Err(Diagnostic::new(cause).hint(hint));
    }
    let watchdog = table.watchdog.then_some(None);
    let http = http_check(table.http, table.host)?;
    let given = [http.map(Some), table.command.map(Some), watchdog];
    Ok(Some(Health {
        check: one_of(given, "http, command and watchdog = true")?,
        interval,
        lease,
        timeout: table.timeout.unwrap_or(Duration::from_secs(5)),
    }))
}

pub static BREAKER: &[Field<BreakerSettings>] = &[
    field! { "failures", failures, ValueType::Count,
    "The failures in a row that open the breaker.", failures },
    field! { "errorPercent", error_percent, ValueType::Count,
    "The share of failed connections that opens it.", |value| value::count_limit(value, 100) },
    field! { "volume", volume, ValueType::Count, "The fewest connections from which that share counts.",
    |value| value::count(value, u32::MAX.into()).map(|volume| volume as u32) },
    field! { "window", window, ValueType::Duration,
    "The time over which connections are counted, and within which a crash is early.", period },
    field! { "cooldown", cooldown, ValueType::Duration, "The time before the first trial.", period },
];

fn failures(value: &Value) -> Result<NonZeroU32, Diagnostic> {
    value::count_limit(value, 1000)?
        .ok_or_else(|| Diagnostic::new("with 0, a broken app would be started without end"))
}

#[derive(Default)]
pub struct FallbackTable {
    status: Option<StatusCode>,
    body: Option<String>,
    file: Option<PathBuf>,
    redirect: Option<String>,
    app: Option<String>,
}

pub static FALLBACK: &[Field<FallbackTable>] = &[
    field! { "status", status, ValueType::Count, "The HTTP status.", status },
    field! { "body", body, ValueType::Text("text"), "The reply's text.",
    |value| value::text(value).map(String::from) },
    field! { "file", file, ValueType::Path, "A file to reply with.",
    |value| value::path(&value::text(value)?) },
    field! { "redirect", redirect, ValueType::Text("a URL"), "Where to send the client.", url },
    field! { "app", app, ValueType::Text("an app's name"), "The app that takes the client.", non_empty },
];

fn status(value: &Value) -> Result<StatusCode, Diagnostic> {
    let status = StatusCode::from_u16(value::count(value, 599)? as u16).ok();
    let status = status.filter(|status| !status.is_informational());
    status.ok_or_else(|| Diagnostic::new("it is not a status from 200 to 599"))
}

fn url(value: &Value) -> Result<String, Diagnostic> {
    let url = non_empty(value)?;
    let cause = "a URL cannot hold a line break or another control character";
    HeaderValue::try_from(&url).map_err(|_| Diagnostic::new(cause))?;
    Ok(url)
}

pub fn fallback(value: &Value) -> Result<Fallback, Diagnostic> {
    let mut table = FallbackTable::default();
    read_table(value, "fallback", FALLBACK, &mut table)?;
    let status = table.status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let has_no_body = [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&status);
    match (table.body, table.file, table.redirect, table.app) {
        (Some(_), ..) | (_, Some(_), ..) if has_no_body => {
            Err(Diagnostic::new(format!("a reply of {status} has no body")))
        }
        (None, None, None, None) if has_no_body => Ok(Fallback::Text {
            status,
            body: Some(String::new()),
        }),
        (body, None, None, None) => Ok(Fallback::Text { status, body }),
        (None, Some(path), None, None) => Ok(Fallback::File { status, path }),
        (None, None, Some(location), None) => match table.status.unwrap_or(StatusCode::FOUND) {
            status if status.is_redirection() => Ok(Fallback::Redirect { status, location }),
            status => Err(Diagnostic::new(format!("{status} is not a redirect"))),
        },
        (None, None, None, Some(app)) if table.status.is_none() => Ok(Fallback::App(app.into())),
        (None, None, None, Some(_)) => Err(Diagnostic::new("the other app chooses the status")),
        _ => Err(Diagnostic::new(
            "it takes only one of body, file, redirect and app",
        )),
    }
}

macro_rules! hook {
    ($hook:expr, $help:literal) => {
        Field {
            info: FieldInfo {
                name: $hook.name(),
                kind: ValueType::Command,
                help: $help,
            },
            set: |hooks, value| {
                hooks.retain(|(hook, _)| *hook != $hook);
                hooks.extend(value::optional_command(value)?.map(|command| ($hook, command)));
                Ok(())
            },
        }
    };
}

pub static HOOKS: &[Field<Vec<(Hook, CommandLine)>>] = &[
    hook! { Hook::Starting, "Runs before the app; its failure fails the start." },
    hook! { Hook::Ready, "Runs when an instance is ready." },
    hook! { Hook::Draining, "Runs, and is awaited, before an instance is drained." },
    hook! { Hook::Stopped, "Runs when an instance has ended, and is awaited before the next starts." },
    hook! { Hook::Failing, "Runs when the breaker opens." },
];

fn show_check(check: &Check) -> String {
    match check {
        Check::Http { path, host: None } => format!("http = {path}"),
        Check::Http {
            path,
            host: Some(host),
        } => format!("http = {path}, host = {host}"),
        Check::Command(command) => format!("command = {command}"),
    }
}

pub fn show_ready(ready: &Ready) -> String {
    match ready {
        Ready::Log(text) => format!("log = {text:?}"),
        Ready::Notify => "notify = true".to_owned(),
        Ready::Check(check) => show_check(check),
    }
}

pub fn show_health(health: &Health) -> String {
    let [interval, lease, timeout] =
        [health.interval, health.lease, health.timeout].map(units::exact_duration);
    let check = health
        .check
        .as_ref()
        .map_or("watchdog = true".to_owned(), show_check);
    format!("{check}, interval = {interval}, lease = {lease}, timeout = {timeout}")
}

pub fn show_breaker(settings: &BreakerSettings) -> String {
    let BreakerSettings {
        failures, volume, ..
    } = settings;
    let [window, cooldown] = [settings.window, settings.cooldown].map(units::exact_duration);
    let percent = settings.error_percent.map_or(0, NonZeroU32::get);
    format!(
        "failures = {failures}, errorPercent = {percent}, volume = {volume}, window = {window}, cooldown = {cooldown}"
    )
}

pub fn show_fallback(fallback: &Fallback) -> String {
    match fallback {
        Fallback::Text { status, body: None } => format!("status = {}", status.as_u16()),
        Fallback::Text {
            status,
            body: Some(body),
        } => format!("status = {}, body = {}", status.as_u16(), quoted(body)),
        Fallback::File { status, path } => {
            format!("status = {}, file = {}", status.as_u16(), path.display())
        }
        Fallback::Redirect { status, location } => {
            format!("status = {}, redirect = {location}", status.as_u16())
        }
        Fallback::App(app) => format!("app = {app}"),
    }
}
