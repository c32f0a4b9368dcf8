//! What `zso init` writes serves a real server with no edit.

use std::fs;

use crate::site::{DEBIAN_PYTHON, Site};

#[track_caller]
fn serves_after_init(site: &Site, origin: &str) {
    let Site { project, web } = site;
    let init = project.zso(&format!("init --listen {web}"));
    init.succeeds().says(&[origin]);
    project.start();
    assert!(web.get("/").served().body.ends_with("hello\n"));
    web.assert_not_widened();
    project.stop();
}

/// puma binds 9292 whatever `PORT` says.
#[test]
fn puma() {
    serves_after_init(&Site::needing(&["puma"]), "config.ru");
}

#[test]
fn npm() {
    let site = Site::needing(&["npm"]);
    fs::remove_file(site.project.dir().join("config.ru")).unwrap();
    serves_after_init(&site, "package.json");
}

#[test]
fn a_procfile_with_gunicorn() {
    let site = Site::needing(&["gunicorn"]);
    site.project.write("Procfile", "web: gunicorn app:wsgi\n");
    serves_after_init(&site, "Procfile");
}

/// A project with nothing but `files`.
fn site_of(programs: &[&str], files: &[(&str, &str)]) -> Site {
    let site = Site::needing(programs);
    site.output_of("rm ./*");
    for (name, text) in files {
        site.project.write(name, text);
    }
    site
}

/// One that has the modules of Debian's packages.
fn with_venv(site: Site) -> Site {
    let options = "--without-pip --system-site-packages";
    site.output_of(&format!("{DEBIAN_PYTHON} -m venv {options} .venv"));
    site
}

#[test]
fn fastapi() {
    let main = "from fastapi import FastAPI, Response\napp = FastAPI()\n\
                @app.get('/')\ndef root(): return Response('hello\\n')\n";
    let site = with_venv(site_of(&["uvicorn"], &[("app/main.py", main)]));
    serves_after_init(&site, "app/main.py");
}

#[test]
fn flask_alone_and_under_gunicorn() {
    let factory = "from flask import Flask\ndef create_app():\n    app = Flask(__name__)\n    \
                   app.add_url_rule('/', 'root', lambda: 'hello\\n')\n    return app\n";
    for (requirements, server) in [("flask", "-m flask"), ("flask\ngunicorn", "-m gunicorn")] {
        let files = [
            ("blog/__init__.py", factory),
            ("requirements.txt", requirements),
        ];
        serves_after_init(&with_venv(site_of(&["flask", "gunicorn"], &files)), server);
    }
}

#[test]
fn php() {
    let site = site_of(&["php"], &[("public/index.php", "hello\n")]);
    serves_after_init(&site, "public/index.php");
}

/// The engine is a script, as for the recipe.
#[test]
fn a_compose_file() {
    let site = Site::needing(&["python3", "curl"]);
    let published = site.project.address();
    let stack = format!("services:\n  web:\n    build: .\n    ports: ['{published}:80']\n");
    site.project.write("compose.yaml", stack);
    site.output_of("mkfifo orders replies && install docker.sh ../bin/docker");
    let engine = format!("env PORT={} sh engine.sh", published.port());
    let _engine = site.project.spawn(&engine);
    site.project
        .zso(&format!("init --listen {}", site.web))
        .succeeds();
    site.project.start();
    site.web.get("/").served();
    site.project.zso("stop").succeeds();
    assert!(published.refuses());
}
