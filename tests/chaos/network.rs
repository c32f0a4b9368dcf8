//! Two new network namespaces, joined by a wire that delays, reorders and drops packets.
//!
//! Each end is a tun device, whose packets socat passes to this process. Neither namespace has
//! any other link, and both vanish with the test.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use nix::sched::{CloneFlags, setns, unshare};

use crate::rig::{Running, wait_until};

pub const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub struct Network {
    clients: File,
    wire: Arc<Wire>,
    _ends: [Running; 2],
}

struct Wire {
    delay_ms: u64,
    loss_percent: f64,
    packets: AtomicU64,
    dropped: AtomicU64,
}

impl Network {
    /// Leaves this thread, and all that it starts, on the server's side.
    pub fn enter(delay_ms: u64, loss_percent: f64) -> Network {
        let (client_end, client_packets) = new_host(CLIENT);
        let clients = File::open("/proc/thread-self/ns/net").unwrap();
        let (server_end, server_packets) = new_host(SERVER);
        let wire = Arc::new(Wire {
            delay_ms,
            loss_percent,
            packets: 0.into(),
            dropped: 0.into(),
        });
        let ends = [&client_packets, &server_packets];
        for side in 0..2 {
            let [from, to] = [side, 1 - side].map(|side| ends[side].try_clone().unwrap());
            let wire = Arc::clone(&wire);
            thread::spawn(move || wire.carry(&from, &to));
        }
        Network {
            clients,
            wire,
            _ends: [client_end, server_end],
        }
    }

    /// Moves this thread to the clients' side.
    pub fn cross(&self) {
        setns(&self.clients, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

/// Moves this thread to a new namespace. The socket carries the packets of `address`.
fn new_host(address: Ipv4Addr) -> (Running, UnixDatagram) {
    unshare(CloneFlags::CLONE_NEWNET).expect("cannot make a network namespace, which needs root");
    let ip = |words: &str| Running::spawn(Command::new("ip").args(words.split(' '))).wait();
    ip("link set lo up").succeeds();
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let device = format!("TUN:{address}/30,tun-name=wire,iff-no-pi,iff-up");
    let mut socat = Command::new("socat");
    let socat = Running::with_input(socat.args([&device, "FD:0"]), OwnedFd::from(theirs));
    wait_until("the tun device", || ip("route").stdout.contains("wire"));
    (socat, ours)
}

impl Wire {
    fn carry(&self, from: &UnixDatagram, to: &UnixDatagram) {
        let (mut in_flight, mut buffer) = (BTreeSet::<(Instant, Vec<u8>)>::new(), [0; 2048]);
        loop {
            let now = Instant::now();
            while in_flight.first().is_some_and(|(due, _)| *due <= now) {
                if to.send(&in_flight.pop_first().unwrap().1).is_err() {
                    return;
                }
            }
            let patience = in_flight.first().map(|(due, _)| *due - now);
            from.set_read_timeout(patience).unwrap();
            let length = match from.recv(&mut buffer) {
                Ok(length) => length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(_) => return,
            };
            self.packets.fetch_add(1, Relaxed);
            if fastrand::f64() * 100.0 < self.loss_percent {
                self.dropped.fetch_add(1, Relaxed);
                continue;
            }
            let delay = Duration::from_millis(self.delay_ms).mul_f64(0.5 + fastrand::f64());
            in_flight.insert((Instant::now() + delay, buffer[..length].to_vec()));
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Wire {
            packets,
            dropped,
            delay_ms,
            ..
        } = &*self.wire;
        write!(
            f,
            "{packets:?} packets, {dropped:?} dropped, {delay_ms} ms each way"
        )
    }
}
