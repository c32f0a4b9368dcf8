//! Bounds the processor time of work that is only for show.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// In the long run the work gets one part in this many of a core.
const SHARE: u32 = 50;
/// It may be this far ahead of that.
const BURST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct CpuBudget {
    repaid_at: Option<Instant>,
}

impl CpuBudget {
    pub fn is_spent(&self) -> bool {
        (self.repaid_at).is_some_and(|at| at > Instant::now() + BURST * SHARE)
    }

    pub fn spend(&mut self, time: Duration) {
        let now = Instant::now();
        self.repaid_at = Some(self.repaid_at.map_or(now, |at| at.max(now)) + time * SHARE);
    }
}

/// Also returns the processor time that the work took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let used =
        || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Into::into);
    let before = used();
    (work(), used().saturating_sub(before))
}
