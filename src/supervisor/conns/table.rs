//! The client connections that zso is an end of, each until it is done, whatever becomes of its
//! app.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use mio::Interest;
use nix::poll::PollFlags;
use slab::Slab;
use socket2::{SockAddr, Socket};

use crate::listen::{Diag, FarEnd};
use crate::protocol::Connection;
use crate::serve::{Next, Page, Readable, Refusal, Relay};
use crate::supervisor::context::Context;
use crate::supervisor::ids::{AppId, Counter, InstanceId};
use crate::supervisor::reactor::Io;
use crate::sys::socket::{inode, poll_now};

/// How often zso asks whether a server that has sent its end still reads.
const CLOSE_PERIOD: Duration = Duration::from_millis(250);

enum Service {
    /// It is to get the fallback, which has yet to be found.
    Unserved(Socket),
    Refusal(Refusal),
    Relay(Relay),
}

struct Entry {
    service: Service,
    /// The instance that it is proxied to.
    instance: Option<InstanceId>,
    /// Of the accepted socket, where that could be taken for an app's.
    inode: Option<u64>,
    number: usize,
}

#[derive(Default)]
pub struct Connections {
    open: Slab<Entry>,
    inodes: HashSet<u64>,
    numbers: Counter,
    /// The keys of those that are newly unserved, with their app.
    unserved: Vec<(AppId, usize)>,
}

impl Connections {
    /// Whether any client would lose something if zso ended now.
    pub fn are_waiting(&self) -> bool {
        self.open.iter().any(|(_, entry)| match &entry.service {
            Service::Unserved(_) => true,
            Service::Refusal(refusal) => !refusal.is_answered(),
            Service::Relay(relay) => !relay.is_answered(),
        })
    }

    /// Whether the connection with this inode is zso's, and so not an app's.
    pub fn holds(&self, inode: u64) -> bool {
        self.inodes.contains(&inode)
    }

    pub fn relayed(&self, key: usize, now: Instant) -> Option<Connection> {
        let entry = self.open.get(key)?;
        let Service::Relay(relay) = &entry.service else {
            return None;
        };
        Some(relay.connection(entry.number as u64, now))
    }

    /// For each client that is proxied to the app, the inode of its socket and its connection's id.
    pub fn relays_of(&self, app: AppId) -> impl Iterator<Item = (u64, u64)> {
        (self.open.iter()).filter_map(move |(_, entry)| match &entry.service {
            Service::Relay(relay) if entry.instance?.app == app => {
                Some((inode(relay.client.as_fd()), entry.number as u64))
            }
            Service::Unserved(_) | Service::Refusal(_) | Service::Relay(_) => None,
        })
    }

    fn insert(&mut self, service: Service, instance: Option<InstanceId>) -> usize {
        let (Service::Unserved(client)
        | Service::Refusal(Refusal { client, .. })
        | Service::Relay(Relay { client, .. })) = &service;
        let inode = instance.is_none().then(|| inode(client.as_fd()));
        self.inodes.extend(inode);
        self.open.insert(Entry {
            service,
            instance,
            inode,
            number: self.numbers.next(),
        })
    }

    fn remove(&mut self, key: usize) -> Entry {
        let entry = self.open.remove(key);
        entry.inode.map(|inode| self.inodes.remove(&inode));
        entry
    }

    /// Takes a client that no instance will serve. `fallback.rs` sees to it before the loop waits.
    pub fn give_fallback(&mut self, app: AppId, client: Socket) {
        let key = self.insert(Service::Unserved(client), None);
        self.unserved.push((app, key));
    }

    pub fn take_unserved(&mut self) -> Vec<(AppId, usize)> {
        std::mem::take(&mut self.unserved)
    }

    pub fn unserved_client(&self, key: usize) -> Option<&Socket> {
        match &self.open.get(key)?.service {
            Service::Unserved(client) => Some(client),
            Service::Refusal(_) | Service::Relay(_) => None,
        }
    }

    /// Sends `page` to an unserved client.
    pub fn refuse(&mut self, key: usize, page: &Rc<Page>, cx: &Context) {
        if let Service::Unserved(client) = self.remove(key).service {
            let refusal = Refusal::new(client, page.clone(), Instant::now());
            self.start(Service::Refusal(refusal), None, cx);
        }
    }

    /// Relays an unserved client to `server`.
    pub fn redirect(&mut self, key: usize, server: Socket, cx: &Context) {
        if let Service::Unserved(client) = self.remove(key).service {
            self.relay(client, server, None, cx);
        }
    }

    /// Returns its key, unless it could not be watched.
    pub fn relay(
        &mut self,
        client: Socket,
        server: Socket,
        instance: Option<InstanceId>,
        cx: &Context,
    ) -> Option<usize> {
        let relay = Relay::new(client, server, Instant::now());
        self.start(Service::Relay(relay), instance, cx)
    }

    fn start(
        &mut self,
        service: Service,
        instance: Option<InstanceId>,
        cx: &Context,
    ) -> Option<usize> {
        let (key, both) = (
            self.open.vacant_key(),
            Interest::READABLE | Interest::WRITABLE,
        );
        let watch = |socket, side| cx.reactor.watch(socket, Io::Connection(key, side), both);
        let watched = match &service {
            Service::Unserved(_) => Ok(()),
            Service::Refusal(refusal) => watch(&refusal.client, Readable::Either),
            Service::Relay(relay) => watch(&relay.client, Readable::Client)
                .and_then(|()| watch(&relay.server, Readable::Server)),
        };
        let watched =
            watched.inspect_err(|error| log::error!("cannot watch a connection: {error}"));
        watched.ok().map(|()| self.insert(service, instance))
    }

    /// Returns the instance that it was proxied to, if it has closed.
    pub fn on_ready(
        &mut self,
        key: usize,
        readable: Readable,
        cx: &mut Context,
    ) -> Option<InstanceId> {
        let (timer, now) = (Io::Connection(key, Readable::Either), Instant::now());
        let (next, deadline) = match &mut self.open.get_mut(key)?.service {
            Service::Unserved(_) => return None,
            Service::Refusal(refusal) => match refusal.advance(cx.buffer.buffer(), now) {
                _ if now >= refusal.deadline => (Next::Close, None),
                next => (next, Some(refusal.deadline)),
            },
            Service::Relay(relay) => {
                match (relay.is_answered(), relay.advance(readable, &mut cx.buffer)) {
                    (true, Next::Wait) if has_closed(&relay.server, &cx.diag) => {
                        (Next::Close, None)
                    }
                    (_, next) => (next, relay.is_answered().then_some(now + CLOSE_PERIOD)),
                }
            }
        };
        match next {
            Next::Wait if deadline.is_none() => {}
            Next::Wait => cx.reactor.set_timer(timer, deadline),
            Next::Again => cx.reactor.again(timer),
            Next::Close => {
                cx.reactor.set_timer(timer, None);
                return self.remove(key).instance;
            }
        }
        None
    }
}

/// Whether the other end has closed, and not only shut down its half.
fn has_closed(socket: &Socket, diag: &Diag) -> bool {
    let inet = |address: io::Result<SockAddr>| {
        let address = address.ok()?.as_socket()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    };
    let ends = inet(socket.local_addr()).zip(inet(socket.peer_addr()));
    poll_now(socket.as_fd(), PollFlags::empty()).contains(PollFlags::POLLHUP)
        || ends.is_some_and(|(local, peer)| diag.tcp_far_end(local, peer) == FarEnd::Closed)
}
