//! What a client does with its connection. Only the model knows when a request is in progress:
//! the policy is shown who spoke last and when, which is all that the kernel knows.

use std::time::{Duration, Instant};

use crate::protocol::ConnectionStage;

/// Longer than any test.
pub const FOREVER: Duration = Duration::from_secs(1_000_000);

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub address: usize,
    /// It comes from another machine.
    pub is_remote: bool,
    /// How long its handshake takes.
    pub latency: Duration,
    /// The handshake is then dropped, and not completed.
    pub is_syn_only: bool,
    /// How long the client says nothing before its first request.
    pub silence: Duration,
    pub work: Duration,
    pub reply: Reply,
    /// How many more requests follow on the connection, each `pause` after the last answer.
    pub repeats: u32,
    pub pause: Duration,
    /// How long the client keeps the connection open after its last answer.
    pub keep_alive: Duration,
    /// How long the server is busy with a job of its own after it has accepted.
    pub job: Duration,
    /// It comes from an app that needs this one.
    pub is_pooled: bool,
}

/// When the server speaks during a request.
#[derive(Debug, Clone, Copy, Default)]
pub enum Reply {
    #[default]
    AtTheEnd,
    /// At the start too, as with TLS 1.3's session tickets.
    Early,
    /// From the start on, with this period.
    Streamed(Duration),
}

/// What has become of a client's first request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// By the instance with this number, after this long.
    Served(usize, Duration),
    Fallback(Duration),
    TurnedAway,
    Lost,
}

pub struct Client {
    pub request: Request,
    pub came: Instant,
    /// The app would see zso's address in the place of its own.
    pub is_relayed: bool,
    pub outcome: Option<Outcome>,
}

/// A connection that a server has accepted.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    pub client: usize,
    pub request: Request,
    pub accepted: Instant,
    /// The server had had its stop signal by then.
    pub is_late: bool,
    pub(super) closes: Instant,
    first_asked: Instant,
}

impl Held {
    pub fn new(index: usize, client: &Client, is_late: bool, now: Instant) -> Held {
        let request = client.request;
        let first_asked = now.max(client.came + request.latency + request.silence);
        let last_asked = first_asked + (request.work + request.pause) * request.repeats;
        Held {
            client: index,
            request,
            accepted: now,
            is_late,
            closes: last_asked + request.work + request.keep_alive,
            first_asked,
        }
    }

    pub fn first_answered(&self) -> Instant {
        self.first_asked + self.request.work
    }

    /// The time since the latest request began.
    fn since_request(&self, now: Instant) -> Option<Duration> {
        let elapsed = now.checked_duration_since(self.first_asked)?;
        let period = self.request.work + self.request.pause;
        let rounds = elapsed.as_nanos().checked_div(period.as_nanos());
        let repeats = rounds.unwrap_or(0).min(self.request.repeats.into());
        Some(elapsed - period * repeats as u32)
    }

    /// How much is left of the request that is in progress.
    fn work_left(&self, now: Instant) -> Duration {
        (self.since_request(now)).map_or(Duration::ZERO, |it| self.request.work.saturating_sub(it))
    }

    pub fn is_working(&self, now: Instant) -> bool {
        !self.work_left(now).is_zero()
    }

    /// The server closes it as soon as no request is in progress.
    pub fn finish(&mut self, now: Instant) {
        self.closes = self.closes.min(now + self.work_left(now));
    }

    /// Who spoke last on the wire, and how long ago.
    pub fn on_the_wire(&self, now: Instant) -> (ConnectionStage, Duration) {
        let Some(since) = self.since_request(now) else {
            return (ConnectionStage::Unused, now - self.accepted);
        };
        match (since.checked_sub(self.request.work), self.request.reply) {
            (Some(since_answer), _) => (ConnectionStage::Answered, since_answer),
            (None, Reply::AtTheEnd) => (ConnectionStage::Unanswered, since),
            (None, Reply::Early) => (ConnectionStage::Answered, since),
            (None, Reply::Streamed(period)) => {
                let since_chunk = since.as_nanos() % period.as_nanos();
                (
                    ConnectionStage::Answered,
                    Duration::from_nanos(since_chunk as u64),
                )
            }
        }
    }
}
