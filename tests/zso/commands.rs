//! The commands that act on single apps, and what all commands have in common.

use std::os::unix::fs::FileTypeExt;

use crate::rig::{Address, Load, Project, declare, holds_for, processes, serve};

fn two_apps() -> (Project, Address, Address) {
    let project = Project::new();
    let (web, api) = (project.address(), project.address());
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server'\nlisten = '{web}'\n\
         [apps.api]\ncommand = 'test-server'\nlisten = '{api}'\n"
    ));
    project.start();
    (project, web, api)
}

#[test]
fn wake_returns_when_the_app_is_ready_and_is_no_traffic() {
    let (project, web) = serve("test-server --gated", "");
    let mut wake = project.spawn("zso wake web");
    let pid = project.wait_for_event("start");
    holds_for(0.2, "wake waits", || wake.is_running());
    project.open_gate();
    wake.wait().succeeds();

    let app = project.app("web");
    assert_eq!((&*app.state, app.pid), ("running", Some(pid)));
    assert_eq!(app.connections, 0);
    project.zso("wake web").succeeds();
    assert_eq!(web.get("/").pid(), pid);
}

#[test]
fn wake_fails_with_the_last_lines_of_an_app_that_cannot_start() {
    let (project, _) = serve("echo no database >&2; exit 7", "");
    let refusal = project.zso("wake web").exits(1);
    refusal.complains(&["web", "no database"]);
}

#[test]
fn sleep_returns_when_the_app_is_gone_and_the_next_client_wakes_it() {
    let (project, web, api) = two_apps();
    project.zso("wake web api").succeeds();
    let (old, other) = (web.get("/").pid(), api.get("/").pid());
    project.zso("sleep web").succeeds();
    assert!(!processes::is_alive(old));
    let app = project.app("web");
    assert_eq!((&*app.state, app.pid), ("asleep", None));
    assert_eq!(app.last_stop.as_deref(), Some("requested"));

    project.zso("sleep web").succeeds();
    assert_ne!(web.get("/").pid(), old);
    assert_eq!(api.get("/").pid(), other);
}

#[test]
fn restart_replaces_running_apps_and_leaves_sleeping_ones() {
    let (project, web, _) = two_apps();
    let old = web.get("/").pid();
    project.zso("restart").succeeds();
    assert!(!processes::is_alive(old));
    let app = project.app("web");
    assert_eq!((&*app.state, app.starts), ("running", 2));
    assert_eq!(Some(web.get("/").pid()), app.pid);
    assert_eq!(project.app("api").starts, 0);
}

#[test]
fn restart_finishes_requests_and_queues_new_clients_for_the_next_instance() {
    let (project, web) = serve("test-server --on-signal linger", "");
    let first = project.request_held(&web, "/?wait=first");
    let restart = project.spawn("zso restart web");
    project.wait_for_state("web", "draining");
    project.open("first");
    project.wait_for_event("SIGTERM");
    let second = web.send("/");
    project.wait_for_app("web", |app| app.queued == 1);
    project.open_gate();
    let (old, new) = (first.reply().served().pid(), second.reply().served().pid());
    restart.wait().succeeds();

    let journal = project.journal();
    let place = |pid, event: &str| journal.iter().position(|e| *e == (pid, event.to_owned()));
    let (exit, start) = (place(old, "exit").unwrap(), place(new, "start").unwrap());
    assert!(exit < start, "two copies ran at once: {journal:?}");
}

#[test]
fn restart_fails_if_the_new_instance_does() {
    let (project, web) = declare("sh run.sh", "");
    project.write("run.sh", "exec test-server");
    project.start();
    web.get("/");
    project.write("run.sh", "echo bad deploy; exit 1");
    project.zso("restart web").exits(1).says(&["bad deploy"]);
}

#[test]
fn no_client_is_lost_through_restarts_reloads_sleeps_and_recycles() {
    let project = Project::new();
    let (tcp, unix) = (project.address(), project.unix_address("web.sock"));
    let edit = |edition: usize| {
        project.configure(format!(
            "[apps.web]\ncommand = 'test-server --inherit {edition}'\n\
             listen = ['{tcp}', '{unix}']\nmaxRequests = 25"
        ))
    };
    edit(0);
    project.start();
    let floods = [&tcp, &unix].map(|address| Load::steady(1).against(address));
    for (command, edition) in ["restart web", "reload", "sleep web"]
        .repeat(5)
        .into_iter()
        .zip(1..)
    {
        edit(edition);
        floods[0].let_pass(20);
        project.zso(command).succeeds();
    }
    for flood in floods {
        assert!(flood.stop().served.len() >= 10);
    }
}

#[test]
fn a_stopped_app_gives_the_fallback_until_it_is_started() {
    let (project, web, api) = two_apps();
    let old = web.get("/").pid();
    project.zso("stop web").succeeds();
    assert!(!processes::is_alive(old));
    web.send("/").reply().assert_fallback();
    let app = project.app("web");
    assert_eq!((&*app.state, app.starts), ("stopped", 1));
    api.get("/");

    project.zso("start web").succeeds();
    web.get("/");
}

#[test]
fn stopping_an_app_finishes_its_requests_unless_now() {
    let (project, web, api) = two_apps();
    let patient = project.request_in_flight(&web);
    let cut = project.request_in_flight(&api);
    let mut stop = project.spawn("zso stop web");
    project.zso("stop --now api").succeeds();
    cut.assert_dropped();
    assert!(stop.is_running());
    project.open_gate();
    patient.reply().served();
    stop.wait().succeeds();
}

#[test]
fn an_app_is_in_service_again_under_the_next_supervisor() {
    let (project, web) = serve("test-server", "");
    project.zso("stop web").succeeds();
    project.stop();
    project.start();
    web.get("/");
}

#[test]
fn an_unknown_app_is_bad_usage_and_nothing_is_done() {
    let (project, _, _) = two_apps();
    for command in ["wake", "sleep", "restart", "stop", "start", "status"] {
        let refusal = project.zso(&format!("{command} api wep")).exits(2);
        refusal.complains(&["wep", "web"]);
    }
    project.zso("logs wep").exits(2).complains(&["wep"]);
    let api = project.app("api");
    assert_eq!((&*api.state, api.starts), ("asleep", 0));
}

#[test]
fn commands_that_need_a_supervisor_exit_3_without_one() {
    let (project, _) = declare("test-server", "");
    for command in ["wake web", "sleep web", "restart"] {
        project.zso(command).exits(3).complains(&["not running"]);
    }
    project.assert_no_process();
}

#[test]
fn a_silent_control_client_is_dropped_and_delays_nobody() {
    let (project, web) = serve("test-server", "");
    let sockets: Vec<_> = (project.state_files().into_iter())
        .filter(|file| file.metadata().unwrap().file_type().is_socket())
        .map(Address::Unix)
        .filter(|socket| socket.try_connect().is_ok())
        .collect();
    assert_eq!(sockets.len(), 1, "there is one control socket");
    // One after another, these would take longer than the test waits for a command.
    let silent: Vec<_> = (0..100).map(|_| sockets[0].connect()).collect();
    web.get("/");
    assert_eq!(project.app("web").starts, 1);
    for client in silent {
        let mut rest = Vec::new();
        std::io::Read::read_to_end(&mut &client.socket, &mut rest).expect("it hangs");
    }
}

#[test]
fn help_lists_every_command_and_each_has_its_own() {
    let project = Project::new();
    let commands = [
        "start", "run", "stop", "status", "list", "wake", "sleep", "restart", "logs", "check",
    ];
    project.zso("--help").succeeds().says(&commands);
    for command in commands {
        let help = project.zso(&format!("{command} --help")).succeeds();
        assert!(help.stdout.contains("Usage:"), "{help:?}");
    }
    let version = project.zso("--version").succeeds();
    version.says(&[env!("CARGO_PKG_VERSION")]);
}

#[test]
fn a_command_for_every_app_returns_when_there_is_none() {
    let project = Project::new();
    project.configure("include = 'apps/*.toml'");
    project.write("apps/.keep", "");
    project.start();
    project.zso("restart").succeeds();
}
