//! Notices a queue that running instances do not take from, so that no client waits for good.

use std::time::{Duration, Instant};

use super::{Action, Turn};
use crate::protocol::{Lane, Queue, Sight};

/// How long clients wait at an address that the instance is known not to serve.
const SHUNNED_PATIENCE: Duration = Duration::from_millis(250);

/// One address of one instance.
#[derive(Debug, Default, Clone, Copy)]
pub struct Stall {
    service: Service,
    stuck_since: Option<Instant>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    #[default]
    Unknown,
    Served,
    /// Clients have waited here in vain, and none was ever accepted.
    Shunned,
}

impl Stall {
    pub fn see(&mut self, queue: Queue, now: Instant) {
        if queue.moved {
            (self.service, self.stuck_since) = (Service::Served, None);
        }
        self.stuck_since = (queue.waiting > 0).then(|| self.stuck_since.unwrap_or(now));
    }

    /// The instance could not have taken a client until now.
    pub fn restart(&mut self, now: Instant) {
        self.stuck_since = self.stuck_since.and(Some(now));
    }

    pub fn is_served(&self) -> bool {
        self.service == Service::Served
    }

    /// Whether the instance has never taken a client here, although it has had time to.
    pub fn is_ignored(&self, now: Instant) -> bool {
        !self.is_served()
            && self
                .stuck_since
                .is_some_and(|since| now >= since + SHUNNED_PATIENCE)
    }

    /// When the queue will have stood still for too long.
    pub fn deadline(&self, patience: Option<Duration>) -> Option<Instant> {
        let patience = match self.service {
            Service::Shunned => SHUNNED_PATIENCE,
            Service::Unknown | Service::Served => patience?,
        };
        Some(self.stuck_since? + patience)
    }

    /// If the queue has stood still for too long, starts the wait anew and tells what was
    /// known of the address.
    pub fn expire(&mut self, patience: Option<Duration>, now: Instant) -> Option<Service> {
        self.deadline(patience)
            .filter(|&deadline| now >= deadline)?;
        let known = self.service;
        self.stuck_since = None;
        if known == Service::Unknown {
            self.service = Service::Shunned;
        }
        Some(known)
    }
}

/// The addresses whose clients an instance has left behind, and since when. A [`Stall`] ends with
/// its instance, so it misses those that one short-lived instance after another passes over.
#[derive(Debug, Default)]
pub struct Leftovers(Vec<(usize, Instant)>);

impl Leftovers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets those that have gone, or whose queue an instance has taken from.
    pub fn see(&mut self, sight: &Sight, has_instance: impl Fn(Lane) -> bool) {
        self.0.retain(|&(address, _)| {
            sight.queues.get(address).is_some_and(|queues| {
                queues.0.iter().any(|queue| queue.waiting > 0)
                    && !Lane::BOTH
                        .into_iter()
                        .any(|lane| queues[lane].moved && has_instance(lane))
            })
        });
    }

    /// The lane's instance has been ready, and has ended.
    pub fn pass_over(&mut self, lane: Lane, sight: &Sight, turn: &mut Turn<'_>) {
        for (address, _) in sight
            .lane(lane)
            .enumerate()
            .filter(|(_, queue)| queue.waiting > 0)
        {
            match self.0.iter().position(|&(known, _)| known == address) {
                None => self.0.push((address, turn.now)),
                Some(index) if turn.has_passed(self.0[index].1, turn.rules.start_timeout) => {
                    self.0.swap_remove(index);
                    turn.act(Action::Refuse {
                        lane,
                        address: Some(address),
                    });
                }
                Some(_) => {}
            }
        }
    }
}
