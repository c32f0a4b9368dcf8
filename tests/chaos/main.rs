//! Many apps of every handoff and transport, under clients that never retry, while things happen at random.
//!
//! | Variable            | Default   | Meaning                                                |
//! |---------------------|-----------|--------------------------------------------------------|
//! | `CHAOS_CONNECTIONS` | 1,000,000 | Of all clients together                                |
//! | `CHAOS_APPS`        | 50        |                                                        |
//! | `CHAOS_CLIENTS`     | 16        | How many single requests are open at once              |
//! | `CHAOS_LONG`        | 4         | How many long connections are open beside them         |
//! | `CHAOS_WAIT_MS`     | 2,000     | The bound on a new client's wait; 20,000 on a network  |
//! | `CHAOS_SEED`        | random    | Repeats the choices, though not their timing           |
//! | `CHAOS_DELAY_MS`    | 20        | Between the namespaces, each way, give or take half    |
//! | `CHAOS_LOSS`        | 2         | The percentage of packets that are dropped, each way   |

#[path = "../rig/mod.rs"]
pub mod rig;

mod apps;
mod clients;
mod cuts;
mod kills;
mod ledger;
mod mischief;
mod network;
mod rest;
mod traffic;
mod waits;

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::str::FromStr;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;

use apps::Apps;
use clients::Crowd;
use mischief::Mischief;
use network::Network;
use rest::Rest;
use rig::Project;

#[test]
fn no_connection_is_lost_and_nothing_leaks() {
    run("orders", false, None);
}

#[test]
fn a_kill_loses_only_what_the_killed_process_had() {
    run("kills", true, None);
}

#[test]
#[ignore = "needs root, ip and socat"]
fn no_connection_is_lost_over_a_slow_and_lossy_network() {
    let network = Network::enter(variable("CHAOS_DELAY_MS", 20), variable("CHAOS_LOSS", 2.0));
    run("network", false, Some(&network));
    println!("network: {network}");
}

fn run(mode: &str, kills: bool, network: Option<&Network>) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let seed = variable("CHAOS_SEED", fastrand::u64(..));
    println!("{mode}: CHAOS_SEED={seed}");
    let mut rng = Rng::with_seed(seed);

    let project = Project::new();
    let ip = IpAddr::from(network.map_or(Ipv4Addr::LOCALHOST, |_| network::SERVER));
    let bound = Duration::from_millis(variable("CHAOS_WAIT_MS", network.map_or(2000, |_| 20_000)));
    // Longer than the bound, so that a client which waits for a whole drain is noticed.
    let drain_timeout = bound * 3 / 2;
    let count = variable("CHAOS_APPS", 50);
    let mut apps = Apps::declare(&project, count, ip, kills, drain_timeout, &mut rng);
    project.start();
    let before = Rest::reach(&project, &apps);

    let connections = variable("CHAOS_CONNECTIONS", 1_000_000);
    let crowd = Crowd::new(apps.doors(), connections, bound, drain_timeout);
    let mut mischief = Mischief::new(&project, &mut apps, &crowd, rng.fork());
    let began = Instant::now();
    thread::scope(|scope| {
        let long = variable("CHAOS_LONG", 4);
        for client in 0..long + variable("CHAOS_CLIENTS", 16) {
            let (crowd, rng) = (&crowd, rng.fork());
            scope.spawn(move || {
                // The wire may drop a datagram, so this socket stays on the server's side of it.
                let udp = UdpSocket::bind((ip, 0)).unwrap();
                network.inspect(|network| network.cross());
                crowd.visit(&udp, client < long, rng);
            });
        }
        let _dismissal = crowd.dismissal();
        while !crowd.is_done() {
            mischief.strike(kills);
            crowd.assert_nothing_lost(&project);
        }
    });
    crowd.assert_nothing_lost(&project);
    let took = began.elapsed();
    mischief.finish_commands();
    println!("{mode}: {mischief}");
    crowd.note_counted_cuts(&apps.cuts());
    crowd.assert_cuts_counted_and_waits_bounded(&project);
    println!("{mode}: in {took:.0?}, {crowd}");
    if kills {
        let (queued, held) = crowd.outlived_kills();
        println!(
            "{mode}: served though queued for a killed app, {queued}; though held by an app of a killed zso, {held}"
        );
    }

    let after = Rest::reach(&project, &apps);
    println!("{mode}: at rest before, {before}; after, {after}");
    after.assert_like(&before);
    project.stop();
}

fn variable<T: FromStr>(name: &str, default: T) -> T {
    env::var(name).map_or(default, |text| {
        let number = text.replace(['_', ','], "").parse();
        number.unwrap_or_else(|_| panic!("{name} is not a number: {text}"))
    })
}
