//! Many clients at once, bounded in count, and a tally of the instances that served them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::{Address, wait_until};

#[derive(Debug, Clone, Copy)]
pub struct Load {
    pub clients: usize,
    /// Of all clients together.
    pub connections: usize,
    /// Between one client's connections.
    pub pause: Duration,
}

impl Load {
    pub fn new(clients: usize, connections: usize) -> Load {
        Load {
            clients,
            connections,
            pause: Duration::ZERO,
        }
    }

    /// A connection every 5 ms from each client, until the flood is stopped.
    pub fn steady(clients: usize) -> Load {
        Load {
            pause: Duration::from_millis(5),
            ..Load::new(clients, 100_000)
        }
    }

    pub fn against(self, address: &Address) -> Flood {
        let address = address.clone();
        self.of(move || address.try_instance())
    }

    /// `ask` makes one connection, and returns the name of the instance that served it.
    pub fn of(self, ask: impl Fn() -> io::Result<String> + Clone + Send + 'static) -> Flood {
        let shared = Arc::new(Shared {
            remaining: AtomicUsize::new(self.connections),
            results: Mutex::default(),
        });
        let client = |_| {
            let (shared, ask) = (Arc::clone(&shared), ask.clone());
            thread::spawn(move || {
                while shared.take_turn() {
                    let result = ask();
                    if result.is_err() {
                        shared.end();
                    }
                    shared.results.lock().unwrap().push(result);
                    thread::sleep(self.pause);
                }
            })
        };
        Flood {
            began: Instant::now(),
            clients: (0..self.clients).map(client).collect(),
            shared,
        }
    }
}

struct Shared {
    remaining: AtomicUsize,
    results: Mutex<Vec<io::Result<String>>>,
}

impl Shared {
    fn take_turn(&self) -> bool {
        (self.remaining)
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1))
            .is_ok()
    }

    fn end(&self) {
        self.remaining.store(0, Ordering::SeqCst);
    }
}

/// Ends at the first lost connection, and when dropped.
pub struct Flood {
    began: Instant,
    clients: Vec<JoinHandle<()>>,
    shared: Arc<Shared>,
}

impl Flood {
    /// Waits until this many more connections have been made, or the flood is over.
    #[track_caller]
    pub fn let_pass(&self, connections: usize) {
        let made = || self.shared.results.lock().unwrap().len();
        let goal = made() + connections;
        wait_until("the flood to go on", || made() >= goal || self.is_over());
    }

    pub fn is_over(&self) -> bool {
        self.shared.remaining.load(Ordering::SeqCst) == 0
    }

    /// Ends the flood early, and asserts that no connection was lost.
    #[track_caller]
    pub fn stop(self) -> Tally {
        self.shared.end();
        self.finish()
    }

    /// Waits for the last connection, and asserts that none was lost.
    #[track_caller]
    pub fn finish(mut self) -> Tally {
        for client in self.clients.drain(..) {
            client.join().unwrap();
        }
        let results = self.shared.results.lock().unwrap();
        let lost: Vec<_> = results.iter().filter_map(|r| r.as_ref().err()).collect();
        assert!(lost.is_empty(), "lost, of {}: {lost:?}", results.len());
        let (mut places, mut served) = (HashMap::new(), Vec::new());
        for instance in results.iter().flatten() {
            let place = *places.entry(instance).or_insert(served.len());
            served.resize(places.len(), 0);
            served[place] += 1;
        }
        Tally {
            served,
            took: self.began.elapsed(),
        }
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.shared.end();
    }
}

#[derive(Debug)]
pub struct Tally {
    /// The connections of each instance, in the order of their first answers.
    pub served: Vec<usize>,
    took: Duration,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.served.iter().sum()
    }

    /// The least, the median and the most that an instance served. The last instance is left out,
    /// since the flood's end cut it short.
    #[track_caller]
    pub fn spread(&self) -> [usize; 3] {
        assert!(self.served.len() > 1, "nothing was recycled: {self:?}");
        let mut counts = self.served[..self.served.len() - 1].to_vec();
        counts.sort_unstable();
        [0, counts.len() / 2, counts.len() - 1].map(|place| counts[place])
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = self.spread();
        write!(
            f,
            "{} connections in {:.1?}, none lost; {} instances served {least} to {most}, median {median}",
            self.total(),
            self.took,
            self.served.len(),
        )
    }
}
