//! `needs`: apps wake together, count their idle time together, and stop in order.

use std::fs;

use crate::rig::{Address, Project, holds_for, serve_all, wait_until};

const NEEDS_DB: &str = "needs = ['db']";

fn states(project: &Project) -> Vec<String> {
    project.apps().into_iter().map(|app| app.state).collect()
}

/// `web` needs `db`, and has `flag` with the address of `db`.
fn serve_pair(
    project: &Project,
    db: &Address,
    flag: &str,
    [web_keys, db_keys]: [&str; 2],
) -> Address {
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server {flag} {db}'\nlisten = '{web}'\n{NEEDS_DB}\n{web_keys}\n\
         [apps.db]\nlisten = '{db}'\n{db_keys}\n"
    ));
    project.start();
    web
}

fn edit(project: &Project, old: &str, new: &str) {
    let text = fs::read_to_string(project.dir().join("zso.toml")).unwrap();
    assert!(text.contains(old));
    project.configure(text.replace(old, new));
    project.zso("reload").succeeds();
}

#[test]
fn a_chain_starts_before_any_of_it_is_ready_whatever_the_limits() {
    let apps = [
        ("web", "needs = 'api'"),
        ("api", NEEDS_DB),
        ("db", ""),
        ("other", ""),
    ];
    let top = "[limits]\nmaxRunning = 1\nmaxStarting = 1";
    let gated = apps.map(|(name, keys)| (name, format!("{keys}\ncommand = 'test-server --gated'")));
    let (project, [web, ..]) =
        serve_all(top, gated.each_ref().map(|(name, keys)| (*name, &**keys)));
    let client = web.send("/");
    wait_until("three starts", || project.events("start").len() == 3);
    assert_eq!(
        states(&project),
        ["starting", "starting", "starting", "asleep"]
    );
    project.open_gate();
    client.reply().served();
    project.wait_for_log("db", &["woke", "for web, which needs it"]);
    project.zso("status db").says(&["being needed by web, api"]);
}

#[test]
fn a_pool_is_no_use_so_the_idle_times_do_not_add_up() {
    let projects = Project::of_each_transport().map(|(project, db)| (project, db, false));
    let proxied = Project::of_each_transport()
        .take(1)
        .map(|(project, db)| (project, db, true));
    for (project, db, is_proxied) in projects.chain(proxied) {
        let keys = match is_proxied {
            true => {
                let upstream = project.address();
                format!(
                    "command = 'test-server --bind {upstream}'\nhandoff = 'proxy'\nupstream = '{upstream}'"
                )
            }
            false => format!("command = 'test-server --bind {db}'"),
        };
        // Only a frozen db shows that its idle time has run out under the open pool.
        let keys = keys + "\nfreezeAfter = 0.1\nidleTimeout = 0.2";
        let web = serve_pair(&project, &db, "--connect", ["freezeAfter = 0.3", &keys]);
        let held = project.request_in_flight(&web);
        project.wait_for_event("answered");
        project.wait_for_state("db", "running");
        holds_for(0.5, "db runs", || project.app("db").state == "running");
        project.open_gate();
        held.reply().served();
        project.wait_for_state("web", "frozen");
        assert_eq!(project.wait_for_state("db", "frozen").open, 1);
        holds_for(0.4, "db stays", || project.app("db").state == "frozen");

        project.close_gate();
        let held = project.request_in_flight(&web);
        assert_eq!(states(&project), ["running", "running"]);
        project.open_gate();
        held.reply().served();
        project.zso("sleep web").succeeds();
        let db = project.wait_for_state("db", "asleep");
        assert_eq!((db.starts, db.last_stop.as_deref()), (1, Some("idle")));
        assert_eq!(db.last_error, None);
    }
}

#[test]
fn both_hibernate_under_an_open_pool_and_come_back_together() {
    let project = Project::new();
    let db = project.address();
    let keys = [
        "hibernateAfter = 0.3",
        "command = 'test-server'\nhibernateAfter = 0.1",
    ];
    let web = serve_pair(
        &project,
        &db,
        &format!("--ask-on-signal {db} --connect"),
        keys,
    );
    web.get("/");
    project.wait_for_state("web", "hibernated");
    assert_eq!(project.wait_for_state("db", "hibernated").open, 1);
    web.get("/");
    project.wait_for_log("db", &["woke from hibernation", "for web, which needs it"]);
    let pids = ["web", "db"].map(|name| project.wait_for_state(name, "hibernated").pid.unwrap());
    project.zso("sleep db web").succeeds();
    assert_eq!(project.events("SIGTERM"), pids);
    assert_eq!(project.events("answered"), [pids[0]; 2]);
}

#[test]
fn a_needed_app_stops_last() {
    for command in ["sleep db web", "stop db web", "restart db web", "stop"] {
        let project = Project::new();
        let db = project.address();
        let web = serve_pair(
            &project,
            &db,
            "--ask-on-signal",
            ["", "command = 'test-server'"],
        );
        web.get("/");
        let pids = ["web", "db"].map(|name| project.wait_for_state(name, "running").pid.unwrap());
        project.zso(command).succeeds();
        assert_eq!(project.events("SIGTERM"), pids, "{command}");
        assert_eq!(project.events("answered"), pids[..1], "{command}");
    }
}

#[test]
fn another_app_makes_room_though_the_needed_one_has_idled_longer() {
    let apps = [("web", NEEDS_DB), ("db", "priority = 'low'"), ("other", "")];
    let (project, [web, db, other]) = serve_all("[limits]\nmaxRunning = 2", apps);
    db.get("/");
    other.get("/");
    web.get("/");
    assert_eq!(states(&project), ["running", "running", "asleep"]);
    assert_eq!(project.app("db").starts, 1);
}

#[test]
fn a_reload_changes_what_a_running_app_needs() {
    let apps = [("web", "needs = []"), ("db", "idleTimeout = 0.1")];
    let (project, [web, db]) = serve_all("", apps);
    web.get("/");
    edit(&project, "needs = []", NEEDS_DB);
    project.wait_for_state("db", "running");

    // Another address makes it another app, which is needed as the old one was.
    edit(&project, &db.to_string(), &project.address().to_string());
    project.wait_for_app("db", |db| db.state == "running" && db.starts == 2);
    holds_for(0.5, "db runs", || project.app("db").state == "running");

    edit(&project, NEEDS_DB, "");
    project.wait_for_state("db", "asleep");
    assert_eq!(project.app("web").starts, 1);
}

#[test]
fn defaults_can_name_an_app_for_all_the_others() {
    let top = "[defaults]\nneeds = ['db', 'cache']";
    let (project, [_, db, _]) = serve_all(top, [("web", ""), ("db", ""), ("cache", "")]);
    db.get("/");
    assert_eq!(states(&project), ["asleep", "running", "asleep"]);
    project.zso("wake web").succeeds();
    project.wait_for_state("cache", "running");
}

#[test]
fn needs_that_cannot_be_met_are_an_error_with_their_line() {
    let gpu = "needs = ['db']\nexclusive = 'gpu'";
    for (web, db, parts) in [
        (
            "needs = ['bd']",
            "",
            ["no app \"bd\"", "did you mean \"db\"?"],
        ),
        ("needs = ['web']", "", ["loop", "web -> web"]),
        (NEEDS_DB, "needs = ['web']", ["loop", "web -> db -> web"]),
        (gpu, "exclusive = 'gpu'", ["web and db", "\"gpu\""]),
        ("needs = [['db']]", "", ["bad needs", "a list of apps"]),
    ] {
        let project = Project::new();
        project.declare_all("", [("web", web), ("db", db)]);
        let outcome = project.zso("check").exits(2);
        outcome.complains(&["zso.toml:4:"]).complains(&parts);
    }
}
