//! Drops the connections that an instance has queued on its own address as it stopped. Many
//! servers make one to wake the thread that accepts, and it would start the app again, for ever.

use std::collections::HashSet;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use socket2::Socket;

use super::bound_app::BoundApp;
use super::observer::list;
use crate::listen::{Diag, FarEnd, has_spoken};
use crate::process::Tree;
use crate::protocol::{Count, Lane};
use crate::supervisor::context::Context;

/// With more than this in the queues, some are clients.
const MOST: u32 = 8;

/// Exists from the stop signal on, until a client is known to wait: then the next instance is
/// needed anyway.
#[derive(Default)]
pub struct SelfConnections {
    /// Of the queued TCP connections whose other end the instance was seen to have.
    cookies: HashSet<u64>,
}

fn queued(app: &mut BoundApp, diag: &Diag) -> u32 {
    app.queue_length(Lane::A, diag) + app.queue_length(Lane::B, diag)
}

impl SelfConnections {
    pub fn watch(app: &mut BoundApp, diag: &Diag) -> Option<SelfConnections> {
        (queued(app, diag) == 0).then(SelfConnections::default)
    }

    /// Looks at who is in the queues, while the instance may still have their other ends.
    pub fn update(
        mut self,
        app: &mut BoundApp,
        tree: impl FnOnce() -> Tree,
        diag: &Diag,
    ) -> Option<SelfConnections> {
        match queued(app, diag) {
            0 => return Some(self),
            1..=MOST => {}
            _ => return None,
        }
        let listed = list(app, diag).ok()?;
        let waiting = listed.iter().filter(|seen| seen.inode == 0 && seen.is_live);
        let ends: Vec<_> = waiting.map(|seen| (seen, diag.far_end(seen))).collect();
        let own: HashSet<u64> = tree().sockets().map(|socket| socket.inode).collect();
        for (seen, end) in ends {
            match end {
                FarEnd::Held(far) if own.contains(&far) => _ = self.cookies.insert(seen.cookie),
                // The instance may have closed it just now.
                FarEnd::Held(_) if diag.far_end(seen) == FarEnd::Closed => {}
                FarEnd::Held(_) | FarEnd::Unknown => return None,
                FarEnd::Closed => {}
            }
        }
        Some(self)
    }

    /// Empties each queue that has no client in it. Returns the Unix connections that have then
    /// turned out to be clients, with the index of their address.
    pub fn discard(
        self,
        app: &mut BoundApp,
        was_own: impl Fn(Pid) -> bool,
        cx: &mut Context,
    ) -> Vec<(usize, Socket)> {
        let (mut clients, mut dropped) = (Vec::new(), 0);
        for (address, listener) in app.listeners.iter_mut().enumerate() {
            // Whoever comes after this is behind them.
            let lengths = Lane::BOTH.map(|lane| listener.length(lane, &cx.diag));
            if !(1..=MOST).contains(&lengths.iter().sum())
                || !listener.has_no_client(&self.cookies, &cx.diag)
            {
                continue;
            }
            for (lane, length) in Lane::BOTH.into_iter().zip(lengths) {
                for (socket, inet) in (0..length).filter_map(|_| listener.accept(lane).ok()?) {
                    let peer = getsockopt(&socket, sockopt::PeerCredentials);
                    let is_own = peer.is_ok_and(|peer| was_own(Pid::from_raw(peer.pid())));
                    match inet.is_none() && !is_own && has_spoken(&socket) {
                        true => clients.push((address, socket)),
                        false => dropped += 1,
                    }
                }
            }
        }
        app.count(Count::Connections, -dropped, cx);
        clients
    }
}
