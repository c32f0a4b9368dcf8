//! The socket on which one instance speaks sd_notify to zso.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg};
use socket2::{Domain, SockAddr, Socket, Type};

/// As much as systemd takes.
const LONGEST_MESSAGE: usize = 4096;
/// The most descriptors that the kernel puts in one message.
const MOST_DESCRIPTORS: usize = 253;
const LONGEST_EXTENSION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Notification {
    Ready,
    Stopping,
    Status(String),
    Extend(Duration),
    /// `WATCHDOG=1`, or false for `WATCHDOG=trigger`.
    Heartbeat(bool),
}

pub struct NotifySocket {
    socket: Socket,
    /// The value of `NOTIFY_SOCKET`.
    pub name: String,
}

impl NotifySocket {
    /// It is abstract, so that an app of any user reaches it. So does everybody else, and the
    /// sender of each message must be checked.
    pub fn open() -> io::Result<NotifySocket> {
        let socket = Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None)?;
        socket.set_passcred(true)?;
        // With no name, the kernel picks one.
        socket.bind(&SockAddr::unix("")?)?;
        let address = socket.local_addr()?;
        let name = format!(
            "@{}",
            address
                .as_abstract_namespace()
                .unwrap_or_default()
                .escape_ascii()
        );
        Ok(NotifySocket { socket, name })
    }

    /// The next message and its sender. Descriptors that come with it are closed.
    pub fn receive(&self) -> Option<(Option<UnixCredentials>, Vec<Notification>)> {
        let mut text = [0; LONGEST_MESSAGE];
        let mut control = nix::cmsg_space!(UnixCredentials, [RawFd; MOST_DESCRIPTORS]);
        let mut parts = [IoSliceMut::new(&mut text)];
        let message = recvmsg::<()>(
            self.socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::MSG_CMSG_CLOEXEC,
        )
        .ok()?;
        let mut sender = None;
        for control in message.cmsgs().into_iter().flatten() {
            match control {
                ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
                ControlMessageOwned::ScmRights(fds) => {
                    fds.into_iter().for_each(|fd| _ = nix::unistd::close(fd))
                }
                _ => {}
            }
        }
        let length = if message.flags.contains(MsgFlags::MSG_TRUNC) {
            0
        } else {
            message.bytes
        };
        Some((sender, parse(&text[..length])))
    }
}

impl AsFd for NotifySocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn parse(message: &[u8]) -> Vec<Notification> {
    let line = |line: &str| match line.split_once('=')? {
        ("READY", "1") => Some(Notification::Ready),
        ("STOPPING", "1") => Some(Notification::Stopping),
        ("STATUS", text) => Some(Notification::Status(text.to_owned())),
        ("EXTEND_TIMEOUT_USEC", micros) => Some(Notification::Extend(
            Duration::from_micros(micros.parse().ok()?).min(LONGEST_EXTENSION),
        )),
        ("WATCHDOG", "1") => Some(Notification::Heartbeat(true)),
        ("WATCHDOG", "trigger") => Some(Notification::Heartbeat(false)),
        _ => None,
    };
    String::from_utf8_lossy(message)
        .split(['\n', '\0'])
        .filter_map(line)
        .collect()
}
