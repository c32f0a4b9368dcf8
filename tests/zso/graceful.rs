//! `graceful`: the app is signalled promptly, and finishes its own requests.

use crate::rig::{Address, Host, Load, Project, holds_for, processes, serve, wait_until};

const SERVER: &str = "test-server --inherit --on-signal graceful";
/// A drain that waited for a connection would outlast the test.
const KEYS: &str = "graceful = true\ndrainTimeout = 600";

#[track_caller]
fn assert_signalled_with_connections_open(project: &Project, web: &Address, order: &str) {
    let mut idle = web.connect();
    let old = idle.get_and_keep_alive("/").pid();
    let mut stream = web.send("/?stream");
    let request = project.request_in_flight(web);
    let mut command = project.spawn(&format!("zso {order}"));
    assert_eq!(project.wait_for_event("SIGTERM"), old);
    idle.assert_dropped();
    assert!(stream.rest().ends_with("bye\n"));
    assert!(command.is_running());

    project.open_gate();
    assert_eq!(request.reply().served().headers["connection"], "close");
    let output = command.wait().succeeds().output();
    assert!(!output.contains("at the stop signal"), "{output}");
    assert!(!processes::is_alive(old));
}

#[test]
fn a_command_signals_the_app_while_its_connections_are_open() {
    for order in ["restart web", "sleep web", "stop"] {
        for (project, web) in Project::of_each_transport() {
            project.declare(SERVER, &web, KEYS);
            project.start();
            assert_signalled_with_connections_open(&project, &web, order);
        }
    }
}

#[test]
fn the_flag_does_the_same_for_an_app_with_no_file() {
    let project = Project::new();
    let web = project.address();
    let flags = format!("--graceful --listen {web}");
    project
        .zso(&format!("start {flags} -- {SERVER}"))
        .succeeds();
    assert_signalled_with_connections_open(&project, &web, "stop");
}

#[test]
fn what_the_app_finishes_is_not_counted_as_cut_and_new_clients_get_the_next_instance() {
    let host = Host::serve(SERVER, KEYS, "");
    let Host { project, web, .. } = &host;
    let request = project.request_in_flight(web);
    let restart = project.spawn("zso restart web");
    let old = project.wait_for_event("SIGTERM");
    let late = web.send("/");
    project.open_gate();
    assert_eq!(request.reply().served().pid(), old);
    assert_ne!(late.reply_from_the_app_itself().pid(), old);
    restart.wait().succeeds();
    let cut = host.metric("zso_app_cut_connections_total{app=\"web\"}");
    assert_eq!((cut, project.app("web").last_error), (0.0, None));
}

#[test]
fn the_signal_waits_until_the_app_has_taken_its_queue() {
    let (project, web) = serve(&format!("{SERVER} --stallable"), KEYS);
    let old = web.get("/").pid();
    project.stall();
    let queued = web.send("/");
    let restart = project.spawn("zso restart web");
    project.wait_for_state("web", "draining");
    holds_for(0.3, "no signal", || project.events("SIGTERM").is_empty());
    project.end_stall();
    assert_eq!(queued.reply().served().pid(), old);
    restart.wait().succeeds();
}

#[test]
fn with_overlap_the_signal_comes_at_the_handover_and_nobody_waits() {
    for (project, web) in Project::of_each_transport() {
        project.declare(SERVER, &web, &format!("{KEYS}\noverlap = true"));
        project.start();
        let mut idle = web.connect();
        let old = idle.get_and_keep_alive("/").pid();
        let request = project.request_in_flight(&web);
        project.zso("restart web").succeeds();
        assert_eq!(project.wait_for_event("SIGTERM"), old);
        idle.assert_dropped();
        assert_ne!(web.get("/").pid(), old);

        project.open_gate();
        assert_eq!(request.reply().served().pid(), old);
        wait_until("the old instance to end", || !processes::is_alive(old));
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn with_overlap_a_recycle_signals_at_the_handover_too() {
    let (project, web) = serve(SERVER, &format!("{KEYS}\noverlap = true\nmaxRequests = 2"));
    let mut idle = web.connect();
    let old = idle.get_and_keep_alive("/").pid();
    wait_until("the handover", || web.get("/").pid() != old);
    wait_until("the signal", || project.events("SIGTERM").contains(&old));
    idle.assert_dropped();
}

#[test]
fn a_recycle_still_waits_for_a_calm_moment() {
    let (project, web) = serve(SERVER, &format!("{KEYS}\nmaxRequests = 2"));
    let request = project.request_in_flight(&web);
    let old = project.wait_for_event("start");
    holds_for(1.0, "one instance answers", || web.get("/").pid() == old);
    project.open_gate();
    request.reply().served();
    assert_eq!(project.wait_for_event("SIGTERM"), old);
}

#[test]
fn recycles_under_a_flood_lose_nothing() {
    let (project, web) = serve(SERVER, &format!("{KEYS}\nmaxRequests = 100"));
    let tally = Load::new(16, 1000).against(&web).finish();
    assert!(tally.spread()[0] >= 100, "{tally:?}");
    assert_eq!(project.app("web").last_error, None);
}
