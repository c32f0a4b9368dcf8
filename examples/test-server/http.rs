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
//! | `/crash`    | prints `last words`, with no newline, and dies by a KILL |

use std::io::{self, BufRead, BufReader, Write};
use std::sync::atomic::Ordering;
use std::{env, process};

use nix::sys::signal::{Signal, raise};
use serde_json::json;
use socket2::Socket;

use crate::ledger::Entry;
use crate::{Server, health, journal, notify};

/// Serves one connection to its end, and returns the number of answers.
pub fn converse(server: &Server, listener: usize, mut client: &Socket, mut entry: Entry) -> u64 {
    let mut lines = BufReader::new(client).lines().map_while(Result::ok);
    let mut answers = 0;
    while let Some(request) = lines.next() {
        let path = request.split(' ').nth(1).unwrap_or_default();
        entry.write_request(path, client);
        if !lines.any(|header| header.is_empty()) || server.lingering.load(Ordering::SeqCst) {
            break;
        }
        if server.loading.load(Ordering::SeqCst) {
            journal::record("too early");
            let _ = client.write_all(b"HTTP/1.1 500 Loading\r\nContent-Length: 0\r\n\r\n");
            break;
        }
        if request.contains(" /health ") {
            journal::record("check");
            if health::is_sick() {
                let _ = client.write_all(b"HTTP/1.1 500 Sick\r\nContent-Length: 0\r\n\r\n");
                break;
            }
        }
        act_on(path);
        let body = describe(server, listener, client);
        let reply = format!(
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        if client.write_all(reply.as_bytes()).is_err() {
            break;
        }
        answers += 1;
        if request.ends_with("HTTP/1.0") {
            break;
        }
    }
    answers
}

fn act_on(path: &str) {
    if path == "/hold" {
        journal::record("hold");
        journal::wait_at_gate();
    } else if path == "/crash" {
        eprint!("last words");
        raise(Signal::SIGKILL).expect("cannot crash");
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

fn describe(server: &Server, listener: usize, client: &Socket) -> String {
    let facts = json!({
        "pid": process::id(),
        "uid": nix::unistd::getuid().as_raw(),
        "peer": client.peer_addr().ok().and_then(|peer| peer.as_socket()),
        "source": server.listeners[listener].source,
        "dir": env::current_dir().ok(),
        "args": env::args().skip(1).collect::<Vec<_>>(),
        "env": server.environment,
    });
    format!("{}\n{facts}\n", server.instance)
}
