//! `allowFrom` without a privilege: the group's program sends all other clients to a further
//! member, the trap, from which zso resets them.
//!
//! When a member leaves a group, the last one takes its number. So a second trap comes last, and
//! stands in for a lane that an app shuts down: no lane ever gets a trap's number.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use socket2::{Domain, Socket, Type};

use super::counter::ArrivalCounters;
use super::listener::{Endpoint, Listener, arm};
use super::programs;
use crate::protocol::Lane;
use crate::sys::socket::{self as sys, Program};

const CATCHES_PER_TURN: usize = 64;

/// Many kernels want `CAP_NET_ADMIN` for that.
static MAY_FILTER_TCP: LazyLock<bool> = LazyLock::new(|| {
    Socket::new(Domain::IPV4, Type::STREAM, None)
        .and_then(|it| sys::attach(it.as_fd(), Program::Filter, &programs::filter(None, None)))
        .is_ok()
});

/// In the order of their numbers.
pub type Traps = [Socket; 2];

/// Closing would not do, since an instance may have a copy.
fn leave_group(member: &Socket) {
    // It fails if it has left already.
    let _ = member.shutdown(Shutdown::Both);
}

impl Listener {
    /// An app that accepts by itself has a filter where it can, which costs zso nothing.
    pub(super) fn needs_traps(&self) -> bool {
        self.settings.allow_from.is_some()
            && self.address().is_tcp()
            && (self.settings.handoff.zso_accepts() || !*MAY_FILTER_TCP)
    }

    pub fn traps(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.traps
            .as_deref()
            .into_iter()
            .flatten()
            .map(Socket::as_fd)
    }

    fn new_trap(&mut self) -> io::Result<Socket> {
        let trap = self.new_lane(&[])?.ok_or(io::ErrorKind::Unsupported)?;
        sys::set_signals(trap.as_fd(), false)?;
        Ok(trap)
    }

    /// Takes on those that an earlier zso has stored, unless the store was too full for a member.
    pub(super) fn resume_traps(&mut self, traps: [Option<Socket>; 2]) {
        match traps {
            [Some(first), Some(second)] if self.lanes.0.iter().all(Option::is_some) => {
                self.traps = Some(Box::new([first, second]))
            }
            traps => traps.iter().flatten().for_each(leave_group),
        }
    }

    /// Adds or removes the traps, unless that has to wait until the group has just its lanes.
    pub fn set_traps(&mut self) -> io::Result<()> {
        if self.needs_traps() == self.traps.is_some()
            || self.aside.is_some()
            || Lane::BOTH.into_iter().any(|lane| self.is_shut(lane))
        {
            return Ok(());
        }
        let old = self.traps.take();
        if old.is_none() {
            Lane::BOTH.into_iter().try_for_each(|it| self.open(it))?;
            self.traps = Some(Box::new([self.new_trap()?, self.new_trap()?]));
        }
        // They must be out of the program before they leave.
        self.point(None)?;
        old.as_deref().into_iter().flatten().for_each(leave_group);
        Ok(())
    }

    /// Has a lane that is not listening take its number back from the trap that stands in for it.
    pub(super) fn rejoin(&mut self, lane: Lane) -> io::Result<()> {
        match &self.traps {
            Some(traps) if !self.is_shut(!lane) => {
                self.take_place(lane, &traps[1])?;
                self.listen(&traps[1])
            }
            Some(_) | None => self.form_group(),
        }
    }

    /// Makes the whole group while neither lane listens, so that none is ever without the program.
    pub(super) fn form_group(&mut self) -> io::Result<()> {
        let old = self.traps.take();
        old.as_deref().into_iter().flatten().for_each(leave_group);
        if let Endpoint::Inet(port) = &mut self.place {
            port.eldest = Lane::A;
        }
        let [first, second] = [self.new_trap()?, self.new_trap()?];
        self.traps = Some(Box::new([self.new_trap()?, second]));
        self.counters = ArrivalCounters::default();
        self.point(None)?;
        self.take_place(Lane::A, &first)?;
        self.rejoin(Lane::B)
    }

    fn take_place(&self, lane: Lane, stand_in: &Socket) -> io::Result<()> {
        let socket = self.lanes[lane].as_ref().ok_or(io::ErrorKind::NotFound)?;
        arm(socket)?;
        self.listen(socket)?;
        leave_group(stand_in);
        Ok(())
    }

    /// Resets the connections in the traps. Returns whether there may be more.
    pub fn empty_traps(&self) -> bool {
        let traps = self.traps.as_deref().into_iter().flatten();
        let caught = traps.flat_map(|trap| std::iter::from_fn(|| trap.accept().ok()));
        (caught.take(CATCHES_PER_TURN))
            .inspect(|(stranger, _)| _ = stranger.set_linger(Some(Duration::ZERO)))
            .count()
            == CATCHES_PER_TURN
    }

    /// A descriptor that keeps the traps open, should zso be killed before the instance that has
    /// it. They are in a message that nobody reads, so that the app cannot take one for a listener.
    pub fn trap_keeper(&self) -> io::Result<Option<OwnedFd>> {
        let traps: Vec<_> = self.traps().map(|it| it.as_raw_fd()).collect();
        if traps.is_empty() {
            return Ok(None);
        }
        let (sender, keeper) = UnixDatagram::pair()?;
        let (data, control) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&traps)]);
        sendmsg::<()>(sender.as_raw_fd(), &data, &control, MsgFlags::empty(), None)?;
        Ok(Some(keeper.into()))
    }
}
