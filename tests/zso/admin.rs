//! `[admin]`: the HTTP port, HAProxy's agent and `offlineDelay`.

use std::io::Write;
use std::net::TcpListener;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::rig::{Host, Project, assert_mentions, holds_for, processes, wait_until};

#[test]
fn no_question_wakes_the_app() {
    let host = Host::serve("test-server", "", "");
    for path in ["/health", "/health/", "/health/web", "/health/web?probe=1"] {
        assert_eq!(host.admin.get(path).body, "up\n");
    }
    for name in ["web\n", "web\r\n", " web \n", "web", "\n"] {
        assert_eq!(host.ask_agent(name), "up 100%\n", "{name:?}");
    }
    assert_eq!(
        host.metric("zso_app_state{app=\"web\",state=\"asleep\"}"),
        1.0
    );
    let status = host.admin.get("/status");
    assert_eq!(status.headers["content-type"], "application/json");
    let mut status: serde_json::Value = serde_json::from_str(&status.body).unwrap();
    let mut later = host.project.snapshot();
    let asleep = later["apps"][0]["asleepSeconds"].take();
    assert!(status["apps"][0]["asleepSeconds"].take().as_f64() <= asleep.as_f64());
    assert_eq!(status, later);
    assert_eq!(status["apps"][0]["starts"], 0);
    host.admin.assert_not_widened();
    host.agent.assert_not_widened();
}

#[test]
fn an_idle_admin_port_wakes_zso_for_nothing() {
    let host = Host::serve("test-server", "", "");
    let zso = host.project.supervisor();
    host.admin.get("/metrics");
    host.ask_agent("web\n");
    wait_until("three seconds without a wake-up", || {
        let before = processes::context_switches(zso);
        sleep(Duration::from_secs(3));
        processes::context_switches(zso) == before
    });
}

#[test]
fn metrics_count_what_has_happened() {
    let host = Host::serve("test-server", "maxRequests = 3\ndrainTimeout = 0.2", "");
    let of_web = |name: &str| host.metric(&format!("zso_app_{name}{{app=\"web\"}}"));
    let stops = |why: &str| {
        host.metric(&format!(
            "zso_app_stops_total{{app=\"web\",reason=\"{why}\"}}"
        ))
    };
    (0..3).for_each(|_| drop(host.web.get("/")));
    host.project.wait_for_state("web", "asleep");
    let cut = host.project.request_in_flight(&host.web);
    host.project.wait_for_state("web", "running");
    assert_eq!(
        host.metric("zso_app_state{app=\"web\",state=\"running\"}"),
        1.0
    );
    assert_eq!(
        host.metric("zso_app_state{app=\"web\",state=\"asleep\"}"),
        0.0
    );
    assert_eq!(of_web("open_connections"), 1.0);
    assert!(of_web("memory_bytes") > 100_000.0);
    host.project.zso("stop web").succeeds();
    cut.assert_dropped();
    assert_eq!(of_web("connections_total"), 4.0);
    host.web.send("/").reply().assert_fallback();

    assert_eq!(
        [stops("maxRequests"), stops("requested"), stops("idle")],
        [1.0, 1.0, 0.0]
    );
    let counts = [
        "starts_total",
        "start_duration_seconds_count",
        "cut_connections_total",
        "fallbacks_total",
        "memory_bytes",
    ];
    assert_eq!(counts.map(of_web), [2.0, 2.0, 1.0, 1.0, 0.0]);
    assert!(of_web("start_duration_seconds_sum") > 0.0);
    assert_eq!(
        host.metric("zso_app_start_duration_seconds_bucket{app=\"web\",le=\"60\"}"),
        2.0
    );
}

#[test]
fn an_app_that_is_out_of_service_or_unknown_is_down() {
    let host = Host::serve("test-server", "", "");
    host.project.zso("stop web").succeeds();
    assert_eq!(host.health("/health/web"), "503 down");
    assert_eq!(host.ask_agent("web\n"), "down\n");
    assert_eq!(host.health("/health"), "200 up");
    host.project.zso("start web").succeeds();
    assert_eq!(host.health("/health/web"), "200 up");
    assert_eq!(host.health("/health/wbe"), "503 no such app");
    assert_eq!(host.ask_agent("wbe\n"), "down #no such app\n");
}

#[test]
fn a_failing_app_is_down_until_its_cooldown_ends_with_no_client_coming() {
    let host = Host::serve("false", "breaker.cooldown = 3", "");
    host.web.send("/").reply().assert_fallback();
    assert_eq!(host.health("/health/web"), "503 down");
    assert_eq!(host.ask_agent("web\n"), "down\n");
    let starts = host.project.app("web").starts;
    wait_until("the cooldown's end", || {
        host.ask_agent("web\n").starts_with("up ")
    });
    assert_eq!(host.health("/health/web"), "200 up");
    assert_eq!(host.project.app("web").starts, starts);
}

#[test]
fn an_only_instance_takes_every_client_and_reports_its_ramp_as_its_weight() {
    let host = Host::serve("test-server", "warmUp = \"1h\"", "");
    (0..50).for_each(|_| drop(host.web.get("/")));
    host.project.wait_for_state("web", "running");
    assert_eq!(host.ask_agent("web\n"), "up 1%\n");
}

#[test]
fn a_name_in_another_script_is_found_as_a_browser_sends_it() {
    let host = Host::serve(
        "test-server",
        "[apps.\"café\"]\ncommand = 'true'\nlisten = 0",
        "",
    );
    assert_eq!(host.health("/health/caf%C3%A9"), "200 up");
    assert_eq!(host.ask_agent("café\n"), "up 100%\n");
}

#[test]
fn a_request_that_is_not_one_of_the_questions_is_told_why() {
    let host = Host::serve("test-server", "", "");
    let long = format!(
        "GET /health HTTP/1.1\r\nCookie: {}\r\n\r\n",
        "x".repeat(100_000)
    );
    let many = format!("GET /health HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(200));
    for (request, status, why) in [
        ("GET / HTTP/1.1\r\n\r\n", 404, "/metrics"),
        (
            "POST /health/web HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi",
            405,
            "read-only",
        ),
        ("\x16\x03\x01 hello", 400, "not an HTTP request"),
        (&long, 431, "too long"),
        (&many, 431, "too many headers"),
        ("OPTIONS /health HTTP/1.0\r\n\r\n", 200, "up"),
    ] {
        let mut client = host.admin.connect();
        client.socket.write_all(request.as_bytes()).unwrap();
        let reply = client.reply();
        assert_eq!(reply.status, status, "{reply:?}");
        assert_mentions(&reply.body, &[why]);
    }
    let head = host.admin.exchange("HEAD /metrics HTTP/1.1\r\n\r\n");
    assert!(
        head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"),
        "{head}"
    );
    assert_eq!(host.ask_agent(&"x".repeat(100_000)), "down #no such app\n");
}

#[test]
fn silent_clients_are_dropped_and_crowd_nobody_out() {
    let host = Host::serve("test-server", "", "");
    let zso = host.project.supervisor();
    let before = processes::descriptor_count(zso);
    let ports = [&host.admin, &host.agent];
    let silent: Vec<_> = (0..400).map(|n| ports[n % 2].connect()).collect();
    assert_eq!(host.health("/health/web"), "200 up");
    assert_eq!(host.ask_agent("web\n"), "up 100%\n");
    assert!(processes::descriptor_count(zso) < before + 140);
    host.web.get("/");
    silent
        .into_iter()
        .for_each(|client| client.assert_dropped());
}

#[test]
fn a_client_that_never_ends_its_request_is_dropped() {
    let host = Host::serve("test-server", "", "");
    let mut client = host.admin.connect();
    client
        .socket
        .write_all(b"GET /health HTTP/1.1\r\nA: ")
        .unwrap();
    wait_until("the drop", || client.socket.write_all(b"a").is_err());
}

#[test]
fn clients_that_do_not_read_a_large_answer_delay_no_other() {
    let apps: String = (0..1500)
        .map(|n| format!("[apps.a{n}]\ncommand = 'true'\nlisten = 'unix:{n}'\n"))
        .collect();
    let host = Host::serve("test-server", &apps, "");
    let _unread: Vec<_> = (0..12).map(|_| host.admin.send("/metrics")).collect();
    assert_eq!(host.health("/health/a1499"), "200 up");
    host.web.get("/");
    assert_eq!(host.metric("zso_app_starts_total{app=\"a1499\"}"), 0.0);
}

#[test]
fn a_stop_reports_draining_and_serves_for_the_offline_delay() {
    let host = Host::serve("test-server", "", "offlineDelay = 3");
    let began = Instant::now();
    let stop = host.project.spawn("zso stop");
    wait_until("the notice", || host.ask_agent("web\n") == "0%\n");
    assert_eq!(host.health("/health"), "503 draining");
    assert_eq!(host.health("/health/web"), "503 draining");
    host.web.get("/");
    stop.wait().succeeds().says(&["offlineDelay"]);
    assert!(began.elapsed() >= Duration::from_secs(3));
    host.project.assert_no_process();
    assert!(host.admin.refuses() && host.agent.refuses());
}

#[test]
fn stop_now_and_a_second_signal_cut_the_offline_delay_short() {
    let host = Host::serve("test-server", "", "offlineDelay = \"1h\"");
    host.web.get("/");
    let patient = host.project.spawn("zso stop");
    wait_until("the notice", || host.health("/health") == "503 draining");
    host.project.zso("stop --now").succeeds();
    patient.wait().succeeds();

    let zso = host.project.run("");
    zso.signal(Signal::SIGTERM);
    wait_until("the notice", || host.health("/health") == "503 draining");
    holds_for(0.3, "the app serves", || host.web.try_instance().is_ok());
    zso.signal(Signal::SIGTERM);
    zso.wait();
    host.project.assert_no_process();
}

#[test]
fn stopping_one_app_has_the_offline_delay_too() {
    let host = Host::serve("test-server", "", "offlineDelay = 3");
    let stop = host.project.spawn("zso stop web");
    wait_until("the notice", || host.ask_agent("web\n") == "0%\n");
    host.web.get("/");
    assert_eq!(host.health("/health"), "200 up");
    stop.wait().succeeds().says(&["offlineDelay", "stopped"]);
    assert_eq!(host.ask_agent("web\n"), "down\n");

    host.project.zso("start web").succeeds();
    let interrupted = host.project.spawn("zso stop web");
    wait_until("the notice", || host.ask_agent("web\n") == "0%\n");
    drop(interrupted);
    host.project.wait_for_state("web", "stopped");
}

#[test]
fn the_offline_delay_of_one_app_is_called_off_by_start_and_cut_short_by_now() {
    let host = Host::serve("test-server", "", "offlineDelay = \"1h\"");
    for (command, code, verdict) in [
        ("start web", 1, "200 up"),
        ("stop --now web", 0, "503 down"),
    ] {
        let stop = host.project.spawn("zso stop web");
        wait_until("the notice", || host.ask_agent("web\n") == "0%\n");
        host.project.zso(command).succeeds();
        stop.wait().exits(code);
        assert_eq!(host.health("/health/web"), verdict);
    }
}

#[test]
fn a_reload_moves_swaps_and_closes_the_admin_ports() {
    let mut host = Host::serve("test-server", "", "");
    let old = std::mem::replace(&mut host.admin, host.project.address());
    for swap in [false, true] {
        if swap {
            std::mem::swap(&mut host.admin, &mut host.agent);
        }
        host.configure("test-server", "", "");
        host.project.zso("reload").succeeds();
        assert_eq!(host.health("/health/web"), "200 up");
        assert_eq!(host.ask_agent("web\n"), "up 100%\n");
        assert!(old.refuses());
    }
    host.project.declare("test-server", &host.web, "");
    host.project.zso("reload").succeeds();
    assert!(host.admin.refuses() && host.agent.refuses());
}

#[test]
fn an_admin_port_in_use_fails_a_reload_or_a_start_and_changes_nothing() {
    let mut host = Host::serve("test-server", "", "");
    let admin = std::mem::replace(&mut host.admin, host.project.address());
    let agent = std::mem::replace(&mut host.agent, host.project.address());
    let _taken = TcpListener::bind(host.agent.to_string()).unwrap();
    host.configure(
        "test-server",
        "[apps.new]\ncommand = 'true'\nlisten = 0",
        "",
    );
    let port = host.agent.to_string();
    let cause = [&*port, "[admin]", "in use"];
    host.project.zso("reload").exits(1).complains(&cause);
    assert_eq!(host.project.apps().len(), 1);
    assert!(host.admin.refuses());
    admin.get("/health");
    assert_eq!(agent.exchange("web\n"), "up 100%\n");
    host.project.stop();
    host.project.zso("start").exits(1).complains(&cause);
    host.project.assert_no_process();
}

#[test]
fn a_bad_admin_table_is_refused_with_its_line() {
    let project = Project::new();
    for (keys, cause) in [
        ("listen = 8080", "app \"web\""),
        ("agent = '0.0.0.0:8080'", "app \"web\""),
        ("listen = 9100\nagent = 9100", "listen"),
        ("listen = 0", "port 0"),
        ("listen = 'udp:9100'", "TCP"),
        ("agent = 'unix:agent.sock'", "TCP"),
        ("offlineDelay = 'soon'", "offlineDelay"),
        ("lisen = 9100", "\"listen\""),
    ] {
        project.configure(format!(
            "[apps.web]\ncommand = 'true'\nlisten = 8080\n[admin]\n{keys}"
        ));
        let line = format!("zso.toml:{}", 4 + keys.lines().count());
        project.zso("check").exits(2).complains(&[&line, cause]);
    }
}
