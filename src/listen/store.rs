//! Keeps a copy of every lane in systemd's descriptor store, where its queue outlives zso.
//!
//! A descriptor's name holds what the next zso could not learn from the socket. Nothing is sent
//! from here: the supervisor passes the changes on.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::Hasher;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::{env, fmt, io};

use super::listener::{Listener, Place};
use crate::protocol::{Lane, PerLane, Share};
use crate::sys::socket::{inode, set_signals};

/// `FileDescriptorStoreMax` in the shipped units. This many names fit in one variable.
const CAPACITY: usize = 4096;

/// Stands for a configured address that the socket does not tell: port 0, or a path.
pub type Key = u64;

/// The same in every build of zso, since the next zso may be a newer one.
pub(super) fn stable_key(parts: &[&[u8]]) -> Key {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(&parts.join(&0));
    hasher.finish()
}

/// Written as `@INODE`, then `+` for the second lane, then `=KEY`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Name {
    /// Of the socket or, for a Unix lane, of its file.
    pub(super) inode: u32,
    /// It has joined its group after the other lane, or has the second spare link.
    pub(super) is_second: bool,
    pub(super) key: Option<Key>,
}

impl Name {
    pub(super) fn parse(text: &str) -> Option<Name> {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let text = text.strip_prefix('@')?;
        let (text, key) = match text.split_once('=') {
            Some((text, key)) => (text, Some(hex(key)?)),
            None => (text, None),
        };
        Some(Name {
            inode: hex(text.trim_end_matches('+'))? as u32,
            is_second: text.ends_with('+'),
            key,
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "@{:x}{}",
            self.inode,
            if self.is_second { "+" } else { "" }
        )?;
        self.key.map_or(Ok(()), |key| write!(f, "={key:x}"))
    }
}

pub enum Change {
    Add(Name, OwnedFd),
    Remove(Name),
}

pub struct Store {
    pub changes: RefCell<VecDeque<Change>>,
    room: Cell<usize>,
    was_full: Cell<bool>,
}

impl Store {
    /// Only systemd 254 and later say how large the store is.
    pub fn new() -> Rc<Store> {
        let stated = env::var("FDSTORE").ok().and_then(|size| size.parse().ok());
        let room = Cell::new(stated.unwrap_or(CAPACITY).min(CAPACITY));
        Rc::new(Store {
            changes: RefCell::default(),
            room,
            was_full: Cell::new(false),
        })
    }

    /// Counts a descriptor that an earlier zso has stored.
    pub(super) fn count(&self) {
        self.room.set(self.room.get().saturating_sub(1));
    }

    fn add(&self, name: Name, copy: OwnedFd) -> Option<Name> {
        if self.room.get() == 0 {
            if !self.was_full.replace(true) {
                log::warn!(
                    "systemd's descriptor store is full; some addresses will refuse new clients while zso restarts"
                );
            }
            return None;
        }
        self.count();
        self.changes.borrow_mut().push_back(Change::Add(name, copy));
        Some(name)
    }

    pub(super) fn remove(&self, name: Name) {
        self.room.set(self.room.get() + 1);
        self.changes.borrow_mut().push_back(Change::Remove(name));
    }
}

/// Who else holds a listener's lanes.
#[derive(Default)]
pub(super) struct Custody {
    pub store: Option<Rc<Store>>,
    pub names: PerLane<Option<Name>>,
    /// The lane that a socket unit owns, and its inode, since the lane may have to be replaced.
    pub unit: Option<(Lane, u64)>,
    /// zso has done with the unit's lane, where new clients queue for the next zso.
    pub is_returned: bool,
}

impl Listener {
    /// Brings the store up to date with the lanes.
    pub fn deposit(&mut self, store: &Rc<Store>, key: Option<Key>) {
        if self.is_closing() {
            return;
        }
        let unit = self.unit_lane();
        let custody = self.custody.get_or_insert_default();
        custody.store.get_or_insert_with(|| store.clone());
        for lane in Lane::BOTH.into_iter().filter(|&lane| unit != Some(lane)) {
            let Some(socket) = &self.lanes[lane] else {
                continue;
            };
            let socket = socket.as_fd();
            let (inode, first) = match &self.place {
                Place::Inet(port) => (inode(socket), port.eldest),
                Place::Unix(path) => (path.inode(lane).unwrap_or(0), Lane::A),
            };
            let name = Name {
                inode: inode as u32,
                is_second: lane != first,
                key,
            };
            if custody.names[lane] != Some(name) {
                // systemd does not take a socket that it has, whatever the name.
                custody.names[lane]
                    .into_iter()
                    .for_each(|old| store.remove(old));
                custody.names[lane] = socket
                    .try_clone_to_owned()
                    .ok()
                    .and_then(|copy| store.add(name, copy));
            }
        }
        let stays = self.outlives_zso();
        if let Place::Unix(path) = &mut self.place {
            path.stays = stays;
        }
    }

    /// Takes the lanes out of the store, so that they close with zso's own descriptors.
    pub(super) fn reclaim(&mut self) {
        if let Some(Custody {
            store: Some(store),
            names,
            ..
        }) = self.custody.as_deref_mut()
        {
            std::mem::take(names)
                .0
                .into_iter()
                .flatten()
                .for_each(|name| store.remove(name));
        }
        if let Place::Unix(path) = &mut self.place {
            path.stays = false;
        }
    }

    /// Whether the next zso gets every lane.
    pub fn outlives_zso(&self) -> bool {
        self.custody.as_ref().is_some_and(|custody| {
            let is_held = |lane| custody.names[lane].is_some() || self.unit_lane() == Some(lane);
            !self.is_closing()
                && Lane::BOTH
                    .into_iter()
                    .all(|lane| self.lanes[lane].is_none() || is_held(lane))
        })
    }

    /// The lane that a socket unit owns.
    pub fn unit_lane(&self) -> Option<Lane> {
        let (lane, own) = self.custody.as_ref()?.unit?;
        (inode(self.socket(lane)?) == own).then_some(lane)
    }

    /// What a socket unit's lane gets in place of a seal: every new client, for the next zso.
    pub(super) fn give_back(&mut self, lane: Lane) -> io::Result<()> {
        self.custody.get_or_insert_default().is_returned = true;
        self.steer(lane, Share::NONE)?;
        self.socket(lane)
            .map_or(Ok(()), |socket| set_signals(socket, false))
    }

    pub fn returned_lane(&self) -> Option<Lane> {
        self.custody
            .as_ref()
            .filter(|custody| custody.is_returned)
            .and_then(|_| self.unit_lane())
    }

    /// Whether no new client can come for this zso.
    pub fn is_closing(&self) -> bool {
        self.sealed || self.returned_lane().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_and_no_unit_has_one_like_it() {
        for (is_second, key) in [(false, None), (true, None), (true, Some(Key::MAX))] {
            let name = Name {
                inode: u32::MAX,
                is_second,
                key,
            };
            assert_eq!(Name::parse(&name.to_string()), Some(name));
            assert!((name.to_string().len() + 1) * CAPACITY < 127 << 10);
        }
        assert_eq!(Name::parse("zso.socket"), None);
    }
}
