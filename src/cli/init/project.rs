//! Finds the command that serves a project. Where several would do, it asks and does not guess.

use std::path::Path;

use anyhow::anyhow;

use super::server::{GIVE_COMMAND, Server, at_most_one, word};
use super::source::{self, names_in};
use super::{compose, node, python};
use crate::cli::{Error, Result};

pub fn detect(dir: &Path) -> Result<Server> {
    // Projects in other languages often have a package.json for their assets.
    #[rustfmt::skip]
    let kinds = [
        procfile, compose::of_own_code, python::django, rack, php, go, cargo,
        python::fastapi, python::flask, node::detect, jar, compose::detect,
    ];
    for kind in kinds {
        if let Some(mut server) = kind(dir)? {
            if let Some(file) = compose::file(dir).filter(|_| server.stack.is_none()) {
                let note = format!("zso does not start the services of {file}.");
                server.notes.push(note);
            }
            return Ok(server);
        }
    }
    Err(anyhow!(
        "found no server in {}\n  zso looks for a Procfile with a web line, a Django, FastAPI or \
         Flask app, config.ru,\n  artisan or public/index.php, a Go or Cargo program, a \
         package.json with a start script,\n  a jar, and a Compose file\n  {GIVE_COMMAND}",
        dir.display()
    )
    .into())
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
        ..Server::new(&file, python::in_venv(command, dir))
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
    let lacks_gems = !gems.is_empty() && !dir.join("Gemfile.lock").exists();
    Ok(Some(Server {
        usual_port: 3000,
        prepare: Vec::from_iter(lacks_gems.then(|| "bundle install".into())),
        ..Server::new("config.ru", command.into())
    }))
}

fn php(dir: &Path) -> Result<Option<Server>> {
    let servers = [
        ("artisan", "php artisan serve --port $PORT"),
        ("public/index.php", "php -S 127.0.0.1:$PORT -t public"),
    ];
    let found = (servers.into_iter()).find(|(file, _)| dir.join(file).is_file());
    let lacks = |list, folder| dir.join(list).is_file() && !dir.join(folder).exists();
    let mut prepare = Vec::new();
    if lacks("composer.json", "vendor") {
        prepare.push("composer install".into());
    }
    // A page that uses Vite's assets fails until they are built.
    if ["vite.config.js", "vite.config.ts"].map(|file| lacks(file, "public/build")) != [false; 2] {
        prepare.push("npm install && npm run build".into());
    }
    Ok(found.map(|(file, command)| Server {
        prepare,
        notes: vec!["PHP's development server. For production, use php-fpm.".into()],
        ..Server::new(file, command.into())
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
        prepare: vec!["cargo build --release".into()],
        ..Server::compiled("Cargo.toml", "cargo run --release".into())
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
