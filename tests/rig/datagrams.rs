//! A UDP client that never sends twice, so that a lost datagram is an error.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use super::{Address, DEADLINE};

pub struct UdpClient {
    socket: UdpSocket,
    server: SocketAddr,
}

impl Address {
    /// A client of the UDP port with this address, which sends from `source`.
    pub fn udp_from(&self, source: &str) -> UdpClient {
        let socket = UdpSocket::bind((source, 0)).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let server = self.to_string().parse().unwrap();
        UdpClient { socket, server }
    }

    pub fn udp(&self) -> UdpClient {
        self.udp_from("127.0.0.1")
    }
}

impl UdpClient {
    pub fn send(&self, text: &str) {
        self.socket.send_to(text.as_bytes(), self.server).unwrap();
    }

    /// The test server's next datagram: its pid, and the text.
    #[track_caller]
    pub fn receive(&self) -> (u32, String) {
        let mut buffer = [0; 1500];
        let length = self.socket.recv(&mut buffer).expect("a datagram was lost");
        let reply = String::from_utf8_lossy(&buffer[..length]);
        let (pid, text) = reply.split_once(' ').unwrap();
        (pid.parse().unwrap(), text.to_owned())
    }

    /// The pid that answers `text`.
    #[track_caller]
    pub fn ask(&self, text: &str) -> u32 {
        self.send(text);
        let (pid, echo) = self.receive();
        assert_eq!(echo, text);
        pid
    }

    #[track_caller]
    pub fn assert_unanswered(self) {
        self.socket.set_nonblocking(true).unwrap();
        let received = self.socket.recv(&mut [0; 64]).map_err(|error| error.kind());
        assert_eq!(received, Err(io::ErrorKind::WouldBlock));
    }
}
