//! What becomes of a listener when its app stops: it closes, or stays open for the app's successor
//! or, through systemd or an exec, for the next zso.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use super::listener::{Endpoint, Listener, NextOwner};
use super::store::{AddressKey, FdName, FdStore, StoredLanes};
use crate::protocol::{Lane, Share};
use crate::sys::socket::{inode, set_signals};

fn trap_name(index: usize, trap: BorrowedFd<'_>, key: Option<AddressKey>) -> FdName {
    FdName {
        inode: inode(trap) as u32,
        is_trap: true,
        is_second: index == 1,
        key,
    }
}

impl Listener {
    pub fn set_next_owner(&mut self, next: NextOwner) {
        self.next_owner = next;
    }

    /// Whether it goes on queueing new clients while its instances drain. A socket unit's always
    /// does: it cannot be sealed, and an instance may be on its lane.
    pub fn has_next_owner(&self) -> bool {
        let is_units = self.unit_lane().is_some() && !self.is_closing();
        match self.next_owner {
            NextOwner::Nobody => false,
            NextOwner::App => true,
            NextOwner::SocketUnit => is_units,
            NextOwner::Zso => is_units || self.outlives_zso(),
            NextOwner::Upgrade => !self.is_closing(),
        }
    }

    /// What the next zso knows a lane by. `None` for a socket unit's, which has its own name.
    fn fd_name(&self, lane: Lane, key: Option<AddressKey>) -> Option<FdName> {
        let socket = self
            .socket(lane)
            .filter(|_| self.unit_lane() != Some(lane))?;
        let (inode, first) = match &self.place {
            Endpoint::Inet(port) => (inode(socket), port.eldest),
            Endpoint::Unix(path) => (path.inode(lane).unwrap_or(0), Lane::A),
        };
        Some(FdName {
            inode: inode as u32,
            is_trap: false,
            is_second: lane != first,
            key,
        })
    }

    /// Gives up its lanes and traps under the names that the store would have, and leaves their files.
    pub fn take_lanes(&mut self, key: Option<AddressKey>) -> Vec<(String, OwnedFd)> {
        if let Endpoint::Unix(path) = &mut self.place {
            path.stays = true;
        }
        let names = Lane::BOTH.map(|lane| (lane, self.fd_name(lane, key)));
        let take = |(lane, name): (Lane, Option<FdName>)| {
            let socket = self.lanes[lane].take()?;
            let _ = set_signals(socket.as_fd(), false);
            Some((name?.to_string(), socket.into()))
        };
        let traps = (self.traps.take().into_iter().flat_map(|it| *it).enumerate())
            .map(|(index, it)| (trap_name(index, it.as_fd(), key).to_string(), it.into()));
        names.into_iter().filter_map(take).chain(traps).collect()
    }

    /// Brings the store up to date with the lanes.
    pub fn deposit(&mut self, store: &Rc<FdStore>, key: Option<AddressKey>) {
        if self.is_closing() {
            return;
        }
        let names = Lane::BOTH.map(|lane| (lane, self.fd_name(lane, key)));
        let stored_lanes = self.stored_lanes.get_or_insert_default();
        stored_lanes.store.get_or_insert_with(|| store.clone());
        for (lane, name) in names {
            let (Some(name), Some(socket)) = (name, &self.lanes[lane]) else {
                continue;
            };
            let socket = socket.as_fd();
            store.update(&mut stored_lanes.names[lane], Some((name, socket)));
        }
        for (index, stored) in stored_lanes.trap_names.iter_mut().enumerate() {
            let trap = self.traps.as_ref().map(|traps| traps[index].as_fd());
            store.update(stored, trap.map(|it| (trap_name(index, it, key), it)));
        }
        let stays = self.outlives_zso();
        if let Endpoint::Unix(path) = &mut self.place {
            path.stays = stays;
        }
    }

    /// Takes the lanes out of the store, so that they close with zso's own descriptors.
    pub(super) fn reclaim(&mut self) {
        if let Some(StoredLanes {
            store: Some(store),
            names,
            trap_names,
            ..
        }) = self.stored_lanes.as_deref_mut()
        {
            (names.0.iter_mut().chain(trap_names)).for_each(|name| store.update(name, None));
        }
        if let Endpoint::Unix(path) = &mut self.place {
            path.stays = false;
        }
    }

    /// Whether the next zso gets every lane.
    pub fn outlives_zso(&self) -> bool {
        self.stored_lanes.as_ref().is_some_and(|stored_lanes| {
            let is_held =
                |lane| stored_lanes.names[lane].is_some() || self.unit_lane() == Some(lane);
            !self.is_closing()
                && Lane::BOTH
                    .into_iter()
                    .all(|lane| self.lanes[lane].is_none() || is_held(lane))
        })
    }

    /// The lane that a socket unit owns.
    pub fn unit_lane(&self) -> Option<Lane> {
        let (lane, own) = self.stored_lanes.as_ref()?.unit?;
        (inode(self.socket(lane)?) == own).then_some(lane)
    }

    /// What a socket unit's lane gets in place of a seal: every new client, for the next zso.
    pub(super) fn give_back(&mut self, lane: Lane) -> io::Result<()> {
        self.stored_lanes.get_or_insert_default().is_returned = true;
        self.steer(lane, Share::NONE)?;
        self.socket(lane)
            .map_or(Ok(()), |socket| set_signals(socket, false))
    }

    pub fn returned_lane(&self) -> Option<Lane> {
        self.stored_lanes
            .as_ref()
            .filter(|stored_lanes| stored_lanes.is_returned)
            .and_then(|_| self.unit_lane())
    }

    /// Whether no new client can come for this zso.
    pub fn is_closing(&self) -> bool {
        self.sealed || self.returned_lane().is_some()
    }
}
