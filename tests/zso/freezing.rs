//! `freezeAfter`: an idle instance is suspended, and the next client resumes it.

use std::time::Duration;

use crate::rig::processes::is_suspended;
use crate::rig::{Load, Project, holds_for, processes, serve};

#[test]
fn an_idle_instance_is_frozen_and_the_next_client_gets_the_same_one() {
    for (project, web) in Project::of_each_transport() {
        project.declare(
            &format!("test-server --bind {web}"),
            &web,
            "freezeAfter = 0.3",
        );
        project.start();
        for _ in 0..3 {
            let pid = web.get("/").pid();
            let app = project.wait_for_state("web", "frozen");
            assert_eq!((app.starts, app.pid), (1, Some(pid)));
            assert!(is_suspended(pid));
        }
    }
}

#[test]
fn no_process_of_a_frozen_instance_runs_and_nor_does_zso() {
    let command = "(while :; do sleep 0.01; done) & test-server --workers 2";
    let (project, web) = serve(command, "freezeAfter = 0.2");
    web.get("/");
    project.wait_for_state("web", "frozen");
    let all = project.processes();
    assert!(all.len() >= 5, "{}", processes::describe(&all));
    let switches = || {
        all.iter()
            .map(|&pid| processes::context_switches(pid))
            .sum::<u64>()
    };
    // zso may still be finishing with the status command and its log.
    crate::rig::wait_until("half a second in which nothing runs", || {
        let before = switches();
        std::thread::sleep(Duration::from_millis(500));
        switches() == before
    });
    let before = switches();
    holds_for(1.5, "nothing runs", || switches() == before);
    web.get("/");
}

#[test]
fn an_open_connection_prevents_the_freeze() {
    let (project, web) = serve("test-server", "freezeAfter = 0.2");
    let mut kept = web.connect();
    kept.get_and_keep_alive("/");
    holds_for(1.0, "it runs", || project.app("web").state == "running");
    kept.get_and_keep_alive("/");
    drop(kept);
    project.wait_for_state("web", "frozen");
}

#[test]
fn a_frozen_instance_gets_its_stop_signal_at_the_idle_timeout() {
    let (project, web) = serve("test-server", "freezeAfter = 0.1\nidleTimeout = 3");
    let pid = web.get("/").pid();
    project.wait_for_state("web", "frozen");
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(
        (app.last_stop.as_deref(), app.last_error),
        (Some("idle"), None)
    );
    assert_eq!(project.events("SIGTERM"), [pid]);
}

#[test]
fn commands_work_on_a_frozen_instance() {
    let (project, web) = serve("test-server", "freezeAfter = 0.2");
    for (command, ends_it) in [
        ("wake web", false),
        ("restart web", true),
        ("sleep web", true),
        ("stop", true),
    ] {
        let pid = web.get("/").pid();
        project.wait_for_state("web", "frozen");
        project.zso(command).succeeds();
        assert_eq!(
            project.events("SIGTERM").contains(&pid),
            ends_it,
            "{command}"
        );
    }
    project.assert_no_process();
}

#[test]
fn clients_that_come_just_as_it_freezes_are_served() {
    let (project, web) = serve("test-server", "freezeAfter = 0.01");
    let floods = [23, 37, 53].map(|pause| {
        let pause = Duration::from_millis(pause);
        Load {
            pause,
            ..Load::new(1, 60)
        }
        .against(&web)
    });
    for flood in floods {
        assert_eq!(flood.finish().served, [60]);
    }
    assert_eq!(project.wait_for_state("web", "frozen").starts, 1);
}
