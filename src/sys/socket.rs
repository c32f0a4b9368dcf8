//! Socket options and descriptor flags that nix lacks.

use std::ffi::{OsStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use libc::sock_filter;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::UnixCredentials;

const F_SETSIG: c_int = 10;

/// A classic BPF instruction that does not jump.
pub fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

/// What `poll` says of the descriptor within `timeout`.
pub fn poll_for(fd: BorrowedFd<'_>, interest: PollFlags, timeout: PollTimeout) -> PollFlags {
    let mut fds = [PollFd::new(fd, interest)];
    while poll(&mut fds, timeout) == Err(Errno::EINTR) {}
    fds[0].revents().unwrap_or(PollFlags::empty())
}

pub fn poll_now(fd: BorrowedFd<'_>, interest: PollFlags) -> PollFlags {
    poll_for(fd, interest, PollTimeout::ZERO)
}

/// Whether the socket was shut down for reading.
pub fn is_shut(fd: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events: libc::POLLRDHUP,
        revents: 0,
    };
    // SAFETY: it is one valid entry.
    unsafe { libc::poll(&mut entry, 1, 0) };
    entry.revents & (libc::POLLRDHUP | libc::POLLHUP) != 0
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

/// Sets or clears `O_ASYNC`. Unlike `F_SETFL`, this cannot undo a change that an app makes to the
/// other flags at the same moment.
pub fn set_signals(socket: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    // SAFETY: the request reads one integer.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIOASYNC, &c_int::from(on)) })?;
    Ok(())
}

/// Sets or clears `O_NONBLOCK` and leaves the other flags alone.
pub fn set_nonblocking(fd: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    // SAFETY: the request reads one integer.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &c_int::from(on)) })?;
    Ok(())
}

/// The first `N` words of an option, and `unset` where it has fewer.
fn words<const N: usize>(
    socket: BorrowedFd<'_>,
    level: c_int,
    option: c_int,
    unset: u32,
) -> io::Result<[u32; N]> {
    let mut words = [unset; N];
    let mut length = size_of_val(&words) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are valid words.
    Errno::result(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            words.as_mut_ptr().cast(),
            &mut length,
        )
    })?;
    Ok(words)
}

/// # Safety
/// `T` is the option's type, and any pointer in `value` is valid.
unsafe fn set_option<T>(socket: BorrowedFd<'_>, option: c_int, value: &T) -> io::Result<()> {
    let (value, length) = (
        std::ptr::from_ref(value).cast(),
        size_of::<T>() as libc::socklen_t,
    );
    // SAFETY: the kernel reads `length` bytes, and what the caller vouches for.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, value, length)
    })?;
    Ok(())
}

/// How many connections wait in a TCP listener's queue, and how many may.
pub fn accept_queue(listener: BorrowedFd<'_>) -> io::Result<(u32, u32)> {
    // `tcpi_unacked` and `tcpi_sacked` mean these for a listener.
    let [.., length, backlog] = words::<8>(listener, libc::SOL_TCP, libc::TCP_INFO, 0)?;
    Ok((length, backlog))
}

/// The memory that the socket's unread datagrams take.
pub fn receive_memory(socket: BorrowedFd<'_>) -> io::Result<u32> {
    words(socket, libc::SOL_SOCKET, libc::SO_MEMINFO, 0).map(|[bytes]| bytes)
}

/// The nanoseconds of the time at which the datagram arrived that was last read, or 0.
pub fn last_read_stamp(socket: BorrowedFd<'_>) -> u32 {
    const SIOCGSTAMPNS_OLD: libc::Ioctl = 0x8907;
    let mut time: [libc::c_long; 2] = [0; 2];
    // SAFETY: the request writes two longs, or nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMPNS_OLD, time.as_mut_ptr()) };
    time[1] as u32
}

#[derive(Clone, Copy)]
pub enum Program {
    /// Picks the member of the socket's `SO_REUSEPORT` group that gets a new client.
    Steering,
    /// Says how much of each packet to keep.
    Filter,
}

pub fn attach(socket: BorrowedFd<'_>, kind: Program, program: &[sock_filter]) -> io::Result<()> {
    let option = match kind {
        Program::Steering => libc::SO_ATTACH_REUSEPORT_CBPF,
        Program::Filter => libc::SO_ATTACH_FILTER,
    };
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: both options take a program, which the kernel copies.
    unsafe { set_option(socket, option, &program) }
}

/// Ties the socket to an interface that does not exist, for good. New clients are refused,
/// while its queue and the handshakes in flight stay as they are.
pub fn make_unreachable(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the option takes an integer.
    unsafe { set_option(socket, libc::SO_BINDTOIFINDEX, &c_int::MAX) }
}

/// The number by which /proc and `sock_diag` know the socket.
pub fn inode(socket: BorrowedFd<'_>) -> u64 {
    nix::sys::stat::fstat(socket).map_or(0, |stat| stat.st_ino)
}

/// A path to `name` in `dir` that fits `sun_path`'s 108 bytes however deep `dir` lies.
/// It holds in this process, while `dir` is open.
pub fn short_path(dir: BorrowedFd<'_>, name: &OsStr) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name)
}

/// The supplementary groups of a Unix socket's peer, if it has no more than most users.
pub fn peer_groups(socket: BorrowedFd<'_>) -> Vec<nix::unistd::Gid> {
    const UNSET: u32 = u32::MAX;
    let groups = words::<256>(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, UNSET)
        .into_iter()
        .flatten();
    groups
        .take_while(|&gid| gid != UNSET)
        .map(nix::unistd::Gid::from_raw)
        .collect()
}

/// The next datagram's whole length, and its sender, on a socket with `SO_PASSCRED`.
///
/// There is room for the credentials alone, so the kernel drops any descriptors. nix shows no
/// part of a message that was cut like that.
pub fn receive_with_sender(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
) -> io::Result<(usize, Option<UnixCredentials>)> {
    #[repr(C)]
    struct Control(libc::cmsghdr, libc::ucred);
    let mut part = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    // SAFETY: both are integers and pointers, for which zero is valid.
    let (mut control, mut message): (Control, libc::msghdr) = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Control>() as _;
    // SAFETY: the kernel writes no more to `buffer` and `control` than their lengths.
    let length =
        Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_TRUNC) })?;
    let Control(header, sender) = control;
    let is_sender =
        (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_CREDENTIALS);
    Ok((length as usize, is_sender.then(|| sender.into())))
}
