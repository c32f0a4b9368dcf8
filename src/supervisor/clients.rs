//! The connections that zso itself is an end of: refusals, relays and probes.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use log::Level;
use mio::Interest;
use nix::poll::PollFlags;
use slab::Slab;
use socket2::{SockAddr, Socket};

use super::Supervisor;
use super::entry::RunId;
use super::jobs::Checking;
use super::reactor::{AppId, Source};
use crate::listen::{Diag, FarEnd};
use crate::protocol::{Connection, Lane};
use crate::serve::{Next, Probe, Readable, Refusal, Relay};
use crate::sys::socket::{inode, poll_now};

/// When to try again after `accept` has failed, for want of descriptors or memory.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How often zso asks whether a server that has sent its end still reads.
const CLOSE_PERIOD: Duration = Duration::from_millis(250);

/// Whether the other end has closed, and not only shut down its half.
fn has_closed(socket: &Socket, diag: &Diag) -> bool {
    let inet = |address: std::io::Result<SockAddr>| {
        let address = address.ok()?.as_socket()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    };
    let ends = inet(socket.local_addr()).zip(inet(socket.peer_addr()));
    poll_now(socket.as_fd(), PollFlags::empty()).contains(PollFlags::POLLHUP)
        || ends.is_some_and(|(local, peer)| diag.tcp_far_end(local, peer) == FarEnd::Closed)
}

pub enum Service {
    Refusal(Refusal),
    Relay(Relay),
    Probe(Probe, Checking),
}

struct Client {
    service: Service,
    /// The instance that it is made for.
    run: Option<RunId>,
    /// Of the socket that zso has accepted, where that could be taken for an app's.
    inode: Option<u64>,
    number: u64,
}

#[derive(Default)]
pub struct Clients {
    open: Slab<Client>,
    inodes: HashMap<u64, usize>,
    count: u64,
}

impl Clients {
    /// Whether any client would lose something if zso ended now.
    pub fn are_waiting(&self) -> bool {
        self.open.iter().any(|(_, client)| match &client.service {
            Service::Refusal(refusal) => !refusal.is_answered(),
            Service::Relay(relay) => !relay.is_answered(),
            Service::Probe(..) => false,
        })
    }

    pub fn rename(&mut self, old: RunId, new: RunId) {
        for (_, client) in self.open.iter_mut().filter(|(_, it)| it.run == Some(old)) {
            client.run = Some(new);
        }
    }

    /// Whether the connection with this inode is zso's, and so not an app's.
    pub fn holds(&self, inode: u64) -> bool {
        self.inodes.contains_key(&inode)
    }

    pub fn relayed(&self, index: usize, now: Instant) -> Option<Connection> {
        let client = self.open.get(index)?;
        let Service::Relay(relay) = &client.service else {
            return None;
        };
        Some(relay.connection(client.number, now))
    }
}

/// A client from a queue, and its address; `None` for a datagram.
pub type Accepted = Option<(Socket, Option<SocketAddr>)>;

impl Supervisor {
    /// The next in a queue, if any. The error is when to try again.
    pub(super) fn accept(
        &mut self,
        id: AppId,
        lane: Lane,
        index: usize,
    ) -> Result<Option<Accepted>, Duration> {
        if self.is_left_queued(id, lane, index) {
            return Ok(None);
        }
        match self.apps[id].listeners[index].accept(lane) {
            Ok(client) => Ok(Some(client)),
            // The second is a lane that an app has shut down.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::WouldBlock | ErrorKind::InvalidInput
                ) =>
            {
                Ok(None)
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => Err(Duration::ZERO),
            Err(error) => {
                self.complain(id, Level::Error, format!("cannot accept a client: {error}"));
                Err(ACCEPT_RETRY)
            }
        }
    }

    /// Returns its index, unless it could not be watched.
    pub(super) fn serve(&mut self, service: Service, run: Option<RunId>) -> Option<usize> {
        let index = self.clients.open.vacant_key();
        let source = Source::Client(index);
        let watch = |socket, source| {
            self.reactor
                .watch(socket, source, Interest::READABLE | Interest::WRITABLE)
        };
        let (accepted, watched) = match &service {
            Service::Refusal(Refusal { client, .. }) => (Some(client), watch(client, source)),
            Service::Relay(relay) => (
                Some(&relay.client),
                watch(&relay.client, Source::Relay(index, Readable::Client))
                    .and_then(|()| watch(&relay.server, Source::Relay(index, Readable::Server))),
            ),
            Service::Probe(probe, _) => (None, watch(&probe.server, source)),
        };
        if let Err(error) = watched {
            log::error!("cannot watch a connection: {error}");
            return None;
        }
        if let Service::Probe(probe, _) = &service {
            self.reactor.set_timer(source, probe.deadline);
        }
        let inode = accepted
            .filter(|_| run.is_none())
            .map(|client| inode(client.as_fd()));
        self.clients
            .inodes
            .extend(inode.map(|inode| (inode, index)));
        self.clients.count += 1;
        Some(self.clients.open.insert(Client {
            service,
            run,
            inode,
            number: self.clients.count,
        }))
    }

    pub(super) fn on_client(&mut self, index: usize, readable: Readable) {
        let Some(client) = self.clients.open.get_mut(index) else {
            return;
        };
        let (now, run) = (Instant::now(), client.run);
        let (next, deadline, verdict) = match &mut client.service {
            Service::Refusal(refusal) => (
                refusal.advance(self.conduit.buffer(), now),
                Some(refusal.deadline),
                None,
            ),
            Service::Relay(relay) => {
                let was_answered = relay.is_answered();
                match relay.advance(readable, &mut self.conduit) {
                    Next::Wait if was_answered && has_closed(&relay.server, &self.diag) => {
                        (Next::Close, None, None)
                    }
                    next => (
                        next,
                        (next == Next::Wait && relay.is_answered()).then_some(now + CLOSE_PERIOD),
                        None,
                    ),
                }
            }
            Service::Probe(probe, checking) => (
                probe.advance(self.conduit.buffer(), now),
                Some(probe.deadline),
                probe.take_verdict().map(|passed| (*checking, passed)),
            ),
        };
        match next {
            Next::Wait if deadline.is_none() => {}
            Next::Wait if deadline > Some(now) => {
                self.reactor.set_timer(Source::Client(index), deadline)
            }
            Next::Again if deadline.is_none_or(|deadline| now < deadline) => {
                self.reactor.set_timer(Source::Client(index), now)
            }
            Next::Wait | Next::Again | Next::Close => self.close_client(index),
        }
        if let Some((run, (checking, passed))) = run.zip(verdict) {
            self.finish_check(run, checking, passed);
        }
    }

    /// Only an instance's last probe is told apart from its clients, so no earlier one may stay.
    pub(super) fn end_probe(&mut self, run: RunId) {
        let index = self.run_mut(run).and_then(|run| run.probe_client.take());
        let is_probe = |client: &Client| {
            client.run == Some(run) && matches!(client.service, Service::Probe(..))
        };
        if let Some(index) =
            index.filter(|&index| self.clients.open.get(index).is_some_and(is_probe))
        {
            self.close_client(index);
        }
    }

    fn close_client(&mut self, index: usize) {
        self.reactor.set_timer(Source::Client(index), None);
        let Client { run, inode, .. } = self.clients.open.remove(index);
        inode.and_then(|inode| self.clients.inodes.remove(&inode));
        let Some(run) = run else { return };
        let limit = self
            .apps
            .get(run.app)
            .and_then(|entry| entry.app.settings.max_connections);
        let desk = self.run_mut(run).and_then(|run| run.desk.as_mut());
        // Only a desk that was full can have left clients waiting.
        if desk.is_some_and(|desk| {
            desk.relays.remove(&index)
                && limit.is_some_and(|limit| desk.relays.len() + 1 >= limit.get() as usize)
        }) {
            self.admit(run.app, run.lane, run.lane);
        }
    }
}
