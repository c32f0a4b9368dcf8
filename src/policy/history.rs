//! Follows an instance's connections from one observation to the next. The kernel does not say how
//! old one is.

use std::time::{Duration, Instant};

use fnv::{FnvHashMap, FnvHashSet};

use crate::protocol::Connection;

/// A connection older than this may stay for long.
pub const YOUNG: Duration = Duration::from_millis(100);
/// How long zso waits for handshakes that began before it steered.
pub const HANDSHAKE: Duration = Duration::from_millis(500);

/// How many clients an instance has had, and how many of those still wait in its queue.
#[derive(Debug, Clone, Copy)]
pub struct Clients {
    pub arrived: u64,
    pub waiting: u32,
}

#[derive(Debug, Default)]
pub struct ConnectionHistory {
    first_seen: FnvHashMap<u64, Instant>,
    /// The time of the first observation that counts. What was open then may be of any age.
    began: Option<Instant>,
    /// How many clients had arrived at the very first observation.
    first_arrived: Option<u64>,
}

impl ConnectionHistory {
    pub fn observe(&mut self, connections: &[Connection], clients: Clients, now: Instant) {
        let open = connections.iter().filter(|connection| connection.is_open());
        self.first_seen = open
            .map(|connection| (connection.id, self.first_seen(connection, now)))
            .collect();
        // Clients that are all still in the queue have not shown how long they stay.
        let accepted = clients.arrived.saturating_sub(clients.waiting.into());
        let has_accepted = accepted >= *self.first_arrived.get_or_insert(clients.arrived);
        if has_accepted || !self.first_seen.is_empty() {
            self.began.get_or_insert(now);
        }
    }

    pub fn has_observed(&self) -> bool {
        self.first_arrived.is_some()
    }

    /// No earlier than the connection's true start.
    pub fn first_seen(&self, connection: &Connection, now: Instant) -> Instant {
        self.first_seen.get(&connection.id).copied().unwrap_or(now)
    }

    /// Whether each of `connections` is known to be younger than `age`.
    pub fn are_young<'a>(
        &self,
        mut connections: impl Iterator<Item = &'a Connection>,
        age: Duration,
        now: Instant,
    ) -> bool {
        self.began.is_some_and(|began| {
            connections.all(|connection| {
                let seen = self.first_seen(connection, now);
                seen > began && now < seen + age
            })
        })
    }
}

/// The handshakes that were under way when new clients were steered to the other lane. They end
/// on the lane where they began. Later ones look the same, so only the first observation counts.
#[derive(Debug)]
pub struct Handshakes {
    until: Instant,
    ids: Option<FnvHashSet<u64>>,
}

impl Handshakes {
    pub fn since(steered_at: Instant) -> Handshakes {
        Handshakes {
            until: steered_at + HANDSHAKE,
            ids: None,
        }
    }

    /// Takes in an observation at all connections, and tells whether one is still worth waiting
    /// for.
    pub fn remain(&mut self, connections: &[Connection], now: Instant) -> bool {
        let mut half_open = connections.iter().filter(|c| !c.is_open()).map(|c| c.id);
        let ids = self.ids.get_or_insert_with(|| half_open.clone().collect());
        now < self.until && half_open.any(|id| ids.contains(&id))
    }
}
