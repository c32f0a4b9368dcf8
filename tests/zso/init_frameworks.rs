//! `zso init` on the files that the popular frameworks begin a project with.

use crate::init::{Files, finds, project_of, refuses, written};

const VENV: (&str, &str) = (".venv/bin/python", "");
const FASTAPI: &str = "from fastapi import FastAPI\n\napp = FastAPI()\n";
const FLASK_FACTORY: &str =
    "from flask import Flask\n\ndef create_app():\n    app = Flask(__name__)\n    return app\n";

fn package(scripts: &[(&str, &str)]) -> String {
    let scripts: serde_json::Map<_, _> = (scripts.iter())
        .map(|&(name, line)| (name.into(), line.into()))
        .collect();
    serde_json::json!({ "scripts": scripts }).to_string()
}

#[track_caller]
fn advises(files: Files, steps: &str) {
    let init = project_of(files).zso("init --listen 0").succeeds();
    init.says(&[&format!("Next:\n{steps}  zso start\n")]);
}

#[test]
fn a_start_script_is_used_only_once_its_build_exists() {
    #[rustfmt::skip]
    let frameworks = [
        ("next dev", "next start", ".next/BUILD_ID", Some(3000), Some(3000)),
        ("react-router dev", "react-router-serve ./build/server/index.js", "build/server/index.js", Some(5173), None),
        ("nuxt dev", "node .output/server/index.mjs", ".output/server/index.mjs", Some(3000), None),
    ];
    for (dev, start, built, dev_port, port) in frameworks {
        let text = package(&[("dev", dev), ("build", "make"), ("start", start)]);
        let scripts = ("package.json", text.as_str());
        // Next's development server leaves this folder too.
        finds(&[scripts, (".next/trace", "")], "npm run dev", dev_port);
        finds(&[scripts, (built, "")], "npm start", port);
    }
}

#[test]
fn with_no_development_server_the_build_is_the_next_step() {
    let only_start = package(&[("build", "tsc"), ("start", "node dist/index.js")]);
    advises(&[("package.json", &only_start)], "  npm run build\n");
    let builds = package(&[("build", "tsc"), ("start", "tsc && node dist/index.js")]);
    advises(&[("package.json", &builds)], "");
}

#[test]
fn a_development_server_gets_its_default_port_or_that_of_its_settings() {
    for (line, default, settings) in [
        ("vite dev", 5173, "vite.config.ts"),
        ("astro dev", 4321, "astro.config.mjs"),
        ("nuxt dev", 3000, "nuxt.config.ts"),
        ("ng serve", 4200, "angular.json"),
        ("webpack serve", 8080, "webpack.config.js"),
        ("remix vite:dev", 5173, "vite.config.ts"),
    ] {
        let text = package(&[("dev", line)]);
        let scripts = ("package.json", text.as_str());
        finds(&[scripts], "npm run dev", Some(default));
        let own = (settings, "{\n  \"port\": 4455\n}\n");
        finds(&[scripts, own], "npm run dev", Some(4455));
    }
}

#[test]
fn only_a_server_with_a_loading_page_gets_ready() {
    for (line, is_set) in [("nuxt dev", true), ("vite", false)] {
        let project = project_of(&[("package.json", &package(&[("dev", line)]))]);
        project.zso("init --listen 0").succeeds();
        assert_eq!(written(&project).get("ready").is_some(), is_set);
    }
}

#[test]
fn django_gets_gunicorn_if_it_requires_it() {
    let (manage, wsgi) = (("manage.py", ""), ("shop/wsgi.py", ""));
    finds(&[manage, wsgi], "python3 manage.py runserver $PORT", None);
    let needs = ("requirements.txt", "gunicorn\n");
    let command = ".venv/bin/python -m gunicorn shop.wsgi";
    finds(&[manage, wsgi, needs, VENV], command, None);
}

#[test]
fn a_fastapi_app_is_found_where_projects_keep_it() {
    let uvicorn = |app| format!(".venv/bin/python -m uvicorn {app} --port $PORT");
    let typed = "\u{feff}import fastapi\r\napi: fastapi.FastAPI = fastapi.FastAPI(\r\n)\r\n";
    let factory = FLASK_FACTORY.replace("Flask", "FastAPI");
    for (file, command) in [
        (("main.py", FASTAPI), uvicorn("main:app")),
        (("app/main.py", typed), uvicorn("app.main:api")),
        (("shop.py", &factory), uvicorn("shop:create_app --factory")),
        (
            ("src/shop/api.py", FASTAPI),
            format!("PYTHONPATH=src {}", uvicorn("shop.api:app")),
        ),
    ] {
        finds(&[file, ("test_it.py", FASTAPI), VENV], &command, None);
    }
    refuses(&[("a.py", FASTAPI), ("b.py", FASTAPI)], 1, &["a.py, b.py"]);
    let bare = [("main.py", FASTAPI), VENV];
    advises(&bare, "  .venv/bin/python -m pip install uvicorn\n");
    advises(&[bare[0], bare[1], (".venv/bin/uvicorn", "")], "");
}

#[test]
fn a_flask_app_or_its_factory_is_found() {
    let flask = |app| format!("python3 -m flask --app {app} run --port $PORT");
    let assets = ("package.json", r#"{"scripts": {"dev": "tailwindcss"}}"#);
    let hello = ("hello.py", "app = Flask(__name__)\n");
    finds(&[hello, assets], &flask("hello:app"), None);
    let factory = ("blog/__init__.py", FLASK_FACTORY);
    finds(&[factory], &flask("'blog:create_app()'"), None);
    let made = ("wsgi.py", "application = create_app('live')\n");
    let needs = ("requirements.txt", "gunicorn\n");
    let command = "python3 -m gunicorn wsgi:application";
    finds(&[factory, made, needs], command, None);
}

#[test]
fn init_says_so_when_the_python_is_not_the_projects_own() {
    const WARNING: &str = "no working virtual environment";
    let marked = [("py 3/pyvenv.cfg", ""), ("py 3/bin/python", "")];
    let cases: [(Files, _, _); 5] = [
        (&[], "python3", true),
        (&[(".venv/pyvenv.cfg", "")], "python3", true),
        (&marked, "'py 3/bin/python'", false),
        (&[("uv.lock", "")], ".venv/bin/python", false),
        (&[("poetry.lock", "")], "poetry run python", false),
    ];
    for (files, python, warns) in cases {
        let project = project_of(&[files, &[("manage.py", "")]].concat());
        let init = project.zso("init --listen 0").succeeds();
        assert_eq!(init.stderr.contains(WARNING), warns, "{}", init.stderr);
        init.says(&[&format!("  {python} manage.py")]);
    }

    let project = project_of(&[("manage.py", "")]);
    let python = project.write("../home/shop/bin/python", "");
    let init = project.shell("VIRTUAL_ENV=$HOME/shop zso init --listen 0");
    init.succeeds()
        .complains(&[WARNING, "active in this shell"]);
    let command = written(&project)["command"].as_str().unwrap().to_owned();
    assert!(command.starts_with(python.canonicalize().unwrap().to_str().unwrap()));
}

#[test]
fn a_procfile_runs_the_programs_of_the_projects_virtual_environment() {
    let several = "./migrate && gunicorn app:wsgi";
    for (line, command) in [
        ("gunicorn app:wsgi", ".venv/bin/gunicorn app:wsgi"),
        (several, &format!(". .venv/bin/activate && {several}")),
        ("./server", "./server"),
    ] {
        let procfile = ("Procfile", &*format!("web: {line}\n"));
        finds(&[procfile, VENV, (".venv/bin/gunicorn", "")], command, None);
    }
}

#[test]
fn laravel_gets_artisan_and_not_the_server_for_its_assets() {
    let laravel = [
        ("artisan", ""),
        ("public/index.php", ""),
        ("composer.json", "{}"),
        ("package.json", r#"{"scripts": {"dev": "vite"}}"#),
        ("vite.config.js", ""),
    ];
    finds(&laravel, "php artisan serve --port $PORT", None);
    let steps = "  composer install\n  npm install && npm run build\n";
    advises(&laravel, steps);
    finds(&laravel[1..], "php -S 127.0.0.1:$PORT -t public", None);
}
