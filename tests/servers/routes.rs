//! The home server of docs/hosts.md, behind Caddy and behind nginx. The files are read from the
//! page itself; only their ports and their `idleTimeout` are changed.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Mutex;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::databases::postgres_site;
use crate::rig::{
    Address, Connection, Load, Project, Running, assert_mentions, in_parallel, wait_until,
};
use crate::site::{DEBIAN_PYTHON, Site};

const PAGE: &str = include_str!("../../docs/hosts.md");
const SERVERS: [(&str, &str); 2] = [("Caddy", "caddy"), ("nginx", "nginx")];

const WIKI: &str = r#"
import subprocess

def wsgi(environ, start_response):
    query = "psql -XAtq -h 127.0.0.1 -p 15432 -U test postgres -c 'select 6 * 7'"
    body = subprocess.check_output(query, shell=True)
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"#;

#[track_caller]
fn block(language: &str, place: usize) -> &'static str {
    let mut blocks = PAGE
        .split("```")
        .filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n'));
    blocks.nth(place).expect("the page has no such block")
}

/// The example's `[routes]` with the web server's own table, and what comes before and after.
fn example(server: &str) -> [&'static str; 3] {
    let whole = block("toml", 0);
    let [routes, sites] = ["[routes]", "[apps.wiki]"].map(|it| whole.find(it).unwrap());
    let front = match server {
        "caddy" => &whole[routes..sites],
        _ => block("toml", 2),
    };
    [&whole[..routes], front, &whole[sites..]]
}

/// A site whose `web` is the web server's port.
struct Home {
    site: Site,
    db: Address,
}

impl Home {
    fn of(site: Site) -> Home {
        site.output_of("command -v caddy nginx curl");
        site.project.write("Caddyfile", block("caddyfile", 0));
        site.project.write("nginx.conf", block("nginx", 0));
        let db = site.project.address();
        Home { site, db }
    }

    /// With the example's apps in their folders. The blog drops its requests on TERM.
    fn with_sites() -> Home {
        let home = Home::of(postgres_site());
        let project = &home.site.project;
        project.write("wiki/app.py", home.on_own_ports(WIKI));
        let blog = "process.argv.push('http'); require('../abrupt.js');";
        project.write("blog/server.js", blog);
        project.write("files/index.html", "files");
        project.write("notes/index.html", "notes");
        home
    }

    fn on_own_ports(&self, text: &str) -> String {
        let ports = [("8080", &self.site.web), ("15432", &self.db)];
        let word = |word: &str| {
            let own = ports.iter().find(|(port, _)| word.trim_end() == *port);
            own.map_or(word.to_owned(), |(port, own)| {
                word.replace(port, &own.port().to_string())
            })
        };
        text.split_inclusive([' ', '\n']).map(word).collect()
    }

    fn configure(&self, toml: &str) {
        self.site.project.configure(self.on_own_ports(toml));
    }

    #[track_caller]
    fn start(&self, toml: &str) {
        self.configure(toml);
        self.site.project.zso("check").succeeds();
        assert_eq!(self.site.project.zso("start").succeeds().stderr, "");
    }

    fn curl_line(&self, host: &str, path: &str, flags: &str) -> String {
        format!(
            "curl -sS {flags} http://{host}.localhost:{}{path}",
            self.site.web.port()
        )
    }

    #[track_caller]
    fn curl(&self, host: &str, path: &str, flags: &str) -> String {
        self.site.output_of(&self.curl_line(host, path, flags))
    }

    fn awake(&self) -> Vec<String> {
        let apps = self.site.project.apps().into_iter();
        apps.filter(|app| app.state != "asleep")
            .map(|app| app.name)
            .collect()
    }
}

/// Keeps its connection until the server says that it closes, and never sends a request twice.
struct Browser {
    front: Address,
    connection: Option<BufReader<socket2::Socket>>,
}

impl Browser {
    fn new(front: &Address) -> Browser {
        Browser {
            front: front.clone(),
            connection: None,
        }
    }

    /// The first line of the reply's body.
    fn post(&mut self, host: &str) -> io::Result<String> {
        let mut connection = match self.connection.take() {
            Some(kept) => kept,
            None => BufReader::new(
                self.front
                    .try_connect()
                    .map(|Connection { socket }| socket)?,
            ),
        };
        let request = format!("POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 4\r\n\r\ntext");
        connection.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && connection.read_line(&mut head)? > 0 {}
        let head = head.to_lowercase();
        let length = head
            .lines()
            .find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let Some(length) = length.filter(|_| head.starts_with("http/1.1 200")) else {
            return Err(io::Error::other(format!("the reply was {head:?}")));
        };
        let mut body = vec![0; length];
        connection.read_exact(&mut body)?;
        self.connection = Some(connection).filter(|_| !head.contains("connection: close"));
        Ok(String::from_utf8_lossy(&body)
            .lines()
            .next()
            .unwrap_or_default()
            .to_owned())
    }
}

/// Makes each of two programs wait, before it starts, until the other has been started too.
fn make_meet(project: &Project, programs: [&str; 2]) {
    for (own, other) in [(programs[0], programs[1]), (programs[1], programs[0])] {
        let real = project.shell(&format!("realpath $(command -v {own})"));
        let script = format!(
            "#!/bin/sh\ntouch $TEST_ROOT/{own}\n\
             until [ -e $TEST_ROOT/{other} ]; do sleep 0.02; done\nexec {} \"$@\"\n",
            real.succeeds().stdout.trim()
        );
        project.write("wrapper", script);
        let install = format!("rm -f ../bin/{own} && install wrapper ../bin/{own}");
        project.shell(&install).succeeds();
    }
}

#[test]
fn only_the_site_that_is_asked_for_wakes_and_everything_sleeps_afterwards() {
    in_parallel(&SERVERS, |&server| {
        let home = Home::with_sites();
        let (project, toml) = (&home.site.project, example(server).concat());
        make_meet(project, ["gunicorn", "postgres"]);
        home.start(&toml);
        project.assert_only_the_supervisor_runs();

        home.curl("unknown", "/", "");
        assert_eq!(home.awake(), [server]);
        home.site.web.assert_not_widened();
        assert_eq!(home.curl("files", "/", "-f"), "files");
        assert_eq!(home.awake(), [server, "files"]);
        // It could not answer if the database were started only by the wiki's query.
        assert_eq!(home.curl("wiki", "/", "-f"), "42");
        assert_eq!(home.awake(), [server, "wiki", "db", "files"]);

        let toml = toml + block("toml", 1);
        home.configure(&toml);
        project.zso("reload").succeeds();
        assert_eq!(home.curl("notes", "/", "-f"), "notes");
        assert!(home.curl("blog", "/", "-f").ends_with("hello"));
        assert_eq!(project.app("wiki").starts, 1);

        home.configure(&toml.replace("10 min", "0.5"));
        project.zso("reload").succeeds();
        wait_until("every app to sleep", || home.awake().is_empty());
        project.assert_only_the_supervisor_runs();
        for app in project.apps() {
            assert_eq!(app.last_error, None, "{}", app.name);
        }
        assert_eq!(home.curl("wiki", "/", "-f"), "42");
    });
}

#[test]
fn keep_alive_browsers_that_post_lose_nothing_through_100_recycles_of_an_abrupt_server() {
    in_parallel(&SERVERS, |&server| {
        let home = Home::with_sites();
        let project = &home.site.project;
        let toml = example(server)
            .concat()
            .replace("maxRequests = 1000", "maxRequests = 5");
        home.start(&toml);
        let (instances, requests) = (Mutex::new(HashSet::new()), Mutex::new(0));
        let browse = || {
            let mut browser = Browser::new(&home.site.web);
            while instances.lock().unwrap().len() <= 100 {
                let instance = browser.post("blog.localhost").unwrap();
                instances.lock().unwrap().insert(instance);
                let mut requests = requests.lock().unwrap();
                *requests += 1;
                assert!(*requests < 50_000, "the blog is not recycled");
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(browse)));
        let requests = requests.into_inner().unwrap();
        let blog = project.wait_for_app("blog", |app| app.connections >= requests);
        assert_eq!((blog.connections, blog.last_error), (requests, None));
        let connections = project.app(server).connections;
        assert!(
            connections < requests / 20,
            "{connections} were not kept alive"
        );
        println!(
            "{server}: {requests} POSTs on {connections} connections, {} starts, none lost",
            blog.starts
        );

        home.configure(&toml.replace("10 min", "0.5"));
        project.zso("reload").succeeds();
        wait_until("every app to sleep", || home.awake().is_empty());
    });
}

#[test]
fn an_upgrade_loses_no_visitor_of_a_web_server_that_is_an_app() {
    in_parallel(&SERVERS, |&server| {
        let home = Home::with_sites();
        let project = &home.site.project;
        home.start(&example(server).concat());
        let routes = || home.site.output_of("stat -c %i sites.*");
        let before = routes();
        let floods = ["wiki.localhost", "blog.localhost"].map(|host| {
            let front = home.site.web.clone();
            Load::steady(2).of(move || Browser::new(&front).post(host))
        });
        for _ in 0..3 {
            floods.iter().for_each(|flood| flood.let_pass(5));
            project.zso("upgrade").succeeds();
        }
        for flood in floods {
            flood.let_pass(5);
            flood.stop();
        }
        assert_eq!(routes(), before);
    });
}

#[test]
fn websockets_streams_uploads_and_forwarded_headers_pass() {
    in_parallel(&SERVERS, |&server| {
        let home = Home::of(Site::needing(&["node"]));
        let (project, port) = (&home.site.project, home.site.web.port());
        let app =
            "[apps.app]\ncommand = 'node abrupt.js http'\nhosts = ['app.localhost', '127.0.0.1']";
        home.start(&format!("{}{app}", example(server)[1]));

        let forged =
            "-H 'X-Forwarded-For: 10.0.0.1' -H 'X-Real-IP: 10.0.0.1' -H 'X-Forwarded-Proto: https'";
        let flags = format!("-f -4 --interface 127.0.0.2 {forged} -T upload");
        home.site.output_of("truncate -s 50M upload");
        let seen: Value = serde_json::from_str(&home.curl("app", "/request", &flags)).unwrap();
        let host = format!("app.localhost:{port}");
        for (name, value) in [
            ("host", &*host),
            ("x-forwarded-host", &host),
            ("x-forwarded-for", "127.0.0.2"),
            ("x-real-ip", "127.0.0.2"),
            ("x-forwarded-proto", "http"),
            ("connection", "close"),
        ] {
            assert_eq!(seen["headers"][name], value, "{name}");
        }
        assert!(seen["bytes"].as_u64().unwrap() > 50 << 20);

        let stream = project.spawn(&home.curl_line("app", "/events", "-fN"));
        let socket = project.spawn(&format!(
            "{DEBIAN_PYTHON} websocket_client.py ws://127.0.0.1:{port}/"
        ));
        stream.wait_for_output("data: first");
        socket.wait_for_output("working");
        let left = project.spawn(&home.curl_line("app", "/events", "-fN"));
        left.wait_for_output("data: first");
        project.wait_for_app("app", |app| app.open == 3);
        drop(left);
        project.wait_for_app("app", |app| app.open == 2);
        project.open_gate();
        stream.wait().succeeds().says(&["data: last"]);
        socket.wait().succeeds().says(&["hello"]);
        project.wait_for_app("app", |app| app.open == 0);
    });
}

#[test]
fn every_kind_of_name_and_address_leads_to_its_app_and_allow_from_holds() {
    in_parallel(&SERVERS, |&server| {
        let home = Home::of(Site::needing(&[]));
        let long = "l".repeat(60);
        let app = |name: &str, keys: &str| {
            format!("[apps.{name}]\ncommand = 'test-server --inherit --instance {name}'\n{keys}\n")
        };
        let apps = [
            app("any", "hosts = '*.a.localhost'\nlisten = '0.0.0.0:0'"),
            app("long", &format!("hosts = ['{long}.a.localhost', 'import']")),
            app(
                "unix",
                "hosts = 'b.a.localhost'\nlisten = \"unix:a b;#'é.sock\"",
            ),
            app(
                "private",
                "hosts = 'p.localhost'\nallowFrom = '127.0.0.1'\nhandoff = 'connection'",
            )
            .replace("--inherit", "--one-client"),
        ];
        home.start(&(example(server)[1].to_owned() + &apps.concat()));
        for (host, name) in [
            ("x.a", "any"),
            (&format!("{long}.a"), "long"),
            ("B.a", "unix"),
            ("p", "private"),
        ] {
            assert_eq!(home.curl(host, "/", "-f").lines().next(), Some(name));
        }
        assert!(!home.curl("x.y.a", "/", "").contains("any"));
        let flags = "-4 --interface 127.0.0.2 -o /dev/null -w '%{http_code}'";
        assert_eq!(home.curl("p", "/", flags), "403");
    });
}

#[test]
fn a_web_server_that_outlives_zso_follows_its_ports_through_on_change() {
    let nginx = "nginx -p $PWD -e stderr -c nginx.conf -g 'daemon off; pid nginx.pid;'";
    // Without --address it would go to the default admin port, where a stranger may listen.
    let caddy_reload = "caddy reload --address unix/$PWD/admin.sock";
    let variants = [
        ("Caddy", ("caddy", "caddy run", caddy_reload.to_owned())),
        ("nginx", ("nginx", nginx, format!("{nginx} -s reload"))),
    ];
    in_parallel(&variants, |(server, command, reload)| {
        let home = Home::of(Site::needing(&[]));
        let (project, front) = (&home.site.project, &home.site.web);
        let admin = format!(
            "admin unix/{}/admin.sock\n\tdefault_bind 127.0.0.1",
            project.dir().display()
        );
        project.write(
            "Caddyfile",
            block("caddyfile", 0).replace("admin off", &admin),
        );
        let routes = example(server)[1].split("onChange").next().unwrap();
        let app = "[apps.app]\ncommand = 'test-server'\nhosts = 'app.localhost'";
        home.start(&format!("{routes}{app}"));
        let mut web_server =
            Running::spawn(project.command("sh -c").arg(format!("exec {command}")));
        wait_until("the web server", || !front.refuses());
        home.curl("app", "/", "-f");

        project.zso("stop").succeeds();
        let header = match *server {
            "caddy" => "header X-Own yes",
            _ => "add_header X-Own yes;",
        };
        home.start(&format!(
            "{routes}onChange = {reload:?}\ndirectives = '{header}'\n{app}"
        ));
        // nginx reloads after its command has returned.
        let ask = || project.shell(&home.curl_line("app", "/", "-fi")).stdout;
        wait_until("the new routes", || ask().contains("X-Own: yes"));
        web_server.signal(Signal::SIGTERM);
        wait_until("the web server to exit", || !web_server.is_running());
    });
}

#[test]
fn with_no_port_caddy_is_left_to_its_automatic_https_and_nginx_outwaits_a_start() {
    let home = Home::of(Site::needing(&[]));
    let app =
        "[apps.app]\ncommand = 'test-server'\nhosts = 'a.example.com'\nstartTimeout = '2 days'";
    home.start(&format!(
        "routes = {{ format = 'caddy', file = 'sites.caddy' }}\n{app}"
    ));
    let adapted = home.site.output_of("caddy adapt");
    assert_mentions(
        &adapted,
        &[r#""listen":[":443"]"#, r#""host":["a.example.com"]"#],
    );

    home.configure(&format!(
        "routes = {{ format = 'nginx', file = 'sites.conf' }}\n{app}"
    ));
    home.site.project.zso("reload").succeeds();
    let three_days = "proxy_read_timeout 259200s;";
    assert_mentions(
        &home.site.output_of("cat sites.conf"),
        &["listen 80;", three_days],
    );
}

#[test]
fn django_with_allowed_hosts_becomes_ready_once_the_probe_names_one() {
    let site = Site::needing(&[]);
    let production =
        "['wiki.example.com'], MIDDLEWARE=['django.middleware.common.CommonMiddleware']";
    let code = include_str!("apps/django_site.py").replace(r#"["*"]"#, production);
    site.project.write("django_site.py", code);
    let command = format!("{DEBIAN_PYTHON} django_site.py runserver --noreload $PORT");
    site.start(&command, "ready.http = '/'\nstartTimeout = 10");
    let failure = site.project.zso("wake web").exits(1);
    failure.complains(&["400 Bad Request", "ready.host"]);
    for key in ["ready.host", "hosts"] {
        site.project.stop();
        site.start(
            &command,
            &format!("ready.http = '/'\n{key} = 'wiki.example.com'"),
        );
        site.project.zso("wake web").succeeds();
    }
}
