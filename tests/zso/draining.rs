//! Without `graceful`, an open connection is work: zso waits for it, and new clients do not.

use std::fs;
use std::io::Read;
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::lanes::steer_with_a_request_queued;
use crate::rig::{
    Address, Connection, Project, Running, declare, holds_for, processes, serve, wait_until,
};

const SERVER: &str = "test-server --inherit";

fn on_each_transport(command: &str, keys: &str) -> impl Iterator<Item = (Project, Address)> {
    Project::of_each_transport().inspect(move |(project, web)| {
        project.declare(command, web, keys);
        project.start();
    })
}

/// For longer than an attempt to drain lasts. A client that had to wait would never be answered.
#[track_caller]
fn assert_serves_everyone(project: &Project, web: &Address, old: u32) {
    holds_for(1.2, "the old instance answers", || {
        web.send("/").reply_from_the_app_itself().pid() == old
    });
    assert_eq!(project.events("SIGTERM"), [0; 0]);
}

#[track_caller]
fn assert_waits_for_a_request_and_serves_meanwhile(order: impl Fn(&Project, &Address) -> Running) {
    for (project, web) in on_each_transport(SERVER, "") {
        let request = project.request_in_flight(&web);
        let old = project.wait_for_event("start");
        let command = order(&project, &web);
        project.wait_for_state("web", "draining");
        assert_serves_everyone(&project, &web, old);

        project.open_gate();
        assert_eq!(request.reply().served().pid(), old);
        command.wait().succeeds();
        // `zso reload` does not wait for the instance of a new command.
        wait_until("the old instance to end", || !processes::is_alive(old));
        assert_ne!(web.get("/").pid(), old);
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn the_old_instance_serves_while_a_restart_waits() {
    assert_waits_for_a_request_and_serves_meanwhile(|project, _| project.spawn("zso restart web"));
}

#[test]
fn the_old_instance_serves_while_a_sleep_waits() {
    assert_waits_for_a_request_and_serves_meanwhile(|project, _| project.spawn("zso sleep web"));
}

#[test]
fn the_old_instance_serves_while_a_reload_of_the_command_waits() {
    assert_waits_for_a_request_and_serves_meanwhile(|project, web| {
        project.declare(&format!("{SERVER} v2"), web, "");
        project.spawn("zso reload")
    });
}

#[test]
fn the_old_instance_serves_while_a_reload_of_the_handoff_waits() {
    for (command, handoff) in [(SERVER, "fds"), ("test-server --one-client", "connection")] {
        assert_waits_for_a_request_and_serves_meanwhile(|project, web| {
            project.declare(command, web, &format!("handoff = '{handoff}'"));
            project.spawn("zso reload")
        });
    }
}

#[test]
fn the_old_instance_serves_while_a_recycle_waits() {
    for limit in ["maxRequests = 2", "maxAge = 0.5"] {
        for (project, web) in on_each_transport(SERVER, limit) {
            let request = project.request_in_flight(&web);
            let old = project.wait_for_event("start");
            assert_serves_everyone(&project, &web, old);
            assert_eq!(project.app("web").state, "running");
            project.open_gate();
            request.reply().served();
            assert_eq!(project.wait_for_event("SIGTERM"), old);
            assert_eq!(project.wait_for_state("web", "asleep").last_error, None);
        }
    }
}

#[test]
fn no_client_waits_behind_a_stream_or_an_idle_connection() {
    let kinds: [fn(&Address) -> Connection; 2] = [
        |web| web.send("/?stream"),
        |web| {
            let mut idle = web.connect();
            idle.get_and_keep_alive("/");
            idle
        },
    ];
    for kind in kinds {
        for (project, web) in on_each_transport(SERVER, "") {
            let long = kind(&web);
            let old = web.get("/").pid();
            let restart = project.spawn("zso restart web");
            project.wait_for_state("web", "draining");
            assert_serves_everyone(&project, &web, old);
            drop(long);
            restart.wait().succeeds();
            assert!(!processes::is_alive(old));
        }
    }
}

#[test]
fn a_connection_on_which_no_byte_has_moved_is_given_up_long_before_drain_timeout() {
    let (project, web) = serve(SERVER, "drainTimeout = 600");
    let silent = web.connect();
    web.get("/");
    let restart = project.zso("restart web").succeeds();
    restart.says(&["cut 1 connection", "silent"]);
    silent.assert_dropped();
}

#[test]
fn a_reply_that_has_begun_and_pauses_holds_a_restart_and_a_stop() {
    let drains = ["restart web", "stop"].map(|order| {
        let (project, web) = serve(SERVER, "");
        let request = project.request_held(&web, "/?pause=gate");
        (project.spawn(&format!("zso {order}")), request, project)
    });
    holds_for(6.5, "no signal comes", || {
        (drains.iter()).all(|(.., project)| project.events("SIGTERM").is_empty())
    });
    for (command, request, project) in drains {
        project.open_gate();
        request.reply().served();
        let output = command.wait().succeeds().output();
        assert!(!output.contains("cut 1"), "{output}");
    }
}

/// Whoever sent TERM may soon send KILL.
#[test]
fn under_term_an_idle_connection_is_given_up_after_5_s() {
    let (project, web) = declare(SERVER, "drainTimeout = 600");
    let supervisor = project.run("");
    let (mut idle, began) = (web.connect(), Instant::now());
    idle.get_and_keep_alive("/");
    supervisor.signal(Signal::SIGTERM);
    project.wait_for_event("SIGTERM");
    let silence = began.elapsed().as_secs_f64();
    assert!((4.9..10.0).contains(&silence), "after {silence} s");
    supervisor.wait().succeeds().says(&["cut 1 connection"]);
}

/// Returns a long request and the restart, once the old instance has served the other lane.
#[track_caller]
fn call_off_a_drain(project: &Project, web: &Address, target: &str) -> (Connection, Running) {
    let (long, others, restart) = steer_with_a_request_queued(project, web, target);
    let old = project.wait_for_event("start");
    project.end_stall();
    for client in others {
        assert_eq!(client.reply_from_the_app_itself().pid(), old);
    }
    assert_serves_everyone(project, web, old);
    (long, restart)
}

#[test]
fn a_drain_that_does_not_end_at_once_is_called_off_and_its_hooks_run_once() {
    let hooks = ["ready", "draining", "stopped"]
        .map(|hook| format!("hooks.{hook} = 'echo $ZSO_EVENT >> hooks.log'\n"));
    for (project, web) in on_each_transport(&format!("{SERVER} --stallable"), &hooks.concat()) {
        let (request, restart) = call_off_a_drain(&project, &web, "/hold");
        project.open_gate();
        request.reply().served();
        restart.wait().succeeds();
        let calls = || fs::read_to_string(project.dir().join("hooks.log")).unwrap();
        wait_until("the last hook", || calls().lines().count() >= 4);
        assert_eq!(calls(), "ready\ndraining\nstopped\nready\n");
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn all_bytes_of_a_blocking_write_arrive_though_the_drain_is_called_off() {
    const LENGTH: usize = 32_000_000;
    for (project, web) in on_each_transport(&format!("{SERVER} --stallable"), "") {
        let (mut download, restart) = call_off_a_drain(&project, &web, "/blob/32");
        download.hear(&format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {LENGTH}\r\n\r\n"
        ));
        let mut body = Vec::new();
        download.socket.read_to_end(&mut body).unwrap();
        assert_eq!(body.len(), LENGTH);
        let period = Vec::from_iter(0..=250);
        assert!(body.chunks(251).all(|chunk| period.starts_with(chunk)));
        drop(download);
        restart.wait().succeeds();
        assert_eq!(project.app("web").last_error, None);
    }
}

#[test]
fn a_younger_connection_gets_drain_timeout_from_its_own_start() {
    let (project, web) = serve(SERVER, "drainTimeout = 4");
    let endless = project.request_held(&web, "/?wait=never");
    let restart = project.spawn("zso restart web");
    let old = project.wait_for_state("web", "draining").pid.unwrap();
    holds_for(2.0, "the drain waits", || processes::is_alive(old));
    let born = Instant::now();
    let finishing = project.request_in_flight(&web);
    let too_slow = project.request_held(&web, "/?wait=never");

    holds_for(2.3, "it outlasts drainTimeout", || processes::is_alive(old));
    let late = web.send("/");
    project.open_gate();
    assert_eq!(finishing.reply().served().pid(), old);
    too_slow.assert_dropped();
    assert!(born.elapsed().as_secs_f64() >= 4.0, "it was cut early");
    endless.assert_dropped();
    assert_ne!(late.reply_from_the_app_itself().pid(), old);
    restart.wait().succeeds().says(&["cut 2 connections"]);
    project.wait_for_log("web", &["overlap"]);
}
