//! Answers requests. The body is the instance's name, then a line of JSON about the process.
//!
//! | Path        | Before the answer                                        |
//! |-------------|----------------------------------------------------------|
//! | `/hold`     | records `hold` and waits at the gate                     |
//! | `/health`   | records `check`; the answer is 500 while it is sick      |
//! | `/say/TEXT` | prints `out TEXT` to stdout and `err TEXT` to stderr     |
//! | `/print/N`  | prints N kilobytes                                       |
//! | `/notify/M` | sends M to NOTIFY_SOCKET, a line for each comma          |
//! | `/grow/N`   | takes N megabytes of memory, for good                    |
//! | `/delete/F` | deletes the file F                                       |
//! | `/crash`    | prints `last words`, with no newline, and dies by a KILL |
//!
//! | Path      | In place of the usual answer                                              |
//! |-----------|---------------------------------------------------------------------------|
//! | `/blob/N` | records `blob`, and writes N megabytes that count from 0 to 250, blocking |
//!
//! A query adds to any path. WAIT is a number of milliseconds, or the name of a gate, at which it
//! records `hold`.
//!
//! | Query          | Effect                                                           |
//! |----------------|------------------------------------------------------------------|
//! | `?wait=WAIT`   | waits before the answer                                          |
//! | `?pause=WAIT`  | sends the head, and waits before the body                        |
//! | `?ask=ADDRESS` | then asks the server there, and answers 502 if that one does not |
//! | `?stream`      | adds `tick` lines for ever; a graceful server ends with `bye`    |

use std::io::{self, BufRead, BufReader, Write};
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{env, process, thread};

use nix::sys::signal::{Signal, raise};
use nix::sys::socket::{getsockopt, sockopt};
use serde_json::json;
use socket2::Socket;

use crate::ledger::Entry;
use crate::{Server, dial, health, journal, notify};

/// Serves one connection to its end, and returns the number of answers.
pub fn converse(server: &Server, source: &str, mut client: &Socket, mut entry: Entry) -> u64 {
    let mut reader = BufReader::new(client);
    let mut answers = 0;
    loop {
        let mut lines = (&mut reader).lines().map_while(Result::ok);
        let Some(request) = lines.next() else { break };
        let target = request.split(' ').nth(1).unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        entry.write_request(path, client);
        let mut host = None;
        let note_host = |line: &String| {
            host = line
                .strip_prefix("Host: ")
                .map(String::from)
                .or(host.take())
        };
        if !lines.inspect(note_host).any(|header| header.is_empty())
            || server.lingering.load(Ordering::SeqCst)
        {
            break;
        }
        if server.options.only_host.is_some() && server.options.only_host != host {
            let _ = client.write_all(b"HTTP/1.1 400 Bad Host\r\nContent-Length: 0\r\n\r\n");
            break;
        }
        if server.loading.load(Ordering::SeqCst) {
            journal::record("too early");
            let _ = client.write_all(b"HTTP/1.1 500 Loading\r\nContent-Length: 0\r\n\r\n");
            break;
        }
        if path == "/health" {
            journal::record("check");
            if health::is_sick() {
                let _ = client.write_all(b"HTTP/1.1 500 Sick\r\nContent-Length: 0\r\n\r\n");
                break;
            }
        }
        act_on(path);
        let Ok(stays_open) = answer(server, source, client, path, query) else {
            break;
        };
        answers += 1;
        if !stays_open || request.ends_with("HTTP/1.0") {
            break;
        }
        if let Some(graceful) = &server.graceful
            && reader.buffer().is_empty()
            && !graceful.wait_for_request(client)
        {
            journal::record(&format!("closed idle {path}"));
            break;
        }
    }
    answers
}

/// Returns whether the connection may carry another request.
fn answer(
    server: &Server,
    source: &str,
    mut client: &Socket,
    path: &str,
    query: &str,
) -> io::Result<bool> {
    let parameter = |name| (query.split('&')).find_map(|pair| pair.strip_prefix(name));
    if let Some(time_or_gate) = parameter("wait=") {
        wait(time_or_gate);
    }
    let status = match parameter("ask=") {
        Some(address) if !dial::ask(dial::connect(address).ok().as_ref()) => "502 Bad Gateway",
        _ => "200 OK",
    };
    let mut body = describe(server, source, client).into_bytes();
    if parameter("stream").is_some() {
        return stream(server, client, &body).map(|()| false);
    }
    if let Some(megabytes) = path.strip_prefix("/blob/") {
        let length = megabytes.parse::<usize>().expect("not a number") * 1_000_000;
        body = Vec::from_iter(0..=250).repeat(length / 251 + 1);
        body.truncate(length);
        journal::record("blob");
    }
    let stays_open = !server.is_shutting_down();
    let close = if stays_open {
        ""
    } else {
        "Connection: close\r\n"
    };
    let length = body.len();
    let mut reply =
        format!("HTTP/1.1 {status}\r\n{close}Content-Length: {length}\r\n\r\n").into_bytes();
    if let Some(time_or_gate) = parameter("pause=") {
        client.write_all(&std::mem::take(&mut reply))?;
        wait(time_or_gate);
    }
    reply.append(&mut body);
    client.write_all(&reply)?;
    Ok(stays_open)
}

fn wait(time_or_gate: &str) {
    if let Ok(milliseconds) = time_or_gate.parse() {
        thread::sleep(Duration::from_millis(milliseconds));
    } else {
        journal::record("hold");
        journal::wait_at(time_or_gate);
    }
}

fn stream(server: &Server, mut client: &Socket, description: &[u8]) -> io::Result<()> {
    client.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n", description].concat())?;
    while !server.is_shutting_down() {
        thread::sleep(Duration::from_millis(20));
        client.write_all(b"tick\n")?;
    }
    client.write_all(b"bye\n")
}

fn act_on(path: &str) {
    if path == "/hold" {
        wait("gate");
    } else if path == "/crash" {
        eprint!("last words");
        raise(Signal::SIGKILL).expect("cannot crash");
    } else if let Some(name) = path.strip_prefix("/delete/") {
        std::fs::remove_file(name).expect("cannot delete");
    } else if let Some(text) = path.strip_prefix("/say/") {
        println!("out {text}");
        eprintln!("err {text}");
    } else if let Some(fields) = path.strip_prefix("/notify/") {
        notify::send(fields);
    } else if let Some(megabytes) = path.strip_prefix("/grow/") {
        let megabytes: usize = megabytes.parse().expect("not a number");
        std::hint::black_box(vec![1_u8; megabytes * 1_000_000].leak());
    } else if let Some(kilobytes) = path.strip_prefix("/print/") {
        let kilobyte = format!("{}\n", "x".repeat(99)).repeat(10);
        for _ in 0..kilobytes.parse().expect("not a number") {
            io::stdout()
                .write_all(kilobyte.as_bytes())
                .expect("cannot print");
        }
    }
}

fn describe(server: &Server, source: &str, client: &Socket) -> String {
    let facts = json!({
        "pid": process::id(),
        "uid": nix::unistd::getuid().as_raw(),
        "peer": client.peer_addr().ok().and_then(|peer| peer.as_socket()),
        "peerPid": getsockopt(client, sockopt::PeerCredentials).map_or(0, |peer| peer.pid()),
        "source": source,
        "dir": env::current_dir().ok(),
        "args": env::args().skip(1).collect::<Vec<_>>(),
        "env": server.environment,
    });
    format!("{}\n{facts}\n", server.instance)
}
