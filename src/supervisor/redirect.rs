//! Sees to the clients that cannot be left in their queue: they get the fallback, or are
//! relayed to the lane that has an instance.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use http::StatusCode;
use log::Level;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Uid, geteuid};
use socket2::Socket;

use super::Supervisor;
use super::clients::Service;
use super::reactor::{AppId, Source};
use crate::config::{Fallback, read_file};
use crate::listen::{Listener, is_local};
use crate::process::as_app;
use crate::protocol::{Count, Lane};
use crate::serve::{Page, Refusal, Relay};
use crate::sys::credentials::Credentials;
use crate::sys::socket::peer_groups;

const ACCEPTS_PER_TURN: usize = 64;
/// While an instance has the lane, the policy does not ask again.
const WHOLE_QUEUE: usize = 4096;
/// When to look again whether a full queue has room.
const FULL_RETRY: Duration = Duration::from_millis(10);

impl Supervisor {
    pub(super) fn refuse(&mut self, id: AppId, lane: Lane, address: Option<usize>) {
        let batch = if self.apps[id].runs[lane].is_some() {
            WHOLE_QUEUE
        } else {
            ACCEPTS_PER_TURN
        };
        for index in address.map_or(0..self.apps[id].listeners.len(), |index| index..index + 1) {
            let mut clients = Vec::new();
            self.take_batch(id, lane, batch, |zso| {
                let client = zso.accept(id, lane, index)?;
                Ok(client
                    .map(|client| clients.extend(client.map(|(client, _)| client)))
                    .is_some())
            });
            self.give_fallback(id, clients);
        }
    }

    /// Takes clients until `take` finds none, and sees to it that the policy hears of any rest.
    fn take_batch(
        &mut self,
        id: AppId,
        lane: Lane,
        batch: usize,
        mut take: impl FnMut(&mut Self) -> Result<bool, Duration>,
    ) {
        let stopped = (0..batch)
            .map(|_| take(self))
            .find(|taken| *taken != Ok(true));
        if stopped != Some(Ok(false)) {
            self.reactor.set_timer_within(
                Source::Lane(id, lane),
                stopped.and_then(Result::err).unwrap_or_default(),
            );
        }
    }

    pub(super) fn give_fallback(&mut self, id: AppId, clients: impl IntoIterator<Item = Socket>) {
        let mut page = None;
        for client in clients {
            self.histories[id].counters.add(Count::Fallbacks, 1);
            let service = match self.dial_fallback_app(id, &client) {
                Some(server) => Service::Relay(Relay::new(client, server, Instant::now())),
                None => Service::Refusal(Refusal::new(
                    client,
                    Rc::clone(page.get_or_insert_with(|| Rc::new(self.page(id)))),
                    Instant::now(),
                )),
            };
            self.serve(service, None);
        }
    }

    fn page(&mut self, id: AppId) -> Page {
        let entry = &self.apps[id];
        let settings = entry.app.settings.clone();
        let retry_after = settings.breaker.cooldown;
        match &settings.fallback {
            Fallback::Text { status, body } => Page::text(*status, body.as_deref(), retry_after),
            Fallback::Redirect { status, location } => Page::redirect(*status, location),
            Fallback::App(_) => Page::text(StatusCode::SERVICE_UNAVAILABLE, None, retry_after),
            Fallback::File { status, path } => {
                let content = as_app(entry.identity.as_deref(), || {
                    read_file(path, Fallback::MAX_FILE)
                });
                match content
                    .map_err(anyhow::Error::from)
                    .and_then(|content| Ok(content?))
                {
                    Ok(content) => Page::file(*status, path, content, retry_after),
                    Err(error) => {
                        self.complain(id, Level::Error, format!("bad fallback: {error}"));
                        Page::text(*status, None, retry_after)
                    }
                }
            }
        }
    }

    /// The other app gets only clients that its own `allowFrom` would let in.
    fn dial_fallback_app(&mut self, id: AppId, client: &Socket) -> Option<Socket> {
        let Fallback::App(name) = &self.apps[id].app.settings.fallback else {
            return None;
        };
        let other = &self.apps[self.id_of(name)?];
        let peer = client
            .peer_addr()
            .ok()?
            .as_socket()
            .map(|peer| peer.ip().to_canonical());
        if !peer.map_or(other.app.settings.allow_from.is_none(), |peer| {
            other.app.settings.allows(peer)
        }) {
            return None;
        }
        let streams = other.listeners.iter().filter(|listener| !listener.is_udp());
        let listener = streams.min_by_key(|listener| listener.is_unix() != peer.is_none())?;
        dial_for(client, listener, listener.front())
            .inspect_err(|error| log::warn!("cannot pass a client on to {name}: {error}"))
            .ok()
    }

    pub(super) fn relay_stragglers(&mut self, id: AppId, lane: Lane) {
        if self.apps[id].app.settings.handoff.zso_accepts() {
            return self.admit(id, !lane, lane);
        }
        for index in 0..self.apps[id].listeners.len() {
            self.take_batch(id, lane, ACCEPTS_PER_TURN, |zso| {
                let listener = &mut zso.apps[id].listeners[index];
                if listener.is_udp() {
                    return Ok(false);
                } else if !listener.has_room(!lane, &zso.diag) {
                    return Err(FULL_RETRY);
                }
                let Some((client, peer)) = zso.accept(id, lane, index)?.flatten() else {
                    return Ok(false);
                };
                let ends = client
                    .local_addr()
                    .ok()
                    .and_then(|it| it.as_socket())
                    .zip(peer);
                if ends.is_none_or(|(local, peer)| is_local(local, peer)) {
                    zso.pass_on(id, index, client, !lane);
                } else {
                    // The app would take it for a client from this machine.
                    zso.give_fallback(id, [client]);
                }
                Ok(true)
            });
        }
    }

    pub(super) fn pass_on(&mut self, id: AppId, index: usize, client: Socket, lane: Lane) {
        match dial_for(&client, &self.apps[id].listeners[index], lane) {
            Ok(server) => {
                // The relay's own arrival will count this client again.
                self.histories[id].counters.add(Count::Connections, -1);
                self.serve(
                    Service::Relay(Relay::new(client, server, Instant::now())),
                    None,
                );
            }
            Err(error) => {
                let error =
                    format!("cannot pass a waiting client on, so it gets the fallback: {error}");
                self.complain(id, Level::Warn, error);
                self.give_fallback(id, [client]);
            }
        }
    }
}

/// The app will take zso for the client. So zso keeps a remote one off loopback, and reaches a Unix socket as the client's user or not at all.
fn dial_for(client: &Socket, listener: &Listener, lane: Lane) -> io::Result<Socket> {
    let dialled: Option<SocketAddr> = client.local_addr()?.as_socket();
    if dialled.is_some() || !listener.is_unix() {
        return listener.dial(lane, Some(client), None);
    }
    let peer = getsockopt(client, sockopt::PeerCredentials)?;
    match Uid::from_raw(peer.uid()) {
        uid if uid == geteuid() => listener.dial(lane, None, None),
        uid if geteuid().is_root() => listener.dial(
            lane,
            None,
            Some(&Credentials::new(
                uid,
                Gid::from_raw(peer.gid()),
                &peer_groups(client.as_fd()),
            )),
        ),
        _ => Err(io::Error::other(
            "it is another user's, and only root can connect in its name",
        )),
    }
}
