//! The connections that zso accepts itself: for a process of their own, for a proxy's upstream,
//! or to give them the fallback.
//!
//! zso takes a client from a queue only when it can serve it. The excess waits there, so lanes,
//! drains and counts work as for an app that accepts by itself.

pub mod fallback;
pub mod per_connection;
pub mod proxy;
pub mod relay;
pub mod table;
