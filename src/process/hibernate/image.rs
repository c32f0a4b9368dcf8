//! The file that holds a tree's pages, one after another. Where they belong is kept in memory.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut, Write};
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use nix::fcntl::AtFlags;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::sys::statvfs::fstatvfs;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{AccessFlags, Pid, faccessat};

use super::pages::{Saved, Span, append, batches};
use crate::process::inspect;
use crate::sys::mapping::MappedFile;

/// How much is copied by one system call. A page table covers as much, so that two threads
/// seldom want the same lock.
const CHUNK: u64 = 2 << 20;
/// `IOV_MAX`
const MOST_SPANS: usize = 1024;
const MOST_THREADS: usize = 8;

/// The memory of one process.
pub struct Memory {
    thread: Pid,
    /// The thread's folder in /proc, which is empty once its id is free for another.
    folder: File,
}

impl Memory {
    pub fn open(thread: Pid) -> io::Result<Memory> {
        let folder = File::open(format!("/proc/{thread}"))?;
        Ok(Memory { thread, folder })
    }

    fn is_reaped(&self) -> bool {
        use nix::errno::Errno::{ENOENT, ESRCH};
        let found = faccessat(&self.folder, "stat", AccessFlags::F_OK, AtFlags::empty());
        matches!(found, Err(ENOENT | ESRCH))
    }

    fn has_ended(&self) -> bool {
        !inspect::is_live(self.thread) || self.is_reaped()
    }
}

/// Pages that follow each other in the file.
struct Chunk {
    process: usize,
    offset: u64,
    spans: Box<[Span]>,
}

pub struct Image {
    file: File,
    length: u64,
    processes: Vec<Memory>,
    chunks: Vec<Chunk>,
    cores: usize,
}

pub struct ImageWriter {
    image: Image,
    folder: PathBuf,
}

fn remote(spans: &[Span]) -> Vec<RemoteIoVec> {
    let convert = |span: &Span| RemoteIoVec {
        base: span.start as usize,
        len: span.length as usize,
    };
    spans.iter().map(convert).collect()
}

fn total(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.length as usize).sum()
}

impl ImageWriter {
    pub fn create(folder: &Path) -> anyhow::Result<ImageWriter> {
        const RAMFS_MAGIC: u32 = 0x8584_58f6;
        // `O_EXCL` keeps it from ever being given a name, and the mode from being opened in /proc.
        let file = (File::options().read(true).write(true).mode(0o000))
            .custom_flags(libc::O_TMPFILE | libc::O_EXCL)
            .open(folder)
            .with_context(|| format!("cannot make a file with no name in {}", folder.display()))?;
        let kind = fstatfs(&file)?.filesystem_type();
        ensure!(
            kind != TMPFS_MAGIC && kind.0 as u32 != RAMFS_MAGIC,
            "{} is in memory (tmpfs), so a file there frees nothing; put the state folder on a disk",
            folder.display()
        );
        let image = Image {
            file,
            length: 0,
            processes: Vec::new(),
            chunks: Vec::new(),
            cores: thread::available_parallelism().map_or(1, NonZeroUsize::get),
        };
        let folder = folder.to_owned();
        Ok(ImageWriter { image, folder })
    }

    /// To fill the disk, even for a moment, would make the writes of other programs fail.
    pub fn check_room(&self, bytes: u64) -> anyhow::Result<()> {
        let disk = fstatvfs(&self.image.file)?;
        let free = disk.blocks_available() as u64 * disk.fragment_size() as u64;
        ensure!(
            bytes < free,
            "it needs {} in {}, and the disk has {} free",
            ByteSize(bytes),
            self.folder.display(),
            ByteSize(free)
        );
        Ok(())
    }

    /// Gives up as soon as `check_wanted` fails.
    pub fn add(
        &mut self,
        memory: Memory,
        saved: &Saved,
        check_wanted: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        // Under `ulimit -f` the write is to fail, and not to end zso.
        SigSet::from(Signal::SIGXFSZ).thread_block()?;
        let mut buffer = vec![0; CHUNK as usize];
        for (spans, skips_zeros) in [(&saved.anonymous, true), (&saved.file_backed, false)] {
            for mut batch in batches(spans, CHUNK, MOST_SPANS) {
                check_wanted()?;
                let pages = &mut buffer[..total(&batch)];
                let local = &mut [IoSliceMut::new(pages)];
                let read = process_vm_readv(memory.thread, local, &remote(&batch));
                let failure = || format!("cannot read the memory of pid {}", memory.thread);
                ensure!(read.with_context(failure)? == pages.len(), failure());
                if skips_zeros {
                    batch = remove_zero_pages(pages, &batch);
                }
                self.write(&pages[..total(&batch)], batch)?;
            }
        }
        self.image.processes.push(memory);
        Ok(())
    }

    fn write(&mut self, pages: &[u8], spans: Vec<Span>) -> anyhow::Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        (self.image.file.write_all(pages)).with_context(|| self.write_failure())?;
        self.image.chunks.push(Chunk {
            process: self.image.processes.len(),
            offset: self.image.length,
            spans: spans.into(),
        });
        self.image.length += pages.len() as u64;
        Ok(())
    }

    fn write_failure(&self) -> String {
        format!("cannot write its memory to {}", self.folder.display())
    }

    /// Returns once the disk has all of it. Until then a write may still fail.
    pub fn finish(mut self) -> anyhow::Result<Image> {
        (self.image.file.sync_data()).with_context(|| self.write_failure())?;
        self.image.chunks.shrink_to_fit();
        Ok(self.image)
    }
}

/// Moves the other pages to the front, and returns where they belong.
fn remove_zero_pages(pages: &mut [u8], spans: &[Span]) -> Vec<Span> {
    let size = procfs::page_size() as usize;
    let (zeros, mut kept, mut filled) = (vec![0; size], Vec::new(), 0);
    let addresses = (spans.iter()).flat_map(|span| (span.start..span.end()).step_by(size));
    for (start, offset) in addresses.zip((0..).step_by(size)) {
        if pages[offset..offset + size] != zeros {
            if offset != filled {
                pages.copy_within(offset..offset + size, filled);
            }
            let length = size as u64;
            append(&mut kept, Span { start, length });
            filled += size;
        }
    }
    kept
}

impl Image {
    /// Writes some pages over themselves, while a failure can still do no harm.
    pub fn rehearse(&self) -> anyhow::Result<()> {
        (self.chunks.iter().take(1))
            .try_for_each(|chunk| self.write_chunk(chunk))
            .context("zso could not put its memory back")
    }

    /// Passes over a process that has been killed.
    pub fn write_back(&self) -> anyhow::Result<()> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(chunk) = self.chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.write_chunk(chunk)
                    .inspect_err(|_| next.store(self.chunks.len(), Ordering::Relaxed))?;
            }
            io::Result::Ok(())
        };
        let threads = (self.cores.min(MOST_THREADS)).min((self.length / CHUNK) as usize);
        let result = thread::scope(|scope| {
            // With fewer threads it only takes longer.
            let helpers: Vec<_> = (1..threads)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let results = helpers
                .into_iter()
                .map(|it| it.join().expect("it cannot panic"));
            [work()]
                .into_iter()
                .chain(results)
                .collect::<io::Result<()>>()
        });
        // The page in which a file was cut reads as zeros from there on, with no error.
        ensure!(
            self.file.metadata()?.len() == self.length,
            "cannot read its memory back: the file has been cut short"
        );
        result.context("cannot read its memory back")
    }

    fn write_chunk(&self, chunk: &Chunk) -> io::Result<()> {
        let (memory, length) = (&self.processes[chunk.process], total(&chunk.spans));
        let pages = MappedFile::new(self.file.as_fd(), chunk.offset, length)?;
        if memory.is_reaped() {
            return Ok(());
        }
        match pages.write_to(memory.thread, &remote(&chunk.spans)) {
            Ok(written) if written == length => Ok(()),
            _ if memory.has_ended() => Ok(()),
            Ok(_) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) => Err(error),
        }
    }
}
