//! Takes clients out of a queue where no instance will come for them: to give them the fallback,
//! or to relay them to an instance that cannot be moved.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use log::Level;
use nix::poll::PollFlags;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Uid, geteuid};
use socket2::Socket;

use super::table::Connections;
use crate::listen::{Listener, is_local};
use crate::protocol::{Count, Lane};
use crate::supervisor::context::Context;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::sys::credentials::Credentials;
use crate::sys::socket::{peer_groups, poll_now};

pub const ACCEPTS_PER_TURN: usize = 64;
/// When to look again whether a full queue has room.
const FULL_RETRY: Duration = Duration::from_millis(10);

/// Gives the fallback to up to `most` clients of one address.
pub fn refuse_queue(
    app: &mut BoundApp,
    lane: Lane,
    address: usize,
    most: usize,
    conns: &mut Connections,
    cx: &mut Context,
) {
    take_batch(Io::Lane(app.id, lane), most, cx, |cx| {
        let accepted = app.accept(lane, address, cx)?;
        let was_there = accepted.is_some();
        if let Some((client, _)) = accepted.flatten() {
            conns.give_fallback(app.id, client);
        }
        Ok(was_there)
    });
}

/// Passes the clients of one address on to the other lane, if they are on this machine.
pub fn relay_queue(
    app: &mut BoundApp,
    lane: Lane,
    address: usize,
    conns: &mut Connections,
    cx: &mut Context,
) {
    take_batch(Io::Lane(app.id, lane), ACCEPTS_PER_TURN, cx, |cx| {
        let listener = &mut app.listeners[address];
        if listener.is_udp() {
            return Ok(false);
        } else if !listener.has_room(!lane, &cx.diag) {
            return Err(FULL_RETRY);
        }
        let Some((client, peer)) = app.accept(lane, address, cx)?.flatten() else {
            return Ok(false);
        };
        let local = client.local_addr().ok().and_then(|it| it.as_socket());
        match local
            .zip(peer)
            .is_none_or(|(local, peer)| is_local(local, peer))
        {
            true => pass_on(client, app, !lane, address, conns, cx),
            // The app would take it for a client from this machine.
            false => conns.give_fallback(app.id, client),
        }
        Ok(true)
    });
}

/// Takes clients until `take` finds none, and sees to it that the policy hears of any rest.
fn take_batch(
    lane: Io,
    most: usize,
    cx: &mut Context,
    mut take: impl FnMut(&mut Context) -> Result<bool, Duration>,
) {
    let stopped = (0..most).map(|_| take(cx)).find(|taken| *taken != Ok(true));
    if stopped != Some(Ok(false)) {
        (cx.reactor).set_timer_within(lane, stopped.and_then(Result::err).unwrap_or_default());
    }
}

/// Relays a client that zso has accepted to the lane's queue.
pub fn pass_on(
    client: Socket,
    app: &BoundApp,
    lane: Lane,
    address: usize,
    conns: &mut Connections,
    cx: &mut Context,
) {
    match dial_for(&client, &app.listeners[address], lane) {
        Ok(server) => {
            // The relay's own arrival will count this client again.
            app.count(Count::Connections, -1, cx);
            conns.relay(client, server, None, cx);
        }
        Err(error) => {
            let error =
                format!("cannot pass a waiting client on, so it gets the fallback: {error}");
            app.set_error_once(Level::Warn, error, cx);
            conns.give_fallback(app.id, client);
        }
    }
}

/// The app will take zso for the client. So zso keeps a remote one off loopback, and reaches a
/// Unix socket with no more rights than the client has.
pub fn dial_for(client: &Socket, listener: &Listener, lane: Lane) -> io::Result<Socket> {
    if !client.local_addr()?.is_unix() || !listener.is_unix() {
        return listener.dial(lane, Some(client), None);
    }
    let peer = getsockopt(client, sockopt::PeerCredentials)?;
    let (uid, gid) = (Uid::from_raw(peer.uid()), Gid::from_raw(peer.gid()));
    // A fallback would tell nothing to one that has sent its message and gone.
    let has_gone = || poll_now(client.as_fd(), PollFlags::empty()).contains(PollFlags::POLLHUP);
    if uid == geteuid() || uid.is_root() && has_gone() {
        listener.dial(lane, None, None)
    } else if geteuid().is_root() {
        let user = Credentials::new(uid, gid, &peer_groups(client.as_fd()));
        listener.dial(lane, None, Some(&user))
    } else {
        Err(io::Error::other(
            "it is another user's, and only root can connect in its name",
        ))
    }
}
