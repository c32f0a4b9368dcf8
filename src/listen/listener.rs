//! One address of an app: its lanes, which of them new clients reach, and what waits in each.
//!
//! A lane is never closed while the address is served, because a handshake in flight ends on
//! the lane where it began.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use netlink_packet_sock_diag::unix::UnixResponse;
use netlink_packet_sock_diag::unix::nlas::Nla;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use socket2::{SockAddr, Socket, Type};

use super::diag::{Diag, Seen};
use super::tally::Tally;
use super::tcp;
use super::unix::SocketPath;
use crate::config::{Address, Settings};
use crate::protocol::{Lane, PerLane, Queue};
use crate::sys::signals::arrival_signal;
use crate::sys::socket::{self as sys, inode};

/// A connection to this machine is made inside the call, unless a firewall drops it.
const PROBE_TIMEOUT: Duration = Duration::from_millis(10);

pub struct Listener {
    place: Place,
    lanes: PerLane<Option<Socket>>,
    pub tallies: PerLane<Tally>,
    backlog: i32,
    front: Lane,
    sealed: bool,
}

enum Place {
    Tcp { address: SocketAddr, eldest: Lane },
    Unix(Box<SocketPath>),
}

impl Listener {
    pub fn bind(
        address: &Address,
        settings: &Settings,
        state_dir: &Rc<OwnedFd>,
    ) -> io::Result<Listener> {
        let (place, lanes) = match address {
            Address::Tcp(address) => {
                let (first, address) = tcp::bind_first(*address)?;
                (
                    Place::Tcp {
                        address,
                        eldest: Lane::A,
                    },
                    [Some(first), None],
                )
            }
            Address::Unix(path) => {
                let mut path = SocketPath::new(path, settings.socket_mode, state_dir)?;
                let lanes = path.bind_lanes()?.0.map(Some);
                (Place::Unix(Box::new(path)), lanes)
            }
        };
        // The kernel lowers the backlog to its maximum.
        let backlog = settings
            .backlog
            .map_or(u32::MAX, NonZeroU32::get)
            .try_into()
            .unwrap_or(i32::MAX);
        for lane in lanes.iter().flatten() {
            open(lane, backlog)?;
        }
        let (lanes, tallies) = (PerLane(lanes), PerLane::default());
        Ok(Listener {
            place,
            lanes,
            tallies,
            backlog,
            front: Lane::A,
            sealed: false,
        })
    }

    /// The address with its real port.
    pub fn address(&self) -> Address {
        match &self.place {
            Place::Tcp { address, .. } => Address::Tcp(*address),
            Place::Unix(path) => Address::Unix(path.path().into()),
        }
    }

    pub fn socket(&self, lane: Lane) -> Option<BorrowedFd<'_>> {
        self.lanes[lane].as_ref().map(Socket::as_fd)
    }

    /// Sends new clients to `front`, making that lane first if need be.
    pub fn steer(&mut self, front: Lane) -> io::Result<()> {
        match (&self.place, &self.lanes[front], &self.lanes[!front]) {
            (&Place::Tcp { address, eldest }, None, Some(first)) => {
                let lane = tcp::bind_second(first, address)?;
                if self.sealed {
                    sys::make_unreachable(lane.as_fd())?;
                }
                open(&lane, self.backlog)?;
                tcp::steer(self.lanes[front].insert(lane), front, eldest)?;
            }
            _ if self.sealed => {}
            (Place::Unix(path), ..) => path.point_to(front)?,
            (&Place::Tcp { eldest, .. }, Some(lane), Some(_)) => tcp::steer(lane, front, eldest)?,
            (Place::Tcp { .. }, _, None) => {}
        }
        self.front = front;
        Ok(())
    }

    /// Turns new clients away for good. Those that are queued can still be served.
    pub fn seal(&mut self) -> io::Result<()> {
        self.sealed = true;
        match &self.place {
            Place::Tcp { .. } => {
                for lane in self.lanes.0.iter().flatten() {
                    sys::make_unreachable(lane.as_fd())?;
                }
            }
            Place::Unix(path) => path.withdraw(),
        }
        Ok(())
    }

    /// Whether an app has called `shutdown` on the lane.
    pub fn is_shut(&self, lane: Lane) -> bool {
        self.socket(lane).is_some_and(sys::is_shut)
    }

    /// Makes a lane listen again that an app has shut down.
    pub fn revive(&mut self, lane: Lane) -> io::Result<()> {
        if !self.is_shut(lane) {
            return Ok(());
        }
        self.tallies[lane] = Tally::default();
        match &mut self.place {
            Place::Tcp { eldest, .. } => {
                // The lane has left the group and joins it last. The program must know that
                // before the lane can be picked.
                if let Some(other) = &self.lanes[!lane] {
                    *eldest = !lane;
                    tcp::steer(other, self.front, *eldest)?;
                }
            }
            Place::Unix(path) => self.lanes[lane] = Some(path.bind_again(lane)?),
        }
        self.lanes[lane]
            .iter()
            .try_for_each(|socket| open(socket, self.backlog))?;
        self.steer(self.front)
    }

    /// Undoes what an app may have done to the lane that it shares with zso: turned its
    /// signals off, shortened its queue, or removed its path.
    pub fn mend(&mut self, lane: Lane) -> io::Result<()> {
        let Some(socket) = &self.lanes[lane] else {
            return Ok(());
        };
        if fcntl(socket, FcntlArg::F_GETFL)? & OFlag::O_ASYNC.bits() == 0 {
            self.tallies[lane].go_blind();
            arm(socket)?;
        }
        if !self.is_shut(lane) {
            socket.listen(self.backlog)?;
        }
        match &self.place {
            Place::Unix(path) if !self.sealed => path.point_to(self.front),
            Place::Unix(_) | Place::Tcp { .. } => Ok(()),
        }
    }

    /// Read the arrival signals first.
    pub fn look(&mut self, lane: Lane, diag: &Diag) -> Queue {
        let length = self.queue_length(lane, diag);
        self.tallies[lane].look(length)
    }

    /// How many clients wait, without using up what the next look has to tell.
    pub fn waiting(&mut self, lane: Lane, diag: &Diag) -> u32 {
        let length = self.queue_length(lane, diag);
        self.tallies[lane].compare(length)
    }

    fn queue_length(&self, lane: Lane, diag: &Diag) -> u32 {
        let Some(socket) = self.socket(lane) else {
            return 0;
        };
        let any = || sys::poll_now(socket, PollFlags::POLLIN) == PollFlags::POLLIN;
        let length = match &self.place {
            Place::Tcp { .. } => sys::accept_queue_length(socket),
            Place::Unix(_) if any() => diag.unix_queue_length(inode(socket) as u32),
            Place::Unix(_) => Ok(0),
        };
        length.unwrap_or_else(|_| any().into())
    }

    /// Where zso itself reaches the front lane.
    pub fn reachable(&self) -> io::Result<SockAddr> {
        match &self.place {
            Place::Tcp { address, .. } => Ok(tcp::reachable(*address).into()),
            Place::Unix(path) => path.address(),
        }
    }

    /// Connects and hangs up, if the queue is empty, so that an app has something to accept.
    pub fn probe(&mut self, diag: &Diag) -> io::Result<()> {
        if self.queue_length(self.front, diag) == 0 {
            let address = self.reachable()?;
            Socket::new(address.domain(), Type::STREAM, None)?
                .connect_timeout(&address, PROBE_TIMEOUT)?;
            self.tallies[self.front].probe();
        }
        Ok(())
    }

    /// Takes one client from the lane's queue.
    pub fn accept(&mut self, lane: Lane) -> io::Result<Socket> {
        let socket = self.lanes[lane].as_ref().ok_or(io::ErrorKind::WouldBlock)?;
        // An app that has the lane may want it blocking, and could take the client first.
        let blocking = !socket.nonblocking()?;
        if blocking {
            sys::set_nonblocking(socket.as_fd(), true)?;
        }
        let client = socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        if blocking {
            sys::set_nonblocking(socket.as_fd(), false)?;
        }
        let (client, _) = client?;
        self.tallies[lane].remove();
        Ok(client)
    }

    /// The connections of both lanes, but for those of Unix clients in other network
    /// namespaces, which the kernel files under the client's.
    pub fn connections(&self, diag: &Diag) -> io::Result<Vec<Seen>> {
        if let Place::Tcp { address, .. } = self.place {
            return diag.tcp_connections(address);
        }
        // An accepted socket is bound to the same file as its listener.
        fn file(socket: &UnixResponse) -> Option<&Nla> {
            socket.nlas.iter().find(|nla| matches!(nla, Nla::Vfs(_)))
        }
        let sockets = diag.unix_sockets()?;
        let lanes: Vec<u64> = self
            .lanes
            .0
            .iter()
            .flatten()
            .map(|lane| inode(lane.as_fd()))
            .collect();
        let (lanes, others): (Vec<_>, Vec<_>) = sockets
            .iter()
            .partition(|socket| lanes.contains(&socket.header.inode.into()));
        let files: Vec<&Nla> = lanes.into_iter().filter_map(file).collect();
        let accepted = others
            .into_iter()
            .filter(|socket| file(socket).is_some_and(|f| files.contains(&f)));
        Ok(accepted
            .map(|socket| Seen::unix(socket.header.inode.into()))
            .collect())
    }

    /// Whether `socket` is a Unix connection that was accepted from this address.
    pub fn has_accepted(&self, socket: &Socket) -> bool {
        let name = |socket: &Socket| socket.local_addr().ok().filter(SockAddr::is_unix);
        let is_lane = |own: SockAddr| {
            self.lanes
                .0
                .iter()
                .flatten()
                .filter_map(name)
                .any(|lane| lane == own)
        };
        socket.is_listener().is_ok_and(|listens| !listens) && name(socket).is_some_and(is_lane)
    }
}

/// Signals come first, so that no arrival goes uncounted.
fn open(lane: &Socket, backlog: i32) -> io::Result<()> {
    arm(lane)?;
    lane.listen(backlog)
}

fn arm(lane: &Socket) -> io::Result<()> {
    sys::route_signal(lane.as_fd(), arrival_signal())?;
    sys::enable_signals(lane.as_fd())
}
