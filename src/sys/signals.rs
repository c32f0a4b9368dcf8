//! Real-time signals, read in batches. nix has no names for them, and reads one at a time.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// `si_code` of a signal that reports input.
const POLL_IN: i32 = 1;

pub fn arrival_signal() -> c_int {
    libc::SIGRTMIN() + 1
}

pub enum IoSignal {
    /// Something arrived on this descriptor.
    Arrival(RawFd),
    /// The kernel's queue of signals was full, and an unknown number was dropped.
    Overflow,
}

pub struct IoSignals(SignalFd);

impl IoSignals {
    /// Blocks the signals in this thread and in those that it starts later.
    pub fn open() -> io::Result<IoSignals> {
        let mut set = *SigSet::from(Signal::SIGIO).as_ref();
        // SAFETY: the set is initialised, and the signal valid.
        let set = unsafe {
            libc::sigaddset(&mut set, arrival_signal());
            SigSet::from_sigset_t_unchecked(set)
        };
        set.thread_block()?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(IoSignals(SignalFd::with_flags(&set, flags)?))
    }

    /// Reads the signals that are pending.
    pub fn read(&self, mut each: impl FnMut(IoSignal)) {
        let mut batch = [MaybeUninit::<libc::signalfd_siginfo>::uninit(); 64];
        loop {
            // SAFETY: the kernel writes at most the size of the batch.
            let read = unsafe {
                libc::read(
                    self.0.as_raw_fd(),
                    batch.as_mut_ptr().cast(),
                    size_of_val(&batch),
                )
            };
            let count = usize::try_from(read).unwrap_or(0) / size_of_val(&batch[0]);
            for info in &batch[..count] {
                // SAFETY: the kernel has written this entry.
                let info = unsafe { info.assume_init_ref() };
                if info.ssi_signo == libc::SIGIO as u32 {
                    each(IoSignal::Overflow);
                } else if info.ssi_code == POLL_IN {
                    each(IoSignal::Arrival(info.ssi_fd));
                }
            }
            if count < batch.len() {
                return;
            }
        }
    }
}

impl AsFd for IoSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
