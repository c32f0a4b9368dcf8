//! The `ptrace` requests that zso makes. None of them waits for the thread.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    path = "unsupported.rs"
)]
pub mod arch;

use std::ffi::c_int;
use std::io;

use nix::unistd::Pid;
use syscalls::{Sysno, syscall};

use super::process::os_error;

// The C libraries disagree on the type of these, and on which of them they have.
const CONT: usize = 7;
const DETACH: usize = 17;
const SYSCALL: usize = 24;
const SETOPTIONS: usize = 0x4200;
const GETSIGINFO: usize = 0x4202;
const GETREGSET: usize = 0x4204;
const SETREGSET: usize = 0x4205;
const SEIZE: usize = 0x4206;
const INTERRUPT: usize = 0x4207;
const GETSIGMASK: usize = 0x420a;
const SETSIGMASK: usize = 0x420b;
const GET_SYSCALL_INFO: usize = 0x420e;
const GET_RSEQ_CONFIGURATION: usize = 0x420f;
const EVENT_STOP: c_int = 128;
const SYSCALL_INFO_EXIT: u8 = 2;

pub const IS_SUPPORTED: bool =
    arch::REGISTER_COUNT > 0 && cfg!(all(target_pointer_width = "64", target_endian = "little"));
/// `NT_PRSTATUS`
pub const GENERAL_SET: c_int = 1;

/// Why a thread stands still.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// It was interrupted, or its process was stopped or continued.
    Interrupted,
    /// It is about to get this signal, which is lost unless it is passed on.
    Signal(c_int),
    CallEntry,
    /// With the result, or a negated errno.
    CallExit(i64),
}

impl Stop {
    fn signal(self) -> usize {
        match self {
            Stop::Signal(signal) => signal as usize,
            Stop::Interrupted | Stop::CallEntry | Stop::CallExit(_) => 0,
        }
    }
}

/// A traced thread. It obeys only the thread of zso that seized it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tracee(pub Pid);

impl Tracee {
    pub fn seize(self) -> io::Result<()> {
        self.command(SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)
    }

    /// Has the kernel kill its process if the tracer ends before it has detached.
    pub fn kill_on_exit(self) -> io::Result<()> {
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL;
        self.command(SETOPTIONS, options as usize)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.command(INTERRUPT, 0)
    }

    pub fn resume(self, from: Stop) -> io::Result<()> {
        self.command(CONT, from.signal())
    }

    /// Resumes it until it enters or leaves a system call.
    pub fn step(self, from: Stop) -> io::Result<()> {
        self.command(SYSCALL, from.signal())
    }

    pub fn detach(self, from: Stop) -> io::Result<()> {
        self.command(DETACH, from.signal())
    }

    /// `None` while it runs, and once it has ended.
    pub fn stop(self) -> Option<Stop> {
        // SAFETY: it is plain integers, and what the request writes.
        let signal = unsafe {
            let mut signal: libc::siginfo_t = std::mem::zeroed();
            self.request(GETSIGINFO, 0, &raw mut signal).ok()?;
            signal
        };
        if signal.si_code >> 8 == EVENT_STOP {
            return Some(Stop::Interrupted);
        }
        if (signal.si_signo, signal.si_code) != (libc::SIGTRAP, libc::SIGTRAP | 0x80) {
            return Some(Stop::Signal(signal.si_signo));
        }
        let [kind, _, _, result] = self.read(GET_SYSCALL_INFO).ok()?;
        Some(match kind.to_ne_bytes()[0] {
            SYSCALL_INFO_EXIT => Stop::CallExit(result as i64),
            _ => Stop::CallEntry,
        })
    }

    pub fn registers(self, set: c_int) -> io::Result<Vec<u64>> {
        // The widest vector registers take 9 kB.
        let mut words = vec![0; 2048];
        let length = self.transfer(GETREGSET, set, &mut words)?;
        Ok(words[..length].to_vec())
    }

    pub fn set_registers(self, set: c_int, words: &[u64]) -> io::Result<()> {
        self.transfer(SETREGSET, set, &mut words.to_vec()).map(drop)
    }

    pub fn signal_mask(self) -> io::Result<u64> {
        self.read(GETSIGMASK).map(|[mask]| mask)
    }

    pub fn set_signal_mask(self, mut mask: u64) -> io::Result<()> {
        // SAFETY: the request reads as many bytes as it is told.
        unsafe { self.request(SETSIGMASK, size_of_val(&mask), &raw mut mask) }
    }

    /// The address of its `struct rseq`, if it has one. Linux tells from 5.13.
    pub fn rseq_area(self) -> Option<u64> {
        let [address] = self.read(GET_RSEQ_CONFIGURATION).ok()?;
        (address != 0).then_some(address)
    }

    fn command(self, request: usize, data: usize) -> io::Result<()> {
        // SAFETY: each caller's request takes an integer.
        unsafe { self.request(request, 0, std::ptr::without_provenance_mut::<u8>(data)) }
    }

    fn read<const N: usize>(self, request: usize) -> io::Result<[u64; N]> {
        let mut words = [0; N];
        // SAFETY: each caller's request writes at most as many bytes as it is told.
        unsafe { self.request(request, size_of_val(&words), &raw mut words) }?;
        Ok(words)
    }

    /// Returns how many words the register set has.
    fn transfer(self, request: usize, set: c_int, words: &mut [u64]) -> io::Result<usize> {
        let mut part = libc::iovec {
            iov_base: words.as_mut_ptr().cast(),
            iov_len: size_of_val(words),
        };
        // SAFETY: both requests take an `iovec`, and stay within it.
        unsafe { self.request(request, set as usize, &raw mut part) }?;
        Ok(part.iov_len / size_of::<u64>())
    }

    /// # Safety
    /// `data` is what the request expects.
    unsafe fn request<T>(self, request: usize, address: usize, data: *mut T) -> io::Result<()> {
        // SAFETY: the caller vouches for `data`, and no request here follows `address`.
        let result = unsafe { syscall!(Sysno::ptrace, request, self.0.as_raw(), address, data) };
        result.map(drop).map_err(os_error)
    }
}
