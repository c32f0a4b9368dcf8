//! One connection to an admin port: reads one question, as HTTP or as HAProxy's agent-check,
//! and writes one answer. It knows nothing of apps, and every stage of it has a deadline.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use http::{StatusCode, Uri};
use percent_encoding::percent_decode_str;
use socket2::Socket;

use super::Next;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// From the question to the answer's last byte.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing with unread input would reset the connection, and the client would lose the answer.
const LINGER: Duration = Duration::from_secs(1);
/// HAProxy sends `agent-send` as it is written, so a name may come with no newline after it.
const UNENDED_NAME: Duration = Duration::from_millis(50);
const LONGEST_REQUEST: usize = 16 * 1024;
const MOST_HEADERS: usize = 100;
const BYTES_PER_TURN: usize = 256 * 1024;

const PATHS: &str = "zso answers /metrics, /status, /health and /health/APP";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Http,
    Agent,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Query {
    Report(Report),
    /// Of one app, or of zso itself.
    Health(Option<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Metrics,
    Status,
}

/// Whether a balancer should send clients.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    /// With its weight, in percent.
    Up(u8),
    Draining,
    Down,
    NoSuchApp,
}

pub struct AdminConnection {
    pub client: Socket,
    pub deadline: Instant,
    dialect: Dialect,
    wants_body: bool,
    is_report: bool,
    stage: AdminStage,
}

enum AdminStage {
    Reading(Vec<u8>),
    Asking(Query),
    /// The parts that are left, and how much of the first has been sent.
    Writing(VecDeque<String>, usize),
    Lingering,
}

impl AdminConnection {
    pub fn new(client: Socket, dialect: Dialect, now: Instant) -> AdminConnection {
        AdminConnection {
            client,
            deadline: now + REQUEST_TIMEOUT,
            dialect,
            wants_body: true,
            is_report: false,
            stage: AdminStage::Reading(Vec::new()),
        }
    }

    /// What the client has asked, until it is answered.
    pub fn query(&self) -> Option<&Query> {
        match &self.stage {
            AdminStage::Asking(question) => Some(question),
            AdminStage::Reading(_) | AdminStage::Writing(..) | AdminStage::Lingering => None,
        }
    }

    /// Whether it holds a report that its client has yet to take.
    pub fn holds_report(&self) -> bool {
        self.is_report && matches!(self.stage, AdminStage::Writing(..))
    }

    /// Whether it has asked something, and does not have the whole answer yet.
    pub fn is_owed(&self) -> bool {
        matches!(self.stage, AdminStage::Asking(_) | AdminStage::Writing(..))
    }

    pub fn advance(&mut self, buffer: &mut [u8], now: Instant) -> Next {
        let is_late = now >= self.deadline;
        let result = match &self.stage {
            AdminStage::Reading(input) if is_late && !input.is_empty() => Ok(self.end_input(now)),
            _ if is_late => Ok(Next::Close),
            AdminStage::Reading(_) | AdminStage::Lingering => self.read(buffer, now),
            AdminStage::Asking(_) => Ok(Next::Wait),
            AdminStage::Writing(..) => self.write(now),
        };
        match result {
            Ok(next) => next,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Next::Wait,
            Err(_) => Next::Close,
        }
    }

    fn read(&mut self, buffer: &mut [u8], now: Instant) -> io::Result<Next> {
        let length = (&self.client).read(buffer)?;
        match &mut self.stage {
            _ if length == 0 => return Ok(self.end_input(now)),
            AdminStage::Reading(input) => input.extend_from_slice(&buffer[..length]),
            AdminStage::Asking(_) | AdminStage::Writing(..) | AdminStage::Lingering => {
                return Ok(Next::Again);
            }
        }
        self.parse(now);
        Ok(Next::Again)
    }

    /// Nothing more will be read.
    fn end_input(&mut self, now: Instant) -> Next {
        match &mut self.stage {
            AdminStage::Reading(input) if self.dialect == Dialect::Agent && !input.is_empty() => {
                input.push(b'\n');
                self.parse(now);
                Next::Again
            }
            _ => Next::Close,
        }
    }

    fn parse(&mut self, now: Instant) {
        let AdminStage::Reading(input) = &self.stage else {
            return;
        };
        let is_full = input.len() >= LONGEST_REQUEST;
        let input = &input[..input.len().min(LONGEST_REQUEST)];
        let parsed = match self.dialect {
            Dialect::Agent => Ok(agent_query(input, is_full)),
            Dialect::Http => {
                self.wants_body = !input.starts_with(b"HEAD ");
                http_query(input, is_full)
            }
        };
        match parsed {
            Ok(None) if self.dialect == Dialect::Agent => {
                self.deadline = self.deadline.min(now + UNENDED_NAME);
                return;
            }
            Ok(None) => return,
            Ok(Some(question)) => self.stage = AdminStage::Asking(question),
            Err((status, why)) => self.say(status, why),
        }
        self.deadline = now + REPLY_TIMEOUT;
    }

    fn write(&mut self, now: Instant) -> io::Result<Next> {
        let mut room = BYTES_PER_TURN;
        while let AdminStage::Writing(parts, sent) = &mut self.stage
            && room > 0
        {
            match parts.front().map(|part| &part.as_bytes()[*sent..]) {
                Some([]) => {
                    parts.pop_front();
                    *sent = 0;
                }
                Some(rest) => {
                    let written = (&self.client).write(&rest[..rest.len().min(room)])?;
                    *sent += written;
                    room -= written;
                }
                None => {
                    self.client.shutdown(Shutdown::Write)?;
                    (self.stage, self.deadline) = (AdminStage::Lingering, now + LINGER);
                }
            }
        }
        Ok(Next::Again)
    }

    pub fn judge(&mut self, verdict: Availability) {
        if self.dialect == Dialect::Agent {
            // "drain" and "ready" would set the same state as the operator's `set server`, and
            // undo it. A weight of 0 drains too.
            let line = match verdict {
                Availability::Up(weight) => format!("up {weight}%\n"),
                Availability::Draining => "0%\n".to_owned(),
                Availability::Down => "down\n".to_owned(),
                Availability::NoSuchApp => "down #no such app\n".to_owned(),
            };
            self.stage = AdminStage::Writing([line].into(), 0);
            return;
        }
        match verdict {
            Availability::Up(_) => self.say(StatusCode::OK, "up"),
            Availability::Draining => self.say(StatusCode::SERVICE_UNAVAILABLE, "draining"),
            Availability::Down => self.say(StatusCode::SERVICE_UNAVAILABLE, "down"),
            Availability::NoSuchApp => self.say(StatusCode::SERVICE_UNAVAILABLE, "no such app"),
        }
    }

    pub fn report(&mut self, report: Report, body: Vec<String>) {
        let kind = match report {
            Report::Metrics => "text/plain; version=0.0.4; charset=utf-8",
            Report::Status => "application/json",
        };
        self.is_report = true;
        self.respond(StatusCode::OK, kind, body);
    }

    fn say(&mut self, status: StatusCode, line: &str) {
        self.respond(status, "text/plain", vec![format!("{line}\n")]);
    }

    fn respond(&mut self, status: StatusCode, kind: &str, body: Vec<String>) {
        let length: usize = body.iter().map(String::len).sum();
        let mut parts = VecDeque::from([format!(
            "HTTP/1.1 {status}\r\n\
             Allow: GET, HEAD, OPTIONS\r\n\
             Cache-Control: no-store\r\n\
             Connection: close\r\n\
             Content-Type: {kind}\r\n\
             Content-Length: {length}\r\n\r\n"
        )]);
        if self.wants_body {
            parts.extend(body);
        }
        self.stage = AdminStage::Writing(parts, 0);
    }
}

/// `None` while the line is incomplete. An empty line asks about zso itself.
fn agent_query(input: &[u8], is_full: bool) -> Option<Query> {
    let end = memchr::memchr2(b'\r', b'\n', input).or(is_full.then_some(input.len()))?;
    let name = String::from_utf8_lossy(input[..end].trim_ascii());
    Some(Query::Health((!name.is_empty()).then(|| name.into())))
}

/// `None` while the request is incomplete.
fn http_query(input: &[u8], is_full: bool) -> Result<Option<Query>, (StatusCode, &'static str)> {
    const TOO_LARGE: StatusCode = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    const NOT_HTTP: (StatusCode, &str) = (StatusCode::BAD_REQUEST, "this is not an HTTP request");
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(input) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) if !is_full => return Ok(None),
        Ok(httparse::Status::Partial) => return Err((TOO_LARGE, "the request is too long")),
        Err(httparse::Error::TooManyHeaders) => return Err((TOO_LARGE, "too many headers")),
        Err(_) => return Err(NOT_HTTP),
    }
    // OPTIONS is what HAProxy's checks use unless they are told otherwise.
    if !matches!(request.method, Some("GET" | "HEAD" | "OPTIONS")) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "this port is read-only"));
    }
    let uri: Uri = request.path.and_then(|p| p.parse().ok()).ok_or(NOT_HTTP)?;
    let path = percent_decode_str(uri.path()).decode_utf8_lossy();
    Ok(Some(match path.trim_end_matches('/') {
        "/metrics" => Query::Report(Report::Metrics),
        "/status" => Query::Report(Report::Status),
        "/health" => Query::Health(None),
        other => match other.strip_prefix("/health/") {
            Some(name) => Query::Health(Some(name.to_owned())),
            None => return Err((StatusCode::NOT_FOUND, PATHS)),
        },
    }))
}
