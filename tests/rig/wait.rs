//! Waiting for an event, and watching that none happens.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Far more than anything takes on a busy machine, and less than zso's default timeouts, so that a
/// wait which only such a timeout would end is a failure.
pub const DEADLINE: Duration = Duration::from_secs(25);

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(25)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// For promises that something does not happen, which only the passing of time can show.
#[track_caller]
pub fn holds_for(seconds: f64, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed().as_secs_f64() < seconds {
        sleep(Duration::from_millis(20));
        assert!(condition(), "after {:?}, not so: {what}", start.elapsed());
    }
}
