//! `zso start` and `zso run`: what is true when they are up, and what is left when they fail.

use std::fs;

use crate::rig::{Project, declare, processes, serve};

#[test]
fn the_app_starts_on_its_first_connection_and_not_before() {
    let (project, web) = serve("test-server", "");
    assert_eq!(project.app("web").state, "asleep");
    project.assert_only_the_supervisor_runs();

    let facts = web.get("/").facts();
    assert_eq!(facts.uid, project.uid());
    assert_eq!(web.get("/").pid(), facts.pid);
    assert_eq!(project.events("start"), [facts.pid]);

    project.stop();
    assert!(web.refuses());
}

#[test]
fn the_user_who_runs_the_tests_is_served_too_even_if_root() {
    let project = Project::keeping_privileges();
    let web = project.address();
    project.declare("test-server", &web, "");
    project.start();
    assert_eq!(web.get("/").facts().uid, project.uid());
    project.stop();
}

#[test]
fn clients_that_come_during_a_start_share_one_instance() {
    let (project, web) = serve("test-server --gated", "");
    let clients: Vec<_> = (0..50).map(|_| web.send("/")).collect();
    let app = project.wait_for_app("web", |app| app.queued == 50 && app.pid.is_some());
    assert_eq!(app.state, "starting");
    project.open_gate();
    for client in clients {
        assert_eq!(Some(client.reply().served().pid()), app.pid);
    }
}

#[test]
fn each_of_many_apps_wakes_alone() {
    let project = Project::new();
    let table = |n| format!("[apps.app{n}]\ncommand = \"test-server\"\nlisten = 0\n");
    project.configure((0..200).map(table).collect::<String>());
    project.start();
    for name in ["app0", "app77", "app199"] {
        let facts = project.app(name).address(0).get("/").facts();
        assert_eq!(facts.env["ZSO_APP"], name);
    }
    let asleep = project.apps().into_iter().filter(|a| a.state == "asleep");
    assert_eq!(asleep.count(), 197);
}

#[test]
fn a_second_start_says_so_and_changes_nothing() {
    let (project, web) = serve("test-server", "");
    let (supervisor, app) = (project.supervisor(), web.get("/").pid());
    project.zso("start").succeeds().says(&["already running"]);
    assert_eq!(project.supervisor(), supervisor);
    assert_eq!(web.get("/").pid(), app);
}

#[test]
fn run_names_the_supervisor_that_is_already_there() {
    let (project, web) = serve("test-server", "");
    let supervisor = project.supervisor();
    project.zso("run").says(&[&supervisor.to_string()]);
    assert_eq!(project.supervisor(), supervisor);
    web.get("/");
}

#[test]
fn of_starts_at_once_in_one_folder_one_wins_and_the_others_name_it() {
    let (project, web) = declare("test-server", "");
    let starts: Vec<_> = (0..4).map(|_| project.spawn("zso start")).collect();
    let outputs: Vec<_> = (starts.into_iter())
        .map(|start| start.wait().succeeds().output())
        .collect();
    let winner = project.supervisor().to_string();
    let lost = |output: &&String| output.contains("already running") && output.contains(&winner);
    assert_eq!(outputs.iter().filter(lost).count(), 3, "{outputs:?}");
    project.assert_only_the_supervisor_runs();
    web.get("/");
}

#[test]
fn of_two_starts_at_once_on_one_port_one_wins_and_the_other_names_it() {
    let (first, web) = declare("test-server", "");
    let second = Project::new();
    second.declare("test-server", &web, "");
    let starts = [&first, &second].map(|project| (project, project.spawn("zso start")));
    let mut ends = starts.map(|(project, start)| (project, start.wait()));
    ends.sort_by_key(|(_, outcome)| outcome.status.code());
    let [(winner, won), (loser, lost)] = ends;
    won.succeeds();
    let holder = winner.supervisor().to_string();
    lost.exits(1).complains(&[&web.to_string(), &holder]);
    loser.assert_no_process();
    assert_eq!(web.get("/").facts().dir, winner.dir());
}

#[test]
fn a_taken_port_names_its_holder_and_the_failed_start_leaves_nothing() {
    let project = Project::new();
    let (free, taken) = (project.address(), project.address());
    project.configure(format!(
        "[apps.first]\ncommand = 'test-server'\nlisten = ['{free}', 'unix:first.sock']\n\
         [apps.second]\ncommand = 'test-server'\nlisten = '{taken}'\n"
    ));
    let holder = project.spawn(&format!("test-server --bind {taken}"));
    let pid = project.wait_for_event("start").to_string();
    for command in ["start", "run"] {
        let refusal = project.zso(command).exits(1);
        refusal.complains(&[&taken.to_string(), "second", &pid, "test-server"]);
        assert_eq!(project.processes(), [holder.pid()]);
        assert!(free.refuses());
        assert_eq!(fs::read_dir(project.dir()).unwrap().count(), 1);
    }
    drop(holder);
    project.start();
    taken.get("/");
}

#[test]
fn a_unix_socket_in_use_is_not_taken_over_but_a_dead_one_is() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    project.declare("test-server --inherit", &web, "");
    let holder = project.spawn("test-server --bind unix:web.sock");
    project.wait_for_event("start");
    project.zso("start").exits(1).complains(&["web.sock"]);
    assert_eq!(web.get("/").pid(), holder.pid());

    drop(holder);
    project.start();
    assert_eq!(web.get("/").facts().source, "descriptor 3");
}

#[test]
fn a_file_at_the_path_of_a_socket_is_left_alone() {
    let project = Project::new();
    project.declare("test-server", &project.unix_address("notes"), "");
    let notes = project.write("notes", "precious");
    project.zso("start").exits(1).complains(&["notes"]);
    assert_eq!(fs::read_to_string(notes).unwrap(), "precious");
}

#[test]
fn the_supervisor_leaves_the_session_that_started_it() {
    let (project, _) = serve("test-server", "");
    let session = |pid| {
        let stat = processes::read(pid, "stat");
        let fields = stat.rsplit_once(") ").unwrap().1;
        fields.split(' ').nth(3).unwrap().to_owned()
    };
    assert_ne!(session(project.supervisor()), session(std::process::id()));
}

#[test]
fn flags_serve_one_app_with_no_file() {
    let project = Project::new();
    let web = project.address();
    let flags = "--idle-timeout 0.3 --max-requests 50 --handoff fds";
    let port = web.port();
    let start = format!("start --listen {port} {flags} -- test-server --inherit 'a b'");
    project.zso(&start).succeeds();

    let facts = web.get("/").facts();
    assert_eq!(facts.args, ["--inherit", "a b"]);
    assert_eq!(facts.source, "descriptor 3");
    assert_eq!(facts.dir, project.dir());
    assert_eq!(facts.env["ZSO_MAX_REQUESTS"], "50");
    let app = project.wait_for_state(&facts.env["ZSO_APP"], "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
    project.stop();
}

#[test]
fn an_app_given_by_flags_is_found_before_any_file() {
    let (project, in_file) = declare("test-server", "");
    let (web, own) = (project.address(), project.address().port());
    let supervisor = project.spawn(&format!(
        "zso run --listen {web} --app-port {own} -- test-server"
    ));
    project.wait_for_supervisor();
    assert_eq!(web.get("/").facts().env["PORT"], own.to_string());
    assert_eq!(project.apps()[0].address(0), web);
    assert!(in_file.refuses());

    project.stop();
    supervisor.wait().succeeds();
    project.zso("status").exits(3).says(&["web", "offline"]);
}

#[test]
fn a_proxied_app_that_is_restarted_as_it_starts_serves_its_queue() {
    let project = Project::new();
    let (web, upstream) = (project.address(), project.address());
    let command = "until [ -e ../gate ]; do sleep 0.02; done; exec test-server";
    project.declare(
        command,
        &web,
        &format!("handoff = 'proxy'\nupstream = '{upstream}'"),
    );
    project.start();
    let client = web.send("/");
    project.wait_for_state("web", "starting");
    let restart = project.spawn("zso restart web");
    project.wait_for_app("web", |app| app.starts == 2);
    project.open_gate();
    client.reply().served();
    restart.wait().succeeds();
}
