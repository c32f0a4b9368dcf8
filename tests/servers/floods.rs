//! `maxRequests = 100` under clients that never retry: none is lost, and instances serve about 100.

use std::env;

use crate::rig::{Load, Tally};
use crate::site::Site;

const NODE: &str = "node server.js";
const GUNICORN: &str = "gunicorn -w 3 app:wsgi";

fn flood_size() -> usize {
    env::var("ZSO_TEST_FLOOD").map_or(100_000, |size| {
        size.parse().expect("ZSO_TEST_FLOOD is not a number")
    })
}

#[track_caller]
fn measure(site: &Site, command: &str, load: Load) -> Tally {
    site.start(command, "maxRequests = 100");
    let tally = load.against(&site.web).finish();
    println!(
        "{command} on {}, {} at a time: {tally}",
        site.web, load.clients
    );
    assert_eq!(tally.total(), load.connections);
    assert_eq!(site.project.app("web").last_error, None);
    site.project.stop();
    tally
}

#[track_caller]
fn withstands_a_flood(site: &Site, command: &str) {
    let tally = measure(site, command, Load::new(16, flood_size()));
    let [least, median, _] = tally.spread();
    assert!(least >= 100 && median < 150, "{tally:?}");
}

#[track_caller]
fn recycles_on_time(site: &Site, command: &str) {
    let tally = measure(site, command, Load::new(1, flood_size().min(3_000)));
    // How far a single instance overshoots depends on when the kernel lets zso run, so the most is
    // printed and not asserted.
    let [least, median, _] = tally.spread();
    assert!(least >= 100 && median <= 102, "{tally:?}");
}

#[test]
fn node_withstands_a_flood() {
    withstands_a_flood(&Site::needing(&["node"]), NODE);
}

#[test]
fn gunicorn_on_tcp_withstands_a_flood() {
    withstands_a_flood(&Site::needing(&["gunicorn"]), GUNICORN);
}

#[test]
fn gunicorn_on_a_unix_socket_withstands_a_flood() {
    withstands_a_flood(&Site::needing(&["gunicorn"]).on_unix(), GUNICORN);
}

#[test]
fn node_recycles_on_time_with_one_client() {
    recycles_on_time(&Site::needing(&["node"]), NODE);
}

#[test]
fn gunicorn_on_tcp_recycles_on_time_with_one_client() {
    recycles_on_time(&Site::needing(&["gunicorn"]), GUNICORN);
}

#[test]
fn gunicorn_on_a_unix_socket_recycles_on_time_with_one_client() {
    recycles_on_time(&Site::needing(&["gunicorn"]).on_unix(), GUNICORN);
}
