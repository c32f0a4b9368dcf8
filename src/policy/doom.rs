//! The wish that an instance should go. When it does go depends on the app's other lane.

use super::Haste;
use crate::protocol::StopReason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Doom {
    pub reason: StopReason,
    pub manner: Manner,
    /// The instance goes on serving everyone for as long as it has long connections.
    pub can_wait: bool,
    /// See [`Haste::Brief`].
    pub is_brief: bool,
}

/// From the mildest to the harshest. Of two wishes, the harsher holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Manner {
    /// Any client calls it off.
    IfIdle,
    /// To be replaced, and nobody is waiting for that.
    Calm,
    /// To be replaced, and somebody is.
    Hurried,
    /// With no replacement, once it has taken the clients that it was started for.
    Patient,
    Firm,
    /// With no drain.
    Now,
    /// With no drain, and only a moment before KILL.
    Abort,
}

impl Doom {
    pub fn new(reason: StopReason, manner: Manner) -> Doom {
        Doom {
            reason,
            manner,
            can_wait: false,
            is_brief: false,
        }
    }

    pub fn requested(manner: Manner) -> Doom {
        Doom::new(StopReason::Requested, manner)
    }

    pub fn retiring(haste: Haste) -> Doom {
        Doom {
            can_wait: haste == Haste::Gentle,
            is_brief: haste == Haste::Brief,
            ..Doom::requested(match haste {
                Haste::Gentle | Haste::Drain | Haste::Brief => Manner::Patient,
                Haste::Now => Manner::Now,
                Haste::Abort => Manner::Abort,
            })
        }
    }

    pub fn gently(self) -> Doom {
        Doom {
            can_wait: self.manner < Manner::Now,
            ..self
        }
    }

    /// Whether another app of its `exclusive` name is to have a turn.
    pub fn ends_turn(self) -> bool {
        (self.reason, self.manner) == (StopReason::Pressure, Manner::Patient)
    }

    /// Whether it is zso's own idea, which gives way to the app's own work.
    pub fn is_automatic(self) -> bool {
        use StopReason::*;
        match self.reason {
            Idle | MaxRequests | MaxMemory | MaxAge | Pressure => true,
            Exited | Crashed | Unhealthy | Requested => false,
        }
    }

    pub fn is_replacement(self) -> bool {
        matches!(self.manner, Manner::Calm | Manner::Hurried)
    }

    pub fn merge(self, newer: Doom) -> Doom {
        let overrides =
            self.is_automatic() && (!newer.is_automatic() || newer.manner > self.manner);
        Doom {
            reason: if overrides { newer.reason } else { self.reason },
            manner: self.manner.max(newer.manner),
            can_wait: [self, newer]
                .iter()
                .all(|doom| doom.can_wait || doom.manner == Manner::IfIdle),
            is_brief: self.is_brief || newer.is_brief,
        }
    }
}
