//! A new client waits for the app's stop and start, never for somebody else's long connection.

use std::any::Any;
use std::time::Duration;

use crate::rig::{Address, Load, in_parallel};
use crate::samples::{Samples, record};
use crate::site::{DEBIAN_PYTHON, Site};

/// Node's stop and start on a busy machine, and a second. Well below `drainTimeout`.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
const KEYS: &str = "drainTimeout = 8";

/// Opens a connection that lasts until it is dropped.
type Open = fn(&Site) -> Box<dyn Any>;

/// With whether the app is on a Unix socket.
const LONG_CONNECTIONS: [(&str, (bool, Open)); 5] = [
    ("a WebSocket", (false, websocket)),
    ("a silent TCP socket", (false, silent)),
    ("a silent Unix socket", (true, silent)),
    ("keep-alive on TCP", (false, keep_alive)),
    ("keep-alive on Unix", (true, keep_alive)),
];

fn websocket(Site { project, web }: &Site) -> Box<dyn Any> {
    let client = project.spawn(&format!("{DEBIAN_PYTHON} websocket_client.py ws://{web}/"));
    client.wait_for_output("working");
    Box::new(client)
}

fn silent(Site { project, web }: &Site) -> Box<dyn Any> {
    let connection = web.connect();
    project.wait_for_app("web", |app| app.open == 1);
    Box::new(connection)
}

fn keep_alive(site: &Site) -> Box<dyn Any> {
    let mut connection = site.web.connect();
    connection.get_and_keep_alive("/");
    Box::new(connection)
}

fn abrupt(is_unix: bool, keys: &str) -> Site {
    let site = Site::needing(&["node"]);
    let (site, path) = match is_unix {
        true => (site.on_unix(), "web.sock"),
        false => (site, ""),
    };
    site.start(&format!("node abrupt.js http {path}"), keys);
    site
}

fn a_client_every_100_ms() -> Load {
    Load {
        pause: Duration::from_millis(100),
        ..Load::steady(1)
    }
}

#[track_caller]
fn assert_none_stalled(web: &Address, samples: &Samples) {
    let slowest = samples.slowest();
    println!("on {web} the slowest client took {slowest:.1?}");
    assert!(slowest < LONGEST_WAIT, "a client waited {slowest:.1?}");
}

#[test]
fn no_new_client_waits_for_a_long_connection_in_a_restart() {
    in_parallel(&LONG_CONNECTIONS, |&(is_unix, open)| {
        let site = abrupt(is_unix, KEYS);
        let _connection = open(&site);
        let (flood, samples) = record(a_client_every_100_ms(), &site.web);
        flood.let_pass(2);
        site.project.zso("restart web").succeeds();
        flood.let_pass(2);
        assert_eq!(flood.stop().served.len(), 2);
        assert_none_stalled(&site.web, &samples);
    });
}

#[test]
fn no_new_client_waits_for_a_long_connection_in_a_recycle_which_does_happen() {
    in_parallel(&LONG_CONNECTIONS, |&(is_unix, open)| {
        let site = abrupt(is_unix, &format!("{KEYS}\nmaxRequests = 10"));
        let _connection = open(&site);
        let (flood, samples) = record(a_client_every_100_ms(), &site.web);
        let app = site.project.wait_for_app("web", |app| app.starts >= 2);
        assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
        flood.let_pass(2);
        flood.stop();
        assert_none_stalled(&site.web, &samples);
    });
}

#[test]
fn no_new_client_waits_for_a_request_that_began_just_before_a_recycle() {
    in_parallel(&[("TCP", false), ("Unix", true)], |&is_unix| {
        let Site { project, web } = &abrupt(is_unix, "maxRequests = 3");
        // The first connection keeps the recycle due, and its end is the calm moment.
        let mut first = web.connect();
        let old = first.get_and_keep_alive("/");
        for _ in 0..5 {
            web.get("/");
        }
        let long = project.request_in_flight(web);
        drop(first);

        let (flood, samples) = record(a_client_every_100_ms(), web);
        flood.let_pass(60);
        assert!(long.is_silent());
        project.open_gate();
        assert_eq!(long.reply().served().instance(), old.instance());
        let app = project.wait_for_app("web", |app| app.starts >= 2);
        assert_eq!(app.last_error, None);
        flood.stop();
        assert_none_stalled(web, &samples);
    });
}
