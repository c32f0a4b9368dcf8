//! Moves a running instance to other listeners: all of its processes, or none.
//!
//! Each process that has an old listener is seized, and gets the new one under the same
//! numbers and in the same epolls. A call that was waiting on the old one goes on with the new.

use std::collections::{HashSet, VecDeque};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use nix::unistd::Pid;
use procfs::process::FDTarget;
use socket2::{SockRef, Type};
use syscalls::Sysno;

use super::inject::{Channel, Injector, check_filters};
use super::inspect::{self, Registration};
use super::seize::{Seized, as_tracer};
use super::tree::Tree;
use crate::sys::multicast::move_memberships;
use crate::sys::process::{register_as, unregister_as};
use crate::sys::socket::{inode, set_nonblocking};
use crate::sys::socket_options::copy_options;

/// For stopping the processes and finding that they respond.
const TIMEOUT: Duration = Duration::from_millis(400);

/// Whoever holds `old` is to hold `new` in its place.
pub struct ListenerSwap {
    pub old: OwnedFd,
    pub new: OwnedFd,
}

/// Moves `tree` and the processes that it has started since. After an error they are as they were.
///
/// It blocks, so it must not run on the loop's thread.
pub fn move_listeners(
    tree: Tree,
    swaps: &[ListenerSwap],
    has_adoption_filter: bool,
) -> anyhow::Result<()> {
    let mover = Mover {
        swaps,
        inodes: swaps.iter().map(|swap| inode(swap.old.as_fd())).collect(),
        has_adoption_filter,
        deadline: Instant::now() + TIMEOUT,
    };
    as_tracer(|| {
        loop {
            let holders = mover.seize_holders(&tree)?;
            let result = mover.swap_in(&holders);
            if result.is_ok() || !holders.iter().any(Seized::was_killed) {
                return result;
            }
        }
    })
}

struct Mover<'a> {
    swaps: &'a [ListenerSwap],
    /// Of each swap's old listener.
    inodes: Vec<u64>,
    has_adoption_filter: bool,
    deadline: Instant,
}

/// Where one process has the old listeners.
#[derive(Default)]
struct Holdings<'a> {
    /// With whether it is closed on `execve`.
    descriptors: Vec<(&'a ListenerSwap, RawFd, bool)>,
    /// With the epoll's descriptor.
    registrations: Vec<(&'a ListenerSwap, RawFd, Registration)>,
}

impl<'a> Mover<'a> {
    /// Each has stopped before its children are listed or seized. So it forks no more of them, and
    /// does not wait in `vfork` for one that is seized.
    fn seize_holders(&self, tree: &Tree) -> anyhow::Result<Vec<Seized>> {
        let mut holders: Vec<Seized> = Vec::new();
        loop {
            let (known, mut pids) = (holders.len(), VecDeque::from(tree.0.clone()));
            let mut listed = HashSet::<Pid>::from_iter(pids.iter().copied());
            while let Some(pid) = pids.pop_front() {
                self.check_deadline()?;
                if holders.iter().all(|holder| holder.pid != pid) && self.is_holder(pid)? {
                    holders.extend(Seized::new(pid, self.deadline)?);
                }
                let children = inspect::children(pid).into_iter();
                pids.extend(children.filter(|&child| listed.insert(child)));
            }
            if holders.len() == known {
                return Ok(holders);
            }
        }
    }

    fn check_deadline(&self) -> anyhow::Result<()> {
        ensure!(
            Instant::now() < self.deadline,
            "it took too long to stop its processes"
        );
        Ok(())
    }

    fn is_holder(&self, pid: Pid) -> anyhow::Result<bool> {
        while let Some(thread) = inspect::live_threads(pid).next() {
            let holdings = self.holdings(thread);
            // A thread that ends shows no descriptors, though its process still has them.
            if inspect::is_live(thread) {
                return holdings.map(|holdings| !holdings.is_empty());
            }
        }
        // Short of descriptors, zso sees no threads, and must not leave the process behind.
        ensure!(
            !inspect::is_live(pid),
            "cannot list the threads of pid {pid}"
        );
        Ok(false)
    }

    /// Fails if the process has an old listener and cannot be moved.
    fn holdings(&self, thread: Pid) -> anyhow::Result<Holdings<'a>> {
        ensure!(
            inspect::shows_descriptors(thread),
            "ptrace is not permitted (zso may not look into pid {thread})"
        );
        let swap_of = |inode| Some(&self.swaps[self.inodes.iter().position(|&old| old == inode)?]);
        let (mut holdings, mut rings) = (Holdings::default(), Vec::new());
        for (fd, target) in inspect::descriptors(thread) {
            match target {
                FDTarget::Socket(inode) => {
                    holdings.descriptors.extend(swap_of(inode).map(|swap| {
                        let flags = inspect::descriptor_flags(thread, fd).unwrap_or(0);
                        (swap, fd, flags & libc::O_CLOEXEC != 0)
                    }))
                }
                FDTarget::AnonInode(kind) if kind == "[eventpoll]" => {
                    let entries = inspect::socket_registrations(thread, fd).into_iter();
                    (holdings.registrations).extend(
                        entries.filter_map(|entry| Some((swap_of(entry.inode)?, fd, entry))),
                    );
                }
                FDTarget::AnonInode(kind) if kind == "[io_uring]" => rings.push(fd),
                _ => {}
            }
        }
        let keeps_listener = |&ring: &RawFd| {
            inspect::ring_has_socket(thread, ring, &self.inodes)
                || !holdings.is_empty() && inspect::ring_is_polling(thread, ring)
        };
        ensure!(
            !rings.iter().any(keeps_listener),
            "it accepts through io_uring"
        );
        if !holdings.is_empty() {
            check_filters(thread, self.has_adoption_filter)?;
        }
        Ok(holdings)
    }

    fn swap_in(&self, holders: &[Seized]) -> anyhow::Result<()> {
        let is_connected = |swap: &ListenerSwap| SockRef::from(&swap.old).peer_addr().is_ok();
        ensure!(
            !self.swaps.iter().any(is_connected),
            "its UDP socket is connected"
        );
        let holdings = holders
            .iter()
            .map(|holder| self.holdings(holder.thread().0));
        let holdings: Vec<Holdings> = holdings.collect::<Result<_, _>>()?;
        let (mut processes, mut registrations) = (Vec::new(), Vec::new());
        for (holder, holdings) in holders.iter().zip(holdings) {
            if holdings.is_empty() {
                continue;
            }
            self.check_deadline()?;
            let channel = Channel::new(Injector::new(holder, self.deadline)?)?;
            for &(swap, epoll, entry) in &holdings.registrations {
                registrations.push((swap, channel.take(epoll)?, entry));
            }
            processes.push((channel, holdings));
        }

        // An epoll knows a file and a number together, so it can have both listeners at once.
        // It looks at a file as it is added, and so reports the clients that are queued.
        let change = || {
            for (swap, epoll, entry) in &registrations {
                match register_as(epoll.as_fd(), swap.new.as_fd(), entry.fd, entry.event) {
                    // Forked workers share an epoll.
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    result => result.context("cannot add the listener to its epoll")?,
                }
            }
            for (channel, holdings) in &processes {
                holdings.install(channel, |swap| swap.new.as_fd())?;
            }
            self.swaps.iter().try_for_each(ListenerSwap::copy_settings)
        };
        let result = change();
        if result.is_err() {
            for (channel, holdings) in &processes {
                // This gets as far as the change did.
                let _ = holdings.install(channel, |swap| swap.old.as_fd());
            }
        }
        for (swap, epoll, entry) in &registrations {
            let unused = if result.is_ok() { &swap.old } else { &swap.new };
            let _ = unregister_as(epoll.as_fd(), unused.as_fd(), entry.fd);
        }
        result
    }
}

impl Holdings<'_> {
    fn is_empty(&self) -> bool {
        self.descriptors.is_empty() && self.registrations.is_empty()
    }

    /// Puts one listener of each swap under the descriptors' numbers.
    fn install(
        &self,
        channel: &Channel<'_>,
        listener: fn(&ListenerSwap) -> BorrowedFd<'_>,
    ) -> anyhow::Result<()> {
        for &(swap, fd, close_on_exec) in &self.descriptors {
            let copy = channel.give(listener(swap))?;
            let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
            let result =
                (channel.injector).call(Sysno::dup3, &[copy, fd, flags].map(|arg| arg as u64));
            channel.injector.close(copy);
            result?;
        }
        Ok(())
    }
}

impl ListenerSwap {
    fn copy_settings(&self) -> anyhow::Result<()> {
        copy_options(self.old.as_fd(), self.new.as_fd());
        if SockRef::from(&self.old).r#type()? == Type::DGRAM {
            move_memberships(self.old.as_fd(), Some(self.new.as_fd()));
        }
        Ok(set_nonblocking(
            self.new.as_fd(),
            SockRef::from(&self.old).nonblocking()?,
        )?)
    }
}
