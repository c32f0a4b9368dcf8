//! What has happened to an app since the supervisor started, for the metrics.

use std::time::Duration;

use super::StopReason;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    pub start_times: Histogram,
    /// By the reason's number.
    stops: [u32; StopReason::Requested as usize + 1],
    /// Connections that were unfinished when the stop signal went out.
    pub cut: u64,
    pub fallbacks: u64,
}

impl Counters {
    pub fn stops(&self, reason: StopReason) -> u32 {
        self.stops[reason as usize]
    }

    pub fn count_stop(&mut self, reason: StopReason) {
        self.stops[reason as usize] = self.stops(reason).wrapping_add(1);
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Histogram {
    /// How many times were at most the bound with the same index.
    pub at_most: [u32; Histogram::BOUNDS.len()],
    pub count: u32,
    pub seconds: f64,
}

impl Histogram {
    /// In seconds.
    pub const BOUNDS: [f64; 10] = [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0];

    pub fn add(&mut self, time: Duration) {
        for (count, bound) in self.at_most.iter_mut().zip(Histogram::BOUNDS) {
            *count = count.wrapping_add((time.as_secs_f64() <= bound).into());
        }
        (self.count, self.seconds) = (
            self.count.wrapping_add(1),
            self.seconds + time.as_secs_f64(),
        );
    }
}
