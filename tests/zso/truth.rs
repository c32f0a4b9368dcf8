//! What commands say of a supervisor, and of an app that fails, is true.

use std::fs;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;

use crate::rig::{
    Address, Project, assert_mentions, declare, holds_for, processes, serve, wait_until,
};

fn two_releases() -> (Project, Address) {
    let project = Project::new();
    let web = project.address();
    for release in ["one", "two"] {
        let app = format!("[apps.web]\ncommand = 'test-server'\nlisten = '{web}'");
        project.write(format!("{release}/zso.toml"), app);
    }
    project.shell("ln -s one current").succeeds();
    (project, web)
}

#[test]
fn a_supervisor_follows_a_link_to_the_next_release() {
    for zso in ["zso -c current/zso.toml", "cd current && zso"] {
        let (project, web) = two_releases();
        let zso = |command| project.shell(&format!("{zso} {command}")).succeeds();
        zso("start");
        assert_eq!(web.get("/").facts().dir, project.dir().join("one"));
        project.shell("ln -sfn two current").succeeds();
        zso("start").says(&["already running"]);
        zso("reload");
        project.shell("rm -r one").succeeds();
        assert_eq!(web.get("/").facts().dir, project.dir().join("two"));
        project.zso("status -c two").succeeds().says(&["running"]);
        zso("stop");
        project.assert_no_process();
    }
}

#[test]
fn what_a_killed_supervisor_left_is_found_after_its_link_has_changed() {
    let (project, web) = two_releases();
    let supervisor = project.spawn("zso run -c current");
    supervisor.wait_for_output("started");
    web.get("/");
    drop(supervisor);
    project.shell("ln -sfn two current").succeeds();
    project.zso("start -c two").succeeds();
    assert_eq!(web.get("/").facts().dir, project.dir().join("two"));
    project.zso("stop -c current").succeeds();
    project.assert_no_process();
}

#[test]
fn a_stop_finds_a_supervisor_whose_state_folder_has_just_been_removed() {
    for start in ["start", "start --listen 0 -- test-server"] {
        let (project, _) = declare("test-server", "");
        project.zso(start).succeeds();
        // Suspended, it cannot make the folder again before the command has begun to look.
        let supervisor = project.supervisor();
        processes::signal(supervisor, Signal::SIGSTOP);
        wait_until("it to stop", || processes::is_suspended(supervisor));
        fs::remove_dir_all(project.state_dir()).unwrap();
        let mut stop = project.spawn("zso stop");
        holds_for(0.2, "the command waits", || stop.is_running());
        processes::signal(supervisor, Signal::SIGCONT);
        stop.wait().succeeds().says(&["stopped zso"]);
        project.assert_no_process();
    }
}

#[test]
fn a_status_beside_a_clean_start_or_stop_never_speaks_of_a_kill() {
    let (project, _) = declare("test-server", "");
    let mut turns = project.spawn("sh -ec 'for i in $(seq 25); do zso start; zso stop; done'");
    while turns.is_running() {
        let status = project.zso("status").output();
        assert!(!status.contains("killed"), "{status}");
    }
    turns.wait().succeeds();
}

#[test]
fn status_shows_the_apps_own_error_and_no_guess() {
    let project = Project::new();
    let (web, peers) = (project.address(), project.address());
    let script = format!(
        "test-server --gated --bind {peers} &\n\
         until [ -e ../journal ]; do sleep 0.01; done\n\
         echo 'Error: no build found'; echo '    at onError (main.js:1)'; echo bye; exit 1"
    );
    project.write("run.sh", script);
    project.declare(
        "sh run.sh",
        &web,
        "breaker = { failures = 1, cooldown = 60 }",
    );
    project.start();
    web.send("/").reply().assert_fallback();
    let status = project.zso("status").succeeds().stdout;
    assert_mentions(&status, &["status 1", "\n  | Error: no build found\n"]);
    let told = status + &project.zso("logs").stdout;
    assert!(!told.contains("appPort"), "{told}");
}

#[test]
fn a_healthy_app_that_binds_another_port_first_gets_no_advice() {
    let project = Project::new();
    let (web, peers) = (project.address(), project.address());
    project.declare(
        &format!("test-server --bind {peers} --bind {web}"),
        &web,
        "",
    );
    project.start();
    web.get("/");
    let log = project.wait_for_log("web", &["woke"]);
    assert!(!log.contains("appPort"), "{log}");
}

#[test]
fn a_kernel_that_is_too_old_is_named_before_anything_starts() {
    let (project, _) = declare("test-server", "");
    for (command, code) in [("check", 2), ("start", 1), ("run", 1)] {
        let line = format!("zso {command}");
        let outcome = project.run_refusing(&line, libc::SYS_close_range, None, Errno::ENOSYS);
        outcome.exits(code).complains(&["Linux 5.9"]);
    }
    project.assert_no_process();
}

#[test]
fn another_seccomp_listener_is_named_before_a_client_comes() {
    let (project, _) = declare("test-server", "");
    for (command, code) in [("check", 2), ("start", 0)] {
        let line = format!("zso {command}");
        let outcome = project.run_refusing(&line, libc::SYS_seccomp, None, Errno::EBUSY);
        (outcome.exits(code)).complains(&["web", "WSL2", "handoff = \"proxy\""]);
    }
}

/// Anyone but root has no capability to lose, and is told that `user` takes root.
#[test]
fn a_capability_that_root_lacks_is_named() {
    let project = Project::keeping_privileges();
    project.declare("true", &project.address(), "user = 'daemon'");
    if !geteuid().is_root() {
        project.zso("check").exits(2).complains(&["as root"]);
        return;
    }
    for name in ["SYS_PTRACE", "KILL"] {
        let zso = format!("setpriv --bounding-set -{} zso", name.to_lowercase());
        let cause = format!("CAP_{name}");
        (project.shell(&format!("{zso} check")).exits(2)).complains(&["web", &cause]);
        (project.shell(&format!("{zso} start")).succeeds()).complains(&[&cause]);
        project.stop();
        let supervisor = project.spawn(&format!("{zso} run"));
        supervisor.wait_for_output(&cause);
        project.stop();
    }
}

#[test]
fn max_memory_holds_for_an_app_that_zso_may_not_look_into() {
    let (project, web) = serve("./shut --inherit", "maxMemory = '100kB'");
    // The kernel hides a process whose user may not read its program.
    let install = "install -m 111 ../bin/test-server shut";
    project.shell(install).succeeds();
    web.get("/");
    project.wait_for_log("web", &["recycled", "maxMemory"]);
}
