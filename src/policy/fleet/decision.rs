//! What the fleet decides, and what each app hears of it.

/// What the fleet tells an app.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FleetCommand {
    Start,
    /// The clients that wait get the fallback.
    Refuse,
    /// Hibernate or stop, if idle.
    Yield,
    /// Finish the clients that you have, and stop.
    EndTurn,
    /// An app has given up waiting for your turn to end.
    KeepTurn,
    Evict,
    FreshLease,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    MaxRunning,
    Memory,
    MinFreeMemory,
    MaxLoad,
}

/// Why an app cannot start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockedBy<Id> {
    MaxStarting,
    Limit(Limit),
    /// This app has its `exclusive` name, or is next to.
    Holder(Id),
    /// It needs its memory back to stop, and other apps that are stopping have that memory.
    Stops,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FleetDecision<Id> {
    Start(Id),
    Wait(Id, BlockedBy<Id>),
    Refuse(Id, BlockedBy<Id>),
    Yield {
        app: Id,
        limit: Limit,
        to: Option<Id>,
    },
    EndTurn {
        app: Id,
        to: Id,
    },
    KeepTurn(Id),
    Evict(Id),
    FreshLease(Id),
    /// So many of the watched apps have missed their renewal that none is evicted.
    Hold {
        missed: usize,
        watched: usize,
    },
    /// That has ended, because they have recovered or by `maxHold`.
    Release {
        recovered: bool,
    },
}
