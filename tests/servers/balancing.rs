//! Two zso hosts behind a real HAProxy, which runs the file that docs/balancing.md shows.

use std::collections::HashMap;

use crate::rig::{Address, Host, Load, Project, Running, holds_for, wait_until};

const MANUAL: &str = include_str!("../../docs/balancing.md");
const NAMES: [&str; 2] = ["one", "two"];

struct Cluster {
    _haproxy: Running,
    hosts: [Host; 2],
    front: Address,
    balancer: Project,
}

impl Cluster {
    /// Only the file's addresses are changed: the hosts are 127.0.0.11 and 127.0.0.12.
    fn new(keys: &str) -> Cluster {
        let balancer = Project::new();
        let [front, web, admin, agent] = [(); 4].map(|()| balancer.address());
        let hosts = [0, 1].map(|index| {
            let ip = format!("127.0.0.1{}", index + 1);
            let host = Host {
                project: Project::new(),
                web: web.on(&ip),
                admin: admin.on(&ip),
                agent: agent.on(&ip),
            };
            let script = format!("exec test-server --instance {}", NAMES[index]);
            host.project
                .write("run.sh", format!("[ -e broken ] && exit 1\n{script}"));
            host.configure("sh run.sh", keys, "offlineDelay = 3");
            host.project.start();
            host
        });

        let block = MANUAL.split("```haproxy\n").nth(1).unwrap();
        let mut file = block.split("```").next().unwrap().to_owned();
        for (shown, here) in [
            ("192.0.2.11:8080", hosts[0].web.to_string()),
            ("192.0.2.12:8080", hosts[1].web.to_string()),
            ("bind :80", format!("bind {front}")),
            ("port 9100", format!("port {}", admin.port())),
            ("port 9101", format!("port {}", agent.port())),
            ("/run/haproxy/", "unix@".to_owned()),
        ] {
            assert!(file.contains(shown), "{shown} is not in the manual's file");
            file = file.replace(shown, &here);
        }
        assert!(file.contains("retries 0") && !file.contains("192.0.2."));
        balancer.write("haproxy.cfg", file);
        let cluster = Cluster {
            _haproxy: balancer.spawn("haproxy -db -f haproxy.cfg"),
            hosts,
            front,
            balancer,
        };
        wait_until("HAProxy", || !cluster.stats().refuses());
        for host in 0..2 {
            cluster.wait_for_column(host, "check_status", "L7OK");
            cluster.wait_for_column(host, "agent_status", "L7OK");
        }
        cluster
    }

    fn stats(&self) -> Address {
        self.balancer.unix_address("admin.sock")
    }

    /// What HAProxy's `show stat` says of a host.
    fn column(&self, host: usize, name: &str) -> String {
        let table = self.stats().exchange("show stat\n");
        let head = table.lines().next().unwrap();
        let start = format!("web,{},", NAMES[host]);
        let row = table.lines().find(|row| row.starts_with(&start)).unwrap();
        let cells: HashMap<_, _> = head.split(',').zip(row.split(',')).collect();
        cells[name].to_owned()
    }

    #[track_caller]
    fn wait_for_column(&self, host: usize, name: &str, start: &str) {
        let what = format!("{name} of {} to be {start}", NAMES[host]);
        wait_until(&what, || self.column(host, name).starts_with(start));
    }

    #[track_caller]
    fn wait_until_serving(&self, host: usize) {
        wait_until("the host to get clients", || {
            self.front.get("/").instance() == NAMES[host]
        });
    }
}

#[test]
fn the_balancers_checks_wake_nothing() {
    let cluster = Cluster::new("");
    holds_for(3.0, "both hosts are up and asleep", || {
        (0..2).all(|host| {
            let app = cluster.hosts[host].project.app("web");
            cluster.column(host, "status") == "UP" && (app.starts, app.connections) == (0, 0)
        })
    });
    (0..2).for_each(|host| cluster.wait_until_serving(host));
}

#[test]
fn a_warming_host_gets_a_growing_weight() {
    let cluster = Cluster::new("warmUp = 8");
    let weight = |host| cluster.column(host, "weight").parse::<u32>().unwrap();
    wait_until("the weight of a cold host", || weight(0) == 1);
    cluster.hosts[0].project.zso("wake web").succeeds();
    let mut weights = Vec::new();
    wait_until("the full weight", || {
        weights.push(weight(0));
        weights.last() == Some(&100)
    });
    weights.dedup();
    println!("HAProxy's weights for a warming host: {weights:?}");
    assert!(weights.is_sorted() && weights.len() >= 5);
    assert!((1..25).contains(&weights[0]));
    assert_eq!(weight(1), 1, "the host that sleeps is cold");
}

#[test]
fn a_failing_app_is_taken_out_and_comes_back_by_itself() {
    let cluster = Cluster::new("breaker.cooldown = 6");
    let failing = &cluster.hosts[0];
    let fault = failing.project.write("broken", "");
    failing.web.send("/").reply().assert_fallback();
    cluster.wait_for_column(0, "status", "DOWN");
    std::fs::remove_file(fault).unwrap();
    assert!((0..50).all(|_| cluster.front.get("/").instance() == "two"));
    cluster.wait_until_serving(0);
    failing
        .project
        .wait_for_app("web", |app| app.breaker != "open");
}

#[test]
fn stopping_each_host_in_turn_under_load_loses_nothing() {
    let cluster = Cluster::new("");
    let flood = Load::steady(8).against(&cluster.front);
    for (index, host) in cluster.hosts.iter().enumerate() {
        flood.let_pass(500);
        host.project.stop();
        flood.let_pass(500);
        host.project.start();
        cluster.wait_until_serving(index);
    }
    let tally = flood.stop();
    println!("{} connections through HAProxy, none lost", tally.total());
    assert_eq!(tally.served.len(), 2);
}

#[test]
fn the_state_that_an_operator_sets_stands() {
    let cluster = Cluster::new("");
    for (host, state) in NAMES.into_iter().zip(["maint", "drain"]) {
        let order = format!("set server web/{host} state {state}\n");
        assert_eq!(cluster.stats().exchange(&order).trim(), "");
    }
    holds_for(3.0, "both are out", || {
        cluster.column(0, "status") == "MAINT" && cluster.column(1, "status").starts_with("DRAIN")
    });
    cluster.stats().exchange("set server web/two state ready\n");
    cluster.wait_until_serving(1);
}
