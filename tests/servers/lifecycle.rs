//! Each server goes through hibernation, idle stop, wake and recycles, loses no client and leaves
//! nothing.

use std::io::{self, BufRead, BufReader, Write};

use crate::nginx::NGINX;
use crate::rig::{Address, Load};
use crate::site::Site;

type Ask = fn(&Address) -> io::Result<String>;

fn http(web: &Address) -> io::Result<String> {
    match web.try_get("/")? {
        reply if reply.status == 200 && reply.body.ends_with("hello\n") => Ok(reply.body),
        reply => Err(io::Error::other(format!("{reply:?}"))),
    }
}

fn ping(web: &Address) -> io::Result<String> {
    let mut socket = web.try_connect()?.socket;
    socket.write_all(b"PING\r\n")?;
    let mut reply = String::new();
    BufReader::new(socket).read_line(&mut reply)?;
    match &*reply {
        "+PONG\r\n" => Ok(reply),
        _ => Err(io::Error::other(format!("{reply:?}"))),
    }
}

#[track_caller]
fn lives_and_sleeps(site: &Site, command: &str) {
    lives_and_sleeps_asked(site, command, "", http);
}

#[track_caller]
fn lives_and_sleeps_asked(site: &Site, command: &str, keys: &str, ask: Ask) {
    let Site { project, web } = site;
    site.start(command, keys);
    ask(web).expect("the first client was lost");
    (site.hibernates_and_wakes("web", || ask(web))).expect("the client that woke it was lost");
    project.stop();

    site.start(
        command,
        &format!("idleTimeout = 1\nmaxRequests = 20\n{keys}"),
    );
    project.assert_only_the_supervisor_runs();

    ask(web).expect("the first client was lost");
    if let Address::Tcp(_) = web {
        web.assert_not_widened();
    }
    let app = project.wait_for_state("web", "asleep");
    assert_eq!((app.starts, app.last_stop.as_deref()), (1, Some("idle")));
    project.assert_only_the_supervisor_runs();

    ask(web).expect("the client after the idle stop was lost");
    let address = web.clone();
    let flood = Load::steady(4).of(move || ask(&address));
    for starts in 3..=5 {
        flood.let_pass(20);
        project.wait_for_app("web", |app| app.starts >= starts || flood.is_over());
    }
    flood.stop();
    let app = project.app("web");
    assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
    assert_eq!(app.last_error, None);

    project.stop();
    assert!(web.refuses());
}

/// The hosts that servers bind by default or by habit, none of them zso's 127.0.0.1.
#[track_caller]
fn is_served_on_loopback_alone_whatever_it_binds(site: &Site, command: &str) {
    for host in ["::1", "0.0.0.0", "::"] {
        site.project.configure(format!(
            "[apps.web]\ncommand = '{command}'\nlisten = 'localhost:{}'\nenv.HOST = '{host}'",
            site.web.port()
        ));
        site.project.start();
        http(&site.web).unwrap_or_else(|error| panic!("bound to {host}: {error}"));
        site.web.assert_not_widened();
        site.project.stop();
    }
}

#[test]
fn node() {
    let site = Site::needing(&["node"]);
    lives_and_sleeps(&site, "node server.js");
    is_served_on_loopback_alone_whatever_it_binds(&site, "node server.js");
}

#[test]
fn node_cluster() {
    lives_and_sleeps(&Site::needing(&["node"]), "node cluster.js");
}

#[test]
fn npm_start() {
    lives_and_sleeps(&Site::needing(&["npm"]), "npm start");
}

#[test]
fn python_http_server() {
    lives_and_sleeps(&Site::needing(&["python3"]), "python3 -m http.server $PORT");
}

#[test]
fn gunicorn_on_tcp() {
    lives_and_sleeps(&Site::needing(&["gunicorn"]), "gunicorn -w 3 app:wsgi");
}

#[test]
fn gunicorn_on_a_unix_socket() {
    let site = Site::needing(&["gunicorn"]).on_unix();
    lives_and_sleeps(&site, "gunicorn -w 3 -b unix:web.sock app:wsgi");
}

/// Under a shell, `LISTEN_PID` is not gunicorn's, so it unlinks the path and binds by itself.
#[test]
fn gunicorn_that_binds_its_unix_socket_itself() {
    let site = Site::needing(&["gunicorn"]).on_unix();
    site.project
        .write("run.sh", "gunicorn -w 3 -b unix:web.sock app:wsgi\nexit\n");
    lives_and_sleeps(&site, "sh run.sh");
}

#[test]
fn uvicorn() {
    lives_and_sleeps(
        &Site::needing(&["uvicorn"]),
        "uvicorn --port $PORT app:asgi",
    );
}

#[test]
fn twisted() {
    let command = "twistd3 --nodaemon --pidfile= web --listen tcp:$PORT --path .";
    lives_and_sleeps(&Site::needing(&["twistd3"]), command);
}

#[test]
fn php() {
    lives_and_sleeps(&Site::needing(&["php"]), "php -S localhost:$PORT");
}

#[test]
fn static_go() {
    let site = Site::needing(&["go"]).built_by("env CGO_ENABLED=0 go build -o server server.go");
    lives_and_sleeps(&site, "./server");
    is_served_on_loopback_alone_whatever_it_binds(&site, "./server");
}

#[test]
fn java() {
    let site = Site::needing(&["java", "javac"]).built_by("javac Server.java");
    lives_and_sleeps(&site, "java Server");
    is_served_on_loopback_alone_whatever_it_binds(&site, "java Server");
}

#[test]
fn java_on_an_inherited_channel() {
    let site = Site::needing(&["java", "javac"]).built_by("javac Inherited.java");
    lives_and_sleeps_asked(&site, "java Inherited", "handoff = 'stdin'", http);
}

#[test]
fn puma() {
    lives_and_sleeps(&Site::needing(&["puma"]), "puma --port $PORT");
}

#[test]
fn nginx_in_the_foreground() {
    lives_and_sleeps(&Site::needing(&["nginx"]), NGINX);
}

#[test]
fn nginx_as_a_daemon() {
    lives_and_sleeps(
        &Site::needing(&["nginx"]),
        "nginx -p . -e stderr -c nginx.conf",
    );
}

#[test]
fn lighttpd() {
    lives_and_sleeps(
        &Site::needing(&["lighttpd"]),
        "lighttpd -D -f lighttpd.conf",
    );
}

#[test]
fn haproxy() {
    lives_and_sleeps(&Site::needing(&["haproxy"]), "haproxy -f haproxy.cfg");
}

#[test]
fn redis() {
    let site = Site::needing(&["redis-server"]);
    lives_and_sleeps_asked(&site, "redis-server --port $PORT --save ''", "", ping);
}

#[test]
fn asio() {
    let site = Site::needing(&["g++"]).built_by("g++ -pthread -o server server.cpp");
    lives_and_sleeps(&site, "./server");
}
