//! Bind adoption: when an app binds the port or path that zso holds for it, zso's listener
//! takes the place of the app's own socket, with its options. From then on the app gets its
//! clients there, and not on the descriptor that it has inherited.
//!
//! Every other `bind` goes through. Other calls are held back where the shared listener would
//! make them go wrong: `listen`, which would shorten its queue, the removal of its path, and a
//! `connect` by which the app asks whether its address is free.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use nix::unistd::Pid;
use socket2::{Domain, SockRef, Socket};

use super::caller::{Caller, SocketName, connect_target, next_call};
use super::descriptors::Descriptors;
use super::inspect::{self, Protocol};
use super::offer::{Offer, at_path, decoy, on_port};
use crate::config::Address;
use crate::sys::credentials::Credentials;
use crate::sys::multicast::move_memberships;
use crate::sys::seccomp::{Answer, Call, Calls, Filter, Syscall};
use crate::sys::socket::inode;
use crate::sys::socket_options::{Kind, Options};

/// How many calls are answered before the loop gets its turn.
const BATCH: usize = 64;
/// The first descriptor of `LISTEN_FDS`.
const FIRST_INHERITED: RawFd = 3;

/// What an app does that takes more than its `bind` to see. To see it, every call of that kind
/// has to wait for zso, for as long as the instance lives.
#[derive(Debug, Clone, Copy, Default)]
pub struct Habits<T> {
    pub deletes_path: T,
    /// It connects to its address to see whether that is free.
    pub dials_first: T,
}

/// What a user should know about an app's `bind`, and what an app needs for it.
#[derive(Debug)]
pub enum BindEvent {
    /// The app asked for `asked` and got zso's listener on `got`.
    Adopted {
        asked: SocketName,
        got: Address,
    },
    /// The app bound something that zso does not hold.
    Elsewhere(SocketName),
    /// The app lets the kernel choose a TCP port. The `bind` waits for the next `serve`, so a
    /// connection that it has made to its own address is still open.
    AnyPort,
    /// The app bound zso's port, and got a socket that nobody can reach: it has the listener
    /// already, or could not use it.
    Decoy(SocketAddr),
    /// The `bind` waits for the next `serve`, by which time this UDP offer should be a socket of
    /// the other family.
    NeedsOtherFamily(usize),
    Failed(io::Error),
}

/// A descriptor that a `bind` has got in place of its own.
struct Grant {
    offer: usize,
    asked: SocketName,
    thread: Pid,
    fd: RawFd,
}

impl Grant {
    /// An app that has closed it was only checking that the port is free.
    fn has(&self, socket: u64) -> bool {
        inspect::socket_inode(self.thread, self.fd) == Some(socket)
    }
}

/// An instance, as far as its calls concern it.
pub struct Binder<'a> {
    pub offers: &'a [Offer<'a>],
    /// It has not shown yet where it accepts.
    pub is_starting: bool,
    pub user: Option<Credentials>,
}

pub struct Adopter {
    calls: Calls,
    /// The latest for each offer.
    adoptions: Vec<Grant>,
    /// The latest that got a decoy, with this inode, because it could not use its offer.
    misfit: Option<(Grant, SocketAddr, u64)>,
    /// See [`BindEvent::AnyPort`] and [`BindEvent::NeedsOtherFamily`].
    postponed: Option<Call>,
    shown: Habits<bool>,
    /// The decoy that the first offer's descriptor is about to need.
    spare: Option<Socket>,
    /// The inodes of the first few decoys that it has got.
    decoys: Vec<u64>,
}

/// The socket that an app is binding.
struct Own {
    fd: RawFd,
    protocol: Protocol,
    /// Without it the app's options are lost.
    copy: Option<(Socket, Kind)>,
}

impl Own {
    fn of(caller: Caller, fd: RawFd) -> Option<Own> {
        let Ok(copy) = caller.descriptor(fd) else {
            let (protocol, copy) = (inspect::socket_protocol(caller.0, fd)?, None);
            return Some(Own { fd, protocol, copy });
        };
        let kind = Kind::of(copy.as_fd())?;
        let protocol = (kind.is_tcp().then_some(Protocol::Tcp))
            .or(kind.is_udp().then_some(Protocol::Udp))
            .or(kind.is_unix_stream().then_some(Protocol::Unix))?;
        let copy = Some((copy.into(), kind));
        Some(Own { fd, protocol, copy })
    }

    fn lacks(&self, option: fn(&Socket) -> io::Result<bool>) -> bool {
        (self.copy.as_ref()).is_some_and(|(socket, _)| option(socket).is_ok_and(|is_on| !is_on))
    }

    fn pass_options(&self, listener: BorrowedFd<'_>, is_first: bool, user: Option<&Credentials>) {
        let Some((socket, kind)) = &self.copy else {
            return;
        };
        let options = Options::chosen_on(socket.as_fd(), *kind, is_first);
        // In a namespace of its own, any user may set what only root may set on this one.
        match user.filter(|_| options.are_privileged()) {
            Some(user) => _ = user.during(|| options.apply(listener)),
            None => options.apply(listener),
        }
        if self.protocol == Protocol::Udp {
            move_memberships(socket.as_fd(), Some(listener));
        }
    }
}

impl Adopter {
    pub fn filter(offers: &[Offer<'_>], watched: Habits<bool>) -> Filter {
        let has_path = offers.iter().any(|offer| offer.address.is_unix());
        // A TCP client of a full queue tries again, and zso soon lengthens it. A Unix one fails.
        let mut calls = match has_path {
            true => vec![Syscall::Bind, Syscall::Listen],
            false => vec![Syscall::Bind, Syscall::ShortListen],
        };
        if has_path && watched.deletes_path {
            calls.extend([Syscall::Unlink, Syscall::UnlinkAt]);
        }
        calls.extend(watched.dials_first.then_some(Syscall::Connect));
        Filter::notifying(&calls)
    }

    pub fn new(notifier: OwnedFd) -> Adopter {
        Adopter {
            calls: Calls::new(notifier),
            adoptions: Vec::new(),
            misfit: None,
            postponed: None,
            shown: Habits::default(),
            spare: None,
            decoys: Vec::new(),
        }
    }

    /// Does what a `bind` will need while the process is still being executed. Most of the cost of
    /// /proc is in the first look at a process.
    pub fn prepare(&mut self, process: Pid, offers: &[Offer<'_>]) {
        self.spare = offers.first().and_then(|offer| offer.stand_in(false).ok());
        inspect::sockets_and_epolls(process, -1);
        let _ = inspect::descriptor_flags(process, FIRST_INHERITED);
    }

    pub fn decoys(&self) -> &[u64] {
        &self.decoys
    }

    /// Of the habits that the filter was made for.
    pub fn shown(&self) -> Habits<bool> {
        self.shown
    }

    /// An address that the app has bound and still has open, and the offer that is of no use for
    /// it, if no other `bind` has taken that.
    pub fn misfit(&self) -> Option<(SocketAddr, usize)> {
        let (grant, asked, decoy) = self.misfit.as_ref()?;
        let is_stuck = self.adoption(grant.offer).is_none() && grant.has(*decoy);
        is_stuck.then_some((*asked, grant.offer))
    }

    fn adoption(&self, offer: usize) -> Option<&Grant> {
        self.adoptions.iter().find(|it| it.offer == offer)
    }

    /// Answers the calls that wait. Returns whether there may be more.
    pub fn serve(&mut self, binder: &Binder<'_>, events: &mut Vec<BindEvent>) -> bool {
        for _ in 0..BATCH {
            let may_postpone = self.postponed.is_none();
            let Some(call) = self.postponed.take().or_else(|| next_call(&self.calls)) else {
                return false;
            };
            let [first, second, _] = call.args;
            // The app's own socket is freed with this copy, which the app need not wait for.
            let mut own = None;
            let answer = match call.syscall {
                Syscall::Bind => self.bind(&call, binder, may_postpone, &mut own, events),
                Syscall::Connect => Ok(self.connect(&call, binder)),
                Syscall::Listen | Syscall::ShortListen => Ok(listen(&call, binder.offers)),
                Syscall::Unlink => Ok(self.unlink(&call, libc::AT_FDCWD, first, binder)),
                Syscall::UnlinkAt => Ok(self.unlink(&call, first as RawFd, second, binder)),
                Syscall::Execve => Ok(Answer::Proceed),
            };
            if self.postponed.is_some() {
                break;
            }
            let answer = answer.unwrap_or_else(|error| {
                let answer = match error.raw_os_error() {
                    // The bind may be one that zso stands in for, on a wider address than zso's.
                    Some(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
                        Answer::Fail(errno)
                    }
                    _ => Answer::Proceed,
                };
                if self.calls.is_waiting(&call) {
                    events.push(BindEvent::Failed(error));
                }
                answer
            });
            self.calls.answer(&call, answer);
        }
        true
    }

    fn unlink(&mut self, call: &Call, dir: RawFd, path: u64, binder: &Binder<'_>) -> Answer {
        let caller = Caller(call.thread);
        match (caller.path(path)).and_then(|path| at_path(caller, dir, &path, binder.offers)) {
            Some(_) => self.shown.deletes_path = true,
            None => return Answer::Proceed,
        }
        Answer::Succeed
    }

    /// Until the app has bound its address, nobody would answer there.
    fn connect(&mut self, call: &Call, binder: &Binder<'_>) -> Answer {
        let addresses = binder.offers.iter().map(|offer| &offer.address);
        let is_unbound = |offer: usize| {
            let listener = inode(binder.offers[offer].socket);
            self.adoption(offer).is_none_or(|it| !it.has(listener))
        };
        if !binder.is_starting || !connect_target(call, addresses).is_some_and(is_unbound) {
            return Answer::Proceed;
        }
        self.shown.dials_first = true;
        Answer::Fail(libc::ECONNREFUSED)
    }

    fn bind(
        &mut self,
        call: &Call,
        binder: &Binder<'_>,
        may_postpone: bool,
        own: &mut Option<Own>,
        events: &mut Vec<BindEvent>,
    ) -> io::Result<Answer> {
        let (caller, offers) = (Caller(call.thread), binder.offers);
        let Some(asked) = caller.socket_name(call.args[1], call.args[2])? else {
            return Ok(Answer::Proceed);
        };
        // A resolver binds a port for each query, and a client may for each connection.
        if matches!(asked, SocketName::Inet(it) if it.port() == 0) && !binder.is_starting {
            return Ok(Answer::Proceed);
        }
        *own = Own::of(caller, call.args[0] as RawFd);
        let Some(own) = own else {
            return Ok(Answer::Proceed);
        };
        let is_udp = own.protocol == Protocol::Udp;
        let mut matching: Vec<usize> = match asked {
            SocketName::Inet(asked) if asked.port() == 0 => {
                if !is_udp && may_postpone {
                    self.postponed = Some(*call);
                    events.push(BindEvent::AnyPort);
                }
                return Ok(self.bind_any_port(asked, own, offers));
            }
            SocketName::Inet(asked) => on_port(asked, is_udp, offers),
            SocketName::Unix(ref path) => {
                Vec::from_iter(at_path(caller, libc::AT_FDCWD, path, offers))
            }
        };
        let Some(&closest) = matching.first() else {
            let is_served = !is_udp || offers.iter().any(|offer| offer.address.is_udp());
            events.extend(is_served.then_some(BindEvent::Elsewhere(asked)));
            return Ok(Answer::Proceed);
        };
        // The kernel refuses to bind a socket twice.
        if !self.adoptions.is_empty() && subject(call, offers).is_some() {
            return Ok(Answer::Proceed);
        }
        let grant = |offer| Grant {
            offer,
            asked: asked.clone(),
            thread: call.thread,
            fd: own.fd,
        };
        let SocketName::Inet(inet) = asked else {
            return self.adopt(grant(closest), None, call, own, binder, events);
        };

        matching.retain(|&offer| offers[offer].can_serve(inet));
        let Some((offer, displaced)) = self.choose(inet, &matching, binder) else {
            // Letting it through would open an address that the user did not ask for.
            let decoy = decoy(inet.is_ipv6(), is_udp)?;
            // No client comes to it, so no epoll misses it.
            Descriptors::read(&self.calls, call, own.fd).replace(own.fd, decoy.as_fd(), None)?;
            remember(&mut self.decoys, &decoy);
            if matching.is_empty() {
                self.misfit = Some((grant(closest), inet, inode(decoy.as_fd())));
            }
            events.push(BindEvent::Decoy(inet));
            return Ok(Answer::Succeed);
        };
        if may_postpone && is_udp && needs_other_family(inet, own, &offers[offer]) {
            self.postponed = Some(*call);
            events.push(BindEvent::NeedsOtherFamily(offer));
            return Ok(Answer::Proceed);
        }
        self.adopt(grant(offer), displaced, call, own, binder, events)
    }

    /// Programs bind the mapped loopback address to find out whether an IPv6 socket can serve
    /// IPv4. If all the app's addresses are IPv4 and one is UDP, no is the better answer: the
    /// datagrams that wait can be read only from the IPv4 socket that they have reached.
    fn bind_any_port(&self, asked: SocketAddr, own: &Own, offers: &[Offer<'_>]) -> Answer {
        let is_test = asked.ip() == IpAddr::V6(Ipv4Addr::LOCALHOST.to_ipv6_mapped())
            && own.protocol == Protocol::Tcp
            && own.lacks(Socket::reuse_address);
        let is_unbound_udp =
            |offer: usize| offers[offer].address.is_udp() && self.adoption(offer).is_none();
        let is_ipv4 = |offer: &Offer<'_>| offer.inet().is_none_or(|it| it.is_ipv4());
        match is_test && offers.iter().all(is_ipv4) && (0..offers.len()).any(is_unbound_udp) {
            true => Answer::Fail(libc::EADDRNOTAVAIL),
            false => Answer::Proceed,
        }
    }

    /// The offer for `asked`, and the descriptor that has to give it up, if any: a socket of the
    /// other family has it only for as long as the app binds none of the right one.
    fn choose(
        &self,
        asked: SocketAddr,
        matching: &[usize],
        binder: &Binder<'_>,
    ) -> Option<(usize, Option<RawFd>)> {
        let (offers, candidates) = (binder.offers, matching.iter().copied());
        let is_same = |&offer: &usize| {
            (self.adoption(offer)).is_some_and(|it| it.asked == SocketName::Inet(asked))
        };
        let is_free = |&offer: &usize| {
            (self.adoption(offer)).is_none_or(|it| !it.has(inode(offers[offer].socket)))
        };
        let displace = |offer: usize| {
            let (holder, own) = (self.adoption(offer)?, offers[offer].inet()?);
            let is_other =
                matches!(holder.asked, SocketName::Inet(it) if it.is_ipv4() != own.is_ipv4());
            (binder.is_starting && is_other && asked.is_ipv4() == own.is_ipv4())
                .then_some((offer, Some(holder.fd)))
        };
        (candidates.clone().find(is_same))
            .or_else(|| candidates.clone().find(is_free))
            .map(|offer| (offer, None))
            .or_else(|| candidates.clone().find_map(displace))
    }

    fn adopt(
        &mut self,
        grant: Grant,
        displaced: Option<RawFd>,
        call: &Call,
        own: &Own,
        binder: &Binder<'_>,
        events: &mut Vec<BindEvent>,
    ) -> io::Result<Answer> {
        let offer = &binder.offers[grant.offer];
        let descriptors = Descriptors::read(&self.calls, call, own.fd);
        // An app may also serve what it has inherited, and with another protocol. Later on, a
        // copy may be one that an earlier `bind` has got.
        let earlier = self.adoption(grant.offer).map(|it| it.fd);
        let is_inherited =
            |fd| earlier.is_none_or(|it| fd != it && fd == FIRST_INHERITED + grant.offer as RawFd);
        let is_spare =
            |&fd: &RawFd| binder.is_starting && is_inherited(fd) || Some(fd) == displaced;
        for fd in descriptors.of(inode(offer.socket)).filter(is_spare) {
            let is_displaced = Some(fd) == displaced;
            let spare = self.spare.take_if(|_| grant.offer == 0 && !is_displaced);
            // Without a loopback address there is no decoy, and few apps need one.
            if let Some(decoy) = spare.or_else(|| offer.stand_in(is_displaced).ok()) {
                descriptors.replace(fd, decoy.as_fd(), Some(offer.socket))?;
                remember(&mut self.decoys, &decoy);
            }
        }
        own.pass_options(offer.socket, earlier.is_none(), binder.user.as_ref());
        let unwatched = descriptors.replace(own.fd, offer.socket, None)?;
        events.push(BindEvent::Adopted {
            asked: grant.asked.clone(),
            got: offer.address.clone(),
        });
        events.extend(unwatched.map(BindEvent::Failed));
        self.adoptions.retain(|it| it.offer != grant.offer);
        self.adoptions.push(grant);
        Ok(Answer::Succeed)
    }
}

impl AsFd for Adopter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.calls.0.as_fd()
    }
}

/// An app may bind without end.
fn remember(decoys: &mut Vec<u64>, decoy: &Socket) {
    const MOST: usize = 64;
    decoys.extend((decoys.len() < MOST).then(|| inode(decoy.as_fd())));
}

/// The offer that the call is about, if any.
fn subject<'a>(call: &Call, offers: &'a [Offer<'a>]) -> Option<&'a Offer<'a>> {
    let socket = inspect::socket_inode(call.thread, call.args[0] as RawFd)?;
    offers.iter().find(|offer| inode(offer.socket) == socket)
}

fn listen(call: &Call, offers: &[Offer<'_>]) -> Answer {
    match subject(call, offers) {
        Some(offer) if !offer.address.is_udp() => Answer::Succeed,
        Some(_) | None => Answer::Proceed,
    }
}

/// An IPv4 UDP socket cannot send to the mapped addresses that a dual-stack app replies to, and an
/// IPv4 app cannot read those of a socket that was made for such an app.
fn needs_other_family(asked: SocketAddr, own: &Own, offer: &Offer<'_>) -> bool {
    let is_mapped = SockRef::from(&offer.socket).domain().ok() == Some(Domain::IPV6);
    let is_dual_stack = asked.is_ipv6()
        && (asked.ip().is_unspecified() || asked.ip().to_canonical().is_ipv4())
        && own.lacks(Socket::only_v6);
    offer.inet().is_some_and(|it| it.is_ipv4())
        && (is_dual_stack && !is_mapped || asked.is_ipv4() && is_mapped)
}
