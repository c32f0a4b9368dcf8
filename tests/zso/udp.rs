//! UDP under each handoff that passes the socket. No datagram is sent twice, and none may be lost.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use crate::rig::{Address, Project, holds_for, processes};

/// An app on a UDP port for each handoff in turn, started.
fn each_handoff(switches: &str, keys: &str) -> impl Iterator<Item = (Project, Address)> {
    let handoffs = [("auto", ""), ("fds", "--inherit"), ("stdin", "--stdin")];
    handoffs.into_iter().map(move |(handoff, way)| {
        let project = Project::new();
        let web = project.address();
        project.configure(format!(
            "[apps.web]\ncommand = 'test-server --udp {way} {switches}'\n\
             listen = 'udp:{web}'\nhandoff = '{handoff}'\n{keys}"
        ));
        project.start();
        (project, web)
    })
}

#[test]
fn a_datagram_wakes_the_app_and_is_answered_again_after_an_idle_stop() {
    for (project, web) in each_handoff("", "idleTimeout = 0.3") {
        project.assert_only_the_supervisor_runs();
        let client = web.udp();
        let first = client.ask("one");
        let app = project.wait_for_state("web", "asleep");
        assert_eq!(app.last_stop.as_deref(), Some("idle"));
        assert_eq!(app.listen, [format!("udp:{web}")]);
        project.assert_only_the_supervisor_runs();

        assert_ne!(client.ask("two"), first);
        let app = project.wait_for_state("web", "asleep");
        assert_eq!((app.starts, app.connections, app.last_error), (2, 2, None));
    }
}

#[test]
fn datagrams_keep_the_app_awake() {
    for (_project, web) in each_handoff("", "idleTimeout = 1") {
        let client = web.udp();
        let pid = client.ask("first");
        holds_for(1.5, "one instance answers", || client.ask("more") == pid);
    }
}

#[test]
fn datagrams_that_come_during_a_slow_start_are_answered_in_order() {
    for (project, web) in each_handoff("--gated", "") {
        let client = web.udp();
        (0..50).for_each(|number| client.send(&number.to_string()));
        project.wait_for_event("start");
        assert_eq!(project.app("web").state, "starting");
        project.open_gate();
        for number in 0..50 {
            assert_eq!(client.receive().1, number.to_string());
        }
        assert_eq!(project.wait_for_state("web", "running").starts, 1);
    }
}

#[test]
fn max_requests_counts_datagrams_and_no_recycle_loses_one() {
    for (project, web) in each_handoff("", "maxRequests = 10") {
        let client = web.udp();
        let mut pids = Vec::new();
        let mut instances = 0;
        while instances < 4 {
            assert!(pids.len() < 10_000, "a steady client holds off recycles");
            pids.push(client.ask(&pids.len().to_string()));
            instances += usize::from(pids.iter().nth_back(1) != pids.last());
            sleep(Duration::from_millis(2));
        }
        let served: Vec<_> = pids.chunk_by(u32::eq).map(<[u32]>::len).collect();
        assert!(served[..3].iter().all(|&count| count >= 10), "{served:?}");
        let app = project.app("web");
        assert_eq!(app.last_stop.as_deref(), Some("maxRequests"));
        assert_eq!(app.last_error, None);
    }
}

#[test]
fn queued_datagrams_restart_an_app_that_exited() {
    for (project, web) in each_handoff("--exit-after 1", "") {
        let client = web.udp();
        (0..6).for_each(|number| client.send(&number.to_string()));
        let (pids, texts): (BTreeSet<_>, String) = (0..6).map(|_| client.receive()).unzip();
        assert_eq!((pids.len(), &*texts), (6, "012345"));
        assert_eq!(project.app("web").breaker, "closed");
    }
}

/// For an app `web` whose `idleTimeout` is well below a second.
#[track_caller]
pub fn assert_a_transfer_keeps_it_awake(project: &Project, web: &Address) {
    let client = web.udp();
    client.send("transfer");
    let (child, _) = client.receive();
    holds_for(1.0, "the transfer runs", || processes::is_alive(child));
    project.open_gate();
    assert_eq!(client.receive(), (child, "done".to_owned()));
    assert_eq!(project.wait_for_state("web", "asleep").last_error, None);
}

#[test]
fn a_transfer_that_a_child_runs_on_its_own_socket_keeps_the_app_awake() {
    for (project, web) in each_handoff("", "idleTimeout = 0.3") {
        assert_a_transfer_keeps_it_awake(&project, &web);
    }
}

#[test]
fn stop_answers_the_queued_datagrams_and_frees_the_port() {
    for (project, web) in each_handoff("--gated", "") {
        let client = web.udp();
        client.send("queued");
        project.wait_for_event("start");
        let mut stop = project.spawn("zso stop");
        holds_for(0.2, "the stop waits", || stop.is_running());
        project.open_gate();
        assert_eq!(client.receive().1, "queued");
        stop.wait().succeeds();
        UdpSocket::bind(web.to_string()).expect("the port is still taken");
    }
}

#[test]
fn one_app_may_have_the_same_port_on_tcp_and_udp() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --udp & exec test-server'\n\
         listen = ['{web}', 'udp:{web}']"
    ));
    project.start();
    assert_ne!(web.udp().ask("hello"), web.get("/").pid());
    assert_eq!(project.app("web").starts, 1);
}

#[test]
fn a_datagram_for_a_broken_app_causes_no_storm_and_service_returns() {
    let project = Project::new();
    let web = project.address();
    project.configure(format!(
        "[apps.web]\ncommand = 'test -e mended && exec test-server --udp'\n\
         listen = 'udp:{web}'\nbreaker.cooldown = 0.5"
    ));
    project.start();
    web.udp().send("doomed");
    let starts = project.wait_for_state("web", "failing").starts;
    holds_for(1.0, "few starts", || project.app("web").starts < starts + 5);

    project.write("mended", "");
    project.zso("restart web").succeeds();
    web.udp().ask("hello");
}
