//! Has a seized process make system calls, and passes descriptors to and from it.
//!
//! No call may block, nor be one that the adoption filter sends to the loop.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Context, ensure};
use nix::sys::socket::{self, ControlMessage, MsgFlags, UnixAddr, sockopt};
use nix::unistd::{Pid, gettid};
use socket2::{Domain, Socket, Type};
use syscalls::Sysno;

use super::inspect;
use super::seize::{Seized, next_stop, settle};
use crate::sys::process::receive_descriptor;
use crate::sys::ptrace::{GENERAL_SET, Stop, Tracee, arch};

const SCRATCH_SIZE: u64 = 4096;

/// An app's own filter may kill it for a call that it would never make.
pub fn check_filters(thread: Pid, has_adoption_filter: bool) -> anyhow::Result<()> {
    let filters = |thread| inspect::status_number(thread, "Seccomp_filters:").unwrap_or(0);
    let is_strict = inspect::status_number(thread, "Seccomp:") == Some(1);
    ensure!(
        !is_strict && filters(thread) <= filters(gettid()) + u32::from(has_adoption_filter),
        "it has a seccomp filter of its own"
    );
    Ok(())
}

/// Borrows one thread of the process, and puts it back as it was when dropped.
pub struct Injector<'a> {
    process: &'a Seized,
    memory: File,
    /// The address of a system call instruction.
    instruction: u64,
    /// The address of a page for the calls' arguments.
    scratch: Option<u64>,
    /// By register set, the general one first.
    registers: Vec<(c_int, Vec<u64>)>,
    signal_mask: u64,
    /// Where the thread names the restartable sequence that it is in, and what it says there.
    /// The kernel clears that when the thread runs elsewhere, and would not abort the sequence.
    sequence: Option<(u64, [u8; 8])>,
}

impl<'a> Injector<'a> {
    /// Only the first call has a deadline, which finds a process in a frozen cgroup. To give up
    /// on a later one would leave the process half changed.
    pub fn new(process: &'a Seized, deadline: Instant) -> anyhow::Result<Injector<'a>> {
        let thread = process.thread();
        let general = thread.registers(GENERAL_SET)?;
        ensure!(
            general.len() == arch::REGISTER_COUNT,
            "it is a 32-bit program"
        );
        let clobbered = (arch::CLOBBERED_SETS.iter())
            .filter_map(|&set| Some((set, thread.registers(set).ok()?)));
        let memory = (File::options().read(true).write(true))
            .open(format!("/proc/{}/mem", thread.0))
            .context("cannot open its memory")?;
        let sequence = thread.rseq_area().and_then(|area| {
            let (address, mut value) = (area + 8, [0; 8]);
            memory.read_exact_at(&mut value, address).ok()?;
            Some((address, value))
        });
        let mut injector = Injector {
            process,
            instruction: find_instruction(thread, &memory).context("it has no vDSO")?,
            memory,
            scratch: None,
            registers: [(GENERAL_SET, general)]
                .into_iter()
                .chain(clobbered)
                .collect(),
            signal_mask: thread.signal_mask()?,
            sequence,
        };
        thread.set_signal_mask(u64::MAX)?;
        // The kernel would follow it, perhaps into a page that is hibernating.
        if let Some((address, _)) = sequence {
            injector.memory.write_all_at(&[0; 8], address)?;
        }
        let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let args = [0, SCRATCH_SIZE, access, flags, u64::MAX, 0];
        injector.scratch = Some(injector.run(arch::MMAP, &args, Some(deadline))?);
        Ok(injector)
    }

    pub fn call(&self, call: Sysno, args: &[u64]) -> anyhow::Result<u64> {
        (self.run(call.id(), args, None)).with_context(|| format!("{call} failed in it"))
    }

    pub fn close(&self, fd: RawFd) {
        let _ = self.call(Sysno::close, &[fd as u64]);
    }

    fn run(&self, number: i32, args: &[u64], deadline: Option<Instant>) -> io::Result<u64> {
        let thread = self.process.thread();
        let mut registers = self.registers[0].1.clone();
        arch::prepare_call(&mut registers, self.instruction, number as u64, args);
        thread.set_registers(GENERAL_SET, &registers)?;
        // STOP and CONT cannot be blocked, and each adds stops on the way.
        let mut stop = Stop::Interrupted;
        loop {
            thread.step(stop)?;
            stop = next_stop(thread, deadline)?;
            match stop {
                Stop::CallExit(errno @ -4095..0) => {
                    return Err(io::Error::from_raw_os_error(-errno as i32));
                }
                Stop::CallExit(result) => return Ok(result as u64),
                Stop::Interrupted | Stop::Signal(_) | Stop::CallEntry => {}
            }
        }
    }

    fn scratch(&self) -> u64 {
        self.scratch.expect("`new` maps it")
    }

    fn restore(&self) -> io::Result<()> {
        let thread = self.process.thread();
        if thread.stop() != Some(Stop::Interrupted) {
            thread.interrupt()?;
            settle(thread, None)?;
        }
        for (set, words) in &self.registers {
            thread.set_registers(*set, words)?;
        }
        thread.set_signal_mask(self.signal_mask)?;
        (self.sequence).map_or(Ok(()), |(address, value)| {
            self.memory.write_all_at(&value, address)
        })
    }
}

impl Drop for Injector<'_> {
    /// This fails only if the process was killed.
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch {
            let _ = self.call(Sysno::munmap, &[scratch, SCRATCH_SIZE]);
        }
        let _ = self.restore();
    }
}

fn find_instruction(thread: Tracee, memory: &File) -> Option<u64> {
    let (start, mut code) = (inspect::vdso_address(thread.0)?, [0; 8192]);
    let length = memory.read_at(&mut code, start).ok()?;
    Some(start + memchr::memmem::find(&code[..length], arch::INSTRUCTION)? as u64)
}

/// A Unix connection between zso and a seized process, which carries descriptors.
pub struct Channel<'a> {
    pub injector: Injector<'a>,
    ours: Socket,
    theirs: RawFd,
}

impl<'a> Channel<'a> {
    /// Where a message in the scratch page has its descriptor.
    const DESCRIPTOR_OFFSET: u64 = 11 * 8;

    pub fn new(injector: Injector<'a>) -> anyhow::Result<Channel<'a>> {
        let kind = Type::from(libc::SOCK_STREAM | libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let listener = Socket::new(Domain::UNIX, kind, None)?;
        // The kernel picks an abstract name, which a process of any user or root folder can reach.
        socket::bind(listener.as_raw_fd(), &UnixAddr::new_unnamed())?;
        listener.listen(8)?;
        let name = listener.local_addr()?;
        let name = name.as_abstract_namespace().unwrap_or_default();
        let address = [&(libc::AF_UNIX as u16).to_ne_bytes()[..], &[0], name].concat();
        injector.memory.write_all_at(&address, injector.scratch())?;

        let args = [libc::AF_UNIX as u64, c_int::from(kind) as u64, 0];
        let theirs = injector.call(Sysno::socket, &args)?;
        let connect = || loop {
            let (ours, _) = listener.accept()?;
            // Anybody may connect to that name.
            let peer = socket::getsockopt(&ours, sockopt::PeerCredentials)?;
            if peer.pid() == injector.process.pid.as_raw() {
                return Ok(ours);
            }
        };
        let args = [theirs, injector.scratch(), address.len() as u64];
        let ours = (injector.call(Sysno::connect, &args).and_then(|_| connect()))
            .inspect_err(|_| injector.close(theirs as RawFd))?;
        Ok(Channel {
            injector,
            ours,
            theirs: theirs as RawFd,
        })
    }

    /// Gives the process a copy of `file`. Returns its number there.
    pub fn give(&self, file: BorrowedFd<'_>) -> anyhow::Result<RawFd> {
        let (data, fds) = ([IoSlice::new(&[0])], [file.as_raw_fd()]);
        let control = [ControlMessage::ScmRights(&fds)];
        socket::sendmsg::<()>(
            self.ours.as_raw_fd(),
            &data,
            &control,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        self.transfer(Sysno::recvmsg, -1)?;
        let mut number = [0; size_of::<RawFd>()];
        let address = self.injector.scratch() + Self::DESCRIPTOR_OFFSET;
        self.injector.memory.read_exact_at(&mut number, address)?;
        let number = RawFd::from_ne_bytes(number);
        ensure!(number >= 0, "it has no room for another descriptor");
        Ok(number)
    }

    /// A copy of the process's descriptor `fd`.
    pub fn take(&self, fd: RawFd) -> anyhow::Result<OwnedFd> {
        self.transfer(Sysno::sendmsg, fd)?;
        Ok(receive_descriptor(self.ours.as_fd())?)
    }

    /// Has the process send or receive one byte and one descriptor.
    fn transfer(&self, call: Sysno, fd: RawFd) -> anyhow::Result<()> {
        let start = self.injector.scratch();
        let word = |index: u64| start + index * 8;
        // As a 64-bit, little-endian kernel lays them out.
        let msghdr = [0, 0, word(7), 1, word(9), 24, 0];
        let iovec = [word(12), 1];
        let cmsghdr = [
            20,
            libc::SOL_SOCKET as u64 | (libc::SCM_RIGHTS as u64) << 32,
            fd as u64,
        ];
        let words = msghdr.into_iter().chain(iovec).chain(cmsghdr);
        let bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        self.injector.memory.write_all_at(&bytes, start)?;
        let args = [self.theirs as u64, start, libc::MSG_NOSIGNAL as u64];
        self.injector.call(call, &args).map(drop)
    }
}

impl Drop for Channel<'_> {
    fn drop(&mut self) {
        self.injector.close(self.theirs);
    }
}
