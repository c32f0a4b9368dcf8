//! What /proc says about one process. A process may end at any moment, so having no answer
//! is never an error.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::os::fd::RawFd;
use std::path::Path;

use nix::unistd::Pid;
use procfs::process::{FDTarget, LimitValue, Process, Stat};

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

/// Whether no thread of the process can run.
pub fn is_stopped(pid: Pid) -> bool {
    let tasks = process(pid).and_then(|process| process.tasks().ok());
    let mut states = tasks
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|task| task.stat().ok());
    states.all(|stat| matches!(stat.state, 'T' | 't' | 'Z' | 'X'))
}

/// The soft `RLIMIT_LOCKS`. Unlike `prlimit`, /proc tells it for any user's process.
pub fn locks_limit(pid: Pid) -> Option<u64> {
    match process(pid)?.limits().ok()?.max_file_locks.soft_limit {
        LimitValue::Value(limit) => Some(limit),
        LimitValue::Unlimited => None,
    }
}

/// The proportional set size, in bytes.
pub fn memory(pid: Pid) -> Option<u64> {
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

/// The process's epoll descriptors. An app waits for this, so `other` is not even looked at.
pub fn epolls(pid: Pid, other: RawFd) -> impl Iterator<Item = RawFd> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    entries.filter_map(move |entry| {
        let fd = entry
            .file_name()
            .to_str()?
            .parse()
            .ok()
            .filter(|&fd| fd > libc::STDERR_FILENO && fd != other)?;
        (fs::read_link(entry.path()).ok()? == Path::new("anon_inode:[eventpoll]")).then_some(fd)
    })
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

fn fdinfo(pid: Pid, fd: RawFd) -> io::Result<String> {
    read(format!("/proc/{pid}/fdinfo/{fd}"))
}

/// The descriptor's `O_*` flags, `O_CLOEXEC` among them.
pub fn descriptor_flags(pid: Pid, fd: RawFd) -> io::Result<i32> {
    let info = fdinfo(pid, fd)?;
    i32::from_str_radix(field(&info, "flags:").unwrap_or_default(), 8).map_err(io::Error::other)
}

/// How the process's descriptor `fd` is registered with its descriptor `epoll`.
pub fn registration(pid: Pid, epoll: RawFd, fd: RawFd) -> Option<libc::epoll_event> {
    let (info, fd) = (fdinfo(pid, epoll).ok()?, fd.to_string());
    let line = info.lines().find(|line| field(line, "tfd:") == Some(&fd))?;
    let hex = |name| u64::from_str_radix(field(line, name)?, 16).ok();
    Some(libc::epoll_event {
        events: hex("events:")? as u32,
        u64: hex("data:")?,
    })
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split_whitespace()
        .skip_while(|&word| word != name)
        .nth(1)
}
