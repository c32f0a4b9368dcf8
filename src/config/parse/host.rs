//! Host names. A valid one is safe as a word of a web server's configuration and in a header.

use http::uri::Authority;

use super::value::{self, Value};
use crate::config::error::Diagnostic;
use crate::config::model::HostName;

const MAX_LENGTH: usize = 253;
const MAX_LABEL: usize = 63;

/// The value of `hosts`: each name with its offset in the file.
pub fn names(value: &Value) -> Result<Vec<(HostName, usize)>, Diagnostic> {
    let one = |item: &Value| {
        let offset = item.span().start;
        let host = name(value::text(item)?.trim()).map_err(|error| error.at(offset))?;
        Ok((host, offset))
    };
    value::items(value).iter().map(one).collect()
}

/// In lower case and with no dot at its end, so that equal names compare equal.
fn name(text: &str) -> Result<HostName, Diagnostic> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let is_label = |label: &str| {
        (1..=MAX_LABEL).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(is_allowed)
    };
    let mut labels = name.strip_prefix("*.").unwrap_or(&name).split('.');
    if name.len() <= MAX_LENGTH && labels.all(is_label) {
        return Ok(name.into());
    }
    let hint = if text.contains("://") {
        "give only the name, such as \"wiki.example.com\""
    } else if text.contains([',', ' ']) {
        "give each name its own quotes: [\"a.example.com\", \"b.example.com\"]"
    } else if text.contains('/') {
        "an app gets every path of its names, so leave the path out"
    } else if text.contains(':') {
        "the port of all names is port in [routes]"
    } else if text.contains('*') {
        "\"*\" can stand only for the whole first part, as in \"*.example.com\""
    } else if !text.is_ascii() {
        "write it in its ASCII form, with \"xn--\", as `idn2 NAME` prints it"
    } else {
        "a name has parts of up to 63 letters, digits, \"-\" and \"_\", with a dot between them"
    };
    Err(Diagnostic::bad_value(text, "is not a host name").hint(hint))
}

/// The value of a `Host` header, which may have a port.
pub fn header(value: &Value) -> Result<String, Diagnostic> {
    let text = value::text(value)?;
    match text.trim().parse::<Authority>() {
        Ok(authority) if !text.contains('@') => Ok(authority.to_string()),
        _ => Err(Diagnostic::bad_value(&text, "is not a host name")),
    }
}
