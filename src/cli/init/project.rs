//! Finds the command that serves a project. Where several would do, it asks and does not guess.

use std::path::Path;

use anyhow::anyhow;
use serde_json::Value;

use super::source::{self, names_in};
use crate::cli::{Error, Result};

const GIVE_COMMAND: &str = "give the command, as in `zso init -- ./server --port 8000`";

pub struct Server {
    /// Where the command was found.
    pub origin: String,
    /// A line of shell.
    pub command: String,
    /// Where such a server listens by habit.
    pub usual_port: u16,
    pub env_file: Option<&'static str>,
    pub compiles: bool,
    /// What to run once, before the first start.
    pub prepare: Option<String>,
    pub notes: Vec<String>,
}

impl Server {
    pub fn new(origin: &str, command: String) -> Server {
        Server {
            origin: origin.to_owned(),
            command,
            usual_port: 8000,
            env_file: None,
            compiles: false,
            prepare: None,
            notes: Vec::new(),
        }
    }

    fn compiled(origin: &str, command: String) -> Server {
        let note = "This builds first if the code changed. Naming the built program wakes faster.";
        Server {
            usual_port: 8080,
            compiles: true,
            notes: vec![note.into()],
            ..Server::new(origin, command)
        }
    }
}

pub fn detect(dir: &Path) -> Result<Server> {
    // Projects in other languages often have a package.json for their assets.
    for kind in [procfile, django, rack, go, cargo, node, jar] {
        if let Some(server) = kind(dir)? {
            return Ok(server);
        }
    }
    Err(anyhow!(
        "found no server in {}\n  zso looks for a Procfile with a web line, manage.py, config.ru, \
         a Go or Cargo program,\n  a package.json with a start script, and a jar\n  {GIVE_COMMAND}",
        dir.display()
    )
    .into())
}

/// `text` as one word of a shell.
pub fn word(text: &str) -> String {
    shlex::try_quote(text).map_or_else(|_| text.to_owned(), Into::into)
}

fn at_most_one(mut found: Vec<String>, what: &str) -> Result<Option<String>> {
    if found.len() > 1 {
        let found = found.join(", ");
        return Err(anyhow!("found several {what}: {found}\n  {GIVE_COMMAND}").into());
    }
    Ok(found.pop())
}

fn procfile(dir: &Path) -> Result<Option<Server>> {
    let is_procfile = |name: &String| name.eq_ignore_ascii_case("Procfile");
    let Some(file) = names_in(dir).into_iter().find(is_procfile) else {
        return Ok(None);
    };
    let (mut web, mut others) = (None, Vec::new());
    let text = source::read(&dir.join(&file))?;
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let bad = |cause| Error::Usage(format!("{file}:{}: {cause}", index + 1));
        let is_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
        let (name, command) = (line.split_once(':'))
            .map(|(name, command)| (name.trim(), command.trim()))
            .filter(|(name, command)| name.chars().all(is_name) && !command.is_empty())
            .ok_or_else(|| bad("expected a line such as `web: node server.js`"))?;
        if !name.eq_ignore_ascii_case("web") {
            others.push(name);
        } else if web.replace(command).is_some_and(|first| first != command) {
            return Err(bad("this is a second web line; keep one of them"));
        }
    }
    let others = (!others.is_empty()).then(|| others.join(", "));
    let note = others.map(|others| format!("The web line of {file}. zso does not run: {others}."));
    Ok(web.map(|command| Server {
        usual_port: 5000,
        // Whatever runs a Procfile reads this file too.
        env_file: dir.join(".env").is_file().then_some(".env"),
        notes: Vec::from_iter(note),
        ..Server::new(&file, command.to_owned())
    }))
}

fn django(dir: &Path) -> Result<Option<Server>> {
    if !dir.join("manage.py").is_file() {
        return Ok(None);
    }
    let mut in_venv = [".venv/bin/python", "venv/bin/python", "env/bin/python"].into_iter();
    let python = in_venv.find(|python| dir.join(python).is_file());
    let python = python.unwrap_or("python3");
    let has_gunicorn = ["requirements.txt", "pyproject.toml", "Pipfile"]
        .iter()
        .any(|file| source::glance(&dir.join(file)).contains("gunicorn"));
    let mut packages = names_in(dir).into_iter();
    let wsgi = packages.find(|package| dir.join(package).join("wsgi.py").is_file());
    Ok(Some(match wsgi.filter(|_| has_gunicorn) {
        Some(package) => {
            let module = word(&format!("{package}.wsgi"));
            Server::new("manage.py", format!("{python} -m gunicorn {module}"))
        }
        None => Server {
            notes: vec!["Django's development server. For production, use gunicorn.".into()],
            ..Server::new("manage.py", format!("{python} manage.py runserver $PORT"))
        },
    }))
}

fn rack(dir: &Path) -> Result<Option<Server>> {
    if !dir.join("config.ru").is_file() {
        return Ok(None);
    }
    let gems = source::glance(&dir.join("Gemfile")) + &source::glance(&dir.join("Gemfile.lock"));
    let command = if gems.is_empty() {
        "puma"
    } else if gems.contains("puma") {
        "bundle exec puma"
    } else {
        "bundle exec rackup"
    };
    Ok(Some(Server {
        usual_port: 3000,
        ..Server::new("config.ru", command.into())
    }))
}

fn go(dir: &Path) -> Result<Option<Server>> {
    if !dir.join("go.mod").is_file() {
        return Ok(None);
    }
    let is_program = |package: &String| {
        let texts = source::texts_in(&dir.join(package), "go");
        (texts.iter()).any(|(_, text)| text.lines().any(|line| line.trim() == "package main"))
    };
    let package = match Some(".".to_owned()).filter(is_program) {
        Some(root) => Some(root),
        None => {
            let commands = names_in(&dir.join("cmd")).into_iter();
            let packages = commands.map(|name| format!("./cmd/{name}"));
            let packages = packages.chain(["./cmd".to_owned()]);
            at_most_one(packages.filter(is_program).collect(), "Go programs")?
        }
    };
    Ok(package.map(|package| Server::compiled("go.mod", format!("go run {}", word(&package)))))
}

fn cargo(dir: &Path) -> Result<Option<Server>> {
    if !dir.join("Cargo.toml").is_file() {
        return Ok(None);
    }
    let manifest = source::glance(&dir.join("Cargo.toml"));
    let mut programs = names_in(&dir.join("src/bin"));
    programs
        .iter_mut()
        .for_each(|name| name.insert_str(0, "src/bin/"));
    programs.extend(
        dir.join("src/main.rs")
            .is_file()
            .then(|| "src/main.rs".into()),
    );
    let runs = manifest.contains("default-run")
        || at_most_one(programs, "Rust programs")?.is_some()
        || manifest.contains("[[bin]]");
    Ok(runs.then(|| Server {
        prepare: Some("cargo build --release".into()),
        ..Server::compiled("Cargo.toml", "cargo run --release".into())
    }))
}

fn node(dir: &Path) -> Result<Option<Server>> {
    let Some(package) = source::package_json(dir)? else {
        return Ok(None);
    };
    let declared = package["packageManager"].as_str().unwrap_or_default();
    let locks = [
        ("pnpm", "pnpm-lock.yaml"),
        ("yarn", "yarn.lock"),
        ("bun", "bun.lock"),
        ("bun", "bun.lockb"),
    ];
    let manager = (locks.into_iter())
        .find(|(name, lock)| declared.starts_with(name) || dir.join(lock).exists())
        .map_or("npm", |(name, _)| name);
    let script = |name| package["scripts"][name].as_str().map(|line| (name, line));
    let scripts = ["start", "dev", "serve"].into_iter();
    let entries = package["main"].as_str().into_iter();
    let mut entries = entries.chain(["server.js", "app.js", "index.js"]);
    let command = match scripts.filter_map(script).next() {
        Some(("start", _)) => format!("{manager} start"),
        Some((name, _)) => format!("{manager} run {name}"),
        None => match entries.find(|file| dir.join(file).is_file()) {
            Some(file) => format!("node {}", word(file)),
            None => return Ok(None),
        },
    };
    let has_any = |list: &Value| list.as_object().is_some_and(|list| !list.is_empty());
    let has_dependencies =
        has_any(&package["dependencies"]) || has_any(&package["devDependencies"]);
    let lacks_them = has_dependencies && !dir.join("node_modules").exists();
    Ok(Some(Server {
        usual_port: 3000,
        prepare: lacks_them.then(|| format!("{manager} install")),
        ..Server::new("package.json", command)
    }))
}

fn jar(dir: &Path) -> Result<Option<Server>> {
    let by_products = ["-plain.jar", "-sources.jar", "-javadoc.jar", "-tests.jar"];
    let is_program = |name: &String| {
        name.ends_with(".jar")
            && !name.starts_with("original-")
            && !by_products.iter().any(|end| name.ends_with(end))
    };
    let jars = ["", "target/", "build/libs/"].iter().flat_map(|folder| {
        let names = names_in(&dir.join(folder)).into_iter().filter(is_program);
        names.map(move |name| format!("{folder}{name}"))
    });
    let jar = at_most_one(jars.collect(), "jars")?;
    if jar.is_none()
        && ["pom.xml", "gradlew"]
            .iter()
            .any(|file| dir.join(file).exists())
    {
        return Err(anyhow!("found no jar in target or build/libs; build it first").into());
    }
    Ok(jar.map(|jar| Server {
        usual_port: 8080,
        ..Server::new(&jar, format!("java -jar {}", word(&jar)))
    }))
}
