//! An app sees a client from another machine under that client's own address and port. Behind a
//! relay it never sees loopback, which servers take for a reason to trust.

use nix::sys::signal::Signal;

use crate::cookbook::with_key;
use crate::databases::postgres_site;
use crate::lan::{CLIENT, Lan, SERVER};
use crate::nginx::{self, NGINX};
use crate::rig::{Running, assert_mentions, in_parallel, processes, wait_until};
use crate::site::Site;

impl Lan {
    fn curl_peer(&self) -> Running {
        let own_address = r"-w '%{local_ip}:%{local_port}\n'";
        let port = self.port;
        self.remote(&format!(
            "curl -sS {own_address} http://{SERVER}:{port}/peer"
        ))
    }

    /// Kills the app's first process while the clients that `connect` starts are in its queue.
    #[track_caller]
    fn crash_before<const N: usize>(
        &self,
        app: &str,
        connect: impl FnOnce() -> [Running; N],
    ) -> [Running; N] {
        let project = &self.site.project;
        project.zso(&format!("wake {app}")).succeeds();
        let pid = project.wait_for_state(app, "running").pid.unwrap();
        processes::signal(pid, Signal::SIGSTOP);
        wait_until("the app to stand still", || processes::is_suspended(pid));
        let clients = connect();
        project.wait_for_app(app, |app| app.queued == N as u64);
        processes::signal(pid, Signal::SIGKILL);
        clients
    }
}

/// For a client that prints the address that the server saw, and then its own.
#[track_caller]
fn assert_true_peer(client: Running) {
    let printed = client.wait().succeeds().stdout;
    let [seen, own] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("the client printed {printed:?}");
    };
    assert!(own.starts_with(&format!("{CLIENT}:")), "{own}");
    assert_eq!(seen, own);
}

/// The recipe, open to the network. It trusts its own machine, and the client's for one database.
fn postgres() -> Lan {
    let lan = Lan::of(postgres_site());
    let rules = format!("host all all samehost trust\nhost template1 all {CLIENT}/32 trust\n");
    lan.site.project.write("data/pg_hba.conf", rules);
    let listen = format!("'0.0.0.0:{}'", lan.port);
    let toml = with_key(&lan.site.recipe("PostgreSQL"), "listen", &listen);
    lan.start(&toml.replace("-h 127.0.0.1", "-h 0.0.0.0"));
    lan
}

fn psql(lan: &Lan, database: &str) -> Running {
    let seen = "select host(inet_client_addr()) || chr(58) || inet_client_port()";
    // Of the machine's connections, the one of the psql that runs this shell.
    let own = r#"ss -Htnp | awk "/pid=$PPID,/ { print \$4 }""#;
    let port = lan.port;
    lan.remote(&format!(
        r"psql -XAtq -h {SERVER} -p {port} -U test {database} -c '{seen}' -c '\! {own}'"
    ))
}

#[track_caller]
fn assert_refused_as_remote(psql: Running) {
    let refusal = format!("no pg_hba.conf entry for host \"{CLIENT}\"");
    psql.wait().exits(2).complains(&[&refusal]);
}

#[test]
fn postgres_judges_the_client_that_wakes_it_by_its_own_address() {
    let lan = postgres();
    assert_refused_as_remote(psql(&lan, "postgres"));
    lan.site.project.zso("sleep postgres").succeeds();
    assert_true_peer(psql(&lan, "template1"));
    assert_eq!(lan.site.project.app("postgres").starts, 2);
}

#[test]
fn postgres_judges_the_clients_of_a_crashed_instance_by_their_own_address() {
    let lan = postgres();
    let [stranger, guest] = lan.crash_before("postgres", || {
        ["postgres", "template1"].map(|database| psql(&lan, database))
    });
    assert_refused_as_remote(stranger);
    assert_true_peer(guest);
}

#[test]
fn clients_that_wake_an_app_or_outlive_its_crash_keep_their_address() {
    let variants = [
        ("with no sign of readiness", ""),
        ("with ready", "ready.http = '/'"),
        ("with overlap", "overlap = true"),
    ];
    in_parallel(&variants, |keys| {
        let lan = Lan::of(Site::needing(&["node", "curl"]));
        lan.serve("node abrupt.js http", keys);
        let clients = || [(); 3].map(|()| lan.curl_peer());
        clients().into_iter().for_each(assert_true_peer);
        (lan.crash_before("web", clients).into_iter()).for_each(assert_true_peer);
    });
}

/// Under `TCP_DEFER_ACCEPT` the kernel keeps such a connection out of the queue until it has data.
#[test]
fn a_preconnected_client_keeps_its_address_through_a_restart() {
    let lan = Lan::of(Site::needing(&["nginx", "curl", "python3"]));
    let (project, port) = (&lan.site.project, lan.port);
    let answer = r#"return 200 "$remote_addr:$remote_port\n""#;
    nginx::configure(
        project,
        &format!("server {{ listen {port} deferred; {answer}; }}"),
    );
    lan.serve(NGINX, "drainTimeout = 2");
    assert_true_peer(lan.curl_peer());
    let client = lan.remote(&format!("python3 preconnect.py {SERVER} {port}"));
    project.wait_for_event("hold");
    project.zso("restart web").succeeds();
    project.open_gate();
    assert_true_peer(client);
}

/// Starts zso so that it connects its clients itself to a command that binds a port of 127.0.0.1.
type Relay = fn(&Lan, &str, u16);

const RELAYS: [(&str, Relay); 2] = [
    ("proxy", |lan, command, inner| {
        lan.serve(
            command,
            &format!("handoff = 'proxy'\nupstream = '127.0.0.1:{inner}'"),
        );
    }),
    ("fallback.app", |lan, command, inner| {
        let spare = format!("[apps.spare]\ncommand = {command:?}\nlisten = {inner}");
        lan.serve("false", &format!("fallback.app = 'spare'\n{spare}"));
    }),
];

#[test]
fn a_relayed_client_from_another_machine_does_not_pass_nginxs_allow_for_loopback() {
    in_parallel(&RELAYS, |serve| {
        let lan = Lan::of(Site::needing(&["nginx", "curl"]));
        let (port, inner) = (lan.port, lan.site.project.address());
        let server = format!("server {{ listen {inner}; root .; allow 127.0.0.0/8; deny all; }}");
        nginx::configure(&lan.site.project, &server);
        serve(&lan, NGINX, inner.port());
        let status = |machine, host| {
            let curl = format!("curl -sS -o /dev/null -w %{{http_code}} http://{host}:{port}/");
            lan.run(machine, &curl).succeeds().stdout
        };
        assert_eq!(status(&lan.network.client, SERVER), "403");
        assert_eq!(status(&lan.network.server, "127.0.0.1"), "200");
        assert_eq!(status(&lan.network.client, SERVER), "403");
    });
}

#[test]
fn a_relayed_client_from_another_machine_does_not_pass_rediss_protected_mode() {
    in_parallel(&RELAYS, |serve| {
        let lan = Lan::of(Site::needing(&["redis-server", "redis-cli"]));
        let (port, inner) = (lan.port, lan.site.project.address().port());
        let redis = format!("redis-server --port {inner} --bind 127.0.0.1 --protected-mode yes");
        serve(&lan, &redis, inner);
        let ping = |machine, host| {
            let redis_cli = format!("redis-cli -h {host} -p {port} ping");
            lan.run(machine, &redis_cli).output()
        };
        assert_mentions(&ping(&lan.network.client, SERVER), &["DENIED"]);
        assert_eq!(ping(&lan.network.server, "127.0.0.1"), "PONG\n");
        assert_mentions(&ping(&lan.network.client, SERVER), &["DENIED"]);
    });
}
