//! What `zso status` tells, to people and to scripts.

use serde_json::json;

use crate::rig::{Project, assert_mentions, declare, serve};

#[test]
fn the_json_of_a_sleeping_app_has_every_field() {
    let (project, web) = serve("test-server", "");
    let expected = json!({
        "pid": project.processes()[0],
        "config": project.dir().join("zso.toml"),
        "selfPreservation": false,
        "savedBytes": 0,
        "apps": [{
            "name": "web", "state": "asleep", "listen": [web.to_string()], "pid": null,
            "starts": 0, "connections": 0, "open": 0, "queued": 0, "memoryBytes": 0,
            "lastMemoryBytes": 0, "savedBytes": 0, "asleepSeconds": null, "awakeSeconds": 0.0,
            "hibernatedBytes": 0, "wokenBy": null, "wokenAt": null,
            "breaker": "closed", "lastStop": null, "lastError": null,
        }],
    });
    let mut snapshot = project.snapshot();
    assert!(snapshot["apps"][0]["asleepSeconds"].take().is_f64());
    assert_eq!(snapshot, expected);
}

#[test]
fn connections_are_counted_exactly_across_instances() {
    let (project, web) = serve("test-server", "");
    for _ in 0..7 {
        web.get("/");
    }
    project.zso("restart").succeeds();
    let mut kept = [web.connect(), web.connect()];
    let pids = kept.each_mut().map(|c| c.get_and_keep_alive("/").pid());

    let app = project.wait_for_app("web", |app| app.open == 2 && app.connections >= 9);
    assert_eq!((app.starts, app.connections, app.queued), (2, 9, 0));
    assert_eq!((&*app.state, app.pid), ("running", Some(pids[0])));
    assert!(app.memory_bytes > 50_000, "{app:?}");
    drop(kept);
    project.wait_for_app("web", |app| app.open == 0);
}

#[test]
fn each_of_many_apps_shows_its_own_connections_and_takes_a_command_for_all() {
    let project = Project::new();
    let addresses = Vec::from_iter((0..12).map(|index| match index % 3 {
        0 => project.unix_address(&format!("{index}.sock")),
        _ => project.address(),
    }));
    let tables = addresses.iter().enumerate().map(|(index, address)| {
        format!("[apps.a{index}]\ncommand = 'test-server --inherit'\nlisten = '{address}'\n")
    });
    project.configure(tables.collect::<String>());
    project.start();
    let mut kept = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        kept.extend((0..index).map(|_| address.connect()));
    }
    kept.iter_mut()
        .for_each(|it| _ = it.get_and_keep_alive("/"));
    project.wait_for_app("a11", |app| app.open == 11);
    let open = Vec::from_iter(project.apps().iter().map(|app| app.open));
    assert_eq!(open, Vec::from_iter(0..12));

    drop(kept);
    project.zso("restart").succeeds();
    let starts = Vec::from_iter(project.apps().iter().map(|app| app.starts));
    assert_eq!((starts[0], &starts[1..]), (0, &[2; 11][..]));
}

#[test]
fn the_table_has_a_line_for_each_app_and_list_is_the_same() {
    let (project, web) = declare("test-server", "[apps.api]\ncommand = 'false'\nlisten = 0");
    project.start();
    let pid = web.get("/").pid().to_string();
    project.wait_for_state("web", "running");
    for command in ["status", "list"] {
        let table = project.zso(command).succeeds().stdout;
        let row = |name| table.lines().find(|row| row.starts_with(name)).unwrap();
        assert_mentions(row("web"), &["running", &pid, &web.port().to_string()]);
        assert_mentions(row("api"), &["asleep"]);
        assert!(!table.contains('\x1b'), "colour in a pipe: {table:?}");
    }
    let one = project.zso("status api --json").succeeds().stdout;
    assert!(one.contains("\"api\"") && !one.contains("\"web\""), "{one}");
}

#[test]
fn details_tell_who_woke_the_app_what_keeps_it_awake_and_its_settings() {
    let (project, web) = serve("test-server", "idleTimeout = 45\nmaxRequests = 1234");
    let mut client = web.connect();
    let peer = client.get_and_keep_alive("/").facts().peer.unwrap();
    project.wait_for_state("web", "running");
    let details = project.zso("status web").succeeds().stdout;
    assert_mentions(&details, &[&peer.to_string(), "1 open connection"]);
    assert_mentions(&details, &["idleTimeout", "45", "maxRequests", "1234"]);
}

#[test]
fn with_no_supervisor_the_apps_of_the_file_are_offline() {
    let (project, web) = declare("test-server", "");
    let table = project.zso("status").exits(3).stdout;
    assert_mentions(&table, &["web", "offline", &web.port().to_string()]);
    let json = project.zso("list --json").exits(3).stdout;
    let snapshot: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(snapshot["pid"], json!(null));
    assert_eq!(snapshot["apps"][0]["state"], "offline");
}

#[test]
fn a_file_that_was_broken_since_the_start_hinders_neither_status_nor_stop() {
    let (project, web) = serve("test-server", "");
    web.get("/");
    project.configure("[apps.web");
    assert_eq!(project.app("web").starts, 1);
    project.stop();
}
