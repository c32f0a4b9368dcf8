//! What keeps an app awake besides its clients (`busy`, `keepAwake`), and when they do not
//! (`quietTimeout`).

use nix::sys::signal::Signal;

use crate::rig::{Address, Project, holds_for, processes, serve, wait_for};

/// The job is the file `job`, and each look at it leaves a line in `asked`.
fn with_a_job(keys: &str) -> (Project, Address) {
    let keys = format!("busy = 'echo $ZSO_APP >> asked; test -e job'\n{keys}");
    let (project, web) = serve("test-server", &keys);
    project.write("job", "");
    (project, web)
}

#[test]
fn an_app_whose_job_outlives_its_request_is_stopped_only_when_the_job_ends() {
    let (project, web) = with_a_job("idleTimeout = 0.2");
    let pid = web.get("/").pid();
    holds_for(1.5, "the app runs", || processes::is_alive(pid));
    project
        .zso("status web")
        .succeeds()
        .says(&["kept awake by"]);
    assert_eq!(web.get("/").pid(), pid);

    project.shell("rm job").succeeds();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
    let asked = || project.shell("cat asked").succeeds().stdout;
    let before = asked();
    assert!(before.starts_with("web\n"), "{before}");
    holds_for(0.5, "a sleeping app is not asked", || asked() == before);
}

#[test]
fn a_busy_app_goes_on_serving_past_max_requests_and_drain_timeout() {
    let (project, web) = with_a_job("maxRequests = 2\ndrainTimeout = 0.2");
    let pid = web.get("/").pid();
    holds_for(1.0, "one instance answers", || web.get("/").pid() == pid);
    project.shell("rm job").succeeds();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
}

#[test]
fn busy_does_not_hold_off_a_stop_that_was_asked_for() {
    let (project, web) = with_a_job("idleTimeout = 60");
    web.get("/");
    project.zso("sleep web").succeeds();
    web.get("/");
    project.stop();
}

#[test]
fn a_busy_command_that_hangs_delays_no_client_and_is_not_left_behind() {
    let keys = "busy = 'test-server --gated --bind unix:busy.sock'\nidleTimeout = 0.1";
    let (project, web) = serve("test-server", keys);
    let pid = web.get("/").pid();
    wait_for("the busy command", || {
        project.events("start").get(1).copied()
    });
    assert_eq!(web.get("/").pid(), pid);
    project.stop();
}

#[test]
fn a_kept_app_starts_with_zso_and_ignores_the_default_idle_timeout() {
    let project = Project::new();
    let web = project.address();
    project.declare(
        "test-server",
        &web,
        "keepAwake = true\n[defaults]\nidleTimeout = 0.1",
    );
    project.start();
    let pid = project.wait_for_state("web", "running").pid.unwrap();
    holds_for(0.7, "the app runs", || processes::is_alive(pid));
    assert_eq!(web.get("/").pid(), pid);
}

#[test]
fn a_kept_app_comes_back_with_no_client_after_an_exit_a_crash_or_a_recycle() {
    let (project, web) = serve("test-server", "keepAwake = true\nmaxRequests = 2");
    let running = |starts| {
        let app = project.wait_for_app("web", |app| app.starts == starts && app.state == "running");
        app.pid.unwrap()
    };
    processes::signal(running(1), Signal::SIGTERM);
    processes::signal(running(2), Signal::SIGKILL);
    let third = running(3);
    assert_eq!([web.get("/").pid(), web.get("/").pid()], [third; 2]);
    assert_ne!(running(4), third);
}

#[test]
fn a_kept_app_that_was_put_to_sleep_sleeps_until_the_next_client() {
    let (project, web) = serve("test-server", "keepAwake = true");
    project.wait_for_state("web", "running");
    project.zso("sleep web").succeeds();
    holds_for(0.5, "the app sleeps", || project.app("web").starts == 1);
    processes::signal(web.get("/").pid(), Signal::SIGTERM);
    project.wait_for_app("web", |app| app.starts == 3 && app.state == "running");
}

#[test]
fn a_kept_app_that_cannot_start_causes_no_storm_and_recovers_by_itself() {
    let keys = "keepAwake = true\nbreaker.cooldown = 0.5";
    let (project, _web) = serve("test -e mended && exec test-server", keys);
    let starts = project.wait_for_state("web", "failing").starts;
    holds_for(1.0, "few starts", || project.app("web").starts < starts + 5);
    project.write("mended", "");
    project.wait_for_state("web", "running");
}

#[test]
fn a_connection_keeps_the_app_awake_only_until_it_has_been_quiet_for_quiet_timeout() {
    for proxied in [false, true] {
        let project = Project::new();
        let (web, upstream) = (project.address(), project.address());
        let mut keys = "idleTimeout = 0.2\nquietTimeout = 1\n".to_owned();
        if proxied {
            keys += &format!("handoff = 'proxy'\nupstream = '{upstream}'");
        }
        let port = if proxied { &upstream } else { &web };
        project.declare(&format!("test-server --bind {port}"), &web, &keys);
        project.start();

        let mut client = web.connect();
        let pid = client.get_and_keep_alive("/").pid();
        holds_for(1.7, "a talking client is served", || {
            client.get_and_keep_alive("/").pid() == pid
        });
        holds_for(0.4, "a short pause is borne", || client.is_silent());
        let app = project.wait_for_state("web", "asleep");
        assert_eq!(app.last_stop.as_deref(), Some("idle"));
        client.assert_dropped();
        assert_ne!(web.get("/").pid(), pid);
    }
}
