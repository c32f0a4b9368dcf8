//! A seccomp filter that sends chosen system calls to zso, and the descriptor they arrive on.

use std::ffi::c_long;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data,
    sock_filter,
};
use nix::poll::PollFlags;
use nix::unistd::Pid;
use syscalls::{Errno, Sysno, syscall};

use super::socket::{instruction, poll_now};

const AUDIT_ARCH_64BIT: u32 = 0x8000_0000;

/// The system calls that can be sent to zso.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syscall {
    Bind,
    Connect,
    /// Only with a backlog below `SHORT_BACKLOG`.
    ShortListen,
    Listen,
    Unlink,
    /// Only for a file.
    UnlinkAt,
    Execve,
}

/// Most servers that choose a backlog choose at least this.
const SHORT_BACKLOG: u32 = 511;

/// A call's number in zso's own architecture, and in the 32-bit one that the same kernel runs.
type Numbers = (Option<c_long>, Option<u32>);

impl Syscall {
    const ALL: [Syscall; 6] = [
        Syscall::Bind,
        Syscall::Connect,
        Syscall::Listen,
        Syscall::Unlink,
        Syscall::UnlinkAt,
        Syscall::Execve,
    ];

    fn numbers(self) -> Numbers {
        let (native, x86, arm) = match self {
            Syscall::Bind => (Some(libc::SYS_bind), 361, 282),
            Syscall::Connect => (Some(libc::SYS_connect), 362, 283),
            Syscall::Listen | Syscall::ShortListen => (Some(libc::SYS_listen), 363, 284),
            #[cfg(any(target_arch = "x86_64", target_arch = "x86", target_arch = "arm"))]
            Syscall::Unlink => (Some(libc::SYS_unlink), 10, 10),
            #[cfg(not(any(target_arch = "x86_64", target_arch = "x86", target_arch = "arm")))]
            Syscall::Unlink => (None, 10, 10),
            Syscall::UnlinkAt => (Some(libc::SYS_unlinkat), 301, 328),
            Syscall::Execve => (Some(libc::SYS_execve), 11, 11),
        };
        let compat = (cfg!(target_arch = "x86_64").then_some(x86))
            .or(cfg!(target_arch = "aarch64").then_some(arm));
        (native, compat)
    }

    /// The first argument by which 32-bit x86 asks `socketcall` for it.
    fn socketcall(self) -> Option<u32> {
        match self {
            Syscall::Bind => Some(2),
            Syscall::Connect => Some(3),
            Syscall::Listen | Syscall::ShortListen => Some(4),
            Syscall::Unlink | Syscall::UnlinkAt | Syscall::Execve => None,
        }
    }

    /// What the filter does once it has recognised the call.
    fn verdict(self) -> Vec<sock_filter> {
        let unless = |argument, test, k| {
            let check = [load_argument(argument), jump(test, k, 0, 1)];
            [check, [ALLOW, NOTIFY].map(give)].concat()
        };
        match self {
            Syscall::ShortListen => unless(1, BPF_JGE, SHORT_BACKLOG),
            Syscall::UnlinkAt => unless(2, BPF_JSET, libc::AT_REMOVEDIR as u32),
            _ => vec![give(NOTIFY)],
        }
    }
}

const SOCKETCALL: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(102)
} else {
    None
};
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;

fn give(action: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, action)
}

fn jump(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        jt,
        jf,
        ..instruction(BPF_JMP | test | BPF_K, k)
    }
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32)
}

/// Its low half.
fn load_argument(index: usize) -> sock_filter {
    let half = if cfg!(target_endian = "big") { 4 } else { 0 };
    load(offset_of!(seccomp_data, args) + index * size_of::<u64>() + half)
}

/// Runs the code of the case that has the loaded value, and allows the call if none has.
fn switch(
    value: sock_filter,
    cases: impl Iterator<Item = (u32, Vec<sock_filter>)>,
) -> Vec<sock_filter> {
    let mut code = vec![value];
    for (k, case) in cases {
        code.push(jump(BPF_JEQ, k, 0, case.len() as u8));
        code.extend(case);
    }
    code.push(give(ALLOW));
    code
}

#[derive(Clone)]
pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// Every other call goes through. The filter is no sandbox.
    pub fn notifying(calls: &[Syscall]) -> Filter {
        let number = load(offset_of!(seccomp_data, nr));
        let native = (calls.iter()).filter_map(|it| Some((it.numbers().0? as u32, it.verdict())));
        let compat = (calls.iter()).filter_map(|it| Some((it.numbers().1?, it.verdict())));
        let packed = (calls.iter()).filter_map(|it| Some((it.socketcall()?, vec![give(NOTIFY)])));
        let socketcall = SOCKETCALL.map(|it| (it, switch(load_argument(0), packed)));
        let (mut wide, mut narrow) = (
            switch(number, native),
            switch(number, compat.chain(socketcall)),
        );
        if usize::BITS == 32 {
            std::mem::swap(&mut wide, &mut narrow);
        }
        let width = vec![
            load(offset_of!(seccomp_data, arch)),
            jump(BPF_JSET, AUDIT_ARCH_64BIT, 0, wide.len() as u8),
        ];
        Filter([width, wide, narrow].concat())
    }

    /// The same, but `RLIMIT_LOCKS` cannot be reset under it.
    pub fn keeping_locks_limit(self) -> Filter {
        Filter([super::locks_limit::guard(), self.0].concat())
    }

    pub fn allowing_all() -> Filter {
        Filter(vec![give(ALLOW)])
    }

    /// Loads it into the calling thread, for good, to see whether that is possible.
    pub fn try_load(&self) -> io::Result<()> {
        let notifier = self.load().map_err(super::process::os_error)?;
        Ok(nix::unistd::close(notifier)?)
    }

    /// Loads a filter that sends nothing to zso, if that leaves setuid programs working.
    pub(super) fn load_if_privileged(&self) -> bool {
        let program = libc::sock_fprog {
            len: self.0.len() as u16,
            filter: self.0.as_ptr().cast_mut(),
        };
        let (mode, flags) = (
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        );
        // SAFETY: `program` points to its instructions.
        unsafe { syscall!(Sysno::seccomp, mode, flags, &raw const program) }.is_ok()
    }

    /// Loads the filter into this process with raw system calls alone.
    pub(super) fn load(&self) -> Result<RawFd, Errno> {
        let program = libc::sock_fprog {
            len: self.0.len() as u16,
            filter: self.0.as_ptr().cast_mut(),
        };
        let base = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let mut flags = base | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let mut privileged = true;
        loop {
            let mode = libc::SECCOMP_SET_MODE_FILTER;
            // SAFETY: `program` points to its instructions.
            match unsafe { syscall!(Sysno::seccomp, mode, flags, &raw const program) } {
                // Before Linux 5.19.
                Err(Errno::EINVAL) if flags != base => flags = base,
                Err(Errno::EACCES) if privileged => {
                    privileged = false;
                    // SAFETY: it takes no pointer.
                    unsafe { syscall!(Sysno::prctl, libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }?;
                }
                result => return result.map(|fd| fd as RawFd),
            }
        }
    }
}

/// A system call that waits for zso's answer.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    id: u64,
    pub thread: Pid,
    /// Never `ShortListen`.
    pub syscall: Syscall,
    pub args: [u64; 3],
    /// For a `socketcall`, where the caller has the real arguments, as 32-bit words.
    pub packed_args: Option<u64>,
}

impl Call {
    fn of(notice: &libc::seccomp_notif) -> Call {
        let seccomp_data { nr, arch, args, .. } = notice.data;
        let is_compat = usize::BITS == 64 && arch & AUDIT_ARCH_64BIT == 0;
        let is_packed = is_compat && Some(nr as u32) == SOCKETCALL;
        let is_it = |syscall: &Syscall| match syscall.numbers() {
            _ if is_packed => syscall.socketcall() == Some(args[0] as u32),
            (_, compat) if is_compat => compat == Some(nr as u32),
            (native, _) => native == Some(nr.into()),
        };
        Call {
            id: notice.id,
            thread: Pid::from_raw(notice.pid as i32),
            syscall: (Syscall::ALL.into_iter().find(is_it)).expect("the filter sends no other"),
            args: [args[0], args[1], args[2]],
            packed_args: is_packed.then_some(args[1]),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// The kernel makes the call.
    Proceed,
    /// The call returns 0 and has no effect.
    Succeed,
    /// The call fails with this errno and has no effect.
    Fail(i32),
}

pub struct Calls(pub OwnedFd);

impl Calls {
    pub fn new(notifier: OwnedFd) -> Calls {
        // From Linux 6.6, the caller and zso can take turns on one core, which is quicker.
        const SYNC_WAKE_UP: usize = 1;
        // SAFETY: the request takes an integer.
        unsafe {
            libc::ioctl(
                notifier.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        Calls(notifier)
    }

    /// The next call that waits, if any.
    pub fn next(&self) -> Option<Call> {
        // The ioctl ignores `O_NONBLOCK`. After a poll it returns at once, with `ENOENT` if
        // the caller has gone meanwhile.
        while poll_now(self.0.as_fd(), PollFlags::POLLIN).contains(PollFlags::POLLIN) {
            // SAFETY: it is plain integers, and the kernel wants them zero.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            match self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) {
                Ok(()) => return Some(Call::of(&call)),
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {}
                Err(_) => break,
            }
        }
        None
    }

    /// Whether the caller still waits, so that what /proc said was about it and not about a
    /// later owner of its pid.
    pub fn is_waiting(&self, call: &Call) -> bool {
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id })
            .is_ok()
    }

    /// Puts `source` in place of the caller's descriptor `target`.
    pub fn replace(
        &self,
        call: &Call,
        target: RawFd,
        source: BorrowedFd<'_>,
        close_on_exec: bool,
    ) -> io::Result<()> {
        let mut request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: source.as_raw_fd() as u32,
            newfd: target as u32,
            newfd_flags: if close_on_exec {
                libc::O_CLOEXEC as u32
            } else {
                0
            },
        };
        self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request)
    }

    /// A caller that has gone needs no answer, so this cannot fail.
    pub fn answer(&self, call: &Call, answer: Answer) {
        let (flags, error) = match answer {
            Answer::Proceed => (libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32, 0),
            Answer::Succeed => (0, 0),
            Answer::Fail(errno) => (0, -errno),
        };
        let mut response = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error,
            flags,
        };
        let _ = self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response);
    }

    fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        loop {
            // SAFETY: each caller in this file passes the type that its request names.
            let result = unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) };
            match nix::errno::Errno::result(result) {
                Err(nix::errno::Errno::EINTR) => {}
                result => return Ok(result.map(drop)?),
            }
        }
    }
}
