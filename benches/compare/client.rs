//! The clients. None retries, and a wrong or missing answer fails the row.

use std::io::{ErrorKind, Read, Write, read_to_string};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::gauge::{number_after, tcp_accepted};
use crate::lab::{PATIENCE, milliseconds_since, output};

#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    KeepAlive,
    Close,
}

impl Reuse {
    pub fn name(self) -> &'static str {
        match self {
            Reuse::KeepAlive => "keep-alive",
            Reuse::Close => "a connection a request",
        }
    }
}

pub struct Answer {
    /// From before `connect` to the first byte.
    pub milliseconds: f64,
    pub pid: u32,
    pub logged_bytes: f64,
}

/// A request that has been sent.
pub struct Call {
    start: Instant,
    stream: TcpStream,
}

impl Call {
    pub fn new(port: u16, path: &str, reuse: Reuse) -> Result<Call> {
        let header = match reuse {
            Reuse::KeepAlive => "",
            Reuse::Close => "Connection: close\r\n",
        };
        let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n");
        Call::saying(port, &request)
    }

    pub fn saying(port: u16, request: &str) -> Result<Call> {
        let start = Instant::now();
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("cannot connect to port {port}"))?;
        stream.write_all(request.as_bytes())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Call { start, stream })
    }

    /// The tiny server's answer, which comes in one piece.
    pub fn answer(&mut self) -> Result<Answer> {
        let mut buffer = [0; 512];
        let length = loop {
            match self.stream.read(&mut buffer) {
                // The end of another thread's child can interrupt a read that has a timeout.
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result.context("no answer")?,
            }
        };
        let milliseconds = milliseconds_since(self.start);
        let text = String::from_utf8_lossy(&buffer[..length]);
        let (pid, logged) = (body(&text)?.split_once(' ')).context("not the server's answer")?;
        Ok(Answer {
            milliseconds,
            pid: pid.parse()?,
            logged_bytes: logged.parse()?,
        })
    }

    pub fn read_to_end(self) -> Result<String> {
        Ok(read_to_string(self.stream)?)
    }
}

fn body(response: &str) -> Result<&str> {
    (response.split_once("\r\n\r\n"))
        .filter(|(head, _)| head.split(' ').nth(1) == Some("200"))
        .map(|(_, body)| body)
        .with_context(|| format!("the answer was {response:?}"))
}

pub fn ask(port: u16) -> Result<Answer> {
    Call::new(port, "/", Reuse::Close)?.answer()
}

/// A connection that has been answered and stays open.
pub fn hold(port: u16) -> Result<Call> {
    let mut call = Call::new(port, "/", Reuse::KeepAlive)?;
    call.answer()?;
    Ok(call)
}

pub fn get(port: u16, path: &str) -> Result<()> {
    body(&Call::new(port, path, Reuse::Close)?.read_to_end()?).map(drop)
}

/// The milliseconds from before `connect` to the first byte of any server's answer.
pub fn first_reply(port: u16, path: &str) -> Result<f64> {
    let call = Call::new(port, path, Reuse::Close)?;
    while let Err(error) = call.stream.peek(&mut [0]) {
        ensure!(error.kind() == ErrorKind::Interrupted, "no answer: {error}");
    }
    let milliseconds = milliseconds_since(call.start);
    body(&call.read_to_end()?).map(|_| milliseconds)
}

/// One second of wrk.
pub fn requests_per_second(port: u16, connections: usize, reuse: Reuse) -> Result<f64> {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-d1s", &format!("-c{connections}")]);
    if reuse == Reuse::Close {
        wrk.args(["-H", "Connection: close"]);
    }
    let accepted = tcp_accepted()?;
    let report = output(wrk.arg(format!("http://127.0.0.1:{port}/")))?;
    let rate = number_after("Requests/sec:", &report)?;
    let faulty = report.contains("Socket errors") || report.contains("Non-2xx");
    ensure!(rate > 0.0 && !faulty, "requests failed:\n{report}");
    let reconnected = tcp_accepted()? - accepted > rate / 2.0;
    let (as_asked, name) = (reconnected == (reuse == Reuse::Close), reuse.name());
    ensure!(as_asked, "the load was not {name}:\n{report}");
    Ok(rate)
}

/// Half a second of one download.
pub fn megabytes_per_second(port: u16) -> Result<f64> {
    let Call { start, mut stream } = Call::new(port, "/bulk", Reuse::Close)?;
    let (mut buffer, mut total) = (vec![0; 256 << 10], 0);
    while start.elapsed() < Duration::from_millis(500) {
        let length = stream.read(&mut buffer)?;
        ensure!(length > 0, "the download was cut");
        total += length;
    }
    Ok(total as f64 / 1e6 / start.elapsed().as_secs_f64())
}
