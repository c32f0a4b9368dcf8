//! One address of an app: its lanes, and which of them new clients reach.
//!
//! A TCP lane is never closed while the address is served, because a handshake in flight ends
//! on the lane where it began.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use ipnet::IpNet;
use socket2::Socket;

use super::counter::ArrivalCounters;
use super::folder::Ownership;
use super::inet::InetSocket;
use super::programs;
use super::store::StoredLanes;
use super::trap::Traps;
use super::unix::SocketPath;
use crate::config::{Address, Settings};
use crate::protocol::{Lane, PerLane, Share};
use crate::sys::descriptors::{check_number, check_room};
use crate::sys::signals::arrival_signal;
use crate::sys::socket::{self as sys, Program};

/// The longest queue that the kernel allows.
static KERNELS_BACKLOG: LazyLock<u32> = LazyLock::new(|| {
    let text = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap_or_default();
    text.trim().parse().unwrap_or(u32::MAX)
});

pub struct Listener {
    pub(super) place: Endpoint,
    pub(super) lanes: PerLane<Option<Socket>>,
    pub(super) traps: Option<Box<Traps>>,
    pub(super) aside: Option<Box<ProbeListener>>,
    pub counters: ArrivalCounters,
    pub(super) settings: Arc<Settings>,
    pub(super) front: Lane,
    /// Of the new clients, those that go to the other lane.
    pub(super) share: Share,
    pub(super) sealed: bool,
    pub(super) next_owner: NextOwner,
    pub(super) stored_lanes: Option<Box<StoredLanes>>,
}

/// Who gets the socket, with its queue, when its app has stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextOwner {
    Nobody,
    /// An app of the reloaded file.
    App,
    /// zso is stopping, so only the socket unit that it came from, if any.
    SocketUnit,
    /// zso is restarting.
    Zso,
    /// zso is about to execute another version of itself, which inherits every lane.
    Upgrade,
}

/// A listener that only zso's probes reach.
pub(super) struct ProbeListener {
    /// The lane that it stands in for.
    pub lane: Lane,
    pub socket: Socket,
    /// A Unix socket's file, which has no name.
    pub file: Option<OwnedFd>,
}

pub(super) enum Endpoint {
    Inet(InetSocket),
    Unix(Box<SocketPath>),
}

impl Listener {
    /// `closing` are listeners of zso's own on the same port, with which this one may overlap.
    pub fn bind(
        address: &Address,
        settings: &Arc<Settings>,
        owner: Ownership,
        state_dir: &Rc<OwnedFd>,
        closing: &[&Listener],
    ) -> io::Result<Listener> {
        let (place, lanes) = match *address {
            Address::Tcp(inet) | Address::Udp(inet) => (
                Endpoint::Inet(InetSocket {
                    address: inet,
                    is_udp: address.is_udp(),
                    is_mapped: false,
                    eldest: Lane::A,
                }),
                PerLane::default(),
            ),
            Address::Unix(ref path) => {
                check_room()?;
                let mut path = SocketPath::new(path, settings.socket_mode, owner, state_dir)?;
                let lanes = PerLane(path.bind_lanes()?.0.map(Some));
                (Endpoint::Unix(Box::new(path)), lanes)
            }
        };
        let mut listener = Listener::of(place, lanes, settings);
        for lane in listener.lanes.0.iter().flatten() {
            arm(lane)?;
            listener.listen(lane)?;
        }
        if !listener.is_unix() {
            let closing: Vec<&Socket> = closing
                .iter()
                .flat_map(|other| other.lanes.0.iter().flatten())
                .collect();
            if listener.needs_traps() {
                for lane in Lane::BOTH {
                    listener.lanes[lane] = listener.bind_lane(&closing)?;
                }
                listener.form_group()?;
            } else {
                listener.lanes[Lane::A] = listener.new_lane(&closing)?;
            }
        }
        listener.complete()?;
        Ok(listener)
    }

    pub(super) fn of(
        place: Endpoint,
        lanes: PerLane<Option<Socket>>,
        settings: &Arc<Settings>,
    ) -> Listener {
        Listener {
            place,
            lanes,
            counters: ArrivalCounters::default(),
            settings: settings.clone(),
            front: Lane::A,
            share: Share::NONE,
            sealed: false,
            next_owner: NextOwner::Nobody,
            traps: None,
            aside: None,
            stored_lanes: None,
        }
    }

    /// Takes on the settings of a reloaded file, or of another app.
    pub fn configure(&mut self, settings: &Arc<Settings>, owner: Ownership) -> io::Result<()> {
        let was_filtered = self.is_filtered();
        let is_resized = settings.backlog != self.settings.backlog;
        self.settings = settings.clone();
        let needs_filter = was_filtered || self.is_filtered();
        match &mut self.place {
            Endpoint::Unix(path) => path.set_access(settings.socket_mode, owner)?,
            Endpoint::Inet(_) if needs_filter => self.filter(None)?,
            Endpoint::Inet(_) => {}
        }
        self.complete()?;
        self.lanes
            .0
            .iter()
            .flatten()
            .try_for_each(|lane| self.keep_backlog(lane, is_resized))
    }

    /// Lets go of its own copy of settings that are equal to these.
    pub fn share_settings(&mut self, settings: &Arc<Settings>) {
        self.settings = settings.clone();
    }

    pub fn front(&self) -> Lane {
        self.front
    }

    /// The address with its real port.
    pub fn address(&self) -> Address {
        match &self.place {
            Endpoint::Inet(port) => port.address(),
            Endpoint::Unix(path) => Address::Unix(path.path().into()),
        }
    }

    pub fn is_udp(&self) -> bool {
        matches!(self.place, Endpoint::Inet(InetSocket { is_udp: true, .. }))
    }

    pub fn is_unix(&self) -> bool {
        matches!(self.place, Endpoint::Unix(_))
    }

    pub fn socket(&self, lane: Lane) -> Option<BorrowedFd<'_>> {
        self.lanes[lane].as_ref().map(Socket::as_fd)
    }

    /// Makes the lane, unless it exists. The second is made when it is first needed.
    pub fn open(&mut self, lane: Lane) -> io::Result<()> {
        if self.lanes[lane].is_none() {
            self.lanes[lane] = self.new_lane(&[])?;
            self.point(None)?;
        }
        Ok(())
    }

    /// Makes the group's further members that the settings call for.
    pub(super) fn complete(&mut self) -> io::Result<()> {
        // A new lane can get a client before the program is attached. So where no client may
        // reach an instance early, it is not made at the very moment that clients come.
        if self.settings.delays_clients_until_ready() {
            self.open(!self.front)?;
        }
        self.set_traps()
    }

    pub(super) fn new_lane(&mut self, others: &[&Socket]) -> io::Result<Option<Socket>> {
        let socket = self.bind_lane(others)?;
        socket.iter().try_for_each(|it| self.listen(it))?;
        Ok(socket)
    }

    /// Filter and signals come first, so that no stranger gets in and no client goes uncounted.
    fn bind_lane(&mut self, others: &[&Socket]) -> io::Result<Option<Socket>> {
        let Endpoint::Inet(mut port) = self.place else {
            return Ok(None);
        };
        let socket = port.socket()?;
        // An address that is served gets its further lanes even from the reserve.
        if self.lanes.0.iter().all(Option::is_none) {
            check_number(socket.as_fd())?;
        }
        if self.is_filtered() {
            sys::attach(
                socket.as_fd(),
                Program::Filter,
                &programs::filter(self.admitted(), None),
            )?;
        }
        arm(&socket)?;
        let beside: Vec<&Socket> = self
            .lanes
            .0
            .iter()
            .flatten()
            .chain(others.iter().copied())
            .collect();
        if beside.is_empty() {
            port.bind_first(&socket)?
        } else {
            port.bind_beside(&socket, &beside)?
        }
        if self.sealed && !self.is_udp() {
            sys::make_unreachable(socket.as_fd())?;
        }
        self.place = Endpoint::Inet(port);
        Ok(Some(socket))
    }

    /// The kernel lowers the backlog to its maximum.
    pub(super) fn listen(&self, lane: &Socket) -> io::Result<()> {
        if self.is_udp() {
            Ok(())
        } else {
            lane.listen(self.backlog() as i32)
        }
    }

    /// Listens again only where needed: should the app shut the lane down just now, `listen`
    /// would move it to the end of its group unnoticed.
    pub(super) fn keep_backlog(&self, lane: &Socket, is_resized: bool) -> io::Result<()> {
        let is_whole = |(_, backlog)| backlog >= self.backlog().min(*KERNELS_BACKLOG);
        let is_kept = !is_resized && sys::accept_queue(lane.as_fd()).is_ok_and(is_whole);
        if !is_kept && !sys::is_shut(lane.as_fd()) {
            self.listen(lane)?;
        }
        Ok(())
    }

    pub(super) fn backlog(&self) -> u32 {
        self.settings
            .backlog
            .map_or(i32::MAX as u32, NonZeroU32::get)
    }

    /// Sends new clients to `front`, and `share` of them to the other lane. A Unix path cannot
    /// be shared.
    pub fn steer(&mut self, front: Lane, share: Share) -> io::Result<()> {
        let before = (self.front, self.share);
        let (front, share) = self
            .returned_lane()
            .map_or((front, share), |lane| (lane, Share::NONE));
        (self.front, self.share) = (front, share);
        let steered = if self.lanes[front].is_none() {
            self.open(front)
        } else {
            self.point(None)
        };
        if self.lanes[front].is_none() {
            (self.front, self.share) = before;
        }
        steered
    }

    /// Tells the kernel where new clients go.
    pub(super) fn point(&self, exception: Option<(SocketAddr, Option<Lane>)>) -> io::Result<()> {
        match (
            &self.place,
            &self.lanes[self.front],
            &self.lanes[!self.front],
        ) {
            (Endpoint::Unix(path), ..) if !self.sealed => path.point_to(self.front),
            (Endpoint::Inet(port), Some(front), Some(back)) => {
                // A lane that was shut down has left the group.
                let member = match &self.traps {
                    Some(traps) => &traps[0],
                    None if sys::is_shut(front.as_fd()) => back,
                    None => front,
                };
                let allowed = self.traps.as_ref().and(self.settings.allow_from.as_deref());
                let aside = programs::THIRD + self.traps().count() as u32;
                let number = |lane: Option<Lane>| lane.map_or(aside, |it| port.number(it));
                let exception = exception.map(|(source, lane)| (source, number(lane)));
                port.steer(member, self.front, self.share, allowed, exception)
            }
            (Endpoint::Unix(_) | Endpoint::Inet(_), ..) => Ok(()),
        }
    }

    /// Turns new clients away for good. Those that are queued can still be served.
    pub fn seal(&mut self) -> io::Result<()> {
        self.reclaim();
        if let Some(lane) = self.unit_lane() {
            return self.give_back(lane);
        }
        self.sealed = true;
        match &self.place {
            Endpoint::Unix(path) => path.withdraw(),
            // An unreachable socket could not send its replies either.
            Endpoint::Inet(port) if port.is_udp => self.filter(None)?,
            Endpoint::Inet(_) => (self.lanes.0.iter().flatten().map(Socket::as_fd))
                .chain(self.traps())
                .try_for_each(sys::make_unreachable)?,
        }
        Ok(())
    }

    /// Who gets past the lanes' filter, if they have one.
    fn admitted(&self) -> Option<&[IpNet]> {
        match self.sealed && self.is_udp() {
            true => Some(&[]),
            false => self
                .settings
                .allow_from
                .as_deref()
                .filter(|_| !self.needs_traps()),
        }
    }

    pub(super) fn is_filtered(&self) -> bool {
        self.admitted().is_some()
    }

    pub(super) fn filter(&self, exception: Option<SocketAddr>) -> io::Result<()> {
        let program = programs::filter(self.admitted(), exception);
        self.lanes
            .0
            .iter()
            .flatten()
            .try_for_each(|lane| sys::attach(lane.as_fd(), Program::Filter, &program))
    }

    /// Whether an app has called `shutdown` on the lane.
    pub fn is_shut(&self, lane: Lane) -> bool {
        self.socket(lane).is_some_and(sys::is_shut)
    }
}

pub(super) fn arm(lane: &Socket) -> io::Result<()> {
    sys::route_signal(lane.as_fd(), arrival_signal())?;
    sys::set_signals(lane.as_fd(), true)
}
