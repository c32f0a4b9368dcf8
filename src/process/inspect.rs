//! What /proc says about one process. A process may end at any moment, so having no answer
//! is never an error.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::RawFd;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use nix::sys::signal::Signal;
use nix::sys::stat::{fstat, minor};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{FDTarget, LimitValue, Process, Stat};

const PF_EXITING: u32 = 0x4;
const PF_IO_WORKER: u32 = 0x10;

pub fn stat(pid: Pid) -> Option<Stat> {
    process(pid)?.stat().ok()
}

fn process(pid: Pid) -> Option<Process> {
    Process::new(pid.as_raw()).ok()
}

/// Whether this kernel lists each thread's children, which `children` relies on.
pub fn lists_children() -> bool {
    fs::exists("/proc/thread-self/children").unwrap_or(false)
}

/// The children of the calling thread, which as zso's first also gets the orphans.
pub fn own_children() -> Vec<Pid> {
    let list = read("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace()
        .filter_map(|pid| pid.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

pub fn children(pid: Pid) -> Vec<Pid> {
    let tasks = process(pid).and_then(|process| process.tasks().ok());
    let children = tasks
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|task| task.children().ok());
    children
        .flatten()
        .map(|child| Pid::from_raw(child as i32))
        .collect()
}

fn thread_stats(pid: Pid) -> impl Iterator<Item = Stat> {
    let tasks = process(pid).and_then(|process| process.tasks().ok());
    let tasks = tasks.into_iter().flatten().flatten();
    tasks.filter_map(|task| task.stat().ok())
}

/// Whether no thread of the process can run.
pub fn is_stopped(pid: Pid) -> bool {
    thread_stats(pid).all(|stat| matches!(stat.state, 'T' | 't' | 'Z' | 'X'))
}

/// Whether a thread of the process is in a wait that no signal ends.
pub fn is_blocked(pid: Pid) -> bool {
    thread_stats(pid).any(|stat| stat.state == 'D')
}

/// The threads that run the process's own code.
pub fn live_threads(pid: Pid) -> impl Iterator<Item = Pid> {
    let tasks = process(pid).and_then(|process| process.tasks().ok());
    let tasks = tasks.into_iter().flatten().flatten();
    tasks
        .map(|task| Pid::from_raw(task.tid))
        .filter(|&thread| is_live(thread))
}

/// Whether the thread has not begun to exit, and is not one of io_uring's workers.
pub fn is_live(thread: Pid) -> bool {
    thread_is(thread, |stat| stat.flags & (PF_EXITING | PF_IO_WORKER) == 0)
}

/// Whether the thread has not finished exiting, and is not one of io_uring's workers.
pub fn may_use_memory(thread: Pid) -> bool {
    thread_is(thread, |stat| {
        stat.flags & PF_IO_WORKER == 0 && !matches!(stat.state, 'Z' | 'X')
    })
}

/// In doubt, true of a thread that exists.
fn thread_is(thread: Pid, test: fn(Stat) -> bool) -> bool {
    // Under the thread's id alone, the kernel would add up the times of all threads.
    let path = format!("/proc/{thread}/task/{thread}/stat");
    match Stat::from_file(&path) {
        Ok(stat) => test(stat),
        // zso may only be short of descriptors.
        Err(_) => Path::new(&path).exists(),
    }
}

/// A number in the thread's `status`.
pub fn status_number(thread: Pid, name: &str) -> Option<u32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    value.trim().parse().ok()
}

/// Whether the process's first thread lives and does not block the signal.
pub fn main_thread_takes(pid: Pid, signal: Signal) -> bool {
    let status = process(pid).and_then(|process| process.status().ok());
    status.is_some_and(|it| !it.state.starts_with('Z') && it.sigblk >> (signal as i32 - 1) & 1 == 0)
}

/// Whether it is the first process of a pid namespace.
pub fn is_init(pid: Pid) -> bool {
    let status = process(pid).and_then(|process| process.status().ok());
    status.is_some_and(|status| status.nspid.is_some_and(|pids| pids.last() == Some(&1)))
}

pub fn vdso_address(pid: Pid) -> Option<u64> {
    const AT_SYSINFO_EHDR: u64 = 33;
    process(pid)?.auxv().ok()?.get(&AT_SYSINFO_EHDR).copied()
}

/// The soft `RLIMIT_LOCKS`. Unlike `prlimit`, /proc tells it for any user's process.
pub fn locks_limit(pid: Pid) -> Option<u64> {
    match process(pid)?.limits().ok()?.max_file_locks.soft_limit {
        LimitValue::Value(limit) => Some(limit),
        LimitValue::Unlimited => None,
    }
}

/// The proportional set size in bytes. Where zso may not see that, it is the resident memory
/// that no file holds, which anyone may see.
pub fn memory(pid: Pid) -> Option<u64> {
    proportional_size(pid).or_else(|| Some(process(pid)?.status().ok()?.rssanon? * 1024))
}

fn proportional_size(pid: Pid) -> Option<u64> {
    let rollup = process(pid)?.smaps_rollup().ok()?;
    rollup
        .memory_map_rollup
        .iter()
        .next()?
        .extension
        .map
        .get("Pss")
        .copied()
}

/// Whether zso may see the process's descriptors, if it still has any.
pub fn shows_descriptors(pid: Pid) -> bool {
    let denied = fs::read_link(format!("/proc/{pid}/cwd"))
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    !denied || stat(pid).is_none_or(|stat| stat.vsize == 0)
}

pub fn descriptors(pid: Pid) -> impl Iterator<Item = (RawFd, FDTarget)> {
    let fds = process(pid).and_then(|process| process.fd().ok());
    fds.into_iter()
        .flatten()
        .flatten()
        .map(|info| (info.fd, info.target))
}

/// The process's sockets and epolls. An app waits for this, so `other` is not even looked at, and
/// nor are stdin, stdout and stderr.
pub fn sockets_and_epolls(pid: Pid, other: RawFd) -> (Vec<(RawFd, u64)>, Vec<RawFd>) {
    let (mut sockets, mut epolls) = (Vec::new(), Vec::new());
    let entries = fs::read_dir(format!("/proc/{pid}/fd"));
    for entry in entries.into_iter().flatten().flatten() {
        let fd = entry.file_name().to_str().and_then(|it| it.parse().ok());
        let Some(fd) = fd.filter(|&fd| fd > libc::STDERR_FILENO && fd != other) else {
            continue;
        };
        let target = fs::read_link(entry.path()).ok();
        match target.and_then(|it| it.to_str()?.parse().ok()) {
            Some(FDTarget::Socket(inode)) => sockets.push((fd, inode)),
            Some(FDTarget::AnonInode(kind)) if kind == "[eventpoll]" => epolls.push(fd),
            _ => {}
        }
    }
    (sockets, epolls)
}

pub fn socket_inode(pid: Pid, fd: RawFd) -> Option<u64> {
    match fs::read_link(format!("/proc/{pid}/fd/{fd}"))
        .ok()?
        .to_str()?
        .parse()
    {
        Ok(FDTarget::Socket(inode)) => Some(inode),
        _ => None,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Unix,
}

pub fn socket_protocol(pid: Pid, fd: RawFd) -> Option<Protocol> {
    let name = xattr::get_deref(format!("/proc/{pid}/fd/{fd}"), "system.sockprotoname").ok()??;
    match name.strip_suffix(b"\0").unwrap_or(&name) {
        // Go listens with MPTCP where it can, and falls back to TCP by itself.
        b"TCP" | b"TCPv6" | b"MPTCP" | b"MPTCPv6" => Some(Protocol::Tcp),
        b"UDP" | b"UDPv6" => Some(Protocol::Udp),
        b"UNIX" | b"UNIX-STREAM" => Some(Protocol::Unix),
        _ => None,
    }
}

/// A file in /proc has no size to go by.
fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let mut text = String::with_capacity(1024);
    fs::File::open(path)?
        .take(u64::MAX)
        .read_to_string(&mut text)?;
    Ok(text)
}

pub fn fdinfo(pid: Pid, fd: RawFd) -> io::Result<String> {
    read(format!("/proc/{pid}/fdinfo/{fd}"))
}

/// The descriptor's `O_*` flags, `O_CLOEXEC` among them.
pub fn descriptor_flags(pid: Pid, fd: RawFd) -> io::Result<i32> {
    let info = fdinfo(pid, fd)?;
    i32::from_str_radix(field(&info, "flags:").unwrap_or_default(), 8).map_err(io::Error::other)
}

/// An entry of an epoll.
#[derive(Clone, Copy)]
pub struct Registration {
    /// The number under which the socket was added, which may since have been closed.
    pub fd: RawFd,
    pub inode: u64,
    pub event: libc::epoll_event,
}

/// The sockets in the process's descriptor `epoll`.
pub fn socket_registrations(pid: Pid, epoll: RawFd) -> Vec<Registration> {
    let (info, device) = (fdinfo(pid, epoll).unwrap_or_default(), socket_device());
    let parse = |line| {
        let hex = |name| u64::from_str_radix(field(line, name)?, 16).ok();
        // Other file systems use the same inode numbers.
        hex("sdev:").filter(|&found| device.is_none_or(|device| device == found))?;
        Some(Registration {
            fd: field(line, "tfd:")?.parse().ok()?,
            inode: hex("ino:")?,
            event: libc::epoll_event {
                events: hex("events:")? as u32,
                u64: hex("data:")?,
            },
        })
    };
    info.lines().filter_map(parse).collect()
}

/// The device of all sockets, as the kernel writes it: its major number is 0.
fn socket_device() -> Option<u64> {
    let socket = UnixDatagram::unbound().ok()?;
    Some(minor(fstat(&socket).ok()?.st_dev))
}

/// How the process's socket `fd` is registered with its descriptor `epoll`.
pub fn registration(pid: Pid, epoll: RawFd, fd: RawFd) -> Option<libc::epoll_event> {
    let mut entries = socket_registrations(pid, epoll).into_iter();
    entries
        .find(|entry| entry.fd == fd)
        .map(|entry| entry.event)
}

/// Whether an operation of the io_uring waits for a file. /proc does not say for which.
pub fn ring_is_polling(pid: Pid, ring: RawFd) -> bool {
    fdinfo(pid, ring)
        .is_ok_and(|info| field(&info, "PollList:").is_some_and(|first| first.starts_with("op=")))
}

/// Whether one of the sockets is among the io_uring's registered files.
pub fn ring_has_socket(pid: Pid, ring: RawFd, inodes: &[u64]) -> bool {
    let info = fdinfo(pid, ring).unwrap_or_default();
    (inodes.iter()).any(|inode| info.contains(&format!("socket:[{inode}]")))
}

/// The word after `name`, with or without a space between.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut words = text.split_whitespace();
    match words.find_map(|word| word.strip_prefix(name))? {
        "" => words.next(),
        value => Some(value),
    }
}
