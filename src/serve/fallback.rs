//! Answers a client that no instance will serve: with a page if it speaks HTTP, else not at all.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::StatusCode;
use socket2::Socket;

use super::Next;

/// How long a client has to show that it speaks HTTP.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it may pause after that, and how long it may take in all. Closing with unread
/// input would reset the connection, and the client would lose the reply.
const PAUSE: Duration = Duration::from_secs(5);
const LINGER: Duration = Duration::from_secs(120);
const LONGEST_REQUEST_LINE: usize = 16 * 1024;
const READS_PER_TURN: usize = 16;

const TEXT: &str = "text/plain; charset=utf-8";

/// A whole HTTP reply.
pub struct Page {
    head: String,
    body: Vec<u8>,
}

impl Page {
    /// With the status's own words if there is no body.
    pub fn text(status: StatusCode, body: Option<&str>, retry_after: Duration) -> Page {
        let words = || format!("{}\n", status.canonical_reason().unwrap_or_default());
        Page::new(
            status,
            TEXT,
            body.map_or_else(words, str::to_owned).into(),
            retry_after,
            "",
        )
    }

    pub fn file(status: StatusCode, path: &Path, content: Vec<u8>, retry_after: Duration) -> Page {
        let kind = match path
            .extension()
            .and_then(|extension| extension.to_str())
            .map(str::to_lowercase)
            .as_deref()
        {
            Some("html" | "htm") => "text/html; charset=utf-8",
            Some("json") => "application/json",
            Some("xml") => "application/xml",
            Some("svg") => "image/svg+xml",
            Some("png") => "image/png",
            Some("jpg" | "jpeg") => "image/jpeg",
            _ => TEXT,
        };
        Page::new(status, kind, content, retry_after, "")
    }

    pub fn redirect(status: StatusCode, location: &str) -> Page {
        Page::new(
            status,
            TEXT,
            Vec::new(),
            Duration::ZERO,
            &format!("Location: {location}\r\n"),
        )
    }

    fn new(
        status: StatusCode,
        kind: &str,
        body: Vec<u8>,
        retry_after: Duration,
        more: &str,
    ) -> Page {
        let (code, reason) = (
            status.as_u16(),
            status.canonical_reason().unwrap_or_default(),
        );
        let mut head = format!("HTTP/1.1 {code} {reason}\r\n{more}");
        if [
            StatusCode::SERVICE_UNAVAILABLE,
            StatusCode::TOO_MANY_REQUESTS,
        ]
        .contains(&status)
        {
            head += &format!("Retry-After: {}\r\n", retry_after.as_secs_f64().ceil());
        }
        head += &format!(
            "Cache-Control: no-store\r\nConnection: close\r\nContent-Type: {kind}\r\n\
             X-Content-Type-Options: nosniff\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        Page { head, body }
    }
}

enum FallbackStage {
    Reading(Vec<u8>),
    Writing { sent: usize, with_body: bool },
    Lingering,
}

pub struct Refusal {
    pub client: Socket,
    pub deadline: Instant,
    began: Instant,
    page: Rc<Page>,
    stage: FallbackStage,
}

impl Refusal {
    pub fn new(client: Socket, page: Rc<Page>, now: Instant) -> Refusal {
        Refusal {
            client,
            deadline: now + REQUEST_TIMEOUT,
            began: now,
            page,
            stage: FallbackStage::Reading(Vec::new()),
        }
    }

    /// Whether the client has its whole reply, and only keeps its end open.
    pub fn is_answered(&self) -> bool {
        matches!(self.stage, FallbackStage::Lingering)
    }

    pub fn advance(&mut self, buffer: &mut [u8], now: Instant) -> Next {
        for _ in 0..READS_PER_TURN {
            if self
                .write(now)
                .is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
            {
                return Next::Close;
            }
            let input = match (&self.client).read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Next::Wait,
                Ok(0) if matches!(self.stage, FallbackStage::Writing { .. }) => return Next::Wait,
                Ok(0) | Err(_) => return Next::Close,
                Ok(length) => &buffer[..length],
            };
            let FallbackStage::Reading(request) = &mut self.stage else {
                self.prolong(now);
                continue;
            };
            request.extend_from_slice(input);
            // The first line decides, so there is no room for headers and no need to end them.
            let mut parsed = httparse::Request::new(&mut []);
            let result = parsed.parse(request);
            if parsed.version.is_some() {
                self.stage = FallbackStage::Writing {
                    sent: 0,
                    with_body: parsed.method != Some("HEAD"),
                };
            } else if result.is_err() || request.len() > LONGEST_REQUEST_LINE {
                return Next::Close;
            }
        }
        Next::Again
    }

    fn write(&mut self, now: Instant) -> std::io::Result<()> {
        while let FallbackStage::Writing { sent, with_body } = &mut self.stage {
            let body = if *with_body { &*self.page.body } else { &[] };
            let mut parts = &mut [IoSlice::new(self.page.head.as_bytes()), IoSlice::new(body)][..];
            IoSlice::advance_slices(&mut parts, *sent);
            if parts.is_empty() {
                self.stage = FallbackStage::Lingering;
                return self.client.shutdown(Shutdown::Write);
            }
            *sent += (&self.client).write_vectored(parts)?;
            self.prolong(now);
        }
        Ok(())
    }

    fn prolong(&mut self, now: Instant) {
        self.deadline = (now + PAUSE).min(self.began + LINGER);
    }
}
