//! Asks a server whether it is there, or whether it answers a GET with a status below 400.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use httparse::Status;
use socket2::Socket;

use super::Next;

/// Up to the final status, with any interim replies before it.
const LONGEST_START: usize = 16 * 1024;
const READS_PER_TURN: usize = 16;

pub struct Probe {
    pub server: Socket,
    pub deadline: Instant,
    stage: ProbeStage,
    verdict: Option<bool>,
    status: Option<u16>,
}

enum ProbeStage {
    Connecting(ProbeRequest),
    /// The server passes if it keeps the connection until the deadline.
    Holding,
    Reading(Vec<u8>),
    /// The rest of the reply is read, so that the server does not log a broken connection.
    Finishing,
}

pub enum ProbeRequest {
    /// Whether it takes a connection, and keeps it for this long. A container engine's port
    /// takes every connection, and drops it while nothing listens inside.
    Connect {
        hold: Duration,
    },
    Get {
        path: String,
        host: String,
    },
}

impl Probe {
    /// The connection to `server` may still be in progress.
    pub fn new(server: Socket, question: ProbeRequest, deadline: Instant) -> Probe {
        Probe {
            server,
            deadline,
            stage: ProbeStage::Connecting(question),
            verdict: None,
            status: None,
        }
    }

    /// The result, once.
    pub fn take_result(&mut self) -> Option<bool> {
        self.verdict.take()
    }

    /// The final status of the reply, if one has come.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    pub fn advance(&mut self, buffer: &mut [u8], now: Instant) -> Next {
        let next = self.exchange(buffer, now);
        if next != Next::Close && now < self.deadline {
            return next;
        }
        if !matches!(self.stage, ProbeStage::Finishing) {
            self.verdict = Some(next != Next::Close && matches!(self.stage, ProbeStage::Holding));
        }
        Next::Close
    }

    fn exchange(&mut self, buffer: &mut [u8], now: Instant) -> Next {
        if let ProbeStage::Connecting(question) = &self.stage {
            if self.server.peer_addr().is_err() {
                return if matches!(self.server.take_error(), Ok(None)) {
                    Next::Wait
                } else {
                    Next::Close
                };
            }
            match question {
                ProbeRequest::Connect { hold } => {
                    (self.deadline, self.stage) = (now + *hold, ProbeStage::Holding)
                }
                ProbeRequest::Get { path, host } => {
                    // A probe that is given up ends in a reset. Otherwise a server that hangs
                    // would keep its end, and seem to hold a client.
                    let _ = self.server.set_linger(Some(Duration::ZERO));
                    let request = format!(
                        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: zso\r\nConnection: close\r\n\r\n"
                    );
                    if (&self.server).write_all(request.as_bytes()).is_err() {
                        return Next::Close;
                    }
                    self.stage = ProbeStage::Reading(Vec::new());
                }
            }
        }
        for _ in 0..READS_PER_TURN {
            let input = match (&self.server).read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Next::Wait,
                Ok(0) | Err(_) => return Next::Close,
                Ok(length) => &buffer[..length],
            };
            let verdict = match &mut self.stage {
                ProbeStage::Holding => Some(true),
                ProbeStage::Reading(reply) => {
                    reply.extend_from_slice(input);
                    let status = final_status(reply);
                    self.status = status.flatten();
                    status.map(|status| status.is_some_and(|code| code < 400))
                }
                ProbeStage::Connecting(_) | ProbeStage::Finishing => None,
            };
            if verdict.is_some() {
                (self.verdict, self.stage) = (verdict, ProbeStage::Finishing);
                // Some servers wait for a further request, whatever this one said.
                let _ = self.server.shutdown(Shutdown::Write);
            }
        }
        Next::Again
    }
}

/// `None` until it has come, and `Some(None)` for a reply that is not HTTP.
fn final_status(reply: &[u8]) -> Option<Option<u16>> {
    let mut rest = &reply[..reply.len().min(LONGEST_START)];
    let undecided = (reply.len() >= LONGEST_START).then_some(None);
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut parsed = httparse::Response::new(&mut headers);
        let result = parsed.parse(rest);
        match (parsed.code, result) {
            // Such as "103 Early Hints", which any status may follow.
            (Some(100 | 102..=199), Ok(Status::Complete(length))) => rest = &rest[length..],
            (Some(100 | 102..=199) | None, Ok(_)) => return undecided,
            (Some(100 | 102..=199) | None, Err(_)) => return Some(None),
            (Some(code), _) => return Some(Some(code)),
        }
    }
}
