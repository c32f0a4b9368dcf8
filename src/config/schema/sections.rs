//! The top level of zso.toml, and its tables that apply to all apps together.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use super::field::{Field, FieldInfo, ValueType, field, infos, read_table};
use super::keys::{port, words};
use crate::config::error::Diagnostic;
use crate::config::model::{Address, CommandLine, Limits, RouteFormat, SelfPreservation};
use crate::config::parse::listen;
use crate::config::parse::value::{self, Value};

/// A key of the top level.
pub struct Section {
    pub name: &'static str,
    pub help: &'static str,
    pub content: SectionType,
}

pub enum SectionType {
    Apps,
    Defaults,
    Include,
    /// A table about the supervisor as a whole, which only the main file may have.
    Supervisor {
        fields: fn() -> Vec<FieldInfo>,
        read: fn(&Value, &mut GlobalTables) -> Result<(), Diagnostic>,
    },
}

/// The tables about the supervisor as a whole.
#[derive(Default)]
pub struct GlobalTables {
    pub admin: AdminTable,
    pub routes: RoutesTable,
    pub limits: Limits,
    pub self_preservation: SelfPreservation,
}

macro_rules! supervisor_table {
    ($name:literal, $fields:expr, $field:ident, $help:literal) => {
        Section {
            name: $name,
            help: $help,
            content: SectionType::Supervisor {
                fields: || infos($fields),
                read: |value, target| {
                    read_table(value, concat!("[", $name, "]"), $fields, &mut target.$field)
                },
            },
        }
    };
}

pub static SECTIONS: &[Section] = &[
    Section {
        name: "apps",
        help: "The apps, each a table under its name.",
        content: SectionType::Apps,
    },
    Section {
        name: "defaults",
        help: "Keys for the apps of this file and of those that it includes.",
        content: SectionType::Defaults,
    },
    Section {
        name: "include",
        help: "Patterns of further files with apps, such as \"apps/*.toml\".",
        content: SectionType::Include,
    },
    Section {
        name: "routes",
        help: "The web server's file that sends each app's hosts to its socket.",
        content: SectionType::Supervisor {
            fields: || infos(ROUTES),
            read: |value, target| {
                target.routes.offset = Some(value.span().start);
                read_table(value, "[routes]", ROUTES, &mut target.routes)
            },
        },
    },
    supervisor_table! { "admin", ADMIN, admin,
    "The ports on which zso answers monitors and balancers." },
    supervisor_table! { "limits", LIMITS, limits,
    "Limits on all apps together." },
    supervisor_table! { "selfPreservation", SELF_PRESERVATION, self_preservation,
    "When failed health checks are not believed." },
];

/// Each address comes with its offset in the file.
#[derive(Default)]
pub struct AdminTable {
    pub listen: Option<(SocketAddr, usize)>,
    pub agent: Option<(SocketAddr, usize)>,
    pub offline_delay: Option<Duration>,
}

const TCP: ValueType =
    ValueType::Text(r#"a port such as 9100, or an address such as "10.0.0.2:9100""#);

static ADMIN: &[Field<AdminTable>] = &[
    field! { "listen", listen, TCP, "Where zso answers /metrics, /status and /health.", address },
    field! { "agent", agent, TCP, "Where zso answers HAProxy's agent-check.", address },
    field! { "offlineDelay", offline_delay, ValueType::Duration,
    "How long a stop reports draining, and goes on serving, before it begins.", value::time_limit },
];

#[derive(Default)]
pub struct RoutesTable {
    /// `None` if the file has no such table.
    pub offset: Option<usize>,
    pub format: Option<RouteFormat>,
    pub file: Option<PathBuf>,
    pub port: Option<NonZeroU16>,
    pub directives: String,
    pub on_change: Option<CommandLine>,
}

static ROUTES: &[Field<RoutesTable>] = &[
    field! { "format", format, ValueType::Choice(|| words(RouteFormat::NAMES)),
    "The web server that reads the file.", |value| value::choice(value, RouteFormat::NAMES) },
    field! { "file", file, ValueType::Path, "Where to write it.",
    |value| value::path(&value::text(value)?) },
    field! { "port", port, ValueType::Port, "Serve plain HTTP on this port.", port },
    field! { "directives", directives, ValueType::Text("text"),
    "Lines in the web server's own language, to add to every site.", value::text },
    field! { "onChange", on_change, ValueType::Command,
    "What to run after the file has changed.", value::optional_command },
];

static LIMITS: &[Field<Limits>] = &[
    field! { "maxRunning", max_running, ValueType::Count, "How many apps may be awake.",
    |value| value::count_limit(value, u32::MAX) },
    field! { "memory", memory, ValueType::Size,
    "How much memory all apps may use together.", value::size_limit },
    field! { "minFreeMemory", min_free_memory, ValueType::Size,
    "How much memory must stay available.", value::size_limit },
    field! { "maxLoad", max_load, ValueType::Number,
    "The highest load average over one minute.", number_limit },
    field! { "maxStarting", max_starting, ValueType::Count, "How many apps may be starting at once.",
    |value| value::count_limit(value, u32::MAX) },
];

static SELF_PRESERVATION: &[Field<SelfPreservation>] = &[
    field! { "enabled", enabled, ValueType::Boolean,
    "Whether a mass failure of health checks holds evictions.", value::boolean },
    field! { "threshold", threshold, ValueType::Number,
    "The share of watched instances that must renew for evictions to go on.", share },
    field! { "maxHold", max_hold, ValueType::Duration,
    "How long evictions are held at most.", value::time_limit },
];

fn address(value: &Value) -> Result<Option<(SocketAddr, usize)>, Diagnostic> {
    value::limit(value, |text| match listen::address(text)? {
        Address::Tcp(address) if address.port() == 0 => Err(Diagnostic::new(
            "with port 0, no monitor could know where to ask",
        )),
        Address::Tcp(address) => Ok((address, value.span().start)),
        Address::Udp(_) | Address::Unix(_) => {
            Err(Diagnostic::new("an admin port is a TCP address"))
        }
    })
}

/// `None` for 0 or "off".
fn number_limit(value: &Value) -> Result<Option<f64>, Diagnostic> {
    let parse = |text: &str| match text.parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok(number),
        _ => Err(Diagnostic::bad_value(text, "is not a number from 0 up")),
    };
    Ok(value::limit(value, parse)?.filter(|&number| number > 0.0))
}

fn share(value: &Value) -> Result<f64, Diagnostic> {
    let share = number_limit(value)?.filter(|&share| share <= 1.0);
    share.ok_or_else(|| Diagnostic::new("it is not a share above 0 and at most 1, such as 0.85"))
}
