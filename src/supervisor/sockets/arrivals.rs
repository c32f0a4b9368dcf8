//! Reads the signals that count connections, in batches that are as long as the policy allows.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use mio::Interest;

use crate::supervisor::ids::AppId;
use crate::supervisor::reactor::{Io, Reactor};
use crate::sys::signals::{IoSignal, IoSignals};

/// Overflows that are closer together than this are one shortage.
const SHORTAGE_GAP: Duration = Duration::from_secs(600);
const NOBODY: AppId = AppId(0);

pub struct Arrivals {
    signals: IoSignals,
    /// The app that each descriptor belongs to, or last belonged to.
    owners: Vec<AppId>,
    /// Apps with clients that their policy has not heard of.
    unreported: Vec<AppId>,
    /// A timer, and not each signal, wakes the loop.
    is_batching: bool,
    last_overflow: Option<Instant>,
}

/// What one read has brought beside the arrivals themselves.
#[derive(Default)]
pub struct Batch {
    pub has_arrivals: bool,
    /// Signals were dropped, so every count may be short.
    pub has_overflowed: bool,
    pub has_deletion: bool,
}

impl Arrivals {
    pub fn open(reactor: &Reactor) -> io::Result<Arrivals> {
        let signals = IoSignals::open()?;
        reactor.watch(&signals, Io::Arrivals, Interest::READABLE)?;
        Ok(Arrivals {
            signals,
            owners: Vec::new(),
            unreported: Vec::new(),
            is_batching: false,
            last_overflow: None,
        })
    }

    /// Returns whether this is the first listener with its number.
    pub fn route(&mut self, socket: BorrowedFd<'_>, app: AppId) -> bool {
        let fd = socket.as_raw_fd() as usize;
        self.owners.resize(self.owners.len().max(fd + 1), NOBODY);
        std::mem::replace(&mut self.owners[fd], app) == NOBODY
    }

    /// Calls `count` with the app and the descriptor of each arrival.
    pub fn read(&mut self, mut count: impl FnMut(AppId, RawFd)) -> Batch {
        let mut batch = Batch::default();
        self.signals.read(|signal| match signal {
            IoSignal::Deletion => batch.has_deletion = true,
            IoSignal::Overflow => batch.has_overflowed = true,
            IoSignal::Arrival(fd) => {
                let app = self.owners.get(fd as usize).copied().unwrap_or(NOBODY);
                batch.has_arrivals = true;
                count(app, fd);
                if self.unreported.last() != Some(&app) {
                    self.unreported.push(app);
                }
            }
        });
        if batch.has_overflowed {
            (batch.has_arrivals, batch.has_deletion) = (true, true);
            let last = self.last_overflow.replace(Instant::now());
            if last.is_none_or(|last| last.elapsed() > SHORTAGE_GAP) {
                log::warn!(
                    "the queue of signals is full (ulimit -i), so some connections go uncounted"
                );
            }
        }
        batch
    }

    /// Has the app's counters read, which may hold clients that came before it had the sockets.
    pub fn mark_unreported(&mut self, app: AppId) {
        self.unreported.push(app);
    }

    pub fn next_unreported(&mut self) -> Option<AppId> {
        self.unreported.pop()
    }

    /// Leaves the signals unread for so long, or with `None` reads each as it comes.
    pub fn set_batch(&mut self, mut length: Option<Duration>, reactor: &mut Reactor) {
        if length.is_some() && !self.is_batching {
            reactor.unwatch(&self.signals);
        } else if length.is_none() && self.is_batching {
            let watched = reactor.watch(&self.signals, Io::Arrivals, Interest::READABLE);
            length = watched.err().map(|_| Duration::from_millis(1));
        }
        self.is_batching = length.is_some();
        reactor.set_timer(Io::Arrivals, length.map(|length| Instant::now() + length));
    }

    /// A new instance may allow a shorter batch than the one that is under way.
    pub fn end_batch(&self, reactor: &mut Reactor) {
        if self.is_batching {
            reactor.again(Io::Arrivals);
        }
    }
}
