//! Tells a start that is at work from one that has come to rest, by the processor time it uses.

use std::time::{Duration, Instant};

use crate::process::Tree;

const PERIOD: Duration = Duration::from_secs(1);
/// A loop that polls for something uses less than one part in this many of a core.
const WORK_SHARE: u32 = 10;

#[derive(Default)]
pub struct Activity {
    /// When the processor time was last read, and how much it was.
    reading: Option<(Instant, Duration)>,
    rested: Duration,
}

impl Activity {
    /// Call it often. Once a second, it returns for how long the processes have been at rest.
    pub fn measure(&mut self, tree: impl FnOnce() -> Tree) -> Option<Duration> {
        let now = Instant::now();
        let (then, before) = *self.reading.get_or_insert((now, Duration::ZERO));
        if now < then + PERIOD {
            return None;
        }
        let used = tree().processor_time();
        self.reading = Some((now, used));
        self.rested = match used.abs_diff(before) * WORK_SHARE < now - then {
            true => self.rested + (now - then),
            false => Duration::ZERO,
        };
        Some(self.rested)
    }
}
