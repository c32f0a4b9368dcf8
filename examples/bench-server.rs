//! The tiny server that the benchmark runs under every activator: `bench-server SOURCE [HABIT]`.
//!
//! SOURCE is a port to bind, `fds`, `stdin` (the listener) or `connection` (the client on stdin).
//! HABIT is `once` (exit after one answer), `chatty` (log 100 MB/s), `holds N` (N MB of memory) or
//! `spawn` (a process for each client).
//! An answer holds the pid and the bytes logged so far; `GET /bulk` never ends.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Child, Command};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use listenfd::ListenFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use socket2::SockRef;

const LOG_BYTES_PER_SECOND: f64 = 100e6;

static LOGGED: AtomicU64 = AtomicU64::new(0);

fn main() -> io::Result<()> {
    let words: Vec<String> = env::args().collect();
    let stdin = || io::stdin().as_fd().try_clone_to_owned();
    let listener = match words.get(1).map_or("", String::as_str) {
        "connection" => return answer(&TcpStream::from(stdin()?)).map(drop),
        "stdin" => stdin()?.into(),
        "fds" => (ListenFd::from_env().take_tcp_listener(0)?).ok_or(ErrorKind::NotFound)?,
        port => {
            let port = port.parse().map_err(io::Error::other)?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
            SockRef::from(&listener).listen(4096)?;
            listener
        }
    };
    match words.get(2).map(String::as_str) {
        Some("once") => answer(&listener.accept()?.0).map(drop),
        Some("spawn") => spawn_for_each(&listener, &words[0]),
        Some("holds") => {
            let megabytes: usize = words[3].parse().map_err(io::Error::other)?;
            let _memory = std::hint::black_box(vec![1_u8; megabytes * 1_000_000]);
            serve(listener)
        }
        Some("chatty") => {
            thread::spawn(chatter);
            serve(listener)
        }
        _ => serve(listener),
    }
}

enum Next {
    KeepOpen,
    Close,
    Bulk,
}

/// The benchmark's clients send each request in one piece and wait for its answer.
fn answer(mut client: impl Read + Write) -> io::Result<Next> {
    let mut buffer = [0; 512];
    let length = client.read(&mut buffer)?;
    let closes = |request| memchr::memmem::find(request, b"Connection: close").is_some();
    let (header, next) = match &buffer[..length] {
        [] => return Ok(Next::Close),
        request if request.starts_with(b"GET /bulk") => return Ok(Next::Bulk),
        request if closes(request) => ("Connection: close\r\n", Next::Close),
        _ => ("", Next::KeepOpen),
    };
    let body = format!("{} {}", process::id(), LOGGED.load(Ordering::Relaxed));
    let length = body.len();
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n{header}\r\n{body}");
    client.write_all(response.as_bytes())?;
    Ok(next)
}

fn serve(listener: TcpListener) -> io::Result<()> {
    const LISTENER: Token = Token(usize::MAX);
    listener.set_nonblocking(true)?;
    let mut listener = mio::net::TcpListener::from_std(listener);
    let mut poll = Poll::new()?;
    (poll.registry()).register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut events, mut clients) = (Events::with_capacity(256), Slab::new());
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            let Token(key) = event.token();
            if event.token() == LISTENER {
                while let Ok((mut client, _)) = listener.accept() {
                    let token = Token(clients.vacant_key());
                    (poll.registry()).register(&mut client, token, Interest::READABLE)?;
                    clients.insert(client);
                }
                continue;
            }
            match answer(&clients[key]) {
                Ok(Next::KeepOpen) if !event.is_read_closed() => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(Next::Bulk) => {
                    let mut client = clients.remove(key);
                    poll.registry().deregister(&mut client)?;
                    thread::spawn(move || pour(client.into()));
                }
                _ => drop(clients.remove(key)),
            }
        }
    }
}

fn pour(mut client: TcpStream) -> io::Result<()> {
    client.set_nonblocking(false)?;
    let block = vec![b'x'; 256 << 10];
    loop {
        client.write_all(&block)?;
    }
}

fn spawn_for_each(listener: &TcpListener, program: &str) -> io::Result<()> {
    let mut children: Vec<Child> = Vec::new();
    loop {
        let client = OwnedFd::from(listener.accept()?.0);
        let mut command = Command::new(program);
        children.push(command.arg("connection").stdin(client).spawn()?);
        children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
    }
}

fn chatter() -> io::Result<()> {
    let lines = format!("{}\n", "x".repeat(99)).repeat(320);
    let interval = Duration::from_secs_f64(lines.len() as f64 / LOG_BYTES_PER_SECOND);
    let mut due = Instant::now();
    loop {
        io::stdout().write_all(lines.as_bytes())?;
        LOGGED.fetch_add(lines.len() as u64, Ordering::Relaxed);
        due += interval;
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}
