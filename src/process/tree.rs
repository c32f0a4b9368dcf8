//! The processes of one instance, and the order in which they are signalled.

use std::collections::HashSet;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use procfs::process::{FDTarget, Stat, StatFlags};
use socket2::Socket;

use super::inspect::{self, Protocol};
use crate::sys::process::{copy_descriptor, signal_main_thread};

/// How long after its fork a worker may still run its parent's signal handlers.
const BOOT_TIME: Duration = Duration::from_secs(2);

/// Parents come before their children.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree(pub(super) Vec<Pid>);

impl Tree {
    pub fn with_descendants(self) -> Tree {
        let mut pids = self.0;
        let mut next = 0;
        while let Some(&parent) = pids.get(next) {
            pids.extend(inspect::children(parent));
            next += 1;
        }
        Tree(pids)
    }

    pub fn signal(&self, signal: Signal) {
        for &pid in &self.0 {
            // It may have ended since it was listed.
            let _ = kill(pid, signal);
        }
    }

    /// For a signal that the processes handle. The kernel prefers the main thread, and CPython
    /// relies on that. But in a process that is suspended, or has just resumed, whichever thread
    /// runs first would take it.
    pub fn ask(&self, signal: Signal) {
        for &pid in &self.0 {
            match inspect::main_thread_takes(pid, signal) {
                true => _ = signal_main_thread(pid, signal),
                false => _ = kill(pid, signal),
            }
        }
    }

    /// Parents first, so that none sees a child stop and acts on it.
    pub fn suspend(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn is_suspended(&self) -> bool {
        // One that zso may not signal, such as a setuid helper, cannot be waited for.
        self.0
            .iter()
            .all(|&pid| inspect::is_stopped(pid) || kill(pid, None).is_err())
    }

    /// Children first: `runuser` stops itself again if it finds its child stopped.
    pub fn resume(&self) {
        for &pid in self.0.iter().rev() {
            let _ = kill(pid, Signal::SIGCONT);
        }
    }

    /// The workers that are so young that they may miss a signal. Only one that was forked
    /// and has not called `execve` has handlers that are not its own.
    pub fn booting(&self) -> Tree {
        let now = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
        let is_booting = |pid: &Pid| {
            inspect::stat(*pid).is_some_and(|stat| {
                let born =
                    Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second());
                stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0 && now < born + BOOT_TIME
            })
        };
        Tree(self.0.iter().skip(1).copied().filter(is_booting).collect())
    }

    pub fn among(&self, other: &Tree) -> Tree {
        self.without(&self.without(other))
    }

    pub fn without(&self, other: &Tree) -> Tree {
        Tree(
            self.0
                .iter()
                .copied()
                .filter(|pid| !other.0.contains(pid))
                .collect(),
        )
    }

    /// Those that wait for something. One that runs may be acting on its signal, and a second
    /// could kill it as it exits.
    pub fn sleeping(mut self) -> Tree {
        self.0
            .retain(|&pid| inspect::stat(pid).is_some_and(|stat| stat.state == 'S'));
        self
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.0.contains(&pid)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, other: Tree) {
        self.0.extend(other.0);
    }

    /// The proportional set size of all together, in bytes.
    pub fn memory(&self) -> u64 {
        self.0.iter().copied().filter_map(inspect::memory).sum()
    }

    pub fn processor_time(&self) -> Duration {
        let stats = self.0.iter().copied().filter_map(inspect::stat);
        let own_and_reaped = |it: Stat| it.utime + it.stime + (it.cutime + it.cstime) as u64;
        let ticks: u64 = stats.map(own_and_reaped).sum();
        Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
    }

    /// `None` if zso may not look into every process.
    pub fn socket_inodes(&self) -> Option<HashSet<u64>> {
        self.0
            .iter()
            .all(|&pid| inspect::shows_descriptors(pid))
            .then(|| self.sockets().map(|socket| socket.inode).collect())
    }

    /// The inodes of the connected UDP sockets of processes that have none of the `listeners`.
    /// That is how a server that forks for a client goes on talking to it, as tftpd does.
    pub fn datagram_sessions(&self, listeners: &[u64]) -> Vec<u64> {
        let sockets: Vec<HeldSocket> = self.sockets().collect();
        let by_process = sockets.chunk_by(|a, b| a.pid == b.pid);
        let apart = by_process
            .filter(|sockets| {
                !sockets
                    .iter()
                    .any(|socket| listeners.contains(&socket.inode))
            })
            .flatten();
        let udp = apart.filter(|held| held.is(Protocol::Udp));
        let mut inodes: Vec<u64> = udp.map(|held| held.inode).collect();
        if !inodes.is_empty() {
            let tables = [procfs::net::udp(), procfs::net::udp6()];
            let connected: HashSet<u64> = (tables.into_iter().flatten().flatten())
                .filter(|socket| socket.remote_address.port() != 0)
                .map(|socket| socket.inode)
                .collect();
            inodes.retain(|inode| connected.contains(inode));
        }
        inodes
    }

    pub fn sockets(&self) -> impl Iterator<Item = HeldSocket> {
        self.0.iter().flat_map(|&pid| {
            inspect::descriptors(pid).filter_map(move |(fd, target)| match target {
                FDTarget::Socket(inode) => Some(HeldSocket { pid, fd, inode }),
                _ => None,
            })
        })
    }
}

pub struct HeldSocket {
    pid: Pid,
    fd: RawFd,
    pub inode: u64,
}

impl HeldSocket {
    /// A copy of it, if it is a Unix socket. Containers and Yama may refuse that.
    pub fn copy_if_unix(&self) -> Option<io::Result<Socket>> {
        self.is(Protocol::Unix)
            .then(|| copy_descriptor(self.pid, self.fd).map(Socket::from))
    }

    fn is(&self, protocol: Protocol) -> bool {
        inspect::socket_protocol(self.pid, self.fd) == Some(protocol)
    }
}
