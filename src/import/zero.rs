//! Project Zero's config/zero.config: statements that set or append JSON values, of which the
//! first to set a key wins. Only the keys that ZSO acted on are taken; the app reads the rest.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::input::{IncludeStack, InputFile, Location};
use super::ip_set::IpSet;
use super::service::{ANY_ADDRESS, Collector, ImportedService, ServerSpec, Transport};
use super::system::{SystemFiles, port_number};
use crate::config::{Diagnostic, Error, quoted};

/// The keys of a port and its address, and the port's default.
const LISTENERS: [(&str, &str, Option<u16>); 2] = [
    ("/config/http/port", "/config/http/ipAddress", Some(8080)),
    ("/config/https/port", "/config/https/ipAddress", None),
];
const LIMITS: [(&str, &str); 2] = [
    ("/config/idleTimeout", "idleTimeout"),
    ("/config/maxRequests", "maxRequests"),
];
/// References to references could otherwise double a text's length with each line.
const MAX_TEXT: usize = 1024;

/// By key in lower case. A value is `None` unless it is a number or text with no open reference.
type Values = HashMap<String, (Location, Option<String>)>;

pub fn is_statement(line: &str) -> bool {
    line.trim_start().starts_with('@') || assignment(line).is_some()
}

/// The key, whether the statement appends, and the text after "=".
fn assignment(text: &str) -> Option<(&str, bool, &str)> {
    let (left, right) = text.split_once('=')?;
    let key = left.strip_suffix('+').unwrap_or(left).trim();
    let is_key = !key.is_empty() && !key.contains(char::is_whitespace);
    is_key.then_some((key, left.ends_with('+'), right))
}

pub fn read(
    source: &InputFile,
    command: &[String],
    system: &SystemFiles,
    mut includes: IncludeStack,
    collector: &mut Collector,
) -> Result<(), Error> {
    let mut values = Values::new();
    statements(source, &mut includes, &mut values, collector)?;
    let whole = Location::whole(&source.path);
    if source.lines().next().is_none() {
        let message = "the file sets nothing, so the app gets port 8080 on every address";
        collector.warn(&whole, message);
    }

    let mut listen = Vec::new();
    for (port, address, default) in LISTENERS {
        let port = value(&values, port, |text| match text {
            "-1" => Ok(None),
            _ => port_number(text).map(Some),
        })?;
        if let Some(port) = port.unwrap_or(default) {
            let ips = value(&values, address, |host| system.addresses(host, |_| true))?;
            let ip = ips.map_or(ANY_ADDRESS, |ips| ips[0]);
            listen.push(Transport::Tcp.address(ip, port));
        }
    }
    if listen.is_empty() {
        return Err(whole.error("both HTTP and HTTPS are turned off"));
    }
    let mut limits = Vec::new();
    for (key, name) in LIMITS {
        let limit = value(&values, key, |text| match text {
            "-1" => Ok(0),
            _ => (text.parse()).map_err(|_| Diagnostic::bad_value(text, "is not a whole number")),
        })?;
        limits.extend(limit.map(|limit| (name, limit)));
    }

    let dir =
        app_dir(&source.path).ok_or_else(|| whole.error("the app's folder has no UTF-8 path"))?;
    collector.add(ImportedService {
        place: whole,
        name: dir.clone(),
        listen,
        clients: IpSet::all(),
        server: ServerSpec {
            command: command.to_vec(),
            dir,
            limits,
            ..ServerSpec::default()
        },
    });
    Ok(())
}

/// The folder that holds config/, or else the file itself.
fn app_dir(file: &Path) -> Option<String> {
    let mut folder = std::path::absolute(file)
        .ok()?
        .parent()?
        .canonicalize()
        .ok()?;
    if folder.ends_with("config") {
        folder.pop();
    }
    folder.into_os_string().into_string().ok()
}

fn value<T>(
    values: &Values,
    key: &str,
    read: impl FnOnce(&str) -> Result<T, Diagnostic>,
) -> Result<Option<T>, Error> {
    let Some((place, text)) = values.get(&key.to_lowercase()) else {
        return Ok(None);
    };
    let unclear =
        || Diagnostic::new("it is not a number or text, or refers to what is not set above");
    let value = text
        .as_deref()
        .ok_or_else(unclear)
        .and_then(|text| read(text.trim()));
    (value.map(Some)).map_err(|error| place.locate(error.context(format!("bad {key}"))))
}

fn statements(
    source: &InputFile,
    includes: &mut IncludeStack,
    values: &mut Values,
    collector: &mut Collector,
) -> Result<(), Error> {
    let text: Vec<&str> = source.text.lines().map(without_comment).collect();
    let text = text.join("\n");
    let (mut rest, mut counted, mut line) = (text.trim_start(), 0, 1);
    while !rest.is_empty() {
        let offset = text.len() - rest.len();
        line += text[counted..offset].matches('\n').count();
        counted = offset;
        let place = source.place(line);

        if let Some(after) = rest.strip_prefix("@include") {
            rest = after;
            let name = json(&mut rest, &place)?;
            if rest.starts_with('{') {
                let parameters = json(&mut rest, &place)?;
                for (key, value) in parameters.as_object().into_iter().flatten() {
                    let entry = (place.clone(), scalar(value, values));
                    values.insert(key.to_lowercase(), entry);
                }
            }
            match scalar(&name, values) {
                Some(name) => {
                    includes.include(&source.resolve(&name), &place, |source, includes| {
                        statements(source, includes, values, collector)
                    })?
                }
                None => collector.warn(
                    &place,
                    format!("{name} is not read: its path is not known here"),
                ),
            }
        } else if let Some((key, appends, after)) = assignment(rest) {
            rest = after;
            let value = json(&mut rest, &place)?;
            set(key, appends, &value, place, values, collector)?;
        } else {
            return Err(place.error("expected KEY = VALUE, KEY += VALUE or @include \"FILE\""));
        }
    }
    Ok(())
}

fn set(
    key: &str,
    appends: bool,
    value: &Value,
    place: Location,
    values: &mut Values,
    collector: &mut Collector,
) -> Result<(), Error> {
    let listeners = LISTENERS
        .iter()
        .flat_map(|&(port, address, _)| [port, address]);
    let mut taken = listeners.chain(LIMITS.map(|(key, _)| key));
    let is_taken = taken.any(|taken| taken.eq_ignore_ascii_case(key));
    let lower = key.to_lowercase();
    if is_taken && appends {
        return Err(place.error(format!("{key} is no list, so it takes \"=\"")));
    }
    let is_listener = matches!(lower.as_str(), "/config/http" | "/config/https");
    if is_listener && (value.get("port").or(value.get("ipAddress"))).is_some() {
        return Err(place.error(format!(
            "write {key}/port and {key}/ipAddress as keys of their own"
        )));
    }
    if key.starts_with('/') && !is_taken {
        let message = format!("{} is dropped: it is the app's own setting", quoted(key));
        collector.warn(&place, message);
    }
    match values.get(&lower) {
        Some((first, _)) if is_taken => collector.warn(
            &place,
            format!("{key} is dropped: the value at {first} wins"),
        ),
        Some(_) if key.starts_with('/') => {}
        _ => drop(values.insert(lower, (place, scalar(value, values)))),
    }
    Ok(())
}

/// A "#" within a key selects a part of a value, and starts no comment.
fn without_comment(line: &str) -> &str {
    let (mut in_text, mut is_escaped) = (false, false);
    let mut in_key = line.trim_start().starts_with('/');
    for (at, c) in line.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' if in_text => is_escaped = true,
            '"' => in_text = !in_text,
            '=' => in_key = false,
            '#' if !in_text && !in_key => return &line[..at],
            _ => {}
        }
    }
    line
}

/// Takes one value, and the space after it, from the front of `rest`.
fn json(rest: &mut &str, place: &Location) -> Result<Value, Error> {
    let mut stream = serde_json::Deserializer::from_str(rest.trim_start()).into_iter();
    let Some(Ok(value)) = stream.next() else {
        let error = Diagnostic::new("the value is not JSON, or is nested too deeply");
        return Err(place.locate(error.hint("text, an address too, stands in \"straight quotes\"")));
    };
    *rest = rest.trim_start()[stream.byte_offset()..].trim_start();
    Ok(value)
}

/// A number or text, with each `${KEY}` filled in.
fn scalar(value: &Value, values: &Values) -> Option<String> {
    let mut rest = match value {
        Value::Number(number) => return Some(number.as_f64()?.to_string()),
        other => other.as_str()?,
    };
    let mut text = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        let (key, after) = after.split_once('}')?;
        text += before;
        text += values.get(&key.to_lowercase())?.1.as_ref()?;
        rest = after;
        if text.len() > MAX_TEXT {
            return None;
        }
    }
    Some(text + rest)
}
