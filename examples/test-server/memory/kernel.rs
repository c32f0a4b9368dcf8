//! Ways to let the kernel at a process's memory.

use std::any::Any;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use io_uring::{IoUring, opcode, types};
use nix::sys::epoll::{Epoll, EpollCreateFlags};

/// An io_uring as libuv has one, which changes an epoll.
pub struct EpollRing {
    ring: IoUring,
    epoll: Epoll,
    socket: UnixStream,
    is_added: bool,
}

impl EpollRing {
    /// `None` where io_uring is forbidden, as in most containers.
    pub fn new() -> Result<Option<EpollRing>> {
        let Ok(ring) = IoUring::new(8) else {
            return Ok(None);
        };
        let mut ring = EpollRing {
            ring,
            epoll: Epoll::new(EpollCreateFlags::empty())?,
            socket: UnixStream::pair()?.0,
            is_added: false,
        };
        ring.exercise();
        Ok(Some(ring))
    }

    pub fn exercise(&mut self) {
        self.is_added = !self.is_added;
        let operation = match self.is_added {
            true => libc::EPOLL_CTL_ADD,
            false => libc::EPOLL_CTL_DEL,
        };
        let event = libc::epoll_event { events: 0, u64: 0 };
        let [epoll, socket] = [self.epoll.0.as_raw_fd(), self.socket.as_raw_fd()].map(types::Fd);
        let request = opcode::EpollCtl::new(epoll, socket, operation, (&raw const event).cast());
        // SAFETY: the event outlives the request.
        unsafe { self.ring.submission().push(&request.build()) }.unwrap();
        // So that it is often stopped with a request that it has not submitted.
        std::thread::sleep(std::time::Duration::from_micros(200));
        while self.ring.completion().is_empty() {
            let _ = self.ring.submit_and_wait(1);
        }
        if self.ring.completion().next().unwrap().result() != 0 {
            super::corrupt("io_uring has failed");
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Hazard {
    /// A read through io_uring that has not completed
    RingRead,
    /// A buffer that is registered with an io_uring
    RingBuffer,
    Aio,
    Seccomp,
}

impl Hazard {
    /// It lasts for as long as the result is kept.
    pub fn take_on(self) -> Result<Box<dyn Any>> {
        let buffer = vec![1_u8; 64].leak();
        match self {
            Hazard::RingRead => {
                let (mut ring, sockets) = (IoUring::new(8)?, UnixStream::pair()?);
                let socket = types::Fd(sockets.0.as_raw_fd());
                let request = opcode::Recv::new(socket, buffer.as_mut_ptr(), 64).build();
                // SAFETY: the buffer is never freed.
                unsafe { ring.submission().push(&request) }?;
                ring.submit()?;
                Ok(Box::new((ring, sockets)))
            }
            Hazard::RingBuffer => {
                let ring = IoUring::new(8)?;
                let buffer = libc::iovec {
                    iov_base: buffer.as_mut_ptr().cast(),
                    iov_len: buffer.len(),
                };
                // SAFETY: the buffer is never freed.
                unsafe { ring.submitter().register_buffers(&[buffer]) }?;
                Ok(Box::new(ring))
            }
            Hazard::Aio => {
                let mut context = 0_usize;
                // SAFETY: the kernel writes one word.
                let result = unsafe { libc::syscall(libc::SYS_io_setup, 1, &raw mut context) };
                ensure!(result == 0, io::Error::last_os_error());
                Ok(Box::new(()))
            }
            Hazard::Seccomp => Ok(Box::new(crate::sockets::forbid_new_listeners()?)),
        }
    }
}
