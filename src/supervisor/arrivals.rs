//! Reads the signals that count connections, in batches that are as long as the policy allows.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use mio::Interest;

use super::Supervisor;
use super::reactor::{AppId, Reactor, Source};
use crate::policy::{Event, News};
use crate::protocol::{Count, Lane};
use crate::sys::signals::{IoSignal, IoSignals};

/// Overflows that are closer together than this are one shortage.
const SHORTAGE_GAP: Duration = Duration::from_secs(600);

pub struct Arrivals {
    signals: IoSignals,
    /// The app that each descriptor belongs to, or last belonged to, counted from 1.
    owners: Vec<Option<NonZeroU32>>,
    /// Apps with clients that their policy has not heard of.
    unreported: Vec<AppId>,
    /// A timer, and not each signal, wakes the loop.
    batching: bool,
    last_overflow: Option<Instant>,
}

impl Arrivals {
    pub fn open(reactor: &Reactor) -> io::Result<Arrivals> {
        let signals = IoSignals::open()?;
        reactor.watch(&signals, Source::Arrivals, Interest::READABLE)?;
        Ok(Arrivals {
            signals,
            owners: Vec::new(),
            unreported: Vec::new(),
            batching: false,
            last_overflow: None,
        })
    }

    /// Has the app's tallies read, which may hold clients that came before it had the sockets.
    pub fn review(&mut self, id: AppId) {
        self.unreported.push(id);
    }

    /// Returns whether this is the first listener with its number.
    pub fn route(&mut self, socket: BorrowedFd<'_>, id: AppId) -> bool {
        let fd = socket.as_raw_fd() as usize;
        self.owners.resize(self.owners.len().max(fd + 1), None);
        let owner = NonZeroU32::MIN.saturating_add(id as u32);
        self.owners[fd].replace(owner).is_none()
    }
}

impl Supervisor {
    /// Brings the tallies up to date. Returns whether there was any signal.
    pub(super) fn collect_arrivals(&mut self) -> bool {
        let Arrivals {
            signals,
            owners,
            unreported,
            last_overflow,
            ..
        } = &mut self.arrivals;
        let (mut any, mut deletion) = (false, false);
        signals.read(|signal| {
            // One that overflowed may have been a deletion too.
            deletion |= !matches!(signal, IoSignal::Arrival(_));
            if matches!(signal, IoSignal::Deletion) {
                return;
            }
            any = true;
            let IoSignal::Arrival(fd) = signal else {
                let last = last_overflow.replace(Instant::now());
                if last.is_none_or(|last| last.elapsed() > SHORTAGE_GAP) {
                    log::warn!(
                        "the queue of signals is full (ulimit -i), so some connections go uncounted"
                    );
                }
                let listeners = self
                    .apps
                    .iter_mut()
                    .flat_map(|(_, entry)| &mut entry.listeners);
                return listeners.for_each(|listener| listener.tallies.go_blind());
            };
            let Some(id) = owners
                .get(fd as usize)
                .copied()
                .flatten()
                .map(|owner| owner.get() as AppId - 1)
            else {
                return;
            };
            for listener in self
                .apps
                .get_mut(id)
                .into_iter()
                .flat_map(|entry| &mut entry.listeners)
            {
                let is_it = |&lane: &Lane| {
                    listener
                        .socket(lane)
                        .is_some_and(|socket| socket.as_raw_fd() == fd)
                };
                if let Some(lane) = Lane::BOTH.into_iter().find(is_it) {
                    listener.tallies[lane].arrive();
                }
            }
            if unreported.last() != Some(&id) {
                unreported.push(id);
            }
        });
        if deletion {
            self.on_deletion();
        }
        any
    }

    /// Tells the policies of the clients that have been collected.
    pub(super) fn report_arrivals(&mut self) {
        while let Some(id) = self.arrivals.unreported.pop() {
            let Some(entry) = self.apps.get_mut(id) else {
                continue;
            };
            for lane in Lane::BOTH {
                let clients: u32 = entry
                    .listeners
                    .iter_mut()
                    .map(|listener| listener.tallies.take_clients(lane))
                    .sum();
                if clients > 0 {
                    self.histories[id]
                        .counters
                        .add(Count::Connections, clients.into());
                    self.events
                        .push_back((id, Event::On(lane, News::Arrived { clients })));
                }
            }
        }
    }

    pub(super) fn on_arrivals(&mut self) {
        let any = self.collect_arrivals();
        self.settle_events();
        let now = Instant::now();
        let awake = self.awake.iter().map(|&id| &self.apps[id]);
        let batch = awake
            .filter_map(|entry| entry.policy.batch(now, &entry.app.settings))
            .min();
        let mut batch = batch.filter(|batch| any && !batch.is_zero());
        let Arrivals {
            signals, batching, ..
        } = &mut self.arrivals;
        if batch.is_some() && !*batching {
            self.reactor.unwatch(&*signals);
        } else if batch.is_none()
            && *batching
            && self
                .reactor
                .watch(&*signals, Source::Arrivals, Interest::READABLE)
                .is_err()
        {
            batch = Some(Duration::from_millis(1));
        }
        *batching = batch.is_some();
        self.reactor
            .set_timer(Source::Arrivals, batch.map(|batch| now + batch));
    }

    /// A new instance may allow a shorter batch than the one that is under way.
    pub(super) fn end_batch(&mut self) {
        if self.arrivals.batching {
            self.reactor.set_timer(Source::Arrivals, Instant::now());
        }
    }
}
