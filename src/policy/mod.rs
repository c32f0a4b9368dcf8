//! Every decision about when an app starts and stops. No I/O, no clock, no descriptors.
//!
//! An [`App`] takes an [`Event`] and the time, and returns [`Action`]s and its next deadline.
//! An event changes what is wanted or what is known and asks for a look; the reply to that
//! look is where the facts are moved towards the wish. So no decision rests on old news.

mod app;
mod breaker;
mod drain;
mod idle;
mod instance;
mod recycle;
mod stall;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use app::App;

use crate::config::Lifecycle;
use crate::protocol::{Lane, Order, Sight, StopReason};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Order(Order),
    /// The supervisor is stopping.
    Retire(Haste),
    /// The deadline has come, or a client has joined a lane that has no instance.
    Nudge,
    Arrived {
        lane: Lane,
        clients: u32,
    },
    /// The reply to [`Action::Look`].
    Seen(Sight),
    /// The reply to [`Action::Suspend`]: whether every process has stopped yet.
    Suspended {
        lane: Lane,
        all: bool,
    },
    /// The instance's first process has ended, or a later one that outlived it.
    Exited {
        lane: Lane,
        clean: bool,
        gone: bool,
    },
    /// The instance has shut its listener down.
    Shut(Lane),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    Drain,
    /// No drain.
    Now,
    /// No drain, and only a moment before KILL.
    Abort,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Look {
        connections: bool,
    },
    /// Send new clients to this lane.
    Steer(Lane),
    /// Turn new clients away for good.
    Seal,
    /// Start an instance, and report the clients in its queue as [`Event::Arrived`].
    Start(Lane),
    /// Give the front lane's instance something to accept on each address.
    Probe,
    /// Give the fallback to the lane's clients, on one address or on all.
    Refuse {
        lane: Lane,
        address: Option<usize>,
    },
    /// Pass the lane's clients on to the front lane.
    Relay(Lane),
    Suspend(Lane),
    Resume(Lane),
    /// Send the stop signal to every process that has not had it, and resume them.
    Signal(Lane),
    /// Send it again to the workers that were still booting.
    Remind(Lane),
    Kill(Lane),
    Tell(Lane, Notice),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Ready {
        after: Duration,
    },
    Failed(Failure),
    /// The instance leaves the clients of this address waiting.
    Unserved {
        address: usize,
    },
    /// The stop signal goes out with these connections open or unanswered.
    Cut {
        connections: usize,
    },
    Killed,
    /// No process of the instance is left, and its lane is zso's again.
    Ended {
        reason: StopReason,
        clients: u64,
    },
    BreakerOpened {
        failures: u32,
        cooldown: Duration,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// It ended before it had accepted a connection.
    ExitedEarly,
    /// It accepted nothing within `startTimeout`.
    NeverReady,
    Crashed,
    /// It held no connection and yet left clients waiting for `startTimeout`.
    Hung,
}

/// What the parts of the policy share while they handle one event.
struct Turn<'a> {
    now: Instant,
    rules: &'a Lifecycle,
    front: &'a mut Lane,
    actions: Vec<Action>,
}

impl Turn<'_> {
    fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    fn steer(&mut self, lane: Lane) {
        if std::mem::replace(self.front, lane) != lane {
            self.act(Action::Steer(lane));
        }
    }

    /// When to look again at something that has lasted since `began`: soon at first, then
    /// less and less often.
    fn backoff(&self, began: Instant, longest: Duration) -> Instant {
        self.now + ((self.now - began) / 8).clamp(Duration::from_millis(1), longest)
    }

    fn has_passed(&self, began: Instant, limit: Option<Duration>) -> bool {
        limit.is_some_and(|limit| self.now >= began + limit)
    }
}

fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}
