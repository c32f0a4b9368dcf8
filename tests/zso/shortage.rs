//! Out of descriptors, processes, queued signals or disk, or with a folder gone, zso neither
//! spins nor dies, says why once, and recovers.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::rig::{
    Address, Connection, Load, Project, Running, declare, holds_for, processes, serve, wait_until,
};

const QUICK_TRIAL: &str = "breaker = { failures = 1, cooldown = 0.3 }";

/// Sets a soft limit of the running supervisor, such as `nproc=1`.
fn limit(project: &Project, zso: u32, limit: &str) {
    let line = format!("prlimit --pid {zso} --{limit}:");
    project.spawn(&line).wait().succeeds();
}

fn lift(project: &Project, zso: u32, resource: &str) {
    let hard = project.shell(&format!("prlimit --{resource} --raw --noheadings -o HARD"));
    limit(project, zso, &format!("{resource}={}", hard.stdout.trim()));
}

/// A busy machine can only lower the figure.
#[track_caller]
fn assert_calm(zso: u32) {
    let before = (processes::cpu_ticks(zso), processes::context_switches(zso));
    holds_for(1.5, "zso lives", || processes::is_alive(zso));
    let ticks = processes::cpu_ticks(zso) - before.0;
    let switches = processes::context_switches(zso) - before.1;
    assert!(
        ticks < 40 && switches < 1000,
        "{ticks} ticks, {switches} switches"
    );
}

#[track_caller]
fn assert_said_once(log: &str, words: &str) {
    assert_eq!(log.matches(words).count(), 1, "{words:?} in:\n{log}");
}

fn state_folder(project: &Project) -> PathBuf {
    let mut folders = fs::read_dir(project.state_dir()).unwrap();
    folders.next().unwrap().unwrap().path()
}

fn wait_until_served(address: &Address) {
    wait_until("the app to serve", || address.try_instance().is_ok());
}

/// With the app `relayed`, whose clients each cost zso two descriptors, and so many of them that
/// it has none left.
fn crowded(command: &str) -> (Project, Address, Vec<Connection>) {
    let project = Project::new();
    let [web, relayed, upstream] = [(); 3].map(|()| project.address());
    let other = format!(
        "{QUICK_TRIAL}\n[apps.relayed]\ncommand = 'test-server'\nlisten = '{relayed}'\n\
         handoff = 'proxy'\nupstream = '{upstream}'"
    );
    project.declare(command, &web, &other);
    project.start();
    web.get("/");
    limit(&project, project.supervisor(), "nofile=120");
    let clients = (0..80).map(|_| relayed.send("/hold")).collect();
    project.wait_for_log("relayed", &["Too many open files"]);
    (project, web, clients)
}

#[test]
fn a_bind_that_zso_has_no_descriptor_to_look_at_fails_and_opens_no_other_address() {
    let project = Project::new();
    let web = project.address();
    let other = web.on("127.0.0.2");
    let command = format!(
        "touch waits; until [ -e go ]; do sleep 0.02; done; test-server --bind {other} 2>error; \
         until [ -e again ]; do sleep 0.02; done; exec test-server --bind {other}"
    );
    project.declare(&command, &web, "");
    project.start();
    let (zso, client) = (project.supervisor(), web.send("/"));
    wait_until("the app", || project.dir().join("waits").exists());
    limit(&project, zso, "nofile=3");
    project.write("go", "");
    wait_until("the bind to fail", || {
        let error = fs::read_to_string(project.dir().join("error"));
        error.is_ok_and(|error| error.contains("Too many open files"))
    });
    lift(&project, zso, "nofile");
    project.write("again", "");
    client.reply().served();
    assert!(other.refuses());
}

#[test]
fn out_of_descriptors_clients_wait_and_commands_are_heard() {
    let (project, web, clients) = crowded("test-server");
    assert_calm(project.supervisor());
    web.get("/");
    project.open_gate();
    for client in clients {
        client.reply().served();
    }
    assert_said_once(&project.zso("logs relayed").stdout, "Too many open files");
}

#[test]
fn out_of_descriptors_a_stop_misses_no_process_and_a_start_is_tried_again() {
    let (project, web, clients) = crowded("test-server --daemonize --workers 2");
    wait_until("the workers", || project.events("start").len() == 4);
    project.zso("sleep web").succeeds();
    assert_eq!(project.processes().len(), 2);

    // It cannot start once the waiting clients have taken the descriptors that it gave back.
    let zso = project.supervisor();
    let target = |fd| fs::read_link(format!("/proc/{zso}/fd/{fd}")).ok();
    let targets = || Vec::from_iter((0..78).filter_map(target));
    // A relay takes two, so one may stay free. An idle caller takes that.
    wait_until("a lasting shortage", || {
        let before = targets();
        sleep(Duration::from_millis(300));
        before.len() >= 77 && targets() == before
    });
    limit(&project, zso, "nofile=110");
    let _caller = Address::Unix(state_folder(&project).join("control.sock")).connect();
    wait_until("the last one to be taken", || targets().len() == 78);
    let waiting = web.send("/");
    project.wait_for_log("web", &["out of descriptors"]);
    assert_calm(zso);
    project.open_gate();
    for client in clients {
        client.reply().served();
    }
    assert!([200, 503].contains(&waiting.reply().status));
    wait_until_served(&web);
}

#[test]
fn out_of_processes_clients_get_the_fallback_until_there_are_some() {
    let one_client = r#"read a; read b; read c; printf 'HTTP/1.0 200 OK\r\n\r\n'"#;
    for (command, keys) in [("test-server", ""), (one_client, "handoff = 'connection'")] {
        let (project, web) = serve(command, &format!("breaker.cooldown = 2\n{keys}"));
        let zso = project.supervisor();
        limit(&project, zso, "nproc=1");
        for _ in 0..50 {
            web.send("/").reply().assert_fallback();
        }
        assert_calm(zso);
        let log = project.wait_for_log("web", &["cannot start a process"]);
        // Each start that the breaker allows may say so, but not each client.
        assert!(log.matches("cannot start a process").count() < 10, "{log}");
        lift(&project, zso, "nproc");
        wait_until_served(&web);
    }
}

#[test]
fn out_of_queued_signals_apps_still_wake_stay_awake_and_sleep() {
    for (project, web) in Project::of_each_transport() {
        let keys = "idleTimeout = 0.5\nmaxRequests = 300";
        project.declare("test-server --inherit", &web, keys);
        project.start();
        let zso = project.supervisor();
        limit(&project, zso, "sigpending=0");
        Load::new(4, 500).against(&web).finish();
        project.wait_for_state("web", "asleep");
        assert_calm(zso);
        let log = fs::read_to_string(state_folder(&project).join("zso.log")).unwrap();
        assert_said_once(&log, "ulimit -i");

        lift(&project, zso, "sigpending");
        let flood = Load::steady(4).against(&web);
        project.wait_for_log("web", &["recycled"]);
        flood.stop();
    }
}

#[test]
fn a_gigabyte_of_output_with_a_full_disk_and_an_unread_console_holds_up_nothing() {
    let project = Project::new();
    let [web, api] = [(); 2].map(|()| project.address());
    let flood = format!("yes {} | head -c 1000000000", "x".repeat(999));
    let command = format!("({flood}; touch flooded) & exec test-server");
    let other = format!("[apps.api]\ncommand = 'test-server'\nlisten = '{api}'");
    project.declare(&command, &web, &other);
    let supervisor = Running::unread(&mut project.command("zso run"));
    project.wait_for_supervisor();
    let log = state_folder(&project).join("logs/web.log");
    project.wait_for_log("web", &["listening"]);
    fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink("/dev/full", &log).unwrap();

    let before = processes::peak_memory_kb(supervisor.pid());
    web.get("/");
    api.get("/");
    // It takes as long as the machine needs, provided that it moves.
    let flooded = || project.dir().join("flooded").exists();
    let read = || processes::read(supervisor.pid(), "io");
    let megabytes = || {
        read()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
            >> 20
    };
    while !flooded() {
        let goal = megabytes() + 20;
        wait_until("more output", || flooded() || megabytes() > goal);
        project.zso("sleep api").succeeds();
        api.get("/");
    }
    let grown = processes::peak_memory_kb(supervisor.pid()) - before;
    assert!(grown < 30_000, "zso grew by {grown} kB");

    fs::remove_file(&log).unwrap();
    web.get("/say/again");
    wait_until("the log", || log.exists());
    let log = project.wait_for_log("web", &["err again"]);
    assert_said_once(&log, "No space left on device");
    supervisor.signal(Signal::SIGTERM);
    supervisor.wait().succeeds();
}

#[test]
fn a_full_disk_is_said_once_and_apps_come_and_go() {
    let (project, web) = declare("test-server", "");
    let supervisor = project.run("");
    project.wait_for_log("web", &["listening"]);
    let log = state_folder(&project).join("logs/web.log");
    fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink("/dev/full", &log).unwrap();
    for _ in 0..3 {
        web.get("/say/lost");
        project.zso("sleep web").succeeds();
    }
    supervisor.wait_for_output("No space left on device");
    assert_calm(supervisor.pid());
    project.stop();
    assert_said_once(&supervisor.wait().succeeds().stderr, "No space left");
}

#[test]
fn a_limit_on_the_size_of_files_does_not_kill_zso() {
    let (project, web) = declare("test-server", "");
    let supervisor = project.run("");
    web.get("/");
    limit(&project, supervisor.pid(), "fsize=10000");
    web.get("/print/100");
    supervisor.wait_for_output("File too large");
    lift(&project, supervisor.pid(), "fsize");
    web.get("/say/again");
    project.wait_for_log("web", &["err again"]);
    project.stop();
}

#[test]
fn an_app_whose_folder_was_deleted_serves_again_when_it_is_back() {
    let project = Project::new();
    let web = project.address();
    project.write("site/index.html", "");
    project.declare("test-server", &web, &format!("dir = 'site'\n{QUICK_TRIAL}"));
    project.start();
    fs::remove_dir_all(project.dir().join("site")).unwrap();
    web.send("/").reply().assert_fallback();
    assert_calm(project.supervisor());
    assert_said_once(&project.zso("logs web").stdout, "cannot enter");
    project.write("site/index.html", "");
    wait_until_served(&web);
}

#[test]
fn a_socket_whose_folder_was_deleted_comes_back_with_it() {
    for state_too in [false, true] {
        let project = Project::new();
        project.write("run/keep", "");
        let web = project.unix_address("run/web.sock");
        project.declare("test-server --inherit", &web, "");
        project.start();
        let zso = project.supervisor();
        web.get("/");
        // Else it could complain into the log that is about to be deleted.
        processes::signal(zso, Signal::SIGSTOP);
        wait_until("zso to stop", || {
            processes::read(zso, "stat").contains(") T ")
        });
        fs::remove_dir_all(project.dir().join("run")).unwrap();
        if state_too {
            fs::remove_dir_all(project.state_dir()).unwrap();
        }
        processes::signal(zso, Signal::SIGCONT);
        project.wait_for_supervisor();
        project.zso("reload");
        project.wait_for_log("web", &["cannot put", "web.sock"]);
        assert_calm(zso);
        assert_said_once(&project.zso("logs web").stdout, "cannot put");
        project.write("run/keep", "");
        wait_until_served(&web);

        // A reload does not wait for the next try.
        project.zso("sleep web").succeeds();
        fs::remove_dir_all(project.dir().join("run")).unwrap();
        project.write("run/keep", "");
        project.zso("reload").succeeds();
        web.get("/");
    }
}

/// zso may write into the folder while it is being emptied.
fn delete_state(project: &Project) {
    wait_until("the deletion", || {
        fs::remove_dir_all(project.state_dir()).is_ok()
    });
    project.wait_for_supervisor();
}

#[test]
fn a_deleted_state_folder_is_made_again_and_zso_can_be_stopped() {
    let (project, web) = serve("test-server", "");
    let zso = project.supervisor();
    for _ in 0..2 {
        delete_state(&project);
        assert_eq!(project.supervisor(), zso);
    }
    web.get("/");
    assert_calm(zso);
    let log = fs::read_to_string(state_folder(&project).join("zso.log")).unwrap();
    assert_said_once(&log, "control socket");
    project.stop();
}

#[test]
fn what_a_zso_leaves_that_is_killed_after_the_deletion_is_still_found() {
    let (project, web) = serve("test-server", "");
    web.get("/");
    delete_state(&project);
    let zso = project.supervisor();
    processes::signal(zso, Signal::SIGKILL);
    wait_until("zso to die", || !processes::is_alive(zso));
    project.stop();
}

#[test]
fn unix_lanes_outlive_the_state_folder() {
    for keys in ["", "overlap = true", "maxRequests = 30"] {
        let project = Project::new();
        let web = project.unix_address("web.sock");
        project.declare("test-server --inherit", &web, keys);
        project.start();
        let flood = Load::steady(4).against(&web);
        for _ in 0..3 {
            flood.let_pass(20);
            delete_state(&project);
            project.zso("restart web").succeeds();
            flood.let_pass(20);
            project.zso("sleep web").succeeds();
        }
        flood.stop();
        project.stop();
        assert!(web.refuses());
        assert!(!project.dir().join("web.sock").exists());
    }
}
