//! A server that tells each client all that it can observe of its process and its sockets, as a
//! JSON object. A test runs it alone and under zso, and compares.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::io::{self, IsTerminal, Read, Write};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::Result;
use libc::*;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, setsockopt};
use nix::unistd::{getpid, getsid};
use nix::{getsockopt_impl, setsockopt_impl, sockopt_impl};
use socket2::{SockAddr, Socket, Type};

use crate::{Options, sockets};

#[derive(Clone, Default)]
struct Facts(BTreeMap<String, String>);

/// Each option that is an integer, and the value that `--tune` gives it.
macro_rules! integer_options {
    ($($level:path: $($name:ident $(= $value:expr)?),+;)+) => {
        fn note_integers(facts: &mut Facts, of: &str, socket: &Socket) {$($({
            sockopt_impl!(It, GetOnly, $level, $name, c_int);
            facts.note(of, stringify!($name), getsockopt(socket, It));
        })+)+}

        fn tune_integers(socket: &Socket) {$($($({
            sockopt_impl!(It, SetOnly, $level, $name, c_int);
            // A socket refuses those of other protocols.
            let _ = setsockopt(socket, It, &$value);
        })?)+)+}
    };
}

integer_options! {
    SOL_SOCKET: SO_DOMAIN, SO_TYPE, SO_PROTOCOL, SO_ACCEPTCONN, SO_ERROR, SO_REUSEADDR, SO_REUSEPORT,
        SO_BINDTOIFINDEX, SO_KEEPALIVE = 1, SO_RCVBUF = 50_000, SO_SNDBUF = 60_000, SO_RCVLOWAT,
        SO_OOBINLINE = 1, SO_PRIORITY = 3, SO_MARK, SO_DONTROUTE;
    IPPROTO_IP: IP_TOS = 0x20, IP_TTL = 33, IP_MINTTL = 2, IP_MTU_DISCOVER = 0, IP_RECVERR = 1,
        IP_PKTINFO, IP_FREEBIND;
    IPPROTO_IPV6: IPV6_V6ONLY, IPV6_TCLASS = 0x20, IPV6_UNICAST_HOPS = 33, IPV6_RECVPKTINFO;
    IPPROTO_TCP: TCP_NODELAY = 1, TCP_CORK, TCP_KEEPIDLE = 77, TCP_KEEPINTVL = 7, TCP_KEEPCNT = 3,
        TCP_USER_TIMEOUT = 44_000, TCP_DEFER_ACCEPT, TCP_FASTOPEN = 5, TCP_NOTSENT_LOWAT = 4096,
        TCP_SYNCNT = 3, TCP_LINGER2 = 20;
}

impl Facts {
    fn note(&mut self, of: &str, name: &str, value: impl Debug) {
        self.0.insert(format!("{of} {name}"), format!("{value:?}"));
    }

    fn note_result<T>(&mut self, of: &str, name: &str, result: io::Result<T>) {
        self.note(of, name, result.map(drop).map_err(|error| error.kind()));
    }

    fn note_process(&mut self) -> Result<()> {
        let open = fs::read_dir("/proc/self/fd")?.count();
        self.note("process", "descriptors", open);
        self.note("process", "leads a session", getsid(None)? == getpid());
        let stdin = io::stdin();
        let mut input = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
        self.note("stdin", "poll", poll(&mut input, PollTimeout::ZERO));
        self.note("stdin", "is a terminal", stdin.is_terminal());
        for line in fs::read_to_string("/proc/self/status")?.lines() {
            let (name, value) = line.split_once(':').unwrap_or_default();
            let wanted = [
                "SigBlk",
                "Umask",
                "Uid",
                "Gid",
                "Cap",
                "NoNewPrivs",
                "Seccomp_",
            ];
            if wanted.iter().any(|start| name.starts_with(start)) {
                self.note("process", name, value.trim());
            }
            // `posix_spawn` leaves one of the C library's own signals ignored.
            if name == "SigIgn" {
                self.note(
                    "process",
                    name,
                    u64::from_str_radix(value.trim(), 16)? & !(3 << 31),
                );
            }
        }
        for line in fs::read_to_string("/proc/self/limits")?.lines() {
            let (name, value) = line.split_once("  ").unwrap_or_default();
            self.note("limit", name, Vec::from_iter(value.split_whitespace()));
        }
        Ok(())
    }

    fn note_socket(&mut self, of: &str, socket: &Socket) {
        note_integers(self, of, socket);
        self.note(of, "SO_BROADCAST", socket.broadcast().ok());
        self.note(of, "SO_PASSCRED", socket.passcred().ok());
        self.note(of, "SO_LINGER", socket.linger().ok());
        self.note(of, "SO_SNDTIMEO", socket.write_timeout().ok());
        self.note(of, "TCP_CONGESTION", socket.tcp_congestion().ok());
        self.note(of, "FD_CLOEXEC", fcntl(socket, FcntlArg::F_GETFD));
        let flags = fcntl(socket, FcntlArg::F_GETFL);
        self.note(of, "O_ASYNC", flags.map(|flags| flags & O_ASYNC));
        self.note(of, "other flags", flags.map(|flags| flags & !O_ASYNC));
        let own = socket.local_addr().ok();
        let shown = own.as_ref().map(|it| (it.as_socket(), it.as_pathname()));
        self.note(of, "address", shown);
    }

    /// A client says what its own address is.
    fn reply_to(&self, peer: &SockAddr, claim: &[u8]) -> Result<Vec<u8>> {
        let (mut facts, seen) = (self.clone(), format!("{:?}", peer.as_socket()));
        facts.note("client", "address is right", seen.as_bytes() == claim);
        Ok(serde_json::to_vec(&facts.0)?)
    }
}

fn tune(socket: &Socket, is_udp: bool) -> io::Result<()> {
    tune_integers(socket);
    socket.set_linger(Some(Duration::from_secs(5)))?;
    socket.set_write_timeout(Some(Duration::from_secs(20)))?;
    match is_udp {
        true => socket.set_broadcast(true),
        false if socket.local_addr()?.is_unix() => socket.set_passcred(true),
        false => socket.set_tcp_congestion(b"reno"),
    }
}

pub fn serve(options: &Options) -> Result<()> {
    let mut facts = Facts::default();
    facts.note_process()?;
    let address = sockets::parse(&options.bind[0])?;
    let kind = if options.udp {
        Type::DGRAM
    } else {
        Type::STREAM
    };
    let new = || Socket::new(address.domain(), kind, None);
    if let Some(path) = address.as_pathname() {
        facts.note_result("path", "unlink before bind", fs::remove_file(path));
        facts.note_result(
            "other path",
            "unlink",
            fs::remove_file(path.with_extension("no")),
        );
    }
    let socket = new()?;
    socket.set_reuse_address(!options.udp)?;
    if options.tune {
        tune(&socket, options.udp)?;
    }
    socket.bind(&address)?;
    facts.note("bound socket", "listens", socket.is_listener()?);
    facts.note_result("listener", "listen", socket.listen(options.backlog));
    facts.note_result("listener", "bind again", socket.bind(&address));
    facts.note_result("second socket", "bind", new()?.bind(&address));
    let other_kind = if options.udp {
        Type::STREAM
    } else {
        Type::DGRAM
    };
    let other = Socket::new(address.domain(), other_kind, None)?;
    facts.note_result("socket of another type", "bind", other.bind(&address));
    if let Some(path) = address.as_pathname() {
        facts.note("path", "mode", path.metadata()?.permissions().mode());
    }
    if options.udp && address.is_ipv4() {
        let (group, by) = (Ipv4Addr::new(239, 9, 9, 9), Ipv4Addr::LOCALHOST);
        facts.note_result(
            "listener",
            "join a group",
            socket.join_multicast_v4(&group, &by),
        );
    }
    facts.note("listener", "descriptor", socket.as_raw_fd());
    println!("listening");

    let mut claim = [0; 100];
    loop {
        if options.udp {
            let udp = UdpSocket::from(OwnedFd::from(socket.try_clone()?));
            let (length, peer) = udp.recv_from(&mut claim)?;
            facts.note_socket("listener", &socket);
            udp.send_to(&facts.reply_to(&peer.into(), &claim[..length])?, peer)?;
            continue;
        }
        let (mut client, peer) = match socket.accept() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        };
        if let Ok(length @ 1..) = client.read(&mut claim) {
            facts.note_socket("listener", &socket);
            facts.note_socket("connection", &client);
            client.write_all(&facts.reply_to(&peer, &claim[..length])?)?;
        }
    }
}
