//! A bad file or flag is exit 2 with the place and the cause, and starts nothing.

use crate::rig::{Project, declare};

const APP: &str = "[apps.web]\ncommand = 'test-server'\nlisten = 0\n";

#[track_caller]
fn assert_refused(project: &Project, toml: &str, parts: &[&str]) {
    project.configure(toml);
    for command in ["check", "start", "run"] {
        let refusal = project.zso(command).exits(2).complains(parts);
        assert_eq!(refusal.stdout, "");
    }
    project.assert_no_process();
}

#[test]
fn an_unknown_key_comes_with_its_line_and_the_nearest_known_key() {
    let project = Project::new();
    let misspelt = format!("{APP}\nidleTimout = 60");
    assert_refused(
        &project,
        &misspelt,
        &["zso.toml:5", "idleTimout", "idleTimeout"],
    );
    let misspelt = format!("[defaults]\nmaxRequest = 1\n{APP}");
    assert_refused(&project, &misspelt, &["zso.toml:2", "maxRequests"]);
    assert_refused(&project, "[app.web]\nlisten = 0", &["zso.toml:1", "apps"]);
}

#[test]
fn a_bad_value_comes_with_its_line_and_its_key() {
    let project = Project::new();
    for (key, value) in [
        ("idleTimeout", "'soon'"),
        ("idleTimeout", "-1"),
        ("idleTimeout", "'5M'"),
        ("maxRequests", "1.5"),
        ("appPort", "70000"),
        ("handoff", "'magic'"),
        ("stopSignal", "'PLEASE'"),
        ("socketMode", "'0999'"),
        ("logSize", "'big'"),
        ("env", "3"),
    ] {
        assert_refused(
            &project,
            &format!("{APP}{key} = {value}"),
            &["zso.toml:4", key],
        );
    }
    for listen in ["70000", "'1.2.3:80'", "'unix:'", "[]"] {
        let toml = format!("[apps.web]\ncommand = 'test-server'\nlisten = {listen}");
        assert_refused(&project, &toml, &["zso.toml:3", "listen"]);
    }
}

#[test]
fn a_file_that_is_wrong_in_its_structure_says_where() {
    let project = Project::new();
    assert_refused(&project, &format!("{APP}dir = \"open"), &["zso.toml:4"]);
    assert_refused(&project, "[apps.web]\nlisten = 0", &["web", "command"]);
    assert_refused(&project, "[apps.web]\ncommand = 'true'", &["web", "listen"]);
    assert_refused(
        &project,
        &format!("[defaults]\nlisten = 0\n{APP}"),
        &["zso.toml:2"],
    );
    assert_refused(
        &project,
        &APP.replace("web", "'../up'"),
        &["zso.toml:1", "../up"],
    );
    let twice = format!("{APP}idleTimeout = 1\nidle_timeout = 2");
    assert_refused(&project, &twice, &["idleTimeout", "idle_timeout"]);
}

#[test]
fn two_apps_on_one_address_are_both_named() {
    let project = Project::new();
    let shared = APP.replace('0', &project.address().port().to_string());
    let toml = format!("{shared}{}", shared.replace("web", "api"));
    assert_refused(&project, &toml, &["web", "api"]);
}

#[test]
fn bad_flags_are_named() {
    let project = Project::new();
    for (arguments, part) in [
        ("strat", "start"),
        ("status --jsno", "--json"),
        ("wake", "APP"),
        ("start --listen nowhere -- test-server", "nowhere"),
        ("run --listen 0 --idle-timeout soon -- test-server", "soon"),
        ("run --listen 0 --handoff magic -- test-server", "magic"),
        ("run --listen 0", "COMMAND"),
        ("run -- test-server", "--listen"),
    ] {
        project.zso(arguments).exits(2).complains(&[part]);
    }
    project.assert_no_process();
}

#[test]
fn check_accepts_a_good_file_and_starts_nothing() {
    let (project, web) = declare("test-server", "");
    project.zso("check").succeeds();
    project.assert_no_process();
    assert!(web.refuses());
}

#[test]
fn check_finds_a_missing_program_or_directory() {
    for (command, keys) in [
        ("no-such-thing --flag", ""),
        ("true", "dir = 'no-such-thing'"),
    ] {
        let (project, _) = declare(command, keys);
        project
            .zso("check")
            .exits(2)
            .complains(&["web", "no-such-thing"]);
    }
}
