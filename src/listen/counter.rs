//! Counts the connections of one lane without accepting any.
//!
//! The kernel raises one signal for each connection that joins the queue. Whatever the signals
//! have announced and the queue no longer holds, somebody has accepted.

use std::mem::{replace, take};
use std::ops::{Index, IndexMut};
use std::sync::LazyLock;

use crate::protocol::{Lane, PerLane, Queue};

/// Those of a listener's lanes. While both are blank, as in sleep, they take no memory.
#[derive(Default)]
pub struct ArrivalCounters(Option<Box<PerLane<ArrivalCounter>>>);

static BLANK: LazyLock<ArrivalCounter> = LazyLock::new(ArrivalCounter::default);

impl Index<Lane> for ArrivalCounters {
    type Output = ArrivalCounter;

    fn index(&self, lane: Lane) -> &ArrivalCounter {
        self.0.as_ref().map_or(&BLANK, |counters| &counters[lane])
    }
}

impl IndexMut<Lane> for ArrivalCounters {
    fn index_mut(&mut self, lane: Lane) -> &mut ArrivalCounter {
        &mut self.0.get_or_insert_default()[lane]
    }
}

impl ArrivalCounters {
    pub fn mark_count_lost(&mut self) {
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self[lane].mark_count_lost());
    }

    /// The clients that have arrived since the last call.
    pub fn take_clients(&mut self, lane: Lane) -> u32 {
        let clients = self.0.as_mut().map(|counters| &mut counters[lane].clients);
        let clients = clients.map_or(0, take);
        self.rest();
        clients
    }

    pub fn observe(&mut self, lane: Lane, length: u32) -> Queue {
        let queue = self[lane].observe(length);
        self.rest();
        queue
    }

    fn rest(&mut self) {
        self.0
            .take_if(|counters| counters.0.iter().all(|counter| *counter == *BLANK));
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct ArrivalCounter {
    /// The length that the queue would have if nobody had accepted since the last observation.
    expected: i32,
    /// Clients that `take_clients` has not yet returned.
    clients: u32,
    /// zso's probe is at the head of the queue.
    probe_queued: bool,
    /// How many probes' signals have not been read.
    probes_unheard: u8,
    /// The memory that a UDP queue took at the last observation, and whether a datagram has joined
    /// it since.
    bytes: u32,
    grown: bool,
    stamp: u32,
    moved: bool,
    blind: bool,
}

impl ArrivalCounter {
    pub fn arrive(&mut self) {
        self.expected = self.expected.saturating_add(1);
        self.grown = self.bytes > 0;
        match self.probes_unheard.checked_sub(1) {
            Some(rest) => self.probes_unheard = rest,
            None => self.clients = self.clients.saturating_add(1),
        }
    }

    /// Some arrivals have raised no signal, or may not have.
    pub fn mark_count_lost(&mut self) {
        (self.blind, self.probes_unheard) = (true, 0);
    }

    /// zso itself has accepted a connection, perhaps before it has read its signal.
    pub fn remove(&mut self) {
        self.expected -= 1;
        self.probe_queued = false;
    }

    /// zso has connected, as the `first` in the queue or behind others.
    pub fn probe(&mut self, first: bool) {
        self.probe_queued |= first;
        self.probes_unheard = self.probes_unheard.saturating_add(1);
    }

    /// zso has accepted a connection for the lane's instance.
    pub fn serve(&mut self) {
        self.moved = true;
    }

    /// The kernel does not count a UDP queue. But the app has read from it if the `stamp` of the
    /// last datagram read has changed, or if the queue's memory has not grown with the arrivals.
    /// Each sign can fail: an app may take the stamps itself, and memory is freed in batches.
    pub fn estimate_datagrams(&mut self, bytes: u32, stamp: u32) -> u32 {
        let (before, grown) = (replace(&mut self.bytes, bytes), take(&mut self.grown));
        let was_read =
            replace(&mut self.stamp, stamp) != stamp || bytes < before || bytes == before && grown;
        self.moved |= was_read;
        match bytes {
            0 => 0,
            _ if was_read => 1,
            _ => self.expected.max(1) as u32,
        }
    }

    /// zso itself has read a datagram, with this stamp.
    pub fn discard_datagram(&mut self, stamp: u32) {
        (self.stamp, self.bytes, self.grown) = (stamp, 0, false);
    }

    /// The clients in the queue whose signals have been read, as of the last observation.
    pub fn announced(&self) -> u32 {
        (self.expected - i32::from(self.probe_queued)).max(0) as u32
    }

    /// Takes in the queue's real length, which must be read after the signals, so that an
    /// arrival between the two can only hide an `accept` until the next observation. Returns how
    /// many clients wait.
    pub fn compare(&mut self, length: u32) -> u32 {
        let moved = (length as i32) < self.expected;
        self.moved |= moved;
        self.probe_queued &= !moved && length > 0;
        if moved || self.blind {
            self.expected = length as i32;
        }
        length - u32::from(self.probe_queued)
    }

    /// As `compare`, and reports what has happened since the last observation.
    fn observe(&mut self, length: u32) -> Queue {
        let waiting = self.compare(length);
        Queue {
            waiting,
            moved: take(&mut self.moved),
            blind: take(&mut self.blind),
            ..Queue::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_accept_shows_although_the_queue_is_no_shorter() {
        let mut counter = ArrivalCounter::default();
        counter.arrive();
        assert!(!counter.observe(1).moved);
        counter.arrive();
        assert!(counter.observe(1).moved);
        assert_eq!(counter.clients, 2);
    }

    #[test]
    fn an_arrival_seen_before_its_signal_is_not_an_accept() {
        let mut counter = ArrivalCounter::default();
        assert_eq!(counter.observe(1).waiting, 1);
        counter.arrive();
        assert!(!counter.observe(1).moved);
    }

    #[test]
    fn the_probe_is_no_client() {
        let mut counter = ArrivalCounter::default();
        counter.probe(true);
        counter.arrive();
        assert_eq!((counter.observe(1).waiting, counter.clients), (0, 0));
        counter.arrive();
        assert_eq!(counter.observe(2).waiting, 1);
        assert_eq!(
            counter.observe(1),
            Queue {
                waiting: 1,
                moved: true,
                ..Queue::default()
            }
        );
    }

    #[test]
    fn counting_resumes_after_lost_signals() {
        let mut counter = ArrivalCounter::default();
        counter.mark_count_lost();
        assert!(counter.observe(5).blind);
        assert_eq!(
            counter.observe(4),
            Queue {
                waiting: 4,
                moved: true,
                ..Queue::default()
            }
        );
    }
}
