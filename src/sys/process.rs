//! Reaping children, and reaching into their descriptors.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;
use syscalls::{Sysno, syscall};

/// Reaps one child that has exited. nix's `waitpid` would lose one that a real-time signal killed.
///
/// While zso traces a thread, its end is reported here too, and so are its stops, which are
/// skipped.
pub fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    loop {
        // SAFETY: the kernel writes one integer.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        if pid <= 0 || !libc::WIFSTOPPED(status) {
            return (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)));
        }
    }
}

pub fn signal_main_thread(process: Pid, signal: Signal) -> io::Result<()> {
    let pid = process.as_raw();
    // SAFETY: it takes no pointer.
    let sent = unsafe { syscall!(Sysno::tgkill, pid, pid, signal as i32) };
    sent.map(drop).map_err(os_error)
}

/// A copy of another process's descriptor.
pub fn copy_descriptor(process: Pid, fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: neither call takes a pointer, and each returns a new descriptor.
    unsafe {
        let pidfd = OwnedFd::from_raw_fd(
            syscall!(Sysno::pidfd_open, process.as_raw(), 0).map_err(os_error)? as RawFd,
        );
        let copy = syscall!(Sysno::pidfd_getfd, pidfd.as_raw_fd(), fd, 0).map_err(os_error)?;
        Ok(OwnedFd::from_raw_fd(copy as RawFd))
    }
}

/// The descriptor that waits on a Unix socket, with one byte.
pub fn receive_descriptor(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (mut byte, mut control) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    match message.cmsgs()?.next() {
        // SAFETY: the kernel has just made it, and nothing else owns it.
        Some(ControlMessageOwned::ScmRights(fds)) => Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) }),
        _ => Err(Errno::ENOMSG.into()),
    }
}

pub fn has_close_range() -> io::Result<()> {
    // SAFETY: no descriptor has this number.
    let closed = unsafe { syscall!(Sysno::close_range, u32::MAX, u32::MAX, 0) };
    closed.map(drop).map_err(os_error)
}

pub(super) fn os_error(errno: syscalls::Errno) -> io::Error {
    io::Error::from_raw_os_error(errno.into_raw())
}

/// Adds `file` to another process's `epoll` as if that process had added it as descriptor `number`.
pub fn register_as(
    epoll: BorrowedFd<'_>,
    file: BorrowedFd<'_>,
    number: RawFd,
    event: libc::epoll_event,
) -> io::Result<()> {
    control_as(epoll, libc::EPOLL_CTL_ADD, file, number, event)
}

/// Removes from another process's `epoll` the `file` that it added as descriptor `number`.
pub fn unregister_as(epoll: BorrowedFd<'_>, file: BorrowedFd<'_>, number: RawFd) -> io::Result<()> {
    let event = libc::epoll_event { events: 0, u64: 0 };
    control_as(epoll, libc::EPOLL_CTL_DEL, file, number, event)
}

/// The kernel keys a registration by file and number, and takes the number from the caller's
/// table. So the call is made by a short-lived thread with a table of its own.
fn control_as(
    epoll: BorrowedFd<'_>,
    operation: libc::c_int,
    file: BorrowedFd<'_>,
    number: RawFd,
    mut event: libc::epoll_event,
) -> io::Result<()> {
    let (epoll, file) = (epoll.as_raw_fd(), file.as_raw_fd());
    // SAFETY: once the table is unshared, descriptors change in this thread alone, which uses no
    // other.
    let control = move || unsafe {
        // A signal handler would write to its pipe by a number that is about to change here.
        SigSet::all().thread_block()?;
        // This closes nothing. Container engines refuse `unshare` itself.
        let unshare = libc::CLOSE_RANGE_UNSHARE;
        Errno::result(libc::syscall(
            libc::SYS_close_range,
            i32::MAX,
            i32::MAX,
            unshare,
        ))?;
        let epoll = Errno::result(libc::fcntl(epoll, libc::F_DUPFD, number + 1))?;
        Errno::result(libc::dup2(file, number))?;
        let result = Errno::result(libc::epoll_ctl(epoll, operation, number, &mut event));
        // The table would outlive `join` by a moment, and keep zso's descriptors open.
        let _ = syscall!(Sysno::close_range, 0, u32::MAX, 0);
        result
    };
    std::thread::Builder::new()
        .spawn(control)?
        .join()
        .expect("it cannot panic")?;
    Ok(())
}

/// Asks for short turns on the CPU. From Linux 6.12 a thread with those gets its turn as soon
/// as it wakes, and no more time than before. Its children do not inherit them.
pub fn prefer_short_turns() {
    const SLICE_NANOS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: it is plain integers, and the kernel reads and writes at most `size` bytes of it.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_known = syscall!(Sysno::sched_getattr, 0, &raw mut attr, size, 0).is_ok();
        // Children would also lose a higher priority or another policy that a user has set.
        if is_known && attr.sched_policy == libc::SCHED_OTHER as u32 && attr.sched_nice >= 0 {
            (attr.sched_runtime, attr.sched_flags) =
                (SLICE_NANOS, libc::SCHED_FLAG_RESET_ON_FORK as u64);
            let _ = syscall!(Sysno::sched_setattr, 0, &raw const attr, 0);
        }
    }
}
