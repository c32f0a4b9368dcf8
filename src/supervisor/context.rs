//! The facilities that every part needs: timers, processes, logs, and the ways to reach other
//! parts and other threads. It holds no app and no instance.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use mio::Waker;

use super::events::{Events, Rejection};
use super::ids::{AppId, InstanceId};
use super::processes::Processes;
use super::reactor::{Io, Reactor};
use super::reload::read::Resolved;
use super::sockets::arrivals::Arrivals;
use super::state_dir::StateDir;
use super::stats::Stats;
use super::wakes::Wakes;
use super::worker::Worker;
use crate::listen::{Client, Diag, FdStore, PathWatch, SocketTable};
use crate::process::{HibernationEvent, ProcessTracker};
use crate::protocol::Snapshot;
use crate::serve::CopyBuffer;
use crate::state::Logs;

/// So many files may hang, on a dead disk, before others wait behind them.
const WORKER_THREADS: usize = 8;

pub struct Context {
    pub reactor: Reactor,
    pub events: Events,
    pub processes: Processes,
    pub arrivals: Arrivals,
    pub diag: Diag,
    pub logs: Logs,
    pub stats: Stats,
    pub wakes: Wakes,
    pub state_dir: StateDir,
    /// Opened for the first Unix address: a user may have only a few, and closing one is slow.
    pub path_watch: Option<PathWatch>,
    /// systemd's descriptor store.
    pub store: Option<Rc<FdStore>>,
    /// For reads whose bytes are passed on at once.
    pub buffer: CopyBuffer,
    pub worker: Worker<Finished>,
    /// A traced process answers only to the thread that has seized it, so there is one.
    pub tracer: Worker<Finished>,
}

/// What comes back from off the loop.
pub enum Finished {
    EnvFile(EnvFor, anyhow::Result<Variables>),
    /// The content of an app's fallback file, for the connections with these keys.
    FallbackFile(AppId, Vec<usize>, anyhow::Result<Vec<u8>>),
    /// The bytes that each instance of an app uses, and how long it took to find out.
    Memory(AppId, Vec<(InstanceId, u64)>, Duration),
    /// The connections for a snapshot.
    Sockets(Requester, Box<SocketTable>),
    /// The clients that have woken apps, and the processor time that it took to find them.
    Clients(Vec<(AppId, Client)>, Duration),
    /// The bytes that apps use, and the same.
    Sizes(Vec<(AppId, u64)>, Duration),
    Snapshot(Requester, Box<Snapshot>),
    /// Whether the program of an app's shell command exists.
    ProgramSearch(AppId, bool),
    Config(Box<Result<Resolved, Rejection>>),
    /// Whether the file of routes has changed.
    Routes(Result<bool, String>),
    /// A descriptor that is slow to close has been.
    Closed,
    Move(InstanceId, anyhow::Result<()>),
    Hibernation(InstanceId, HibernationEvent),
}

pub type Variables = Vec<(String, String)>;

/// Who waits for an app's `envFile`.
#[derive(Clone, Copy)]
pub enum EnvFor {
    Instance(InstanceId),
    Job(usize),
}

/// Who waits for a snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Requester {
    Caller(usize),
    Admin,
}

impl Context {
    /// Call it before any thread is started, so that none gets the signals of arrivals.
    pub fn new(
        tracker: ProcessTracker,
        logs: Logs,
        state_dir: StateDir,
    ) -> anyhow::Result<Context> {
        let reactor = Reactor::new()?;
        let waker = Arc::new(Waker::new(reactor.registry(), Io::Worker.into())?);
        Ok(Context {
            events: Events::default(),
            processes: Processes::new(tracker),
            arrivals: Arrivals::open(&reactor)?,
            diag: Diag::open()
                .context("cannot use sock_diag netlink, by which zso sees connections")?,
            logs,
            stats: Stats::new(),
            wakes: Wakes::default(),
            state_dir,
            path_watch: None,
            store: None,
            buffer: CopyBuffer::default(),
            worker: Worker::new(WORKER_THREADS, waker.clone()),
            tracer: Worker::new(1, waker),
            reactor,
        })
    }

    pub fn next_finished(&mut self) -> Option<Finished> {
        (self.worker.next_result()).or_else(|| self.tracer.next_result())
    }

    /// For when no app has a Unix address.
    pub fn close_path_watch(&mut self) {
        if let Some(watch) = self.path_watch.take() {
            self.worker.run(move || {
                drop(watch);
                Finished::Closed
            });
        }
    }

    /// Frees what a busy time has left.
    pub fn shrink(&mut self) {
        self.events.shrink();
        self.processes.shrink();
        self.reactor.shrink();
        self.stats.shrink();
        self.buffer = CopyBuffer::default();
    }
}
