//! Django, FastAPI and Flask projects, and the Python that has their packages.

use std::env;
use std::path::Path;

use super::server::{Server, at_most_one, word};
use super::source::{self, glance, names_in};
use crate::cli::Result;

const FACTORY: &str = "create_app";

/// The project's own virtual environment.
fn venv(dir: &Path) -> Option<String> {
    let is_marked = |name: &String| dir.join(name).join("pyvenv.cfg").is_file();
    let usual = [".venv", "venv", "env"].map(str::to_owned).into_iter();
    let mut folders = usual.chain(names_in(dir).into_iter().filter(is_marked));
    folders.find(|folder| dir.join(folder).join("bin/python").is_file())
}

/// A command line as it runs with the project's virtual environment active.
pub fn in_venv(line: &str, dir: &Path) -> String {
    let (Some(venv), Some(words)) = (venv(dir), shlex::split(line)) else {
        return line.to_owned();
    };
    let bin = format!("{venv}/bin");
    let is_there = |name: &String| !name.contains('/') && dir.join(&bin).join(name).is_file();
    let is_simple = !line.contains([';', '&', '|']);
    match words.iter().position(is_there) {
        None => line.to_owned(),
        Some(0) if is_simple => format!("{}/{line}", word(&bin)),
        Some(_) => format!(". {}/activate && {line}", word(&bin)),
    }
}

/// Runs `arguments` with the project's Python, or says which other one it takes.
fn run_by_python(origin: &str, arguments: &str, dir: &Path) -> Server {
    let server = |python: &str| Server::new(origin, format!("{python} {arguments}"));
    if let Some(venv) = venv(dir) {
        return server(&word(&format!("{venv}/bin/python")));
    }
    if dir.join("uv.lock").is_file() {
        return Server {
            prepare: vec!["uv sync".into()],
            ..server(".venv/bin/python")
        };
    }
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].map(env::var);
    let mut active = active.iter().flatten().map(|at| format!("{at}/bin/python"));
    let (python, which) = match active.find(|python| Path::new(python).is_file()) {
        Some(python) => (word(&python), "the one that is active in this shell"),
        None if dir.join("poetry.lock").is_file() => return server("poetry run python"),
        None if dir.join("Pipfile").is_file() => return server("pipenv run python"),
        None => ("python3".to_owned(), "the one on zso's PATH"),
    };
    let warning = format!(
        "found no working virtual environment in the project, so the command uses {python}, {which}\n  \
         if the project's packages are elsewhere, put that Python in the command"
    );
    Server {
        warnings: vec![warning],
        ..server(&python)
    }
}

/// gunicorn if the project requires it, else the framework's own server.
fn wsgi(origin: &str, app: Option<&str>, framework: &str, own: &str, dir: &Path) -> Server {
    let lists = ["requirements.txt", "pyproject.toml", "Pipfile"];
    let has_gunicorn = (lists.iter()).any(|file| glance(&dir.join(file)).contains("gunicorn"));
    if let Some(app) = app.filter(|_| has_gunicorn) {
        return run_by_python(origin, &format!("-m gunicorn {}", word(app)), dir);
    }
    let note = format!("{framework}'s development server. For production, use gunicorn.");
    Server {
        notes: vec![note],
        ..run_by_python(origin, own, dir)
    }
}

pub fn django(dir: &Path) -> Result<Option<Server>> {
    if !dir.join("manage.py").is_file() {
        return Ok(None);
    }
    let mut packages = names_in(dir).into_iter();
    let package = packages.find(|package| dir.join(package).join("wsgi.py").is_file());
    let app = package.map(|package| format!("{package}.wsgi"));
    let own = "manage.py runserver $PORT";
    Ok(Some(wsgi("manage.py", app.as_deref(), "Django", own, dir)))
}

pub fn fastapi(dir: &Path) -> Result<Option<Server>> {
    let Some(app) = find_app("FastAPI", dir)? else {
        return Ok(None);
    };
    let target = word(&format!("{}:{}", app.module, app.name));
    let factory = if app.name == FACTORY {
        " --factory"
    } else {
        ""
    };
    let arguments = format!("-m uvicorn {target}{factory} --port $PORT");
    let mut server = run_by_python(&app.file, &arguments, dir);
    // FastAPI alone brings no server.
    if let Some(venv) = venv(dir).filter(|venv| !dir.join(venv).join("bin/uvicorn").exists()) {
        server.prepare.push(if dir.join("uv.lock").is_file() {
            "uv add uvicorn".into()
        } else {
            format!("{}/bin/python -m pip install uvicorn", word(&venv))
        });
    }
    Ok(Some(app.importable_by(server)))
}

pub fn flask(dir: &Path) -> Result<Option<Server>> {
    let Some(app) = find_app("Flask", dir)? else {
        return Ok(None);
    };
    let call = if app.name == FACTORY { "()" } else { "" };
    let target = format!("{}:{}{call}", app.module, app.name);
    let own = format!("-m flask --app {} run --port $PORT", word(&target));
    Ok(Some(Server {
        usual_port: 5000,
        ..app.importable_by(wsgi(&app.file, Some(&target), "Flask", &own, dir))
    }))
}

/// A variable that holds the application, or the function that makes it.
struct App {
    file: String,
    module: String,
    name: String,
}

impl App {
    fn new(file: &str, name: &str) -> App {
        let path = file.strip_prefix("src/").unwrap_or(file);
        let path = path.trim_end_matches(".py").trim_end_matches("/__init__");
        App {
            file: file.to_owned(),
            module: path.replace('/', "."),
            name: name.to_owned(),
        }
    }

    fn importable_by(&self, mut server: Server) -> Server {
        if self.file.starts_with("src/") {
            server.command.insert_str(0, "PYTHONPATH=src ");
        }
        server
    }
}

fn find_app(class: &str, dir: &Path) -> Result<Option<App>> {
    let texts = modules(dir);
    let is_factory = |text: &str| {
        text.contains(&format!("{class}(")) && text.contains(&format!("\ndef {FACTORY}("))
    };
    let factories = texts.iter().filter(|(_, text)| is_factory(text));
    let factories: Vec<_> = factories.map(|(file, _)| App::new(file, FACTORY)).collect();
    let makes_app = |callee: &str| callee == class || callee == FACTORY && !factories.is_empty();
    let variables = texts.iter().filter_map(|(file, text)| {
        let calls = text.lines().filter_map(assigned_call);
        let names = calls.filter_map(|(name, callee)| makes_app(callee).then_some(name));
        Some(App::new(file, names.min_by_key(|&name| name != "app")?))
    });
    let mut apps: Vec<_> = variables.collect();
    if apps.is_empty() {
        apps = factories;
    }
    let is_usual = |app: &App| ["main", "app", "wsgi", "app.main"].contains(&&*app.module);
    if apps.iter().any(is_usual) {
        apps.retain(is_usual);
    }
    let files = apps.iter().map(|app| app.file.clone()).collect();
    at_most_one(files, &format!("{class} apps"))?;
    Ok(apps.pop())
}

/// The files where an application is usually made, with their texts.
fn modules(dir: &Path) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for root in ["", "src/"] {
        let names = names_in(&dir.join(root)).into_iter();
        let names = names.filter(|name| !name.starts_with('.') && !name.contains("test"));
        for name in names {
            if name.ends_with(".py") {
                files.push(format!("{root}{name}"));
            } else if name != "src" {
                let inner = ["__init__", "main", "app", "api"];
                files.extend(inner.map(|module| format!("{root}{name}/{module}.py")));
            }
        }
    }
    let files = files.into_iter().filter(|file| dir.join(file).is_file());
    let texts = files.map(|file| (file.clone(), glance(&dir.join(file))));
    texts.take(source::MAX_SOURCES).collect()
}

/// `app` and `Flask` for `app: Flask = flask.Flask(…`, if the line is not indented.
fn assigned_call(line: &str) -> Option<(&str, &str)> {
    let (target, value) = line.split_once('=')?;
    let name = target.split(':').next()?.trim_end();
    let (callee, _) = value.split_once('(')?;
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    is_name.then_some((name, callee.trim().rsplit('.').next()?))
}
