//! sd_notify from apps: `STATUS`, `STOPPING` and `EXTEND_TIMEOUT_USEC`, and who is believed.

use std::io::{IoSlice, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
use serde_json::Value;

use crate::rig::{DEADLINE, Project, holds_for, processes, serve, wait_until};

fn status_text(project: &Project) -> Value {
    let json = project.zso("status web --json").succeeds().stdout;
    serde_json::from_str::<Value>(&json).unwrap()["apps"][0]["details"]["status"].take()
}

fn notify_socket_of(pid: u32) -> String {
    let environment = processes::read(pid, "environ");
    let found = (environment.split('\0')).find_map(|pair| pair.strip_prefix("NOTIFY_SOCKET="));
    found.expect("no NOTIFY_SOCKET").to_owned()
}

#[test]
fn the_latest_status_shows_for_as_long_as_the_instance_runs() {
    let (project, web) = serve("test-server --notify 'STATUS=warming up'", "");
    web.get("/");
    wait_until("the first status", || status_text(&project) == "warming up");
    web.get("/notify/X_UNKNOWN=1,nonsense,STATUS=serving");
    wait_until("the second status", || status_text(&project) == "serving");
    project.zso("status web").succeeds().says(&["serving"]);
    project.zso("sleep web").succeeds();
    assert_eq!(status_text(&project), Value::Null);
}

#[test]
fn a_status_cannot_send_escapes_to_the_terminal() {
    let (project, web) = serve("test-server", "");
    web.get("/notify/STATUS=\u{1b}]0;title\u{7}plain");
    wait_until("the status", || status_text(&project).is_string());
    let shown = project.zso("status web").succeeds().says(&["plain"]).stdout;
    assert!(!shown.contains(['\u{1b}', '\u{7}']), "{shown:?}");
}

#[test]
fn any_process_of_the_instance_may_report_ready() {
    let command = "test-server --notify READY=1 & wait";
    let (_project, web) = serve(command, "ready.notify = true");
    web.get("/");
}

#[test]
fn a_process_outside_the_instance_is_not_believed() {
    let (project, web) = serve("test-server", "ready.notify = true");
    let client = web.send("/");
    let socket = notify_socket_of(project.wait_for_event("start"));
    let outsider = project.spawn(&format!(
        "env NOTIFY_SOCKET={socket} test-server --bind unix:other.sock \
         --notify READY=1,STATUS=mine"
    ));
    wait_until("the message", || {
        project.events("start").contains(&outsider.pid())
    });
    holds_for(0.5, "the client waits", || client.is_silent());
    assert_eq!(project.app("web").state, "starting");
    assert_eq!(status_text(&project), Value::Null);
}

#[test]
fn descriptors_that_come_with_a_message_are_closed() {
    let (_project, web) = serve("test-server", "");
    let socket = notify_socket_of(web.get("/").pid());
    let address = UnixAddr::new_abstract(&socket.as_bytes()[1..]).unwrap();
    let (mut kept, sent) = UnixStream::pair().unwrap();
    let sender = UnixDatagram::unbound().unwrap();
    sendmsg(
        sender.as_raw_fd(),
        &[IoSlice::new(b"BARRIER=1")],
        &[ControlMessage::ScmRights(&[sent.as_raw_fd()])],
        MsgFlags::empty(),
        Some(&address),
    )
    .unwrap();
    drop(sent);
    kept.set_read_timeout(Some(DEADLINE)).unwrap();
    assert_eq!(kept.read(&mut [0]).expect("zso holds the descriptor"), 0);
}

#[test]
fn an_app_that_is_stopping_gets_no_new_client_and_no_signal_but_kill_at_stop_timeout() {
    let (project, web) = serve("test-server", "stopTimeout = 2");
    let pid = web.get("/notify/STOPPING=1").pid();
    project.wait_for_state("web", "draining");
    assert_ne!(web.get("/").pid(), pid);
    assert!(!processes::is_alive(pid));
    assert!(project.events("SIGTERM").is_empty());
}

#[test]
fn an_app_can_extend_its_start_timeout() {
    let command = "test-server --loading --notify EXTEND_TIMEOUT_USEC=60000000";
    let (project, web) = serve(command, "ready.notify = true\nstartTimeout = 1");
    let client = web.send("/");
    holds_for(1.7, "the client waits", || client.is_silent());
    project.open_gate();
    client.reply().served();
    let app = project.app("web");
    assert_eq!((app.starts, app.last_error), (1, None));
}

#[test]
fn an_app_can_extend_its_stop_timeout() {
    let command = "test-server --on-signal linger --notify-on-signal EXTEND_TIMEOUT_USEC=60000000";
    let (project, web) = serve(command, "stopTimeout = 1");
    let pid = web.get("/").pid();
    let sleep = project.spawn("zso sleep web");
    project.wait_for_event("SIGTERM");
    holds_for(1.7, "the app is left alone", || processes::is_alive(pid));
    project.open_gate();
    sleep.wait().succeeds();
    assert_eq!(project.events("exit"), [pid]);
    assert_eq!(project.app("web").last_error, None);
}

#[test]
fn an_extension_runs_out_and_the_largest_one_does_no_harm() {
    let command = "test-server --loading --notify EXTEND_TIMEOUT_USEC=600000";
    let keys = "ready.notify = true\nstartTimeout = 0.3\nbreaker.failures = 1";
    let (_project, web) = serve(command, keys);
    web.send("/").reply().assert_fallback();

    let (_project, web) = serve("test-server", "");
    let path = format!("/notify/EXTEND_TIMEOUT_USEC={}", u64::MAX);
    assert_eq!(web.get(&path).pid(), web.get("/").pid());
}
