//! Nobody waits longer than the settings say, and no app is blamed for time that zso has lost.

use std::fs;

use nix::sys::signal::Signal;

use crate::rig::{declare, holds_for, processes, serve, wait_until};

#[test]
fn a_client_waits_for_one_start_timeout_however_often_the_start_is_tried() {
    // Each try ends well within `startTimeout`, and the breaker alone would allow them for ever.
    let keys = "startTimeout = 1.5\nbreaker.failures = 1000";
    let (project, web) = serve("sleep 0.4; exit 1", keys);
    web.send("/").reply().assert_fallback();
    let app = project.app("web");
    assert!(app.starts <= 4, "{app:?}");
    assert_eq!(app.breaker, "closed");
}

#[test]
fn a_restart_gives_the_clients_of_an_instance_that_never_accepted_to_the_next() {
    for (script, keys) in [
        ("exec sleep 1000", ""),
        (
            "echo up; exec sleep 1000",
            "ready.log = 'up'\nkeepAwake = true",
        ),
    ] {
        let (project, web) = declare("sh run.sh", &format!("drainTimeout = 600\n{keys}"));
        project.write("run.sh", format!("touch began; {script}"));
        project.start();
        if !keys.is_empty() {
            project.wait_for_state("web", "running");
        }
        let client = web.send("/");
        wait_until("the start", || project.dir().join("began").exists());
        project.write("next.sh", "echo up; exec test-server");
        fs::rename(project.dir().join("next.sh"), project.dir().join("run.sh")).unwrap();
        project.zso("restart web").succeeds();
        client.reply().served();
        assert_eq!(project.app("web").starts, 2);
    }
}

#[test]
fn a_stall_of_zso_does_not_fail_a_start() {
    // The app stops zso itself, and then waits for it at its `bind`.
    let (project, web) = serve("kill -STOP $PPID; exec test-server", "startTimeout = 2");
    let supervisor = project.supervisor();
    let is_stopped = || processes::is_suspended(supervisor);
    let client = web.send("/");
    wait_until("zso to stop", is_stopped);
    holds_for(2.5, "zso is stopped", is_stopped);
    processes::signal(supervisor, Signal::SIGCONT);
    client.reply().served();
    let app = project.app("web");
    assert_eq!((app.starts, app.last_error), (1, None));
}
