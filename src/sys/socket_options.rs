//! Copies to one listener the options that an app may have set on another.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::*;

const SO_BUF_LOCK: c_int = 72;
const UDP_SEGMENT: c_int = 103;
const UDP_GRO: c_int = 104;

/// By level. Those by which zso binds, steers and filters are left out.
#[rustfmt::skip]
const OPTIONS: &[(c_int, &[c_int])] = &[
    (IPPROTO_IP, &[
        IP_TOS, IP_TTL, IP_MTU_DISCOVER, IP_PKTINFO, IP_RECVERR, IP_RECVTOS, IP_RECVTTL,
        IP_RECVORIGDSTADDR, IP_MULTICAST_TTL, IP_MULTICAST_LOOP,
    ]),
    (IPPROTO_IPV6, &[
        IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_MTU_DISCOVER, IPV6_DONTFRAG, IPV6_RECVPKTINFO,
        IPV6_RECVERR, IPV6_RECVTCLASS, IPV6_RECVHOPLIMIT, IPV6_RECVORIGDSTADDR,
    ]),
    (IPPROTO_TCP, &[
        TCP_NODELAY, TCP_CORK, TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_KEEPIDLE, TCP_KEEPINTVL,
        TCP_KEEPCNT, TCP_USER_TIMEOUT, TCP_NOTSENT_LOWAT, TCP_CONGESTION,
    ]),
    (IPPROTO_UDP, &[UDP_SEGMENT, UDP_GRO]),
    // `IP_TOS` changes the priority, and a buffer's size sets the lock that ends autotuning.
    (SOL_SOCKET, &[
        SO_KEEPALIVE, SO_LINGER, SO_RCVTIMEO, SO_SNDTIMEO, SO_RCVLOWAT, SO_OOBINLINE,
        SO_BROADCAST, SO_PASSCRED, SO_PASSSEC, SO_TIMESTAMP, SO_TIMESTAMPNS, SO_RXQ_OVFL,
        SO_MARK, SO_PRIORITY, SO_RCVBUF, SO_SNDBUF, SO_BUF_LOCK,
    ]),
];

/// Sets only those that differ, so that a default stays a default. A socket refuses the
/// options of other protocols, which is no error.
pub fn copy_options(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    for &(level, names) in OPTIONS {
        for &name in names {
            let Some(value) = get(from, level, name) else {
                continue;
            };
            if get(to, level, name).as_ref() == Some(&value) {
                continue;
            }
            let forced = match (level, name) {
                (SOL_SOCKET, SO_RCVBUF) => SO_RCVBUFFORCE,
                (SOL_SOCKET, SO_SNDBUF) => SO_SNDBUFFORCE,
                _ => {
                    set(to, level, name, &value);
                    continue;
                }
            };
            // The kernel doubles the size that it is given. Only root may exceed its limit.
            let half = [value[0] / 2];
            if !set(to, level, forced, &half) {
                set(to, level, name, &half);
            }
        }
    }
}

fn get(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> Option<Vec<c_int>> {
    let mut value = [0; 4];
    let mut length = size_of_val(&value) as socklen_t;
    let buffer = value.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes.
    let result = unsafe { getsockopt(socket.as_raw_fd(), level, name, buffer, &mut length) };
    (result == 0).then(|| value[..length as usize / size_of::<c_int>()].to_vec())
}

fn set(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &[c_int]) -> bool {
    let length = size_of_val(value) as socklen_t;
    // SAFETY: the kernel reads `length` bytes, and no option in the table holds a pointer.
    unsafe {
        setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            value.as_ptr().cast(),
            length,
        ) == 0
    }
}
