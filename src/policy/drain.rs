//! Decides when new clients may be steered away from an instance, and when it has finished with
//! the ones that it has.
//!
//! Nothing that the kernel shows tells a finished exchange from one in progress, so an open
//! connection is work. It stops counting only by closing, by a long silence or by its deadline.
//! New clients must not wait for all that, so a drain that can wait is a series of attempts: it
//! steers at a calm moment, and is called off if a connection then stays.

use std::time::{Duration, Instant};

use super::history::{Clients, ConnectionHistory, HANDSHAKE, Handshakes, YOUNG};
use super::stop_request::{StopMode, StopRequest};
use super::{Cut, PolicyContext, after};
use crate::config::{DrainQuiet, Settings};
use crate::protocol::{Connection, ConnectionStage};

/// A connection that keeps new clients waiting for this long calls the attempt off.
const ATTEMPT: Duration = Duration::from_millis(500);
/// So do connections that follow each other for this long, as late handshakes can.
const LONGEST_ATTEMPT: Duration = Duration::from_millis(750);
/// The pause after an attempt, which doubles each time.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// `drainQuiet` for a connection on which no byte has moved, and its default in a brief drain.
const SHORT_QUIET: Duration = Duration::from_secs(5);
/// How long the signal waits for a connection that no longer counts, if that has only just
/// asked something. Between two requests a keep-alive client loses least, and even a graceful
/// server may close a connection whose request it has not read.
const LULL: Duration = Duration::from_millis(200);
/// For how long an attempt that began at a calm moment is expected to end at once.
const INSTANT: Duration = Duration::from_millis(5);
const LONGEST_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Drain {
    began: Instant,
    history: ConnectionHistory,
    /// By the last observation, an attempt would end at once.
    is_calm: bool,
    attempt: Option<Attempt>,
    /// The end of the pause after the last attempt, and its length.
    pause: Option<(Instant, Duration)>,
    /// Until then an observation need only show which connections are open. Clients wait through
    /// each full look, and the one at the suspended instance has to be made anyway.
    cursory_until: Option<Instant>,
    observe_at: Instant,
    /// [`Progress::Overdue`] has been told.
    pub is_reported: bool,
    /// Another instance takes the new clients.
    pub has_successor: bool,
}

/// New clients are steered away.
#[derive(Debug)]
struct Attempt {
    began: Instant,
    /// When the instance was first seen to have taken its queue, as it must before a move too.
    emptied_at: Option<Instant>,
    handshakes: Handshakes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// For a client.
    Waiting,
    /// For handshakes alone.
    Handshaking,
    /// For a connection that may stay for long.
    Stuck,
    /// `drainTimeout` has passed, but not for this many younger connections.
    Overdue(usize),
    Done,
}

/// What the stop request and the settings allow at one moment.
#[derive(Clone, Copy)]
struct DrainLimits {
    mode: StopMode,
    timeout: Option<Duration>,
    quiet: Option<Duration>,
    /// The app will finish its connections itself.
    is_prompt: bool,
}

impl Drain {
    pub fn new(now: Instant) -> Drain {
        Drain {
            began: now,
            history: ConnectionHistory::default(),
            is_calm: false,
            attempt: None,
            pause: None,
            cursory_until: None,
            observe_at: now,
            is_reported: false,
            has_successor: false,
        }
    }

    /// A fast app overshoots `maxRequests` during each full look.
    pub fn for_recycle(now: Instant, is_calm: bool) -> Drain {
        Drain {
            is_calm,
            cursory_until: Some(now + YOUNG),
            ..Drain::new(now)
        }
    }

    fn terms(&self, stop_request: StopRequest, cx: &PolicyContext<'_>) -> DrainLimits {
        let settings = cx.settings;
        DrainLimits {
            mode: stop_request.mode,
            timeout: timeout(stop_request, settings),
            quiet: match settings.drain_quiet {
                _ if stop_request.mode == StopMode::IfIdle => settings.quiet_timeout,
                DrainQuiet::Default if stop_request.is_brief => Some(SHORT_QUIET),
                DrainQuiet::Default | DrainQuiet::Set(_) => settings.quiet_limit(),
            },
            // With no successor, new clients wait while the app finishes, and a recycle is in no
            // hurry.
            is_prompt: settings.graceful
                && (stop_request.mode > StopMode::Calm
                    || stop_request.mode == StopMode::Calm && self.has_successor
                    || self.is_overdue(stop_request, cx)),
        }
    }

    pub fn is_overdue(&self, stop_request: StopRequest, cx: &PolicyContext<'_>) -> bool {
        cx.has_passed(self.began, timeout(stop_request, cx.settings))
    }

    /// Whether new clients still come first.
    pub fn can_wait(&self, stop_request: StopRequest, cx: &PolicyContext<'_>) -> bool {
        stop_request.can_wait
            && !self.is_overdue(stop_request, cx)
            && !self.terms(stop_request, cx).is_prompt
    }

    pub fn is_calm(&self) -> bool {
        self.is_calm
    }

    /// New clients have been steered away since `steered_at`.
    pub fn begin_attempt(&mut self, steered_at: Instant, now: Instant) {
        self.attempt = Some(Attempt {
            began: now,
            emptied_at: None,
            handshakes: Handshakes::since(steered_at),
        });
        self.cursory_until = self.is_calm.then_some(now + INSTANT);
        self.observe_at = now;
    }

    pub fn call_off(&mut self, now: Instant) {
        let length = (self.pause).map_or(FIRST_PAUSE, |(_, last)| LONGEST_PAUSE.min(last * 2));
        (self.attempt, self.is_calm) = (None, false);
        self.pause = Some((now + length, length));
    }

    pub fn is_partial(&self) -> bool {
        self.cursory_until.is_some()
    }

    pub fn end_partial(&mut self) {
        self.cursory_until = None;
    }

    /// When the connections must be looked at next.
    pub fn deadline(&self) -> Instant {
        self.observe_at
    }

    pub fn observe_now(&mut self, now: Instant) {
        self.observe_at = now;
    }

    fn record_arrivals(
        &mut self,
        connections: &[Connection],
        clients: Clients,
        stop_request: StopRequest,
        cx: &PolicyContext<'_>,
    ) {
        self.history.observe(connections, clients, cx.now);
        self.cursory_until.take_if(|until| cx.now >= *until);
        let since = self.attempt.as_ref().map_or(self.began, |it| it.began);
        let next = cx.backoff(since, LONGEST_PERIOD);
        let end = after(self.began, timeout(stop_request, cx.settings)).filter(|&end| end > cx.now);
        self.observe_at = end.map_or(next, |end| end.min(next));
    }

    /// Takes in an observation at an instance that still serves everyone.
    pub fn observe_serving(
        &mut self,
        connections: &[Connection],
        clients: Clients,
        stop_request: StopRequest,
        cx: &PolicyContext<'_>,
    ) {
        self.record_arrivals(connections, clients, stop_request, cx);
        let (terms, now) = (self.terms(stop_request, cx), cx.now);
        let work = || terms.work(connections, &self.history, now);
        // An app whose every request takes 300 ms has no calmer moment to offer.
        let young = ((now - self.began) / 2).clamp(YOUNG, ATTEMPT);
        let is_paused = self.pause.is_some_and(|(until, _)| now < until);
        self.is_calm =
            self.history.are_young(work(), young, now) && !(is_paused && work().next().is_some());
    }

    /// Takes in an observation during an attempt. `owes` is whether the instance has work beside
    /// these connections, or `None` if it will take no more clients.
    pub fn observe_leaving(
        &mut self,
        connections: &[Connection],
        clients: Clients,
        owes: Option<bool>,
        stop_request: StopRequest,
        cx: &PolicyContext<'_>,
    ) -> Progress {
        let was_cursory = self.is_partial();
        self.record_arrivals(connections, clients, stop_request, cx);
        let (terms, now) = (self.terms(stop_request, cx), cx.now);
        let is_overdue = self.is_overdue(stop_request, cx);
        let Some(attempt) = self
            .attempt
            .as_mut()
            .filter(|_| stop_request.mode < StopMode::Now)
        else {
            return Progress::Done;
        };
        let is_handshaking = !was_cursory && attempt.handshakes.remain(connections, now);
        if clients.waiting == 0 {
            attempt.emptied_at.get_or_insert(now);
        }
        let (mut counting, mut is_stuck, mut is_asking) = (0, false, false);
        for connection in terms.work(connections, &self.history, now) {
            let seen = self.history.first_seen(connection, now);
            let deadline = match terms.is_prompt {
                true => Some(seen),
                false => after(seen, terms.timeout),
            };
            if let Some(passed) = deadline.filter(|&deadline| now >= deadline) {
                is_asking |= connection.stage != ConnectionStage::Answered
                    && connection.silent < LULL
                    && now < passed.max(attempt.began) + LULL;
            } else {
                counting += 1;
                is_stuck |= now >= seen.max(attempt.began) + ATTEMPT
                    || attempt
                        .emptied_at
                        .is_some_and(|at| now >= at + LONGEST_ATTEMPT);
            }
        }
        // An app that has served everyone until the deadline still needs a moment for its queue.
        let gives_up_queue = is_overdue && now >= attempt.began + HANDSHAKE;
        if is_stuck && is_overdue {
            Progress::Overdue(counting)
        } else if is_stuck {
            Progress::Stuck
        } else if counting > 0 || is_asking || owes == Some(true) && !gives_up_queue {
            Progress::Waiting
        } else if is_handshaking && owes.is_some() {
            Progress::Handshaking
        } else {
            Progress::Done
        }
    }

    /// What the stop signal would cut, if anything.
    pub fn cut(
        &self,
        connections: &[Connection],
        stop_request: StopRequest,
        cx: &PolicyContext<'_>,
    ) -> Option<Cut> {
        let terms = self.terms(stop_request, cx);
        let open = connections.iter().filter(|it| it.is_open()).count();
        let unfinished = terms.work(connections, &self.history, cx.now).count();
        (open > 0 && !cx.settings.graceful).then_some(Cut {
            unfinished,
            silent: open - unfinished,
        })
    }
}

/// A stop for idleness or for a turn cuts no work.
fn timeout(stop_request: StopRequest, settings: &Settings) -> Option<Duration> {
    match stop_request.mode {
        _ if stop_request.ends_turn() => None,
        StopMode::IfIdle => None,
        StopMode::Calm | StopMode::Hurried | StopMode::Patient | StopMode::Firm => {
            settings.drain_timeout
        }
        StopMode::Now | StopMode::Abort => Some(Duration::ZERO),
    }
}

impl DrainLimits {
    /// The connections that silence has not excused.
    fn work<'a>(
        self,
        connections: &'a [Connection],
        history: &'a ConnectionHistory,
        now: Instant,
    ) -> impl Iterator<Item = &'a Connection> {
        connections.iter().filter(move |connection| {
            let is_within = |silent, limit: Option<Duration>| limit.is_none_or(|it| silent < it);
            match connection.stage {
                ConnectionStage::HalfOpen => false,
                _ if self.mode == StopMode::IfIdle => is_within(connection.silent, self.quiet),
                // Its silence may have passed in the queue, waiting for the server's greeting.
                ConnectionStage::Unused => is_within(
                    (now - history.first_seen(connection, now)).min(connection.silent),
                    self.quiet.map(|quiet| quiet.min(SHORT_QUIET)),
                ),
                ConnectionStage::Unanswered => true,
                ConnectionStage::Answered => is_within(connection.silent, self.quiet),
            }
        })
    }
}
