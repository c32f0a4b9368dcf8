//! Every decision about when an app starts and stops. No I/O, no clock, no descriptors.
//!
//! An [`App`] takes an [`Event`] and the time, and returns [`Action`]s and its next deadline.
//! An event changes what is wanted or what is known and asks for a look; the reply to that
//! look is where the facts are moved towards the wish. So no decision rests on old news.
//! The [`Fleet`] decides between apps, by the presence that each reports.

mod app;
mod breaker;
mod busy;
mod doom;
mod drain;
mod fleet;
mod idle;
mod instance;
mod lease;
mod recycle;
mod stall;
mod stop_order;
#[cfg(test)]
mod tests;
mod watch;

use std::time::{Duration, Instant};

pub use app::App;
pub use fleet::{Fleet, Limit, Machine, Obstacle, Ruling, Verdict};
pub use stop_order::StopOrder;

use crate::config::{Hook, Settings};
use crate::protocol::{Lane, Order, PerLane, Share, Sight, StopReason};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Order(Order),
    /// The supervisor is stopping, or the app has left the file.
    Retire(Haste),
    /// The supervisor is stopping, but other apps may yet need this one. Its instances go, and
    /// new clients still get a new one.
    WindDown(Haste),
    /// The reply to [`Action::Move`]: whether the instance now has the other socket.
    Moved(bool),
    /// The deadline has come, the settings have changed, or a client has joined a lane where
    /// nobody is accepting.
    Nudge,
    /// The reply to [`Action::Look`].
    Seen(Sight),
    /// News of the instance on a lane.
    On(Lane, News),
    /// The `stopped` hook has ended.
    Cleaned,
    /// What came of connections that zso accepted.
    Served(Outcome),
    Verdict(Verdict),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum News {
    Arrived {
        clients: u32,
    },
    /// It has given the sign that `ready` asks for, or zso can now serve in its name.
    Ready,
    /// The reply to [`Action::Suspend`]: whether every process has stopped yet.
    Suspended {
        all: bool,
    },
    /// Its first process has ended, or a later one that outlived it.
    Exited {
        clean: bool,
        gone: bool,
    },
    /// It has shut its listener down.
    Shut,
    /// Its upstream refuses connections.
    Unreachable,
    /// It says that it is stopping by itself.
    Stopping,
    /// It needs this much longer to start or to stop.
    Extend(Duration),
    /// The reply to [`Action::AskBusy`].
    Busy(bool),
    /// The `draining` hook has ended.
    Announced,
    Weighed {
        bytes: u64,
    },
    /// A heartbeat, or the reply to [`Action::CheckHealth`].
    Healthy(bool),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// This many were passed on, or ended in any way that a client can bring about.
    Good(u32),
    /// Its process crashed or could not be run.
    Crashed,
    /// The upstream refused while this many waited.
    Refused(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Haste {
    /// Its sockets have a next owner, whose clients it serves while it waits for its own.
    Gentle,
    Drain,
    /// zso itself may be killed in a few seconds, and the app must have its signal by then.
    Brief,
    /// No drain.
    Now,
    /// No drain, and only a moment before KILL.
    Abort,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Look(Depth),
    /// Send new clients to this lane, but for this share of them.
    Steer(Lane, Share),
    /// Turn new clients away for good.
    Seal,
    /// Start an instance, and report the clients in its queue as [`News::Arrived`].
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
    Admit(Lane, Gate),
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
    Tell(Lane, Notice),
}

/// How much of an app a look takes in. Listing connections costs a walk over all that the
/// machine has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    #[default]
    Queues,
    /// Also the connections, of which one that is open may stand for all.
    AnyConnection,
    /// Which connections are open, and perhaps nothing of their state.
    Turnover,
    AllConnections,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Gate {
    #[default]
    Closed,
    /// The breaker's trial.
    One,
    Open,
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
        cause: Trip,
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
pub enum Trip {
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

/// Where new clients go: to `front`, but for `share` of them.
#[derive(Debug, Default, Clone, Copy)]
struct Steering {
    front: Lane,
    share: Share,
    changed_at: Option<Instant>,
}

/// What the parts of the policy share while they handle one event.
struct Turn<'a> {
    now: Instant,
    rules: &'a Settings,
    steering: &'a mut Steering,
    /// The lanes whose instance must get no new clients.
    closed: PerLane<bool>,
    actions: Vec<Action>,
}

impl Turn<'_> {
    fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    fn front(&self) -> Lane {
        self.steering.front
    }

    fn steer(&mut self, front: Lane, share: Share) {
        if (self.steering.front, self.steering.share) != (front, share) {
            *self.steering = Steering {
                front,
                share,
                changed_at: Some(self.now),
            };
            self.act(Action::Steer(front, share));
        }
    }

    fn steer_away_from(&mut self, lane: Lane) {
        if !self.closed[!lane] {
            self.steer(!lane, Share::NONE);
        }
    }

    /// The latest time at which a handshake can have begun on the lane.
    fn last_steered_to(&self, lane: Lane) -> Instant {
        let Steering {
            front,
            share,
            changed_at,
        } = *self.steering;
        changed_at
            .filter(|_| lane != front && share == Share::NONE)
            .unwrap_or(self.now)
    }

    /// Returns whether the app has that hook.
    fn hook(&mut self, lane: Lane, hook: Hook, reason: Option<StopReason>) -> bool {
        let exists = self.rules.hook(hook).is_some();
        if exists {
            self.act(Action::Hook(lane, hook, reason));
        }
        exists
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

fn after(began: Instant, limit: Option<Duration>) -> Option<Instant> {
    limit.map(|limit| began + limit)
}
