//! What is no client wakes nothing and keeps nothing awake, and what only looks like it is served.

use std::net::SocketAddr;

use nix::sys::socket::setsockopt;
use nix::{setsockopt_impl, sockopt_impl};
use socket2::{Domain, Socket, Type};

use crate::lanes::{ESTABLISHED, SYN_RECEIVED, tcp_sockets};
use crate::rig::{Address, Project, holds_for, serve, wait_until};

/// ADDRESS stands for the app's own.
fn on_each_transport(switches: &str, keys: &str) -> impl Iterator<Item = (Project, Address)> {
    Project::of_each_transport().inspect(move |(project, web)| {
        let fill = |text: &str| text.replace("ADDRESS", &web.to_string());
        let command = format!("test-server --inherit {switches}");
        project.declare(&fill(&command), web, &fill(keys));
        project.start();
    })
}

#[track_caller]
fn assert_falls_asleep_for_good(project: &Project) {
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
    holds_for(0.5, "it sleeps", || project.app("web").state == "asleep");
    let app = project.app("web");
    assert_eq!((app.starts, app.queued, app.last_error), (1, 0, None));
}

#[test]
fn an_app_that_is_connected_to_itself_falls_asleep() {
    for (project, web) in on_each_transport("--connect ADDRESS", "idleTimeout = 0.5") {
        web.get("/");
        project.wait_for_event("answered");
        assert_falls_asleep_for_good(&project);
    }
}

#[test]
fn a_connection_to_itself_neither_holds_a_restart_nor_counts_as_cut() {
    for (project, web) in on_each_transport("--connect ADDRESS", "drainTimeout = 600") {
        web.get("/");
        project.wait_for_event("answered");
        project.zso("restart web").succeeds();
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn an_app_that_connects_to_itself_as_it_stops_does_not_wake_itself() {
    for (project, web) in on_each_transport("--connect-on-signal ADDRESS", "idleTimeout = 0.2") {
        let pid = web.get("/").pid();
        assert_falls_asleep_for_good(&project);
        assert_ne!(web.get("/").pid(), pid);
    }
}

#[test]
fn a_busy_command_that_asks_the_app_is_no_client() {
    let keys = "idleTimeout = 0.3\nbusy = 'test-server --ask ADDRESS && test -e job'";
    for (project, web) in on_each_transport("", keys) {
        let job = project.write("job", "");
        web.get("/");
        project.wait_for_event("answered");
        std::fs::remove_file(job).unwrap();
        assert_falls_asleep_for_good(&project);
    }
}

#[test]
fn a_health_command_that_asks_the_app_is_no_client() {
    let keys = "idleTimeout = 1\nmaxRequests = 3\n\
                health = { command = 'test-server --ask ADDRESS', interval = 0.1, lease = 10 }";
    for (project, web) in on_each_transport("", keys) {
        web.get("/");
        project.wait_for_event("answered");
        assert_falls_asleep_for_good(&project);
        assert_eq!(project.app("web").connections, 1);
    }
}

sockopt_impl!(
    IpMinTtl,
    SetOnly,
    libc::IPPROTO_IP,
    libc::IP_MINTTL,
    libc::c_int
);

/// A client that never hears the server's SYN-ACK, whose TTL is below the least that it takes.
fn begin_a_handshake(web: &Address) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    setsockopt(&socket, IpMinTtl, &255).unwrap();
    socket.set_nonblocking(true).unwrap();
    let address: SocketAddr = web.to_string().parse().unwrap();
    let error = socket.connect(&address.into()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS));
    wait_until("the SYN", || !tcp_sockets(web, SYN_RECEIVED).is_empty());
    socket
}

#[test]
fn a_syn_alone_wakes_nothing_and_keeps_nothing_awake() {
    let (project, web) = serve("test-server", "idleTimeout = 0.3");
    let _half_open = begin_a_handshake(&web);
    holds_for(0.3, "it sleeps", || project.app("web").starts == 0);
    web.get("/");
    assert_falls_asleep_for_good(&project);
    assert!(!tcp_sockets(&web, SYN_RECEIVED).is_empty());
}

#[test]
fn the_kernel_will_probe_a_silent_peer_within_two_minutes() {
    let (_project, web) = serve("test-server", "");
    let mut client = web.connect();
    client.get_and_keep_alive("/");
    wait_until("a keep-alive timer", || {
        let sockets = tcp_sockets(&web, ESTABLISHED);
        (sockets.iter()).any(|socket| socket.next_probe.is_some_and(|time| time <= 12_000))
    });
}

/// Runs `come` after the old instance's signal and before its exit.
fn while_the_app_stops<T>(come: impl Fn(&Address) -> T, check: impl Fn(&Project, T)) {
    for (project, web) in on_each_transport("--on-signal linger", "") {
        web.get("/");
        let sleep = project.spawn("zso sleep web");
        project.wait_for_event("SIGTERM");
        let client = come(&web);
        project.open_gate();
        check(&project, client);
        sleep.wait().succeeds();
    }
}

#[test]
fn a_client_that_half_closes_while_the_app_stops_is_answered() {
    let come = |web: &Address| {
        let client = web.send("/");
        client.half_close();
        client
    };
    while_the_app_stops(come, |_, client| drop(client.reply_from_the_app_itself()));
}

/// As `nc HOST daytime </dev/null` does.
#[test]
fn a_client_that_half_closes_with_nothing_said_still_wakes_the_app() {
    let come = |web: &Address| {
        let client = web.connect();
        client.half_close();
        client
    };
    while_the_app_stops(come, |project, mut client| {
        assert_eq!(client.rest(), "");
        assert_eq!(project.events("start").len(), 2);
    });
}

#[test]
fn a_client_that_sends_and_closes_while_the_app_stops_is_heard() {
    let come = |web: &Address| drop(web.send("/say/farewell"));
    while_the_app_stops(come, |project, ()| {
        project.wait_for_log("web", &["out farewell"]);
    });
}
