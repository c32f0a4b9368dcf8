//! The app sees each client's own address, also if the client was queued on the other lane.

use nix::sys::signal::Signal;

use crate::lanes::{queue_on_the_other_lane, steer_with_a_request_queued};
use crate::rig::{Address, Connection, Project, holds_for, processes, serve, wait_until};

const REQUEST: &str = "GET / HTTP/1.0\r\n\r\n";
const UNMOVABLE: &str = "cannot move it to its waiting clients";

/// A started project for each handoff in which the app accepts, on TCP and on a Unix socket. SERVER
/// in `command` stands for the test server.
fn each_handoff(command: &str, keys: &str) -> impl Iterator<Item = (Project, Address)> {
    let handoffs = [
        ("auto", "--bind ADDRESS"),
        ("fds", "--inherit"),
        ("stdin", "--stdin"),
    ];
    handoffs.into_iter().flat_map(move |(handoff, switch)| {
        Project::of_each_transport().inspect(move |(project, web)| {
            let server = format!("test-server {switch}").replace("ADDRESS", &web.to_string());
            let keys = format!("handoff = '{handoff}'\n{keys}");
            project.declare(&command.replace("SERVER", &server), web, &keys);
            project.start();
            println!("{handoff} on {web}");
        })
    })
}

#[test]
fn clients_that_came_before_ready_are_accepted_by_the_app_itself() {
    for (project, web) in each_handoff("SERVER --loading", "ready.notify = true") {
        let early = [(); 3].map(|()| web.send("/"));
        let pid = project.wait_for_event("start");
        project.open_gate();
        for client in early {
            assert_eq!(client.reply_from_the_app_itself().pid(), pid);
        }
        assert_eq!(web.send("/").reply_from_the_app_itself().pid(), pid);
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn early_clients_of_both_families_keep_their_addresses_on_a_dual_stack_socket() {
    let project = Project::new();
    let web = project.address();
    project.declare(
        "test-server --loading",
        &web.on("::"),
        "ready.notify = true",
    );
    project.start();
    let early = [web.send("/"), web.on("::1").send("/")];
    project.open_gate();
    for client in early {
        let (own, seen) = (client.local_address(), client.reply().facts().peer.unwrap());
        assert_eq!(
            (seen.ip().to_canonical(), seen.port()),
            (own.ip(), own.port())
        );
    }
}

#[test]
fn every_worker_that_holds_the_listener_is_moved() {
    let (project, web) = serve("test-server --workers 3 --loading", "ready.notify = true");
    let early = [(); 20].map(|()| web.send("/"));
    wait_until("the workers", || project.events("start").len() == 4);
    project.open_gate();
    for client in early {
        client.reply_from_the_app_itself();
    }
}

/// Under `TCP_DEFER_ACCEPT` a handshake ends only with the first byte, on the lane where it began.
fn straggle(project: &Project, web: &Address) -> Connection {
    web.get("/");
    let mut straggler = web.connect_from("127.0.0.2");
    project.zso("restart web").succeeds();
    straggler.say(REQUEST);
    straggler
}

#[test]
fn a_straggler_is_accepted_by_the_next_instance_itself() {
    let projects = each_handoff("SERVER --defer-accept", "");
    for (project, web) in projects.filter(|(_, web)| matches!(web, Address::Tcp(_))) {
        let pid = straggle(&project, &web).reply_from_the_app_itself().pid();
        assert_eq!(web.send("/").reply_from_the_app_itself().pid(), pid);
        let app = project.app("web");
        assert_eq!((app.starts, app.last_error), (2, None));
    }
}

/// A process that outlives the server until the gate `end` opens, so that a crash takes its time.
const WITH_A_SLOW_END: &str =
    "(trap '' TERM; until [ -e ../end ]; do sleep 0.02; done) & exec SERVER --stallable";

/// Returns clients that are queued on both lanes, behind an instance that has yet to end.
#[track_caller]
fn crash_with_clients_queued(project: &Project, web: &Address) -> Vec<Connection> {
    let old = web.get("/").pid();
    project.stall();
    let first = web.send("/");
    let mut clients = queue_on_the_other_lane(web, || processes::signal(old, Signal::SIGKILL));
    clients.push(first);
    project.end_stall();
    clients
}

#[test]
fn after_a_crash_one_instance_accepts_the_clients_of_both_lanes() {
    for (project, web) in each_handoff(WITH_A_SLOW_END, "") {
        let clients = crash_with_clients_queued(&project, &web);
        project.open("end");
        for client in clients {
            client.reply_from_the_app_itself();
        }
        web.send("/").reply_from_the_app_itself();
        assert_eq!(project.app("web").starts, 2);
    }
}

#[test]
fn after_a_crash_the_clients_of_both_lanes_wait_for_ready_and_keep_their_addresses() {
    let command = format!("{WITH_A_SLOW_END} --loading");
    for (project, web) in each_handoff(&command, "ready.notify = true") {
        project.open_gate();
        let clients = crash_with_clients_queued(&project, &web);
        project.close_gate();
        project.open("end");
        project.wait_for_app("web", |app| app.starts == 2);
        holds_for(0.3, "they wait", || clients.iter().all(|c| c.is_silent()));
        project.open_gate();
        for client in clients {
            client.reply_from_the_app_itself();
        }
        assert_eq!(project.events("too early"), [0; 0]);
    }
}

#[test]
fn an_app_that_cannot_be_moved_has_its_early_local_clients_relayed() {
    let (project, web) = serve("test-server --seccomp --loading", "ready.notify = true");
    let early = web.send("/");
    let pid = project.wait_for_event("start");
    project.open_gate();
    assert_eq!(early.reply().served().pid(), pid);
    project.wait_for_log("web", &[UNMOVABLE, "seccomp"]);
    assert_eq!(web.send("/").reply_from_the_app_itself().pid(), pid);
}

#[test]
fn a_straggler_of_an_app_that_cannot_be_moved_gets_an_instance_of_its_own() {
    let (project, web) = serve("test-server --seccomp --defer-accept", "");
    straggle(&project, &web).reply_from_the_app_itself();
    web.send("/").reply_from_the_app_itself();
    project.wait_for_log("web", &[UNMOVABLE, "seccomp"]);
    assert_ne!(project.app("web").last_stop.as_deref(), Some("crashed"));
}

#[test]
fn a_drain_that_cannot_be_called_off_loses_nobody() {
    let (project, web) = serve("test-server --seccomp --stallable", "");
    let (request, others, restart) = steer_with_a_request_queued(&project, &web, "/hold");
    let old = project.wait_for_event("start");
    project.end_stall();
    project.wait_for_log("web", &[UNMOVABLE, "seccomp"]);
    project.open_gate();
    assert_eq!(request.reply().served().pid(), old);
    for client in others {
        client.reply_from_the_app_itself();
    }
    restart.wait().succeeds();
}
