//! Each recipe in the manual, exactly as it stands there: it wakes, hibernates, sleeps and wakes again.

use crate::cookbook::{recipe, recipes};
use crate::databases::{postgres_site, psql, redis_cli, redis_site};
use crate::rig::{Address, Port};
use crate::site::Site;

/// Defines a test for each heading, and one that no recipe on the page lacks its test.
macro_rules! recipe_tests {
    ($($heading:literal => fn $name:ident($toml:ident) $body:block)*) => {
        $(#[test]
        fn $name() {
            let $toml = recipe($heading);
            let _ports = ports_in($toml);
            $body
        })*

        #[test]
        fn every_recipe_has_a_test() {
            let headings: Vec<_> = recipes().map(|(heading, _)| heading).collect();
            assert_eq!(headings, [$($heading),*]);
        }
    };
}

/// A recipe's ports are its numbers of five digits. No test may talk to a stranger on one.
fn ports_in(toml: &str) -> Vec<Port> {
    let numbers = toml.split(|c: char| !c.is_ascii_digit());
    let mut numbers: Vec<_> = numbers.filter(|number| number.len() == 5).collect();
    numbers.dedup();
    let reserve = |number: &str| Port::reserve_exactly(number.parse().unwrap());
    numbers.into_iter().map(reserve).collect()
}

#[track_caller]
fn wakes_twice(site: &Site, toml: &str, ask: impl Fn()) {
    site.start_with(toml);
    let name = site.project.apps().remove(0).name;
    for _ in 0..2 {
        ask();
        // podman gives its containers a seccomp filter.
        let cannot_hibernate = ["stopCommand", "\"connection\"", "podman run"];
        if !cannot_hibernate.iter().any(|it| toml.contains(it)) {
            site.hibernates_and_wakes(&name, &ask);
        }
        site.project.zso(&format!("sleep {name}")).succeeds();
        let app = site.project.wait_for_state(&name, "asleep");
        assert_eq!(app.last_error, None);
    }
    assert_eq!(site.project.app(&name).starts, 2);
    site.project.zso("stop").succeeds();
}

#[track_caller]
fn says_hello(web: &Address) {
    let reply = web.get("/");
    assert!(reply.body.ends_with("hello\n"), "{reply:?}");
}

recipe_tests! {
    "Node" => fn node(toml) {
        let site = Site::needing(&["npm"]);
        let script = "require('http').createServer((_, r) => r.end('hello\\n')).listen(process.env.PORT)";
        site.project.write("server.js", script);
        wakes_twice(&site, toml, || says_hello(&Address::local(13000)));
    }

    "gunicorn behind a web server" => fn gunicorn(toml) {
        let site = Site::needing(&["gunicorn"]);
        wakes_twice(&site, toml, || says_hello(&site.project.unix_address("wiki.sock")));
    }

    "nginx" => fn nginx(toml) {
        let site = Site::needing(&["nginx"]);
        crate::nginx::configure(&site.project, "server { listen 18084; root .; }");
        wakes_twice(&site, toml, || says_hello(&Address::local(18084)));
    }

    "PostgreSQL" => fn postgres(toml) {
        let site = postgres_site();
        wakes_twice(&site, toml, || assert_eq!(psql(&site, 15432, "select 6 * 7"), "42"));
    }

    "Redis" => fn redis(toml) {
        let site = redis_site();
        wakes_twice(&site, toml, || assert_eq!(redis_cli(&site, 16379, "dbsize"), "0"));
    }

    "A server that loads a model" => fn model(toml) {
        wakes_twice(&Site::needing(&["python3"]), toml, || says_hello(&Address::local(18080)));
    }

    "An app with background jobs" => fn a_job_outlives_its_request_and_the_idle_timeout(toml) {
        let site = Site::needing(&["node"]);
        site.start_with(toml);
        says_hello(&Address::local(13001));
        let app = site.project.wait_for_state("jobs", "asleep");
        assert_eq!(app.last_stop.as_deref(), Some("idle"));
        assert!(site.project.dir().join("report").exists(), "the job was cut short");
    }

    "Java on an inherited channel" => fn java(toml) {
        let site = Site::needing(&["java", "javac"]).built_by("javac Inherited.java");
        wakes_twice(&site, toml, || says_hello(&Address::local(18081)));
    }

    "rsync" => fn rsync(toml) {
        let site = Site::needing(&["rsync"]);
        let folder = site.project.dir();
        let config = format!("use chroot = no\nlog file = rsyncd.log\n[files]\npath = {}\n", folder.display());
        site.project.write("rsyncd.conf", config);
        wakes_twice(&site, toml, || {
            Address::local(18873).assert_turns_away("127.0.0.2");
            site.output_of("rsync rsync://127.0.0.1:18873/files/app.py copy && cmp app.py copy && rm copy");
        });
    }

    "dnsmasq" => fn dnsmasq(toml) {
        let site = Site::needing(&["dnsmasq", "dig"]);
        site.project.write("dnsmasq.conf", "no-resolv\nno-hosts\naddress=/printer.test/192.0.2.7\n");
        wakes_twice(&site, toml, || {
            for transport in ["+notcp", "+tcp"] {
                let dig = format!("dig @127.0.0.1 -p 15353 {transport} +short +tries=1 +time=20 printer.test");
                assert_eq!(site.output_of(&dig), "192.0.2.7");
            }
        });
    }

    "A podman container" => fn podman(toml) {
        let site = crate::podman::site_with_image();
        wakes_twice(&site, toml, || {
            let facts = Address::local(18085).get("/").facts();
            assert_eq!(facts.pid, 1);
        });
        site.start_with(toml);
        Address::local(18085).get("/");
        site.project.zso("hibernate box").exits(1).complains(&["seccomp filter of its own"]);
        Address::local(18085).get("/");
        site.project.zso("stop").succeeds();
    }

    "A Compose stack" => fn compose(toml) {
        let site = Site::needing(&["python3"]);
        site.output_of("mkfifo orders replies && install docker.sh ../bin/docker");
        let _engine = site.project.spawn("env PORT=18083 sh engine.sh");
        wakes_twice(&site, toml, || {
            assert!(Address::local(18083).refuses(), "the stack is up with no client");
            says_hello(&Address::local(18082));
        });
        let orders = site.output_of("cat carried-out");
        assert_eq!(orders, ["compose up -d\ncompose stop"; 2].join("\n"));
    }
}
