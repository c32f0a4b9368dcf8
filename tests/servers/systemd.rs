//! The shipped units under a real systemd.

use std::io;
use std::net::TcpListener;

use nix::sys::signal::Signal;

use crate::manager::{Manager, shipped};
use crate::rig::{
    Address, Load, Project, assert_mentions, declare, holds_for, processes, wait_until,
};

#[track_caller]
pub fn start(project: &Project) -> Manager<'_> {
    let systemd = Manager::boot(project, "zso.service");
    systemd.systemctl("start zso").succeeds();
    systemd
}

/// The example socket unit with another address, started.
#[track_caller]
pub fn with_socket_unit<'a>(project: &'a Project, address: &Address) -> Manager<'a> {
    let systemd = Manager::boot(project, "zso.service");
    let address = address.to_string().replace("unix:", "");
    systemd.add(
        "zso.socket",
        &shipped("zso.socket").replace("127.0.0.1:8080", &address),
    );
    systemd.systemctl("start zso.socket").succeeds();
    systemd
}

pub fn declare_server(project: &Project, address: &Address, keys: &str) {
    project.declare(&format!("test-server --bind {address}"), address, keys);
}

#[test]
fn each_unit_verifies() {
    let project = Project::new();
    let systemd = Manager::boot(&project, "zso.service");
    let units = ["zso.service", "zso.socket", "user/zso.service"];
    let paths = units.map(|unit| project.write(unit, shipped(unit)));
    for (path, scope) in paths.iter().zip(["--system", "--system", "--user"]) {
        let verify = format!("systemd-analyze {scope} --man=no verify {}", path.display());
        assert_eq!(systemd.inside(&verify).succeeds().output(), "");
    }
}

#[test]
fn either_service_listens_once_started_and_reports_what_is_awake() {
    for service in ["zso.service", "user/zso.service"] {
        let (project, web) = declare("test-server", "");
        let systemd = Manager::boot(&project, service);
        if service.starts_with("user") {
            // The unit sets the apps' PATH, and the project's folder of programs is on it.
            project
                .shell("mkdir ~/.cargo && ln -s ../../bin ~/.cargo/bin")
                .succeeds();
        }
        systemd.systemctl("start zso").succeeds();
        assert_eq!(systemd.show("StatusText"), "1 asleep");
        let environment = web.get("/").facts().env;
        for name in ["WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM"] {
            assert_eq!(environment.get(name), None);
        }
        systemd.wait_for("StatusText", "1 running (web)");
        systemd.systemctl("stop zso").succeeds();
        assert_eq!(systemd.show("Result"), "success");
        assert!(web.refuses());
    }
}

#[test]
fn journal_entries_have_a_priority_and_no_time() {
    let (project, web) = declare("test-server", "");
    let systemd = start(&project);
    web.get("/say/hello");
    assert_eq!(
        systemd.wait_for_entry("out hello"),
        (6, "web | out hello".into())
    );
    let (priority, woke) = systemd.wait_for_entry("woke");
    assert!(
        priority == 6 && woke.starts_with("web: woke"),
        "{priority} {woke}"
    );
    web.send("/crash").assert_dropped();
    assert!(systemd.wait_for_entry("SIGKILL").0 <= 4);
}

#[test]
fn a_bad_file_fails_the_start_once_with_an_error_in_the_journal() {
    let (project, _) = declare("test-server", "idleTimout = 1");
    let systemd = Manager::boot(&project, "zso.service");
    systemd.systemctl("start zso").exits(1);
    assert_eq!(systemd.wait_for_entry("idleTimout").0, 3);
    systemd.wait_for("ActiveState", "failed");
    assert_eq!(systemd.show("NRestarts"), "0");
}

#[test]
fn reload_applies_the_file_or_fails_and_changes_nothing() {
    let (project, web) = declare("test-server", "");
    let systemd = start(&project);
    let moved = project.address();
    project.declare("test-server", &moved, "idleTimout = 1");
    systemd.systemctl("reload zso").exits(1);
    systemd.wait_for("ActiveState", "active");
    web.get("/");

    project.declare("test-server", &moved, "");
    systemd.systemctl("reload zso").succeeds();
    moved.get("/");
    // systemd's copy of the old socket must go too.
    wait_until("the old port to be free", || {
        TcpListener::bind(web.to_string()).is_ok()
    });
    systemd.wait_for("ActiveState", "active");
}

#[test]
fn the_watchdog_is_fed_and_replaces_a_zso_that_hangs_with_its_clients_kept() {
    let (project, web) = declare("test-server", "");
    let systemd = Manager::boot(&project, "zso.service");
    let short = "[Service]\nWatchdogSec=3\nWatchdogSignal=SIGKILL\n";
    systemd.add("zso.service.d/watchdog.conf", short);
    systemd.systemctl("start zso").succeeds();
    let first = project.supervisor();
    holds_for(5.0, "zso lives", || processes::is_alive(first));

    processes::signal(first, Signal::SIGSTOP);
    web.get("/");
    assert_ne!(project.supervisor(), first);
}

#[test]
fn stop_serves_the_request_in_flight_and_the_queue_and_frees_the_address() {
    for (project, web) in Project::of_each_transport() {
        project.declare(
            &format!("test-server --bind {web} --exit-after 1"),
            &web,
            "",
        );
        let systemd = start(&project);
        let in_flight = project.request_in_flight(&web);
        let queued = web.send("/");
        let stop = systemd.spawn_systemctl("stop zso");
        wait_until("the stop", || {
            systemd.show("StatusText").starts_with("stopping")
        });
        assert!(web.refuses());
        project.open_gate();
        in_flight.reply().served();
        queued.reply().served();
        stop.wait().succeeds();
        assert_eq!(systemd.show("Result"), "success");

        systemd.systemctl("start zso").succeeds();
        web.get("/");
    }
}

#[test]
fn zso_stop_takes_the_sockets_out_of_the_store_before_it_returns() {
    let (project, web) = declare("test-server", "");
    let systemd = start(&project);
    web.get("/");
    project.zso("stop").succeeds();
    TcpListener::bind(web.to_string()).unwrap();
    systemd.wait_for("ActiveState", "inactive");
}

#[test]
fn a_stop_that_overtakes_a_restart_serves_the_queue() {
    let (project, web) = declare("test-server", "");
    let _systemd = start(&project);
    let in_flight = project.request_in_flight(&web);
    processes::signal(project.supervisor(), Signal::SIGUSR2);
    project.wait_for_state("web", "draining");
    let queued = web.send("/");
    let stop = project.spawn("zso stop");
    stop.wait_for_output("waiting");
    project.open_gate();
    in_flight.reply().served();
    queued.reply().served();
    stop.wait().succeeds();
    assert!(web.refuses());
}

#[test]
fn a_drain_may_outlast_the_stop_timeout_of_the_unit() {
    let (project, web) = declare("test-server", "");
    let systemd = start(&project);
    systemd.add("zso.service.d/hurry.conf", "[Service]\nTimeoutStopSec=2\n");
    let (zso, in_flight) = (project.supervisor(), project.request_in_flight(&web));
    let stop = systemd.spawn_systemctl("stop zso");
    holds_for(4.0, "zso drains", || processes::is_alive(zso));
    project.open_gate();
    in_flight.reply().served();
    stop.wait().succeeds();
    assert_eq!(systemd.show("Result"), "success");
}

/// Restarts with one lane, with two, and with either of them in front.
#[track_caller]
pub fn restart_under_load(project: &Project, systemd: &Manager<'_>, web: &Address) {
    let flood = Load::new(4, 2_000_000).against(web);
    for recycles in [0, 0, 1, 2] {
        for _ in 0..recycles {
            project.zso("restart web").succeeds();
        }
        flood.let_pass(200);
        let old = project.supervisor();
        systemd.systemctl("reset-failed zso").succeeds();
        systemd.systemctl("restart zso").succeeds();
        assert_ne!(project.supervisor(), old);
        flood.let_pass(200);
    }
    println!("{web}: {}", flood.stop());
    let troubles = systemd.journal().into_iter().filter(|(priority, text)| {
        *priority <= 4
            && ["web:", "zso:", "zso.service:"]
                .iter()
                .any(|name| text.starts_with(name))
    });
    assert_eq!(troubles.collect::<Vec<_>>(), []);
}

#[test]
fn restart_loses_none_of_four_flooding_clients() {
    for (project, web) in Project::of_each_transport() {
        declare_server(&project, &web, "");
        let systemd = start(&project);
        restart_under_load(&project, &systemd, &web);
        assert_eq!(systemd.show("NFileDescriptorStore"), "2");
        systemd.systemctl("stop zso").succeeds();
        assert!(web.refuses());
    }
}

#[test]
fn restart_loses_no_client_of_an_app_that_shuts_its_listener_down() {
    let (project, web) = declare("test-server --shutdown", "");
    restart_under_load(&project, &start(&project), &web);
}

#[test]
fn restart_loses_no_client_of_an_app_that_overlaps_or_unlinks_its_path() {
    for (project, web) in Project::of_each_transport() {
        project.declare(
            &format!("test-server --bind {web} --unlink"),
            &web,
            "overlap = true",
        );
        restart_under_load(&project, &start(&project), &web);
    }
}

#[test]
fn restart_keeps_a_socket_that_a_reload_has_moved() {
    for (project, web) in Project::of_each_transport() {
        declare_server(&project, &web, "");
        let systemd = start(&project);
        let flood = Load::steady(2).against(&web);
        flood.let_pass(10);
        project.configure(format!(
            "[apps.api]\ncommand = 'test-server --bind {web}'\nlisten = '{web}'"
        ));
        for verb in ["reload", "restart"] {
            systemd.systemctl(&format!("{verb} zso")).succeeds();
            flood.let_pass(10);
        }
        flood.stop();
    }
}

#[test]
fn restart_finishes_the_request_in_flight_and_leaves_new_clients_to_the_next_zso() {
    let (project, web) = declare("test-server", "");
    let systemd = start(&project);
    let in_flight = project.request_in_flight(&web);
    let restart = systemd.spawn_systemctl("restart zso");
    project.wait_for_state("web", "draining");
    let queued = web.send("/");
    project.open_gate();
    let old = in_flight.reply().served().pid();
    restart.wait().succeeds();
    let facts = queued.reply().served().facts();
    assert_ne!(facts.pid, old);
    assert_eq!(project.app("web").pid, Some(facts.pid));
    assert_eq!(project.app("web").connections, 1);
}

#[test]
fn restart_loses_no_client_where_zso_accepts() {
    let (project, web) = declare(
        "echo $PPID",
        "handoff = 'connection'\nallowFrom = ['127.0.0.1']",
    );
    let systemd = start(&project);
    let flood = Load::steady(4).of(move || {
        let zso = io::read_to_string(web.try_connect()?.socket)?;
        if zso.is_empty() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(zso)
        }
    });
    for _ in 0..2 {
        flood.let_pass(50);
        systemd.systemctl("restart zso").succeeds();
    }
    flood.let_pass(50);
    assert_eq!(flood.stop().served.len(), 3);
}

#[test]
fn restart_loses_no_datagram() {
    let project = Project::new();
    let dns = project.address();
    project.configure(format!(
        "[apps.dns]\ncommand = 'test-server --udp'\nlisten = 'udp:{dns}'"
    ));
    let systemd = start(&project);
    let client = dns.udp();
    for _ in 0..3 {
        let old = client.ask("before");
        let mut restart = systemd.spawn_systemctl("restart zso");
        wait_until("the restart", || {
            client.ask("during") != old && !restart.is_running()
        });
        restart.wait().succeeds();
    }
}

#[test]
fn restart_applies_the_new_allow_from_to_stored_sockets() {
    let project = Project::new();
    let dns = project.address();
    let allow = |keys: &str| {
        project.configure(format!(
            "[apps.dns]\ncommand = 'test-server --udp'\nlisten = 'udp:{dns}'\n{keys}"
        ))
    };
    allow("allowFrom = ['127.0.0.2']");
    let systemd = start(&project);
    allow("");
    systemd.systemctl("restart zso").succeeds();
    dns.udp().ask("welcome");
    allow("allowFrom = ['127.0.0.2']");
    systemd.systemctl("restart zso").succeeds();
    let stranger = dns.udp();
    stranger.send("unwelcome");
    dns.udp_from("127.0.0.2").ask("welcome");
    stranger.assert_unanswered();
}

#[test]
fn restart_keeps_chosen_ports_and_deep_paths() {
    let project = Project::new();
    let deep = format!("{}/web.sock", "deep".repeat(30));
    project.write(deep.replace("web.sock", "other"), "");
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --inherit'\nlisten = [0, 'unix:{deep}']\n\
         [apps.api]\ncommand = 'test-server'\nlisten = 0\n"
    ));
    let systemd = start(&project);
    let addresses = || (project.app("web").listen, project.app("api").listen);
    let before = addresses();
    let flood = Load::steady(1).against(&project.app("web").address(1));
    for _ in 0..2 {
        flood.let_pass(10);
        systemd.systemctl("restart zso").succeeds();
        assert_eq!(addresses(), before);
    }
    flood.stop();
}

#[test]
fn restart_closes_stored_sockets_that_the_file_no_longer_has() {
    for (project, web) in Project::of_each_transport() {
        declare_server(&project, &web, "");
        let systemd = start(&project);
        // The stored socket is in the way of the wider one.
        let new = match &web {
            Address::Tcp(_) => web.on("0.0.0.0"),
            Address::Unix(_) => project.unix_address("new.sock"),
        };
        declare_server(&project, &new, "");
        systemd.systemctl("restart zso").succeeds();
        assert_eq!(systemd.show("NRestarts"), "0");
        match &web {
            Address::Tcp(_) => drop(web.on("127.0.0.2").get("/")),
            Address::Unix(path) => assert!(!path.exists()),
        }
    }
}

#[test]
fn restart_keeps_the_sockets_of_1500_apps() {
    let project = Project::new();
    let apps = (0..1500).map(|n| format!("[apps.a{n}]\ncommand = 'test-server'\nlisten = 0\n"));
    project.configure(apps.collect::<String>());
    let systemd = start(&project);
    let addresses = || {
        project
            .apps()
            .into_iter()
            .map(|app| app.listen)
            .collect::<Vec<_>>()
    };
    let before = addresses();
    systemd.systemctl("restart zso").succeeds();
    assert!(addresses() == before);
    project.app("a1499").address(0).get("/");
}

#[test]
fn a_socket_unit_starts_zso_and_keeps_its_socket_through_restarts_and_stops() {
    for (project, web) in Project::of_each_transport() {
        declare_server(&project, &web, "");
        let systemd = with_socket_unit(&project, &web);
        assert_eq!(systemd.show("ActiveState"), "inactive");
        web.get("/");
        restart_under_load(&project, &systemd, &web);

        // The next client starts zso again, whichever lane was in front.
        let flood = Load::steady(4).against(&web);
        for recycle in [false, true, false] {
            flood.let_pass(50);
            if recycle {
                project.zso("restart web").succeeds();
            }
            let old = project.supervisor();
            systemd.systemctl("reset-failed zso").succeeds();
            systemd.systemctl("stop zso.service").succeeds();
            assert!(!processes::is_alive(old));
        }
        flood.let_pass(50);
        flood.stop();
        systemd.systemctl("stop zso.socket zso.service").succeeds();
        assert!(web.refuses());
    }
}

#[test]
fn a_unix_socket_keeps_the_mode_of_its_unit_on_both_lanes() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    declare_server(&project, &web, "");
    let _systemd = with_socket_unit(&project, &web);
    for _ in 0..2 {
        web.get("/");
        project.zso("reload").succeeds();
        project.shell("stat -c %a web.sock").says(&["666"]);
        project.zso("restart web").succeeds();
    }
}

#[test]
fn a_socket_that_matches_no_app_is_reported() {
    let (project, web) = declare("test-server", "");
    let stray = project.address();
    let systemd = with_socket_unit(&project, &stray);
    systemd.systemctl("start zso").succeeds();
    web.get("/");
    let (priority, text) = systemd.wait_for_entry(&stray.to_string());
    assert_eq!(priority, 4);
    assert_mentions(&text, &["zso.socket", "no app"]);

    let queued = stray.send("/");
    project.declare("test-server", &stray, "");
    systemd.systemctl("reload zso").succeeds();
    queued.reply().served();
}
