//! Handoff `proxy`: zso relays to an upstream, which need not be one of its own processes.

use std::fs;
use std::io::Read;
use std::os::unix::fs::chown;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use crate::rig::{
    Address, Connection, DEADLINE, Load, Project, holds_for, processes, wait_for, wait_until,
};

fn relaying(project: &Project, command: &str, upstream: &Address, keys: &str) -> Address {
    let web = project.address();
    let keys = format!("handoff = 'proxy'\nupstream = '{upstream}'\n{keys}");
    project.declare(command, &web, &keys);
    project.start();
    web
}

/// The test server on a TCP upstream, as zso's own child.
fn relayed(switches: &str, keys: &str) -> (Project, Address) {
    let project = Project::new();
    let upstream = project.address();
    let command = format!("test-server --bind {upstream} {switches}");
    let web = relaying(&project, &command, &upstream, keys);
    (project, web)
}

/// A client of a relay whose upstream is the test itself, and that upstream's end of it.
fn both_ends(project: &Project, upstream: &Address) -> (Connection, Connection) {
    let address = match upstream {
        Address::Tcp(address) => (*address).into(),
        Address::Unix(path) => SockAddr::unix(path).unwrap(),
    };
    let listener = Socket::new(address.domain(), Type::STREAM, None).unwrap();
    listener.set_reuse_address(true).unwrap();
    listener.bind(&address).unwrap();
    listener.listen(16).unwrap();
    listener.set_read_timeout(Some(DEADLINE)).unwrap();
    if let Address::Unix(path) = upstream {
        chown(path, Some(project.uid()), None).unwrap();
    }

    let mut client = relaying(project, "sleep 1000", upstream, "").connect();
    client.say("!");
    // zso's probes send nothing.
    let server = wait_for("the relayed client", || {
        let mut accepted = Connection::over(listener.accept().unwrap().0);
        matches!(accepted.socket.read(&mut [0]), Ok(1)).then_some(accepted)
    });
    (client, server)
}

#[test]
fn the_waking_client_is_relayed_to_a_tcp_or_unix_upstream_and_the_app_sleeps_when_idle() {
    for (project, upstream) in Project::of_each_transport() {
        let command = format!("sleep 0.3; exec test-server --unlink --bind {upstream}");
        let web = relaying(&project, &command, &upstream, "idleTimeout = 0.3");
        let mut client = web.connect();
        let facts = client.get_and_keep_alive("/").facts();
        assert_eq!(facts.env.get("LISTEN_FDS"), None);
        holds_for(0.7, "the app runs", || processes::is_alive(facts.pid));
        drop(client);

        let app = project.wait_for_state("web", "asleep");
        assert_eq!(app.last_stop.as_deref(), Some("idle"));
        assert_eq!((app.connections, app.last_error), (1, None));
        project.assert_only_the_supervisor_runs();
        assert_ne!(web.get("/").pid(), facts.pid);
    }
}

#[test]
fn a_client_that_has_closed_its_side_still_gets_the_answer() {
    for (project, upstream) in Project::of_each_transport() {
        let (mut client, mut server) = both_ends(&project, &upstream);
        client.say("question");
        client.half_close();
        assert_eq!(server.rest(), "question");
        server.say("answer");
        drop(server);
        assert_eq!(client.rest(), "answer");
        project.wait_for_app("web", |app| app.open == 0);
    }
}

#[test]
fn an_upstream_that_has_closed_its_side_still_hears_the_client() {
    for (project, upstream) in Project::of_each_transport() {
        let (mut client, mut server) = both_ends(&project, &upstream);
        server.say("that is all");
        server.half_close();
        assert_eq!(client.rest(), "that is all");
        client.say("thanks");
        drop(client);
        assert_eq!(server.rest(), "thanks");
        project.wait_for_app("web", |app| app.open == 0);
    }
}

#[test]
fn a_client_that_does_not_read_holds_back_the_upstream_and_not_zso() {
    const MOST: usize = 256 << 20;
    let project = Project::new();
    let (mut client, server) = both_ends(&project, &project.address());
    let patience = Duration::from_millis(300);
    server.socket.set_write_timeout(Some(patience)).unwrap();
    let mut sent = 0;
    while let Ok(length) = server.socket.send(&[b'x'; 65536]) {
        sent += length;
        assert!(sent < MOST, "the relay takes in whatever it is sent");
    }
    assert_eq!(project.app("web").open, 1);
    drop(server);
    assert_eq!(client.rest().len(), sent);
}

#[test]
fn clients_past_max_connections_wait_for_a_place() {
    let (project, web) = relayed("", "maxConnections = 1");
    let mut first = web.connect();
    first.get_and_keep_alive("/");
    let second = web.send("/");
    holds_for(0.5, "the second client waits", || second.is_silent());
    let app = project.app("web");
    assert_eq!((app.open, app.queued), (1, 1));
    drop(first);
    second.reply().served();
}

#[test]
fn recycles_lose_no_client() {
    let (project, web) = relayed("", "maxRequests = 20");
    let tally = Load::new(4, 400).against(&web).finish();
    assert!(tally.spread()[0] >= 20, "{tally:?}");
    assert_eq!(project.app("web").last_error, None);
}

#[test]
fn stop_lets_a_relayed_request_finish() {
    let (project, web) = relayed("", "");
    project.drain_a_request(&web, "stop", 0.5);
    project.assert_no_process();
}

#[test]
fn an_upstream_that_never_listens_is_a_failed_start() {
    let project = Project::new();
    let upstream = project.address();
    let keys = "startTimeout = 0.3\nbreaker.failures = 1";
    let web = relaying(&project, "sleep 1000", &upstream, keys);
    web.send("/").reply().assert_fallback();
    let error = project.app("web").last_error.unwrap();
    assert!(error.contains(&upstream.to_string()), "{error}");
}

/// As with a container engine, `command` and `stopCommand` only ask, and exit. The test plays
/// the engine, so the server is no descendant of zso.
#[test]
fn stop_command_ends_a_server_outside_zsos_tree() {
    let project = Project::new();
    let upstream = project.address();
    let keys = "stopCommand = 'rm wanted; while test -e up; do sleep 0.02; done'\n\
                idleTimeout = 0.3";
    let web = relaying(&project, "touch wanted", &upstream, keys);
    let wanted = project.dir().join("wanted");
    let mut client = web.send("/");
    for round in 1..=2 {
        wait_until("the start command", || wanted.exists());
        holds_for(0.3, "the client waits", || client.is_silent());
        let up = project.write("up", "");
        let server = project.spawn(&format!("test-server --bind {upstream}"));
        assert_eq!(client.reply().served().pid(), server.pid());

        wait_until("the stop command", || !wanted.exists());
        client = web.send("/");
        holds_for(0.3, "the next start waits", || !wanted.exists());
        assert!(project.events("SIGTERM").is_empty());
        let app = project.app("web");
        assert_eq!((app.starts, app.last_error), (round, None));
        drop(server);
        fs::remove_file(up).unwrap();
    }
    wait_until("the start command", || wanted.exists());
    let _server = project.spawn(&format!("test-server --bind {upstream}"));
    client.reply().served();
    project.zso("stop").succeeds();
    assert!(!wanted.exists(), "zso stop did not run the stop command");
}

#[test]
fn a_start_command_that_fails_is_a_failed_start_with_its_words_in_the_log() {
    let project = Project::new();
    let keys = "stopCommand = 'true'\nbreaker.failures = 1";
    let command = "echo no such image >&2; exit 1";
    let web = relaying(&project, command, &project.address(), keys);
    web.send("/").reply().assert_fallback();
    project.wait_for_log("web", &["no such image"]);
}

#[test]
fn an_outside_server_that_died_is_started_again_for_the_next_client() {
    let project = Project::new();
    let upstream = project.address();
    let web = relaying(&project, "true", &upstream, "stopCommand = 'true'");
    for round in 1..=2 {
        let client = web.send("/");
        project.wait_for_app("web", |app| app.starts == round);
        let server = project.spawn(&format!("test-server --bind {upstream}"));
        assert_eq!(client.reply().served().pid(), server.pid());
    }
}

#[test]
fn a_client_that_keeps_its_end_after_the_server_has_closed_keeps_nothing_awake() {
    for (project, upstream) in Project::of_each_transport() {
        let command = format!("test-server --unlink --bind {upstream}");
        let web = relaying(&project, &command, &upstream, "idleTimeout = 0.3");
        let supervisor = project.supervisor();
        web.get("/");
        project.wait_for_state("web", "asleep");
        let before = processes::descriptor_count(supervisor);

        let mut client = web.send("/");
        assert!(client.rest().starts_with("HTTP/1.1 200"));
        let app = project.wait_for_state("web", "asleep");
        assert_eq!((app.open, app.last_error), (0, None));
        wait_until("the relay's descriptors to be closed", || {
            processes::descriptor_count(supervisor) <= before
        });
    }
}
