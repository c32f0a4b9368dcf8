//! What the supervisor tells the policy of an app.

use std::time::Duration;

use super::fleet::FleetCommand;
use super::needs::NeedChange;
use crate::protocol::{Command, Lane, Observation};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Command(Command),
    /// The supervisor is stopping, or the app has left the file.
    Shutdown(ShutdownMode),
    /// The supervisor is stopping, but other apps may yet need this one. Its instances go, and
    /// new clients still get a new one.
    WindDown(ShutdownMode),
    /// The reply to [`Action::Move`]: whether the instance now has the other socket.
    Moved(bool),
    /// The deadline has come, the settings have changed, or a client has joined a lane where
    /// nobody is accepting.
    Tick,
    /// The reply to [`Action::Observe`].
    Observed(Observation),
    /// An event of the instance on a lane.
    On(Lane, InstanceEvent),
    /// The `stopped` hook has ended.
    Cleaned,
    /// What came of connections that zso accepted.
    Served(Outcome),
    Fleet(FleetCommand),
    /// An app that needs this one has woken, come to rest or ended.
    Needed(NeedChange),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InstanceEvent {
    Arrived {
        clients: u32,
    },
    /// It has given the sign that `ready` asks for, or zso can now serve in its name.
    Ready,
    /// The reply to [`Action::Suspend`]: whether every process has stopped yet.
    Suspended {
        all: bool,
    },
    /// The reply to [`Action::Hibernate`], if that has freed this much memory.
    Saved {
        bytes: u64,
    },
    /// The reply to [`Action::Restore`], and to a save that has failed.
    InMemory,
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
    /// It cannot start as it is, and the next instance will.
    Misstarted,
    /// It needs this much longer to start or to stop.
    Extend(Duration),
    /// Whether it has lately done next to no computing. It is told only while the instance starts.
    Resting(bool),
    /// The reply to [`Action::AskBusy`].
    Busy(bool),
    /// The `draining` hook has ended.
    Announced,
    Memory {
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
pub enum ShutdownMode {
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
