//! `zso init` on a Compose file finds the published port of the stack's web server.

use crate::init::{Files, project_of, refuses, written};
use crate::rig::Project;

const DATABASE: &str = "services:\n  db:\n    image: postgres\n    ports: ['5432:5432']\n";

/// With a `docker` that has Compose.
fn stack_of(files: Files) -> Project {
    let project = project_of(files);
    project.shell("ln -s /bin/true ../bin/docker").succeeds();
    project
}

fn with_web(ports: &str) -> String {
    format!("{DATABASE}  web:\n    image: nginx\n    ports: {ports}\n")
}

#[track_caller]
fn relays_to(files: Files, flags: &str, upstream: &str) {
    let project = stack_of(files);
    project.zso(&format!("init {flags}")).succeeds();
    project.zso("check").succeeds();
    let app = written(&project);
    assert_eq!(app["command"].as_str(), Some("docker compose up -d"));
    assert_eq!(app["upstream"].as_str(), Some(upstream), "{files:?}");
    assert!(!upstream.ends_with(&format!(":{}", app["listen"])));
}

#[test]
fn each_way_to_publish_a_port_is_read() {
    for (ports, upstream) in [
        ("['8000:3000']", "127.0.0.1:8000"),
        ("\n      - 127.0.0.2:8001:80/tcp # web", "127.0.0.2:8001"),
        ("['[::1]:8002:80', '53:53/udp', 9000]", "[::1]:8002"),
        ("[{target: 80, published: '8003'}]", "127.0.0.1:8003"),
        ("['${UNSET:-8004}:80', '8443:443']", "127.0.0.1:8004"),
        ("['${WEB:-1}:80']", "127.0.0.1:8005"),
        ("['$WEB:80']", "127.0.0.1:8005"),
    ] {
        let text = with_web(ports);
        relays_to(
            &[("compose.yaml", &text), (".env", "WEB=8005")],
            "",
            upstream,
        );
    }
    let merged = "\u{feff}x-web: &web\r\n  ports: ['8006:80']\r\nservices:\r\n  web:\r\n    <<: *web\r\n  \
                  tools:\r\n    profiles: [debug]\r\n    ports: ['8007:80']\r\n";
    relays_to(&[("docker-compose.yml", merged)], "", "127.0.0.1:8006");
    let replaced = "services:\n  web:\n    ports: !override ['8009:80']\n";
    let files = [
        ("compose.yaml", &*with_web("['8008:80']")),
        ("compose.override.yaml", replaced),
    ];
    relays_to(&files, "", "127.0.0.1:8009");
}

#[test]
fn a_project_is_served_by_its_stack_if_that_builds_it_or_the_user_says_so() {
    let (django, beside) = (("manage.py", ""), ("compose.yaml", DATABASE));
    stack_of(&[django, beside]).zso("init").says(&["runserver"]);
    relays_to(&[django, beside], "--compose", "127.0.0.1:5432");
    let built = with_web("['8000:8000']").replace("image: nginx", "build: .");
    relays_to(&[django, ("compose.yaml", &built)], "", "127.0.0.1:8000");
}

#[test]
fn a_port_that_is_open_past_zso_gets_a_warning() {
    for (ports, warns) in [("['8080:80']", true), ("['127.0.0.1:8080:80']", false)] {
        let init = stack_of(&[("compose.yaml", &with_web(ports))]).zso("init");
        assert_eq!(init.succeeds().stderr.contains("bypass zso"), warns);
    }
}

#[test]
fn an_unclear_stack_gets_a_reason_and_no_file() {
    let two = with_web("['3000:3000', '8025:8025']");
    let two = [("compose.yaml", two.as_str())];
    refuses(&two, 1, &["3000 (web), 8025 (web)", "--compose 3000"]);
    relays_to(&two, "--compose 8025", "127.0.0.1:8025");
    for (text, code, cause) in [
        (
            "services:\n  web:\n    ports: [80]\n",
            1,
            "no fixed TCP port",
        ),
        ("", 1, "no fixed TCP port"),
        ("services:\n\tweb: [\n", 2, "line 2"),
    ] {
        refuses(&[("compose.yaml", text)], code, &["compose.yaml", cause]);
    }
    let doubling = (1..60).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let huge = "a0: &a0 x\n".to_owned() + &doubling.collect::<String>();
    refuses(&[("compose.yaml", &huge)], 2, &["not valid YAML"]);
}
