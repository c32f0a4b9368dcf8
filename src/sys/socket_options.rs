//! Carries the options that an app has set from one socket to another.
//!
//! Those by which zso binds, steers and filters are left out. A socket refuses the options of
//! another family, which is no error.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;

use libc::*;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

const SO_BUF_LOCK: c_int = 72;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;
/// What `TCP_MAXSEG` reads as until it is set.
const DEFAULT_MSS: c_int = 536;

/// A level and a name.
type Name = (c_int, c_int);
/// Long enough for every option here.
type Value = ([c_int; 4], socklen_t);

/// For which sockets, at which level, and the names.
type Group = (fn(Kind) -> bool, c_int, &'static [c_int]);

#[rustfmt::skip]
const OPTIONS: &[Group] = &[
    (Kind::is_inet, IPPROTO_IP, &[IP_TOS, IP_TTL, IP_MINTTL, IP_MTU_DISCOVER, IP_RECVERR]),
    (Kind::is_udp, IPPROTO_IP, &[
        IP_PKTINFO, IP_RECVTOS, IP_RECVTTL, IP_RECVORIGDSTADDR, IP_MULTICAST_IF, IP_MULTICAST_TTL,
        IP_MULTICAST_LOOP,
    ]),
    (Kind::is_ipv6, IPPROTO_IPV6, &[
        IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT, IPV6_MTU_DISCOVER, IPV6_RECVERR,
    ]),
    (|kind| kind.is_ipv6() && kind.is_udp(), IPPROTO_IPV6, &[
        IPV6_DONTFRAG, IPV6_RECVPKTINFO, IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT, IPV6_RECVORIGDSTADDR,
        IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS, IPV6_MULTICAST_LOOP,
    ]),
    (Kind::is_tcp, IPPROTO_TCP, &[
        TCP_NODELAY, TCP_CORK, TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_KEEPIDLE, TCP_KEEPINTVL,
        TCP_KEEPCNT, TCP_USER_TIMEOUT, TCP_NOTSENT_LOWAT, TCP_CONGESTION, TCP_MAXSEG, TCP_SYNCNT,
        TCP_LINGER2,
    ]),
    (Kind::is_tcp, SOL_SOCKET, &[SO_MAX_PACING_RATE]),
    (Kind::is_udp, IPPROTO_UDP, &[UDP_SEGMENT, UDP_GRO]),
    (Kind::is_udp, SOL_SOCKET, &[SO_BROADCAST, SO_TIMESTAMP, SO_TIMESTAMPNS, SO_RXQ_OVFL]),
    (|kind| !kind.is_inet(), SOL_SOCKET, &[SO_PASSCRED, SO_PASSSEC]),
    // `IP_TOS` changes the priority, and a buffer's size sets the lock that ends autotuning.
    (|_| true, SOL_SOCKET, &[
        SO_KEEPALIVE, SO_LINGER, SO_RCVTIMEO, SO_SNDTIMEO, SO_RCVLOWAT, SO_OOBINLINE, SO_MARK,
        SO_PRIORITY, SO_RCVBUF, SO_SNDBUF, SO_BUF_LOCK,
    ]),
];

/// zso turns these on for the clients that come before the app can say what it wants.
const PRESET: [Name; 3] = [
    (IPPROTO_TCP, TCP_NODELAY),
    (IPPROTO_IP, IP_PKTINFO),
    (IPPROTO_IPV6, IPV6_RECVPKTINFO),
];

/// The arguments of `socket`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kind(Domain, Type, Option<Protocol>);

impl Kind {
    pub fn of(socket: BorrowedFd<'_>) -> Option<Kind> {
        let socket = SockRef::from(&socket);
        let (domain, kind) = (socket.domain().ok()?, socket.r#type().ok()?);
        Some(Kind(domain, kind, socket.protocol().ok()?))
    }

    fn is_inet(self) -> bool {
        self.0 == Domain::IPV4 || self.is_ipv6()
    }

    fn is_ipv6(self) -> bool {
        self.0 == Domain::IPV6
    }

    /// Go listens with MPTCP where it can, and falls back to TCP by itself.
    pub fn is_tcp(self) -> bool {
        let is_tcp = matches!(self.2, Some(Protocol::TCP | Protocol::MPTCP));
        self.is_inet() && self.1 == Type::STREAM && is_tcp
    }

    pub fn is_udp(self) -> bool {
        self.is_inet() && self.1 == Type::DGRAM && self.2 == Some(Protocol::UDP)
    }

    pub fn is_unix_stream(self) -> bool {
        self.0 == Domain::UNIX && self.1 == Type::STREAM
    }

    fn names(self) -> impl Iterator<Item = Name> {
        let groups = OPTIONS.iter().filter(move |group| group.0(self));
        groups.flat_map(|&(_, level, names)| names.iter().map(move |&name| (level, name)))
    }
}

/// Values for some options.
pub struct Options(Vec<(Name, Value)>);

/// Those of a new socket of each kind that has been asked for.
static DEFAULTS: Mutex<Vec<(Kind, Options)>> = Mutex::new(Vec::new());

impl Options {
    fn read(socket: BorrowedFd<'_>, kind: Kind) -> Options {
        let values = (kind.names()).filter_map(|name| Some((name, get(socket, name)?)));
        Options(values.collect())
    }

    /// Those that an app has changed on a socket of its own and, `with_presets`, those that zso
    /// has.
    pub fn chosen_on(socket: BorrowedFd<'_>, kind: Kind, with_presets: bool) -> Options {
        let mut known = DEFAULTS.lock().expect("nothing here panics");
        if known.iter().all(|it| it.0 != kind)
            && let Ok(new) = Socket::new(kind.0, kind.1, kind.2)
        {
            known.push((kind, Options::read(new.as_fd(), kind)));
        }
        let defaults = known.iter().filter(|it| it.0 == kind);
        let defaults = defaults.flat_map(|(_, defaults)| &defaults.0);
        let chosen = defaults.filter_map(|&(name, default)| {
            let value = get(socket, name)?;
            (value != default || with_presets && PRESET.contains(&name)).then_some((name, value))
        });
        Options(chosen.collect())
    }

    /// Whether setting them may take a privilege.
    pub fn are_privileged(&self) -> bool {
        self.0.iter().any(|(name, _)| !PRESET.contains(name))
    }

    /// Sets only those that differ, so that a default stays a default.
    pub fn apply(&self, to: BorrowedFd<'_>) {
        for &(name, value @ ([first, ..], length)) in &self.0 {
            if get(to, name) == Some(value) {
                continue;
            }
            let set_to = |name, number| set(to, name, ([number; 4], length));
            // The kernel doubles the size that it is given. Only root may exceed its limit.
            let resize = |forced| set_to(forced, first / 2) || set_to(name, first / 2);
            match name {
                (SOL_SOCKET, SO_RCVBUF) => resize((SOL_SOCKET, SO_RCVBUFFORCE)),
                (SOL_SOCKET, SO_SNDBUF) => resize((SOL_SOCKET, SO_SNDBUFFORCE)),
                (IPPROTO_TCP, TCP_MAXSEG) if first == DEFAULT_MSS => set_to(name, 0),
                _ => set(to, name, value),
            };
        }
    }
}

/// Makes the options of `to` those of `from`.
pub fn copy_options(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    if let Some(kind) = Kind::of(from) {
        Options::read(from, kind).apply(to);
    }
}

fn get(socket: BorrowedFd<'_>, (level, name): Name) -> Option<Value> {
    let mut value = [0; 4];
    let mut length = size_of_val(&value) as socklen_t;
    let buffer = value.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes.
    let result = unsafe { getsockopt(socket.as_raw_fd(), level, name, buffer, &mut length) };
    (result == 0).then_some((value, length.min(size_of_val(&value) as socklen_t)))
}

fn set(socket: BorrowedFd<'_>, (level, name): Name, (value, length): Value) -> bool {
    let value = value.as_ptr().cast();
    // SAFETY: `length` is at most the value's, and no option in the table holds a pointer.
    unsafe { setsockopt(socket.as_raw_fd(), level, name, value, length) == 0 }
}
