//! Reads zso.toml: its top level, `[defaults]` and each `[apps.NAME]`. The cost is linear
//! in the file, and the first fault ends the load.

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::draft::{Draft, Fleet};
use super::error::{Error, Fault, quoted};
use super::file::{self, MEGABYTE};
use super::keys::{KEYS, Key, Unset};
use super::value::{self, Entry};
use super::{Config, name, spelling, tables};

const MAX_SIZE: usize = 16 * MEGABYTE;
const MAX_APPS: usize = 100_000;

#[derive(Clone, Copy)]
enum Section {
    Apps,
    Defaults,
    Limits,
    SelfPreservation,
}

const SECTIONS: &[(&str, Section)] = &[
    ("apps", Section::Apps),
    ("defaults", Section::Defaults),
    ("limits", Section::Limits),
    ("selfPreservation", Section::SelfPreservation),
];

const APP_HINT: &str = "an app is a table such as [apps.web], with a command and a listen key";

/// `path` is absolute. Relative paths in the file start at its folder.
pub fn load(path: &Path) -> Result<Config, Error> {
    let text = file::read_text(path, MAX_SIZE)?;
    let base = path.parent().unwrap_or(path);
    parse(&text, base).map_err(|fault| fault.in_file(path, text.as_bytes()))
}

pub(super) fn parse(text: &str, base: &Path) -> Result<Config, Fault> {
    // The parser bounds nesting itself.
    let root = DeTable::parse(text).map_err(|error| syntax_fault(&error, text))?;
    let root = Spanned::new(root.span(), DeValue::Table(root.into_inner()));

    let mut defaults = Draft::default();
    let mut apps = Vec::new();
    let (mut limits, mut self_preservation) = Default::default();
    let sections = value::entries(&root)?;
    for ((_, section), entry) in value::recognize(
        sections,
        "the top level",
        SECTIONS,
        |s| s.0,
        explain_top_level,
    )? {
        match section {
            Section::Defaults => read_defaults(entry, &mut defaults)?,
            Section::Limits => tables::read(entry.value, "[limits]", tables::LIMITS, &mut limits)?,
            Section::SelfPreservation => {
                tables::read(
                    entry.value,
                    "[selfPreservation]",
                    tables::SELF_PRESERVATION,
                    &mut self_preservation,
                )?;
            }
            Section::Apps => {
                apps = value::entries(entry.value)
                    .map_err(|fault| fault.about("apps").hint(APP_HINT))?;
            }
        }
    }

    if apps.is_empty() {
        return Err(Fault::new("the file has no apps").hint(APP_HINT).at(0));
    }
    if let Some(excess) = apps.get(MAX_APPS) {
        return Err(
            Fault::new(format!("the file has more than {MAX_APPS} apps")).at(excess.offset),
        );
    }
    let mut fleet = Fleet::default();
    for app in apps {
        read_app(app, defaults.clone(), base, &mut fleet).map_err(|fault| fault.at(app.offset))?;
    }
    Ok(Config {
        limits,
        self_preservation,
        ..fleet.into_config()?
    })
}

fn read_defaults(table: Entry, defaults: &mut Draft) -> Result<(), Fault> {
    let keys = read_keys(table, "[defaults]", defaults)?;
    match keys.iter().find(|(key, _)| key.default == Unset::Required) {
        Some(&(key, offset)) => Err(Fault::new(format!(
            "\"{}\" cannot be in [defaults]",
            key.name
        ))
        .hint("each app has its own")
        .at(offset)),
        None => Ok(()),
    }
}

fn read_app(table: Entry, mut draft: Draft, base: &Path, fleet: &mut Fleet) -> Result<(), Fault> {
    name::check(table.key)?;
    let own = read_keys(table, &header(table.key), &mut draft)?;
    fleet.add(table.key, draft, &own, base)
}

/// Applies the keys of `table` to `draft`, and returns them with their offsets.
fn read_keys(
    table: Entry,
    header: &str,
    draft: &mut Draft,
) -> Result<Vec<(&'static Key, usize)>, Fault> {
    let entries =
        value::entries(table.value).map_err(|fault| fault.about(header).hint(APP_HINT))?;
    let explain = |entry: Entry| {
        let whole = self::header(&format!("{}.{}", table.key, entry.key));
        looks_like_app(entry).then(|| format!("a name with a dot needs quotes: {whole}"))
    };
    value::recognize(entries, header, KEYS, |key| key.name, explain)?
        .into_iter()
        .map(|(key, entry)| match key.apply(draft, entry.value) {
            Ok(()) => Ok((key, entry.offset)),
            Err(fault) => Err(fault.about(format!("bad {} in {header}", key.name))),
        })
        .collect()
}

/// An app's table header, as TOML wants it written.
fn header(app: &str) -> String {
    if app
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    {
        format!("[apps.{app}]")
    } else {
        format!("[apps.{}]", quoted(app))
    }
}

fn looks_like_app(entry: Entry) -> bool {
    value::entries(entry.value)
        .is_ok_and(|keys| keys.iter().any(|key| spelling::same(key.key, "command")))
}

fn explain_top_level(entry: Entry) -> Option<String> {
    if KEYS.iter().any(|key| spelling::same(entry.key, key.name)) {
        Some("it belongs below a header such as [apps.web]".to_owned())
    } else {
        looks_like_app(entry).then(|| format!("did you mean {}?", header(entry.key)))
    }
}

/// The parser's message, with the way out of the usual slips.
fn syntax_fault(error: &toml::de::Error, text: &str) -> Fault {
    let span = error.span().unwrap_or_default();
    let found = text.get(span.clone()).unwrap_or_default();
    let message = error.message();
    let fault = Fault::new(format!("invalid TOML: {message}")).at(span.start);
    let line_start = text
        .get(..span.start)
        .and_then(|before| before.rfind('\n'))
        .map_or(0, |end| end + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    if message.contains("duplicate key") {
        fault.hint(format!("{} is already set above", quoted(found)))
    } else if message.contains("recurs") {
        Fault::new("tables or lists are nested too deeply").at(span.start)
    } else if line.contains(['“', '”', '‘', '’']) {
        fault.hint("the line has curly quotes; use straight ones")
    } else if line.contains('\u{a0}') {
        fault.hint("the line has a no-break space; use an ordinary one")
    } else if message.contains("unquoted key") {
        fault.hint("put the name in quotes, as in [apps.\"café\"]")
    } else if message.contains("escape") {
        fault.hint("in 'single quotes' a backslash is an ordinary character")
    } else if line.contains('=') && !line.contains(['"', '\'']) {
        fault.hint(
            "a value that is not a plain number needs quotes: \"90s\", \"0660\", \"0.0.0.0:80\"",
        )
    } else {
        fault
    }
}
