//! `zso init` finds a project's command and port, and what it writes works as it is.

use std::fs;

use toml::{Table, Value};

use crate::rig::{Project, assert_mentions};

pub type Files<'a> = &'a [(&'a str, &'a str)];

const SPRING_JAR: &str = "PK\u{1}\u{2}BOOT-INF/classes/";
const GO_MOD: (&str, &str) = ("go.mod", "module hello\n");
const GO_MAIN: &str = "package main\nfunc main() { http.ListenAndServe(\":8090\", nil) }\n";

pub fn project_of(files: Files) -> Project {
    let project = Project::new();
    for (name, text) in files {
        project.write(name, text);
    }
    project
}

pub fn written(project: &Project) -> Value {
    let text = fs::read_to_string(project.dir().join("zso.toml")).unwrap();
    text.parse::<Table>().unwrap()["apps"]["project"].clone()
}

#[track_caller]
pub fn finds(files: Files, command: &str, app_port: Option<i64>) {
    let project = project_of(files);
    let init = project.zso(&format!("init --listen {}", project.address()));
    init.succeeds().says(&["zso start"]);
    let app = written(&project);
    assert_eq!(app["command"].as_str(), Some(command));
    assert_eq!(app.get("appPort").and_then(Value::as_integer), app_port);
    assert!(app.get("idleTimeout").is_some());
}

#[track_caller]
pub fn refuses(files: Files, code: i32, parts: &[&str]) {
    let project = project_of(files);
    project.zso("init").exits(code).complains(parts);
    assert!(!project.dir().join("zso.toml").exists());
}

#[test]
fn a_procfile_is_served_as_written_with_its_dotenv() {
    let procfile = "\u{feff}# processes\r\nrelease: ./migrate\r\nWeb : $SERVER\r\n";
    let project = project_of(&[("Procfile", procfile), (".env", "SERVER=test-server\n")]);
    let web = project.address();
    project.zso(&format!("init --listen {web}")).succeeds();
    project.zso("check").succeeds();
    project.start();
    web.get("/").served();
    let text = fs::read_to_string(project.dir().join("zso.toml")).unwrap();
    assert_mentions(&text, &["does not run: release"]);
}

#[test]
fn the_port_in_a_command_is_found() {
    for (command, port) in [
        ("gunicorn app:wsgi", None),
        ("gunicorn -b 0.0.0.0:8001 app:wsgi", Some(8001)),
        ("uvicorn app:asgi --port=${PORT:-5000}", None),
        ("uvicorn app:asgi", Some(8000)),
        ("PORT=4000 ./server", Some(4000)),
        ("php -S localhost:8002", Some(8002)),
        ("bundle exec puma", Some(9292)),
        ("./server --name 'a \"b\" \\ c'", None),
    ] {
        finds(&[("Procfile", &format!("web: {command}\n"))], command, port);
    }
}

#[test]
fn graceful_is_set_only_where_the_command_is_a_server_known_to_be_so() {
    for (command, is_graceful) in [
        ("gunicorn app:wsgi", true),
        (".venv/bin/python -m gunicorn shop.wsgi", true),
        ("MODE=live exec /opt/venv/bin/uvicorn app:asgi", true),
        ("bundle exec puma -C config/puma.rb", true),
        ("npm start", false),
        ("python3 manage.py runserver $PORT", false),
        ("bundle exec rackup", false),
        ("node server.js --name puma", false),
        ("./wrapper gunicorn app:wsgi", false),
        ("gunicorn app:wsgi & node front.js", false),
    ] {
        let project = project_of(&[("Procfile", &format!("web: {command}\n"))]);
        project
            .zso(&format!("init --listen {}", project.address()))
            .succeeds();
        let graceful = written(&project).get("graceful").and_then(Value::as_bool);
        assert_eq!(graceful, is_graceful.then_some(true), "{command}");
    }
}

#[test]
fn a_node_project_is_followed_into_its_scripts_and_code() {
    let start = ("package.json", r#"{"scripts": {"start": "node app.js"}}"#);
    let fixed = "// app.listen(1111)\nconst db = { port: 5432 };\napp.listen(4100);";
    finds(&[start, ("app.js", fixed)], "npm start", Some(4100));
    let variable = "const port = process.env.PORT || 4100;\napp.listen(port);";
    finds(&[start, ("app.js", variable)], "npm start", None);
    let named = "const port = 4200;\napp.listen(port);";
    finds(
        &[("package.json", "{}"), ("server.js", named)],
        "node server.js",
        Some(4200),
    );
    let dev = ("package.json", r#"{"scripts": {"dev": "vite"}}"#);
    finds(&[dev, ("pnpm-lock.yaml", "")], "pnpm run dev", Some(5173));
    let circle = r#"{"scripts": {"start": "npm run a", "a": "npm start"}}"#;
    finds(&[("package.json", circle)], "npm start", None);
}

#[test]
fn puma_gets_the_port_that_it_binds() {
    let (rack, gems) = (("config.ru", ""), ("Gemfile", "gem 'puma'\n"));
    let assets = ("package.json", r#"{"scripts": {"dev": "vite"}}"#);
    finds(&[rack, assets], "puma", Some(9292));
    for (line, port) in [
        ("port 3100", Some(3100)),
        ("port ENV.fetch(\"PORT\", 3000)", None),
    ] {
        finds(
            &[rack, gems, ("config/puma.rb", line)],
            "bundle exec puma",
            port,
        );
    }
}

#[test]
fn go_and_cargo_programs_are_run_from_source() {
    finds(&[GO_MOD, ("main.go", GO_MAIN)], "go run .", Some(8090));
    let nested = ("cmd/api/main.go", GO_MAIN);
    finds(&[GO_MOD, nested], "go run ./cmd/api", Some(8090));
    let main = ("src/main.rs", "SocketAddr::from(([127, 0, 0, 1], 3030))");
    finds(
        &[("Cargo.toml", ""), main],
        "cargo run --release",
        Some(3030),
    );
}

#[test]
fn a_spring_boot_jar_gets_the_port_that_it_binds() {
    let (jar, command) = (("target/shop.jar", SPRING_JAR), "java -jar target/shop.jar");
    finds(&[jar, ("target/shop-sources.jar", "")], command, Some(8080));
    let yaml = "redis:\n  port: 6379\nserver:\n  port: 8181\n";
    for (file, text, port) in [
        ("application.properties", "server.port = 8282\n", Some(8282)),
        ("application.properties", "server.port=${PORT:80}\n", None),
        ("src/main/resources/application.yml", yaml, Some(8181)),
    ] {
        finds(&[jar, (file, text)], command, port);
    }
    finds(&[("my app.jar", "PK")], "java -jar 'my app.jar'", None);
}

#[test]
fn a_given_command_gets_the_next_port_if_its_own_is_taken() {
    let project = Project::new();
    let taken = project.address().port();
    let _holder = std::net::TcpListener::bind(("127.0.0.1", taken)).unwrap();
    project
        .zso(&format!("init -- ./server --port {taken}"))
        .succeeds();
    let app = written(&project);
    assert_eq!(app["appPort"].as_integer(), Some(taken.into()));
    assert!(app["listen"].as_integer().unwrap() > taken.into());
}

#[test]
fn what_is_unclear_gets_a_reason_and_no_file() {
    refuses(&[], 1, &["found no server", "zso init -- "]);
    refuses(&[("a.jar", ""), ("b.jar", "")], 1, &["a.jar, b.jar"]);
    refuses(&[("pom.xml", "")], 1, &["build it first"]);
    refuses(&[("package.json", "{\n,}")], 2, &["package.json", "line 2"]);
    refuses(&[("Procfile", "web: a\nweb: b\n")], 2, &["Procfile:2"]);
    refuses(&[("Procfile", "node server.js\n")], 2, &["Procfile:1"]);
    refuses(
        &[("Procfile", "web: echo 'a $PORT\n")],
        2,
        &["never closed"],
    );
}

#[test]
fn nothing_is_overwritten_not_even_through_a_link() {
    let project = project_of(&[("Procfile", "web: test-server\n"), ("zso.toml", "mine")]);
    let file = project.dir().join("zso.toml");
    project.zso("init").exits(1).complains(&["exists"]);
    assert_eq!(fs::read_to_string(&file).unwrap(), "mine");

    project
        .shell("rm zso.toml && ln -s elsewhere zso.toml")
        .succeeds();
    project.zso("init").exits(1).complains(&["exists"]);
    assert!(!project.dir().join("elsewhere").exists());
}

#[test]
fn a_start_with_no_file_points_to_init() {
    Project::new()
        .zso("start")
        .exits(2)
        .complains(&["zso init"]);
}
