//! `maxRequests`, and apps that exit by themselves.

use std::time::Instant;

use crate::rig::{Address, Load, Project, holds_for, processes, serve, wait_until};

fn serve_unix(arguments: &str, keys: &str) -> (Project, Address) {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    project.declare(&format!("test-server {arguments}"), &web, keys);
    project.start();
    (project, web)
}

#[track_caller]
fn assert_recycles_under_a_flood((project, web): (Project, Address)) {
    let tally = Load::new(16, 2000).against(&web).finish();
    assert_eq!(tally.total(), 2000);
    let [least, ..] = tally.spread();
    assert!(least >= 100, "{tally:?}");
    let app = project.wait_for_app("web", |app| app.connections >= 2000);
    assert_eq!((app.connections, app.last_error), (2000, None));
    assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
    project.stop();
}

#[test]
fn a_flood_over_tcp_loses_nothing_and_each_instance_serves_its_share() {
    assert_recycles_under_a_flood(serve("test-server", "maxRequests = 100"));
}

#[test]
fn a_flood_over_a_unix_socket_loses_nothing_and_each_instance_serves_its_share() {
    assert_recycles_under_a_flood(serve_unix("--bind unix:web.sock", "maxRequests = 100"));
}

#[test]
fn a_flood_of_several_workers_loses_nothing_and_each_instance_serves_its_share() {
    assert_recycles_under_a_flood(serve("test-server --workers 3", "maxRequests = 100"));
}

#[test]
fn the_instance_stops_at_its_limit_and_the_next_waits_for_a_client() {
    let keys = "maxRequests = 3";
    for (project, web) in [serve("test-server", keys), serve_unix("--inherit", keys)] {
        for round in 1..=3 {
            let pid = web.get("/").pid();
            assert_eq!([web.get("/").pid(), web.get("/").pid()], [pid; 2]);
            let app = project.wait_for_state("web", "asleep");
            assert_eq!((app.starts, app.connections), (round, 3 * round));
            assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
        }
    }
}

#[test]
fn the_probe_of_wake_does_not_count_towards_the_limit() {
    let (project, web) = serve("test-server", "maxRequests = 1");
    project.zso("wake web").succeeds();
    let pid = project.wait_for_event("start");
    holds_for(0.3, "the app runs", || processes::is_alive(pid));
    assert_eq!(web.get("/").pid(), pid);
    project.wait_for_state("web", "asleep");
}

#[test]
fn a_slow_request_puts_off_the_recycle_and_nobody_waits_for_it() {
    let (project, web) = serve("test-server", "maxRequests = 3");
    let slow = project.request_in_flight(&web);
    assert_eq!(Load::new(1, 20).against(&web).finish().served, [20]);
    project.open_gate();
    slow.reply().served();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
}

#[test]
fn an_idle_keep_alive_connection_delays_no_client_and_does_not_prevent_the_recycle() {
    let keys = "maxRequests = 3\ndrainQuiet = 0.2\ndrainTimeout = 2";
    let (project, web) = serve("test-server", keys);
    let mut kept = web.connect();
    let old = kept.get_and_keep_alive("/").pid();
    let mut slowest = 0.0_f64;
    wait_until("the recycle", || {
        let began = Instant::now();
        let pid = web.get("/").pid();
        slowest = slowest.max(began.elapsed().as_secs_f64());
        pid != old
    });
    assert!(slowest < 1.5, "a client waited {slowest} s");
    assert_eq!(project.events("exit").first(), Some(&old));
    kept.assert_dropped();
}

#[test]
fn an_app_that_overwrites_the_flags_of_its_listener_is_recycled_too() {
    let (project, web) = serve("test-server --clear-flags", "maxRequests = 20");
    let flood = Load::steady(1).against(&web);
    project.wait_for_app("web", |app| app.starts > 3);
    let [least, ..] = flood.stop().spread();
    assert!(least >= 20);
}

#[test]
fn an_app_that_exits_by_itself_sleeps_until_the_next_client() {
    let (project, web) = serve("test-server --exit-after 1", "");
    for round in 1..=5 {
        web.get("/");
        let app = project.wait_for_state("web", "asleep");
        assert_eq!((app.starts, app.last_error), (round, None));
        assert_eq!(app.last_stop.as_deref(), Some("exited"));
    }
}

#[test]
fn queued_clients_restart_an_app_that_exited() {
    let over_tcp = serve("test-server --exit-after 5", "");
    for (project, web) in [over_tcp, serve_unix("--inherit --exit-after 5", "")] {
        assert_eq!(Load::new(16, 200).against(&web).finish().served, [5; 40]);
        assert_eq!(project.app("web").last_error, None);
    }
}
