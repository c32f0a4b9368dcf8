//! The request that an instance stop. When it does stop depends on the app's other lane.

use super::ShutdownMode;
use crate::protocol::StopReason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StopRequest {
    pub reason: StopReason,
    pub mode: StopMode,
    /// The instance goes on serving everyone for as long as it has long connections.
    pub can_wait: bool,
    /// See [`ShutdownMode::Brief`].
    pub is_brief: bool,
}

/// From the mildest to the harshest. Of two requests, the harsher holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum StopMode {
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

impl StopRequest {
    pub fn new(reason: StopReason, mode: StopMode) -> StopRequest {
        StopRequest {
            reason,
            mode,
            can_wait: false,
            is_brief: false,
        }
    }

    pub fn requested(mode: StopMode) -> StopRequest {
        StopRequest::new(StopReason::Requested, mode)
    }

    pub fn shutting_down(shutdown_mode: ShutdownMode) -> StopRequest {
        StopRequest {
            can_wait: shutdown_mode == ShutdownMode::Gentle,
            is_brief: shutdown_mode == ShutdownMode::Brief,
            ..StopRequest::requested(match shutdown_mode {
                ShutdownMode::Gentle | ShutdownMode::Drain | ShutdownMode::Brief => {
                    StopMode::Patient
                }
                ShutdownMode::Now => StopMode::Now,
                ShutdownMode::Abort => StopMode::Abort,
            })
        }
    }

    pub fn gently(self) -> StopRequest {
        StopRequest {
            can_wait: self.mode < StopMode::Now,
            ..self
        }
    }

    /// Whether another app of its `exclusive` name is to have a turn.
    pub fn ends_turn(self) -> bool {
        (self.reason, self.mode) == (StopReason::Pressure, StopMode::Patient)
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
        matches!(self.mode, StopMode::Calm | StopMode::Hurried)
    }

    /// Whether a user has asked for the replacement.
    pub fn is_restart(self) -> bool {
        self.is_replacement() && !self.is_automatic()
    }

    pub fn merge(self, newer: StopRequest) -> StopRequest {
        let overrides = self.is_automatic() && (!newer.is_automatic() || newer.mode > self.mode);
        StopRequest {
            reason: if overrides { newer.reason } else { self.reason },
            mode: self.mode.max(newer.mode),
            can_wait: [self, newer]
                .iter()
                .all(|stop_request| stop_request.can_wait || stop_request.mode == StopMode::IfIdle),
            is_brief: self.is_brief || newer.is_brief,
        }
    }
}
