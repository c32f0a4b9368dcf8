//! The little that zso says on a connection itself. Nothing here blocks: each type does what
//! it can with its sockets, and is called again when one of them is ready.

mod admin;
mod copy_buffer;
mod fallback;
mod probe;
mod relay;
#[cfg(test)]
mod tests;

pub use admin::{AdminConnection, Availability, Dialect, Query, Report};
pub use copy_buffer::CopyBuffer;
pub use fallback::{Page, Refusal};
pub use probe::{Probe, ProbeRequest};
pub use relay::{Readable, Relay};

/// What a connection needs after its turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// One of its sockets to become ready.
    Wait,
    /// Another turn, after the others have had theirs.
    Again,
    Close,
}
