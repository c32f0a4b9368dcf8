//! Logs keep what matters, stay within their size, and never hold zso up.

use nix::sys::signal::Signal;

use crate::rig::{Running, assert_mentions, declare, processes, serve};

#[test]
fn the_log_has_both_streams_and_the_events_and_outlasts_the_supervisor() {
    let (project, web) = serve("test-server", "");
    let pid = web.get("/say/hello").pid().to_string();
    project.wait_for_log("web", &["woke", &pid]);
    project.stop();
    for command in ["logs web", "logs"] {
        let log = project.zso(command).succeeds().stdout;
        assert_mentions(&log, &["out hello", "err hello", "woke"]);
    }
}

#[test]
fn the_log_of_one_app_has_nothing_of_another() {
    let (project, web) = serve(
        "test-server",
        "[apps.api]\ncommand = 'test-server'\nlisten = 0",
    );
    web.get("/say/apples");
    project.app("api").address(0).get("/say/pears");
    assert!(
        !project
            .wait_for_log("web", &["err apples"])
            .contains("pears")
    );
    assert!(
        !project
            .wait_for_log("api", &["err pears"])
            .contains("apples")
    );
    project.zso("logs").succeeds().says(&["apples", "pears"]);
}

#[test]
fn the_last_words_of_a_crashed_app_are_kept() {
    let (project, web) = serve("test-server", "");
    web.get("/print/500");
    web.send("/crash").assert_dropped();
    project.wait_for_app("web", |app| app.last_error.is_some());
    project.zso("status web").succeeds().says(&["last words"]);
    project.wait_for_log("web", &["last words"]);
}

#[test]
fn n_gives_the_last_lines() {
    let (project, web) = serve("test-server", "");
    web.get("/say/early");
    project.wait_for_log("web", &["woke"]);
    for word in ["one", "two", "three"] {
        web.get(&format!("/say/{word}"));
    }
    project.wait_for_log("web", &["err three"]);
    let log = project.zso("logs web -n 3").succeeds().stdout;
    assert_eq!(log.lines().count(), 3, "{log}");
    assert!(log.contains("err three") && !log.contains("early"), "{log}");
}

#[test]
fn f_follows_the_log_through_instances_and_rotations() {
    let (project, web) = serve("test-server", "logSize = '20KB'");
    web.get("/say/before");
    let follower = project.spawn("zso logs web -f");
    follower.wait_for_output("err before");
    project.zso("restart").succeeds();
    web.get("/print/100");
    web.get("/say/after");
    follower.wait_for_output("err after");
}

#[test]
fn a_flood_of_output_stays_within_two_log_sizes_and_does_not_grow_zso() {
    let (project, web) = serve("test-server", "logSize = '200KB'");
    web.get("/print/1000");
    let before = processes::peak_memory_kb(project.supervisor());
    web.get("/print/30000");
    web.get("/say/finally");
    project.wait_for_log("web", &["err finally"]);

    let size = |file: &std::path::PathBuf| file.metadata().map_or(0, |file| file.len());
    let on_disk: u64 = project.state_files().iter().map(size).sum();
    assert!(on_disk < 450_000, "{on_disk} bytes");
    let grown = processes::peak_memory_kb(project.supervisor()) - before;
    assert!(grown < 8_000, "zso grew by {grown} kB");
}

#[test]
fn run_prints_the_output_with_the_name_of_its_app_and_logs_it_too() {
    let (project, web) = declare("test-server", "");
    let supervisor = project.run("");
    web.get("/say/hello");
    for text in ["out hello", "err hello"] {
        supervisor.wait_for_output(text);
        let output = supervisor.output();
        assert_mentions(output.lines().find(|l| l.contains(text)).unwrap(), &["web"]);
        project.wait_for_log("web", &[text]);
    }
    project.stop();
}

#[test]
fn output_that_nobody_reads_holds_up_neither_the_apps_nor_the_stop() {
    let (project, web) = declare(
        "test-server",
        "[apps.api]\ncommand = 'test-server'\nlisten = 0",
    );
    let supervisor = Running::unread(&mut project.command("zso run"));
    project.wait_for_supervisor();
    web.get("/print/5000");
    project.app("api").address(0).get("/say/awake");
    project.wait_for_log("api", &["err awake"]);
    supervisor.signal(Signal::SIGTERM);
    supervisor.wait().succeeds();
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let (project, web) = serve("test-server", "");
    web.get("/print/500");
    web.get("/say/finally");
    project.wait_for_log("web", &["err finally"]);
    let piped = project.shell("zso logs web -n 5000 | head -n 1").succeeds();
    assert_eq!((piped.stdout.lines().count(), &*piped.stderr), (1, ""));
}

#[test]
fn zso_log_sets_how_much_zso_says() {
    let said = |level| {
        let (project, web) = declare("test-server", "");
        let supervisor = Running::spawn(project.command("zso run").env("ZSO_LOG", level));
        project.wait_for_supervisor();
        web.get("/");
        project.wait_for_state("web", "running");
        project.stop();
        supervisor.wait().succeeds().output()
    };
    assert_mentions(&said("info"), &["woke"]);
    assert_eq!(said("error"), "");
}
