//! `zso reload` and HUP: all of the edited file or none of it, and no client lost.

use std::fs;
use std::net::TcpListener;

use nix::sys::signal::Signal;

use crate::rig::{Address, Load, Project, declare, processes, serve, wait_until};

fn table(name: &str, listen: &Address, keys: &str) -> String {
    format!("[apps.{name}]\ncommand = 'test-server --bind {listen}'\nlisten = '{listen}'\n{keys}\n")
}

fn names(project: &Project) -> Vec<String> {
    project.apps().into_iter().map(|app| app.name).collect()
}

#[track_caller]
fn reload(project: &Project, tables: &[String]) {
    project.configure(tables.concat());
    project.zso("reload").succeeds();
}

#[test]
fn an_app_keeps_its_instance_unless_what_it_was_started_with_changed() {
    let project = Project::new();
    let (web, api) = (project.address(), project.address());
    project.configure(table("web", &web, "") + &table("api", &api, ""));
    project.start();
    let mut kept = web.connect();
    let (web_pid, api_pid) = (kept.get_and_keep_alive("/").pid(), api.get("/").pid());
    let socket = fs::read_link(format!("/proc/{web_pid}/fd/4")).unwrap();

    let edited = [
        table("web", &web, "idleTimeout = 600\nmaxRequests = 0"),
        table("api", &api, "env = { EDITION = '2' }"),
    ];
    reload(&project, &edited);
    wait_until("the old api to end", || !processes::is_alive(api_pid));
    assert_eq!(api.get("/").facts().env["EDITION"], "2");
    assert_eq!(kept.get_and_keep_alive("/").pid(), web_pid);
    assert_eq!(web.get("/").pid(), web_pid);
    let status = project.wait_for_app("web", |web| web.connections == 2);
    assert_eq!((status.state.as_str(), status.starts), ("running", 1));

    let held = fs::read_dir(format!("/proc/{}/fd", project.supervisor())).unwrap();
    let mut held = held.flatten().flat_map(|fd| fs::read_link(fd.path()));
    assert!(held.any(|link| link == socket), "zso has another socket");
}

#[test]
fn a_new_limit_applies_to_the_running_instance() {
    let (project, web) = serve("test-server", "");
    web.get("/");
    project.declare("test-server", &web, "idleTimeout = 0.1");
    project.zso("reload").succeeds();
    let status = project.wait_for_state("web", "asleep");
    assert_eq!(status.last_stop.as_deref(), Some("idle"));
}

#[test]
fn a_sleeping_app_stays_asleep_and_keeps_its_chosen_port() {
    let project = Project::new();
    project.configure("[apps.web]\ncommand = 'test-server'\nlisten = 0");
    project.start();
    let web = project.app("web").address(0);
    project.configure("[apps.web]\ncommand = 'test-server new'\nlisten = 0");
    project.zso("reload").succeeds();
    project.assert_only_the_supervisor_runs();
    assert_eq!(web.get("/").facts().args, ["new"]);
}

#[test]
fn a_bad_file_changes_nothing() {
    let (project, web) = serve("test-server", "");
    let (pid, api) = (web.get("/").pid(), project.address());
    project.configure(table("api", &api, "") + &table("web", &web, "idleTimout = 1"));
    project
        .zso("reload")
        .exits(2)
        .complains(&["idleTimout", "zso.toml:"]);
    assert_eq!(web.get("/").pid(), pid);
    assert!(api.refuses());

    std::fs::remove_file(project.dir().join("zso.toml")).unwrap();
    project.zso("reload").exits(2).complains(&["zso.toml"]);
    assert_eq!(web.get("/").pid(), pid);
}

#[test]
fn a_port_in_use_changes_nothing() {
    let (project, web) = serve("test-server", "");
    let pid = web.get("/").pid();
    let (free, socket, taken) = (
        project.address(),
        project.unix_address("b.sock"),
        project.address(),
    );
    let _holder = TcpListener::bind(taken.to_string()).unwrap();
    let tables = [
        table("a", &free, ""),
        table("b", &socket, ""),
        table("c", &taken, ""),
    ];
    project.configure(tables.concat());
    project
        .zso("reload")
        .exits(1)
        .complains(&[&taken.to_string(), "in use"]);
    assert_eq!(names(&project), ["web"]);
    assert_eq!(web.get("/").pid(), pid);
    assert!(free.refuses() && socket.refuses());
    assert!(!project.dir().join("b.sock").exists());
}

#[test]
fn reload_needs_a_supervisor() {
    let (project, _) = declare("test-server", "");
    project.zso("reload").exits(3);
}

#[test]
fn no_client_is_lost_through_reloads_that_replace_the_instance() {
    for (project, web) in Project::of_each_transport() {
        project.configure(table("web", &web, ""));
        project.start();
        let flood = Load::new(4, 1_000_000).against(&web);
        for edition in 0..5 {
            flood.let_pass(100);
            reload(
                &project,
                &[table("web", &web, &format!("env.EDITION = '{edition}'"))],
            );
            wait_until("the new edition", || {
                web.get("/").facts().env.get("EDITION") == Some(&edition.to_string())
            });
        }
        flood.let_pass(100);
        assert_eq!(flood.stop().served.len(), 6);
    }
}

#[test]
fn a_socket_that_moves_between_apps_stays_open() {
    for (project, moving) in Project::of_each_transport() {
        let spare = project.address();
        project.configure(table("a", &moving, ""));
        project.start();
        let flood = Load::steady(4).against(&moving);
        // To a new app as the old one goes, to a new app as the old one stays, and in a swap.
        for (owner, other) in [("b", None), ("c", Some("b")), ("b", Some("c"))] {
            flood.let_pass(20);
            let other = other.map(|name| table(name, &spare, ""));
            reload(
                &project,
                &[table(owner, &moving, ""), other.unwrap_or_default()],
            );
            wait_until("the new owner", || {
                moving.get("/").facts().env["ZSO_APP"] == owner
            });
        }
        flood.let_pass(20);
        flood.stop();
        assert_eq!(spare.get("/").facts().env["ZSO_APP"], "c");
    }
}

#[test]
fn an_app_gains_and_loses_an_address_while_the_other_stays_open() {
    let (project, web) = serve("test-server --inherit", "");
    let extra = project.address();
    let flood = Load::steady(2).against(&web);
    flood.let_pass(10);
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --inherit'\nlisten = ['{web}', '{extra}']"
    ));
    project.zso("reload").succeeds();
    extra.get("/");
    project.declare("test-server --inherit", &web, "");
    project.zso("reload").succeeds();
    wait_until("the port to be free", || {
        TcpListener::bind(extra.to_string()).is_ok()
    });
    flood.let_pass(10);
    flood.stop();
}

#[test]
fn a_removed_app_serves_its_request_in_flight_and_its_queue() {
    for (project, old) in Project::of_each_transport() {
        let api = project.address();
        project.declare(
            &format!("test-server --bind {old} --exit-after 1"),
            &old,
            "",
        );
        project.start();
        let (in_flight, queued) = (project.request_in_flight(&old), old.send("/"));
        project.configure(table("api", &api, ""));
        let reloading = project.spawn("zso reload");
        wait_until("the new app", || names(&project).contains(&"api".into()));
        assert!(old.refuses());
        project.open_gate();
        in_flight.reply().served();
        queued.reply().served();
        reloading.wait().succeeds();
        wait_until("the old app to go", || names(&project) == ["api"]);
        wait_until("its processes to end", || project.processes().len() == 1);
        api.get("/");
    }
}

#[test]
fn a_second_reload_waits_for_the_drain_that_the_first_began() {
    for (project, web) in Project::of_each_transport() {
        project.configure(table("web", &web, ""));
        project.start();
        let in_flight = project.request_in_flight(&web);
        reload(&project, &[table("api", &project.address(), "")]);
        project.configure(table("web", &web, ""));
        let reloading = project.spawn("zso reload");
        reloading.wait_for_output("waiting");
        project.open_gate();
        let old = in_flight.reply().served().pid();
        reloading.wait().succeeds();
        wait_until("the old instance to end", || !processes::is_alive(old));
        web.get("/");
        wait_until("one app to be left", || names(&project) == ["web"]);
    }
}

#[test]
fn an_app_that_was_stopped_stays_stopped() {
    let (project, web) = serve("test-server", "");
    project.zso("stop web").succeeds();
    project.declare("test-server new", &web, "");
    project.zso("reload").succeeds();
    assert_eq!(project.app("web").state, "stopped");
    web.send("/").reply().assert_fallback();
    project.zso("start web").succeeds();
    assert_eq!(web.get("/").facts().args, ["new"]);
}

#[test]
fn hup_reloads_and_a_bad_file_is_only_reported() {
    let (project, web) = declare("test-server", "");
    let supervisor = project.run("");
    project.declare("test-server", &web, "idleTimout = 1");
    supervisor.signal(Signal::SIGHUP);
    supervisor.wait_for_output("idleTimout");
    web.get("/");

    let api = project.address();
    project.configure(table("api", &api, ""));
    supervisor.signal(Signal::SIGHUP);
    wait_until("the reload", || names(&project) == ["api"]);
    api.get("/");
    project.zso("stop").succeeds();
    supervisor.wait().succeeds();
}

#[test]
fn reloads_leak_no_descriptor() {
    let (project, web) = serve("test-server", "");
    let supervisor = project.supervisor();
    let before = processes::descriptor_count(supervisor);
    for round in 0..10 {
        let socket = project.unix_address(&format!("{round}.sock"));
        reload(
            &project,
            &[
                table("web", &project.address(), ""),
                table("api", &socket, ""),
            ],
        );
    }
    reload(&project, &[table("web", &web, "")]);
    wait_until("the descriptors to close", || {
        processes::descriptor_count(supervisor) <= before
    });
}
