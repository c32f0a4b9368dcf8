//! Copies bytes both ways between a client and a server.
//!
//! Each direction reads only when all that it has read is written, so a slow reader slows its
//! peer and costs at most one buffer. Each ends by itself, so half-closed connections work.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::Next;

const READS_PER_TURN: usize = 8;

pub struct Relay {
    pub client: Socket,
    pub server: Socket,
    request: Direction,
    response: Direction,
}

#[derive(Default)]
struct Direction {
    /// Read but not yet written.
    pending: Vec<u8>,
    ended: bool,
}

impl Relay {
    /// Begins to connect to `server`. On failure the client is handed back.
    pub fn open(client: Socket, server: &SockAddr) -> Result<Relay, (Socket, io::Error)> {
        let connect = || {
            let socket = Socket::new(server.domain(), Type::STREAM.nonblocking(), None)?;
            if !server.is_unix() {
                socket.set_tcp_nodelay(true)?;
            }
            match socket.connect(server) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                Ok(()) | Err(_) => Ok(socket),
            }
        };
        match connect() {
            Ok(server) => Ok(Relay {
                client,
                server,
                request: Direction::default(),
                response: Direction::default(),
            }),
            Err(error) => Err((client, error)),
        }
    }

    pub fn advance(&mut self, buffer: &mut [u8]) -> Next {
        let request = self.request.advance(&self.client, &self.server, buffer);
        let response = self.response.advance(&self.server, &self.client, buffer);
        match (request, response) {
            (Ok(Next::Close), Ok(Next::Close)) => Next::Close,
            (Ok(Next::Again), Ok(_)) | (Ok(_), Ok(Next::Again)) => Next::Again,
            (Ok(_), Ok(_)) => Next::Wait,
            (Err(_), _) | (_, Err(_)) => {
                // A reset is passed on as one, so that a cut stream does not look complete.
                for socket in [&self.client, &self.server] {
                    let _ = socket.set_linger(Some(Duration::ZERO));
                }
                Next::Close
            }
        }
    }
}

impl Direction {
    fn advance(&mut self, from: &Socket, to: &Socket, buffer: &mut [u8]) -> io::Result<Next> {
        match self.copy(from, to, buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Next::Wait),
            result => result,
        }
    }

    fn copy(&mut self, mut from: &Socket, mut to: &Socket, buffer: &mut [u8]) -> io::Result<Next> {
        for _ in 0..READS_PER_TURN {
            while !self.pending.is_empty() {
                let written = to.write(&self.pending)?;
                self.pending = self.pending.split_off(written);
            }
            if self.ended {
                return Ok(Next::Close);
            }
            let length = from.read(buffer)?;
            if length == 0 {
                // An empty write waits for a connection in progress, which `shutdown` would abort.
                to.send(&[]).and_then(|_| to.shutdown(Shutdown::Write))?;
                self.ended = true;
                continue;
            }
            let written = to.write(&buffer[..length]).unwrap_or(0);
            self.pending = buffer[written..length].to_vec();
        }
        Ok(Next::Again)
    }
}
