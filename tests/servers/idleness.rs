//! What is no client wakes nothing and keeps nothing awake: an app's connections to itself, zso's
//! own checks, a handshake that is never finished, a peer that is gone.

use std::time::{Duration, Instant};

use crate::lan::{Lan, SERVER};
use crate::rig::processes::descriptor_count;
use crate::rig::{Project, assert_mentions, holds_for, in_parallel, wait_until};
use crate::site::Site;

/// Starts it again with no `idleTimeout` to race with.
#[track_caller]
fn hibernates(site: &Site, command: &str, keys: &str, ask: impl Fn()) {
    site.project.stop();
    site.start(command, keys);
    ask();
    site.hibernates_and_wakes("web", ask);
}

#[track_caller]
fn sleeps_after(project: &Project, starts: u64) {
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(
        (app.last_stop.as_deref(), app.last_error),
        (Some("idle"), None)
    );
    holds_for(2.0, "the app sleeps", || {
        let app = project.app("web");
        (&*app.state, app.starts) == ("asleep", starts)
    });
}

/// It connects to its own port as it stops, to end a blocked `accept`.
#[test]
fn tomcat_starts_once_for_a_client_and_then_sleeps() {
    let home = "/usr/share/tomcat10";
    let catalina = format!("{home}/bin/catalina.sh");
    let site = Site::needing(&[&catalina]);
    let Site { project, web } = &site;
    site.output_of(&format!("mkdir logs temp && cp -r {home}/etc conf"));
    project.write("webapps/ROOT/index.html", "hello\n");
    site.output_of(&format!(
        "sed -i 's/port=\"8080\"/port=\"{}\"/; s/<Server port=\"[0-9]*\"/<Server port=\"-1\"/' \
         conf/server.xml",
        web.port()
    ));
    let base = project.dir();
    let keys = format!("idleTimeout = 1\nenv.CATALINA_BASE = {base:?}");
    site.start(&format!("{catalina} run"), &keys);
    for starts in 1..=2 {
        assert_eq!(web.get("/").body, "hello\n");
        sleeps_after(project, starts);
    }
    let (command, keys) = (
        format!("{catalina} run"),
        format!("env.CATALINA_BASE = {base:?}"),
    );
    hibernates(&site, &command, &keys, || drop(web.get("/")));
}

/// Its HTTP gateway is a gRPC client of its own port.
#[test]
fn etcd_sleeps_though_it_is_connected_to_itself() {
    let site = Site::needing(&["etcd", "curl"]);
    let Site { project, web } = &site;
    let peer = project.address();
    let command = format!(
        "etcd --listen-client-urls http://{web} --advertise-client-urls http://{web} \
         --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} \
         --initial-cluster default=http://{peer}"
    );
    // On TERM its gateway connects again, sends and closes, and only a race tells that from a
    // client's message. On arm64, etcd 3.4 starts only with the variable.
    site.start(
        &command,
        "idleTimeout = 1\nstopSignal = 'KILL'\nenv.ETCD_UNSUPPORTED_ARCH = 'arm64'",
    );
    let call =
        |method, json| site.output_of(&format!("curl -fsS -d '{json}' {web}/v3/kv/{method}"));
    call("put", r#"{"key": "a2V5", "value": "a2VwdA=="}"#);
    sleeps_after(project, 1);
    assert_mentions(&call("range", r#"{"key": "a2V5"}"#), &["a2VwdA=="]);
    sleeps_after(project, 2);
    hibernates(
        &site,
        &command,
        "env.ETCD_UNSUPPORTED_ARCH = 'arm64'",
        || assert_mentions(&call("range", r#"{"key": "a2V5"}"#), &["a2VwdA=="]),
    );
}

#[test]
fn prometheus_sleeps_though_it_scrapes_itself() {
    let site = Site::needing(&["prometheus"]);
    let Site { project, web } = &site;
    let job =
        format!("job_name: self, scrape_interval: 200ms, static_configs: [targets: ['{web}']]");
    project.write("self.yml", format!("scrape_configs: [{{{job}}}]"));
    let command = format!(
        "prometheus --config.file self.yml --storage.tsdb.path data --web.listen-address {web}"
    );
    site.start(&command, "idleTimeout = 2\nready.http = '/-/ready'");
    wait_until("the first scrape", || {
        let targets = web.get("/api/v1/targets").body;
        targets.contains(r#""health":"up""#)
    });
    sleeps_after(project, 1);
    let ask = || drop(web.get("/api/v1/targets"));
    hibernates(&site, &command, "ready.http = '/-/ready'", ask);
}

#[test]
fn a_check_that_asks_the_app_over_its_port_is_no_client() {
    let variants = [
        ("busy", "busy = 'sh ask.sh; false'"),
        (
            "health",
            "health = { command = 'sh ask.sh', interval = 0.2 }",
        ),
    ];
    in_parallel(&variants, |check| {
        let site = Site::needing(&["node", "curl"]);
        let Site { project, web } = &site;
        project.write("ask.sh", format!("curl -fsS http://{web}/ >> answers"));
        site.start("node abrupt.js http", &format!("idleTimeout = 1\n{check}"));
        web.get("/");
        sleeps_after(project, 1);
        assert_mentions(&site.output_of("cat answers"), &["hello"]);
    });
}

const HANDOFFS: [(&str, bool); 2] = [("auto", false), ("proxy", true)];

fn abrupt_on_a_lan(is_proxy: bool, keys: &str) -> Lan {
    let lan = Lan::of(Site::needing(&["node", "curl", "nft", "ss"]));
    let inner = lan.site.project.address();
    match is_proxy {
        false => lan.serve("node abrupt.js http", keys),
        true => lan.serve(
            &format!("env PORT={} node abrupt.js http", inner.port()),
            &format!("handoff = 'proxy'\nupstream = '{inner}'\n{keys}"),
        ),
    }
    lan
}

#[test]
fn a_syn_that_is_never_followed_up_wakes_nothing_and_keeps_nothing_awake() {
    in_parallel(&HANDOFFS, |&is_proxy| {
        let lan = abrupt_on_a_lan(is_proxy, "idleTimeout = 2");
        let (project, port) = (&lan.site.project, lan.port);
        lan.network.client.drop_incoming_packets(project);
        let send_a_syn = || {
            let curl = format!("curl --connect-timeout 0.5 http://{SERVER}:{port}/");
            lan.remote(&curl).wait().exits(28);
        };
        send_a_syn();
        assert_eq!(project.app("web").starts, 0);

        project.zso("wake web").succeeds();
        send_a_syn();
        sleeps_after(project, 1);
        let half_open = lan.run(&lan.network.server, "ss -Htn state syn-recv");
        assert_eq!(half_open.succeeds().stdout.lines().count(), 2);
    });
}

#[test]
fn a_peer_that_has_vanished_keeps_an_app_awake_only_for_a_few_minutes() {
    const FEW_MINUTES: Duration = Duration::from_secs(180);
    // One that is merely silent for as long is still a client.
    let variants = [
        ("vanished under auto", (false, true)),
        ("vanished under proxy", (true, true)),
        ("silent under auto", (false, false)),
        ("silent under proxy", (true, false)),
    ];
    in_parallel(&variants, |&(is_proxy, vanishes)| {
        let lan = abrupt_on_a_lan(is_proxy, "idleTimeout = 1");
        let (project, port) = (&lan.site.project, lan.port);
        let url = format!("http://{SERVER}:{port}");
        lan.remote(&format!("curl -fsS {url}/")).wait().succeeds();
        sleeps_after(project, 1);
        let zso = project.supervisor();
        let descriptors = descriptor_count(zso);

        let mut curl = lan.remote(&format!("curl -sSN --no-keepalive {url}/events"));
        curl.wait_for_output("data: first");
        let began = Instant::now();
        if vanishes {
            lan.network.client.drop_incoming_packets(project);
            while project.app("web").state == "running" {
                assert!(began.elapsed() < FEW_MINUTES, "the app is still awake");
                std::thread::sleep(Duration::from_secs(1));
            }
            println!("the peer was given up after {:.0?}", began.elapsed());
            drop(curl);
        } else {
            holds_for(130.0, "the stream lasts", || curl.is_running());
            project.open_gate();
            curl.wait().succeeds().says(&["data: last"]);
        }
        sleeps_after(project, 2);
        wait_until("the descriptors to close", || {
            descriptor_count(zso) <= descriptors
        });
    });
}

#[test]
fn under_proxy_a_client_that_never_closes_keeps_nothing_once_the_server_has_closed() {
    let site = Site::needing(&["node"]);
    let Site { project, web } = &site;
    let inner = project.address();
    site.start(
        &format!("env PORT={} node abrupt.js http", inner.port()),
        &format!("handoff = 'proxy'\nupstream = '{inner}'\nidleTimeout = 1"),
    );
    web.get("/");
    sleeps_after(project, 1);
    let zso = project.supervisor();
    let descriptors = descriptor_count(zso);

    let mut clients = [(); 20].map(|()| web.send("/"));
    for client in &mut clients {
        assert_mentions(&client.rest(), &["hello"]);
    }
    sleeps_after(project, 2);
    wait_until("the descriptors to close", || {
        descriptor_count(zso) <= descriptors
    });
}

#[test]
fn a_client_that_half_closes_and_then_reads_is_still_a_client() {
    in_parallel(&HANDOFFS, |&is_proxy| {
        let site = Site::needing(&["gunicorn"]);
        let Site { project, web } = &site;
        let inner = project.address();
        match is_proxy {
            false => site.start("gunicorn app:wsgi", "idleTimeout = 0.5"),
            true => site.start(
                &format!("gunicorn --bind {inner} app:wsgi"),
                &format!("handoff = 'proxy'\nupstream = '{inner}'\nidleTimeout = 0.5"),
            ),
        }
        let request = web.send("/hold");
        request.half_close();
        project.wait_for_event("hold");
        holds_for(3.0, "the app stays awake", || {
            project.app("web").state == "running"
        });
        project.open_gate();
        request.reply().served();
        sleeps_after(project, 1);
    });
}
