//! Waits for descriptors and for times. With no timer set it waits without a timeout.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};

use crate::protocol::Lane;
use crate::serve::Readable;

/// An index into the supervisor's apps.
pub type AppId = usize;

/// What has become ready or due. An index may have passed to another owner since the event
/// was queued, so every handler copes with finding nothing to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Source {
    Signals,
    Arrivals,
    Control,
    Admin,
    Inquiry(usize),
    Report,
    /// The end of the thread that reads the file for a reload.
    Reading,
    Worker,
    /// The end of `offlineDelay`, for one app or for all.
    Offline(Option<AppId>),
    Progress,
    Retirement,
    Fleet,
    Systemd,
    /// The next try at making what has been deleted.
    Repair,
    Caller(usize),
    Client(usize),
    /// A socket of a client that is relayed.
    Relay(usize, Readable),
    Job(usize),
    Policy(AppId),
    /// The next weighing of its processes.
    Scales(AppId),
    Trap(AppId),
    Lane(AppId, Lane),
    Output(AppId, Lane),
    Calls(AppId, Lane),
    Notify(AppId, Lane),
}

const KIND_BITS: u32 = 4;
const MOST_SLACK: Duration = Duration::from_millis(20);

impl From<Source> for Token {
    fn from(source: Source) -> Token {
        let on = |app: AppId, lane: Lane| app << 1 | lane as usize;
        let (kind, index) = match source {
            Source::Signals => (0, 0),
            Source::Arrivals => (1, 0),
            Source::Control => (2, 0),
            Source::Caller(index) => (3, index),
            Source::Client(index) => (4, index),
            Source::Lane(app, lane) => (5, on(app, lane)),
            Source::Output(app, lane) => (6, on(app, lane)),
            Source::Calls(app, lane) => (7, on(app, lane)),
            Source::Notify(app, lane) => (8, on(app, lane)),
            Source::Job(index) => (9, index),
            Source::Trap(app) => (15, app),
            Source::Admin => (10, 0),
            Source::Inquiry(index) => (11, index),
            Source::Reading => (12, 0),
            Source::Worker => (12, 1),
            Source::Relay(index, Readable::Client) => (13, index),
            Source::Relay(index, Readable::Server) => (14, index),
            Source::Relay(index, Readable::Neither | Readable::Either) => (4, index),
            Source::Report
            | Source::Offline(_)
            | Source::Progress
            | Source::Retirement
            | Source::Fleet
            | Source::Systemd
            | Source::Repair
            | Source::Policy(_)
            | Source::Scales(_) => {
                unreachable!("{source:?} is a timer")
            }
        };
        Token(index << KIND_BITS | kind)
    }
}

impl From<Token> for Source {
    fn from(Token(token): Token) -> Source {
        let index = token >> KIND_BITS;
        let (app, lane) = (index >> 1, Lane::BOTH[index & 1]);
        match token & ((1 << KIND_BITS) - 1) {
            0 => Source::Signals,
            1 => Source::Arrivals,
            2 => Source::Control,
            3 => Source::Caller(index),
            4 => Source::Client(index),
            5 => Source::Lane(app, lane),
            6 => Source::Output(app, lane),
            7 => Source::Calls(app, lane),
            8 => Source::Notify(app, lane),
            9 => Source::Job(index),
            15 => Source::Trap(index),
            10 => Source::Admin,
            11 => Source::Inquiry(index),
            12 if index == 0 => Source::Reading,
            12 => Source::Worker,
            13 => Source::Relay(index, Readable::Client),
            14 => Source::Relay(index, Readable::Server),
            kind => unreachable!("no source is of kind {kind}"),
        }
    }
}

pub struct Reactor {
    poll: Poll,
    events: Events,
    timers: BTreeSet<(Instant, Source)>,
    due: HashMap<Source, Instant>,
    epoch: Instant,
}

impl Reactor {
    pub fn new() -> io::Result<Reactor> {
        let (poll, events) = (Poll::new()?, Events::with_capacity(64));
        Ok(Reactor {
            poll,
            events,
            timers: BTreeSet::new(),
            due: HashMap::new(),
            epoch: Instant::now(),
        })
    }

    pub fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// Reports each change to ready, and the present state once.
    pub fn watch(&self, fd: impl AsFd, source: Source, interest: Interest) -> io::Result<()> {
        self.registry().register(
            &mut SourceFd(&fd.as_fd().as_raw_fd()),
            source.into(),
            interest,
        )
    }

    /// As `watch`, for a descriptor that may be watched already.
    pub fn rewatch(&self, fd: impl AsFd, source: Source, interest: Interest) -> io::Result<()> {
        match self.registry().reregister(
            &mut SourceFd(&fd.as_fd().as_raw_fd()),
            source.into(),
            interest,
        ) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.watch(fd, source, interest)
            }
            result => result,
        }
    }

    pub fn unwatch(&self, fd: impl AsFd) {
        // It can only fail for a descriptor that is not watched.
        let _ = self
            .registry()
            .deregister(&mut SourceFd(&fd.as_fd().as_raw_fd()));
    }

    /// Sets the source's one timer, or clears it.
    pub fn set_timer(&mut self, source: Source, at: impl Into<Option<Instant>>) {
        if let Some(old) = self.due.remove(&source) {
            self.timers.remove(&(old, source));
        }
        if let Some(at) = at.into() {
            self.due.insert(source, at);
            self.timers.insert((at, source));
        }
    }

    pub fn set_timer_in(&mut self, source: Source, delay: Duration) {
        self.set_timer(source, Instant::now() + delay);
    }

    /// As `set_timer`, but up to a sixteenth later, at a time that other timers share. So many
    /// apps that are awake cost few wake-ups.
    pub fn set_lax_timer(&mut self, source: Source, now: Instant, at: Option<Instant>) {
        let rounded = at.map(|at| {
            let slack = (at.saturating_duration_since(now) / 16).min(MOST_SLACK);
            let step = 1 << slack.as_nanos().max(1).ilog2();
            let since = at.saturating_duration_since(self.epoch).as_nanos();
            at + Duration::from_nanos((since.next_multiple_of(step) - since) as u64)
        });
        self.set_timer(source, rounded);
    }

    /// As `set_timer_in`, unless it is set to an earlier time.
    pub fn set_timer_within(&mut self, source: Source, delay: Duration) {
        let at = Instant::now() + delay;
        if self.due.get(&source).is_none_or(|&due| at < due) {
            self.set_timer(source, at);
        }
    }

    pub fn shrink(&mut self) {
        self.due.shrink_to(8);
    }

    pub fn has_timer(&self, source: Source) -> bool {
        self.due.contains_key(&source)
    }

    /// Waits, and appends what is ready and then what is due.
    pub fn wait(&mut self, sources: &mut Vec<Source>) -> io::Result<()> {
        let timeout = self
            .timers
            .first()
            .map(|&(at, _)| at.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        sources.extend(self.events.iter().map(|event| {
            let has_input = event.is_readable() || event.is_read_closed() || event.is_error();
            match Source::from(event.token()) {
                Source::Relay(index, _) if !has_input => Source::Relay(index, Readable::Neither),
                source => source,
            }
        }));
        let now = Instant::now();
        // A few at a time, so that a client never waits behind hundreds of timers.
        for _ in 0..8 {
            let Some(&(_, source)) = self.timers.first().filter(|&&(at, _)| at <= now) else {
                break;
            };
            self.set_timer(source, None);
            sources.push(source);
        }
        Ok(())
    }
}
