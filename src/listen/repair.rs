//! Undoes what an app has done to the lane that it shares with zso, and what anybody has done to
//! the files of a Unix address.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::PollFlags;
use socket2::{Domain, Socket, Type};

use super::counter::{ArrivalCounter, ArrivalCounters};
use super::inet::InetSocket;
use super::listener::{Endpoint, Listener, arm};
use crate::protocol::{Lane, PerLane};
use crate::sys::multicast::move_memberships;
use crate::sys::socket as sys;
use crate::sys::socket_options::copy_options;

impl Listener {
    /// Takes a lane back from an instance, which may have set options on it, shut it down or, with
    /// UDP, connected it to one client.
    pub fn revive(&mut self, lane: Lane) -> io::Result<()> {
        self.aside.take_if(|aside| aside.lane == lane);
        self.reset_options(lane);
        let connected = self.is_udp()
            && self.lanes[lane]
                .as_ref()
                .is_some_and(|socket| socket.peer_addr().is_ok());
        if self.is_shut(lane) || connected {
            self.replace(lane)?;
            self.point(None)?;
        }
        self.set_traps()
    }

    /// A socket unit's lane has options that zso does not know, and keeps them all.
    pub fn reset_options(&self, lane: Lane) {
        let is_shared = !self.settings.handoff.zso_accepts() && self.unit_lane() != Some(lane);
        let Some(socket) = self.socket(lane).filter(|_| is_shared) else {
            return;
        };
        let new = match &self.place {
            Endpoint::Inet(port) => port.socket(),
            Endpoint::Unix(_) => Socket::new(Domain::UNIX, Type::STREAM, None),
        };
        if let Ok(new) = new {
            copy_options(new.as_fd(), socket);
        }
        // The next instance could not join them again.
        if self.is_udp() {
            move_memberships(socket, None);
        }
    }

    /// Replaces the lanes of an IPv4 UDP address with IPv6 sockets that serve just that address, or
    /// the other way round. The datagrams in their queues are lost.
    pub fn switch_family(&mut self) -> io::Result<()> {
        let (Endpoint::Inet(before), None) = (&self.place, self.unit_lane()) else {
            return Err(io::Error::other("it belongs to a socket unit"));
        };
        let (before, old) = (*before, std::mem::take(&mut self.lanes));
        self.place = Endpoint::Inet(InetSocket {
            is_mapped: !before.is_mapped,
            ..before
        });
        let beside: Vec<&Socket> = old.0.iter().flatten().collect();
        for lane in [before.eldest, !before.eldest] {
            match old[lane].as_ref().map(|_| self.new_lane(&beside)) {
                Some(Ok(socket)) => self.lanes[lane] = socket,
                Some(Err(error)) => {
                    (self.place, self.lanes) = (Endpoint::Inet(before), old);
                    return Err(error);
                }
                None => {}
            }
        }
        self.counters = ArrivalCounters::default();
        self.point(None)?;
        // The instance has inherited one of them.
        (beside.into_iter()).try_for_each(|old| sys::make_unreachable(old.as_fd()))
    }

    fn replace(&mut self, lane: Lane) -> io::Result<()> {
        self.counters[lane] = ArrivalCounter::default();
        match &mut self.place {
            // The new socket joins last, and takes the old one's place when that leaves.
            Endpoint::Inet(InetSocket { is_udp: true, .. }) => {
                self.lanes[lane] = self.new_lane(&[])?
            }
            Endpoint::Inet(_) if self.traps.is_some() => return self.rejoin(lane),
            Endpoint::Inet(port) => {
                // The lane has left the group and joins it last. The program must know that
                // before the lane can be picked.
                match &self.lanes[!lane] {
                    Some(other) if !sys::is_shut(other.as_fd()) => {
                        port.eldest = !lane;
                        port.steer(other, self.front, self.share, None, None)?;
                    }
                    Some(_) | None => port.eldest = lane,
                }
            }
            Endpoint::Unix(path) => self.lanes[lane] = Some(path.bind_again(lane)?),
        }
        self.lanes[lane]
            .iter()
            .try_for_each(|socket| arm(socket).and_then(|()| self.listen(socket)))
    }

    /// Puts a Unix address back after files or folders were deleted. A lane with no name left is
    /// replaced, unless it is `taken` or has clients. Returns those that have to wait.
    pub fn recover(
        &mut self,
        state_dir: &Rc<OwnedFd>,
        taken: PerLane<bool>,
    ) -> io::Result<Vec<Lane>> {
        let (Endpoint::Unix(path), false) = (&mut self.place, self.sealed) else {
            return Ok(Vec::new());
        };
        let has_clients =
            |socket: &Socket| sys::poll_now(socket.as_fd(), PollFlags::POLLIN) == PollFlags::POLLIN;
        let (waiting, free): (Vec<Lane>, Vec<Lane>) = (path.recover(state_dir)?.into_iter())
            .partition(|&lane| taken[lane] || self.lanes[lane].as_ref().is_some_and(has_clients));
        for lane in free {
            self.replace(lane)?;
        }
        if !waiting.contains(&self.front) {
            self.point(None)?;
        }
        Ok(waiting)
    }

    /// Undoes what an app may have done to the lane that it shares with zso: turned its
    /// signals off, shortened its queue, or removed its path.
    pub fn mend(&mut self, lane: Lane) -> io::Result<()> {
        let Some(socket) = &self.lanes[lane] else {
            return Ok(());
        };
        if fcntl(socket, FcntlArg::F_GETFL)? & OFlag::O_ASYNC.bits() == 0 {
            self.counters[lane].mark_count_lost();
            arm(socket)?;
        }
        self.keep_backlog(socket, false)?;
        if self.is_unix() {
            self.point(None)
        } else {
            Ok(())
        }
    }
}
