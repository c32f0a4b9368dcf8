//! The control socket: reads one request from each caller and writes its replies, without ever
//! waiting for it. Only zso's own user and root are heard.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use mio::Interest;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use slab::Slab;

use super::Supervisor;
use super::reactor::{Reactor, Source};
use super::status::StatusJob;
use crate::protocol::{Reply, Request};
use crate::state::Folder;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a caller has to take its last reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: u64 = 4 << 20;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Control {
    listener: UnixListener,
    pub callers: Slab<Caller>,
}

pub struct Caller {
    stream: UnixStream,
    pub stage: Stage,
    output: Vec<u8>,
    /// The progress that it was last told of.
    pub told: Vec<String>,
}

pub enum Stage {
    Reading {
        input: Vec<u8>,
        until: Instant,
    },
    Status(StatusJob),
    /// For this many apps.
    Waiting(usize),
    /// For a reload, which may have to wait for the last one.
    Reload {
        begun: bool,
    },
    /// For the supervisor's end.
    Shutdown,
    Closing {
        until: Instant,
    },
}

impl Control {
    pub fn open(folder: &Folder, reactor: &Reactor) -> io::Result<Control> {
        let listener = folder.listen_control()?;
        listener.set_nonblocking(true)?;
        reactor.watch(&listener, Source::Control, Interest::READABLE)?;
        Ok(Control {
            listener,
            callers: Slab::new(),
        })
    }

    /// Listens on a new socket, and keeps its callers.
    pub fn reopen(&mut self, folder: &Folder, reactor: &Reactor) -> io::Result<()> {
        self.listener = Control::open(folder, reactor)?.listener;
        Ok(())
    }
}

impl Supervisor {
    pub(super) fn on_control(&mut self) {
        let stream = match self.control.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(_) => return self.reactor.set_timer_in(Source::Control, ACCEPT_RETRY),
        };
        self.reactor.set_timer(Source::Control, Instant::now());
        let peer = getsockopt(&stream, sockopt::PeerCredentials).map(|peer| peer.uid());
        let source = Source::Caller(self.control.callers.vacant_key());
        if peer.is_ok_and(|uid| uid == 0 || uid == geteuid().as_raw())
            && stream.set_nonblocking(true).is_ok()
            && self
                .reactor
                .watch(&stream, source, Interest::READABLE | Interest::WRITABLE)
                .is_ok()
        {
            let until = Instant::now() + REQUEST_TIMEOUT;
            let stage = Stage::Reading {
                input: Vec::new(),
                until,
            };
            self.control.callers.insert(Caller {
                stream,
                stage,
                output: Vec::new(),
                told: Vec::new(),
            });
            self.reactor.set_timer(source, until);
        }
    }

    pub(super) fn on_caller(&mut self, index: usize) {
        let Some(caller) = self.control.callers.get_mut(index) else {
            return;
        };
        if let Stage::Reading { input, .. } = &mut caller.stage {
            let room = LONGEST_REQUEST - input.len() as u64;
            let ended = (&caller.stream)
                .take(room)
                .read_to_end(input)
                .err()
                .is_none_or(|e| e.kind() != ErrorKind::WouldBlock);
            if ended || input.contains(&b'\n') {
                match serde_json::from_slice::<Request>(input) {
                    Ok(request) => self.obey(index, request),
                    Err(error) => self.reply(index, &Reply::Refused(format!("the supervisor cannot read this request, and may be of another version: {error}"))),
                }
            }
        }
        if let Stage::Status(job) = &mut self.control.callers[index].stage {
            let mut job = std::mem::take(job);
            match self.advance_status(&mut job) {
                Some(snapshot) => [Reply::Snapshot(snapshot), Reply::End]
                    .iter()
                    .for_each(|reply| self.reply(index, reply)),
                None => self.control.callers[index].stage = Stage::Status(job),
            }
        }

        let caller = &mut self.control.callers[index];
        let (now, sent) = (Instant::now(), caller.send());
        let timer = match caller.stage {
            Stage::Closing { .. } if caller.output.is_empty() => Err(()),
            _ if sent.is_err() => Err(()),
            Stage::Reading { until, .. } | Stage::Closing { until } => {
                (now < until).then_some(Some(until)).ok_or(())
            }
            Stage::Status(_) => Ok(Some(now)),
            Stage::Waiting(_) | Stage::Reload { .. } | Stage::Shutdown => Ok(None),
        };
        if timer.is_err() {
            self.control.callers.remove(index);
            self.waiters.retain(|waiter| waiter.caller != index);
        }
        self.reactor
            .set_timer(Source::Caller(index), timer.unwrap_or(None));
    }

    /// Queues a reply. Those that end the exchange also close it.
    pub(super) fn reply(&mut self, index: usize, reply: &Reply) {
        let Some(caller) = self.control.callers.get_mut(index) else {
            return;
        };
        serde_json::to_writer(&mut caller.output, reply).expect("a reply is plain data");
        caller.output.push(b'\n');
        match reply {
            Reply::End | Reply::BadFile(_) | Reply::Refused(_) | Reply::UnknownApp { .. } => {
                caller.stage = Stage::Closing {
                    until: Instant::now() + REPLY_TIMEOUT,
                };
            }
            Reply::Snapshot(_)
            | Reply::Reloaded(_)
            | Reply::Progress(_)
            | Reply::Done { .. }
            | Reply::Failed { .. } => {}
        }
        self.reactor
            .set_timer(Source::Caller(index), Instant::now());
    }
}

impl Caller {
    fn send(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output) {
                Ok(written) => drop(self.output.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
