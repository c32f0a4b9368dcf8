//! Real-time signals, read in batches. nix has no names for them, and reads one at a time.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// `si_code` of a signal that reports input.
const POLL_IN: i32 = 1;
/// `si_code` of a signal that reports a change in a folder.
const POLL_MSG: i32 = 3;
const DN_DELETE: c_int = 8;
const DN_MULTISHOT: c_int = 1 << 31;

pub fn arrival_signal() -> c_int {
    libc::SIGRTMIN() + 1
}

/// Raises a signal whenever a name leaves the folder. inotify would tell more, but closing it
/// takes over 10 ms, and each user may have only a few. Closing a duplicate of `folder` ends it.
pub fn signal_deletions(folder: BorrowedFd<'_>) -> io::Result<()> {
    super::socket::route_signal(folder, arrival_signal())?;
    // SAFETY: the command takes an integer.
    Errno::result(unsafe {
        libc::fcntl(folder.as_raw_fd(), libc::F_NOTIFY, DN_DELETE | DN_MULTISHOT)
    })?;
    Ok(())
}

/// For before an exec: the next program would take the pending ones for its own descriptors', or
/// die of them. They are queued again once it has blocked them.
pub fn discard_io_signals() {
    for signal in [arrival_signal(), libc::SIGIO] {
        // SAFETY: it installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

pub enum IoSignal {
    /// See [`signal_deletions`].
    Deletion,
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
                } else if info.ssi_code == POLL_MSG {
                    each(IoSignal::Deletion);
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
