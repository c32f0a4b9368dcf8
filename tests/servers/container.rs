//! zso as PID 1 of user, pid and mount namespaces of its own, as a container runs it.

use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::rig::{Project, Running, declare, processes, wait_for, wait_until};

/// A uid that /etc/passwd does not have.
const STRANGER: u32 = 424_242;

/// `zso run` with no HOME and no ZSO_STATE_DIR. Its /tmp is the project's `home`.
fn container(project: &Project) -> Command {
    let mut command = project.command(&format!(
        "unshare --map-user={STRANGER} --map-group={STRANGER} --pid --mount-proc --kill-child zso run"
    ));
    command
        .env_remove("HOME")
        .env_remove("ZSO_STATE_DIR")
        .env("TMPDIR", project.root().join("home"));
    command
}

/// The container, once it listens, and the pid that its first process has outside.
#[track_caller]
fn boot(command: &mut Command) -> (Running, u32) {
    let container = Running::spawn(command);
    container.wait_for_output("started (pid 1)");
    let init = children(container.pid())[0];
    (container, init)
}

/// Those that wait to be reaped among them.
fn children(pid: u32) -> Vec<u32> {
    let list = processes::read(pid, &format!("task/{pid}/children"));
    list.split_whitespace().flat_map(str::parse).collect()
}

#[test]
fn term_drains_and_ends_the_container() {
    let (project, web) = declare("test-server", "");
    let (container, init) = boot(&mut container(&project));
    let in_flight = project.request_in_flight(&web);
    processes::signal(init, Signal::SIGTERM);
    container.wait_for_output("stopping");
    project.open_gate();
    assert_eq!(in_flight.reply().served().facts().uid, STRANGER);
    container.wait().succeeds();
    assert_eq!(project.events("SIGTERM").len(), 1);
}

#[test]
fn orphans_are_reaped_whoever_left_them() {
    let (project, web) = declare(
        "(true &); exec test-server --daemonize",
        "idleTimeout = 0.1",
    );
    let (container, init) = boot(&mut container(&project));
    web.get("/");
    wait_until("the app's processes to be reaped", || {
        children(init).is_empty()
    });

    // As `docker exec` would.
    let enter = format!("nsenter --target {init} --user --pid --preserve-credentials");
    project
        .shell(&format!("{enter} sh -c 'sleep 1000 >&- 2>&- &'"))
        .succeeds();
    let orphan = wait_for("the orphan", || children(init).first().copied());
    processes::signal(orphan, Signal::SIGKILL);
    wait_until("the orphan to be reaped", || children(init).is_empty());

    web.get("/");
    processes::signal(init, Signal::SIGINT);
    container.wait().succeeds();
}

#[test]
fn commands_find_a_zso_whose_home_is_read_only() {
    let (project, web) = declare("test-server", "");
    let (container, init) = boot(container(&project).env("HOME", "/"));
    web.get("/say/hello");
    let inside = |arguments: &str| {
        project.shell(&format!(
            "unset ZSO_STATE_DIR; TMPDIR=$HOME HOME=/ nsenter --target {init} --user --pid --mount \
             --preserve-credentials --wd zso {arguments}"
        ))
    };
    inside("status").succeeds().says(&["running"]);
    wait_until("the log", || {
        inside("logs web").stdout.contains("out hello")
    });
    inside("sleep web").succeeds();
    processes::signal(init, Signal::SIGTERM);
    container.wait().succeeds();
}

#[test]
fn with_nowhere_to_write_the_error_names_the_way_out() {
    let (project, _) = declare("test-server", "");
    Running::spawn(container(&project).env("TMPDIR", "/"))
        .wait()
        .exits(1)
        .complains(&["state folder", "ZSO_STATE_DIR"]);
}

/// Kills zso, gives its pid to a stranger, and runs `zso $1`. In a pid namespace of one's own,
/// the next pid can be chosen.
const REUSE_THE_PID: &str = r#"set -ex
status() { zso status --json | python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
zso start
zso wake web
zso=$(status '["pid"]') app=$(status '["apps"][0]["pid"]')
kill -KILL $zso
while [ -e /proc/$zso ]; do sleep 0.01; done
echo $((zso - 1)) >/proc/sys/kernel/ns_last_pid
sleep 1000 &
[ $! = $zso ]
echo 1000 >/proc/sys/kernel/ns_last_pid
[ -e /proc/$app/exe ]

zso $1
[ ! -e /proc/$app/exe ]
[ $1 = stop ] || { zso wake web; zso stop; }
# It would have died of any earlier signal.
kill -USR1 $zso
wait $zso || echo "the stranger died of $(kill -l $?)"
"#;

#[test]
fn the_heir_of_a_killed_zsos_pid_is_left_alone() {
    for command in ["stop", "start"] {
        let (project, _) = declare("test-server", "");
        project.write("reuse.sh", REUSE_THE_PID);
        let namespace = "unshare --map-root-user --pid --mount-proc --kill-child";
        let script = project.spawn(&format!("{namespace} sh reuse.sh {command}"));
        script
            .wait()
            .succeeds()
            .says(&["the stranger died of USR1"]);
    }
}

#[test]
fn a_unix_client_of_another_network_namespace_holds_a_drain_even_without_pidfd_getfd() {
    let start = "unshare --user --map-current-user --net zso start";
    for is_refused in [false, true] {
        let project = Project::new();
        let web = project.unix_address("web.sock");
        project.declare(&format!("test-server --bind {web}"), &web, "");
        if is_refused {
            project.start_refusing(start, libc::SYS_pidfd_getfd, None, Errno::EPERM);
        } else {
            project.shell(start).succeeds();
        }
        project.drain_a_request(&web, "sleep web", 0.5);
    }
}
