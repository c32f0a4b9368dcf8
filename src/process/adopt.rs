//! Bind adoption: when an app binds the port or path that zso holds for it, zso's listener
//! takes the place of the app's own socket.
//!
//! Every other `bind` goes through. Two more calls are held back, because they would harm the
//! listener that zso and the app now share: `listen`, which would shorten its queue, and the
//! removal of its path.

use std::ffi::c_long;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use nix::unistd::Pid;
use procfs::process::Process;
use socket2::{Domain, Socket, Type};

use super::caller::{Caller, SocketName};
use super::inspect::{self, Protocol};
use crate::config::Address;
use crate::sys::process::{copy_descriptor, register_as};
use crate::sys::seccomp::{Answer, Call, Calls, Filter};
use crate::sys::socket::{inode, make_unreachable, set_nonblocking};

/// How many calls are answered before the loop gets its turn.
const BATCH: usize = 64;
const SHORT_BACKLOG: u32 = 511;

/// Newer architectures have only `unlinkat`.
fn unlink_call() -> Option<c_long> {
    "unlink"
        .parse::<syscalls::Sysno>()
        .ok()
        .map(|call| call.id().into())
}

/// A listener that an instance may adopt.
pub struct Offer<'a> {
    pub socket: BorrowedFd<'a>,
    pub address: Address,
    /// The port that the app binds for it, if that is not the listener's own.
    pub app_port: Option<u16>,
}

/// What a user should know about an app's `bind`.
#[derive(Debug)]
pub enum BindEvent {
    /// The app asked for `asked` and got zso's listener on `got`.
    Adopted {
        asked: SocketName,
        got: Address,
    },
    /// The app bound something that zso does not hold.
    Elsewhere(SocketName),
    /// The app bound zso's port a second time, and got a socket that nobody can reach.
    Decoy(SocketAddr),
    Failed(io::Error),
}

struct Adoption {
    offer: usize,
    asked: SocketName,
    thread: Pid,
    fd: RawFd,
}

pub struct Adopter {
    calls: Calls,
    /// The latest for each offer.
    adoptions: Vec<Adoption>,
}

impl Adopter {
    pub fn filter(offers: &[Offer<'_>]) -> Filter {
        let mut calls = vec![libc::SYS_bind];
        // A TCP client of a full queue tries again, and zso soon lengthens it. A Unix one fails.
        if !offers.iter().any(|offer| offer.address.is_unix()) {
            return Filter::notifying(&calls, SHORT_BACKLOG);
        }
        calls.extend([libc::SYS_unlinkat].into_iter().chain(unlink_call()));
        Filter::notifying(&calls, u32::MAX)
    }

    pub fn new(notifier: OwnedFd) -> Adopter {
        Adopter {
            calls: Calls::new(notifier),
            adoptions: Vec::new(),
        }
    }

    /// Answers the calls that wait. Returns whether there may be more.
    pub fn serve(&mut self, offers: &[Offer<'_>], findings: &mut Vec<BindEvent>) -> bool {
        for _ in 0..BATCH {
            let Some(call) = self.calls.next() else {
                return false;
            };
            let (caller, [first, second, ..]) = (Caller(call.thread), call.args);
            let held_back = match call.number {
                libc::SYS_bind => self.bind(&call, offers, findings),
                libc::SYS_listen => Ok(inspect::socket_inode(call.thread, first as RawFd)
                    .is_some_and(|socket| {
                        offers.iter().any(|offer| inode(offer.socket) == socket)
                    })),
                libc::SYS_unlinkat => Ok(is_offered(caller, first as RawFd, second, offers)),
                _ => Ok(is_offered(caller, libc::AT_FDCWD, first, offers)),
            };
            let answer = match held_back.as_ref().map_err(io::Error::raw_os_error) {
                Ok(true) => Answer::Succeed,
                // The bind may be one that zso stands in for, on a wider address than zso's.
                Err(Some(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM))) => {
                    Answer::Fail(errno)
                }
                Ok(false) | Err(_) => Answer::Proceed,
            };
            let error = held_back.err().filter(|_| self.calls.is_waiting(&call));
            findings.extend(error.map(BindEvent::Failed));
            self.calls.answer(&call, answer);
        }
        true
    }

    /// Returns whether the caller's socket was replaced.
    fn bind(
        &mut self,
        call: &Call,
        offers: &[Offer<'_>],
        findings: &mut Vec<BindEvent>,
    ) -> io::Result<bool> {
        let (caller, fd) = (Caller(call.thread), call.args[0] as RawFd);
        let Some(asked) = caller.socket_name(call.args[1], call.args[2])? else {
            return Ok(false);
        };
        let is_udp = match inspect::socket_protocol(call.thread, fd) {
            Some(protocol) => protocol == Protocol::Udp,
            None => return Ok(false),
        };
        let matching: Vec<usize> = match &asked {
            SocketName::Inet(asked) if asked.port() == 0 => return Ok(false),
            SocketName::Inet(asked) => on_port(*asked, is_udp, offers),
            SocketName::Unix(path) => at_path(caller, libc::AT_FDCWD, path, offers)
                .into_iter()
                .collect(),
        };
        if matching.is_empty() {
            // A resolver binds a UDP port of its own for each query.
            let is_served = !is_udp || offers.iter().any(|offer| offer.address.is_udp());
            findings.extend(is_served.then_some(BindEvent::Elsewhere(asked)));
            return Ok(false);
        }

        let adoption = |offer: usize| {
            self.adoptions
                .iter()
                .find(|adoption| adoption.offer == offer)
        };
        let same = |&offer: &usize| adoption(offer).is_some_and(|adoption| adoption.asked == asked);
        // An app that has closed the listener was only checking that the port is free.
        let free = |&offer: &usize| {
            adoption(offer).is_none_or(|earlier| {
                inspect::socket_inode(earlier.thread, earlier.fd)
                    != Some(inode(offers[offer].socket))
            })
        };
        let mut candidates = matching.iter().copied();
        let chosen = candidates
            .clone()
            .find(same)
            .or_else(|| candidates.find(free));
        match (chosen, &asked) {
            // Letting it through would open an address that the user did not ask for.
            (None, &SocketName::Inet(asked)) => {
                // No client comes to it, so no epoll misses it.
                replace(&self.calls, call, fd, decoy(asked, is_udp)?.as_fd())?;
                findings.push(BindEvent::Decoy(asked));
            }
            (chosen, _) => {
                let offer = chosen.unwrap_or(matching[0]);
                let unwatched = replace(&self.calls, call, fd, offers[offer].socket)?;
                findings.push(BindEvent::Adopted {
                    asked: asked.clone(),
                    got: offers[offer].address.clone(),
                });
                findings.extend(unwatched.map(BindEvent::Failed));
                self.adoptions.retain(|adoption| adoption.offer != offer);
                self.adoptions.push(Adoption {
                    offer,
                    asked,
                    thread: call.thread,
                    fd,
                });
            }
        }
        Ok(true)
    }
}

/// Puts `socket` in place of the caller's `fd`, with its flags and its place in any epoll.
/// Returns why an epoll does not have it, if so.
pub(super) fn replace(
    calls: &Calls,
    call: &Call,
    fd: RawFd,
    socket: BorrowedFd<'_>,
) -> io::Result<Option<io::Error>> {
    let flags = inspect::descriptor_flags(call.thread, fd)?;
    let registrations: Vec<_> = inspect::epolls(call.thread, fd)
        .filter_map(|epoll| Some((epoll, inspect::registration(call.thread, epoll, fd)?)))
        .collect();
    // This fails if the caller has gone, so what /proc said above was about the caller.
    calls.replace(call, fd, socket, flags & libc::O_CLOEXEC != 0)?;
    set_nonblocking(socket, flags & libc::O_NONBLOCK != 0)?;
    let mut unwatched = None;
    for (epoll, event) in registrations {
        let carry = || {
            let status = Process::new(call.thread.as_raw()).and_then(|thread| thread.status());
            let process = Pid::from_raw(status.map_err(io::Error::other)?.tgid);
            register_as(copy_descriptor(process, epoll)?.as_fd(), socket, fd, event)
        };
        // The listener is still registered if the app adopted it under this number before.
        let failure = carry()
            .err()
            .filter(|error| error.kind() != io::ErrorKind::AlreadyExists);
        unwatched = unwatched.or(failure);
    }
    Ok(unwatched)
}

impl AsFd for Adopter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.calls.0.as_fd()
    }
}

/// The offers that stand for the port of `asked`, the closest to it first.
fn on_port(asked: SocketAddr, is_udp: bool, offers: &[Offer<'_>]) -> Vec<usize> {
    let mut matching: Vec<_> = (offers.iter().enumerate())
        .filter_map(|(index, offer)| {
            let ((Address::Tcp(address), false) | (Address::Udp(address), true)) =
                (&offer.address, is_udp)
            else {
                return None;
            };
            let distance = (
                offer.app_port.unwrap_or(address.port()) != asked.port(),
                address.ip() != asked.ip().to_canonical(),
                address.is_ipv4() != asked.is_ipv4(),
            );
            (!distance.0 || address.port() == asked.port()).then_some((distance, index))
        })
        .collect();
    matching.sort_unstable();
    matching.into_iter().map(|(_, index)| index).collect()
}

fn at_path(caller: Caller, dir: RawFd, given: &Path, offers: &[Offer<'_>]) -> Option<usize> {
    offers.iter().position(
        |offer| matches!(&offer.address, Address::Unix(ours) if caller.means(dir, given, ours)),
    )
}

fn is_offered(caller: Caller, dir: RawFd, path: u64, offers: &[Offer<'_>]) -> bool {
    caller
        .path(path)
        .is_some_and(|path| at_path(caller, dir, &path, offers).is_some())
}

/// Of the family that was asked for, since apps go on to set that family's options.
fn decoy(asked: SocketAddr, is_udp: bool) -> io::Result<Socket> {
    let decoy = Socket::new(
        Domain::for_address(asked),
        if is_udp { Type::DGRAM } else { Type::STREAM },
        None,
    )?;
    let loopback = if asked.is_ipv6() {
        // ::1 may be switched off; the mapped address is always there.
        decoy.set_only_v6(false)?;
        SocketAddr::from((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), 0))
    } else {
        SocketAddr::from((Ipv4Addr::LOCALHOST, 0))
    };
    decoy.bind(&loopback.into())?;
    make_unreachable(decoy.as_fd())?;
    Ok(decoy)
}
