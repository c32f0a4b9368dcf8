//! Files that are mapped into zso, to be read.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};
use nix::sys::uio::RemoteIoVec;
use nix::unistd::Pid;

/// Only the kernel reads it, so a failing disk gives an error and not SIGBUS.
pub struct MappedFile {
    start: NonNull<c_void>,
    length: usize,
}

impl MappedFile {
    pub fn new(file: BorrowedFd<'_>, offset: u64, length: usize) -> io::Result<MappedFile> {
        let size = NonZeroUsize::new(length).ok_or(Errno::EINVAL)?;
        let offset = offset.try_into().map_err(|_| Errno::EOVERFLOW)?;
        let (access, flags) = (ProtFlags::PROT_READ, MapFlags::MAP_SHARED);
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { mmap(None, size, access, flags, file, offset) }?;
        Ok(MappedFile { start, length })
    }

    /// Copies it to these places in another process. Returns how many bytes that were.
    pub fn write_to(&self, process: Pid, places: &[RemoteIoVec]) -> io::Result<usize> {
        // From the disk, it is then read ahead and in large pieces.
        // SAFETY: the range is this mapping, and the advice changes no content.
        let _ = unsafe { madvise(self.start, self.length, MmapAdvise::MADV_HUGEPAGE) };
        let source = libc::iovec {
            iov_base: self.start.as_ptr(),
            iov_len: self.length,
        };
        let (pid, count) = (process.as_raw(), places.len() as _);
        // SAFETY: a `RemoteIoVec` is laid out as an `iovec`, and zso's memory is only read.
        let written =
            unsafe { libc::process_vm_writev(pid, &source, 1, places.as_ptr().cast(), count, 0) };
        Ok(Errno::result(written)? as usize)
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, to which there is no reference.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// The bytes of a kernel object that can be mapped but not read, such as an io_uring.
pub fn copy_mapped(object: BorrowedFd<'_>, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mapped = MappedFile::new(object, offset, length)?;
    let start = mapped.start.cast::<u8>();
    // SAFETY: each address is within the mapping, and the read allows for other writers.
    let byte = |index| unsafe { start.add(index).read_volatile() };
    Ok((0..length).map(byte).collect())
}
