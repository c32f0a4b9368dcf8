//! A lane's queue: how long it is, and how zso itself takes from it and joins it.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::poll::PollFlags;
use socket2::{Domain, SockAddr, Socket, Type};

use super::diag::Diag;
use super::inet::source_for;
use super::listener::{Endpoint, Listener};
use crate::protocol::{Lane, Queue, Share};
use crate::sys::credentials::Credentials;
use crate::sys::descriptors::check_room;
use crate::sys::socket::{self as sys, inode};

/// A connection to this machine is made inside the call, unless a firewall drops it.
const DIAL_TIMEOUT_MS: u8 = 10;

impl Listener {
    /// Read the arrival signals first.
    pub fn observe(&mut self, lane: Lane, diag: &Diag) -> Queue {
        let length = self.length(lane, diag);
        Queue {
            datagrams: self.is_udp(),
            divisible: !self.is_unix(),
            ..self.counters.observe(lane, length)
        }
    }

    /// How many clients wait, without using up what the next observation has to tell.
    pub fn waiting(&mut self, lane: Lane, diag: &Diag) -> u32 {
        let length = self.length(lane, diag);
        self.counters[lane].compare(length)
    }

    pub fn length(&mut self, lane: Lane, diag: &Diag) -> u32 {
        let Some(socket) = self.lanes[lane].as_ref().map(Socket::as_fd) else {
            return 0;
        };
        let any = || {
            sys::poll_now(socket, PollFlags::POLLIN).contains(PollFlags::POLLIN)
                && !sys::is_shut(socket)
        };
        let length = match &self.place {
            Endpoint::Inet(port) if !port.is_udp => {
                sys::accept_queue(socket).map(|(length, _)| length)
            }
            Endpoint::Inet(_) => {
                let memory = if any() {
                    sys::receive_memory(socket)
                } else {
                    Ok(0)
                };
                memory.map(|bytes| {
                    self.counters[lane].estimate_datagrams(bytes, sys::last_read_stamp(socket))
                })
            }
            Endpoint::Unix(_) if any() => diag.unix_queue_length(inode(socket) as u32),
            Endpoint::Unix(_) => Ok(0),
        };
        length.unwrap_or_else(|_| any().into())
    }

    /// Whether the lane's queue can take a connection of zso's.
    pub fn has_room(&mut self, lane: Lane, diag: &Diag) -> bool {
        match self.socket(lane).map(sys::accept_queue) {
            Some(Ok((length, backlog))) => length < backlog,
            Some(Err(_)) | None => self.length(lane, diag) < self.backlog(),
        }
    }

    /// Takes one client from the lane's queue. A datagram is dropped, and gives `None`.
    pub fn accept(&mut self, lane: Lane) -> io::Result<Option<(Socket, Option<SocketAddr>)>> {
        let socket = self.lanes[lane].as_ref().ok_or(io::ErrorKind::WouldBlock)?;
        let client = if self.is_udp() {
            socket.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_DONTWAIT)?;
            self.counters[lane].discard_datagram(sys::last_read_stamp(socket.as_fd()));
            None
        } else {
            check_room()?;
            // An app that has the lane may want it blocking, and could take the client first.
            let blocking = !socket.nonblocking()?;
            if blocking {
                sys::set_nonblocking(socket.as_fd(), true)?;
            }
            let client = socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
            if blocking {
                sys::set_nonblocking(socket.as_fd(), false)?;
            }
            let (client, peer) = client?;
            Some((
                client,
                peer.as_socket()
                    .map(|peer| SocketAddr::new(peer.ip().to_canonical(), peer.port())),
            ))
        };
        self.counters[lane].remove();
        match client {
            Some((client, Some(peer))) if !self.lets_in(&client, peer.ip()) => {
                Err(io::ErrorKind::ConnectionAborted.into())
            }
            client => Ok(client),
        }
    }

    /// A stranger can have joined the queue before the trap was set, or before a reload. zso's
    /// own connections come from the address that they go to, or go to loopback from another.
    fn lets_in(&self, client: &Socket, peer: IpAddr) -> bool {
        let is_own = || {
            client.local_addr().is_ok_and(|own| {
                own.as_socket()
                    .map(|own| own.ip().to_canonical())
                    .is_some_and(|own| own == peer || own.is_loopback() && !peer.is_loopback())
            })
        };
        self.settings.allows(peer) || is_own()
    }

    /// Connects to the lane, as a question of zso's that is not counted as a client.
    pub fn probe(
        &mut self,
        lane: Lane,
        user: Option<&Credentials>,
        diag: &Diag,
    ) -> io::Result<Socket> {
        let first = self.length(lane, diag) == 0;
        let socket = self.dial(lane, None, user)?;
        if self.aside(lane).is_none() {
            self.counters[lane].probe(first);
        }
        Ok(socket)
    }

    /// Connects to the lane's instance, wherever others are steered and whoever is allowed.
    /// The connection is for `client`, if any, and `user` is who a Unix server takes zso for.
    pub fn dial(
        &self,
        lane: Lane,
        client: Option<&Socket>,
        user: Option<&Credentials>,
    ) -> io::Result<Socket> {
        let port = match &self.place {
            Endpoint::Inet(port) => port,
            Endpoint::Unix(path) => {
                let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
                let file = match self.aside(lane).and_then(|aside| aside.file.as_ref()) {
                    Some(file) => file.try_clone()?,
                    None => path.file_of(lane)?,
                };
                let address = SockAddr::unix(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
                let connect = || socket.connect(&address);
                user.map_or_else(connect, |user| user.during(connect)?)?;
                return Ok(socket);
            }
        };
        let mut target = port.reachable();
        let is_covered = |ip: &IpAddr| {
            port.address.ip().is_unspecified() && (ip.is_ipv4() || port.address.is_ipv6())
        };
        let dialled = client.and_then(|client| client.local_addr().ok()?.as_socket());
        if let Some(ip) = dialled.map(|it| it.ip().to_canonical()).filter(is_covered) {
            target.set_ip(ip);
        }
        let source = client.map(|client| source_for(client, target.ip()));
        let source = source.transpose()?.flatten();
        let member = self.aside(lane).is_none().then_some(lane);
        let socket = Socket::new(
            Domain::for_address(target),
            Type::STREAM.nonblocking(),
            None,
        )?;
        socket.set_tcp_nodelay(true)?;
        let (steered, filtered) = (
            member != Some(self.front) || self.share != Share::NONE || self.traps.is_some(),
            self.is_filtered(),
        );
        let except = |source: Option<SocketAddr>| {
            let pointed = if steered {
                self.point(source.map(|source| (source, member)))
            } else {
                Ok(())
            };
            if filtered {
                self.filter(source).and(pointed)
            } else {
                pointed
            }
        };
        let connect = || {
            if steered || filtered || source.is_some() {
                socket.bind(&SocketAddr::new(source.unwrap_or(target.ip()), 0).into())?;
                except(socket.local_addr()?.as_socket())?;
            }
            // How it went shows in the peer's address.
            let _ = socket.connect(&target.into());
            sys::poll_for(socket.as_fd(), PollFlags::POLLOUT, DIAL_TIMEOUT_MS.into());
            socket.peer_addr()
        };
        let connected = connect();
        except(None).and(connected)?;
        Ok(socket)
    }
}
