//! Stopping zso and its apps: whoever the kernel let in is served, and nothing stays.

use std::time::Instant;

use nix::sys::signal::Signal;

use crate::rig::{Address, Project, declare, holds_for, processes, serve, wait_until};

#[test]
fn stop_finishes_what_is_in_flight_and_refuses_new_clients() {
    let (project, web) = serve("test-server", "");
    let client = project.request_in_flight(&web);
    let mut stop = project.spawn("zso stop");
    wait_until("new clients to be refused", || web.refuses());
    holds_for(0.2, "stop waits", || stop.is_running());
    assert_eq!(project.events("SIGTERM"), [0; 0]);

    project.open_gate();
    client.reply().served();
    stop.wait().succeeds();
    project.assert_no_process();
}

#[test]
fn stop_serves_the_queue_first() {
    for (project, web) in Project::of_each_transport() {
        project.declare("test-server --inherit --gated", &web, "");
        project.start();
        let clients: Vec<_> = (0..20).map(|_| web.send("/")).collect();
        let stop = project.spawn("zso stop");
        wait_until("new clients to be refused", || web.refuses());
        project.open_gate();
        for client in clients {
            client.reply().served();
        }
        stop.wait().succeeds();
        project.assert_no_process();
    }
}

#[test]
fn stop_starts_another_instance_for_clients_queued_behind_a_drain() {
    let (project, web) = serve("test-server --on-signal graceful", "graceful = true");
    let first = project.request_in_flight(&web);
    let _sleep = project.spawn("zso sleep web");
    project.wait_for_event("SIGTERM");
    let second = web.send("/");
    let stop = project.spawn("zso stop");
    wait_until("new clients to be refused", || web.refuses());
    project.open_gate();
    assert_ne!(first.reply().served().pid(), second.reply().served().pid());
    stop.wait().succeeds();
}

#[test]
fn stop_now_skips_the_drain() {
    let (project, web) = serve("test-server", "");
    let client = project.request_in_flight(&web);
    project.zso("stop --now").succeeds();
    project.assert_no_process();
    client.assert_dropped();
}

#[test]
fn stop_with_nothing_running_says_so() {
    let (project, _) = declare("test-server", "");
    project.zso("stop").succeeds().says(&["not running"]);
}

#[test]
fn the_port_is_free_for_the_next_start_when_stop_returns() {
    let (project, web) = declare("test-server", "");
    for _ in 0..5 {
        project.start();
        web.get("/");
        project.stop();
        assert!(web.refuses());
    }
}

#[test]
fn an_idle_keep_alive_connection_does_not_hold_stop() {
    let (project, web) = serve("test-server", "drainQuiet = 0.2\ndrainTimeout = 600");
    let mut client = web.connect();
    client.get_and_keep_alive("/");
    project.stop();
    client.assert_dropped();
}

#[test]
fn an_unanswered_request_holds_a_drain_past_drain_quiet() {
    let (project, web) = serve("test-server", "drainQuiet = 0.1");
    project.drain_a_request(&web, "stop", 0.8);
}

#[test]
fn drain_timeout_cuts_a_request_that_never_ends_and_says_so() {
    let (project, web) = serve("test-server", "drainTimeout = 0.4");
    let client = project.request_in_flight(&web);
    let began = Instant::now();
    project.zso("sleep web").succeeds();
    assert!(began.elapsed().as_secs_f64() >= 0.4);
    client.assert_dropped();
    let error = project.app("web").last_error.expect("no lastError");
    assert!(error.contains("1 connection"), "{error}");
}

#[test]
fn a_silent_unix_connection_holds_a_drain_until_drain_timeout() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    let keys = "drainQuiet = 0.1\ndrainTimeout = 0.6";
    project.declare("test-server --inherit", &web, keys);
    project.start();
    let mut client = web.connect();
    client.get_and_keep_alive("/");
    let began = Instant::now();
    project.stop();
    assert!(began.elapsed().as_secs_f64() >= 0.6);
}

#[test]
fn an_app_that_ignores_term_is_killed_and_the_queue_gets_the_next_instance() {
    let keys = "idleTimeout = 0.2\nstopTimeout = 0.6";
    let (project, web) = serve("test-server --on-signal ignore", keys);
    let began = Instant::now();
    let first = web.get("/").pid();
    assert_eq!(project.wait_for_event("SIGTERM"), first);
    assert_ne!(web.get("/").pid(), first);
    assert!(began.elapsed().as_secs_f64() >= 0.8);
    assert!(!processes::is_alive(first));
    project.wait_for_log("web", &["KILL"]);
    assert!(project.app("web").last_error.is_some());
}

#[test]
fn stop_signal_is_the_one_sent() {
    for spelling in ["QUIT", "SIGQUIT"] {
        let (project, web) = serve("test-server", &format!("stopSignal = '{spelling}'"));
        let pid = web.get("/").pid();
        project.stop();
        assert_eq!(project.events("SIGQUIT"), [pid]);
        assert_eq!(project.events("SIGTERM"), [0; 0]);
    }
}

#[test]
fn term_and_int_stop_run_as_stop_does() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let (project, web) = declare("test-server", "");
        let supervisor = project.run("");
        assert_eq!(project.supervisor(), supervisor.pid());
        let client = project.request_in_flight(&web);
        supervisor.signal(signal);
        wait_until("new clients to be refused", || web.refuses());
        project.open_gate();
        client.reply().served();
        supervisor.wait().succeeds();
        project.assert_no_process();
    }
}

#[test]
fn a_second_signal_stops_run_at_once() {
    let (project, web) = declare("test-server", "");
    let supervisor = project.run("");
    let client = project.request_in_flight(&web);
    supervisor.signal(Signal::SIGINT);
    wait_until("new clients to be refused", || web.refuses());
    supervisor.signal(Signal::SIGINT);
    supervisor.wait();
    project.assert_no_process();
    client.assert_dropped();
}

#[test]
fn a_stop_goes_on_when_its_command_is_interrupted() {
    let (project, web) = serve("test-server", "");
    let client = project.request_in_flight(&web);
    let stop = project.spawn("zso stop");
    wait_until("new clients to be refused", || web.refuses());
    drop(stop);
    project.open_gate();
    client.reply().served();
    wait_until("everything to end", || project.processes().is_empty());
}

/// The apps `api` and `db`, in either order in the file. DB in `command` stands for db's address.
fn api_and_db(command: &str, keys: &str) -> impl Iterator<Item = (Project, Address, Address)> {
    [false, true].into_iter().map(move |db_first| {
        let project = Project::new();
        let (api, db) = (project.address(), project.address());
        let command = command.replace("DB", &db.to_string());
        let mut tables = [
            format!("[apps.api]\nlisten = '{api}'\ncommand = '{command}'\n{keys}\n"),
            format!("[apps.db]\nlisten = '{db}'\ncommand = 'test-server'\n{keys}\n"),
        ];
        tables.rotate_left(db_first.into());
        project.configure(tables.concat());
        project.start();
        (project, api, db)
    })
}

#[test]
fn a_request_that_is_finishing_can_still_reach_another_app_awake_or_asleep() {
    for db_is_awake in [false, true] {
        for (project, api, db) in api_and_db("test-server", "") {
            if db_is_awake {
                db.get("/");
            }
            let request = project.request_held(&api, &format!("/?wait=gate&ask={db}"));
            let mut stop = project.spawn("zso stop");
            stop.wait_for_output("api: waiting for 1 open connection");
            assert!(stop.is_running());
            project.open_gate();
            request.reply().served();
            stop.wait().succeeds();
            project.assert_no_process();
        }
    }
}

#[test]
fn an_app_can_still_reach_another_after_its_own_signal() {
    for (project, api, _) in api_and_db("test-server --ask-on-signal DB", "") {
        let pid = api.get("/").pid();
        project.stop();
        assert_eq!(project.events("answered"), [pid]);
    }
}

#[test]
fn an_app_stops_after_the_one_that_is_connected_to_it() {
    let command = "test-server --connect DB --ask-on-signal DB";
    for (project, api, db) in api_and_db(command, "drainQuiet = 0.1") {
        let request = project.request_in_flight(&api);
        let pids = [project.wait_for_event("answered"), db.get("/").pid()];
        let stop = project.spawn("zso stop");
        holds_for(0.6, "both run", || project.events("SIGTERM").is_empty());
        project.open_gate();
        request.reply().served();
        let output = stop.wait().succeeds().output();
        assert!(!output.contains("at the stop signal"), "{output}");
        assert_eq!(project.events("answered"), [pids[0]; 2]);
        assert_eq!(project.events("exit"), pids);
    }
}
