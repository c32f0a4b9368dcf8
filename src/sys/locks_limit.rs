//! Keeps a process's `RLIMIT_LOCKS`, by which zso knows whose it is, from being reset.
//!
//! `su`, `runuser` and `sudo` reset every limit through pam_limits. The kernel does not enforce
//! this one, so a seccomp filter can report success and change nothing.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter,
};
use syscalls::{Errno, Sysno, syscall};

use super::socket::instruction;

/// A fifth argument, which the kernel ignores. With it, a zso that is itself an app of zso can
/// still tag its own apps.
const OVERRIDE: u32 = 0x7a73_6f21;
const AUDIT_ARCH_64BIT: u32 = 0x8000_0000;

/// Sets the soft and hard limit with a raw system call alone, under the guard too.
pub(super) fn set(limit: &[u64; 2]) -> Result<usize, Errno> {
    let locks = libc::RLIMIT_LOCKS;
    // SAFETY: the kernel reads two integers.
    unsafe { syscall!(Sysno::prlimit64, 0, locks, limit.as_ptr(), 0, OVERRIDE) }
}

/// The start of a filter. Every call that does not just set the limit goes on to what follows.
pub(super) fn guard() -> Vec<sock_filter> {
    const LENGTH: u8 = 16;
    let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    let low = usize::from(cfg!(target_endian = "big"));
    let half =
        |argument: usize, half| load(offset_of!(seccomp_data, args) + 8 * argument + 4 * half);
    // Jumps are given by the positions of the instruction and its two targets.
    let jump = |at: u8, test, k, yes: u8, no: u8| sock_filter {
        jt: yes - at - 1,
        jf: no - at - 1,
        ..instruction(BPF_JMP | test | BPF_K, k)
    };
    let (wide, narrow) = match usize::BITS {
        64 => (2, LENGTH),
        _ => (LENGTH, 2),
    };
    let locks = libc::RLIMIT_LOCKS as u64 as u32;
    let program: [_; LENGTH as usize] = [
        load(offset_of!(seccomp_data, arch)),
        jump(1, BPF_JSET, AUDIT_ARCH_64BIT, wide, narrow),
        load(offset_of!(seccomp_data, nr)),
        jump(3, BPF_JEQ, Sysno::setrlimit as u32, 4, 6),
        half(0, low),
        jump(5, BPF_JEQ, locks, 15, LENGTH),
        jump(6, BPF_JEQ, Sysno::prlimit64 as u32, 7, LENGTH),
        half(1, low),
        jump(8, BPF_JEQ, locks, 9, LENGTH),
        half(4, low),
        jump(10, BPF_JEQ, OVERRIDE, LENGTH, 11),
        // A call that reads the old limit needs the kernel's answer.
        half(3, 0),
        jump(12, BPF_JEQ, 0, 13, LENGTH),
        half(3, 1),
        jump(14, BPF_JEQ, 0, 15, LENGTH),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO),
    ];
    program.into()
}
