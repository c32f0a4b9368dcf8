//! Notices a queue that a running instance does not take from, so that no client waits for good.

use std::time::{Duration, Instant};

use crate::protocol::Queue;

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

    pub fn is_served(&self) -> bool {
        self.service == Service::Served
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
