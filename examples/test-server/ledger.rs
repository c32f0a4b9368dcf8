//! An exact record of the clients that each process has taken, in the file that `LEDGER` names.
//!
//! A process holds a shared lock on the file from before it takes a client until it has written
//! the entry. So whoever has the exclusive lock reads of every client that has left the queue.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::{env, process};

use nix::fcntl::{Flock, FlockArg};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use socket2::{SockRef, Socket};

/// The lock, where there is a ledger.
pub struct Entry(Option<Flock<File>>);

impl Entry {
    pub fn begin() -> Entry {
        Entry(env::var_os("LEDGER").map(|path| {
            let file = OpenOptions::new().append(true).open(path);
            Flock::lock(file.expect("no ledger"), FlockArg::LockShared).expect("cannot lock")
        }))
    }

    /// Appends `PID TEXT` and gives up the lock. Further calls do nothing.
    pub fn write(&mut self, text: &str) {
        if let Some(mut file) = self.0.take() {
            let line = format!("{} {text}\n", process::id());
            (file.write_all(line.as_bytes())).expect("cannot write the ledger");
        }
    }

    /// The path, and who is at the other end: a port, or on a Unix socket a pid.
    pub fn write_request(&mut self, path: &str, client: &Socket) {
        if self.0.is_some() {
            let peer = match client.peer_addr().ok().and_then(|peer| peer.as_socket()) {
                Some(peer) => peer.port().into(),
                None => getsockopt(client, sockopt::PeerCredentials).map_or(0, |peer| peer.pid()),
            };
            self.write(&format!("{path} {peer}"));
        }
    }
}

/// Runs `next`, which takes a client from `socket`. It never waits for one under the lock.
pub fn take<T>(
    socket: &impl AsFd,
    mut next: impl FnMut() -> io::Result<T>,
) -> io::Result<(T, Entry)> {
    if env::var_os("LEDGER").is_none() {
        return Ok((next()?, Entry(None)));
    }
    SockRef::from(socket).set_nonblocking(true)?;
    loop {
        wait_for_client(socket);
        let entry = Entry::begin();
        match next() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            client => return Ok((client?, entry)),
        }
    }
}

pub fn wait_for_client(socket: &impl AsFd) {
    let readable = PollFd::new(socket.as_fd(), PollFlags::POLLIN);
    let _ = poll(&mut [readable], PollTimeout::NONE);
}
