//! Leases: an instance that stops renewing is replaced, and checks are not traffic.

use nix::sys::signal::Signal;

use crate::rig::{Load, Project, assert_mentions, holds_for, processes, serve, wait_until};

/// Long enough that a busy machine does not cost a healthy instance its lease.
const TIMES: &str = "interval = 0.2, lease = 2";

fn by_http(more: &str) -> String {
    format!("health = {{ http = '/health', {TIMES} }}\n{more}")
}

fn by_watchdog() -> String {
    format!("health = {{ watchdog = true, {TIMES} }}")
}

#[track_caller]
fn wait_for_checks(project: &Project, count: usize) {
    let goal = project.events("check").len() + count;
    wait_until("further checks", || project.events("check").len() >= goal);
}

#[track_caller]
fn assert_kept(project: &Project, pid: u32) {
    holds_for(2.5, "the same instance", || {
        project.app("web").pid == Some(pid)
    });
    assert_eq!(project.app("web").last_error, None);
}

#[track_caller]
fn wait_for_replacement(project: &Project, old: u32) {
    let app = project.wait_for_app("web", |app| app.state == "running" && app.pid != Some(old));
    assert_eq!(app.last_stop.as_deref(), Some("unhealthy"));
    assert_mentions(&app.last_error.unwrap(), &["health check"]);
    assert!(!processes::is_alive(old));
}

#[test]
fn an_instance_that_fails_its_probe_is_replaced_with_no_client_lost() {
    let (project, web) = serve("test-server", &by_http(""));
    let old = web.get("/").pid();
    assert_kept(&project, old);
    let flood = Load::steady(2).against(&web);
    project.sicken(old);
    wait_for_replacement(&project, old);
    flood.let_pass(10);
    assert_eq!(flood.stop().served.len(), 2);
}

#[test]
fn an_evicted_instance_finishes_its_requests() {
    let (project, web) = serve("test-server", &by_http(""));
    let old = web.get("/").pid();
    let client = project.request_in_flight(&web);
    project.sicken(old);
    project.wait_for_state("web", "draining");
    project.open_gate();
    assert_eq!(client.reply().served().pid(), old);
    wait_for_replacement(&project, old);
}

#[test]
fn a_hung_instance_is_replaced_and_its_queue_served_by_the_next() {
    // It serves one client at a time, so a request that never ends hangs it.
    let (project, web) = serve(
        "test-server --exit-after 1000",
        &by_http("drainTimeout = 1"),
    );
    let old = web.get("/").pid();
    let _endless = project.request_in_flight(&web);
    assert_ne!(web.get("/").pid(), old);
    assert_eq!(project.app("web").last_stop.as_deref(), Some("unhealthy"));
}

#[test]
fn a_command_is_a_check() {
    let keys =
        format!("health = {{ command = 'test ! -e sick', {TIMES} }}\nhooks.stopped = 'rm -f sick'");
    let (project, web) = serve("test-server", &keys);
    let old = web.get("/").pid();
    assert_kept(&project, old);
    project.write("sick", "");
    wait_for_replacement(&project, old);
}

#[test]
fn a_check_that_hangs_is_a_failed_one() {
    for check in ["command = 'sleep 1000'", "http = '/hold'"] {
        let keys = format!("health = {{ {check}, timeout = 0.1, {TIMES} }}\ndrainTimeout = 1");
        let (project, web) = serve("test-server", &keys);
        wait_for_replacement(&project, web.get("/").pid());
    }
}

#[test]
fn heartbeats_renew_the_lease_until_they_stop() {
    let (project, web) = serve("test-server --heartbeat", &by_watchdog());
    let facts = web.get("/").facts();
    assert_eq!(facts.env["WATCHDOG_USEC"], "200000");
    assert_kept(&project, facts.pid);
    project.sicken(facts.pid);
    wait_for_replacement(&project, facts.pid);
}

#[test]
fn evictions_in_a_row_open_the_breaker_though_each_lease_outlasts_its_window() {
    let keys = by_http("breaker = { failures = 2, window = 0.5, cooldown = 60 }");
    let (project, web) = serve("test-server", &keys);
    project.sicken("web");
    web.get("/");
    assert_eq!(project.wait_for_state("web", "failing").starts, 2);
    web.send("/").reply().assert_fallback();
}

#[test]
fn probes_neither_wake_an_app_nor_keep_it_awake() {
    let (project, web) = serve("test-server", &by_http("idleTimeout = 1"));
    holds_for(0.6, "asleep", || project.app("web").starts == 0);
    let client = project.request_in_flight(&web);
    wait_for_checks(&project, 2);
    project.open_gate();
    client.reply().served();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(
        (app.last_stop.as_deref(), app.last_error),
        (Some("idle"), None)
    );
    holds_for(0.6, "asleep", || project.app("web").starts == 1);
}

#[test]
fn probes_do_not_count_towards_max_requests() {
    for (project, web) in Project::of_each_transport() {
        project.declare(
            &format!("test-server --bind {web}"),
            &web,
            &by_http("maxRequests = 3"),
        );
        project.start();
        let pid = web.get("/").pid();
        wait_for_checks(&project, 6);
        assert_eq!(web.get("/").pid(), pid);
        assert_eq!(project.app("web").connections, 2);
    }
}

#[test]
fn behind_a_proxy_the_upstream_is_probed() {
    let project = Project::new();
    let (web, upstream) = (project.address(), project.address());
    let keys = by_http(&format!("handoff = 'proxy'\nupstream = '{upstream}'"));
    project.declare(&format!("test-server --bind {upstream}"), &web, &keys);
    project.start();
    let old = web.get("/").pid();
    wait_for_checks(&project, 3);
    assert_eq!(project.app("web").connections, 1);
    project.sicken(old);
    wait_for_replacement(&project, old);
}

#[test]
fn frozen_time_does_not_count_against_the_lease() {
    let (project, web) = serve("test-server", &by_http("freezeAfter = 0.5"));
    let pid = web.get("/").pid();
    project.wait_for_state("web", "frozen");
    holds_for(2.5, "frozen", || project.app("web").state == "frozen");
    assert_eq!(web.get("/").pid(), pid);
    assert_kept(&project, pid);
}

/// Stopping the app too is what a suspended machine looks like, if the clock runs on.
#[test]
fn a_stalled_zso_costs_no_lease() {
    for (command, keys) in [
        ("test-server", by_http("")),
        ("test-server --heartbeat", by_watchdog()),
    ] {
        for with_app in [false, true] {
            let (project, web) = serve(command, &keys);
            let pid = web.get("/").pid();
            project.wait_for_state("web", "running");
            let stalled = &[project.supervisor(), pid][..1 + usize::from(with_app)];
            stalled
                .iter()
                .for_each(|&pid| processes::signal(pid, Signal::SIGSTOP));
            holds_for(2.5, "alive", || processes::is_alive(pid));
            stalled
                .iter()
                .for_each(|&pid| processes::signal(pid, Signal::SIGCONT));
            assert_kept(&project, pid);
        }
    }
}

#[test]
fn with_overlap_the_replacement_is_checked_in_its_own_right() {
    let (project, web) = serve("test-server", &by_http("overlap = true"));
    let old = web.get("/").pid();
    let flood = Load::steady(2).against(&web);
    project.sicken(old);
    wait_until("the eviction", || !processes::is_alive(old));
    let new = web.get("/").pid();
    holds_for(2.5, "the new one stays", || processes::is_alive(new));
    assert_eq!(flood.stop().served.len(), 2);
}
