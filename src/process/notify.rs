//! The socket on which one instance speaks sd_notify to zso.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::socket::UnixCredentials;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys::socket::receive_with_sender;

/// As much as systemd takes.
const LONGEST_MESSAGE: usize = 4096;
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
        let (length, sender) = receive_with_sender(self.as_fd(), &mut text).ok()?;
        // One that was cut short could say what its sender did not.
        Some((sender, parse(text.get(..length).unwrap_or_default())))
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

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_field_is_heard_whatever_the_lines_around_it(noise in vec(any::<u8>(), 0..200), micros: u64) {
            let field = format!("\nEXTEND_TIMEOUT_USEC={micros}\n");
            let heard = parse(&[&noise, field.as_bytes(), &noise].concat());
            let time = Duration::from_micros(micros).min(LONGEST_EXTENSION);
            prop_assert_eq!(heard, [Notification::Extend(time)]);
        }

        #[test]
        fn a_status_is_only_text(text in "(READY=1|STOPPING=1|[^\n\0]){0,20}") {
            let heard = parse(format!("STATUS={text}").as_bytes());
            prop_assert_eq!(heard, [Notification::Status(text)]);
        }
    }
}
