//! What has happened to an app since the supervisor started. Thousands of sleeping apps keep
//! these, so they are narrow until one needs more.

use std::time::Duration;

use super::states::StopReason;

/// The upper ends of the start times' buckets, in seconds. One more bucket takes the rest.
pub const BOUNDS: [f64; 10] = [0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0];

const FIRST_STOP: usize = 4;
const FIRST_BUCKET: usize = FIRST_STOP + StopReason::Requested as usize + 1;
const COUNTS: usize = FIRST_BUCKET + BOUNDS.len() + 1;

#[derive(Debug, Clone, Copy)]
pub enum Count {
    Starts,
    Connections,
    /// Connections that were open when an app without `graceful` got its stop signal.
    Cut,
    Fallbacks,
    Stops(StopReason),
    /// The starts whose time fell in this bucket.
    Ready(usize),
}

impl Count {
    fn index(self) -> usize {
        match self {
            Count::Starts => 0,
            Count::Connections => 1,
            Count::Cut => 2,
            Count::Fallbacks => 3,
            Count::Stops(reason) => FIRST_STOP + reason as usize,
            Count::Ready(bucket) => FIRST_BUCKET + bucket,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Counters {
    counts: Counts,
    /// The sum of the start times.
    pub start_seconds: f64,
}

#[derive(Debug, Clone, PartialEq)]
enum Counts {
    Narrow([u16; COUNTS]),
    Wide(Box<[u64; COUNTS]>),
}

impl Default for Counts {
    fn default() -> Counts {
        Counts::Narrow([0; COUNTS])
    }
}

impl Counters {
    pub fn get(&self, count: Count) -> u64 {
        match &self.counts {
            Counts::Narrow(counts) => counts[count.index()].into(),
            Counts::Wide(counts) => counts[count.index()],
        }
    }

    pub fn add(&mut self, count: Count, change: i64) {
        let value = self.get(count).wrapping_add_signed(change);
        match (&mut self.counts, u16::try_from(value)) {
            (Counts::Narrow(counts), Ok(value)) => counts[count.index()] = value,
            (Counts::Wide(counts), _) => counts[count.index()] = value,
            (Counts::Narrow(counts), Err(_)) => {
                self.counts = Counts::Wide(Box::new(counts.map(u64::from)));
                self.add(count, change);
            }
        }
    }

    pub fn add_start_time(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        let bucket = BOUNDS.partition_point(|&bound| bound < seconds);
        self.add(Count::Ready(bucket), 1);
        self.start_seconds += seconds;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_outgrows_its_room_keeps_its_value_and_the_others() {
        let mut counters = Counters::default();
        counters.add(Count::Starts, 7);
        counters.add_start_time(Duration::from_millis(50));
        counters.add_start_time(Duration::from_secs(61));
        for _ in 0..3 {
            counters.add(Count::Connections, 40_000);
        }
        counters.add(Count::Connections, -1);
        let counts = [
            Count::Connections,
            Count::Starts,
            Count::Ready(1),
            Count::Ready(BOUNDS.len()),
            Count::Cut,
        ];
        assert_eq!(
            counts.map(|count| counters.get(count)),
            [119_999, 7, 1, 1, 0]
        );
    }
}
