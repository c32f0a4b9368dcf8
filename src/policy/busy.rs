//! What the `busy` command has said about an instance's own work.

use std::time::{Duration, Instant};

use super::{Action, Turn};
use crate::protocol::Lane;

/// How long "not busy" is believed.
const FRESH: Duration = Duration::from_secs(2);
/// The time between two questions to a busy app.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Clone, Copy)]
pub struct Busy {
    answer: Answer,
    /// A client has been there since the question, and may have begun a job.
    stale: bool,
}

#[derive(Debug, Default, Clone, Copy)]
enum Answer {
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

    pub fn hear(&mut self, busy: bool, now: Instant) {
        self.answer = if busy {
            Answer::Busy { at: now }
        } else {
            Answer::Free { at: now }
        };
    }

    pub fn is_busy(&self) -> bool {
        matches!(
            self.answer,
            Answer::Busy { .. } | Answer::Awaited { was_busy: true }
        )
    }

    /// Whether the app is known to have no work, and with `strict` to have got none since.
    /// Asks if that is due.
    pub fn is_free(&mut self, strict: bool, lane: Lane, turn: &mut Turn<'_>) -> bool {
        match self.answer {
            _ if turn.rules.busy.is_none() => {
                self.answer = Answer::None;
                return true;
            }
            Answer::Free { at } if turn.now < at + FRESH && !(strict && self.stale) => return true,
            Answer::Awaited { .. } => {}
            Answer::Busy { at } if turn.now < at + PERIOD => {}
            Answer::None | Answer::Busy { .. } | Answer::Free { .. } => {
                *self = Busy {
                    answer: Answer::Awaited {
                        was_busy: self.is_busy(),
                    },
                    stale: false,
                };
                turn.act(Action::AskBusy(lane));
            }
        }
        false
    }

    /// Puts a deadline off until there can be news.
    pub fn defer(&self, deadline: Option<Instant>) -> Option<Instant> {
        match self.answer {
            Answer::Awaited { .. } => None,
            Answer::Busy { at } => Some(deadline?.max(at + PERIOD)),
            Answer::None | Answer::Free { .. } => deadline,
        }
    }
}
