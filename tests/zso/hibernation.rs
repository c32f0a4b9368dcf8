//! `hibernateAfter` and `zso hibernate`: an idle instance's memory goes to disk, and the next
//! client brings it back. hibernation_faults.rs has what can go wrong on the way.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::rig::{
    Address, Host, Project, declare, holds_for, processes, serve, serve_all, wait_until,
};

const MIB: u64 = 1 << 20;
pub const CHECKING: &str = "command = 'test-server --memory 32'";

/// The pid of the server that checks its memory, and how many workers it has.
#[track_caller]
pub fn check(web: &Address) -> (u32, u32) {
    let body = web.get("/").body;
    let words: Vec<u32> = body.split(' ').map(|it| it.parse().unwrap()).collect();
    (words[0], words[2])
}

#[test]
fn an_idle_instance_gives_its_memory_back_and_the_next_client_finds_it_whole() {
    for (project, web) in Project::of_each_transport() {
        let command = format!("test-server --memory 32 --bind {web}");
        project.declare(&command, &web, "hibernateAfter = 0.2");
        project.start();
        let (pid, _) = check(&web);
        for _ in 0..2 {
            let app = project.wait_for_state("web", "hibernated");
            assert_eq!((app.starts, app.pid, app.last_error), (1, Some(pid), None));
            assert!(app.hibernated_bytes > 32 * MIB, "{}", app.hibernated_bytes);
            assert!(processes::own_memory_kb(pid) < 3 << 10);
            assert!(processes::read(pid, "cmdline").contains("--memory"));
            assert_eq!(check(&web), (pid, 2));
        }
        project.wait_for_log("web", &["hibernated: moved", "MiB to disk in"]);
        project.wait_for_log("web", &["woke from hibernation in"]);
    }
}

#[test]
fn a_datagram_wakes_it() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --udp'\nlisten = 'udp:{web}'\nhibernateAfter = 0.3"
    ));
    project.start();
    let client = web.udp();
    let pid = client.ask("one");
    project.wait_for_state("web", "hibernated");
    assert_eq!(client.ask("two"), pid);
}

#[test]
fn it_works_under_each_handoff_that_has_a_server() {
    let project = Project::new();
    let upstream = project.address();
    let proxy = format!("handoff = 'proxy'\nupstream = '{upstream}'\ncommand = 'test-server'");
    let apps = [
        ("fds", "handoff = 'fds'\ncommand = 'test-server --inherit'"),
        ("in", "handoff = 'stdin'\ncommand = 'test-server --stdin'"),
        ("proxy", &proxy),
    ];
    let addresses = project.declare_all("[defaults]\nhibernateAfter = 0.1", apps);
    project.start();
    for ((name, _), address) in apps.iter().zip(addresses) {
        let pid = address.get("/").pid();
        project.wait_for_state(name, "hibernated");
        assert_eq!(address.get("/").pid(), pid);
    }
}

#[test]
fn the_flag_sets_it_for_an_app_with_no_file() {
    let project = Project::new();
    let web = project.address();
    let line = format!("start --listen {web} --hibernate-after 100ms -- test-server");
    project.zso(&line).succeeds();
    let pid = web.get("/").pid();
    project.wait_for_state("project", "hibernated");
    assert_eq!(web.get("/").pid(), pid);
}

#[test]
fn it_is_a_tier_between_a_freeze_and_a_clean_stop() {
    let keys = "freezeAfter = 0.1\nhibernateAfter = 0.5\nidleTimeout = 4";
    let (project, web) = serve("test-server --memory 8", keys);
    let (pid, _) = check(&web);
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(
        (app.last_stop.unwrap(), app.last_error),
        ("idle".into(), None)
    );
    assert_eq!(project.events("whole"), [pid]);
    let log = project.wait_for_log("web", &["asleep after"]);
    let tiers = ["frozen", "hibernated", "got its memory back", "asleep"];
    assert!(tiers.map(|it| log.find(it).expect(it)).is_sorted(), "{log}");
}

#[test]
fn a_kind_of_sleep_that_a_deeper_one_always_precedes_gets_a_warning() {
    let (project, _) = declare("test-server", "idleTimeout = 30\nhibernateAfter = 60");
    let words = ["\"web\" never reaches hibernateAfter", "idleTimeout"];
    project.zso("check").succeeds().complains(&words);
    project.zso("start").succeeds().complains(&words);
    let (project, _) = declare("test-server", "freezeAfter = 30\nhibernateAfter = 10");
    let words = ["never reaches freezeAfter", "hibernateAfter"];
    project.zso("check").succeeds().complains(&words);
}

#[test]
fn the_command_waits_for_open_connections_and_status_and_metrics_show_the_result() {
    let host = Host::serve("test-server --workers 2", "", "");
    let (project, web) = (&host.project, &host.web);
    project.zso("hibernate web").says(&["web: asleep"]);
    let held = project.request_in_flight(web);
    let command = project.spawn("zso hibernate web");
    command.wait_for_output("no open connection");
    project.open_gate();
    let instance = held.reply().served().instance().to_owned();
    command.wait().succeeds().says(&["web: hibernated (pid"]);

    let bytes = project.app("web").hibernated_bytes as f64;
    assert!(bytes > 0.0);
    assert_eq!(host.metric("zso_app_hibernated_bytes{app=\"web\"}"), bytes);
    let state = "zso_app_state{app=\"web\",state=\"hibernated\"}";
    assert_eq!(host.metric(state), 1.0);
    assert_eq!(host.health("/health/web"), "200 up");
    project.zso("status web").says(&["hibernated", "on disk"]);
    project.zso("hibernate web").says(&["web: hibernated"]);

    project.zso("wake web").says(&["web: running (pid"]);
    assert_eq!(project.app("web").hibernated_bytes, 0);
    assert_eq!(web.get("/").instance(), instance);
}

#[test]
fn a_server_that_is_not_among_zsos_processes_is_refused() {
    for keys in ["handoff = 'connection'", "stopCommand = 'true'"] {
        let (project, web) = serve("test-server", keys);
        project
            .zso("hibernate web")
            .exits(1)
            .complains(&["cannot hibernate"]);
        project.declare("test-server", &web, &format!("{keys}\nhibernateAfter = 1"));
        project.zso("check").exits(2).complains(&["hibernateAfter"]);
    }
}

#[test]
fn each_kind_of_stop_finds_its_memory_whole() {
    let (project, web) = serve("test-server --memory 8", "");
    for command in ["restart web", "sleep --now web", "sleep web", "stop"] {
        let (pid, _) = check(&web);
        project.zso("hibernate web").succeeds();
        project.zso(command).succeeds();
        assert_eq!(project.events("whole").last(), Some(&pid), "{command}");
    }
    project.assert_no_process();
}

#[test]
fn apps_that_do_not_fit_together_stop_one_after_another() {
    let apps = ["a", "b", "c"].map(|name| (name, CHECKING));
    let (project, addresses) = serve_all("[limits]\nmemory = '70MiB'", apps);
    for ((name, _), address) in apps.iter().zip(&addresses) {
        check(address);
        project.zso(&format!("hibernate {name}")).succeeds();
    }
    project.zso("sleep a b c").succeeds();
    assert_eq!(project.events("whole").len(), 3);
    let log = project.zso("logs -n 1000").stdout;
    assert_eq!(
        log.matches("waiting for other apps to stop").count(),
        2,
        "{log}"
    );
}

#[test]
fn under_a_limit_it_gives_way_by_hibernating_and_its_wake_waits_for_room() {
    let apps = [("a", "hibernateAfter = 600"), ("b", "")];
    let (project, [a, b]) = serve_all("[limits]\nmaxRunning = 1", apps);
    let pid = a.get("/").pid();
    let held = project.request_in_flight(&b);
    assert_eq!(project.app("a").state, "hibernated");
    project.wait_for_log("a", &["hibernated to make room for b"]);

    let waiting = a.send("/");
    project.wait_for_log("a", &["waiting for room (maxRunning)"]);
    assert_eq!(project.app("a").state, "hibernated");
    project.open_gate();
    held.reply().served();
    assert_eq!(waiting.reply().served().pid(), pid);
    assert_eq!(project.app("b").last_stop.as_deref(), Some("pressure"));
}

#[test]
fn work_of_its_own_puts_it_off_and_time_on_disk_does_not_count_against_its_lease() {
    let keys = "hibernateAfter = 0.1\nbusy = 'test -e job'\n\
                health = { http = '/health', interval = 0.2, lease = 1 }";
    let (project, web) = serve("test-server", keys);
    let job = project.write("job", "");
    let pid = web.get("/").pid();
    holds_for(1.0, "it runs", || project.app("web").state == "running");
    std::fs::remove_file(job).unwrap();
    project.wait_for_state("web", "hibernated");
    holds_for(2.0, "it stays", || project.app("web").state == "hibernated");
    assert_eq!(web.get("/").pid(), pid);
    assert_eq!(project.wait_for_state("web", "hibernated").last_error, None);
}

#[test]
fn nothing_runs_while_all_apps_hibernate_or_sleep() {
    let limits = "[limits]\nmemory = '1GB'\nminFreeMemory = '1MB'\nmaxLoad = 1000";
    let keys = format!("{CHECKING}\nhibernateAfter = 0.1");
    let (project, [web, _]) = serve_all(limits, [("web", &keys), ("other", "")]);
    check(&web);
    project.wait_for_state("web", "hibernated");
    let all = project.processes();
    let switches = || {
        all.iter()
            .map(|&it| processes::context_switches(it))
            .sum::<u64>()
    };
    // zso may still be finishing with the status command and its log.
    wait_until("more than a second in which nothing runs", || {
        let before = switches();
        std::thread::sleep(Duration::from_millis(1500));
        switches() == before
    });
}

#[test]
fn a_turn_under_exclusive_stops_it_cleanly() {
    let first = format!("{CHECKING}\nexclusive = 'gpu'");
    let (project, [a, b]) = serve_all("", [("a", &first), ("b", "exclusive = 'gpu'")]);
    let (pid, _) = check(&a);
    project.zso("hibernate a").succeeds();
    b.get("/");
    assert_eq!(project.events("whole"), [pid]);
}

#[test]
fn a_second_term_kills_an_app_that_waits_for_its_memory() {
    let project = Project::new();
    let apps = [
        ("slow", "command = 'test-server --on-signal linger'"),
        ("web", CHECKING),
    ];
    let [slow, web] = project.declare_all("[limits]\nmemory = '20MiB'", apps);
    let supervisor = project.run("");
    check(&web);
    project.zso("hibernate web").succeeds();
    slow.get("/");
    let _sleep = project.spawn("zso sleep slow");
    project.wait_for_event("SIGTERM");
    supervisor.signal(Signal::SIGTERM);
    supervisor.wait_for_output("web: waiting for other apps to stop");
    supervisor.signal(Signal::SIGTERM);
    supervisor.wait().succeeds();
    project.assert_no_process();
    assert_eq!(project.events("corrupt"), [0; 0]);
}
