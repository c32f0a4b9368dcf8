//! Looks at an app's queues and connections for its policy.

use std::collections::HashSet;
use std::time::Instant;

use super::Supervisor;
use super::entry::Waker;
use super::reactor::AppId;
use crate::listen::Seen;
use crate::protocol::{Connection, Lane, PerLane, Sight, Stage};

impl Supervisor {
    pub(super) fn look(&mut self, id: AppId, with_connections: bool) -> Sight {
        for lane in Lane::BOTH {
            if self.apps[id].runs[lane].is_some() {
                self.each_listener(id, "keep listening", |listener, _| listener.mend(lane));
                self.look_up_waker(id, lane);
            }
        }
        self.collect_arrivals();
        let listeners = self.apps[id].listeners.iter_mut();
        let queues = listeners
            .map(|listener| PerLane(Lane::BOTH.map(|lane| listener.look(lane, &self.diag))))
            .collect();
        let connections =
            with_connections.then(|| PerLane(Lane::BOTH.map(|lane| self.connections(id, lane))));
        Sight {
            queues,
            connections,
        }
    }

    /// What the lane's instance holds, and the handshakes that may yet reach it.
    pub(super) fn connections(&mut self, id: AppId, lane: Lane) -> Vec<Connection> {
        if self.apps[id].runs[lane].is_none() {
            return Vec::new();
        }
        let mut seen = Vec::new();
        for listener in &self.apps[id].listeners {
            match listener.connections(&self.diag) {
                Ok(connections) => seen.extend(connections),
                Err(error) => {
                    log::warn!(
                        "cannot see the connections of {}: {error}",
                        listener.address()
                    );
                    // Nothing may be stopped on the strength of a failed look.
                    return vec![Connection {
                        id: 0,
                        stage: Stage::Unanswered,
                    }];
                }
            }
        }
        self.add_foreign_unix_connections(id, lane, &mut seen);
        let is_apps = |seen: &Seen| {
            !seen.connection.is_open() || seen.inode != 0 && !self.clients.holds(seen.inode)
        };
        seen.into_iter()
            .filter(is_apps)
            .map(|seen| seen.connection)
            .collect()
    }

    /// The kernel files a Unix connection under its client's network namespace. So one from a
    /// container shows only among the descriptors of the process that accepted it.
    fn add_foreign_unix_connections(&mut self, id: AppId, lane: Lane, seen: &mut Vec<Seen>) {
        if self.apps[id]
            .listeners
            .iter()
            .all(|listener| listener.address().port().is_some())
        {
            return;
        }
        let mut known: HashSet<u64> = seen.iter().map(|seen| seen.inode).collect();
        for held in self
            .tree(id, lane)
            .sockets()
            .filter(|held| known.insert(held.inode))
        {
            if let Some(socket) = held.copy_if_unix()
                && self.apps[id]
                    .listeners
                    .iter()
                    .any(|listener| listener.has_accepted(&socket))
            {
                seen.push(Seen::unix(held.inode));
            }
        }
    }

    /// Finds the address of the client that woke the instance, while that starts. It is only
    /// for show, so it gets at most a tenth of the loop's time.
    fn look_up_waker(&mut self, id: AppId, lane: Lane) {
        let (entry, now) = (&mut self.apps[id], Instant::now());
        let Some(run) = &mut entry.runs[lane] else {
            return;
        };
        let Waker::Unknown(index) = run.woken_by else {
            return;
        };
        let listener = &entry.listeners[index];
        let mut peer = None;
        if now >= self.next_lookup && listener.address().port().is_some() {
            let seen = listener.connections(&self.diag).unwrap_or_default();
            peer = seen.iter().find_map(|seen| seen.peer);
            self.next_lookup = now + now.elapsed() * 10;
        }
        let client = peer.map_or_else(
            || format!("a client of {}", listener.address()),
            |peer| peer.to_string(),
        );
        run.woken_by = Waker::Client(client);
    }
}
