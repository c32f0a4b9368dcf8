//! Socket options and descriptor flags that nix lacks.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::sock_filter;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

const F_SETSIG: c_int = 10;

pub(super) fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

/// What `poll` says of the descriptor at this moment.
pub fn poll_now(fd: BorrowedFd<'_>, interest: PollFlags) -> PollFlags {
    let mut fds = [PollFd::new(fd, interest)];
    while poll(&mut fds, PollTimeout::ZERO) == Err(Errno::EINTR) {}
    fds[0].revents().unwrap_or(PollFlags::empty())
}

/// Whether the socket was shut down for reading.
pub fn is_shut(fd: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events: libc::POLLRDHUP,
        revents: 0,
    };
    // SAFETY: it is one valid entry.
    unsafe { libc::poll(&mut entry, 1, 0) > 0 }
}

/// Has `O_ASYNC` on this socket raise `signal` in this process, with the descriptor in it.
pub fn route_signal(socket: BorrowedFd<'_>, signal: c_int) -> io::Result<()> {
    for (command, value) in [
        (libc::F_SETOWN, std::process::id() as c_int),
        (F_SETSIG, signal),
    ] {
        // SAFETY: both commands take an integer.
        Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), command, value) })?;
    }
    Ok(())
}

/// Turns `O_ASYNC` on. Unlike `F_SETFL`, this cannot undo a change that an app makes to the
/// other flags at the same moment.
pub fn enable_signals(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the request reads one integer.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIOASYNC, &(1 as c_int)) })?;
    Ok(())
}

/// Sets or clears `O_NONBLOCK` and leaves the other flags alone.
pub fn set_nonblocking(fd: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    // SAFETY: the request reads one integer.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &c_int::from(on)) })?;
    Ok(())
}

/// How many connections wait in a TCP listener's queue.
pub fn accept_queue_length(listener: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: it is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let (fd, value) = (listener.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the kernel writes at most `length` bytes.
    Errno::result(unsafe {
        libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, value, &mut length)
    })?;
    Ok(info.tcpi_unacked)
}

/// Sends every new connection of the socket's `SO_REUSEPORT` group to the member at `index`.
pub fn steer_group(member: BorrowedFd<'_>, index: u32) -> io::Result<()> {
    let mut program = [instruction(libc::BPF_RET | libc::BPF_K, index)];
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    Ok(setsockopt(&member, sockopt::AttachReusePortCbpf, &program)?)
}

/// Ties the socket to an interface that does not exist, for good. New clients are refused,
/// while its queue and the handshakes in flight stay as they are.
pub fn make_unreachable(socket: BorrowedFd<'_>) -> io::Result<()> {
    let index = c_int::MAX;
    let (value, length) = (
        (&raw const index).cast(),
        size_of_val(&index) as libc::socklen_t,
    );
    let (fd, option) = (socket.as_raw_fd(), libc::SO_BINDTOIFINDEX);
    // SAFETY: the kernel reads `length` bytes.
    Errno::result(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, value, length) })?;
    Ok(())
}

/// The number by which /proc and `sock_diag` know the socket.
pub fn inode(socket: BorrowedFd<'_>) -> u64 {
    nix::sys::stat::fstat(socket).map_or(0, |stat| stat.st_ino)
}

/// A path to `name` in `dir` that fits `sun_path`'s 108 bytes however deep `dir` lies.
/// It holds in this process, while `dir` is open.
pub fn short_path(dir: BorrowedFd<'_>, name: &std::ffi::OsStr) -> std::path::PathBuf {
    std::path::Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name)
}
