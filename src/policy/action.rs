//! What the policy of an app asks the supervisor to do.

use std::time::Duration;

use crate::config::Hook;
use crate::protocol::{Lane, Share, StopReason};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Observe(ObserveDepth),
    /// Send new clients to this lane, but for this share of them.
    Steer(Lane, Share),
    /// Turn new clients away for good.
    Seal,
    /// Start an instance, and report the clients in its queue as [`InstanceEvent::Arrived`].
    Start(Lane),
    /// As `Start`, but on sockets that no client reaches, since some wait on both lanes and the
    /// instance must get none before it is ready.
    StartAside(Lane),
    /// Put the other lane in the place of the instance's own or, if it was started aside, its
    /// own lane in the place of the sockets that it has.
    Move(Lane),
    /// Find out whether the instance is ready: by its `ready` check, or by giving it something
    /// to accept on each address.
    Probe(Lane),
    /// How many clients zso may accept in the instance's name.
    Admit(Lane, AcceptLimit),
    /// Give the fallback to the lane's clients, on one address or on all.
    Refuse {
        lane: Lane,
        address: Option<usize>,
    },
    /// Pass the lane's clients on to the other lane. Unless zso accepts for the instance there,
    /// those from other machines get the fallback instead.
    Relay(Lane),
    Suspend(Lane),
    /// Suspend it, and report its next client at once.
    Freeze(Lane),
    Resume(Lane),
    /// Move a frozen instance's memory to disk.
    Hibernate(Lane),
    /// Put its memory back, or give the save up. It stays suspended.
    Restore(Lane),
    /// Send the stop signal, and resume the instance. The first time it goes to zso's own
    /// children, and then to every process that has not had it.
    Signal(Lane),
    /// Send it to the processes that are still there, and have not had it or may have missed it.
    Remind(Lane),
    Kill(Lane),
    AskBusy(Lane),
    CheckHealth(Lane),
    /// Run a hook that the app has.
    Hook(Lane, Hook, Option<StopReason>),
    Log(Lane, LogEvent),
}

/// How much of an app an observation takes in. Listing connections costs a walk over all that the
/// machine has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObserveDepth {
    #[default]
    Queues,
    /// Also the connections, of which one that is open may stand for all.
    AnyConnection,
    /// Which connections are open, and perhaps nothing of their state.
    Turnover,
    AllConnections,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AcceptLimit {
    #[default]
    Closed,
    /// The breaker's trial.
    One,
    Open,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogEvent {
    Ready {
        after: Duration,
    },
    Frozen,
    Thawed,
    Hibernated {
        bytes: u64,
        after: Duration,
        /// It has done so to make room.
        gave_way: bool,
    },
    Restored {
        after: Duration,
        /// Nobody has woken it: it needs its memory to shut down.
        to_stop: bool,
    },
    Failed(Failure),
    /// The instance leaves the clients of this address waiting.
    Unserved {
        address: usize,
    },
    /// `drainTimeout` has passed, and new clients wait for this many younger connections.
    Overdue {
        connections: usize,
    },
    Cut(Cut),
    Killed,
    /// No process of the instance is left, and its lane is zso's again.
    Ended {
        reason: StopReason,
        clients: u64,
    },
    BreakerOpened {
        cause: BreakerTrip,
        cooldown: Duration,
    },
    BreakerClosed,
}

/// The connections that are open as an app without `graceful` gets its stop signal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cut {
    pub unfinished: usize,
    /// Those that counted as finished, for their silence.
    pub silent: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BreakerTrip {
    InARow(u32),
    Rate { errors: u32, of: u32 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// It ended before it was ready.
    ExitedEarly,
    /// It was not ready within `startTimeout`.
    NeverReady,
    Crashed,
    /// It held no connection and yet left clients waiting for `startTimeout`.
    Hung,
    /// Its upstream has stopped taking connections.
    Unreachable,
    /// Its lease has run out.
    Evicted,
}
