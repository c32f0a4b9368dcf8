//! What zso sees of an app's sockets. `listen` produces it and the policy decides by it.

use std::ops::{Index, IndexMut, Not};
use std::time::Duration;

/// One of the two listeners behind each address. New clients go to one of them, the front
/// lane, so that they can queue where an instance on the other cannot accept them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Lane {
    #[default]
    A,
    B,
}

impl Lane {
    pub const BOTH: [Lane; 2] = [Lane::A, Lane::B];
}

impl Not for Lane {
    type Output = Lane;

    fn not(self) -> Lane {
        match self {
            Lane::A => Lane::B,
            Lane::B => Lane::A,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PerLane<T>(pub [T; 2]);

impl<T> Index<Lane> for PerLane<T> {
    type Output = T;

    fn index(&self, lane: Lane) -> &T {
        &self.0[lane as usize]
    }
}

impl<T> IndexMut<Lane> for PerLane<T> {
    fn index_mut(&mut self, lane: Lane) -> &mut T {
        &mut self.0[lane as usize]
    }
}

/// One lane of one address.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Queue {
    /// Clients that nobody has accepted yet. zso's own probe is not one.
    pub waiting: u32,
    /// A connection has left the queue since the last look.
    pub moved: bool,
    /// Arrivals may have gone uncounted since the last look.
    pub blind: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Connection {
    /// Unique among all connections, past and present.
    pub id: u64,
    pub stage: Stage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The handshake is under way, on either lane.
    HalfOpen,
    /// The app may owe the client something, or zso cannot tell.
    Unanswered,
    /// The app spoke last, and the client has received all of it.
    Answered {
        since_request: Duration,
        silent: Duration,
    },
}

impl Connection {
    pub fn is_open(&self) -> bool {
        self.stage != Stage::HalfOpen
    }
}

/// The result of one look at an app.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sight {
    /// In the order of the app's addresses.
    pub queues: Vec<PerLane<Queue>>,
    /// What the instance on each lane holds, if that was asked for. It is read after the
    /// queues, so that a client that moves from one to the other is not missed.
    pub connections: Option<PerLane<Vec<Connection>>>,
}

impl Sight {
    pub fn lane(&self, lane: Lane) -> impl Iterator<Item = Queue> {
        self.queues.iter().map(move |queues| queues[lane])
    }

    pub fn waiting(&self, lane: Lane) -> u32 {
        self.lane(lane).map(|queue| queue.waiting).sum()
    }
}
