//! No silent loss: a command says what it waits for, and what it has cut.

use crate::rig::{Address, Connection, Host, assert_mentions, processes, serve};

const CUT: &str = "zso_app_cut_connections_total{app=\"web\"}";

fn idle(web: &Address) -> Connection {
    let mut client = web.connect();
    client.get_and_keep_alive("/");
    client
}

#[test]
fn what_is_open_at_the_signal_is_counted_in_the_log_the_metrics_and_the_output() {
    for order in ["restart web", "sleep web", "stop web", "reload"] {
        let command = "test-server --inherit";
        let keys = "drainTimeout = 0.6\ndrainQuiet = 0.2";
        let host = Host::serve(command, keys, "");
        let Host { project, web, .. } = &host;
        let clients = [idle(web), idle(web), project.request_in_flight(web)];
        host.configure(command, &format!("{keys}\nhandoff = 'fds'"), "");
        let words = "cut 3 connections at the stop signal (1 unfinished, 2 silent)";
        project.zso(order).succeeds().complains(&[words]);
        clients.into_iter().for_each(Connection::assert_dropped);
        project.wait_for_log("web", &[words]);
        assert_mentions(&project.app("web").last_error.unwrap(), &[words]);
        assert_eq!(host.metric(CUT), 3.0);
    }
}

#[test]
fn a_stop_of_zso_itself_says_what_it_has_cut() {
    let (project, web) = serve("test-server", "drainTimeout = 0.3");
    let request = project.request_in_flight(&web);
    project.zso("stop").succeeds().says(&["cut 1 connection"]);
    request.assert_dropped();
}

#[test]
fn a_recycle_counts_the_idle_connection_that_it_gives_up() {
    let host = Host::serve("test-server", "maxRequests = 1\ndrainTimeout = 0.5", "");
    idle(&host.web).assert_dropped();
    (host.project).wait_for_log("web", &["cut 1 connection"]);
    assert_eq!(host.metric(CUT), 1.0);
}

#[test]
fn a_command_does_not_report_the_cuts_of_an_earlier_one() {
    let host = Host::serve("test-server", "drainTimeout = 0.3", "");
    let _request = host.project.request_in_flight(&host.web);
    host.project.zso("restart web").says(&["cut 1 connection"]);
    let output = host.project.zso("restart web").succeeds().output();
    assert!(!output.contains("cut 1"), "{output}");
    assert_eq!(host.metric(CUT), 1.0);
}

#[test]
fn a_command_that_waits_says_for_what_for_how_long_and_how_to_skip_it() {
    for order in ["restart web", "sleep web", "stop web", "stop"] {
        let (project, web) = serve("test-server", "");
        let requests = [(); 2].map(|()| project.request_in_flight(&web));
        let command = project.spawn(&format!("zso {order}"));
        command.wait_for_output("web: waiting for 2 open connections, for up to ");
        project.open_gate();
        for request in requests {
            request.reply().served();
        }
        let outcome = command.wait().succeeds();
        outcome.says(&["(drainTimeout)", "--now cuts them", "graceful = true"]);
    }
}

#[test]
fn now_skips_the_wait_of_a_restart_or_a_sleep_and_counts_what_it_cuts() {
    for (order, state) in [("restart", "running"), ("sleep", "asleep")] {
        let host = Host::serve("test-server", "drainTimeout = 600", "");
        let Host { project, web, .. } = &host;
        let request = project.request_in_flight(web);
        let old = project.wait_for_event("start");
        let outcome = project.zso(&format!("{order} --now web")).succeeds();
        outcome.says(&[&format!("web: {state}"), "cut 1 connection"]);
        request.assert_dropped();
        assert_eq!(project.events("SIGTERM"), [old]);
        assert_eq!(host.metric(CUT), 1.0);
        assert_ne!(web.get("/").pid(), old);
    }
}

#[test]
fn now_ends_the_wait_of_an_earlier_command() {
    let (project, web) = serve("test-server", "drainTimeout = 600");
    let request = project.request_in_flight(&web);
    let patient = project.spawn("zso restart web");
    project.wait_for_state("web", "draining");
    project.zso("restart --now web").succeeds();
    request.assert_dropped();
    patient.wait().succeeds();
}

#[test]
fn a_restart_with_overlap_says_what_stays_on_the_old_instance() {
    let (project, web) = serve("test-server", "overlap = true");
    let mut pool = [idle(&web), idle(&web)];
    let old = project.wait_for_event("start");
    let words = format!("2 connections stay on the old instance (pid {old}), for up to ");
    project.zso("restart web").succeeds().says(&[&words]);
    assert_ne!(web.get("/").pid(), old);
    for client in &mut pool {
        assert_eq!(client.get_and_keep_alive("/").pid(), old);
    }
    assert!(processes::is_alive(old));
}
