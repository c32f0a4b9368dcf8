//! Looks at an app's queues and connections for its policy.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::entry::Waker;
use super::reactor::AppId;
use crate::config::Address;
use crate::listen::{Peer, Seen};
use crate::policy::Depth;
use crate::process::{HeldSocket, Tree};
use crate::protocol::{Connection, Lane, PerLane, Queue, Sight};

const LOOKUP_DELAY: Duration = Duration::from_millis(3);

impl Supervisor {
    pub(super) fn look(&mut self, id: AppId, depth: Depth) -> Sight {
        for lane in Lane::BOTH {
            if self.apps[id].runs[lane]
                .as_ref()
                .is_some_and(|run| run.desk.is_none() && !run.frozen)
            {
                self.each_listener(id, "keep listening", |listener, _| listener.mend(lane));
                self.look_up_waker(id, lane);
                self.note_ghosts(id, lane);
            }
        }
        self.collect_arrivals();
        let addresses = 0..self.apps[id].listeners.len();
        let queues = addresses
            .map(|index| PerLane(Lane::BOTH.map(|lane| self.queue(id, lane, index))))
            .collect();
        Sight {
            queues,
            connections: match depth {
                Depth::Queues => None,
                Depth::AnyConnection => {
                    Some(self.witness(id).unwrap_or_else(|| self.connections(id)))
                }
                Depth::Turnover => Some(self.turnover(id)),
                Depth::AllConnections => Some(self.connections(id)),
            },
        }
    }

    /// The connection that an earlier look has found, if it is still open.
    fn witness(&self, id: AppId) -> Option<PerLane<Vec<Connection>>> {
        let run = self.apps[id].newest_run()?;
        let mut held: PerLane<Vec<Connection>> = PerLane::default();
        held[run.id.lane].push(self.diag.find_again(run.witness.as_ref()?)?);
        Some(held)
    }

    fn queue(&mut self, id: AppId, lane: Lane, index: usize) -> Queue {
        let queue = self.apps[id].listeners[index].look(lane, &self.diag);
        if self.is_left_queued(id, lane, index) {
            Queue {
                waiting: 0,
                held_over: queue.waiting,
                ..queue
            }
        } else {
            queue
        }
    }

    /// What each lane's instance holds, and the handshakes that may yet reach it.
    pub(super) fn connections(&mut self, id: AppId) -> PerLane<Vec<Connection>> {
        let needs_kernel = self.apps[id]
            .all_runs()
            .any(|run| run.desk.as_ref().is_none_or(|desk| desk.has_remains()));
        let listeners = self.apps[id].listeners.iter().filter(|_| needs_kernel);
        let began = Instant::now();
        let listed: Result<Vec<_>, _> = listeners
            .map(|listener| listener.connections(&self.diag))
            .collect();
        if needs_kernel && self.apps[id].app.has_address(Address::is_tcp) {
            self.listing_cost = began.elapsed();
        }
        match listed {
            Ok(seen) => {
                let is_apps = |seen: &Seen| {
                    !seen.connection.is_open() || seen.inode != 0 && !self.clients.holds(seen.inode)
                };
                let seen: Vec<Seen> = seen.into_iter().flatten().filter(is_apps).collect();
                PerLane(Lane::BOTH.map(|lane| self.held(id, lane, &seen)))
            }
            Err(error) => {
                log::warn!(
                    "cannot see the connections of {}: {error}",
                    self.apps[id].app.name
                );
                // Nothing may be stopped on the strength of a failed look.
                PerLane(Lane::BOTH.map(|_| vec![Connection::unanswered(0)]))
            }
        }
    }

    /// Those of the app's connections that are the lane's instance's.
    fn held(&mut self, id: AppId, lane: Lane, seen: &[Seen]) -> Vec<Connection> {
        let entry = &self.apps[id];
        let Some(run) = &entry.runs[lane] else {
            return Vec::new();
        };
        let (probe, now) = (run.probe, Instant::now());
        let mut held = Vec::new();
        if let Some(desk) = &run.desk {
            held.extend(
                desk.children()
                    .map(|tag| Connection::unanswered(tag.into())),
            );
            held.extend(
                desk.relays
                    .iter()
                    .filter_map(|&index| self.clients.relayed(index, now)),
            );
            // A process may have left its connection to another.
            if !desk.has_remains() || !held.is_empty() {
                return held;
            }
        }
        let is_shared = entry.runs[!lane].is_some();
        let is_tcp = entry
            .listeners
            .iter()
            .all(|listener| !listener.is_udp() && !listener.is_unix());
        let tree = if is_shared || !is_tcp {
            self.tree(id, lane)
        } else {
            Tree::default()
        };
        // If zso may not look into the processes, any connection could be theirs.
        let inodes = is_shared.then(|| tree.socket_inodes()).flatten();
        let is_held = |seen: &&Seen| {
            !seen.connection.is_open()
                || inodes
                    .as_ref()
                    .is_none_or(|inodes| inodes.contains(&seen.inode))
        };
        let clients = self.without_own(id, lane, seen);
        let seen_held = clients
            .iter()
            .filter(is_held)
            .filter(|seen| probe.is_none() || seen.peer != probe);
        let witness = seen_held
            .clone()
            .filter(|seen| seen.connection.is_open())
            .min_by_key(|seen| seen.cookie)
            .copied();
        held.extend(seen_held.map(|seen| seen.connection));
        self.apps[id].runs[lane]
            .iter_mut()
            .for_each(|run| run.witness = witness);
        held.extend(
            self.unseen(id, &tree, seen)
                .into_iter()
                .map(Connection::unanswered),
        );
        held
    }

    /// The inodes of connections that show only among the processes' descriptors.
    fn unseen(&self, id: AppId, tree: &Tree, seen: &[Seen]) -> Vec<u64> {
        let listeners = &self.apps[id].listeners;
        let mut inodes = Vec::new();
        // The kernel files a Unix connection from a container under the container's namespace.
        if listeners.iter().any(|listener| listener.is_unix()) {
            let mut known: HashSet<u64> = seen.iter().map(|seen| seen.inode).collect();
            let unknown = tree.sockets().filter(|held| known.insert(held.inode));
            let local = LazyCell::new(|| -> HashSet<u64> {
                let sockets = self.diag.unix_sockets().into_iter().flatten();
                sockets.map(|socket| socket.header.inode.into()).collect()
            });
            let is_accepted = |held: &HeldSocket| match held.copy_if_unix() {
                Some(Ok(socket)) => listeners.iter().any(|own| own.has_accepted(&socket)),
                // With no copy to ask, any socket of another namespace could be a client's.
                Some(Err(_)) => !local.contains(&held.inode),
                None => false,
            };
            inodes.extend(unknown.filter(is_accepted).map(|held| held.inode));
        }
        if listeners.iter().any(|listener| listener.is_udp()) {
            let lanes = listeners
                .iter()
                .flat_map(|listener| Lane::BOTH.map(|lane| listener.socket(lane)))
                .flatten();
            inodes.extend(
                tree.datagram_sessions(&lanes.map(crate::sys::socket::inode).collect::<Vec<_>>()),
            );
        }
        inodes
    }

    /// Finds the address of the client that woke the instance, while that starts. It is only
    /// for show, so it gets at most a fiftieth of the loop's time.
    fn look_up_waker(&mut self, id: AppId, lane: Lane) {
        let (entry, now) = (&mut self.apps[id], Instant::now());
        let Some(run) = &mut entry.runs[lane] else {
            return;
        };
        let Waker::Unknown(index) = run.woken_by else {
            return;
        };
        // A quick app would be held up at its `bind`.
        if now < run.began + LOOKUP_DELAY {
            return;
        }
        let listener = &entry.listeners[index];
        let mut peer = None;
        if now >= self.next_lookup && !listener.is_unix() {
            let seen = listener.connections(&self.diag).unwrap_or_default();
            peer = seen.iter().find_map(|seen| seen.peer);
            self.listing_cost = now.elapsed();
            self.next_lookup = now + self.listing_cost * 50;
        }
        run.woken_by = Waker::Client(match peer {
            Some(Peer::Inet(peer)) => peer.to_string(),
            Some(Peer::Unix(_)) | None => format!("a client of {}", listener.address()),
        });
    }
}
