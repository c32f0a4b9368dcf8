//! Clients that never retry: a refusal, a reset, a short reply or a hang is an error.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use socket2::{SockAddr, Socket, Type};

use super::DEADLINE;

/// Prints as zso.toml and `zso status` write it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => write!(f, "{address}"),
            Address::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Address {
    pub fn local(port: u16) -> Address {
        Address::Tcp((Ipv4Addr::LOCALHOST, port).into())
    }

    pub fn port(&self) -> u16 {
        match self {
            Address::Tcp(address) => address.port(),
            Address::Unix(_) => panic!("{self} has no port"),
        }
    }

    /// The same port on another IP address.
    pub fn on(&self, ip: &str) -> Address {
        Address::Tcp((ip.parse::<IpAddr>().unwrap(), self.port()).into())
    }

    pub fn try_connect(&self) -> io::Result<Connection> {
        match self {
            Address::Tcp(address) => Connection::to(&(*address).into()),
            Address::Unix(path) => {
                // By way of its folder, since a socket address holds only 107 bytes of path.
                let folder = File::open(path.parent().unwrap())?;
                let short = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd()))
                    .join(path.file_name().unwrap());
                Connection::to(&SockAddr::unix(short)?)
            }
        }
    }

    #[track_caller]
    pub fn connect(&self) -> Connection {
        self.try_connect().expect("cannot connect")
    }

    pub fn refuses(&self) -> bool {
        self.try_connect().is_err_and(|error| {
            [ErrorKind::ConnectionRefused, ErrorKind::NotFound].contains(&error.kind())
        })
    }

    /// Asserts that the port is open on 127.0.0.1 alone: a wildcard would answer on these too.
    #[track_caller]
    pub fn assert_not_widened(&self) {
        for other in [self.on("127.0.0.2"), self.on("::1")] {
            assert!(other.try_connect().is_err(), "{other} is open");
        }
    }

    fn try_send(&self, path: &str) -> io::Result<Connection> {
        let mut connection = self.try_connect()?;
        connection.request(path, "1.0")?;
        Ok(connection)
    }

    /// Connects and asks; [`Connection::reply`] reads the answer.
    #[track_caller]
    pub fn send(&self, path: &str) -> Connection {
        self.try_send(path).expect("cannot send a request")
    }

    pub fn try_get(&self, path: &str) -> io::Result<Reply> {
        self.try_send(path)?.try_reply()
    }

    /// One request on a connection of its own, which the app itself must answer.
    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send(path).reply().served()
    }

    /// The name of the instance that answers a request.
    pub fn try_instance(&self) -> io::Result<String> {
        match self.try_get("/")? {
            reply if reply.status == 200 => Ok(reply.instance().to_owned()),
            reply => Err(io::Error::other(format!("{reply:?}"))),
        }
    }
}

pub struct Connection {
    pub socket: Socket,
}

impl Connection {
    fn to(address: &SockAddr) -> io::Result<Connection> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        // A client is lost only if it outwaits the default `stopTimeout`, for which a server's own
        // slow exit may keep it queued.
        socket.set_read_timeout(Some(DEADLINE * 4))?;
        socket.set_write_timeout(Some(DEADLINE))?;
        socket.connect(address)?;
        Ok(Connection { socket })
    }

    fn request(&mut self, path: &str, version: &str) -> io::Result<()> {
        let request = format!("GET {path} HTTP/{version}\r\nHost: localhost\r\n\r\n");
        self.socket.write_all(request.as_bytes())
    }

    /// Reads to the end of the connection, which must be one whole reply.
    pub fn try_reply(mut self) -> io::Result<Reply> {
        let mut bytes = Vec::new();
        self.socket.read_to_end(&mut bytes)?;
        Reply::parse(&bytes).ok_or_else(|| {
            let error = format!("closed after {:?}", String::from_utf8_lossy(&bytes));
            io::Error::new(ErrorKind::UnexpectedEof, error)
        })
    }

    #[track_caller]
    pub fn reply(self) -> Reply {
        self.try_reply().expect("the client was lost")
    }

    /// Reads the reply, and asserts that the app had this very socket for its peer.
    #[track_caller]
    pub fn reply_from_the_app_itself(self) -> Reply {
        let own = self.as_peer();
        let reply = self.reply().served();
        assert_eq!(reply.facts().peer(), own, "the app saw another peer");
        reply
    }

    /// What the app sees if nothing stands between.
    pub fn as_peer(&self) -> Peer {
        let address = self.socket.local_addr().unwrap().as_socket();
        address.map_or(Peer::Process(std::process::id()), Peer::Address)
    }

    /// One request that leaves the connection open.
    pub fn try_get_and_keep_alive(&mut self, path: &str) -> io::Result<Reply> {
        self.request(path, "1.1")?;
        let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            match self.socket.read(&mut buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => bytes.extend_from_slice(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            }
            if let Some(reply) = Reply::parse(&bytes) {
                return Ok(reply);
            }
        }
    }

    #[track_caller]
    pub fn get_and_keep_alive(&mut self, path: &str) -> Reply {
        let reply = self.try_get_and_keep_alive(path);
        reply.expect("the client was lost").served()
    }

    /// Waits until the other side closes or resets the connection, with nothing sent.
    #[track_caller]
    pub fn assert_dropped(mut self) {
        match self.socket.read(&mut [0; 64]) {
            Ok(length) => assert_eq!(length, 0, "it was answered"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset, "it hangs"),
        }
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// By name in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Reply {
    fn parse(bytes: &[u8]) -> Option<Reply> {
        let mut slots = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut slots);
        let httparse::Status::Complete(length) = head.parse(bytes).ok()? else {
            return None;
        };
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let headers: BTreeMap<_, _> = (head.headers.iter())
            .map(|header| (header.name.to_lowercase(), text(header.value)))
            .collect();
        let body = &bytes[length..];
        let whole = (headers.get("content-length")).is_none_or(|n| n.parse() == Ok(body.len()));
        whole.then_some(Reply {
            status: head.code?,
            headers,
            body: text(body),
        })
    }

    #[track_caller]
    pub fn served(self) -> Reply {
        assert_eq!(self.status, 200, "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_fallback(&self) {
        assert_eq!(self.status, 503, "{self:?}");
        assert!(self.headers.contains_key("retry-after"), "{self:?}");
    }

    /// The first line of the body, where the tests' servers name their instance.
    pub fn instance(&self) -> &str {
        self.body.lines().next().unwrap_or_default()
    }

    pub fn facts(&self) -> Facts {
        serde_json::from_str(self.body.lines().nth(1).expect("not the test server")).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.facts().pid
    }
}

/// What the test server says about the process that answered.
#[derive(Debug, Deserialize)]
pub struct Facts {
    pub pid: u32,
    pub uid: u32,
    pub peer: Option<SocketAddr>,
    /// On a Unix socket.
    #[serde(rename = "peerPid")]
    pub peer_pid: u32,
    /// How it came by the listener: "bind ADDRESS" or "descriptor N".
    pub source: String,
    pub dir: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Facts {
    pub fn peer(&self) -> Peer {
        (self.peer).map_or(Peer::Process(self.peer_pid), Peer::Address)
    }
}

/// The other end of a TCP connection, or of one on a Unix socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Address(SocketAddr),
    Process(u32),
}
