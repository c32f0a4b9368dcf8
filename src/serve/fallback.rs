//! Answers a client that no instance will serve: a 503 if it speaks HTTP, else nothing.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use socket2::Socket;

use super::Next;

/// How long a client has to show that it speaks HTTP.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it may go on sending. Closing with unread input would reset the connection, and
/// the client would lose the reply.
const LINGER: Duration = Duration::from_secs(10);
const LONGEST_REQUEST_LINE: usize = 16 * 1024;
const READS_PER_TURN: usize = 16;

const HEAD: &str = "HTTP/1.1 503 Service Unavailable\r\n\
                    Retry-After: 5\r\n\
                    Cache-Control: no-store\r\n\
                    Connection: close\r\n\
                    Content-Type: text/plain\r\n";
const BODY: &str = "Service Unavailable\n";

pub struct Refusal {
    pub client: Socket,
    pub deadline: Instant,
    /// The request so far, until it has been answered.
    request: Option<Vec<u8>>,
}

impl Refusal {
    pub fn new(client: Socket, now: Instant) -> Refusal {
        Refusal {
            client,
            deadline: now + REQUEST_TIMEOUT,
            request: Some(Vec::new()),
        }
    }

    pub fn advance(&mut self, buffer: &mut [u8], now: Instant) -> Next {
        for _ in 0..READS_PER_TURN {
            let input = match (&self.client).read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Next::Wait,
                Ok(0) | Err(_) => return Next::Close,
                Ok(length) => &buffer[..length],
            };
            let Some(request) = &mut self.request else {
                continue;
            };
            request.extend_from_slice(input);
            // The first line decides, so there is no room for headers and no need to end them.
            let mut parsed = httparse::Request::new(&mut []);
            let result = parsed.parse(request);
            if parsed.version.is_some() {
                let body = if parsed.method == Some("HEAD") {
                    ""
                } else {
                    BODY
                };
                let reply = format!("{HEAD}Content-Length: {}\r\n\r\n{body}", BODY.len());
                // It fits any send buffer.
                if (&self.client)
                    .write_all(reply.as_bytes())
                    .and(self.client.shutdown(Shutdown::Write))
                    .is_err()
                {
                    return Next::Close;
                }
                (self.request, self.deadline) = (None, now + LINGER);
            } else if result.is_err() || request.len() > LONGEST_REQUEST_LINE {
                return Next::Close;
            }
        }
        Next::Again
    }
}
