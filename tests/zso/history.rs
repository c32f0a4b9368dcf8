//! What happened while nobody watched: who woke each app, and what its sleep has saved.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::rig::{
    Host, Project, assert_mentions, holds_for, serve, serve_all, wait_for, wait_until,
};

const MIB: u64 = 1 << 20;

fn field(project: &Project, app: usize, name: &str) -> Value {
    project.snapshot()["apps"][app][name].take()
}

fn wait_for_cause(project: &Project, part: &str) -> String {
    wait_for(part, || {
        let cause = field(project, 0, "wokenBy");
        cause
            .as_str()
            .filter(|it| it.contains(part))
            .map(str::to_owned)
    })
}

#[test]
fn a_wake_names_a_local_client_and_status_keeps_that_after_the_app_sleeps() {
    for (project, web) in Project::of_each_transport() {
        let command = format!("test-server --gated --bind {web}");
        project.declare(&command, &web, "idleTimeout = 0.1");
        project.start();
        let client = project.spawn(&format!("test-server --ask {web}"));
        let cause = wait_for_cause(&project, &format!("pid {})", client.pid()));
        assert_mentions(&cause, &["test-server"]);
        assert_eq!(
            cause.starts_with("127.0.0.1:"),
            !web.to_string().starts_with("unix")
        );
        project.open_gate();
        client.wait().succeeds();
        project.wait_for_log("web", &["woke", "ready in", &format!(", for {cause}")]);
        project.wait_for_state("web", "asleep");
        project.zso("status").says(&[&cause]);
        project.zso("status web").says(&[&cause, "woken at"]);
    }
}

#[test]
fn a_client_is_named_under_proxy_and_ready_and_from_frozen_or_hibernated() {
    let project = Project::new();
    let (web, upstream) = (project.address(), project.address());
    let proxied = format!("handoff = 'proxy'\nupstream = '{upstream}'");
    for (flags, keys, state, line) in [
        (&*format!("--bind {upstream}"), &*proxied, "asleep", "woke"),
        ("", "ready.http = '/'", "asleep", "woke"),
        ("", "freezeAfter = 0.1", "frozen", "thawed"),
        (
            &*format!("--connect {web}"),
            "freezeAfter = 0.1",
            "frozen",
            "thawed",
        ),
        (
            "",
            "hibernateAfter = 0.1",
            "hibernated",
            "woke from hibernation",
        ),
    ] {
        project.declare(&format!("test-server {flags}"), &web, keys);
        project.start();
        if state != "asleep" {
            project.zso("wake web").succeeds();
        }
        project.wait_for_state("web", state);
        let client = project.spawn(&format!("test-server --bind 127.0.0.1:0 --connect {web}"));
        project.wait_for_log(
            "web",
            &[line, &format!("(test-server, pid {})", client.pid())],
        );
        drop(client);
        project.stop();
    }
}

#[test]
fn a_datagram_names_its_sender() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --udp'\nlisten = 'udp:{web}'"
    ));
    project.start();
    let client = web.udp_from("127.0.0.7");
    client.ask("hello");
    project.wait_for_log("web", &["woke", "for 127.0.0.7:"]);
}

#[test]
fn a_wake_with_no_client_names_the_command_or_the_key() {
    let (project, _) = serve_all("", [("web", ""), ("api", "keepAwake = true")]);
    project.wait_for_log("api", &["woke", "for keepAwake"]);
    for command in ["wake", "restart"] {
        project.zso(&format!("{command} web")).succeeds();
        project.wait_for_log("web", &["woke", &format!("for zso {command}")]);
    }
    let text = fs::read_to_string(project.dir().join("zso.toml")).unwrap();
    project.configure(text.replace("'test-server'", "'test-server changed'"));
    project.zso("reload").succeeds();
    project.wait_for_log("web", &["woke", "for a reload"]);

    // A command that finds it awake is not the cause of a later wake.
    project.zso("wake web").succeeds();
    project.zso("sleep web").succeeds();
    let mut client = project.app("web").address(0).connect();
    let peer = client.get_and_keep_alive("/").facts().peer.unwrap();
    project.wait_for_log("web", &["woke", &format!("for {peer}")]);
}

#[test]
fn the_memory_saved_is_that_of_sleeping_and_hibernated_apps() {
    let other = |name| format!("[apps.{name}]\ncommand = 'test-server --memory 16'\nlisten = 0\n");
    let others = ["cold", "up", "unused"].map(other).concat();
    let host = Host::serve("test-server --memory 32", &others, "");
    let project = &host.project;
    project.zso("wake web cold up").succeeds();
    for (app, size) in [(0, 32), (1, 16)] {
        let is_measured = || field(project, app, "lastMemoryBytes").as_u64() > Some(size * MIB);
        wait_until("its size", is_measured);
    }
    project.zso("sleep web").succeeds();
    project.zso("hibernate cold").succeeds();

    let snapshot = project.snapshot();
    let bytes = |app: usize, name: &str| snapshot["apps"][app][name].as_u64().unwrap();
    let saved = [0, 1, 2, 3].map(|app| bytes(app, "savedBytes"));
    assert!(saved[0] > 32 * MIB && saved[1] > 16 * MIB, "{saved:?}");
    assert_eq!(
        saved,
        [
            bytes(0, "lastMemoryBytes"),
            bytes(1, "hibernatedBytes"),
            0,
            0
        ]
    );
    let total = saved[0] + saved[1];
    assert_eq!(snapshot["savedBytes"], total);
    project
        .zso("status")
        .says(&["MiB saved", "LAST SIZE", "100%"]);
    project
        .zso("status web")
        .says(&["last size", "% of the time"]);
    let metrics = host.admin.get("/metrics").body;
    assert_mentions(
        &metrics,
        &[
            &format!("\nzso_saved_bytes {total}\n"),
            &format!("zso_app_last_memory_bytes{{app=\"web\"}} {}\n", saved[0]),
            "zso_app_awake_seconds_total{app=\"unused\"} 0\n",
        ],
    );

    holds_for(0.1, "it sleeps", || project.app("web").pid.is_none());
    let grows = |app: usize, name: &str| field(project, app, name) != snapshot["apps"][app][name];
    for (app, is_awake) in [(0, false), (1, false), (2, true), (3, false)] {
        assert_eq!(
            [grows(app, "awakeSeconds"), grows(app, "asleepSeconds")],
            [is_awake, !is_awake]
        );
    }
}

#[test]
fn an_app_that_a_reload_adds_has_slept_only_since_then() {
    let (project, web) = serve("test-server", "");
    holds_for(0.2, "it sleeps", || project.app("web").pid.is_none());
    project.declare(
        "test-server",
        &web,
        "[apps.new]\ncommand = 'true'\nlisten = 0",
    );
    project.zso("reload").succeeds();
    let snapshot = project.snapshot();
    let [old, new] = [0, 1].map(|app| snapshot["apps"][app]["asleepSeconds"].as_f64().unwrap());
    assert!(new < old - 0.1, "{new} {old}");
}

/// A project whose log has one line for each of some times, and the path of that log.
fn with_old_log(older: &[&str], newer: &[&str]) -> (Project, PathBuf) {
    let (project, web) = serve("test-server", "logSize = 'off'");
    web.get("/");
    project.stop();
    let mut files = project.state_files().into_iter();
    let path = files.find(|it| it.ends_with("web.log")).unwrap();
    for (path, times) in [(path.with_extension("log.1"), older), (path.clone(), newer)] {
        let lines = times
            .iter()
            .map(|time| format!("{time}:00.000Z web | at {time}\n"));
        project.write(path, lines.collect::<String>());
    }
    (project, path)
}

#[test]
fn since_takes_local_times_and_durations_and_reaches_into_the_older_file() {
    let times = [
        "2020-07-01T09:59",
        "2020-07-01T10:00",
        "2020-07-01T12:00",
        "2020-07-02T00:00",
    ];
    let (project, _) = with_old_log(&times[..2], &times[2..]);
    for (flags, first) in [
        ("--since '2020-07-01 12:00'", 1),
        ("--since 2020-07-01T12:00Z", 2),
        ("--since 2020-07-01 -n 1", 3),
        ("--since 2020-07-02 -n 9", 3),
        ("--since '90 years ago'", 0),
        ("--since -2h", 4),
    ] {
        let log = project.shell(&format!(
            "TZ=CET-1CEST,M3.5.0,M10.5.0/3 zso logs web {flags}"
        ));
        let log = log.succeeds().stdout;
        assert_eq!(
            Vec::from_iter(log.lines().map(|it| &it[..16])),
            times[first..],
            "{flags}"
        );
    }
    project
        .zso("logs web --since today")
        .succeeds()
        .says(&["nothing has been logged since"]);
    project
        .zso("logs --since soon")
        .exits(2)
        .complains(&["soon", "22:30"]);
}

#[test]
fn since_with_follow_prints_all_since_then_and_goes_on() {
    let times = Vec::from_iter((10..40).map(|minute| format!("2020-07-01T10:{minute}")));
    let (project, _) = with_old_log(&[], &Vec::from_iter(times.iter().map(String::as_str)));
    let follower = project.spawn("zso logs -f --since 2020-07-01T10:12Z");
    project.start();
    project.app("web").address(0).get("/say/news");
    follower.wait_for_output("err news");
    let log = follower.output();
    assert!(log.contains("at 2020-07-01T10:12") && !log.contains("at 2020-07-01T10:11"));
}

#[test]
fn since_does_not_read_what_it_skips() {
    let (project, path) = with_old_log(&[], &[]);
    let old = "2020-07-01T10:00:00.000Z web | a line from long ago\n".repeat(400_000);
    project.write(path, old + "2021-01-01T00:00:00.000Z web | wanted\n");
    // The shell's count includes the children that it has waited for.
    let script = "zso logs web --since 2020-12-31 -n 999999; grep rchar /proc/$$/io";
    let output = project.shell(script).succeeds().stdout;
    let (log, read) = output.split_once("rchar: ").unwrap();
    assert_eq!(log, "2021-01-01T00:00:00.000Z web | wanted\n");
    assert!(read.trim().parse::<u64>().unwrap() < MIB, "{read}");
}
