//! An instance is a whole tree of processes, and none of them outlives it or a killed zso.

use std::fs;

use nix::sys::signal::Signal;

use crate::rig::{Project, declare, holds_for, processes, serve, wait_until};

/// Two wakes of an app that runs `script`, each followed by an idle stop that leaves nothing.
#[track_caller]
fn assert_ends_at_idle(script: &str) {
    let (project, web) = declare("sh run.sh", "idleTimeout = 0.2\nstopTimeout = 0.5");
    project.write("run.sh", script);
    project.start();
    for round in 1..=2 {
        web.get("/");
        let app = project.wait_for_state("web", "asleep");
        assert_eq!(
            (app.starts, app.last_stop.as_deref()),
            (round, Some("idle"))
        );
        project.assert_only_the_supervisor_runs();
    }
}

#[test]
fn a_server_under_a_script_with_no_exec_is_served_and_ends_at_idle() {
    assert_ends_at_idle("test-server --inherit\necho done\n");
}

#[test]
fn workers_end_at_idle() {
    assert_ends_at_idle("exec test-server --workers 3");
}

#[test]
fn a_daemon_is_served_and_ends_at_idle() {
    assert_ends_at_idle("exec test-server --daemonize --workers 2");
}

#[test]
fn an_orphan_with_no_environment_that_ignores_term_ends_at_idle() {
    assert_ends_at_idle("(trap '' TERM; env -i sleep 1000 &)\nexec test-server");
}

#[test]
fn every_process_gets_the_stop_signal() {
    let (project, web) = serve("test-server --workers 3", "");
    web.get("/");
    wait_until("the workers", || project.events("start").len() == 4);
    project.stop();
    let signalled = project.events("SIGTERM");
    for pid in project.events("start") {
        assert!(signalled.contains(&pid), "{pid} got none");
    }
}

#[test]
fn stopping_one_daemon_leaves_another_alone() {
    let other = "[apps.api]\ncommand = 'test-server --daemonize'\nlisten = 0";
    let (project, web) = serve("test-server --daemonize", other);
    let api = project.app("api").address(0);
    let (web_pid, api_pid) = (web.get("/").pid(), api.get("/").pid());
    project.zso("sleep web").succeeds();
    assert!(!processes::is_alive(web_pid));
    assert_eq!(api.get("/").pid(), api_pid);
}

#[test]
fn a_helper_that_outlives_a_crashed_server_does_not_keep_the_next_from_starting() {
    let (project, web) = declare("sh run.sh", "");
    project.write("run.sh", "sleep 1000 &\nexec test-server");
    project.start();
    web.get("/");
    web.send("/crash").assert_dropped();
    web.get("/");
    project.stop();
}

/// Kills the supervisor, and returns its pid.
fn kill_supervisor(project: &Project) -> u32 {
    let pid = project.supervisor();
    processes::signal(pid, Signal::SIGKILL);
    wait_until("the supervisor to die", || {
        project.zso("status").status.code() == Some(3)
    });
    pid
}

#[test]
fn start_after_a_kill_works_at_once_and_ends_the_old_apps() {
    for (project, web) in Project::of_each_transport() {
        project.declare("test-server --inherit --daemonize --workers 2", &web, "");
        project.start();
        let old = web.get("/");
        kill_supervisor(&project);
        project.start();
        project.assert_only_the_supervisor_runs();
        assert_ne!(web.get("/").instance(), old.instance());
    }
}

#[test]
fn stop_after_a_kill_ends_the_old_apps_and_signals_no_stranger() {
    let (project, web) = serve("test-server --daemonize --workers 2", "");
    let (neighbour, its_web) = serve("test-server", "");
    let its_app = its_web.get("/").pid();
    web.get("/");
    let dead = kill_supervisor(&project).to_string();

    // Pids cannot be handed out at will, so make the state folder speak of a living stranger.
    let mut stranger = project.spawn("sleep 1000");
    for file in project.state_files().iter().filter(|file| file.is_file()) {
        let text = fs::read_to_string(file).unwrap_or_default();
        if text.split_whitespace().any(|word| word == dead) {
            fs::write(file, text.replace(&dead, &stranger.pid().to_string())).unwrap();
        }
    }
    project.zso("stop").succeeds();
    holds_for(0.1, "the stranger lives", || stranger.is_running());
    assert_eq!(project.processes(), [stranger.pid()]);
    assert!(web.refuses());
    assert_eq!(its_web.get("/").pid(), its_app);
    neighbour.stop();
}

#[test]
fn a_client_that_was_queued_at_a_crash_is_served_though_a_later_one_came_to_the_other_lane() {
    for (project, web) in Project::of_each_transport() {
        let command = "(trap '' TERM; sleep 1000) & exec test-server --bind";
        project.declare(&format!("{command} {web}"), &web, "stopTimeout = 1");
        project.start();
        let pid = web.get("/").pid();
        processes::signal(pid, Signal::SIGSTOP);
        wait_until("it to stop", || processes::is_suspended(pid));
        let queued = web.send("/");
        processes::signal(pid, Signal::SIGKILL);
        project.wait_for_state("web", "draining");
        assert_ne!(web.get("/").pid(), pid);
        assert_eq!(queued.reply().status, 200, "on {web}");
    }
}

/// Resets the limit that carries the tag, as pam_limits does. Each shell has its own letter for it.
const RESET_TAG: &str = "ulimit -w unlimited 2>/dev/null || ulimit -x unlimited";

#[test]
fn a_daemon_that_resets_its_limits_is_heard_and_ends_with_its_instance_or_a_killed_zso() {
    let command = format!("{RESET_TAG}; exec test-server --daemonize --notify READY=1");
    let (project, web) = serve(&command, "ready.notify = true");
    web.get("/");
    project.zso("sleep web").succeeds();
    project.assert_only_the_supervisor_runs();
    web.get("/");
    kill_supervisor(&project);
    project.stop();
}

#[test]
fn a_child_that_has_lost_its_tag_is_heard() {
    let (project, web) = declare("sh run.sh", "handoff = 'fds'\nready.notify = true");
    let server = "LISTEN_PID=$$ exec test-server --inherit --notify READY=1";
    project.write("run.sh", format!("sh -c '{RESET_TAG}; {server}'\ntrue"));
    project.start();
    web.get("/");
}

#[test]
fn what_a_daemon_starts_to_clean_up_is_not_signalled_when_another_process_ends() {
    let (project, web) = declare("sh run.sh", "");
    project.write(
        "clean.sh",
        "touch began; until [ -e ../gate ]; do sleep 0.02; done; touch done",
    );
    let daemon = "trap 'sh clean.sh; exit' TERM; touch armed; while :; do sleep 0.02; done";
    project.write("daemon.sh", daemon);
    project.write(
        "run.sh",
        "(sh daemon.sh &)\nexec test-server --on-signal ignore",
    );
    project.start();
    let (server, has) = (web.get("/").pid(), |name| project.dir().join(name).exists());
    wait_until("the daemon", || has("armed"));
    let sleep = project.spawn("zso sleep web");
    wait_until("the clean-up", || has("began"));
    processes::signal(server, Signal::SIGKILL);
    project.wait_for_app("web", |app| app.pid != Some(server));
    project.open_gate();
    sleep.wait().succeeds();
    assert!(has("done"));
}
