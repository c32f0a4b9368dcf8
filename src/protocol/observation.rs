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

/// A part of the new clients, in thousandths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(u16);

impl Share {
    pub const NONE: Share = Share(0);
    pub const ALL: Share = Share(1000);

    pub fn of(fraction: f64) -> Share {
        Share((fraction.clamp(0.0, 1.0) * 1000.0) as u16)
    }

    pub fn rest(self) -> Share {
        Share(Share::ALL.0 - self.0)
    }

    pub fn permille(self) -> u32 {
        self.0.into()
    }

    pub fn percent(self) -> u8 {
        (self.0 / 10) as u8
    }
}

/// One lane of one address.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Queue {
    /// Clients that nobody has accepted yet. zso's own probe is not one.
    pub waiting: u32,
    /// Further clients, who are left for the socket's next owner: no instance is started for them.
    pub held_over: u32,
    /// A connection has left the queue since the last observation.
    pub moved: bool,
    /// Arrivals may have gone uncounted since the last observation.
    pub blind: bool,
    /// The clients are datagrams: their number is a guess, and zso cannot probe or relay.
    pub datagrams: bool,
    /// The address can send a share of its clients to each lane.
    pub divisible: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Connection {
    /// No other connection has it, or has had it lately.
    pub id: u64,
    pub stage: ConnectionStage,
    /// For how long it is known to have moved no byte.
    pub silent: Duration,
    /// It comes from an app that needs this one.
    pub is_pooled: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionStage {
    /// The handshake is under way, on either lane.
    HalfOpen,
    /// No byte has ever moved on it.
    Unused,
    /// The app may owe the client something, or zso cannot tell.
    Unanswered,
    /// The app spoke last, and the client has received all of it. That is also so in the middle
    /// of many a request: after TLS 1.3's session tickets, or a stream's first chunk.
    Answered,
}

impl Connection {
    /// One of which nothing more is known.
    pub fn unanswered(id: u64) -> Connection {
        Connection {
            id,
            stage: ConnectionStage::Unanswered,
            silent: Duration::ZERO,
            is_pooled: false,
        }
    }

    pub fn is_open(&self) -> bool {
        self.stage != ConnectionStage::HalfOpen
    }
}

/// The result of one observation of an app.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Observation {
    /// In the order of the app's addresses.
    pub queues: Vec<PerLane<Queue>>,
    /// What the instance on each lane holds, if that was asked for. It is read after the
    /// queues, so that a client that moves from one to the other is not missed.
    pub connections: Option<PerLane<Vec<Connection>>>,
}

impl Observation {
    pub fn lane(&self, lane: Lane) -> impl Iterator<Item = Queue> {
        self.queues.iter().map(move |queues| queues[lane])
    }

    pub fn waiting(&self, lane: Lane) -> u32 {
        self.lane(lane).map(|queue| queue.waiting).sum()
    }
}
