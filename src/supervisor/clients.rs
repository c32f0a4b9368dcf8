//! The connections that zso has accepted itself: to give the fallback, or to pass them on.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use log::Level;
use mio::Interest;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use slab::Slab;
use socket2::Socket;

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::protocol::Lane;
use crate::serve::{Next, Refusal, Relay};
use crate::sys::socket::inode;

const ACCEPTS_PER_TURN: usize = 64;
/// When to try again after `accept` has failed, for want of descriptors or memory.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

enum Service {
    Refusal(Refusal),
    Relay(Relay),
}

struct Client {
    service: Service,
    inode: u64,
}

#[derive(Default)]
pub struct Clients {
    open: Slab<Client>,
    inodes: HashSet<u64>,
}

impl Clients {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether the connection with this inode is zso's, and so not an app's.
    pub fn holds(&self, inode: u64) -> bool {
        self.inodes.contains(&inode)
    }
}

impl Supervisor {
    pub(super) fn refuse(&mut self, id: AppId, lane: Lane, address: Option<usize>) {
        for index in address.map_or(0..self.apps[id].listeners.len(), |index| index..index + 1) {
            for client in self.accept(id, lane, index) {
                self.serve(Service::Refusal(Refusal::new(client, Instant::now())));
            }
        }
    }

    pub(super) fn relay_stragglers(&mut self, id: AppId, lane: Lane) {
        for index in 0..self.apps[id].listeners.len() {
            for client in self.accept(id, lane, index) {
                let entry = &mut self.apps[id];
                // The app will take zso for the client. So zso dials the address that the client
                // dialled, which keeps a remote one off loopback, and lends its uid to no other.
                let server = match client.local_addr() {
                    Ok(dialled) if !dialled.is_unix() => Some(dialled),
                    _ if getsockopt(&client, sockopt::PeerCredentials)
                        .is_ok_and(|peer| peer.uid() == geteuid().as_raw()) =>
                    {
                        entry.listeners[index].reachable().ok()
                    }
                    _ => None,
                };
                let relay = match server {
                    Some(server) => Relay::open(client, &server).map_err(|(client, _)| client),
                    None => Err(client),
                };
                // The relay's own arrival will count this client again.
                entry.connections = entry.connections.wrapping_sub(relay.is_ok().into());
                self.serve(relay.map_or_else(
                    |client| Service::Refusal(Refusal::new(client, Instant::now())),
                    Service::Relay,
                ));
            }
        }
    }

    /// Takes a batch from a queue, and sees to it that the policy hears of any rest.
    fn accept(&mut self, id: AppId, lane: Lane, index: usize) -> Vec<Socket> {
        let mut clients = Vec::new();
        let mut retry = Duration::ZERO;
        // While an instance has the lane, the policy will not ask again.
        let batch = if self.apps[id].runs[lane].is_some() {
            4096
        } else {
            ACCEPTS_PER_TURN
        };
        for _ in 0..batch {
            match self.apps[id].listeners[index].accept(lane) {
                Ok(client) => clients.push(client),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return clients,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.complain(id, Level::Error, format!("cannot accept a client: {error}"));
                    retry = ACCEPT_RETRY;
                    break;
                }
            }
        }
        self.reactor.set_timer_in(Source::Lane(id, lane), retry);
        clients
    }

    fn serve(&mut self, service: Service) {
        let source = Source::Client(self.clients.open.vacant_key());
        let both = Interest::READABLE | Interest::WRITABLE;
        let (client, watched) = match &service {
            Service::Refusal(refusal) => {
                self.reactor.set_timer(source, refusal.deadline);
                (
                    &refusal.client,
                    self.reactor
                        .watch(&refusal.client, source, Interest::READABLE),
                )
            }
            Service::Relay(relay) => {
                let watch = |socket| self.reactor.watch(socket, source, both);
                (
                    &relay.client,
                    watch(&relay.client).and_then(|()| watch(&relay.server)),
                )
            }
        };
        if let Err(error) = watched {
            return log::error!("cannot serve a client: {error}");
        }
        let inode = inode(client.as_fd());
        self.clients.inodes.insert(inode);
        self.clients.open.insert(Client { service, inode });
    }

    pub(super) fn on_client(&mut self, index: usize) {
        let Some(client) = self.clients.open.get_mut(index) else {
            return;
        };
        let now = Instant::now();
        let (next, deadline) = match &mut client.service {
            Service::Refusal(refusal) => (
                refusal.advance(&mut self.buffer, now),
                Some(refusal.deadline),
            ),
            Service::Relay(relay) => (relay.advance(&mut self.buffer), None),
        };
        let timer = match next {
            Next::Wait if deadline.is_none_or(|deadline| now < deadline) => deadline,
            Next::Again if deadline.is_none_or(|deadline| now < deadline) => Some(now),
            Next::Wait | Next::Again | Next::Close => {
                let client = self.clients.open.remove(index);
                self.clients.inodes.remove(&client.inode);
                if self.clients.is_empty() {
                    self.clients = Clients::default();
                }
                None
            }
        };
        self.reactor.set_timer(Source::Client(index), timer);
    }
}
