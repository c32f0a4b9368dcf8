//! The control socket: reads one request from each caller and writes its replies, without ever
//! waiting for it. Only zso's own user and root are heard.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use mio::Interest;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;

use crate::protocol::{Reply, Request};
use crate::supervisor::ids::Counter;
use crate::supervisor::reactor::{Io, Reactor};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a caller has to take its last reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: u64 = 4 << 20;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ControlSocket {
    listener: Option<UnixListener>,
    callers: BTreeMap<usize, ControlClient>,
    keys: Counter,
}

struct ControlClient {
    stream: UnixStream,
    stage: Exchange,
    output: Vec<u8>,
}

enum Exchange {
    Reading { input: Vec<u8>, until: Instant },
    Answering,
    Closing { until: Instant },
}

impl ControlSocket {
    /// Listens on a new socket, and keeps its callers.
    pub fn listen(&mut self, listener: UnixListener, reactor: &Reactor) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        reactor.watch(&listener, Io::Control, Interest::READABLE)?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.callers.is_empty()
    }

    pub fn is_connected(&self, caller: usize) -> bool {
        self.callers.contains_key(&caller)
    }

    pub fn accept(&mut self, reactor: &mut Reactor) {
        let stream = match self.listener.as_ref().map(UnixListener::accept) {
            Some(Ok((stream, _))) => stream,
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                return reactor.set_timer_within(Io::Control, ACCEPT_RETRY);
            }
            Some(Err(_)) | None => return,
        };
        reactor.again(Io::Control);
        let peer = getsockopt(&stream, sockopt::PeerCredentials).map(|peer| peer.uid());
        let (key, both) = (self.keys.next(), Interest::READABLE | Interest::WRITABLE);
        if peer.is_ok_and(|uid| uid == 0 || uid == geteuid().as_raw())
            && stream.set_nonblocking(true).is_ok()
            && reactor.watch(&stream, Io::Caller(key), both).is_ok()
        {
            let (input, output, until) = (Vec::new(), Vec::new(), Instant::now() + REQUEST_TIMEOUT);
            let stage = Exchange::Reading { input, until };
            self.callers.insert(
                key,
                ControlClient {
                    stream,
                    stage,
                    output,
                },
            );
            reactor.set_timer(Io::Caller(key), until);
        }
    }

    /// Returns the caller's request, once it is whole.
    pub fn on_ready(&mut self, key: usize, reactor: &mut Reactor) -> Option<Request> {
        let caller = self.callers.get_mut(&key)?;
        let (request, sent) = (caller.receive(), caller.send());
        let deadline = match caller.stage {
            Exchange::Closing { .. } if caller.output.is_empty() => Some(Instant::now()),
            Exchange::Reading { until, .. } | Exchange::Closing { until } => Some(until),
            Exchange::Answering => None,
        };
        let is_over = sent.is_err() || deadline.is_some_and(|at| Instant::now() >= at);
        reactor.set_timer(Io::Caller(key), deadline.filter(|_| !is_over));
        if is_over {
            self.callers.remove(&key);
        }
        let refuse = |error| {
            let cause = "the supervisor cannot read this request, and may be of another version";
            self.reply(key, &Reply::Refused(format!("{cause}: {error}")), reactor)
        };
        request?.map_err(refuse).ok()
    }

    /// Queues a reply. Those that end the exchange also close it.
    pub fn reply(&mut self, key: usize, reply: &Reply, reactor: &mut Reactor) {
        let Some(caller) = self.callers.get_mut(&key) else {
            return;
        };
        serde_json::to_writer(&mut caller.output, reply).expect("a reply is plain data");
        caller.output.push(b'\n');
        if let Reply::End | Reply::BadFile(_) | Reply::Refused(_) | Reply::UnknownApp { .. } = reply
        {
            let until = Instant::now() + REPLY_TIMEOUT;
            caller.stage = Exchange::Closing { until };
        }
        reactor.again(Io::Caller(key));
    }
}

impl ControlClient {
    fn receive(&mut self) -> Option<serde_json::Result<Request>> {
        let Exchange::Reading { input, .. } = &mut self.stage else {
            return None;
        };
        let read = (&self.stream)
            .take(LONGEST_REQUEST - input.len() as u64)
            .read_to_end(input);
        if read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) && !input.contains(&b'\n')
        {
            return None;
        }
        let request = serde_json::from_slice(input);
        self.stage = Exchange::Answering;
        Some(request)
    }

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
