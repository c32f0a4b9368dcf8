//! What the `busy` command has said about an instance's own work.

use std::time::{Duration, Instant};

use super::{Action, PolicyContext};
use crate::protocol::Lane;

/// How long "not busy" is believed.
const FRESH: Duration = Duration::from_secs(2);
/// The time between two questions to a busy app.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Clone, Copy)]
pub struct Busy {
    answer: BusyAnswer,
    /// A client has been there since the question, and may have begun a job.
    stale: bool,
}

#[derive(Debug, Default, Clone, Copy)]
enum BusyAnswer {
    #[default]
    None,
    Awaited {
        was_busy: bool,
    },
    Busy {
        at: Instant,
    },
    Free {
        at: Instant,
    },
}

impl Busy {
    pub fn outdate(&mut self) {
        self.stale = true;
    }

    pub fn on_event(&mut self, busy: bool, now: Instant) {
        self.answer = if busy {
            BusyAnswer::Busy { at: now }
        } else {
            BusyAnswer::Free { at: now }
        };
    }

    pub fn is_busy(&self) -> bool {
        matches!(
            self.answer,
            BusyAnswer::Busy { .. } | BusyAnswer::Awaited { was_busy: true }
        )
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.answer, BusyAnswer::Awaited { .. })
    }

    /// Whether the app is known to have no work, and with `strict` to have got none since.
    /// Asks if that is due.
    pub fn is_free(&mut self, strict: bool, lane: Lane, cx: &mut PolicyContext<'_>) -> bool {
        match self.answer {
            _ if cx.settings.busy.is_none() => {
                self.answer = BusyAnswer::None;
                return true;
            }
            BusyAnswer::Free { at } if cx.now < at + FRESH && !(strict && self.stale) => {
                return true;
            }
            BusyAnswer::Awaited { .. } => {}
            BusyAnswer::Busy { at } if cx.now < at + PERIOD => {}
            BusyAnswer::None | BusyAnswer::Busy { .. } | BusyAnswer::Free { .. } => {
                *self = Busy {
                    answer: BusyAnswer::Awaited {
                        was_busy: self.is_busy(),
                    },
                    stale: false,
                };
                cx.act(Action::AskBusy(lane));
            }
        }
        false
    }

    /// Puts a deadline off until there can be a new answer.
    pub fn defer(&self, deadline: Option<Instant>) -> Option<Instant> {
        match self.answer {
            BusyAnswer::Awaited { .. } => None,
            BusyAnswer::Busy { at } => Some(deadline?.max(at + PERIOD)),
            BusyAnswer::None | BusyAnswer::Free { .. } => deadline,
        }
    }
}
