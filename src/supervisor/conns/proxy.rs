//! `handoff = "proxy"`: relays each client to `upstream`.
//!
//! The upstream is dialled first, so that a client whom it would refuse stays in the queue, for
//! the next try or the next instance.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use log::Level;
use mio::Interest;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockAddr, Socket, Type};

use super::table::Connections;
use crate::config::Address;
use crate::listen::{KEEP_ALIVE, source_for};
use crate::process::as_app;
use crate::protocol::Lane;
use crate::supervisor::context::Context;
use crate::supervisor::ids::InstanceId;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::sys::socket::short_path;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Proxy {
    /// Keys in the table of connections.
    relays: HashSet<usize>,
    /// Connections to the upstream for clients that are still in the queue.
    dialling: Vec<(Socket, Instant)>,
    /// The source address that the last client needed, and the next one probably does.
    source: Option<IpAddr>,
    was_refused: bool,
}

impl Proxy {
    pub fn relays(&self) -> impl ExactSizeIterator<Item = usize> {
        self.relays.iter().copied()
    }

    pub fn on_close(&mut self, key: usize) {
        self.relays.remove(&key);
    }

    /// A connection to the upstream, if one is complete. Up to `wanted` are made at a time.
    pub fn connected(
        &mut self,
        wanted: usize,
        app: &BoundApp,
        lane: Lane,
        cx: &Context,
    ) -> io::Result<Option<Socket>> {
        let has_connected = |(socket, began): &(Socket, Instant)| match socket.peer_addr() {
            Ok(_) => Ok(true),
            Err(_) if began.elapsed() >= CONNECT_TIMEOUT => {
                Err(io::Error::from(ErrorKind::TimedOut))
            }
            Err(_) => socket.take_error()?.map_or(Ok(false), Err),
        };
        self.dialling.truncate(wanted);
        for index in 0..self.dialling.len() {
            let outcome = has_connected(&self.dialling[index]);
            if !matches!(outcome, Ok(false)) {
                let (socket, _) = self.dialling.remove(index);
                cx.reactor.unwatch(&socket);
                return outcome.map(|_| Some(socket));
            }
        }
        for _ in self.dialling.len()..wanted {
            let attempt = (connect_upstream(app, self.source)?, Instant::now());
            if has_connected(&attempt)? {
                return Ok(Some(attempt.0));
            }
            (cx.reactor).watch(&attempt.0, Io::Lane(app.id, lane), Interest::WRITABLE)?;
            self.dialling.push(attempt);
        }
        Ok(None)
    }

    /// For after an error: the machine may have lost that address.
    pub fn forget_source(&mut self) {
        self.set_source(None);
    }

    /// Returns whether it is the first refusal since a client was served.
    pub fn on_refusal(&mut self) -> bool {
        !std::mem::replace(&mut self.was_refused, true)
    }

    /// Returns whether that changes between loopback and another address.
    fn set_source(&mut self, source: Option<IpAddr>) -> bool {
        let differs = std::mem::replace(&mut self.source, source).is_some() != source.is_some();
        if differs {
            self.dialling.clear();
        }
        differs
    }

    pub fn serve(
        &mut self,
        client: Socket,
        server: Socket,
        instance: InstanceId,
        app: &BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        self.was_refused = false;
        match self.dial_again_for(&client, server, app) {
            Ok(server) => self
                .relays
                .extend(conns.relay(client, server, Some(instance), cx)),
            Err(error) => {
                app.set_error_once(
                    Level::Error,
                    format!("cannot pass a client on: {error}"),
                    cx,
                );
                conns.give_fallback(app.id, client);
            }
        }
    }

    /// Replaces a connection to the upstream that would show `client` as coming from loopback
    /// when it does not, or the other way round.
    fn dial_again_for(
        &mut self,
        client: &Socket,
        server: Socket,
        app: &BoundApp,
    ) -> io::Result<Socket> {
        let Some(Address::Tcp(upstream)) = app.settings().upstream else {
            return Ok(server);
        };
        if !self.set_source(source_for(client, upstream.ip().to_canonical())?) {
            return Ok(server);
        }
        drop(server);
        connect_upstream(app, self.source)
    }
}

/// Begins to connect.
pub fn connect_upstream(app: &BoundApp, source: Option<IpAddr>) -> io::Result<Socket> {
    let connect = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        if let Some(source) = source {
            // Or each connection would need a port that no other has.
            setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        // Only the kernel's probes can show that a server elsewhere has closed or gone.
        if address.as_socket().is_some_and(|it| !it.ip().is_loopback()) {
            socket.set_tcp_keepalive(&KEEP_ALIVE)?;
        }
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            Ok(()) | Err(_) => Ok(socket),
        }
    };
    match &app.settings().upstream {
        Some(Address::Tcp(address)) => connect(&(*address).into()),
        Some(Address::Unix(path)) => {
            as_app(app.identity.as_deref(), || match SockAddr::unix(path) {
                Ok(address) => connect(&address),
                Err(_) => {
                    let dir = File::open(path.parent().unwrap_or(path))?;
                    let name = path.file_name().unwrap_or_default();
                    connect(&SockAddr::unix(short_path(dir.as_fd(), name))?)
                }
            })?
        }
        Some(Address::Udp(_)) | None => Err(ErrorKind::InvalidInput.into()),
    }
}
