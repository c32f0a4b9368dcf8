//! `ready`: clients wait for a server that listens before it can serve.

use crate::rig::{Address, Connection, Load, Project, holds_for, serve};

const LOADING: &str = "test-server --loading";
const SIGNS: [&str; 3] = ["log = 'now serving'", "http = '/up'", "notify = true"];

#[track_caller]
fn assert_held_until_the_gate_opens(project: &Project, web: &Address) {
    let early = [web.send("/"), web.send("/"), web.send("/")];
    project.wait_for_event("start");
    holds_for(0.3, "the clients wait", || {
        early.iter().all(|client| client.is_silent())
    });
    assert_eq!(project.app("web").state, "starting");
    project.open_gate();
    for client in early {
        client.reply().served();
    }
    web.get("/");
    let app = project.wait_for_app("web", |app| app.connections >= 4);
    assert_eq!((&*app.state, app.starts), ("running", 1));
    assert_eq!(app.connections, 4, "probes and relays are not clients");
}

#[test]
fn clients_wait_for_a_line_of_output_an_http_answer_or_a_notification() {
    for sign in SIGNS {
        for (project, web) in Project::of_each_transport() {
            let command = format!("{LOADING} --inherit");
            project.declare(&command, &web, &format!("ready = {{ {sign} }}"));
            project.start();
            assert_held_until_the_gate_opens(&project, &web);
        }
    }
}

#[test]
fn under_proxy_they_can_also_wait_for_a_command() {
    let by_command = "command = 'test -e loaded'";
    for sign in SIGNS.into_iter().chain([by_command]) {
        let project = Project::new();
        let (web, upstream) = (project.address(), project.address());
        let command = format!(
            "{LOADING} --bind {upstream} | while read line; do touch loaded; echo $line; done"
        );
        let keys = format!("handoff = 'proxy'\nupstream = '{upstream}'\nready = {{ {sign} }}");
        project.declare(&command, &web, &keys);
        project.start();
        assert_held_until_the_gate_opens(&project, &web);
    }
}

#[test]
fn clients_that_come_after_ready_reach_the_app_directly() {
    let (project, web) = serve(LOADING, "ready.notify = true");
    assert_held_until_the_gate_opens(&project, &web);
    let mut client = web.connect_from("127.0.0.2");
    let peer = client.get_and_keep_alive("/").facts().peer;
    assert_eq!(peer, Some(client.local_address()));
}

#[test]
fn an_early_client_is_relayed_to_the_address_that_it_dialled() {
    let project = Project::new();
    let web = project.address();
    let immovable = format!("{LOADING} --seccomp");
    project.declare(&immovable, &web.on("::"), "ready.notify = true");
    project.start();
    let (four, six) = (web.send("/"), web.on("::1").send("/"));
    project.open_gate();
    let peer = |client: Connection| client.reply().served().facts().peer.unwrap();
    assert!(peer(four).ip().to_canonical().is_ipv4());
    assert!(peer(six).ip().to_canonical().is_ipv6());
}

#[test]
fn the_text_is_found_on_stderr_and_when_it_comes_in_pieces() {
    let command = "test-server & printf 'now ser' >&2; sleep 0.2; echo ving >&2; wait";
    let (_project, web) = serve(command, "ready.log = 'now serving'");
    web.get("/");
}

#[test]
fn every_instance_must_give_the_sign_anew() {
    for sign in SIGNS {
        let (project, web) = serve(LOADING, &format!("ready = {{ {sign} }}"));
        project.open_gate();
        web.get("/");
        project.zso("sleep web").succeeds();
        project.shell("rm ../gate").succeeds();
        let client = web.send("/");
        holds_for(0.4, "the client waits", || client.is_silent());
        project.open_gate();
        client.reply().served();
    }
}

#[test]
fn no_client_meets_a_loading_instance_through_recycles() {
    let (project, web) = serve(LOADING, "ready.notify = true\nmaxRequests = 20");
    project.open_gate();
    let tally = Load::new(4, 400).against(&web).finish();
    assert!(tally.served.len() > 1, "{tally:?}");
    assert_eq!(project.app("web").last_error, None);
}

#[test]
fn an_app_that_never_gets_ready_has_failed_at_start_timeout() {
    for sign in SIGNS {
        let keys = format!("ready = {{ {sign} }}\nstartTimeout = 0.3\nbreaker.failures = 1");
        let (project, web) = serve(LOADING, &keys);
        web.send("/").reply().assert_fallback();
        let error = project.app("web").last_error.unwrap();
        assert!(error.contains("ready"), "{error}");
    }
}

#[test]
fn wake_returns_only_when_the_app_is_ready() {
    let (project, _web) = serve(LOADING, "ready.http = '/up'");
    let mut wake = project.spawn("zso wake web");
    project.wait_for_event("too early");
    holds_for(0.3, "the command waits", || wake.is_running());
    project.open_gate();
    wake.wait().succeeds();
    assert_eq!(project.app("web").state, "running");
}

#[test]
fn stop_serves_the_clients_that_were_waiting() {
    let (project, web) = serve(LOADING, "ready.notify = true");
    let client = web.send("/");
    project.wait_for_event("start");
    let mut stop = project.spawn("zso stop");
    holds_for(0.3, "the stop waits", || stop.is_running());
    project.open_gate();
    client.reply().served();
    stop.wait().succeeds();
}
