//! Notices when a `busy` or `health` command connects to its own app, and gives it a connection
//! that zso has made. That one is not counted as a client, and it reaches the instance in
//! question wherever clients are steered.

use std::ffi::c_long;
use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;

use nix::unistd::geteuid;
use socket2::Socket;

use super::adopt::replace;
use super::caller::{Caller, SocketName};
use super::inspect::{self, Protocol};
use crate::config::Address;
use crate::sys::seccomp::{Answer, Call, Calls, Filter};

pub struct CheckConnects(Calls);

/// The command runs a setuid program, which the filter would leave without its privileges.
pub struct NeedsPrivileges;

impl CheckConnects {
    pub fn filter() -> Filter {
        let calls: &[c_long] = match geteuid().is_root() {
            true => &[libc::SYS_connect],
            false => &[libc::SYS_connect, libc::SYS_execve],
        };
        Filter::notifying(calls, 0)
    }

    pub fn new(notifier: OwnedFd) -> CheckConnects {
        CheckConnects(Calls::new(notifier))
    }

    /// Answers the calls that wait. `dial` connects to the one of `addresses` with that index.
    pub fn serve(
        &self,
        addresses: &[Address],
        mut dial: impl FnMut(usize) -> io::Result<Socket>,
    ) -> Result<(), NeedsPrivileges> {
        while let Some(call) = self.0.next() {
            // It waits until it is killed, so the program never runs.
            if call.number == libc::SYS_execve && is_privileged(&call) {
                return Err(NeedsPrivileges);
            }
            let index = (call.number == libc::SYS_connect).then(|| target(&call, addresses));
            let replaced = index
                .flatten()
                .map(|index| replace(&self.0, &call, call.args[0] as RawFd, dial(index)?.as_fd()));
            let answer = match replaced {
                Some(Ok(_)) => Answer::Succeed,
                Some(Err(_)) | None => Answer::Proceed,
            };
            self.0.answer(&call, answer);
        }
        Ok(())
    }
}

impl AsFd for CheckConnects {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

fn target(call: &Call, addresses: &[Address]) -> Option<usize> {
    let caller = Caller(call.thread);
    let name = caller.socket_name(call.args[1], call.args[2]).ok()??;
    let protocol = inspect::socket_protocol(call.thread, call.args[0] as RawFd)?;
    addresses.iter().position(|own| match (&name, own) {
        (&SocketName::Inet(asked), &Address::Tcp(own)) => {
            protocol == Protocol::Tcp && reaches(asked, own)
        }
        (SocketName::Unix(asked), Address::Unix(own)) => caller.means(libc::AT_FDCWD, asked, own),
        (SocketName::Inet(_) | SocketName::Unix(_), _) => false,
    })
}

fn reaches(asked: SocketAddr, own: SocketAddr) -> bool {
    let ip = asked.ip().to_canonical();
    let is_covered = own.ip().is_unspecified() && (own.is_ipv6() || ip.is_ipv4());
    // Only an address of this machine can be bound.
    let is_here = || std::net::UdpSocket::bind((ip, 0)).is_ok();
    asked.port() == own.port() && (ip == own.ip() || is_covered && is_here())
}

/// A program that zso cannot look at may be so too.
fn is_privileged(call: &Call) -> bool {
    let caller = Caller(call.thread);
    let Some(program) = caller.path(call.args[0]) else {
        return true;
    };
    let program = caller.resolve(libc::AT_FDCWD, &program);
    let sets_id = |file: fs::Metadata| file.permissions().mode() & 0o6000 != 0;
    fs::metadata(&program).is_ok_and(sets_id)
        || xattr::get_deref(&program, "security.capability").is_ok_and(|it| it.is_some())
}
