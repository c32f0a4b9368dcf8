//! Waits for descriptors and for times. With no timer set it waits without a timeout.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};

use super::ids::AppId;
use crate::protocol::Lane;
use crate::serve::Readable;

/// A descriptor that has become ready. Its owner may have gone since the event was queued, so
/// every handler copes with finding nothing to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Io {
    Signals,
    Arrivals,
    Worker,
    Control,
    Admin,
    Paths,
    /// Any of the commands that zso runs for itself.
    Subprocess,
    Caller(usize),
    AdminClient(usize),
    Connection(usize, Readable),
    Job(usize),
    Trap(AppId),
    Lane(AppId, Lane),
    /// These stand for both instances of the app, whichever lanes they are on by then.
    Output(AppId),
    Binds(AppId),
    Notify(AppId),
    Probe(AppId),
}

/// Each is set to one time at most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Timer {
    /// A descriptor's deadline, or its next turn.
    Io(Io),
    Policy(AppId),
    Memory(AppId),
    Thaw(AppId),
    /// The end of `offlineDelay` for one app.
    Offline(AppId),
    Wakes,
    Commands,
    Progress,
    Status,
    Report,
    Repair,
    Shutdown,
    Fleet,
    Systemd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    Io(Io),
    Timer(Timer),
}

const KIND_BITS: u32 = 4;
const MOST_SLACK: Duration = Duration::from_millis(20);
const TIMERS_PER_TURN: usize = 8;

/// The kinds of [`Io`], by their number in a token.
const KINDS: [fn(usize) -> Io; 14] = [
    |index| SINGLES[index],
    Io::Caller,
    Io::AdminClient,
    Io::Job,
    |key| Io::Connection(key, Readable::Either),
    |key| Io::Connection(key, Readable::Client),
    |key| Io::Connection(key, Readable::Server),
    |app| Io::Trap(AppId(app as u32)),
    |app| Io::Lane(AppId(app as u32), Lane::A),
    |app| Io::Lane(AppId(app as u32), Lane::B),
    |app| Io::Output(AppId(app as u32)),
    |app| Io::Binds(AppId(app as u32)),
    |app| Io::Notify(AppId(app as u32)),
    |app| Io::Probe(AppId(app as u32)),
];
const SINGLES: [Io; 7] = [
    Io::Signals,
    Io::Arrivals,
    Io::Worker,
    Io::Control,
    Io::Admin,
    Io::Paths,
    Io::Subprocess,
];

impl From<Io> for Token {
    fn from(io: Io) -> Token {
        let index = match io {
            Io::Caller(key) | Io::AdminClient(key) | Io::Job(key) | Io::Connection(key, _) => key,
            Io::Trap(app) | Io::Lane(app, _) | Io::Output(app) => app.0 as usize,
            Io::Binds(app) | Io::Notify(app) | Io::Probe(app) => app.0 as usize,
            Io::Signals
            | Io::Arrivals
            | Io::Worker
            | Io::Control
            | Io::Admin
            | Io::Paths
            | Io::Subprocess => {
                return Token(SINGLES.iter().take_while(|&&it| it != io).count() << KIND_BITS);
            }
        };
        let kind = (1..KINDS.len()).find(|&kind| KINDS[kind](index) == io);
        Token(index << KIND_BITS | kind.expect("only a socket's own side is watched"))
    }
}

impl From<Token> for Io {
    fn from(Token(token): Token) -> Io {
        KINDS[token & ((1 << KIND_BITS) - 1)](token >> KIND_BITS)
    }
}

impl From<Io> for Timer {
    fn from(io: Io) -> Timer {
        Timer::Io(io)
    }
}

pub struct Reactor {
    poll: Poll,
    events: Events,
    timers: BTreeSet<(Instant, Timer)>,
    due: HashMap<Timer, Instant>,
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
    pub fn watch(&self, fd: impl AsFd, io: Io, interest: Interest) -> io::Result<()> {
        self.registry()
            .register(&mut SourceFd(&fd.as_fd().as_raw_fd()), io.into(), interest)
    }

    /// As `watch`, for a descriptor that may be watched already.
    pub fn rewatch(&self, fd: impl AsFd, io: Io, interest: Interest) -> io::Result<()> {
        match self.registry().reregister(
            &mut SourceFd(&fd.as_fd().as_raw_fd()),
            io.into(),
            interest,
        ) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.watch(fd, io, interest),
            result => result,
        }
    }

    pub fn unwatch(&self, fd: impl AsFd) {
        // It can only fail for a descriptor that is not watched.
        let _ = self
            .registry()
            .deregister(&mut SourceFd(&fd.as_fd().as_raw_fd()));
    }

    /// Sets the timer, or clears it.
    pub fn set_timer(&mut self, timer: impl Into<Timer>, at: impl Into<Option<Instant>>) {
        let timer = timer.into();
        if let Some(old) = self.due.remove(&timer) {
            self.timers.remove(&(old, timer));
        }
        if let Some(at) = at.into() {
            self.due.insert(timer, at);
            self.timers.insert((at, timer));
        }
    }

    /// Sets the timer, unless it is set to an earlier time.
    pub fn set_timer_within(&mut self, timer: impl Into<Timer>, delay: Duration) {
        let (timer, at) = (timer.into(), Instant::now() + delay);
        if self.due.get(&timer).is_none_or(|&due| at < due) {
            self.set_timer(timer, at);
        }
    }

    /// Asks for another turn, after the others have had theirs.
    pub fn again(&mut self, timer: impl Into<Timer>) {
        self.set_timer_within(timer, Duration::ZERO);
    }

    /// As `set_timer`, but up to a sixteenth later, at a time that other timers share. So many
    /// apps that are awake cost few wake-ups.
    pub fn set_lax_timer(&mut self, timer: Timer, now: Instant, at: Option<Instant>) {
        let rounded = at.map(|at| {
            let slack = (at.saturating_duration_since(now) / 16).min(MOST_SLACK);
            let step = 1 << slack.as_nanos().max(1).ilog2();
            let since = at.saturating_duration_since(self.epoch).as_nanos();
            at + Duration::from_nanos((since.next_multiple_of(step) - since) as u64)
        });
        self.set_timer(timer, rounded);
    }

    pub fn shrink(&mut self) {
        self.due.shrink_to(8);
    }

    /// Waits, and appends what is ready and then what is due.
    pub fn wait(&mut self, wakeups: &mut Vec<Wakeup>) -> io::Result<()> {
        let first = self.timers.first();
        let timeout = first.map(|&(at, _)| at.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        wakeups.extend(self.events.iter().map(|event| {
            let has_input = event.is_readable() || event.is_read_closed() || event.is_error();
            Wakeup::Io(match Io::from(event.token()) {
                Io::Connection(key, _) if !has_input => Io::Connection(key, Readable::Neither),
                io => io,
            })
        }));
        let now = Instant::now();
        // A few at a time, so that a client never waits behind hundreds of timers.
        for _ in 0..TIMERS_PER_TURN {
            let Some(&(_, timer)) = self.timers.first().filter(|&&(at, _)| at <= now) else {
                break;
            };
            self.set_timer(timer, None);
            wakeups.push(match timer {
                Timer::Io(io) => Wakeup::Io(io),
                timer => Wakeup::Timer(timer),
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_reads_back_as_what_it_was_made_from() {
        let all = KINDS[1..].iter().map(|kind| kind(70_000)).chain(SINGLES);
        all.for_each(|io| assert_eq!(Io::from(Token::from(io)), io));
    }
}
