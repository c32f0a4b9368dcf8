//! What a client does on one connection. It checks every answer, and the peer that the app saw.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::clients::Ticket;
use crate::rig::{Address, Connection, Facts, Peer, Reply};

/// zso may give up a connection on which no byte has moved for this long.
const UNUSED: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// One request, or one datagram.
    Request,
    /// One request, whose reply begins and then pauses for up to a quarter of a second.
    Pause,
    /// Request after request, as from a proxy's keep-alive pool.
    Pool,
    /// Says nothing for a long time, as a browser's spare connection does, and then asks once.
    Silent,
    /// Reads a reply that has no end.
    Endless,
}

impl Kind {
    pub fn draw_long(rng: &mut Rng) -> Kind {
        let kinds = [Kind::Pause, Kind::Pool, Kind::Silent, Kind::Endless];
        rng.choice(kinds).unwrap()
    }
}

/// How long a long connection stays. One in four outlasts a drain that begins soon after it.
pub fn draw_length(drain_timeout: Duration, rng: &mut Rng) -> Duration {
    match rng.u8(..4) {
        0 => drain_timeout.mul_f64(1.2 + rng.f64()),
        _ => Duration::from_millis(rng.u64(..800)),
    }
}

pub fn overlap(a: &Range<Instant>, b: &Range<Instant>) -> bool {
    a.start < b.end && b.start < a.end
}

/// One connection or datagram, as its client saw it.
#[derive(Clone)]
pub struct Visit {
    pub app: usize,
    pub ticket: Ticket,
    pub kind: Kind,
    pub during: Range<Instant>,
    /// For the first answer, if that came.
    pub wait: Option<Range<Instant>>,
    /// Whether the server is graceful, once it has answered.
    pub graceful: Option<bool>,
}

impl Visit {
    pub fn new(app: usize, ticket: Ticket, kind: Kind, began: Instant) -> Visit {
        Visit {
            app,
            ticket,
            kind,
            during: began..began,
            wait: None,
            graceful: None,
        }
    }

    /// Only an abrupt server's connection may be cut, and only after `drainTimeout` of its own.
    pub fn may_be_cut(&self, drain_timeout: Duration) -> bool {
        let age = self.during.end - self.during.start;
        match self.kind {
            Kind::Request | Kind::Pause => false,
            Kind::Silent => age >= UNUSED.min(drain_timeout),
            Kind::Pool | Kind::Endless => self.graceful == Some(false) && age >= drain_timeout,
        }
    }

    /// `arrive` is told the client's port or pid. A long connection lasts while `stays` holds.
    pub fn make(
        &mut self,
        address: &Address,
        arrive: impl Fn(Option<u32>),
        stays: impl Fn() -> bool,
        rng: &mut Rng,
    ) -> io::Result<()> {
        let mut connection = address.try_connect()?;
        arrive(Some(match connection.as_peer() {
            Peer::Address(own) => own.port().into(),
            Peer::Process(pid) => pid,
        }));
        let (asked, ticket) = (self.during.start, self.ticket);
        match self.kind {
            Kind::Request => self.ask(connection, "", asked, rng),
            Kind::Pause => {
                let pause = rng.u64(..250);
                let due = asked + Duration::from_millis(pause);
                self.ask(connection, &format!("?pause={pause}"), due, rng)
            }
            Kind::Silent => {
                while stays() && connection.is_silent() {
                    sleep(Duration::from_millis(10));
                }
                self.ask(connection, "", Instant::now(), rng)
            }
            Kind::Pool => loop {
                let target = format!("/{ticket}?wait={}", rng.u8(..20));
                let reply = served(connection.try_get_and_keep_alive(&target)?)?;
                self.check(&reply.facts(), connection.as_peer(), asked)?;
                if reply.headers.contains_key("connection") || !stays() {
                    return Ok(());
                }
                sleep(Duration::from_millis(rng.u64(..40)));
            },
            Kind::Endless => self.follow(&connection, stays),
        }
    }

    /// One client in fifty hesitates before its request, as many in the middle of it, and as many
    /// get a reply that pauses.
    fn ask(
        &mut self,
        mut connection: Connection,
        query: &str,
        asked: Instant,
        rng: &mut Rng,
    ) -> io::Result<()> {
        let (habit, ticket) = (rng.u8(..50), self.ticket);
        let query = match (habit, query) {
            (2, "") => "?pause=20",
            _ => query,
        };
        let request = format!("GET /{ticket}{query} HTTP/1.0\r\nHost: localhost\r\n\r\n");
        let (early, late) = request.split_at(match habit {
            0 => 0,
            1 => request.find("Host").unwrap(),
            _ => request.len(),
        });
        connection.socket.write_all(early.as_bytes())?;
        if !late.is_empty() {
            sleep(Duration::from_millis(rng.u64(..30)));
            connection.socket.write_all(late.as_bytes())?;
        }
        let own = connection.as_peer();
        self.check(&served(connection.try_reply()?)?.facts(), own, asked)
    }

    fn follow(&mut self, connection: &Connection, stays: impl Fn() -> bool) -> io::Result<()> {
        let request = format!("GET /{}?stream HTTP/1.0\r\n\r\n", self.ticket);
        (&connection.socket).write_all(request.as_bytes())?;
        for line in BufReader::new(&connection.socket).lines() {
            let line = line?;
            if line.starts_with('{') {
                let facts = serde_json::from_str(&line).map_err(io::Error::other)?;
                self.check(&facts, connection.as_peer(), self.during.start)?;
            }
            if line == "bye" || (line == "tick" && !stays()) {
                return Ok(());
            }
        }
        Err(ErrorKind::UnexpectedEof.into())
    }

    /// A wrong peer is `InvalidData`, which nothing excuses.
    fn check(&mut self, facts: &Facts, own: Peer, asked: Instant) -> io::Result<()> {
        self.wait.get_or_insert(asked..Instant::now());
        self.graceful = Some(facts.args.iter().any(|argument| argument == "graceful"));
        let (handoff, seen) = (&facts.env["HANDOFF"], facts.peer());
        let is_loopback = |peer| matches!(peer, Peer::Address(peer) if peer.ip().is_loopback());
        let is_right = match &**handoff {
            "proxy" => matches!(own, Peer::Process(_)) || is_loopback(own) || !is_loopback(seen),
            _ => seen == own,
        };
        is_right.then_some(()).ok_or_else(|| {
            let error = format!("it is {own:?}, but under {handoff} the app saw {seen:?}");
            io::Error::new(ErrorKind::InvalidData, error)
        })
    }
}

fn served(reply: Reply) -> io::Result<Reply> {
    match reply.status {
        200 => Ok(reply),
        _ => Err(io::Error::other(format!("{reply:?}"))),
    }
}
