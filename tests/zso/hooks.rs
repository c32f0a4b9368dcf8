//! `hooks`: when each runs, what it is told, and what waits for it.

use std::fs;

use crate::rig::{Address, Project, declare, holds_for, processes, wait_until};

/// Records its variables, and then waits for as long as there is a file hold-EVENT.
const HOOK: &str = r#"
echo "$ZSO_EVENT,$ZSO_APP,$ZSO_REASON,$ZSO_PID" >> hooks.log
while [ -e "hold-$ZSO_EVENT" ]; do sleep 0.02; done
"#;

fn hooked(command: &str, keys: &str) -> (Project, Address) {
    let events = ["starting", "ready", "draining", "stopped", "failing"];
    let hooks = events
        .map(|event| format!("{event} = \"sh hook.sh\""))
        .join(", ");
    let (project, web) = declare(command, &format!("hooks = {{ {hooks} }}\n{keys}"));
    project.write("hook.sh", HOOK);
    project.start();
    (project, web)
}

fn calls(project: &Project) -> Vec<String> {
    let log = fs::read_to_string(project.dir().join("hooks.log")).unwrap_or_default();
    log.lines().map(str::to_owned).collect()
}

fn events(project: &Project) -> Vec<String> {
    let event = |call: &String| call.split(',').next().unwrap().to_owned();
    calls(project).iter().map(event).collect()
}

#[track_caller]
fn wait_for_hook(project: &Project, event: &str) {
    wait_until(event, || events(project).iter().any(|ran| ran == event));
}

fn hold(project: &Project, event: &str) {
    project.write(format!("hold-{event}"), "");
}

fn release(project: &Project, event: &str) {
    fs::remove_file(project.dir().join(format!("hold-{event}"))).unwrap();
}

#[test]
fn hooks_run_in_order_and_are_told_the_app_the_reason_and_the_pid() {
    let (project, web) = hooked("test-server", "idleTimeout = 1");
    assert_eq!(calls(&project), [""; 0]);
    let pid = web.get("/").pid();
    wait_for_hook(&project, "stopped");
    assert_eq!(
        events(&project),
        ["starting", "ready", "draining", "stopped"]
    );
    let calls = calls(&project);
    assert!(calls[0].starts_with("starting,web,"), "{calls:?}");
    assert!(calls[1].ends_with(&format!(",{pid}")), "{calls:?}");
    assert_eq!(calls[2], format!("draining,web,idle,{pid}"));
    assert!(calls[3].starts_with("stopped,web,idle,"), "{calls:?}");
}

#[test]
fn the_app_is_not_started_until_the_starting_hook_has_ended() {
    let (project, web) = hooked("test-server", "");
    hold(&project, "starting");
    let client = web.send("/");
    wait_for_hook(&project, "starting");
    holds_for(0.5, "nothing starts", || project.journal().is_empty());
    assert_eq!(project.app("web").state, "starting");
    release(&project, "starting");
    client.reply().served();
}

#[test]
fn a_starting_hook_that_fails_fails_the_start_and_shows_its_output() {
    let keys = "hooks.starting = 'echo the migration failed; exit 3'";
    let (project, web) = declare("test-server", keys);
    project.start();
    let wake = project.zso("wake web").exits(1);
    wake.complains(&["starting", "the migration failed"]);
    web.send("/").reply().assert_fallback();
    assert_eq!(project.journal(), []);
}

#[test]
fn the_instance_serves_new_clients_until_its_draining_hook_has_ended() {
    for command in [
        "zso sleep web",
        "zso restart web",
        "zso stop web",
        "zso stop",
    ] {
        let (project, web) = hooked("test-server", "");
        let pid = web.get("/").pid();
        hold(&project, "draining");
        let order = project.spawn(command);
        wait_for_hook(&project, "draining");
        holds_for(0.3, command, || web.get("/").pid() == pid);
        release(&project, "draining");
        order.wait().succeeds();
        assert!(!processes::is_alive(pid), "{command}");
        assert!(calls(&project).contains(&format!("draining,web,requested,{pid}")));
    }
}

#[test]
fn ready_runs_again_when_a_client_calls_an_idle_stop_off() {
    let (project, web) = hooked("test-server", "idleTimeout = 0.5");
    hold(&project, "draining");
    let pid = web.get("/").pid();
    wait_for_hook(&project, "draining");
    let mut kept = web.connect();
    assert_eq!(kept.get_and_keep_alive("/").pid(), pid);
    release(&project, "draining");
    wait_until("a fourth hook", || events(&project).len() > 3);
    assert_eq!(events(&project), ["starting", "ready", "draining", "ready"]);
    assert_eq!(web.get("/").pid(), pid);
}

#[test]
fn the_next_start_waits_for_the_stopped_hook_and_so_does_zso_stop() {
    let (project, web) = hooked("test-server --exit-after 1", "");
    hold(&project, "stopped");
    web.get("/");
    wait_for_hook(&project, "stopped");
    let client = web.send("/");
    holds_for(0.5, "one start", || project.events("start").len() == 1);
    release(&project, "stopped");
    client.reply().served();

    project.zso("sleep web").succeeds();
    project.zso("wake web").succeeds();
    hold(&project, "stopped");
    let mut stop = project.spawn("zso stop");
    holds_for(0.5, "zso stop waits", || stop.is_running());
    release(&project, "stopped");
    stop.wait().succeeds();
    project.assert_no_process();
}

#[test]
fn no_client_waits_for_the_ready_hook() {
    let (project, web) = hooked("test-server", "");
    hold(&project, "ready");
    web.get("/");
    wait_for_hook(&project, "ready");
    web.get("/");
    release(&project, "ready");
}

#[test]
fn the_failing_hook_runs_when_the_breaker_opens() {
    let (project, web) = hooked("false", "breaker.cooldown = 60");
    web.send("/").reply().assert_fallback();
    project.wait_for_state("web", "failing");
    wait_for_hook(&project, "failing");
    let events = events(&project);
    assert_eq!(events.iter().filter(|ran| *ran == "failing").count(), 1);
    assert!(!events.iter().any(|ran| ran == "ready"), "{events:?}");
}

#[test]
fn a_hook_that_hangs_is_ended_with_its_children_at_the_start_timeout() {
    let keys = "startTimeout = 3\nhooks.draining = 'sleep 1000 & sleep 1000'";
    let (project, web) = declare("test-server", keys);
    project.start();
    web.get("/");
    project.zso("sleep web").succeeds();
    wait_until("only zso to be left", || project.processes().len() == 1);
    project.wait_for_log("web", &["draining", "hook"]);
}

#[test]
fn with_overlap_the_old_instance_is_announced_as_leaving_only_once_the_new_one_is_ready() {
    let (project, web) = hooked("test-server", "overlap = true");
    let old = web.get("/").pid();
    wait_for_hook(&project, "ready");
    project.zso("restart web").succeeds();
    wait_until("six hooks", || calls(&project).len() >= 6);
    let (calls, new) = (calls(&project), web.get("/").pid());
    assert_eq!(events(&project)[..3], ["starting", "ready", "starting"]);
    assert!(
        calls.contains(&format!("draining,web,requested,{old}")),
        "{calls:?}"
    );
    let is_ready = |call: &String| call.starts_with("ready") && call.ends_with(&format!(",{new}"));
    assert!(calls.iter().any(is_ready), "{calls:?}");
}
