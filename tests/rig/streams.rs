//! Connections as plain byte streams, and from a source address of the test's choice.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{Address, Connection, DEADLINE};

impl Address {
    fn try_connect_from(&self, source: &str, patience: Duration) -> io::Result<Connection> {
        let to: SocketAddr = self.to_string().parse().unwrap();
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((source.parse::<IpAddr>().unwrap(), 0)).into())?;
        socket.connect_timeout(&to.into(), patience)?;
        Ok(Connection::over(socket))
    }

    #[track_caller]
    pub fn connect_from(&self, source: &str) -> Connection {
        (self.try_connect_from(source, DEADLINE)).expect("cannot connect")
    }

    /// A request from a client whose packets may be dropped.
    pub fn try_send_from(&self, source: &str, path: &str) -> Option<Connection> {
        let mut client = (self.try_connect_from(source, Duration::from_millis(20))).ok()?;
        let request = format!("GET {path} HTTP/1.0\r\n\r\n");
        client.socket.write_all(request.as_bytes()).ok()?;
        Some(client)
    }

    /// Asserts that the client's packets are dropped, or that it is reset with nothing said. On
    /// loopback a handshake ends within `connect` itself, so a short wait shows a drop.
    #[track_caller]
    pub fn assert_turns_away(&self, source: &str) {
        match self.try_connect_from(source, Duration::from_millis(100)) {
            Ok(connection) => connection.assert_dropped(),
            Err(error) => assert!(
                [ErrorKind::TimedOut, ErrorKind::ConnectionReset].contains(&error.kind()),
                "{source} to {self}: {error}"
            ),
        }
    }
}

impl Connection {
    pub fn over(socket: Socket) -> Connection {
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.set_write_timeout(Some(DEADLINE)).unwrap();
        Connection { socket }
    }

    pub fn local_address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap().as_socket().unwrap()
    }

    #[track_caller]
    pub fn say(&mut self, text: &str) {
        self.socket.write_all(text.as_bytes()).expect("cannot send");
    }

    /// Asserts that `text` comes next.
    #[track_caller]
    pub fn hear(&mut self, text: &str) {
        let mut bytes = vec![0; text.len()];
        (self.socket.read_exact(&mut bytes)).expect("the connection was lost");
        assert_eq!(String::from_utf8_lossy(&bytes), text);
    }

    #[track_caller]
    pub fn assert_echoes(&mut self, text: &str) {
        self.say(text);
        self.hear(text);
    }

    pub fn half_close(&self) {
        self.socket.shutdown(Shutdown::Write).unwrap();
    }

    /// All that the other side sends until it closes.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let mut text = String::new();
        (self.socket.read_to_string(&mut text)).expect("the connection was lost");
        text
    }

    /// Open, with nothing to read.
    pub fn is_silent(&self) -> bool {
        let mut byte = [std::mem::MaybeUninit::uninit()];
        (self.socket)
            .recv_with_flags(&mut byte, libc::MSG_DONTWAIT | libc::MSG_PEEK)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}
