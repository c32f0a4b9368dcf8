//! A mapping, and a record of what each of its pages should hold.

use std::ffi::c_int;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;
use std::{ptr, slice};

use anyhow::{Result, ensure};

/// A page is a random window of this, so that it is quick to write and to compare.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let length = page_size() + usize::from(u16::MAX);
    (0..length).map(|_| fastrand::u8(1..)).collect()
});

fn page_size() -> usize {
    procfs::page_size() as usize
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Anonymous,
    Huge,
    /// A private mapping of a file that is full of `FILE_BYTE`.
    File,
    Code,
    Locked,
    /// Not to be dumped.
    Secret,
    Shared,
}

const FILE_BYTE: u8 = 0xf1;

#[derive(Debug, Clone, Copy)]
enum Content {
    Noise(u16),
    All(u8),
}

pub struct Region {
    kind: Kind,
    memory: &'static mut [u8],
    pages: Vec<Content>,
}

fn advise(memory: &mut [u8], advice: c_int) -> bool {
    // SAFETY: the range is whole pages of a mapping that the caller has to itself.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), advice) == 0 }
}

impl Region {
    pub fn new(kind: Kind, size: usize) -> Result<Region> {
        let size = size.next_multiple_of(page_size());
        let mut file = tempfile::tempfile()?;
        let (flags, fd) = match kind {
            Kind::File => {
                file.write_all(&vec![FILE_BYTE; size])?;
                (libc::MAP_PRIVATE, file.as_raw_fd())
            }
            Kind::Shared => (libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1),
            _ => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
        };
        let execute = if kind == Kind::Code {
            libc::PROT_EXEC
        } else {
            0
        };
        let access = libc::PROT_READ | libc::PROT_WRITE | execute;
        let slack = if kind == Kind::Huge { size } else { 0 };
        // SAFETY: the mapping is new, is never removed, and has room for the slice.
        let memory = unsafe {
            let start = libc::mmap(ptr::null_mut(), size + slack, access, flags, fd, 0);
            ensure!(start != libc::MAP_FAILED, io::Error::last_os_error());
            let start = start.cast::<u8>();
            slice::from_raw_parts_mut(start.add(start.align_offset(slack.max(1))), size)
        };
        match kind {
            // A kernel may have none.
            Kind::Huge => drop(advise(memory, libc::MADV_HUGEPAGE)),
            Kind::Secret => ensure!(advise(memory, libc::MADV_DONTDUMP)),
            // SAFETY: it changes no content.
            Kind::Locked => ensure!(unsafe { libc::mlock(memory.as_ptr().cast(), size) } == 0),
            Kind::Anonymous | Kind::File | Kind::Code | Kind::Shared => {}
        }
        let pages = vec![Content::All(0); size / page_size()];
        let mut region = Region {
            kind,
            memory,
            pages,
        };
        for index in 0..region.pages.len() {
            region.write(index, Content::Noise(fastrand::u16(..)));
        }
        Ok(region)
    }

    /// A fork that lives at the moment of a save would keep the pages in memory.
    pub fn kept_from_forks(self) -> Region {
        assert!(advise(self.memory, libc::MADV_DONTFORK));
        self
    }

    fn page(&mut self, index: usize) -> &mut [u8] {
        &mut self.memory[index * page_size()..][..page_size()]
    }

    fn write(&mut self, index: usize, content: Content) {
        match content {
            Content::Noise(at) => {
                (self.page(index)).copy_from_slice(&NOISE[at.into()..][..page_size()])
            }
            Content::All(byte) => self.page(index).fill(byte),
        }
        self.pages[index] = content;
    }

    /// Checks a random page, and writes to it or gives it back to the kernel.
    pub fn change(&mut self) {
        let index = fastrand::usize(..self.pages.len());
        self.check_page(index);
        let when_dropped = match self.kind {
            Kind::Anonymous | Kind::Code | Kind::Secret => Some(0),
            Kind::File => Some(FILE_BYTE),
            Kind::Huge | Kind::Locked | Kind::Shared => None,
        };
        match (fastrand::u8(..16), when_dropped) {
            (0, Some(byte)) => {
                assert!(advise(self.page(index), libc::MADV_DONTNEED));
                self.pages[index] = Content::All(byte);
            }
            (1, _) => self.write(index, Content::All(0)),
            _ => self.write(index, Content::Noise(fastrand::u16(..))),
        }
    }

    pub fn check(&self) {
        (0..self.pages.len()).for_each(|index| self.check_page(index));
    }

    fn check_page(&self, index: usize) {
        let (size, content) = (page_size(), self.pages[index]);
        let page = &self.memory[index * size..][..size];
        let is_right = match content {
            // The noise has no zeros, unless it was lost as well.
            Content::Noise(at) => page[0] != 0 && page == &NOISE[at.into()..][..size],
            Content::All(byte) => page[0] == byte && page[1..] == page[..size - 1],
        };
        if !is_right {
            super::corrupt(&format!(
                "page {index} of {:?} is not {content:?}",
                self.kind
            ));
        }
    }
}
