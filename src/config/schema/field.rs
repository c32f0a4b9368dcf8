//! Describes the type of a value, and reads a table from a list of its fields.

use crate::config::error::Diagnostic;
use crate::config::parse::value::{self, Value};

#[derive(Clone, Copy)]
pub enum ValueType {
    Command,
    Addresses,
    Address,
    Networks,
    Names,
    Hosts,
    Path,
    /// With a description.
    Text(&'static str),
    Variables,
    Choice(fn() -> Vec<&'static str>),
    Boolean,
    Port,
    Count,
    Number,
    Mode,
    Duration,
    Signal,
    Size,
    /// With an example, and its fields.
    Table(&'static str, fn() -> Vec<FieldInfo>),
}

/// What error messages and the JSON schema say about a field.
#[derive(Clone, Copy)]
pub struct FieldInfo {
    pub name: &'static str,
    pub kind: ValueType,
    pub help: &'static str,
}

impl ValueType {
    /// What a user may write, in words.
    pub fn forms(self) -> String {
        match self {
            ValueType::Command => r#"a shell line such as "node server.js", or a list of arguments"#,
            ValueType::Addresses => {
                r#"8080, "0.0.0.0:80", "[::1]:80", "unix:app.sock" or "udp:0.0.0.0:69", or a list or table of these"#
            }
            ValueType::Address => r#"8080, "10.0.0.2:80" or "unix:app.sock""#,
            ValueType::Networks => r#"a list of addresses and ranges, such as ["127.0.0.1", "10.0.0.0/8"]"#,
            ValueType::Names => r#"a list of apps, such as ["db", "cache"]"#,
            ValueType::Hosts => r#"a list of names, such as ["wiki.example.com"]"#,
            ValueType::Path => "a path",
            ValueType::Text(what) => what,
            ValueType::Variables => r#"a table such as { NODE_ENV = "production" }"#,
            ValueType::Choice(words) => return format!("one of {}", words().join(", ")),
            ValueType::Boolean => "true or false",
            ValueType::Port => "a port from 1 to 65535",
            ValueType::Count => "a whole number",
            ValueType::Number => "a number",
            ValueType::Mode => r#"octal digits such as "0600""#,
            ValueType::Duration => r#"seconds, or text such as "90s" or "5 min""#,
            ValueType::Signal => r#"a signal's name, such as "INT" or "SIGQUIT""#,
            ValueType::Size => r#"bytes, or text such as "512kB" or "1GiB""#,
            ValueType::Table(example, fields) => {
                let names: Vec<_> = fields().iter().map(|field| field.name).collect();
                return format!("a table such as {example}, with keys from {}", names.join(", "));
            }
        }
        .to_owned()
    }
}

impl FieldInfo {
    pub fn usage(self) -> String {
        format!("{} Give {}.", self.help, self.kind.forms())
    }
}

/// One key of a table that is read into a `T`.
pub struct Field<T> {
    pub info: FieldInfo,
    pub set: fn(&mut T, &Value) -> Result<(), Diagnostic>,
}

/// A `Field` whose parsed value is stored in one member of the struct.
macro_rules! field {
    ($name:expr, $member:ident, $kind:expr, $help:literal, $parse:expr) => {
        Field {
            info: FieldInfo {
                name: $name,
                kind: $kind,
                help: $help,
            },
            set: |table, value| $parse(value).map(|parsed| table.$member = parsed.into()),
        }
    };
}
pub(super) use field;

pub fn infos<T>(fields: &[Field<T>]) -> Vec<FieldInfo> {
    fields.iter().map(|field| field.info).collect()
}

/// Applies the fields that `value` has to `target`. `table` names it in messages.
pub fn read_table<T>(
    value: &Value,
    table: &str,
    fields: &[Field<T>],
    target: &mut T,
) -> Result<(), Diagnostic> {
    let entries = value::entries(value)?;
    let known = value::match_keys(entries, table, fields, |field| field.info.name, |_| None)?;
    for (Field { info, set }, entry) in known {
        let explain =
            |error: Diagnostic| error.context(info.name).at(entry.offset).hint(info.usage());
        set(target, entry.value).map_err(explain)?;
    }
    Ok(())
}
