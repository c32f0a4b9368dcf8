//! Keep-alive pools, whose connections never end by themselves, through restarts and recycles.

use std::io::{self, BufRead, BufReader, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::nginx::{self, NGINX};
use crate::rig::{Address, Connection, Flood, Host, Load, Running, in_parallel, wait_until};
use crate::samples::{Samples, record};
use crate::site::Site;

const TRANSPORTS: [(&str, bool); 2] = [("TCP", false), ("Unix", true)];
/// With whether the app is on a Unix socket, and whether it is recycled.
const REPLACEMENTS: [(&str, (bool, bool)); 4] = [
    ("a restart on TCP", (false, false)),
    ("a restart on Unix", (true, false)),
    ("a recycle on TCP", (false, true)),
    ("a recycle on Unix", (true, true)),
];
/// gunicorn's stop and start on a busy machine. Well below the default `drainTimeout`.
const OWN_RESTART: Duration = Duration::from_secs(5);

/// nginx with a `keepalive` pool, in front of gunicorn under zso.
struct Pool {
    nginx: Running,
    front: Address,
    site: Site,
}

impl Pool {
    fn new(is_unix: bool, keys: &str) -> Pool {
        let site = Site::needing(&["nginx", "gunicorn"]);
        let site = if is_unix { site.on_unix() } else { site };
        let (front, web) = (site.project.address(), &site.web);
        site.start("gunicorn --threads 8 app:wsgi", keys);
        web.get("/");
        let blocks = format!(
            "upstream app {{ server {web}; keepalive 8; }}
             server {{
                 listen {front};
                 location / {{
                     proxy_pass http://app;
                     proxy_http_version 1.1;
                     proxy_set_header Connection '';
                 }}
             }}"
        );
        nginx::configure(&site.project, &blocks);
        let nginx = site.project.spawn(NGINX);
        wait_until("nginx", || !front.refuses());
        Pool { nginx, front, site }
    }

    /// Too light for nginx to retire a connection, which it does after 1,000 requests.
    fn load(&self) -> (Flood, Samples) {
        let pause = Duration::from_millis(50);
        let (flood, samples) = record(
            Load {
                pause,
                ..Load::steady(4)
            },
            &self.front,
        );
        flood.let_pass(20);
        assert!(self.site.project.app("web").open > 0, "there is no pool");
        (flood, samples)
    }
}

impl Drop for Pool {
    /// KILL would leave the workers behind.
    fn drop(&mut self) {
        self.nginx.signal(Signal::SIGTERM);
        wait_until("nginx to exit", || !self.nginx.is_running());
    }
}

#[track_caller]
fn assert_below(limit: Duration, what: &str, took: Duration) {
    println!("{what} took {took:.1?}");
    assert!(took < limit, "{what} took {took:.1?}");
}

#[test]
fn a_graceful_app_behind_a_pool_restarts_with_no_error_and_no_wait_for_the_pool() {
    in_parallel(&TRANSPORTS, |&is_unix| {
        let pool = Pool::new(is_unix, "graceful = true");
        let (flood, samples) = pool.load();
        for _ in 0..3 {
            let began = Instant::now();
            pool.site.project.zso("restart web").succeeds();
            assert_below(OWN_RESTART, "the restart", began.elapsed());
            flood.let_pass(20);
        }
        assert_eq!(flood.stop().served.len(), 4);
        assert_below(OWN_RESTART, "the slowest request", samples.slowest());
        assert_eq!(pool.site.project.app("web").last_error, None);
    });
}

#[test]
fn a_graceful_app_behind_a_pool_is_recycled_with_no_error_and_no_wait_for_the_pool() {
    in_parallel(&TRANSPORTS, |&is_unix| {
        let pool = Pool::new(is_unix, "graceful = true\nmaxAge = 2\ndrainTimeout = 6");
        let (flood, samples) = pool.load();
        for starts in 2..=3 {
            (pool.site.project).wait_for_app("web", |app| app.starts >= starts || flood.is_over());
        }
        flood.let_pass(20);
        flood.stop();
        assert_below(OWN_RESTART, "the slowest request", samples.slowest());
        let app = pool.site.project.app("web");
        assert_eq!(
            (app.last_stop.as_deref(), app.last_error),
            (Some("maxAge"), None)
        );
    });
}

#[test]
fn without_graceful_a_pool_sees_no_error_and_no_wait_before_the_drain_is_overdue() {
    const DRAIN_TIMEOUT: u64 = 8;
    in_parallel(&REPLACEMENTS, |&(is_unix, is_recycle)| {
        let limit = if is_recycle { "maxRequests = 20" } else { "" };
        let pool = Pool::new(is_unix, &format!("drainTimeout = {DRAIN_TIMEOUT}\n{limit}"));
        let Site { project, web } = &pool.site;
        let (flood, pooled) = pool.load();
        // These stand for the connections that the pool opens when it grows.
        let overdue = Instant::now() + Duration::from_secs(DRAIN_TIMEOUT - 1);
        let pause = Duration::from_millis(100);
        let (others, direct) = record(
            Load {
                pause,
                ..Load::steady(1)
            },
            web,
        );
        if !is_recycle {
            project.zso("restart web").succeeds();
        }
        project.wait_for_app("web", |app| app.starts >= 2);
        flood.let_pass(20);
        flood.stop();
        others.stop();
        for samples in [pooled, direct] {
            let slowest = samples.slowest_begun_before(overdue);
            assert_below(Duration::from_secs(2), "the slowest request", slowest);
        }
    });
}

#[test]
fn with_overlap_and_graceful_a_pool_reaches_the_new_instance_at_once() {
    in_parallel(&REPLACEMENTS, |&(is_unix, is_recycle)| {
        let pool = Pool::new(is_unix, "overlap = true\ngraceful = true\nmaxRequests = 50");
        let Site { project, web } = &pool.site;
        let old = pool.front.try_instance().unwrap();
        let (flood, samples) = pool.load();
        if is_recycle {
            wait_until("a new instance", || web.get("/").instance() != old);
        } else {
            project.zso("restart web").succeeds();
        }
        let replaced = Instant::now();
        flood.let_pass(240);
        assert_eq!(flood.stop().served.len(), 2);
        let of_the_old = samples.all().into_iter().filter(|it| it.instance == old);
        let last = of_the_old.map(|it| it.began).max().unwrap();
        let lag = last.saturating_duration_since(replaced);
        assert_below(Duration::from_secs(2), "leaving the old instance", lag);
        assert_eq!(pool.site.project.app("web").last_error, None);
    });
}

#[test]
fn with_overlap_alone_restart_says_what_stays_on_the_old_instance() {
    in_parallel(&TRANSPORTS, |&is_unix| {
        let pool = Pool::new(is_unix, "overlap = true");
        let old = pool.site.project.app("web").pid.unwrap();
        let (flood, _) = pool.load();
        let stays = format!("on the old instance (pid {old}), for up to");
        pool.site
            .project
            .zso("restart web")
            .succeeds()
            .says(&[&stays]);
        flood.let_pass(20);
        flood.stop();
    });
}

fn post(connection: &Connection) -> io::Result<()> {
    let request = "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5\r\n\r\norder";
    (&connection.socket).write_all(request.as_bytes())?;
    for line in BufReader::new(&connection.socket).lines() {
        if line? == "hello" {
            return Ok(());
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

/// The number in "cut 3 connections".
fn reported_as_cut(output: &str) -> usize {
    let after = output.split_once("web: cut ").map(|(_, after)| after);
    after.map_or(0, |text| text.split(' ').next().unwrap().parse().unwrap())
}

#[test]
fn each_post_that_a_restart_loses_on_a_kept_connection_is_counted_and_reported() {
    const CLIENTS: usize = 4;
    let host = Host::serve("node abrupt.js http", "drainTimeout = 2", "");
    host.project
        .write("abrupt.js", include_str!("apps/abrupt.js"));
    let (served, lost) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let is_over = AtomicBool::new(false);
    let web = &host.web;
    let client = || {
        let mut connection = web.connect();
        for _ in (0..100_000).take_while(|_| !is_over.load(SeqCst)) {
            // As any pool does, it replaces a connection that it sees to be closed.
            if !connection.is_silent() {
                connection = web.connect();
            }
            match post(&connection) {
                Ok(()) => served.fetch_add(1, SeqCst),
                Err(_) => lost.fetch_add(1, SeqCst),
            };
            thread::sleep(Duration::from_millis(1));
        }
    };
    let let_pass = || {
        let goal = served.load(SeqCst) + 100 * CLIENTS;
        wait_until("more answers", || served.load(SeqCst) >= goal);
    };
    let reported = thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(client);
        }
        let_pass();
        let reported = [(); 3].map(|()| {
            let restart = host.project.zso("restart web").succeeds();
            let_pass();
            reported_as_cut(&restart.output())
        });
        is_over.store(true, SeqCst);
        reported
    });

    let lost = lost.into_inner();
    println!("{lost} of {served:?} requests were lost; zso reported {reported:?} connections");
    assert_eq!(reported, [CLIENTS; 3]);
    assert!(lost <= 3 * CLIENTS);
    let counted = host.metric("zso_app_cut_connections_total{app=\"web\"}");
    assert_eq!(counted as usize, 3 * CLIENTS);
    let told = format!("cut {CLIENTS} connections at the stop signal");
    host.project.wait_for_log("web", &[&told]);
    assert!(host.project.app("web").last_error.unwrap().contains(&told));
}
