//! How an app comes by zso's sockets, and the habits of servers that must not spoil them.

use crate::rig::{Project, assert_mentions, declare, processes, serve, wait_until};

#[test]
fn the_app_accepts_the_client_itself_and_sees_its_address() {
    for command in ["test-server", "test-server --inherit"] {
        let (_project, web) = serve(command, "");
        let client = web.send("/");
        let own = client.socket.local_addr().unwrap().as_socket();
        assert_eq!(client.reply().served().facts().peer, own);
    }
}

#[test]
fn both_handoffs_pass_descriptor_3_with_its_variables() {
    for handoff in ["auto", "fds"] {
        let keys = format!("handoff = '{handoff}'\nidleTimeout = 60\nmaxRequests = 100");
        let (_project, web) = serve("test-server --inherit", &keys);
        let facts = web.get("/").facts();
        assert_eq!(facts.source, "descriptor 3");
        assert_eq!(facts.env["LISTEN_FDS"], "1");
        assert_eq!(facts.env["LISTEN_PID"], facts.pid.to_string());
        assert_eq!(facts.env["ZSO_APP"], "web");
        assert_eq!(facts.env["ZSO_IDLE_TIMEOUT"], "60");
        assert_eq!(facts.env["ZSO_MAX_REQUESTS"], "100");
    }
}

#[test]
fn variables_that_were_meant_for_zso_do_not_reach_the_app() {
    let (project, web) = declare("test-server", "");
    let stale =
        "LISTEN_PID=1 LISTEN_FDS=9 LISTEN_FDNAMES=stale WATCHDOG_USEC=5000000 WATCHDOG_PID=1";
    project.shell(&format!("{stale} zso start")).succeeds();
    let env = web.get("/").facts().env;
    assert_eq!(env["PORT"], web.port().to_string());
    assert_eq!(env["LISTEN_FDS"], "1");
    assert_ne!(env["LISTEN_FDNAMES"], "stale");
    for name in ["WATCHDOG_USEC", "ZSO_IDLE_TIMEOUT", "ZSO_MAX_REQUESTS"] {
        assert_eq!(env.get(name), None, "{name}");
    }
}

#[test]
fn the_app_gets_no_other_descriptor_and_no_blocked_or_ignored_signal() {
    let other = "[apps.api]\ncommand = 'test-server'\nlisten = 0";
    let (project, web) = serve("sleep 1000", other);
    let _client = web.connect();
    let pid = project
        .wait_for_app("web", |a| a.pid.is_some())
        .pid
        .unwrap();
    wait_until("sleep with only 0 to 3 open", || {
        processes::read(pid, "comm") == "sleep\n" && processes::descriptor_count(pid) == 4
    });
    let clear = ["SigBlk:\t0000000000000000", "SigIgn:\t0000000000000000"];
    assert_mentions(&processes::read(pid, "status"), &clear);
}

#[test]
fn fds_leaves_bind_alone_and_setuid_programs_usable() {
    let (_project, web) = serve("test-server --inherit", "handoff = 'fds'");
    let restrictions = |pid| -> Vec<String> {
        (processes::read(pid, "status").lines())
            .filter(|line| line.starts_with("NoNewPrivs") || line.starts_with("Seccomp"))
            .map(str::to_owned)
            .collect()
    };
    let own = restrictions(std::process::id());
    assert_eq!(restrictions(web.get("/").pid()), own);
}

#[test]
fn a_wider_bind_opens_nothing_beyond_the_listen_address() {
    for binds in [
        "--bind 0.0.0.0:$PORT",
        "--bind [::]:$PORT",
        "--bind [::1]:$PORT",
        "--bind 127.0.0.1:$PORT --bind 0.0.0.0:$PORT --bind [::]:$PORT",
    ] {
        let (_project, web) = serve(&format!("test-server {binds}"), "");
        web.get("/");
        web.assert_not_widened();
    }
}

#[test]
fn an_app_that_tries_its_port_before_it_binds_is_served() {
    let (_project, web) = serve("test-server --try-bind", "");
    web.get("/");
}

#[test]
fn many_apps_can_have_the_same_app_port() {
    let project = Project::new();
    let own = project.address();
    let table = |name| format!("[apps.{name}]\ncommand = 'test-server'\nlisten = 0\n");
    let defaults = format!("[defaults]\nappPort = {}\n", own.port());
    project.configure(defaults + &table("web") + &table("api"));
    project.start();
    for name in ["web", "api"] {
        let facts = project.app(name).address(0).get("/").facts();
        assert_eq!(facts.env["ZSO_APP"], name);
        assert_eq!(facts.source, format!("bind {own}"));
    }
    assert!(own.refuses());
}

#[test]
fn a_bind_of_another_port_goes_through_and_the_fix_is_named_once_the_app_is_idle() {
    let project = Project::new();
    let (web, other) = (project.address(), project.address());
    project.declare(&format!("test-server --bind {other}"), &web, "");
    project.start();
    let _client = web.send("/");
    let ports = [web.port(), other.port()].map(|port| port.to_string());
    project.wait_for_log("web", &[&ports[0], &ports[1], "appPort"]);
    let details = project.zso("status web").succeeds();
    details.says(&[&ports[0], &ports[1], "appPort"]);
    project.wait_for_event("start");
    other.get("/");
}

#[test]
fn clients_of_an_address_that_the_app_ignores_get_the_fallback() {
    let project = Project::new();
    let (served, ignored) = (project.address(), project.address());
    project.configure(format!(
        "[apps.web]\ncommand = 'test-server --bind {served}'\n\
         listen = ['{served}', '{ignored}']\nstartTimeout = 1"
    ));
    project.start();
    served.get("/");
    ignored.send("/").reply().assert_fallback();
    project.wait_for_log("web", &[&ignored.to_string(), "accept"]);
    served.get("/");
}

#[test]
fn the_next_client_is_served_after_the_app_shut_its_listener_down() {
    for (project, web) in Project::of_each_transport() {
        project.declare("test-server --inherit --shutdown", &web, "");
        project.start();
        for _ in 0..4 {
            web.get("/");
            project.zso("sleep web").succeeds();
        }
    }
}

#[test]
fn a_port_that_zso_chose_stays_the_same_when_the_app_shuts_it_down_and_exits() {
    let project = Project::new();
    project.configure("[apps.web]\ncommand = 'test-server --shutdown --exit-after 1'\nlisten = 0");
    project.start();
    let web = project.app("web").address(0);
    for _ in 0..3 {
        web.get("/");
        assert_eq!(project.wait_for_state("web", "asleep").address(0), web);
    }
}

#[test]
fn the_next_client_is_served_after_the_app_unlinked_its_socket() {
    let project = Project::new();
    let web = project.unix_address("web.sock");
    let command = "test-server --bind unix:web.sock --unlink --exit-after 2";
    project.declare(command, &web, "");
    project.start();
    for _ in 0..2 {
        assert_eq!(web.get("/").pid(), web.get("/").pid());
        project.wait_for_state("web", "asleep");
        web.get("/");
        project.zso("sleep web").succeeds();
    }
    assert_eq!(project.app("web").starts, 4);
}

#[test]
fn a_small_backlog_of_the_app_does_not_shrink_the_queue() {
    let (project, web) = serve("test-server --backlog 1 --gated", "");
    let mut clients = vec![web.send("/")];
    project.wait_for_event("start");
    clients.extend((0..100).map(|_| web.send("/")));
    project.open_gate();
    for client in clients {
        client.reply().served();
    }
}
