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

#[derive(Clone)]
pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// A 32-bit program on a 64-bit kernel has other calls under these numbers, so those of
    /// another width than zso's go through. The filter is no sandbox.
    ///
    /// `listen` is sent only with a backlog below `short_backlog`.
    pub fn notifying(calls: &[c_long], short_backlog: u32) -> Filter {
        let jump = |test, k, jt, jf| sock_filter {
            jt,
            jf,
            ..instruction(BPF_JMP | test | BPF_K, k)
        };
        let load = |offset: usize| instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32);
        let low_half = if cfg!(target_endian = "big") { 4 } else { 0 };
        let to_allow = calls.len() as u8 + 4;
        let (wide, narrow) = if usize::BITS == 64 {
            (0, to_allow)
        } else {
            (to_allow, 0)
        };
        let mut program = vec![
            load(offset_of!(seccomp_data, arch)),
            jump(BPF_JSET, AUDIT_ARCH_64BIT, wide, narrow),
            load(offset_of!(seccomp_data, nr)),
        ];
        for (index, &call) in calls.iter().enumerate() {
            program.push(jump(
                BPF_JEQ,
                call as u32,
                (calls.len() - index + 3) as u8,
                0,
            ));
        }
        program.extend([
            jump(BPF_JEQ, libc::SYS_listen as u32, 0, 2),
            load(offset_of!(seccomp_data, args) + size_of::<u64>() + low_half),
            jump(BPF_JGE, short_backlog, 0, 1),
            instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW),
            instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF),
        ]);
        Filter(program)
    }

    /// The same, but `RLIMIT_LOCKS` cannot be reset under it.
    pub fn keeping_locks_limit(self) -> Filter {
        Filter([super::locks_limit::guard(), self.0].concat())
    }

    pub fn allowing_all() -> Filter {
        Filter(vec![instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW)])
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
    pub number: c_long,
    pub args: [u64; 6],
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
                Ok(()) => {
                    return Some(Call {
                        id: call.id,
                        thread: Pid::from_raw(call.pid as i32),
                        number: call.data.nr.into(),
                        args: call.data.args,
                    });
                }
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
