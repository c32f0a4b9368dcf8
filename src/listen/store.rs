//! Keeps a copy of every lane in systemd's descriptor store, where its queue outlives zso.
//!
//! A descriptor's name holds what the next zso could not learn from the socket. Nothing is sent
//! from here: the supervisor passes the changes on.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::hash::Hasher;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::{env, fmt};

use crate::protocol::{Lane, PerLane};

/// `FileDescriptorStoreMax` in the shipped units. This many names fit in one variable.
const CAPACITY: usize = 4096;

/// Stands for a configured address that the socket does not tell: port 0, or a path.
pub type AddressKey = u64;

/// The same in every build of zso, since the next zso may be a newer one.
pub(super) fn stable_key(parts: &[&[u8]]) -> AddressKey {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(&parts.join(&0));
    hasher.finish()
}

/// Written as `@INODE`, then `!` for a trap, then `+` for the second, then `=KEY`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FdName {
    /// Of the socket or, for a Unix lane, of its file.
    pub(super) inode: u32,
    pub(super) is_trap: bool,
    /// It has joined its group after the other lane or trap, or has the second spare link.
    pub(super) is_second: bool,
    pub(super) key: Option<AddressKey>,
}

impl FdName {
    pub(super) fn parse(text: &str) -> Option<FdName> {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let text = text.strip_prefix('@')?;
        let (text, key) = match text.split_once('=') {
            Some((text, key)) => (text, Some(hex(key)?)),
            None => (text, None),
        };
        Some(FdName {
            inode: hex(text.trim_end_matches(['!', '+']))? as u32,
            is_trap: text.contains('!'),
            is_second: text.ends_with('+'),
            key,
        })
    }
}

impl fmt::Display for FdName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "@{:x}{}{}",
            self.inode,
            if self.is_trap { "!" } else { "" },
            if self.is_second { "+" } else { "" }
        )?;
        self.key.map_or(Ok(()), |key| write!(f, "={key:x}"))
    }
}

pub enum StoreChange {
    Add(FdName, OwnedFd),
    Remove(FdName),
}

pub struct FdStore {
    pub changes: RefCell<VecDeque<StoreChange>>,
    room: Cell<usize>,
    was_full: Cell<bool>,
}

impl FdStore {
    /// Only systemd 254 and later say how large the store is.
    pub fn new() -> Rc<FdStore> {
        let stated = env::var("FDSTORE").ok().and_then(|size| size.parse().ok());
        let room = Cell::new(stated.unwrap_or(CAPACITY).min(CAPACITY));
        Rc::new(FdStore {
            changes: RefCell::default(),
            room,
            was_full: Cell::new(false),
        })
    }

    /// Counts a descriptor that an earlier zso has stored.
    pub(super) fn count(&self) {
        self.room.set(self.room.get().saturating_sub(1));
    }

    /// Has the store hold `wanted` in place of what it holds as `stored`.
    pub(super) fn update(
        &self,
        stored: &mut Option<FdName>,
        wanted: Option<(FdName, BorrowedFd<'_>)>,
    ) {
        if *stored != wanted.map(|it| it.0) {
            // systemd does not take a socket that it has, whatever the name.
            stored.iter().for_each(|&old| self.remove(old));
            *stored = wanted.and_then(|(name, it)| self.add(name, it.try_clone_to_owned().ok()?));
        }
    }

    fn add(&self, name: FdName, copy: OwnedFd) -> Option<FdName> {
        if self.room.get() == 0 {
            if !self.was_full.replace(true) {
                log::warn!(
                    "systemd's descriptor store is full; some addresses will refuse new clients while zso restarts"
                );
            }
            return None;
        }
        self.count();
        self.changes
            .borrow_mut()
            .push_back(StoreChange::Add(name, copy));
        Some(name)
    }

    pub(super) fn remove(&self, name: FdName) {
        self.room.set(self.room.get() + 1);
        self.changes
            .borrow_mut()
            .push_back(StoreChange::Remove(name));
    }
}

/// Who else holds a listener's lanes.
#[derive(Default)]
pub(super) struct StoredLanes {
    pub store: Option<Rc<FdStore>>,
    pub names: PerLane<Option<FdName>>,
    pub trap_names: [Option<FdName>; 2],
    /// The lane that a socket unit owns, and its inode, since the lane may have to be replaced.
    pub unit: Option<(Lane, u64)>,
    /// zso has done with the unit's lane, where new clients queue for the next zso.
    pub is_returned: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_and_no_unit_has_one_like_it() {
        for (is_second, key) in [(false, None), (true, None), (true, Some(AddressKey::MAX))] {
            let name = FdName {
                inode: u32::MAX,
                is_trap: key.is_some(),
                is_second,
                key,
            };
            assert_eq!(FdName::parse(&name.to_string()), Some(name));
            assert!((name.to_string().len() + 1) * CAPACITY < 127 << 10);
        }
        assert_eq!(FdName::parse("zso.socket"), None);
    }
}
