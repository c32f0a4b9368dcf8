//! A new client waits for the app's stop and start, and not for somebody else's long connection.
//!
//! These may pass the bound. Each is judged by what the clients saw, and not by zso's word.
//!
//! | Exception                                              | For how long            |
//! |--------------------------------------------------------|-------------------------|
//! | An overdue drain gives a younger connection its time   | `drainTimeout` more     |
//! | A graceful server waits for a connection's request     | Until that one has come |
//! | zso was killed                                         | Until the next one runs |

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::kills::Kill;
use crate::traffic::{Kind, Visit, overlap};

pub struct Waits {
    bound: Duration,
    drain_timeout: Duration,
    long_connections: Vec<Visit>,
    past_the_bound: Vec<Visit>,
    longest_within: Duration,
    /// How many waits each exception explains, and the longest.
    excepted: BTreeMap<&'static str, (u64, Duration)>,
}

impl Waits {
    pub fn new(bound: Duration, drain_timeout: Duration) -> Waits {
        Waits {
            bound,
            drain_timeout,
            long_connections: Vec::new(),
            past_the_bound: Vec::new(),
            longest_within: Duration::ZERO,
            excepted: BTreeMap::new(),
        }
    }

    pub fn record(&mut self, visit: &Visit) {
        if visit.kind != Kind::Request {
            self.long_connections.push(visit.clone());
        }
        match visit.wait.as_ref().map(|wait| wait.end - wait.start) {
            Some(length) if length > self.bound => self.past_the_bound.push(visit.clone()),
            Some(length) => self.longest_within = self.longest_within.max(length),
            None => {}
        }
    }

    /// Returns the first client whose wait no exception explains. All connections must have ended.
    pub fn judge(&mut self, kills: &[Kill]) -> Option<(Visit, String)> {
        for visit in std::mem::take(&mut self.past_the_bound) {
            let wait = visit.wait.as_ref().unwrap();
            let length = wait.end - wait.start;
            let Some(exception) = self.exception(&visit, wait, kills) else {
                return Some((visit, format!("waited {length:?} for its first answer")));
            };
            let (count, longest) = self.excepted.entry(exception).or_default();
            (*count, *longest) = (*count + 1, length.max(*longest));
        }
        None
    }

    fn exception(
        &self,
        visit: &Visit,
        wait: &Range<Instant>,
        kills: &[Kill],
    ) -> Option<&'static str> {
        let ended_with =
            |cause: &Range<Instant>| overlap(cause, wait) && wait.end < cause.end + self.bound;
        let others = || {
            let all = self.long_connections.iter();
            all.filter(|other| other.app == visit.app && other.ticket != visit.ticket)
        };
        // A drain is overdue only if an older connection held it while the younger one was let in.
        let is_younger = |young: &Visit| {
            let start = young.during.start;
            let before = start - self.drain_timeout..start;
            wait.end < start + self.drain_timeout + self.bound
                && others().any(|older| overlap(&older.during, &before))
        };
        let mut causes = others().filter(|other| ended_with(&other.during));
        // One that was lost to a kill has not learnt what its server was.
        let is_awaited = |other: &Visit| {
            other.kind == Kind::Silent && other.graceful.unwrap_or(!kills.is_empty())
        };
        if (kills.iter()).any(|kill| matches!(kill, Kill::Zso { during, .. } if ended_with(during)))
        {
            Some("a killed zso")
        } else if causes.clone().any(is_awaited) {
            Some("a graceful server's own stop")
        } else {
            causes.any(is_younger).then_some("an overdue drain")
        }
    }
}

impl fmt::Display for Waits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = BTreeMap::<_, u64>::new();
        for visit in &self.long_connections {
            *kinds.entry(visit.kind).or_default() += 1;
        }
        let longest = self.longest_within.as_millis();
        write!(f, "long connections {kinds:?}; longest wait {longest} ms")?;
        for (exception, (count, longest)) in &self.excepted {
            let longest = longest.as_millis();
            write!(f, ", but {count} of up to {longest} ms for {exception}")?;
        }
        match self.past_the_bound.len() {
            0 => Ok(()),
            count => write!(f, ", and {count} longer ones yet to be judged"),
        }
    }
}
