//! Apps that cannot start, or that crash: no spawn storm, no client left hanging, and a way back.

use std::io::Write;
use std::time::Instant;

use crate::rig::{Project, assert_mentions, declare, processes, serve, wait_until};

#[test]
fn a_broken_app_makes_no_spawn_storm_and_comes_back_by_itself_once_repaired() {
    let (project, web) = declare("sh run.sh", "");
    project.write("run.sh", "false");
    project.start();
    let began = Instant::now();
    let clients: Vec<_> = (0..300).map(|_| web.send("/")).collect();
    for client in clients {
        client.reply().assert_fallback();
    }
    let app = project.app("web");
    assert_eq!((&*app.state, &*app.breaker), ("failing", "open"));
    assert_eq!(app.starts, 3);

    project.write("run.sh", "exec test-server");
    wait_until("the trial", || web.send("/").reply().status == 200);
    assert!(began.elapsed().as_secs() >= 5, "the cooldown was cut short");
    let app = project.wait_for_app("web", |app| app.breaker == "closed");
    assert_eq!((&*app.state, app.starts), ("running", 4));
}

#[test]
fn an_exit_with_the_client_still_queued_is_a_failed_start_whatever_its_code() {
    for command in ["true", "false"] {
        let (project, web) = serve(command, "");
        web.send("/").reply().assert_fallback();
        let app = project.app("web");
        assert_eq!((&*app.state, app.starts), ("failing", 3));
        assert!(app.last_error.is_some(), "{app:?}");
    }
}

#[test]
fn an_app_that_never_accepts_fails_after_start_timeout() {
    let (project, web) = serve("sleep 1000", "startTimeout = 0.3");
    let began = Instant::now();
    web.send("/").reply().assert_fallback();
    assert!(began.elapsed().as_secs_f64() >= 0.3);
    let app = project.wait_for_app("web", |app| app.pid.is_none());
    assert_mentions(&app.last_error.unwrap(), &["startTimeout"]);
    project.assert_only_the_supervisor_runs();
}

#[test]
fn a_program_that_has_gone_missing_is_named() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = ['test-server']\nlisten = '{web}'"
    ));
    project.start();
    std::fs::remove_file(project.root().join("bin/test-server")).unwrap();
    web.send("/").reply().assert_fallback();
    assert_mentions(&project.app("web").last_error.unwrap(), &["test-server"]);
}

#[test]
fn clients_that_do_not_speak_http_are_closed_without_a_reply() {
    let (_project, web) = serve("false", "");
    let mut client = web.connect();
    client.socket.write_all(b"*1\r\n$4\r\nPING\r\n").unwrap();
    client.assert_dropped();
}

#[test]
fn silent_clients_of_a_failing_app_are_dropped_and_delay_nobody() {
    let (_project, web) = serve("false", "");
    web.send("/").reply().assert_fallback();
    // One after another, these would take longer than any client waits.
    let silent: Vec<_> = (0..100).map(|_| web.connect()).collect();
    web.send("/").reply().assert_fallback();
    for client in silent {
        client.assert_dropped();
    }
}

#[test]
fn restart_closes_the_breaker() {
    let (project, web) = declare("sh run.sh", "");
    project.write("run.sh", "false");
    project.start();
    web.send("/").reply().assert_fallback();
    project.write("run.sh", "exec test-server");
    project.zso("restart web").succeeds();
    assert_eq!(project.app("web").breaker, "closed");
    web.get("/");
}

#[test]
fn a_start_that_works_at_the_third_try_serves_the_first_client() {
    let (project, web) = declare("sh run.sh", "");
    let script = "echo >> tries; [ $(wc -l < tries) = 3 ] && exec test-server";
    project.write("run.sh", script);
    project.start();
    web.get("/");
    assert_eq!(project.app("web").starts, 3);
}

#[test]
fn the_client_after_a_crash_gets_a_new_instance() {
    let (project, web) = serve("test-server", "");
    let old = web.get("/").pid();
    web.send("/crash").assert_dropped();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("crashed"));
    assert!(!processes::is_alive(old));
    assert_ne!(web.get("/").pid(), old);
}

#[test]
fn an_app_that_hangs_at_its_start_delays_no_other() {
    let other = "[apps.api]\ncommand = 'test-server'\nlisten = 0";
    let (project, web) = serve("sleep 1000", other);
    let _waiting = web.send("/");
    project.wait_for_state("web", "starting");
    project.app("api").address(0).get("/");
    assert_eq!(project.app("web").state, "starting");
}
