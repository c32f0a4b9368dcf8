//! Moves bytes from one socket to another: through a buffer, or for a bulk stream through a
//! pipe, where the kernel passes pages on without copying them.
//!
//! One buffer and one pipe serve all connections, since each move leaves them empty.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use socket2::Socket;

const BUFFER_BYTES: usize = 64 * 1024;
const PIPE_BYTES: usize = 256 * 1024;

/// It takes no memory until it is used.
#[derive(Default)]
pub struct CopyBuffer {
    buffer: Vec<u8>,
    pipe: Option<(PipeReader, PipeWriter)>,
}

/// What one read has brought.
pub struct Moved {
    /// 0 at the end of the stream.
    pub length: usize,
    /// What the receiver could not take now.
    pub rest: Vec<u8>,
    /// The receiver takes no more.
    pub broken: bool,
}

impl CopyBuffer {
    pub fn buffer(&mut self) -> &mut [u8] {
        self.buffer.resize(BUFFER_BYTES, 0);
        &mut self.buffer
    }

    /// Fails as the read does. `bulk` is whether the last read was large.
    pub fn carry(&mut self, mut from: &Socket, to: &Socket, bulk: bool) -> io::Result<Moved> {
        if bulk && self.pipe.is_none() {
            self.pipe = io::pipe()
                .ok()
                .inspect(|(_, pipe)| _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32)));
        }
        let Some((reader, writer)) = self.pipe.as_mut().filter(|_| bulk) else {
            let length = from.read(self.buffer())?;
            return Ok(send(to, &self.buffer[..length]));
        };
        let length = splice(
            from,
            None,
            &*writer,
            None,
            PIPE_BYTES,
            SpliceFFlags::SPLICE_F_NONBLOCK,
        )?;
        let sent = splice(
            &*reader,
            None,
            to,
            None,
            length,
            SpliceFFlags::SPLICE_F_NONBLOCK,
        )
        .unwrap_or(0);
        let mut rest = vec![0; length - sent];
        reader.read_exact(&mut rest)?;
        // Any error shows again when the rest is sent.
        Ok(Moved {
            length,
            rest,
            broken: false,
        })
    }
}

pub fn send(mut to: &Socket, bytes: &[u8]) -> Moved {
    let (length, mut rest) = (bytes.len(), bytes);
    while !rest.is_empty() {
        match to.write(rest) {
            Ok(written) => rest = &rest[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(_) => {
                return Moved {
                    length,
                    rest: Vec::new(),
                    broken: true,
                };
            }
        }
    }
    Moved {
        length,
        rest: rest.to_vec(),
        broken: false,
    }
}
