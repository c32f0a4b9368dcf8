//! In many protocols the server speaks last in the middle of an exchange, which then looks
//! finished. With default settings zso cuts none of them, on servers that die at the signal.

use std::io::Write;

use crate::databases::{postgres_site, psql, redis_cli, redis_site};
use crate::rig::{Address, Project, Running, assert_mentions, holds_for, in_parallel};
use crate::site::{DEBIAN_PYTHON, Site};

const PAUSE: f64 = 10.0;

/// Restarts `app` in the pause of an exchange, which `finish` then completes.
#[track_caller]
fn restart_in_the_pause(project: &Project, app: &str, finish: impl FnOnce()) {
    let old = project.app(app).pid;
    let mut restart = project.spawn(&format!("zso restart {app}"));
    holds_for(PAUSE, "the restart waits", || restart.is_running());
    finish();
    let said = restart.wait().succeeds().output();
    assert!(!said.contains("at the stop signal"), "{said}");
    let status = project.app(app);
    assert_eq!((&*status.state, status.last_error), ("running", None));
    assert_ne!(status.pid, old);
}

/// For a client whose exchange pauses at the gate. Returns what it printed.
#[track_caller]
fn completes(project: &Project, app: &str, client: Running) -> String {
    project.wait_for_event("hold");
    let mut printed = String::new();
    restart_in_the_pause(project, app, || {
        project.open_gate();
        printed = client.wait().succeeds().output();
    });
    printed
}

fn abrupt(protocol: &str) -> Site {
    let site = Site::needing(&["node", "curl", "openssl"]).built_by(
        "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem \
         -subj /CN=test -addext subjectAltName=IP:127.0.0.1",
    );
    site.start(&format!("node abrupt.js {protocol}"), "");
    site
}

#[test]
fn a_restart_cuts_no_request_over_tls_http2_grpc_or_websocket() {
    let curl = "curl -sSv --cacert cert.pem";
    let python = DEBIAN_PYTHON;
    let (stream, hello) = ("data: last", "hello");
    // The server's protocol, a client in which @ stands for the address, and what that prints.
    #[rustfmt::skip]
    let variants = [
        ("TLS 1.3", ("https", format!("{curl} --tlsv1.3 https://@/hold"), ["TLSv1.3", hello])),
        ("one packet", ("https", format!("{python} tls_client.py @"), ["200 OK", hello])),
        ("HTTP/2", ("h2", format!("{curl} --http2 https://@/hold"), ["HTTP/2 200", hello])),
        ("HTTP/2 stream", ("h2", format!("{curl} --http2 https://@/events"), ["HTTP/2 200", stream])),
        ("h2c stream", ("h2c", "nghttp -v http://@/events".into(), [":status: 200", stream])),
        ("WebSocket", ("http", format!("{python} websocket_client.py ws://@/"), ["working", hello])),
        ("gRPC", ("grpc", format!("{python} rpc.py @"), ["working", hello])),
    ];
    in_parallel(&variants, |(protocol, client, signs)| {
        let site = if *protocol == "grpc" {
            let site = Site::needing(&[python]);
            site.start(&format!("{python} rpc.py"), "");
            site
        } else {
            abrupt(protocol)
        };
        let client = client.replace('@', &site.web.to_string());
        let printed = completes(&site.project, "web", site.project.spawn(&client));
        assert_mentions(&printed, signs);
    });
}

#[test]
fn a_restart_cuts_no_request_whose_answer_has_begun() {
    let variants: [(_, fn()); 6] = [
        ("pipelining", behind_a_pipelined_request),
        ("server-sent events", || curl_gets("events", "data: last")),
        ("103 Early Hints", || curl_gets("hints", "hello")),
        ("100 Continue", an_upload_after_100_continue),
        ("SMTP", a_message_that_is_being_stored),
        ("SSH", a_stream_in_an_ssh_tunnel),
    ];
    in_parallel(&variants, |variant| variant());
}

fn behind_a_pipelined_request() {
    let Site { project, web } = &abrupt("http");
    let mut client = web.connect();
    client.say(
        "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n\
         GET /hold HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
    );
    project.wait_for_event("hold");
    restart_in_the_pause(project, "web", || {
        project.open_gate();
        assert_eq!(client.rest().matches("hello\n").count(), 2);
    });
}

fn curl_gets(path: &str, ending: &str) {
    let Site { project, web } = &abrupt("http");
    let curl = project.spawn(&format!("curl -sSN http://{web}/{path}"));
    assert_mentions(&completes(project, "web", curl), &[ending]);
}

fn an_upload_after_100_continue() {
    let Site { project, web } = &abrupt("http");
    let upload = format!("curl -sSv --expect100-timeout 60 -T - http://{web}/upload");
    let curl = project.spawn(&format!("sh -c '(sh hold.sh; echo body) | {upload}'"));
    curl.wait_for_output("100 Continue");
    assert_mentions(&completes(project, "web", curl), &["hello"]);
}

fn a_message_that_is_being_stored() {
    let Site { project, web } = &abrupt("smtp");
    let envelope = "--mail-from a@example.com --mail-rcpt b@example.com";
    let curl = project.spawn(&format!("curl -sSv {envelope} -T index.html smtp://{web}"));
    assert_mentions(&completes(project, "web", curl), &["250 stored"]);
}

/// A tunnel needs no login shell, which the test's user may lack.
fn a_stream_in_an_ssh_tunnel() {
    let site = Site::needing(&["sshd", "ssh", "node"]);
    let Site { project, web } = &site;
    site.output_of(
        "for key in host client; do ssh-keygen -q -t ed25519 -N '' -f $key; done; \
         echo \"server $(cat host.pub)\" > known_hosts",
    );
    let (dir, port, behind) = (project.dir(), web.port(), project.address());
    let dir = dir.display();
    project.write(
        "sshd_config",
        format!(
            "ListenAddress {web}\nHostKey {dir}/host\nAuthorizedKeysFile {dir}/client.pub\n\
             StrictModes no\nPidFile none\nAuthenticationMethods publickey\n"
        ),
    );
    // sshd may take the account of nobody for locked, so the test's user goes by the name of daemon.
    site.start(
        "unshare --map-user=daemon --map-group=daemon /usr/sbin/sshd -De -f sshd_config",
        &abrupt_app("behind", &behind, ""),
    );
    let ssh = format!(
        "ssh -F none -p {port} -i client -o BatchMode=yes -o HostKeyAlias=server \
         -o UserKnownHostsFile=known_hosts -W {behind} daemon@127.0.0.1"
    );
    let (input, mut request) = std::io::pipe().unwrap();
    request.write_all(b"GET /events HTTP/1.0\r\n\r\n").unwrap();
    let ssh = Running::with_input(&mut project.command(&ssh), input);
    ssh.wait_for_output("data: first");
    restart_in_the_pause(project, "web", || {
        project.open_gate();
        ssh.wait_for_output("data: last");
        drop(request);
        ssh.wait().succeeds();
    });
}

#[test]
fn a_restart_cuts_no_transaction_or_blocked_command_of_a_database() {
    let variants: [(_, fn()); 3] = [
        ("an open transaction", || {
            postgres_commits("begin;\ninsert into t values (42);\n\\! sh hold.sh\ncommit;\n");
        }),
        ("a NOTICE", || {
            postgres_commits(
                "do $$ begin raise notice 'working'; \
                 copy (select where false) to program 'sh ../hold.sh'; \
                 insert into t values (42); end $$;\n",
            );
        }),
        ("BLPOP", redis_blocks_after_a_reply),
    ];
    in_parallel(&variants, |variant| variant());
}

fn postgres_commits(script: &str) {
    let site = postgres_site();
    let (project, port) = (&site.project, site.web.port());
    site.start_with(&site.recipe("PostgreSQL"));
    psql(&site, port, "create table t (n int)");
    project.write("script.sql", script);
    let client =
        format!("psql -X -v ON_ERROR_STOP=1 -h 127.0.0.1 -p {port} -U test -f script.sql postgres");
    completes(project, "postgres", project.spawn(&client));
    assert_eq!(psql(&site, port, "select n from t"), "42");
}

/// Only another client can end the wait, so the old instance must serve that one too.
fn redis_blocks_after_a_reply() {
    let site = redis_site();
    site.start_with(&site.recipe("Redis"));
    let mut worker = site.web.connect();
    worker.say("PING\r\nBLPOP jobs 0\r\n");
    worker.hear("+PONG\r\n");
    restart_in_the_pause(&site.project, "redis", || {
        assert_eq!(redis_cli(&site, site.web.port(), "rpush jobs mail"), "1");
        worker.hear("*2\r\n$4\r\njobs\r\n$4\r\nmail\r\n");
        drop(worker);
    });
}

fn abrupt_app(name: &str, listen: &Address, keys: &str) -> String {
    format!("[apps.{name}]\ncommand = 'node abrupt.js http'\nlisten = '{listen}'\n{keys}\n")
}

#[test]
fn another_apps_wish_for_a_turn_or_for_room_cuts_no_work() {
    let turn = "[defaults]\nexclusive = 'gpu'";
    let room = "[limits]\nmaxRunning = 1";
    // The requests outlast the default `drainTimeout`.
    let variants = [
        ("a turn in a request", (turn, "hold", 35.0, "hello")),
        ("a turn in a stream", (turn, "events", PAUSE, "data: last")),
        ("room in a request", (room, "hold", 35.0, "hello")),
        ("room in a stream", (room, "events", PAUSE, "data: last")),
    ];
    in_parallel(&variants, |&(table, path, seconds, ending)| {
        let site = Site::needing(&["node", "curl"]);
        let Site { project, web } = &site;
        let other = project.address();
        site.start("node abrupt.js http", &abrupt_app("other", &other, table));
        let mut curl = project.spawn(&format!("curl -sSN http://{web}/{path}"));
        project.wait_for_event("hold");
        let waiting = other.send("/");
        holds_for(seconds, "the work goes on, and the other app waits", || {
            curl.is_running() && waiting.is_silent()
        });
        project.open_gate();
        curl.wait().succeeds().says(&[ending]);
        waiting.reply().served();
        let app = project.app("web");
        assert_eq!((&*app.state, app.last_error), ("asleep", None));
    });
}

#[test]
fn a_request_that_stop_waits_for_can_still_reach_another_app() {
    in_parallel(&[("asleep", false), ("awake", true)], |&is_awake| {
        let site = Site::needing(&["node"]);
        let Site { project, web } = &site;
        let api = project.address();
        site.start("node abrupt.js http", &abrupt_app("api", &api, ""));
        if is_awake {
            api.get("/");
        }
        let request = web.send(&format!("/ask/{}", api.port()));
        project.wait_for_event("hold");
        let mut stop = project.spawn("zso stop");
        project.wait_for_state("web", "draining");
        holds_for(1.0, "the stop waits", || stop.is_running());
        project.open_gate();
        assert_mentions(&request.reply().served().body, &["hello"]);
        stop.wait().succeeds();
        project.assert_no_process();
    });
}
