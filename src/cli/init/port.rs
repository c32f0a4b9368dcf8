//! Finds the port that a command will bind: from its words, else from the scripts and sources
//! that it runs, else from the habit of its server.
//!
//! `PORT` is set to `appPort`, so a fixed port is also right for an app that reads `PORT`.

use std::path::{Path, PathBuf};

use super::source::{self, glance};
use crate::config;

/// Scripts may call each other in a circle.
const MAX_SCRIPT_DEPTH: usize = 4;

/// Servers by the words that start them, with the port that they take if given none.
const HABITS: &[(&[&str], u16)] = &[
    (&["puma"], 9292),
    (&["rackup"], 9292),
    (&["unicorn"], 8080),
    (&["rails"], 3000),
    (&["vite", "preview"], 4173),
    (&["vite"], 5173),
    (&["astro"], 4321),
    (&["ng", "serve"], 4200),
    (&["next"], 3000),
    (&["nuxt"], 3000),
    (&["nuxi"], 3000),
    (&["react-router", "dev"], 5173),
    (&["remix", "vite:dev"], 5173),
    (&["webpack", "serve"], 8080),
    (&["webpack-dev-server"], 8080),
    (&["vue-cli-service", "serve"], 8080),
    (&["parcel"], 1234),
    (&["gatsby", "develop"], 8000),
    (&["docusaurus"], 3000),
    (&["react-scripts"], 3000),
    (&["flask"], 5000),
    (&["uvicorn"], 8000),
    (&["fastapi"], 8000),
    (&["runserver"], 8000),
    (&["http.server"], 8000),
];

/// Programs by the file in which a project may give them another port, but for its extension.
const SETTINGS: &[(&str, &str)] = &[
    ("vite", "vite.config"),
    ("react-router", "vite.config"),
    ("remix", "vite.config"),
    ("astro", "astro.config"),
    ("nuxt", "nuxt.config"),
    ("nuxi", "nuxt.config"),
    ("webpack", "webpack.config"),
    ("webpack-dev-server", "webpack.config"),
    ("ng", "angular"),
    ("nest", "src/main"),
];

#[derive(Debug, PartialEq, Eq)]
pub enum DetectedPort {
    /// The app takes it from `PORT`.
    Variable,
    Fixed {
        number: u16,
        source: String,
    },
    Unknown,
}

fn fixed(number: u16, source: impl Into<String>) -> DetectedPort {
    let source = source.into();
    DetectedPort::Fixed { number, source }
}

pub fn of(command: &str, dir: &Path) -> DetectedPort {
    match of_command(command, dir, 0) {
        Some(port @ DetectedPort::Fixed { .. }) => port,
        other => in_dotenv(dir).or(other).unwrap_or(DetectedPort::Unknown),
    }
}

fn in_dotenv(dir: &Path) -> Option<DetectedPort> {
    let variables = config::read_env_file(&dir.join(".env"), None).ok()?;
    let (_, value) = variables.iter().find(|(name, _)| name == "PORT")?;
    Some(fixed(number(value)?, "set in .env"))
}

fn of_command(command: &str, dir: &Path, depth: usize) -> Option<DetectedPort> {
    if command.contains("$PORT") || command.contains("${PORT") {
        return Some(DetectedPort::Variable);
    }
    let words = shlex::split(command)?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let programs: Vec<&str> = words.iter().flat_map(|w| w.rsplit('/').next()).collect();
    (in_arguments(&words).map(|number| fixed(number, "set in its command")))
        .or_else(|| in_script(&words, dir, depth))
        .or_else(|| in_settings(&words, &programs, dir))
        .or_else(|| by_habit(&programs))
        .or_else(|| in_sources(&sources(&words, dir), dir))
}

fn number(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

fn in_arguments(words: &[&str]) -> Option<u16> {
    let names = "-p --port PORT -b --bind -l --listen -S -addr --addr -Dserver.port --server.port \
                 runserver http.server";
    words.iter().enumerate().find_map(|(index, word)| {
        let next = || Some((*word, *words.get(index + 1)?));
        let (name, value) = word.split_once('=').or_else(next)?;
        names.split(' ').find(|known| *known == name)?;
        number(value.rsplit(':').next()?)
    })
}

/// Looks into the script of package.json that the command runs.
fn in_script(words: &[&str], dir: &Path, depth: usize) -> Option<DetectedPort> {
    let managers = ["npm", "yarn", "pnpm", "bun"];
    let manager = words.iter().rposition(|word| managers.contains(word))?;
    let name = words[manager + 1..].iter().find(|&&word| word != "run")?;
    let package = source::package_json(dir).ok()??;
    let script = package["scripts"][name].as_str();
    let script = script.or((*name == "start").then_some("node server.js"))?;
    (depth < MAX_SCRIPT_DEPTH).then(|| of_command(script, dir, depth + 1))?
}

/// Servers whose port is in a file of their own.
fn in_settings(words: &[&str], programs: &[&str], dir: &Path) -> Option<DetectedPort> {
    let after = |flag| words.iter().skip_while(move |&&word| word != flag).nth(1);
    let in_files = |files: &[&str]| {
        let texts = files.iter().map(|file| dir.join(file));
        let texts: Vec<_> = texts.map(|path| (path.clone(), glance(&path))).collect();
        in_sources(&texts, dir)
    };
    let settings = SETTINGS.iter().find(|(name, _)| programs.contains(name));
    if programs.contains(&"puma") {
        in_files(&[after("-C").unwrap_or(&"config/puma.rb")])
    } else if let Some((_, stem)) = settings.filter(|_| !programs.contains(&"preview")) {
        let files = ["js", "ts", "mjs", "mts", "cjs", "json"].map(|end| format!("{stem}.{end}"));
        in_files(&files.each_ref().map(String::as_str))
    } else if programs.contains(&"gunicorn") {
        in_files(&[after("-c").unwrap_or(&"gunicorn.conf.py")]).or(Some(DetectedPort::Variable))
    } else {
        source::is_spring_boot(&dir.join(after("-jar")?)).then(|| of_spring_boot(dir))
    }
}

fn of_spring_boot(dir: &Path) -> DetectedPort {
    let folders = ["config/", "", "src/main/resources/"].into_iter();
    let mut files = folders.flat_map(|folder| {
        ["properties", "yml", "yaml"].map(|kind| format!("{folder}application.{kind}"))
    });
    let found = files.find_map(|file| {
        let text = glance(&dir.join(&file));
        let value = server_port(&text)?;
        Some(match number(value.trim_matches(['"', '\''])) {
            Some(number) => fixed(number, format!("set in {file}")),
            None if value.contains("${PORT") => DetectedPort::Variable,
            None => fixed(first_port(value)?, format!("set in {file}")),
        })
    });
    found.unwrap_or_else(|| fixed(8080, "the default of Spring Boot"))
}

/// The value of `server.port`, as a property or nested in YAML.
fn server_port(text: &str) -> Option<&str> {
    let mut section = "";
    text.lines().find_map(|line| {
        let (key, value) = line.split_once(['=', ':'])?;
        if !key.starts_with([' ', '#']) {
            section = key.trim();
        }
        let key = key.trim();
        (key == "server.port" || (section, key) == ("server", "port")).then_some(value.trim())
    })
}

fn by_habit(programs: &[&str]) -> Option<DetectedPort> {
    let (words, number) = (HABITS.iter())
        .find(|(words, _)| programs.windows(words.len()).any(|found| found == *words))?;
    Some(fixed(
        *number,
        format!("the default of {}", words.join(" ")),
    ))
}

/// The code that the command runs.
fn sources(words: &[&str], dir: &Path) -> Vec<(PathBuf, String)> {
    let is_script = |word: &&&str| {
        let extension = word.rsplit_once('.').map(|(_, extension)| extension);
        extension.is_some_and(|found| ["js", "mjs", "cjs", "ts", "py", "rb"].contains(&found))
    };
    match words {
        ["go", "run", package, ..] => source::texts_in(&dir.join(package), "go"),
        ["cargo", "run", ..] => (["src", "src/bin"].iter())
            .flat_map(|folder| source::texts_in(&dir.join(folder), "rs"))
            .collect(),
        _ => {
            let named = words.iter().skip_while(|&&word| word != "node").nth(1);
            let paths = words.iter().filter(is_script).chain(named);
            let paths = paths.map(|file| dir.join(file));
            paths.map(|path| (path.clone(), glance(&path))).collect()
        }
    }
}

/// A port on a line that listens; else a use of `PORT`; else a variable with a telling name.
fn in_sources(texts: &[(PathBuf, String)], dir: &Path) -> Option<DetectedPort> {
    let is_comment = |line: &str| ["#", "//", "/*", "* "].iter().any(|c| line.starts_with(c));
    let lines = || {
        let lines = texts
            .iter()
            .flat_map(|(path, text)| text.lines().map(move |line| (path, line.trim_start())));
        lines.filter(|(_, line)| !is_comment(line))
    };
    let reads_variable = |line: &str| {
        let forms = ["env.PORT", "\"PORT\"", "'PORT'"];
        forms.iter().any(|form| line.contains(form))
    };
    let beside = |names: &[&str]| {
        lines().find_map(|(path, line)| {
            let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.find(|word| names.iter().any(|name| word.eq_ignore_ascii_case(name)))?;
            if reads_variable(line) {
                return Some(DetectedPort::Variable);
            }
            let file = path.strip_prefix(dir).unwrap_or(path).components();
            let file: PathBuf = file.collect();
            Some(fixed(
                first_port(line)?,
                format!("set in {}", file.display()),
            ))
        })
    };
    let variable = || lines().any(|(_, line)| reads_variable(line));
    beside(&["listen", "ListenAndServe", "bind", "SocketAddr"])
        .or_else(|| variable().then_some(DetectedPort::Variable))
        .or_else(|| beside(&["port", "addr", "address", "run"]))
}

/// The first number that is more likely a port than a count or a part of an address.
fn first_port(line: &str) -> Option<u16> {
    let words = line.split(|c: char| !c.is_alphanumeric() && c != '.' && c != '_');
    (words.filter_map(number)).find(|port| matches!(port, 80 | 443 | 1025..))
}
