//! Reads one TOML value as what a key needs. A number means the same in quotes, which is
//! also how a flag arrives. No text that leaves here holds a NUL.

use std::borrow::Cow;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use toml::Spanned;
use toml::de::DeValue;

use super::error::{Fault, quoted};
use super::{spelling, units};

pub(super) type Value<'a> = Spanned<DeValue<'a>>;

/// One `key = value` of a table.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub key: &'a str,
    pub offset: usize,
    pub value: &'a Value<'a>,
}

/// The entries of a table, in the order of the file.
pub(super) fn entries<'a>(value: &'a Value<'a>) -> Result<Vec<Entry<'a>>, Fault> {
    let DeValue::Table(table) = value.get_ref() else {
        return Err(mismatch(value, "a table"));
    };
    let mut entries: Vec<_> = table
        .iter()
        .map(|(key, value)| Entry {
            key: key.get_ref(),
            offset: key.span().start,
            value,
        })
        .collect();
    entries.sort_by_key(|entry| entry.offset);
    Ok(entries)
}

/// Pairs each entry with the known key that it spells. `table` names the table in messages,
/// and `explain` may add a better hint for an unknown key than the nearest known one.
pub(super) fn recognize<'a, 'k, K>(
    entries: Vec<Entry<'a>>,
    table: &str,
    known: &'k [K],
    name: impl Fn(&K) -> &'static str,
    explain: impl Fn(Entry<'a>) -> Option<String>,
) -> Result<Vec<(&'k K, Entry<'a>)>, Fault> {
    let mut found: Vec<(&K, Entry)> = Vec::new();
    for entry in entries {
        let Some(key) = known
            .iter()
            .find(|key| spelling::same(entry.key, name(key)))
        else {
            let mut fault = Fault::new(format!("unknown key {} in {table}", quoted(entry.key)));
            if let Some(hint) = explain(entry) {
                fault = fault.hint(hint);
            }
            let names: Vec<_> = known.iter().map(&name).collect();
            return Err(spelling::suggest(fault, entry.key, names.iter().copied())
                .hint(format!("the keys are {}", names.join(", ")))
                .at(entry.offset));
        };
        if let Some((_, first)) = found.iter().find(|(other, _)| name(other) == name(key)) {
            let (first, second) = (quoted(first.key), quoted(entry.key));
            return Err(
                Fault::new(format!("{first} and {second} in {table} are the same key"))
                    .hint("keep one of them")
                    .at(entry.offset),
            );
        }
        found.push((key, entry));
    }
    Ok(found)
}

pub(super) fn mismatch(value: &Value, expected: &str) -> Fault {
    let found = match value.get_ref() {
        DeValue::String(_) => "text",
        DeValue::Integer(_) | DeValue::Float(_) => "a number",
        DeValue::Boolean(_) => "a boolean",
        DeValue::Datetime(_) => "a date or time",
        DeValue::Array(_) => "a list",
        DeValue::Table(_) => "a table",
    };
    Fault::new(format!("expected {expected}, found {found}")).at(value.span().start)
}

/// Any single value, as it was written.
pub(super) fn text<'a>(value: &'a Value) -> Result<Cow<'a, str>, Fault> {
    Ok(match value.get_ref() {
        DeValue::String(text) if text.contains('\0') => {
            return Err(Fault::new("the text contains a NUL byte").at(value.span().start));
        }
        DeValue::String(text) => Cow::Borrowed(text.as_ref()),
        DeValue::Integer(number) => number.to_string().into(),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(flag) => flag.to_string().into(),
        DeValue::Datetime(time) => time.to_string().into(),
        DeValue::Array(_) | DeValue::Table(_) => return Err(mismatch(value, "a single value")),
    })
}

/// A limit, or `None` where it is turned off by a word. The caller sees to 0.
pub(super) fn limit<T>(
    value: &Value,
    parse: impl Fn(&str) -> Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    let text = text(value)?;
    let text = text.trim();
    if ["off", "false", "never"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
    {
        return Ok(None);
    }
    parse(text).map(Some)
}

pub(super) fn time_limit(value: &Value) -> Result<Option<Duration>, Fault> {
    Ok(limit(value, units::duration)?.filter(|limit| !limit.is_zero()))
}

/// 0 where the limit is off.
pub(super) fn count(value: &Value, max: u64) -> Result<u64, Fault> {
    Ok(limit(value, |text| units::whole(text, max))?.unwrap_or(0))
}

pub(super) fn boolean(value: &Value) -> Result<bool, Fault> {
    let words = [
        ("true", true),
        ("yes", true),
        ("on", true),
        ("1", true),
        ("false", false),
        ("no", false),
        ("off", false),
        ("0", false),
    ];
    choice(value, &words)
}

/// Whether the value is a word that undoes what `[defaults]` has set.
pub(super) fn is_off(value: &Value) -> bool {
    limit(value, |_| Ok(())).is_ok_and(|limit| limit.is_none())
}

/// A path with `~` expanded. It may still be relative.
pub(super) fn path(text: &str) -> Result<PathBuf, Fault> {
    if text.is_empty() {
        return Err(Fault::new("the path is empty"));
    }
    if text.len() >= libc::PATH_MAX as usize {
        return Err(Fault::new(format!(
            "the path is longer than {} bytes",
            libc::PATH_MAX - 1
        )));
    }
    let Some(rest) = text.strip_prefix('~') else {
        return Ok(text.into());
    };
    if !rest.is_empty() && !rest.starts_with('/') {
        return Err(Fault::new(format!(
            "{} names another user's home directory",
            quoted(text)
        ))
        .hint("write the whole path"));
    }
    let home = std::env::home_dir().ok_or_else(|| {
        Fault::new("\"~\" has no meaning, because this user has no home directory")
    })?;
    Ok(home.join(rest.trim_start_matches('/')))
}

pub(super) fn choice<T: Copy>(value: &Value, choices: &[(&str, T)]) -> Result<T, Fault> {
    let text = text(value)?;
    if let Some(&(_, choice)) = choices
        .iter()
        .find(|(word, _)| spelling::same(text.trim(), word))
    {
        return Ok(choice);
    }
    let fault = Fault::new(format!("{} is not one of the choices", quoted(&text)));
    Err(spelling::suggest(
        fault,
        &text,
        choices.iter().map(|&(word, _)| word),
    ))
}

/// Permission bits. The digits are octal however they are written, as for chmod.
pub(super) fn mode(value: &Value) -> Result<u32, Fault> {
    let text = text(value)?;
    let digits = text.trim().trim_start_matches("0o");
    u32::from_str_radix(digits, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or_else(|| Fault::new(format!("{} is not an octal mode up to 0777", quoted(&text))))
}

/// A signal that can end a process, by name or number.
pub(super) fn stop_signal(value: &Value) -> Result<Signal, Fault> {
    let text = text(value)?;
    let upper = text.trim().to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let signal = match name.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{name}").parse(),
    };
    use Signal::{SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
    match signal {
        Ok(signal @ (SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU | SIGCONT | SIGCHLD)) => {
            Err(Fault::new(format!("{signal} does not end a process")))
        }
        Ok(signal) => Ok(signal),
        Err(_) => {
            let fault = Fault::new(format!("{} is not a signal", quoted(&text)));
            Err(spelling::suggest(
                fault,
                name,
                Signal::iterator().map(signal_name),
            ))
        }
    }
}

pub(super) fn signal_name(signal: Signal) -> &'static str {
    signal.as_str().trim_start_matches("SIG")
}

/// A table of environment variables, in the order of the file.
pub(super) fn variables(value: &Value) -> Result<Vec<(String, String)>, Fault> {
    let variable = |entry: Entry| {
        if entry.key.is_empty() || entry.key.contains(['=', '\0']) {
            let cause = format!("{} cannot be the name of a variable", quoted(entry.key));
            return Err(Fault::new(cause).at(entry.offset));
        }
        let text = text(entry.value).map_err(|fault| fault.about(quoted(entry.key)))?;
        Ok((entry.key.to_owned(), text.into_owned()))
    };
    entries(value)?.into_iter().map(variable).collect()
}
