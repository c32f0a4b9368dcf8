//! Servers that bind under `auto`, and do more than that.

use crate::rig::{Project, assert_mentions, declare, serve, wait_until};

#[test]
fn an_app_that_binds_its_address_gets_no_client_on_descriptor_3() {
    for keys in ["", "ready.notify = true"] {
        for (project, web) in Project::of_each_transport() {
            let own = web.to_string().replace("127.0.0.1", "0.0.0.0");
            let command = format!("test-server --inherit --bind-too --bind {own} --notify READY=1");
            project.declare(&command, &web, keys);
            project.start();
            for _ in 0..20 {
                let facts = web.get("/").facts();
                assert_eq!(facts.source, format!("bind {own}"));
                assert_eq!(facts.env["LISTEN_FDS"], "1");
            }
        }
    }
}

#[test]
fn a_command_that_has_its_address_as_an_argument_hears_of_no_socket_under_auto() {
    for (keys, argument, source) in [
        ("", "--bind 127.0.0.1:$PORT", "bind"),
        ("", "--bind=\"127.0.0.1:${PORT}\"", "bind"),
        ("", "http://127.0.0.1:$PORT", "descriptor"),
        ("handoff = 'fds'", "--bind 127.0.0.1:$PORT", "descriptor"),
    ] {
        let (_project, web) = serve(&format!("test-server --inherit {argument}"), keys);
        assert_mentions(&web.get("/").facts().source, &[source]);
    }
}

#[test]
fn of_two_binds_the_one_of_the_listeners_family_gets_the_clients() {
    for (listen, client, right, wrong) in [
        ("127.0.0.1", "127.0.0.1", "0.0.0.0", "[::1]"),
        ("::", "127.0.0.1", "[::]", "0.0.0.0"),
        ("::1", "::1", "[::1]", "127.0.0.1"),
    ] {
        let project = Project::new();
        let web = project.address();
        let command = format!("test-server --bind {wrong}:$PORT --bind {right}:$PORT");
        project.declare(&command, &web.on(listen), "");
        project.start();
        for _ in 0..20 {
            let source = web.on(client).get("/").facts().source;
            assert_eq!(source, format!("bind {right}:{}", web.port()));
        }
    }
}

#[test]
fn an_ipv4_server_on_an_ipv6_address_fails_with_the_fix() {
    for (scheme, ip, switch, fix) in [
        ("", "::1", "", "127.0.0.1"),
        ("udp:", "::", "--udp", "0.0.0.0"),
    ] {
        let project = Project::new();
        let web = project.address();
        project.configure(format!(
            "[apps.web]\ncommand = 'test-server {switch}'\nlisten = '{scheme}{}'\n\
             breaker.failures = 1",
            web.on(ip)
        ));
        project.start();
        match scheme {
            "" => web.on(ip).send("/").reply().assert_fallback(),
            _ => web.udp().send("hello"),
        }
        let app = project.wait_for_app("web", |app| app.last_error.is_some());
        let fix = format!("listen = \"{scheme}{}\"", web.on(fix));
        assert_mentions(&app.last_error.unwrap(), &["failed to start", "IPv4", &fix]);
    }
}

#[test]
fn a_dual_stack_udp_server_gets_a_socket_of_its_family_that_is_open_no_wider() {
    let project = Project::new();
    let web = project.address();
    let configure = |host: &str| {
        project.configure(format!(
            "[apps.web]\ncommand = 'test-server --udp --bind {host}:$PORT'\nlisten = 'udp:{web}'"
        ))
    };
    configure("[::]");
    project.start();
    project.zso("wake web").succeeds();
    for _ in 0..3 {
        let strangers = [web.on("127.0.0.2").udp(), web.on("::1").udp_from("::1")];
        strangers.iter().for_each(|it| it.send("psst"));
        web.udp().ask("hello");
        strangers.into_iter().for_each(|it| it.assert_unanswered());
        project.zso("sleep web").succeeds();
    }

    configure("0.0.0.0");
    project.zso("reload").succeeds();
    web.udp().send("wake up");
    project.wait_for_log("web", &["other IP version", "are lost"]);
    web.udp().ask("hello");
}

#[test]
fn an_app_that_dials_its_address_finds_it_free() {
    for reaction in ["exit", "127.0.0.1:0"] {
        for (project, web) in Project::of_each_transport() {
            let command = format!("test-server --unlink --bind {web} --if-taken {reaction}");
            project.declare(&command, &web, "breaker.failures = 1");
            project.start();
            for starts in [2, 3] {
                assert_eq!(web.get("/").facts().source, format!("bind {web}"));
                // Once it has bound the address, it can reach itself.
                web.get(&format!("/?ask={web}"));
                let app = project.app("web");
                assert_eq!((app.starts, app.last_error), (starts, None));
                project.zso("sleep web").succeeds();
            }
        }
    }
}

#[test]
fn a_command_wakes_an_app_that_dials_its_address() {
    let (project, web) = serve("test-server --if-taken exit", "");
    project.zso("wake web").succeeds();
    web.get("/");
}

#[test]
fn such_an_app_is_replaced_with_overlap_by_another_command() {
    let (project, web) = serve("test-server --if-taken exit", "overlap = true");
    let old = web.get("/").pid();
    project.declare("test-server --if-taken exit new", &web, "overlap = true");
    project.zso("reload").succeeds();
    wait_until("the replacement", || web.get("/").pid() != old);
}

#[test]
fn the_port_that_such_an_app_moves_to_is_not_taken_for_its_own() {
    let (project, web) = declare("", "");
    let other = project.address();
    project.declare(&format!("test-server --if-taken {other}"), &web, "");
    project.start();
    assert_eq!(web.get("/").facts().source, format!("bind {web}"));
    wait_until("the other port to close", || other.refuses());
    assert_eq!(project.app("web").last_error, None);
}

#[test]
fn a_client_that_hangs_up_does_not_restart_an_app_that_binds_another_port_first() {
    let (project, web) = declare("", "");
    let other = project.address();
    project.declare(
        &format!("test-server --bind {other} --bind {web}"),
        &web,
        "",
    );
    project.start();
    drop(web.connect());
    project.wait_for_event("start");
    web.get("/");
    assert_eq!(project.app("web").starts, 1);
}
