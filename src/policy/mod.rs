//! Every decision about when an app starts and stops. No I/O, no clock, no descriptors.
//!
//! An [`AppPolicy`] takes an [`Event`] and the time, and returns [`Action`]s and its next
//! deadline. An event changes the desired or the known state, and asks for an observation of the
//! app's queues and connections. Instances start and stop only in reply to that observation, so
//! no decision rests on old data. The [`Fleet`] decides between apps, from a summary of each.

mod action;
mod app;
mod breaker;
mod busy;
mod context;
mod drain;
mod event;
mod fleet;
mod history;
mod idle;
mod instance;
mod lease;
mod needs;
mod recycle;
mod restart_order;
mod stall;
mod stop_order;
mod stop_request;
#[cfg(test)]
mod tests;
mod warm_up;

pub use action::{AcceptLimit, Action, BreakerTrip, Cut, Failure, LogEvent, ObserveDepth};
pub use app::AppPolicy;
pub use context::lateness;
use context::{PolicyContext, Steering, after, earliest};
pub use event::{Event, InstanceEvent, Outcome, ShutdownMode};
pub use fleet::{BlockedBy, Fleet, FleetCommand, FleetDecision, Limit, Machine};
pub use needs::Needs;
pub use restart_order::first_to_stop;
pub use stop_order::StopOrder;
