//! Reads zso.toml: its top level, `[defaults]` and each `[apps.NAME]`, then the files that it
//! includes. The time is linear in the size of the files, and the first error ends the load.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::addresses::AddressTable;
use super::app_list::AppList;
use super::include::{ConfigFile, FileSet};
use super::pattern::{self, Pattern};
use super::routes::check_routes;
use crate::config::error::{Diagnostic, Error, quoted};
use crate::config::model::{Address, AdminSettings, AppName, Config};
use crate::config::parse::name;
use crate::config::parse::value::{self, TableEntry};
use crate::config::schema::keys::{AppBuilder, AppKey, KEYS};
use crate::config::schema::sections::{AdminTable, GlobalTables, SECTIONS, SectionType};
use crate::config::spelling;

const MAX_APPS: usize = 100_000;

const APP_HINT: &str = "an app is a table such as [apps.web], with a command and a listen key";

/// `path` is absolute. Relative paths in the file start at its folder.
pub fn load(path: &Path) -> Result<Config, Error> {
    let mut loader = Loader::default();
    let main = loader.files.main(path)?;
    loader.read(&main, AppBuilder::default())?;
    let apps = &loader.app_list;
    if let Some((name, error)) = apps.bad_fallback().or_else(|| apps.bad_needs()) {
        let (source, offset) = &loader.origins[name];
        return Err(source.error(error.at(*offset)));
    }
    let admin = check_admin(loader.global.admin, &loader.app_list.addresses);
    let apps = loader.app_list.into_apps();
    let routes = check_routes(loader.global.routes, &apps, path, &main.base);
    Ok(Config {
        admin: admin.map_err(|error| main.error(error))?,
        routes: routes.map_err(|error| main.error(error))?,
        apps,
        limits: loader.global.limits,
        self_preservation: loader.global.self_preservation,
    })
}

/// Checks the apps of a text that is not in a file.
pub fn check_text(text: String) -> Result<(), Diagnostic> {
    let source = Rc::new(ConfigFile::of_text(text));
    Loader::default().parse(&source, &mut AppBuilder::default())?;
    Ok(())
}

/// The admin ports must not conflict with those of the apps, or with each other.
fn check_admin(admin: AdminTable, apps: &AddressTable) -> Result<AdminSettings, Diagnostic> {
    let mut own = AddressTable::default();
    for (key, port) in [("listen", admin.listen), ("agent", admin.agent)] {
        let Some((address, offset)) = port else {
            continue;
        };
        let address = Address::Tcp(address);
        let other = match apps.conflict(&address) {
            Some((app, other)) => format!("{other} of app \"{app}\""),
            None if own.add(&key.into(), &address).is_ok() => continue,
            None => "listen in [admin]".to_owned(),
        };
        let cause = format!("{key} in [admin] is {address}, which clashes with {other}");
        return Err(Diagnostic::new(cause)
            .hint("give each a port of its own")
            .at(offset));
    }
    Ok(AdminSettings {
        listen: admin.listen.map(|(address, _)| address),
        agent: admin.agent.map(|(address, _)| address),
        offline_delay: admin.offline_delay,
    })
}

#[derive(Default)]
struct Loader {
    files: FileSet,
    app_list: AppList,
    /// The file and offset of each app's table.
    origins: HashMap<AppName, (Rc<ConfigFile>, usize)>,
    global: GlobalTables,
}

impl Loader {
    /// The file's own apps come before those that it includes.
    fn read(&mut self, source: &Rc<ConfigFile>, mut defaults: AppBuilder) -> Result<(), Error> {
        let patterns = self.parse(source, &mut defaults);
        let patterns = patterns.map_err(|error| source.error(error))?;
        let included = self.files.included(source, &patterns)?;
        (included.iter()).try_for_each(|source| self.read(source, defaults.clone()))
    }

    /// Returns the patterns of the file's `include`.
    fn parse(
        &mut self,
        source: &Rc<ConfigFile>,
        defaults: &mut AppBuilder,
    ) -> Result<Vec<Pattern>, Diagnostic> {
        let ConfigFile { text, base, .. } = &**source;
        // The parser bounds nesting itself.
        check_density(text)?;
        let root = DeTable::parse(text).map_err(|error| syntax_error(&error, text))?;
        let root = Spanned::new(root.span(), DeValue::Table(root.into_inner()));

        let (mut apps, mut patterns) = (Vec::new(), Vec::new());
        let sections = value::entries(&root)?;
        for (section, entry) in value::match_keys(
            sections,
            "the top level",
            SECTIONS,
            |section| section.name,
            explain_top_level,
        )? {
            match section.content {
                SectionType::Apps => {
                    apps = value::entries(entry.value)
                        .map_err(|error| error.context("apps").hint(APP_HINT))?;
                }
                SectionType::Defaults => read_defaults(entry, base, defaults)?,
                SectionType::Include => patterns = pattern::parse_all(entry.value, base)?,
                SectionType::Supervisor { .. } if source.is_included() => {
                    let cause = format!("[{}] cannot be in an included file", section.name);
                    let hint = "it concerns all apps, so move it to the main file";
                    return Err(Diagnostic::new(cause).hint(hint).at(entry.offset));
                }
                SectionType::Supervisor { read, .. } => read(entry.value, &mut self.global)?,
            }
        }

        if apps.is_empty() && patterns.is_empty() && !source.is_included() {
            return Err(Diagnostic::new("the file has no apps").hint(APP_HINT).at(0));
        }
        if let Some(excess) = apps.get(MAX_APPS - self.origins.len()) {
            let cause = format!("there are more than {MAX_APPS} apps");
            return Err(Diagnostic::new(cause).at(excess.offset));
        }
        for app in apps {
            let read = self.read_app(app, defaults.clone(), source);
            read.map_err(|error| error.at(app.offset))?;
        }
        Ok(patterns)
    }

    fn read_app(
        &mut self,
        table: TableEntry,
        mut builder: AppBuilder,
        source: &Rc<ConfigFile>,
    ) -> Result<(), Diagnostic> {
        name::check(table.key)?;
        if let Some((first, offset)) = self.origins.get(table.key) {
            let cause = format!("app \"{}\" is also in {}", table.key, first.place(*offset));
            return Err(Diagnostic::new(cause).hint("give one of them another name"));
        }
        let own = read_keys(table, &header(table.key), &mut builder)?;
        let name = AppName::from(table.key);
        self.app_list
            .add(name.clone(), builder, &own, &source.base)?;
        self.origins.insert(name, (source.clone(), table.offset));
        Ok(())
    }
}

/// The parser spends about 1 kB on a table and 150 bytes on a value, so size alone does not bound
/// its memory.
fn check_density(text: &str) -> Result<(), Diagnostic> {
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
            let cause = format!("the file has more than {limit} {what}");
            let hint = "split it into several with include";
            return Err(Diagnostic::new(cause).hint(hint).at(offset));
        }
    }
    Ok(())
}

fn read_defaults(
    table: TableEntry,
    base: &Path,
    defaults: &mut AppBuilder,
) -> Result<(), Diagnostic> {
    let keys = read_keys(table, "[defaults]", defaults)?;
    // The apps of an included file have another base.
    if keys.iter().any(|(key, _)| key.name == "dir") {
        defaults.home.dir = base.join(&defaults.home.dir);
    }
    if let Some((key, offset)) = keys.iter().find(|(key, _)| key.is_per_app()) {
        let cause = format!("\"{}\" cannot be in [defaults]", key.name);
        return Err(Diagnostic::new(cause)
            .hint("each app has its own")
            .at(*offset));
    }
    Ok(())
}

/// Applies the keys of `table` to `builder`, and returns them with their offsets.
fn read_keys(
    table: TableEntry,
    header: &str,
    builder: &mut AppBuilder,
) -> Result<Vec<(&'static AppKey, usize)>, Diagnostic> {
    let entries =
        value::entries(table.value).map_err(|error| error.context(header).hint(APP_HINT))?;
    let explain = |entry: TableEntry| {
        if spelling::same(entry.key, "include") {
            return Some("it belongs above the file's first table".to_owned());
        }
        let whole = self::header(&format!("{}.{}", table.key, entry.key));
        looks_like_app(entry).then(|| format!("a name with a dot needs quotes: {whole}"))
    };
    value::match_keys(entries, header, KEYS, |key| key.name, explain)?
        .into_iter()
        .map(|(key, entry)| match key.apply(builder, entry.value) {
            Ok(()) => Ok((key, entry.offset)),
            Err(error) => Err(error.context(format!("bad {} in {header}", key.name))),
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

fn looks_like_app(entry: TableEntry) -> bool {
    value::entries(entry.value)
        .is_ok_and(|keys| keys.iter().any(|key| spelling::same(key.key, "command")))
}

fn explain_top_level(entry: TableEntry) -> Option<String> {
    if KEYS.iter().any(|key| spelling::same(entry.key, key.name)) {
        Some("it belongs below a header such as [apps.web]".to_owned())
    } else {
        looks_like_app(entry).then(|| format!("did you mean {}?", header(entry.key)))
    }
}

/// The parser's message, with a hint for the common mistakes.
fn syntax_error(error: &toml::de::Error, text: &str) -> Diagnostic {
    let span = error.span().unwrap_or_default();
    let found = text.get(span.clone()).unwrap_or_default();
    let message = error.message();
    let error = Diagnostic::new(format!("invalid TOML: {message}")).at(span.start);
    let line_start = text
        .get(..span.start)
        .and_then(|before| before.rfind('\n'))
        .map_or(0, |end| end + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    if message.contains("duplicate key") {
        error.hint(format!("{} is already set above", quoted(found)))
    } else if message.contains("recurs") {
        Diagnostic::new("tables or lists are nested too deeply").at(span.start)
    } else if line.contains(['“', '”', '‘', '’']) {
        error.hint("the line has curly quotes; use straight ones")
    } else if line.contains('\u{a0}') {
        error.hint("the line has a no-break space; use an ordinary one")
    } else if message.contains("unquoted key") {
        error.hint("put the name in quotes, as in [apps.\"café\"]")
    } else if message.contains("escape") {
        error.hint("in 'single quotes' a backslash is an ordinary character")
    } else if line.contains('=') && !line.contains(['"', '\'']) {
        error.hint(
            "a value that is not a plain number needs quotes: \"90s\", \"0660\", \"0.0.0.0:80\"",
        )
    } else {
        error
    }
}
