//! `zso wake --for`: an app stays awake for some time, with no client.

use crate::rig::{Project, holds_for, serve, serve_all};

fn seconds_left(project: &Project) -> Option<f64> {
    project.snapshot()["apps"][0]["keptAwakeSeconds"].as_f64()
}

#[test]
fn the_app_and_what_it_needs_sleep_only_when_the_time_is_up() {
    let apps = [("web", "needs = 'db'"), ("db", "")];
    let (project, _) = serve_all("[defaults]\nidleTimeout = 0.1\nfreezeAfter = 0.05", apps);
    let began = std::time::Instant::now();
    project
        .zso("wake web --for 1.5")
        .succeeds()
        .says(&["running"]);
    for name in ["db", "web"] {
        let app = project.wait_for_app(name, |app| app.state == "asleep");
        assert!(began.elapsed().as_secs_f64() >= 1.5);
        assert_eq!((app.starts, app.last_stop.as_deref()), (1, Some("idle")));
    }
    assert_eq!(seconds_left(&project), None);
}

#[test]
fn it_outlasts_a_shorter_one_a_crash_a_restart_and_a_reload() {
    let (project, web) = serve("test-server", "idleTimeout = 0.1");
    project.zso("wake web --for 8h").succeeds();
    project.zso("wake web --for 0.01").succeeds();
    project.wait_for_log("web", &["kept awake for 8 h"]);
    web.send("/crash").assert_dropped();
    project.wait_for_log("web", &["woke", "for zso wake --for"]);
    project.zso("restart").succeeds();
    project.declare("test-server", &project.address(), "idleTimeout = 0.1");
    project.zso("reload").succeeds();
    project.wait_for_app("web", |app| app.starts == 4 && app.state == "running");
    holds_for(0.4, "it runs", || project.app("web").state == "running");
    assert!(seconds_left(&project) > Some(7.9 * 3600.0));
    project.zso("status").says(&["web: kept awake for another"]);
    project
        .zso("status web")
        .says(&["zso wake --for, for another"]);
}

#[test]
fn sleep_hibernate_and_stop_end_it() {
    let (project, _) = serve("test-server", "");
    for (command, state) in [
        ("sleep", "asleep"),
        ("hibernate", "hibernated"),
        ("stop", "stopped"),
    ] {
        project.zso("wake web --for '1 day'").succeeds();
        project.zso(&format!("{command} web")).succeeds();
        assert_eq!(
            (&*project.app("web").state, seconds_left(&project)),
            (state, None)
        );
    }
    project
        .zso("wake web --for 60")
        .exits(1)
        .complains(&["out of service"]);
    assert_eq!(seconds_left(&project), None);
}

#[test]
fn a_time_or_an_app_that_makes_no_sense_is_refused() {
    let (project, _) = serve("test-server --one-client", "handoff = 'connection'");
    for time in ["0", "off", "soon", "1000years"] {
        project
            .zso(&format!("wake web --for {time}"))
            .exits(2)
            .complains(&[time, "90min"]);
    }
    project
        .zso("wake web --for 60")
        .exits(1)
        .complains(&["cannot be kept awake"]);
}
