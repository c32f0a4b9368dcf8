//! An app's listeners as the loop uses them: watching its lanes, counting its arrivals, and
//! observing its connections.

pub mod arrivals;
pub mod bound_app;
pub mod observer;
pub mod self_connections;
