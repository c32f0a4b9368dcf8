//! What a client gets when no instance will serve it.

use std::io::Write;

use crate::rig::{Address, Project, assert_mentions, declare, serve, serve_all};

const BROKEN: &str = "command = 'false'";

fn serve_file(name: &str, content: &str) -> (Project, Address) {
    let keys = format!("fallback = {{ status = 502, file = '{name}' }}");
    let (project, web) = declare("false", &keys);
    project.write(name, content);
    project.start();
    (project, web)
}

#[test]
fn the_default_reveals_nothing() {
    let (_project, web) = serve("echo secret; exit 7", "");
    let reply = web.send("/").reply();
    reply.assert_fallback();
    assert_eq!(reply.body, "Service Unavailable\n");
    let whole = format!("{reply:?}");
    for word in ["secret", "web", "zso"] {
        assert!(!whole.contains(word), "{whole}");
    }
}

#[test]
fn a_status_and_a_body_are_sent_as_text_and_head_gets_no_body() {
    let (_project, web) = serve(
        "false",
        "fallback = { status = 429, body = '<b>später</b>' }",
    );
    let reply = web.send("/").reply();
    assert_eq!((reply.status, &*reply.body), (429, "<b>später</b>"));
    assert_eq!(reply.headers["content-type"], "text/plain; charset=utf-8");

    let mut client = web.connect();
    client.say("HEAD / HTTP/1.1\r\n\r\n");
    let head = client.rest();
    assert!(head.ends_with("Content-Length: 14\r\n\r\n"), "{head}");
}

#[test]
fn a_file_is_read_when_it_is_needed() {
    let (project, web) = serve_file("down.HTML", "<h1>soon</h1>");
    let reply = web.send("/").reply();
    assert_eq!((reply.status, &*reply.body), (502, "<h1>soon</h1>"));
    assert_mentions(&reply.headers["content-type"], &["text/html"]);

    let path = project.write("down.HTML", "later");
    assert_eq!(web.send("/").reply().body, "later");
    std::fs::remove_file(path).unwrap();
    assert_eq!(web.send("/").reply().body, "Bad Gateway\n");
    project.wait_for_log("web", &["bad fallback", "down.HTML"]);
}

#[test]
fn a_redirect_names_its_target() {
    let (_project, web) = serve(
        "false",
        "fallback = { redirect = 'https://example.com/a?b' }",
    );
    let reply = web.send("/").reply();
    assert_eq!(reply.status, 302);
    assert_eq!(reply.headers["location"], "https://example.com/a?b");
}

#[test]
fn the_whole_reply_comes_after_a_large_body_that_nobody_wanted() {
    let page = "x".repeat(1_000_000);
    let (_project, web) = serve_file("down.txt", &page);
    let (mut client, body) = (web.connect(), vec![0; 32 << 20]);
    client.say(&format!(
        "POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n",
        body.len()
    ));
    client.socket.write_all(&body).expect("the upload was cut");
    assert!(client.reply().body == page);
}

#[test]
fn a_request_in_pieces_from_a_client_that_then_half_closes_is_answered() {
    let (_project, web) = serve("false", "");
    let mut client = web.connect();
    client.socket.set_tcp_nodelay(true).unwrap();
    for piece in ["GE", "T /é HT", "TP/1.1\r", "\n\r\n"] {
        client.say(piece);
    }
    client.half_close();
    client.reply().assert_fallback();
}

#[test]
fn another_app_is_woken_to_take_the_clients_even_down_a_chain() {
    let (project, [web, ..]) = serve_all(
        "",
        [
            ("web", &format!("{BROKEN}\nfallback = {{ app = 'old' }}")),
            ("old", &format!("{BROKEN}\nfallback = {{ app = 'spare' }}")),
            ("spare", ""),
        ],
    );
    assert_eq!(project.app("spare").state, "asleep");
    for _ in 0..3 {
        assert_eq!(web.get("/").facts().env["ZSO_APP"], "spare");
    }
    assert_eq!(project.app("web").state, "failing");
    project.zso("stop spare").succeeds();
    web.send("/").reply().assert_fallback();
}

#[test]
fn check_refuses_loops_and_apps_that_do_not_exist() {
    let project = Project::new();
    let to = |app| format!("fallback = {{ app = '{app}' }}");
    for (second, named) in [("web", "web"), ("spare", "spare"), ("nobody", "nobody")] {
        project.declare_all("", [("web", &to("spare")), ("spare", &to(second))]);
        project
            .zso("check")
            .exits(2)
            .complains(&["fallback", named]);
    }
}

#[test]
fn check_refuses_a_redirect_that_would_add_a_header() {
    let (project, _) = declare(
        "false",
        r#"fallback = { redirect = "/a\r\nSet-Cookie: b" }"#,
    );
    project.zso("check").exits(2).complains(&["line break"]);
}
