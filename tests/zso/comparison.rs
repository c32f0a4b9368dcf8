//! A server that reports what it can observe is run alone and under zso. They differ in just the
//! ways that the manual lists.

use std::collections::{BTreeMap, BTreeSet};
use std::net::UdpSocket;

use nix::pty::openpty;

use crate::rig::{Address, DEADLINE, Project, Running};

const MANUAL: &str = include_str!("../../docs/handoffs.md");

/// Words from each row of the manual's table, and the facts that it excuses. `*` ends a prefix.
const ROWS: &[(&str, &[&str])] = &[
    ("before the app has bound", &["early connection *"]),
    (
        "keep-alive",
        &[
            "untuned listener SO_KEEPALIVE",
            "untuned listener TCP_KEEP*",
            "untuned connection SO_KEEPALIVE",
            "untuned connection TCP_KEEP*",
        ],
    ),
    (
        "`SO_REUSEADDR`",
        &[
            "listener SO_REUSE*",
            "connection SO_REUSE*",
            "connection IPV6_V6ONLY",
        ],
    ),
    ("`O_ASYNC`", &["listener O_ASYNC", "bound socket listens"]),
    ("second `bind`", &["second socket bind"]),
    ("Unix path", &["path unlink before bind", "path mode"]),
    (
        "one more descriptor",
        &["process descriptors", "listener descriptor"],
    ),
    (
        "terminal",
        &["stdin is a terminal", "process leads a session"],
    ),
    (
        "`no_new_privs`",
        &["process NoNewPrivs", "process Seccomp_filters"],
    ),
    ("`RLIMIT_LOCKS`", &["limit Max file locks"]),
];

type Facts = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Transport {
    Tcp(&'static str),
    Udp(&'static str),
    Unix,
}

fn ask(transport: Transport, web: &Address) -> Facts {
    let Transport::Udp(ip) = transport else {
        let mut client = web.connect();
        let own = client.socket.local_addr().unwrap().as_socket();
        client.say(&format!("{own:?}"));
        return serde_json::from_str(&client.rest()).unwrap();
    };
    let (client, mut reply) = (UdpSocket::bind((ip, 0)).unwrap(), vec![0; 65_000]);
    client.set_read_timeout(Some(DEADLINE)).unwrap();
    let own = format!("{:?}", client.local_addr().ok());
    client.send_to(own.as_bytes(), web.to_string()).unwrap();
    let length = client.recv(&mut reply).expect("a datagram was lost");
    serde_json::from_slice(&reply[..length]).unwrap()
}

/// The rows that the differences need, as they apply with the words of `context`.
fn compare(alone: &Facts, under_zso: &Facts, context: &[&str], what: &str) -> Vec<&'static str> {
    assert!(alone.keys().eq(under_zso.keys()));
    let (mut rows, mut unlisted) = (Vec::new(), Vec::new());
    for (name, value) in alone.iter().filter(|it| under_zso[it.0] != *it.1) {
        let excuses = |pattern: &&str| {
            let pattern = (context.iter())
                .find_map(|word| pattern.strip_prefix(word))
                .map_or(*pattern, str::trim_start);
            (pattern.strip_suffix('*')).map_or(name == pattern, |start| name.starts_with(start))
        };
        match ROWS.iter().rfind(|row| row.1.iter().any(excuses)) {
            Some(row) => rows.push(row.0),
            None => unlisted.push(format!("{name}: {value} alone, {}", under_zso[name])),
        }
    }
    assert!(unlisted.is_empty(), "{what} {context:?}: {unlisted:#?}");
    rows
}

fn rows_needed(transport: Transport) -> Vec<&'static str> {
    let project = Project::new();
    let (web, scheme, switch) = match transport {
        Transport::Tcp(ip) => (project.address().on(ip), "", ""),
        Transport::Udp(ip) => (project.address().on(ip), "udp:", "--udp"),
        Transport::Unix => (project.unix_address("web.sock"), "", ""),
    };
    let plain = format!("test-server --report {switch} --bind {web}");
    let tuned = format!("{plain} --tune");
    let [plain_alone, tuned_alone] = [&plain, &tuned].map(|command| {
        let terminal = openpty(None, None).unwrap();
        // The tests may be a shell's background job, which ignores INT and QUIT.
        let mut alone = project.command(&format!("env --default-signal {command}"));
        let server = Running::with_input(&mut alone, terminal.slave);
        server.wait_for_output("listening");
        let facts = ask(transport, &web);
        drop(server);
        let _ = std::fs::remove_file(project.dir().join("web.sock"));
        facts
    });

    // With `ready`, the first client waits on the other lane, and the instance is moved there.
    let moved = match transport {
        Transport::Udp(_) => "",
        Transport::Tcp(_) | Transport::Unix => "ready.log = 'listening'",
    };
    let runs = [
        (&tuned, "", &tuned_alone, "tuned"),
        (&plain, "", &plain_alone, "untuned"),
        (&tuned, moved, &tuned_alone, "tuned"),
        (&plain, moved, &plain_alone, "untuned"),
        (&plain, "", &plain_alone, "untuned"),
    ];
    let mut rows = Vec::new();
    for (round, (command, keys, alone, tuning)) in runs.into_iter().enumerate() {
        project.configure(format!(
            "[apps.web]\ncommand = '{command}'\nlisten = '{scheme}{web}'\n{keys}"
        ));
        project
            .zso(if round == 0 { "start" } else { "reload" })
            .succeeds();
        let what = format!("{transport:?}, round {round}");
        rows.extend(compare(
            alone,
            &ask(transport, &web),
            &[tuning, "early"],
            &what,
        ));
        rows.extend(compare(alone, &ask(transport, &web), &[tuning], &what));
        project.zso("sleep web").succeeds();
    }
    rows
}

#[test]
fn a_server_differs_from_one_that_runs_alone_in_just_the_ways_that_the_manual_lists() {
    let mut transports = vec![Transport::Unix];
    for ip in ["127.0.0.1", "::1"] {
        transports.extend([Transport::Tcp(ip), Transport::Udp(ip)]);
    }
    let needed: BTreeSet<_> = transports.into_iter().flat_map(rows_needed).collect();
    assert_eq!(needed, ROWS.iter().map(|row| row.0).collect());

    let section = MANUAL.split("## What differs from running alone").nth(1);
    let lines = section
        .unwrap()
        .lines()
        .skip_while(|it| !it.starts_with("|-"));
    let table: Vec<_> = lines.skip(1).take_while(|it| it.starts_with('|')).collect();
    assert_eq!(table.len(), ROWS.len());
    for (line, (words, _)) in table.iter().zip(ROWS) {
        assert!(line.contains(words), "{words:?} is missing from {line}");
    }
}
