//! The values that are small tables of their own, such as `health` and `[limits]`.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderValue, StatusCode, uri::PathAndQuery};

use super::app::Command;
use super::error::{Fault, quoted};
use super::kind::{About, Kind};
use super::settings::{
    BreakerRules, Check, Fallback, Health, Hook, Limits, Ready, SelfPreservation,
};
use super::value::{self, Value};
use super::{command, units};

pub(super) struct Field<T> {
    about: About,
    set: fn(&mut T, &Value) -> Result<(), Fault>,
}

pub(super) const fn field<T>(
    name: &'static str,
    kind: Kind,
    help: &'static str,
    set: fn(&mut T, &Value) -> Result<(), Fault>,
) -> Field<T> {
    Field {
        about: About { name, kind, help },
        set,
    }
}

pub(super) fn about<T>(fields: &[Field<T>]) -> Vec<About> {
    fields.iter().map(|field| field.about).collect()
}

/// Applies the fields that `value` has to `target`. `table` names it in messages.
pub(super) fn read<T>(
    value: &Value,
    table: &str,
    fields: &[Field<T>],
    target: &mut T,
) -> Result<(), Fault> {
    for (field, entry) in value::recognize(
        value::entries(value)?,
        table,
        fields,
        |field| field.about.name,
        |_| None,
    )? {
        let About { name, kind, help } = field.about;
        let hint = || format!("{help} Give {}.", kind.forms());
        (field.set)(target, entry.value)
            .map_err(|fault| fault.about(name).at(entry.offset).hint(hint()))?;
    }
    Ok(())
}

/// The one of several fields that exclude each other.
fn one_of<T>(mut given: Vec<T>, names: &str) -> Result<Option<T>, Fault> {
    match given.len() {
        1 => Ok(given.pop()),
        _ => Err(Fault::new(format!("it takes exactly one of {names}"))),
    }
}

const URL_PATH: Kind = Kind::Text(r#"a path such as "/healthz""#);

fn url_path(value: &Value) -> Result<String, Fault> {
    let text = value::text(value)?;
    let path = text
        .trim()
        .parse::<PathAndQuery>()
        .ok()
        .filter(|_| text.trim().starts_with('/'));
    path.map(|path| path.to_string())
        .ok_or_else(|| Fault::new(format!("{} is not the path of a URL", quoted(&text))))
}

fn period(value: &Value) -> Result<Duration, Fault> {
    value::time_limit(value)?.ok_or_else(|| Fault::new("it cannot be 0"))
}

fn small_count(value: &Value, max: u32) -> Result<Option<NonZeroU32>, Fault> {
    Ok(NonZeroU32::new(value::count(value, max.into())? as u32))
}

fn number(value: &Value) -> Result<f64, Fault> {
    let parse = |text: &str| {
        let number = text
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite() && *number >= 0.0);
        number.ok_or_else(|| Fault::new(format!("{} is not a number from 0 up", quoted(text))))
    };
    Ok(value::limit(value, parse)?.unwrap_or(0.0))
}

fn line(value: &Value) -> Result<String, Fault> {
    let text = value::text(value)?;
    if text.is_empty() {
        Err(Fault::new("the text is empty"))
    } else {
        Ok(text.into_owned())
    }
}

pub(super) static READY: &[Field<Vec<Ready>>] = &[
    field(
        "log",
        Kind::Text("text"),
        "Ready when this text shows in the app's output.",
        |signs, value| line(value).map(|text| signs.push(Ready::Log(text))),
    ),
    field(
        "http",
        URL_PATH,
        "Ready when a GET of this path has a status below 400.",
        |signs, value| url_path(value).map(|path| signs.push(Ready::Check(Check::Http(path)))),
    ),
    field(
        "notify",
        Kind::Boolean,
        "Ready when the app sends READY=1.",
        |signs, value| value::boolean(value).map(|on| signs.extend(on.then_some(Ready::Notify))),
    ),
    field(
        "command",
        Kind::Command,
        "Ready when this exits 0.",
        |signs, value| {
            command::parse(value).map(|command| signs.push(Ready::Check(Check::Command(command))))
        },
    ),
];

pub(super) fn ready(value: &Value) -> Result<Option<Ready>, Fault> {
    let mut signs = Vec::new();
    if value::is_off(value) {
        return Ok(None);
    }
    read(value, "ready", READY, &mut signs)?;
    one_of(signs, "log, http, notify = true and command")
}

#[derive(Default)]
pub(super) struct HealthDraft {
    checks: Vec<Option<Check>>,
    interval: Option<Duration>,
    lease: Option<Duration>,
    timeout: Option<Duration>,
}

pub(super) static HEALTH: &[Field<HealthDraft>] = &[
    field(
        "http",
        URL_PATH,
        "Healthy while a GET of this path has a status below 400.",
        |health, value| url_path(value).map(|path| health.checks.push(Some(Check::Http(path)))),
    ),
    field(
        "command",
        Kind::Command,
        "Healthy while this exits 0.",
        |health, value| {
            command::parse(value).map(|command| health.checks.push(Some(Check::Command(command))))
        },
    ),
    field(
        "watchdog",
        Kind::Boolean,
        "Healthy while the app sends WATCHDOG=1.",
        |health, value| value::boolean(value).map(|on| health.checks.extend(on.then_some(None))),
    ),
    field(
        "interval",
        Kind::Duration,
        "The time between two checks.",
        |health, value| period(value).map(|time| health.interval = Some(time)),
    ),
    field(
        "lease",
        Kind::Duration,
        "How long an instance may go without passing one.",
        |health, value| period(value).map(|time| health.lease = Some(time)),
    ),
    field(
        "timeout",
        Kind::Duration,
        "How long one check may take.",
        |health, value| period(value).map(|time| health.timeout = Some(time)),
    ),
];

pub(super) fn health(value: &Value) -> Result<Option<Health>, Fault> {
    let mut draft = HealthDraft::default();
    if value::is_off(value) {
        return Ok(None);
    }
    read(value, "health", HEALTH, &mut draft)?;
    let or = |time: Option<Duration>, seconds| time.unwrap_or(Duration::from_secs(seconds));
    let (interval, lease, timeout) = (
        or(draft.interval, 30),
        or(draft.lease, 90),
        or(draft.timeout, 5),
    );
    if lease < interval {
        let (lease, interval) = (units::human(lease), units::human(interval));
        return Err(Fault::new(format!(
            "a lease of {lease} would run out between checks that are {interval} apart"
        ))
        .hint("make lease at least as long as interval"));
    }
    let check = one_of(draft.checks, "http, command and watchdog = true")?;
    Ok(check.map(|check| Health {
        check,
        interval,
        lease,
        timeout,
    }))
}

pub(super) static BREAKER: &[Field<BreakerRules>] = &[
    field(
        "failures",
        Kind::Count,
        "The failures in a row that open the breaker.",
        |rules, value| {
            let failures = small_count(value, 1000)?
                .ok_or_else(|| Fault::new("with 0, a broken app would be started without end"))?;
            rules.failures = failures;
            Ok(())
        },
    ),
    field(
        "errorPercent",
        Kind::Count,
        "The share of failed connections that opens it.",
        |rules, value| small_count(value, 100).map(|percent| rules.error_percent = percent),
    ),
    field(
        "volume",
        Kind::Count,
        "The fewest connections from which that share counts.",
        |rules, value| {
            value::count(value, u32::MAX.into()).map(|volume| rules.volume = volume as u32)
        },
    ),
    field(
        "window",
        Kind::Duration,
        "The time over which connections are counted, and within which a crash is early.",
        |rules, value| period(value).map(|time| rules.window = time),
    ),
    field(
        "cooldown",
        Kind::Duration,
        "The time before the first trial.",
        |rules, value| period(value).map(|time| rules.cooldown = time),
    ),
];

#[derive(Default)]
pub(super) struct FallbackDraft {
    status: Option<StatusCode>,
    body: Option<String>,
    file: Option<PathBuf>,
    redirect: Option<String>,
    app: Option<String>,
}

pub(super) static FALLBACK: &[Field<FallbackDraft>] = &[
    field(
        "status",
        Kind::Count,
        "The HTTP status.",
        |fallback, value| {
            let status = StatusCode::from_u16(value::count(value, 599)? as u16)
                .ok()
                .filter(|status| !status.is_informational());
            fallback.status =
                Some(status.ok_or_else(|| Fault::new("it is not a status from 200 to 599"))?);
            Ok(())
        },
    ),
    field(
        "body",
        Kind::Text("text"),
        "The reply's text.",
        |fallback, value| value::text(value).map(|text| fallback.body = Some(text.into_owned())),
    ),
    field(
        "file",
        Kind::Path,
        "A file to reply with.",
        |fallback, value| value::path(&value::text(value)?).map(|path| fallback.file = Some(path)),
    ),
    field(
        "redirect",
        Kind::Text("a URL"),
        "Where to send the client.",
        |fallback, value| {
            let url = line(value)?;
            HeaderValue::try_from(&url).map_err(|_| {
                Fault::new("a URL cannot hold a line break or another control character")
            })?;
            fallback.redirect = Some(url);
            Ok(())
        },
    ),
    field(
        "app",
        Kind::Text("an app's name"),
        "The app that takes the client.",
        |fallback, value| line(value).map(|app| fallback.app = Some(app)),
    ),
];

pub(super) fn fallback(value: &Value) -> Result<Fallback, Fault> {
    let mut draft = FallbackDraft::default();
    read(value, "fallback", FALLBACK, &mut draft)?;
    let status = draft.status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let has_no_body = [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&status);
    match (draft.body, draft.file, draft.redirect, draft.app) {
        (Some(_), ..) | (_, Some(_), ..) if has_no_body => {
            Err(Fault::new(format!("a reply of {status} has no body")))
        }
        (None, None, None, None) if has_no_body => Ok(Fallback::Text {
            status,
            body: Some(String::new()),
        }),
        (body, None, None, None) => Ok(Fallback::Text { status, body }),
        (None, Some(path), None, None) => Ok(Fallback::File { status, path }),
        (None, None, Some(location), None) => match draft.status.unwrap_or(StatusCode::FOUND) {
            status if status.is_redirection() => Ok(Fallback::Redirect { status, location }),
            status => Err(Fault::new(format!("{status} is not a redirect"))),
        },
        (None, None, None, Some(app)) if draft.status.is_none() => Ok(Fallback::App(app.into())),
        (None, None, None, Some(_)) => Err(Fault::new("the other app chooses the status")),
        _ => Err(Fault::new(
            "it takes only one of body, file, redirect and app",
        )),
    }
}

macro_rules! hook {
    ($hook:expr, $help:literal) => {
        field($hook.name(), Kind::Command, $help, |hooks, value| {
            hooks.retain(|(hook, _)| *hook != $hook);
            command::optional(value)
                .map(|command| hooks.extend(command.map(|command| ($hook, command))))
        })
    };
}

pub(super) static HOOKS: &[Field<Vec<(Hook, Command)>>] = &[
    hook!(
        Hook::Starting,
        "Runs before the app; its failure fails the start."
    ),
    hook!(Hook::Ready, "Runs when an instance is ready."),
    hook!(
        Hook::Draining,
        "Runs, and is awaited, before an instance is drained."
    ),
    hook!(
        Hook::Stopped,
        "Runs when an instance has ended, and is awaited before the next starts."
    ),
    hook!(Hook::Failing, "Runs when the breaker opens."),
];

pub(super) fn size_limit(value: &Value) -> Result<Option<NonZeroU64>, Fault> {
    Ok(value::limit(value, units::size)?.and_then(NonZeroU64::new))
}

pub(super) static LIMITS: &[Field<Limits>] = &[
    field(
        "maxRunning",
        Kind::Count,
        "How many apps may be awake.",
        |limits, value| small_count(value, u32::MAX).map(|count| limits.max_running = count),
    ),
    field(
        "memory",
        Kind::Size,
        "How much memory all apps may use together.",
        |limits, value| size_limit(value).map(|size| limits.memory = size),
    ),
    field(
        "minFreeMemory",
        Kind::Size,
        "How much memory must stay available.",
        |limits, value| size_limit(value).map(|size| limits.min_free_memory = size),
    ),
    field(
        "maxLoad",
        Kind::Number,
        "The highest load average over one minute.",
        |limits, value| number(value).map(|load| limits.max_load = (load > 0.0).then_some(load)),
    ),
    field(
        "maxStarting",
        Kind::Count,
        "How many apps may be starting at once.",
        |limits, value| small_count(value, u32::MAX).map(|count| limits.max_starting = count),
    ),
];

pub(super) static SELF_PRESERVATION: &[Field<SelfPreservation>] = &[
    field(
        "enabled",
        Kind::Boolean,
        "Whether a mass failure of health checks holds evictions.",
        |rules, value| value::boolean(value).map(|on| rules.enabled = on),
    ),
    field(
        "threshold",
        Kind::Number,
        "The share of watched instances that must renew for evictions to go on.",
        |rules, value| {
            let share = Some(number(value)?).filter(|share| *share > 0.0 && *share <= 1.0);
            rules.threshold = share.ok_or_else(|| {
                Fault::new("it is not a share above 0 and at most 1, such as 0.85")
            })?;
            Ok(())
        },
    ),
    field(
        "maxHold",
        Kind::Duration,
        "How long evictions are held at most.",
        |rules, value| value::time_limit(value).map(|time| rules.max_hold = time),
    ),
];

fn show_check(check: &Check) -> String {
    match check {
        Check::Http(path) => format!("http = {path}"),
        Check::Command(command) => format!("command = {command}"),
    }
}

pub(super) fn show_ready(ready: &Ready) -> String {
    match ready {
        Ready::Log(text) => format!("log = {text:?}"),
        Ready::Notify => "notify = true".to_owned(),
        Ready::Check(check) => show_check(check),
    }
}

pub(super) fn show_health(health: &Health) -> String {
    let [interval, lease, timeout] =
        [health.interval, health.lease, health.timeout].map(units::exact_duration);
    let check = health
        .check
        .as_ref()
        .map_or("watchdog = true".to_owned(), show_check);
    format!("{check}, interval = {interval}, lease = {lease}, timeout = {timeout}")
}

pub(super) fn show_breaker(rules: &BreakerRules) -> String {
    let BreakerRules {
        failures, volume, ..
    } = rules;
    let [window, cooldown] = [rules.window, rules.cooldown].map(units::exact_duration);
    let percent = rules.error_percent.map_or(0, NonZeroU32::get);
    format!(
        "failures = {failures}, errorPercent = {percent}, volume = {volume}, window = {window}, cooldown = {cooldown}"
    )
}

pub(super) fn show_fallback(fallback: &Fallback) -> String {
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
