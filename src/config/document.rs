//! Reads zso.toml: its top level, `[defaults]` and each `[apps.NAME]`, then the files that it
//! includes. The cost is linear in the files, and the first fault ends the load.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::admin::{ADMIN, AdminDraft};
use super::draft::{Draft, Fleet};
use super::error::{Error, Fault, quoted};
use super::include::{self, Files, Source};
use super::keys::{KEYS, Key, Unset};
use super::kind::About;
use super::pattern::Pattern;
use super::value::{self, Entry, Value};
use super::{Config, Limits, Name, SelfPreservation, name, spelling, tables};

const MAX_APPS: usize = 100_000;

/// A key of the top level.
pub(super) struct Section {
    pub name: &'static str,
    pub help: &'static str,
    pub content: Content,
}

pub(super) enum Content {
    Apps,
    Defaults,
    Include,
    /// A table about the supervisor as a whole, which only the main file may have.
    Supervisor {
        fields: fn() -> Vec<About>,
        read: fn(&Value, &mut Supervision) -> Result<(), Fault>,
    },
}

/// The tables about the supervisor as a whole.
#[derive(Default)]
pub(super) struct Supervision {
    admin: AdminDraft,
    limits: Limits,
    self_preservation: SelfPreservation,
}

macro_rules! supervisor_table {
    ($name:literal, $fields:expr, $field:ident, $help:literal) => {
        Section {
            name: $name,
            help: $help,
            content: Content::Supervisor {
                fields: || tables::about($fields),
                read: |value, target| {
                    tables::read(value, concat!("[", $name, "]"), $fields, &mut target.$field)
                },
            },
        }
    };
}

pub(super) static SECTIONS: &[Section] = &[
    Section {
        name: "apps",
        help: "The apps, each a table under its name.",
        content: Content::Apps,
    },
    Section {
        name: "defaults",
        help: "Keys for the apps of this file and of those that it includes.",
        content: Content::Defaults,
    },
    Section {
        name: "include",
        help: "Patterns of further files with apps, such as \"apps/*.toml\".",
        content: Content::Include,
    },
    supervisor_table! { "admin", ADMIN, admin,
    "The ports on which zso answers monitors and balancers." },
    supervisor_table! { "limits", tables::LIMITS, limits,
    "Limits on all apps together." },
    supervisor_table! { "selfPreservation", tables::SELF_PRESERVATION, self_preservation,
    "When failed health checks are not believed." },
];

const APP_HINT: &str = "an app is a table such as [apps.web], with a command and a listen key";

/// `path` is absolute. Relative paths in the file start at its folder.
pub fn load(path: &Path) -> Result<Config, Error> {
    let mut reader = Reader::default();
    let main = reader.files.main(path)?;
    reader.read(&main, Draft::default())?;
    if let Some((name, fault)) = reader.fleet.bad_fallback() {
        let (source, offset) = &reader.origins[name];
        return Err(source.error(fault.at(*offset)));
    }
    let Supervision {
        admin,
        limits,
        self_preservation,
    } = reader.supervision;
    let admin = admin.finish(&reader.fleet.claims);
    Ok(Config {
        admin: admin.map_err(|fault| main.error(fault))?,
        apps: reader.fleet.into_apps(),
        limits,
        self_preservation,
    })
}

/// Tries the apps of a text that is in no file.
pub(super) fn check(text: String) -> Result<(), Fault> {
    let source = Rc::new(Source::of_text(text));
    Reader::default()
        .parse(&source, &mut Draft::default())
        .map(drop)
}

#[derive(Default)]
struct Reader {
    files: Files,
    fleet: Fleet,
    /// The file and offset of each app's table.
    origins: HashMap<Name, (Rc<Source>, usize)>,
    supervision: Supervision,
}

impl Reader {
    /// The file's own apps come before those that it includes.
    fn read(&mut self, source: &Rc<Source>, mut defaults: Draft) -> Result<(), Error> {
        let patterns = self.parse(source, &mut defaults);
        let patterns = patterns.map_err(|fault| source.error(fault))?;
        let included = self.files.included(source, &patterns)?;
        (included.iter()).try_for_each(|source| self.read(source, defaults.clone()))
    }

    /// Returns the patterns of the file's `include`.
    fn parse(&mut self, source: &Rc<Source>, defaults: &mut Draft) -> Result<Vec<Pattern>, Fault> {
        let Source { text, base, .. } = &**source;
        // The parser bounds nesting itself.
        check_density(text)?;
        let root = DeTable::parse(text).map_err(|error| syntax_fault(&error, text))?;
        let root = Spanned::new(root.span(), DeValue::Table(root.into_inner()));

        let (mut apps, mut patterns) = (Vec::new(), Vec::new());
        let sections = value::entries(&root)?;
        for (section, entry) in value::recognize(
            sections,
            "the top level",
            SECTIONS,
            |section| section.name,
            explain_top_level,
        )? {
            match section.content {
                Content::Apps => {
                    apps = value::entries(entry.value)
                        .map_err(|fault| fault.about("apps").hint(APP_HINT))?;
                }
                Content::Defaults => read_defaults(entry, base, defaults)?,
                Content::Include => patterns = include::patterns(entry.value, base)?,
                Content::Supervisor { .. } if source.is_included() => {
                    let cause = format!("[{}] cannot be in an included file", section.name);
                    let hint = "it concerns all apps, so move it to the main file";
                    return Err(Fault::new(cause).hint(hint).at(entry.offset));
                }
                Content::Supervisor { read, .. } => read(entry.value, &mut self.supervision)?,
            }
        }

        if apps.is_empty() && patterns.is_empty() && !source.is_included() {
            return Err(Fault::new("the file has no apps").hint(APP_HINT).at(0));
        }
        if let Some(excess) = apps.get(MAX_APPS - self.origins.len()) {
            let cause = format!("there are more than {MAX_APPS} apps");
            return Err(Fault::new(cause).at(excess.offset));
        }
        for app in apps {
            let read = self.read_app(app, defaults.clone(), source);
            read.map_err(|fault| fault.at(app.offset))?;
        }
        Ok(patterns)
    }

    fn read_app(
        &mut self,
        table: Entry,
        mut draft: Draft,
        source: &Rc<Source>,
    ) -> Result<(), Fault> {
        name::check(table.key)?;
        if let Some((first, offset)) = self.origins.get(table.key) {
            let cause = format!("app \"{}\" is also in {}", table.key, first.place(*offset));
            return Err(Fault::new(cause).hint("give one of them another name"));
        }
        let own = read_keys(table, &header(table.key), &mut draft)?;
        let name = Name::from(table.key);
        self.fleet.add(name.clone(), draft, &own, &source.base)?;
        self.origins.insert(name, (source.clone(), table.offset));
        Ok(())
    }
}

/// The parser spends about 1 kB on a table and 150 bytes on a value, so size alone does not bound
/// its memory.
fn check_density(text: &str) -> Result<(), Fault> {
    for (marks, what, limit) in [
        (b"[{.".as_slice(), "dots and opening brackets", 500_000),
        (
            b"]},=\n",
            "line ends, commas, equals signs and closing brackets",
            2_000_000,
        ),
    ] {
        let mut found = text
            .bytes()
            .enumerate()
            .filter(|(_, byte)| marks.contains(byte));
        if let Some((offset, _)) = found.nth(limit) {
            return Err(Fault::new(format!("the file has more than {limit} {what}"))
                .hint("split it into several with include")
                .at(offset));
        }
    }
    Ok(())
}

fn read_defaults(table: Entry, base: &Path, defaults: &mut Draft) -> Result<(), Fault> {
    let keys = read_keys(table, "[defaults]", defaults)?;
    // The apps of an included file have another base.
    if keys.iter().any(|(key, _)| key.name == "dir") {
        defaults.home.dir = base.join(&defaults.home.dir);
    }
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

/// Applies the keys of `table` to `draft`, and returns them with their offsets.
fn read_keys(
    table: Entry,
    header: &str,
    draft: &mut Draft,
) -> Result<Vec<(&'static Key, usize)>, Fault> {
    let entries =
        value::entries(table.value).map_err(|fault| fault.about(header).hint(APP_HINT))?;
    let explain = |entry: Entry| {
        if spelling::same(entry.key, "include") {
            return Some("it belongs above the file's first table".to_owned());
        }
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
