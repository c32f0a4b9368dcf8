//! `idleTimeout`, and what zso costs while its apps sleep.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::{Load, Project, holds_for, processes, serve, wait_for, wait_until};

#[test]
fn the_app_stops_one_timeout_after_its_last_connection_closed_and_not_while_it_is_open() {
    let (project, web) = serve("test-server", "idleTimeout = 1");
    let mut client = web.connect();
    let pid = client.get_and_keep_alive("/").pid();
    holds_for(1.7, "the app runs", || project.events("SIGTERM").is_empty());

    let closed = Instant::now();
    drop(client);
    project.wait_for_event("SIGTERM");
    let idle = closed.elapsed().as_secs_f64();
    assert!((1.0..=1.5).contains(&idle), "stopped after {idle} s");

    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
    assert_eq!(app.last_error, None);
    project.assert_only_the_supervisor_runs();
    assert_ne!(web.get("/").pid(), pid);
}

#[test]
fn short_requests_keep_the_app_awake_and_the_timeout_counts_from_the_last() {
    let (project, web) = serve("test-server", "idleTimeout = 1");
    let pid = web.get("/").pid();
    let mut last = Instant::now();
    for _ in 0..6 {
        sleep(Duration::from_millis(300));
        last = Instant::now();
        assert_eq!(web.get("/").pid(), pid);
    }
    project.wait_for_event("SIGTERM");
    let idle = last.elapsed().as_secs_f64();
    assert!((1.0..=1.5).contains(&idle), "stopped after {idle} s");
}

#[test]
fn a_silent_connection_on_any_kind_of_socket_keeps_the_app_awake() {
    let project = Project::new();
    let (dual, unix) = (project.address(), project.unix_address("web.sock"));
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --inherit'\n\
         listen = ['[::]:{}', '{unix}']\nidleTimeout = 0.2",
        dual.port()
    ));
    project.start();
    for address in [dual.on("::1"), dual, unix] {
        let mut client = address.connect();
        let pid = client.get_and_keep_alive("/").pid();
        holds_for(0.5, "the app runs", || processes::is_alive(pid));
        drop(client);
        project.wait_for_state("web", "asleep");
    }
}

#[test]
fn requests_keep_an_app_awake_that_overwrites_the_flags_of_its_listener() {
    let (project, web) = serve("test-server --clear-flags", "idleTimeout = 0.5");
    let load = Load {
        pause: Duration::from_millis(50),
        ..Load::new(1, 25)
    };
    assert_eq!(load.against(&web).finish().served, [25]);
    project.wait_for_state("web", "asleep");
}

#[test]
fn an_app_that_was_woken_by_command_falls_asleep_too() {
    let (project, _) = serve("test-server", "idleTimeout = 0.2");
    project.zso("wake web").succeeds();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
}

#[test]
fn a_timeout_of_0_is_off() {
    let (_project, web) = serve("test-server", "idleTimeout = 0\nmaxRequests = 0");
    let pid = web.get("/").pid();
    holds_for(0.5, "the app runs", || processes::is_alive(pid));
}

#[test]
fn a_client_just_after_the_stop_signal_gets_the_next_instance() {
    for (project, web) in Project::of_each_transport() {
        let command = "test-server --inherit --on-signal linger";
        project.declare(command, &web, "idleTimeout = 0.1");
        project.start();
        let old = web.get("/").pid();
        project.wait_for_event("SIGTERM");
        let late = web.send("/");
        project.wait_for_app("web", |app| app.queued == 1);
        project.open_gate();
        assert_ne!(late.reply().served().pid(), old);
    }
}

#[test]
fn clients_that_race_the_idle_stop_are_all_served() {
    let (project, web) = serve("test-server", "idleTimeout = 0.02");
    for pause in (10..70).map(Duration::from_millis) {
        web.get("/");
        sleep(pause);
    }
    assert!(project.events("start").len() > 1, "it never slept");
}

#[test]
fn zso_makes_no_system_call_while_every_app_sleeps() {
    let unused = "[apps.api]\ncommand = 'test-server'\nlisten = 'unix:api.sock'";
    let keys = format!("idleTimeout = 0.1\nmaxRequests = 100\n{unused}");
    let (project, web) = serve("test-server", &keys);
    let supervisor = project.supervisor();
    web.get("/say/something");
    project.wait_for_state("web", "asleep");

    let settled = wait_for("zso to finish with the last command", || {
        let before = processes::context_switches(supervisor);
        sleep(Duration::from_millis(300));
        (processes::context_switches(supervisor) == before).then_some(before)
    });
    holds_for(3.0, "zso sleeps", || {
        processes::context_switches(supervisor) == settled
    });
    web.get("/");
}

#[test]
fn waking_and_sleeping_leaks_no_descriptor() {
    let (project, web) = serve("test-server", "");
    let supervisor = project.supervisor();
    let cycle = || {
        web.get("/say/something");
        project.zso("sleep web").succeeds();
    };
    cycle();
    let before = processes::descriptor_count(supervisor);
    (0..10).for_each(|_| cycle());
    wait_until("the descriptors to be closed", || {
        processes::descriptor_count(supervisor) <= before
    });
}
