//! Copies bytes both ways between a client and a server.
//!
//! Each direction reads only when all that it has read is written, so a slow reader slows its
//! peer and costs at most one buffer. Each ends by itself, so half-closed connections work.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Next;
use super::copy_buffer::{CopyBuffer, Moved, send};
use crate::protocol::{Connection, ConnectionStage};

const READS_PER_TURN: usize = 8;
/// A read of this size is taken for part of a long stream.
const BULK: usize = 16 * 1024;

pub struct Relay {
    pub client: Socket,
    pub server: Socket,
    request: Direction,
    response: Direction,
    began: Instant,
}

/// Which of a relay's sockets may have something to read. Asking one in vain costs a system call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Readable {
    Client,
    Server,
    Neither,
    Either,
}

#[derive(Default)]
struct Direction {
    /// Read but not yet written.
    pending: Vec<u8>,
    /// When it last moved a byte.
    moved_at: Option<Instant>,
    bulk: bool,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// The sender has finished, and the receiver has been told.
    Clean,
    /// The receiver takes no more. What it has sent is still passed on.
    Unheard,
}

impl Relay {
    /// The connection to `server` may still be in progress.
    pub fn new(client: Socket, server: Socket, now: Instant) -> Relay {
        Relay {
            client,
            server,
            request: Direction::default(),
            response: Direction::default(),
            began: now,
        }
    }

    /// zso sees every byte here, so it knows who spoke last.
    pub fn connection(&self, id: u64, now: Instant) -> Connection {
        let (asked, answered) = (self.request.moved_at, self.response.moved_at);
        let stage = match (asked, answered) {
            _ if !self.request.pending.is_empty() || !self.response.pending.is_empty() => {
                ConnectionStage::Unanswered
            }
            (None, None) => ConnectionStage::Unused,
            _ if answered > asked => ConnectionStage::Answered,
            _ => ConnectionStage::Unanswered,
        };
        Connection {
            id,
            stage,
            silent: now - asked.max(answered).unwrap_or(self.began),
            is_pooled: false,
        }
    }

    /// Whether the client has all that the server had to say.
    pub fn is_answered(&self) -> bool {
        self.response.end.is_some()
    }

    pub fn advance(&mut self, readable: Readable, copy_buffer: &mut CopyBuffer) -> Next {
        let mut advance = |direction: &mut Direction, side, from, to| {
            let is_stirred = readable == side || readable == Readable::Either;
            match is_stirred || !direction.pending.is_empty() || direction.end.is_some() {
                true => direction.advance(from, to, copy_buffer),
                false => Ok(Next::Wait),
            }
        };
        let request = advance(
            &mut self.request,
            Readable::Client,
            &self.client,
            &self.server,
        );
        let response = advance(
            &mut self.response,
            Readable::Server,
            &self.server,
            &self.client,
        );
        match (request, response) {
            (Ok(Next::Close), Ok(Next::Close)) => return Next::Close,
            _ if self.response.end == Some(End::Unheard) => {}
            (Ok(Next::Again), Ok(_)) | (Ok(_), Ok(Next::Again)) => return Next::Again,
            (Ok(_), Ok(_)) => return Next::Wait,
            (Err(_), _) | (_, Err(_)) => {}
        }
        // A reset is passed on as one, so that a cut stream does not look complete.
        for socket in [&self.client, &self.server] {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
        Next::Close
    }
}

impl Direction {
    /// Fails if the sender has reset the connection.
    fn advance(
        &mut self,
        from: &Socket,
        to: &Socket,
        copy_buffer: &mut CopyBuffer,
    ) -> io::Result<Next> {
        for _ in 0..READS_PER_TURN {
            if !self.pending.is_empty() {
                self.note(send(to, &self.pending));
            }
            if self.end.is_some() {
                return Ok(Next::Close);
            } else if !self.pending.is_empty() {
                return Ok(Next::Wait);
            }
            match copy_buffer.carry(from, to, self.bulk) {
                Ok(Moved { length: 0, .. }) => {
                    self.end = Some(
                        to.shutdown(Shutdown::Write)
                            .map_or(End::Unheard, |()| End::Clean),
                    )
                }
                Ok(moved) => {
                    self.bulk = moved.length >= BULK;
                    self.note(moved);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Next::Wait),
                Err(error) => return Err(error),
            }
        }
        Ok(Next::Again)
    }

    fn note(
        &mut self,
        Moved {
            length,
            rest,
            broken,
        }: Moved,
    ) {
        if broken {
            self.end = Some(End::Unheard);
        } else if rest.len() < length {
            self.moved_at = Some(Instant::now());
        }
        self.pending = rest;
    }
}
