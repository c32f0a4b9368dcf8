//! Notices when a `busy` or `health` command connects to its own app, and gives it a connection
//! that zso has made. That one is not counted as a client, and it reaches the instance in
//! question wherever clients are steered.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;

use nix::unistd::geteuid;
use socket2::Socket;

use super::caller::{Caller, connect_target, next_call};
use super::descriptors::Descriptors;
use crate::config::Address;
use crate::sys::seccomp::{Answer, Call, Calls, Filter, Syscall};

pub struct CheckConnects(Calls);

/// The command runs a setuid program, which the filter would leave without its privileges.
pub struct NeedsPrivileges;

impl CheckConnects {
    pub fn filter() -> Filter {
        match geteuid().is_root() {
            true => Filter::notifying(&[Syscall::Connect]),
            false => Filter::notifying(&[Syscall::Connect, Syscall::Execve]),
        }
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
        while let Some(call) = next_call(&self.0) {
            // It waits until it is killed, so the program never runs.
            if call.syscall == Syscall::Execve && is_privileged(&call) {
                return Err(NeedsPrivileges);
            }
            let index =
                (call.syscall == Syscall::Connect).then(|| connect_target(&call, addresses.iter()));
            let replaced = index.flatten().map(|index| {
                let (fd, socket) = (call.args[0] as RawFd, dial(index)?);
                Descriptors::read(&self.0, &call, fd).replace(fd, socket.as_fd(), None)
            });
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
