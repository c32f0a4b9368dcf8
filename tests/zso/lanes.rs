//! What the kernel shows of an address's sockets, for tests that need clients on a certain lane.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::rig::{Address, Connection, Project, Running, wait_until};

pub const ESTABLISHED: u64 = 1;
pub const SYN_RECEIVED: u64 = 3;
const LISTEN: u64 = 10;
const KEEP_ALIVE_TIMER: u64 = 2;

/// A row of /proc/net/tcp.
pub struct TcpSocket {
    /// For a listener, the clients that wait to be accepted.
    queued: u64,
    /// If the kernel is to probe the peer, in how many hundredths of a second.
    pub next_probe: Option<u64>,
}

/// The server's sockets at `address` that are in `state`.
pub fn tcp_sockets(address: &Address, state: u64) -> Vec<TcpSocket> {
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let socket = |row: &str| {
        let fields = row.split([' ', ':']).filter(|field| !field.is_empty());
        let number = |field| u64::from_str_radix(field, 16).unwrap();
        let row: Vec<_> = fields.take(10).map(number).collect();
        (row[2] == u64::from(address.port()) && row[5] == state).then(|| TcpSocket {
            queued: row[7],
            next_probe: (row[8] == KEEP_ALIVE_TIMER).then_some(row[9]),
        })
    };
    table.lines().skip(1).filter_map(socket).collect()
}

/// Runs `steer`, which makes zso send new clients to the other lane, while a client is queued for a
/// stalled server. Returns clients of which at least the last is queued on that other lane.
#[track_caller]
pub fn queue_on_the_other_lane(web: &Address, steer: impl FnOnce()) -> Vec<Connection> {
    let Address::Unix(path) = web else {
        steer();
        let mut clients = Vec::new();
        wait_until("clients on both lanes", || {
            clients.push(web.send("/"));
            let lanes = tcp_sockets(web, LISTEN);
            lanes.iter().filter(|lane| lane.queued > 0).count() == 2
        });
        return clients;
    };
    let lane = || fs::metadata(path).unwrap().ino();
    let first = lane();
    steer();
    wait_until("the path to lead to the other lane", || lane() != first);
    vec![web.send("/")]
}

/// Gives a restart its calm moment while a request for `target` is queued for the stalled server.
/// Returns that request, clients as [`queue_on_the_other_lane`] does, and the restart.
#[track_caller]
pub fn steer_with_a_request_queued(
    project: &Project,
    web: &Address,
    target: &str,
) -> (Connection, Vec<Connection>, Running) {
    let first = project.request_held(web, "/?wait=first");
    let restart = project.spawn("zso restart web");
    restart.wait_for_output("waiting for 1 open connection");
    project.stall();
    let queued = web.send(target);
    let others = queue_on_the_other_lane(web, || {
        project.open("first");
        first.reply().served();
    });
    (queued, others, restart)
}
