//! Finds the processes whose memory something else may use while they stand still.
//!
//! The kernel or a device may write to such a page after it was saved, or hold on to the old page
//! when the process gets a new one. /proc does not say which pages, so none is taken.

use std::fs;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use nix::sys::stat::major;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::Status;

use super::pages::Mapping;
use crate::process::inspect;
use crate::sys::mapping::copy_mapped;
use crate::sys::process::copy_descriptor;

const RING: &str = "anon_inode:[io_uring]";

pub fn check(thread: Pid, mappings: &[Mapping]) -> anyhow::Result<()> {
    let status = Status::from_file(format!("/proc/{thread}/status"));
    ensure!(
        status.context("cannot read its status")?.vmpin == Some(0),
        "it has memory that is pinned for the kernel or a device"
    );
    let rings = check_descriptors(thread)?;
    for mapping in mappings {
        ensure!(
            !["um", "uw", "ui"].iter().any(|flag| mapping.has_flag(flag)),
            "it uses userfaultfd"
        );
        ensure!(!mapping.name.starts_with("/[aio]"), "it uses Linux AIO");
        let is_device = mapping.inode != 0 && ["io", "pf"].iter().any(|it| mapping.has_flag(it));
        match mapping.name.as_str() {
            // A ring can outlive its descriptor.
            RING => ensure!(!rings.is_empty(), "it uses io_uring"),
            name => ensure!(!is_device, "it has mapped the device {name}"),
        }
    }
    let uses = rings.iter().map(|&ring| ring_use(thread, ring, mappings));
    let uses: Vec<RingUse> = uses.collect::<Option<_>>().context("it uses io_uring")?;
    ensure!(
        uses.is_empty() || uses.contains(&RingUse::EpollChanges),
        "it uses io_uring"
    );
    Ok(())
}

/// Returns its io_urings.
fn check_descriptors(thread: Pid) -> anyhow::Result<Vec<RawFd>> {
    let mut rings = Vec::new();
    for entry in fs::read_dir(format!("/proc/{thread}/fd")).context("cannot list its files")? {
        let entry = entry?;
        let target = fs::read_link(entry.path())?;
        match target.to_str().unwrap_or_default() {
            RING => rings.push(entry.file_name().to_string_lossy().parse()?),
            "anon_inode:[userfaultfd]" => bail!("it uses userfaultfd"),
            name if name.starts_with("/dev/") && !is_plain_device(&entry.path()) => {
                bail!("it has the device {name} open")
            }
            _ => {}
        }
    }
    Ok(rings)
}

/// Whether it moves data only during a `read` or `write`: /dev/null and its kin, and terminals.
fn is_plain_device(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| {
        !file.file_type().is_char_device()
            || matches!(major(file.rdev()), 1 | 4 | 5 | 136..=143 | 166 | 188)
    })
}

/// A ring may pin pages that /proc does not show, for its provided buffers. libuv never does,
/// and so node can hibernate. It is known by a ring that only batches calls to `epoll_ctl`.
#[derive(PartialEq)]
enum RingUse {
    EpollChanges,
    Other,
}

/// `None` unless the ring has nothing in flight, and shows no sign of buffers.
fn ring_use(thread: Pid, ring: RawFd, mappings: &[Mapping]) -> Option<RingUse> {
    const ENTRY_SIZE: usize = 64;
    const NOP: u8 = 0;
    const EPOLL_CTL: u8 = 29;
    const BUFFER_SELECT: u8 = 1 << 5;
    let info = inspect::fdinfo(thread, ring).ok()?;
    let field = |name| inspect::field(&info, name);
    // The process may have been stopped just before it submits. Only a polling thread would take
    // those requests meanwhile.
    let is_idle = (field("SqHead:")? == field("SqTail:")? || field("SqThread:")? == "-1")
        && field("SqHead:")? == field("CqTail:")?
        && field("UserBufs:")? == "0"
        && !inspect::ring_is_polling(thread, ring);
    let mask = usize::from_str_radix(field("SqMask:")?.strip_prefix("0x")?, 16).ok()?;
    // The queue still holds the latest requests.
    let queue = read_queue(thread, ring, (mask + 1) * ENTRY_SIZE, mappings).filter(|_| is_idle)?;
    let entries = || queue.chunks(ENTRY_SIZE).map(|entry| (entry[0], entry[1]));
    if entries().any(|(_, flags)| flags & BUFFER_SELECT != 0) {
        return None;
    }
    let only_changes = entries().all(|(operation, _)| matches!(operation, NOP | EPOLL_CTL));
    let has_changes = entries().any(|(operation, _)| operation == EPOLL_CTL);
    Some(match only_changes && has_changes {
        true => RingUse::EpollChanges,
        false => RingUse::Other,
    })
}

/// `None` also if the queue lies in the process's own memory, which is then pinned.
fn read_queue(thread: Pid, ring: RawFd, len: usize, mappings: &[Mapping]) -> Option<Vec<u8>> {
    const QUEUE_OFFSET: u64 = 0x1000_0000;
    let inode = fs::metadata(format!("/proc/{thread}/fd/{ring}"))
        .ok()?
        .ino();
    let mapping = mappings
        .iter()
        .find(|it| it.name == RING && (it.inode, it.offset) == (inode, QUEUE_OFFSET))?;
    let (base, mut queue) = (mapping.span.start as usize, vec![0; len]);
    let remote = [RemoteIoVec { base, len }];
    if process_vm_readv(thread, &mut [IoSliceMut::new(&mut queue)], &remote) == Ok(len) {
        return Some(queue);
    }
    // Older kernels map it as they do a device's memory, which no other process can read.
    let ring = copy_descriptor(thread, ring).ok()?;
    copy_mapped(ring.as_fd(), QUEUE_OFFSET, len).ok()
}
