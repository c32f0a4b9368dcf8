//! Notices a queue that running instances do not take from, so that no client waits for good.

use std::time::{Duration, Instant};

use super::{Action, PolicyContext};
use crate::protocol::{Lane, Observation, Queue};

/// How long clients wait at an address that the instance is known not to serve.
const IGNORED_TIMEOUT: Duration = Duration::from_millis(250);

/// One address of one instance.
#[derive(Debug, Default, Clone, Copy)]
pub struct Stall {
    service: AddressState,
    stuck_since: Option<Instant>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum AddressState {
    #[default]
    Unknown,
    Served,
    /// Clients have waited here in vain, and none was ever accepted.
    Ignored,
}

impl Stall {
    pub fn observe(&mut self, queue: Queue, now: Instant) {
        if queue.moved {
            (self.service, self.stuck_since) = (AddressState::Served, None);
        }
        self.stuck_since = (queue.waiting > 0).then(|| self.stuck_since.unwrap_or(now));
    }

    /// The instance could not have taken a client until now.
    pub fn restart(&mut self, now: Instant) {
        self.stuck_since = self.stuck_since.and(Some(now));
    }

    /// Its clients have been sent away.
    pub fn forget_wait(&mut self) {
        self.stuck_since = None;
    }

    pub fn postpone(&mut self, time: Duration, now: Instant) {
        self.stuck_since = self.stuck_since.map(|since| now.min(since + time));
    }

    pub fn is_served(&self) -> bool {
        self.service == AddressState::Served
    }

    /// Whether the instance has never taken a client here, although it has had time to.
    pub fn is_ignored(&self, now: Instant) -> bool {
        !self.is_served() && self.has_lasted(IGNORED_TIMEOUT, now)
    }

    pub fn has_lasted(&self, time: Duration, now: Instant) -> bool {
        self.stuck_since.is_some_and(|since| now >= since + time)
    }

    /// When the queue will have stood still for too long.
    pub fn deadline(&self, timeout: Option<Duration>) -> Option<Instant> {
        let timeout = match self.service {
            AddressState::Ignored => IGNORED_TIMEOUT,
            AddressState::Unknown | AddressState::Served => timeout?,
        };
        Some(self.stuck_since? + timeout)
    }

    /// If the queue has stood still for too long, starts the wait anew and tells what was
    /// known of the address.
    pub fn expire(&mut self, timeout: Option<Duration>, now: Instant) -> Option<AddressState> {
        self.deadline(timeout).filter(|&deadline| now >= deadline)?;
        let known = self.service;
        self.stuck_since = None;
        if known == AddressState::Unknown {
            self.service = AddressState::Ignored;
        }
        Some(known)
    }
}

/// The addresses whose clients an instance has left behind, and since when. A [`Stall`] ends with
/// its instance, so it misses those that one short-lived instance after another passes over.
#[derive(Debug, Default)]
pub struct AbandonedQueues(Vec<(usize, Instant)>);

impl AbandonedQueues {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets those that have gone, or whose queue an instance has taken from.
    pub fn observe(&mut self, observation: &Observation, has_instance: impl Fn(Lane) -> bool) {
        self.0.retain(|&(address, _)| {
            observation.queues.get(address).is_some_and(|queues| {
                queues.0.iter().any(|queue| queue.waiting > 0)
                    && !Lane::BOTH
                        .into_iter()
                        .any(|lane| queues[lane].moved && has_instance(lane))
            })
        });
    }

    /// The lane's instance has been ready, and has ended.
    pub fn pass_over(&mut self, lane: Lane, observation: &Observation, cx: &mut PolicyContext<'_>) {
        for (address, _) in observation
            .lane(lane)
            .enumerate()
            .filter(|(_, queue)| queue.waiting > 0)
        {
            match self.0.iter().position(|&(known, _)| known == address) {
                None => self.0.push((address, cx.now)),
                Some(index) if cx.has_passed(self.0[index].1, cx.settings.start_timeout) => {
                    self.0.swap_remove(index);
                    cx.act(Action::Refuse {
                        lane,
                        address: Some(address),
                    });
                }
                Some(_) => {}
            }
        }
    }
}
