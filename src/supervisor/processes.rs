//! Knows which instance or job each tree of processes belongs to.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::BorrowedFd;

use super::ids::{AppId, InstanceId};
use crate::process::{ChildExit, Launch, ProcessTracker, Tag};
use crate::sys::spawn::SeccompFd;

#[derive(Clone, Copy)]
pub enum Owner {
    Instance(InstanceId),
    Job(usize),
    Supervisor,
}

pub struct Processes {
    pub tracker: ProcessTracker,
    owners: HashMap<Tag, Owner>,
    /// The apps whose processes have been told to stand still since the last SIGCHLD.
    suspending: BTreeSet<AppId>,
    /// In the supervisor's own trees, until each is asked for.
    own_exits: Vec<ChildExit>,
}

impl Processes {
    pub fn new(tracker: ProcessTracker) -> Processes {
        Processes {
            tracker,
            owners: HashMap::new(),
            suspending: BTreeSet::new(),
            own_exits: Vec::new(),
        }
    }

    /// `fds` become the new tree's descriptors 0, 1, 2…, with /dev/null for `None`.
    pub fn spawn(
        &mut self,
        owner: Owner,
        launch: Launch,
        fds: &[Option<BorrowedFd<'_>>],
    ) -> io::Result<(Tag, SeccompFd)> {
        let (tag, notifier) = self.tracker.spawn(launch, fds)?;
        self.owners.insert(tag, owner);
        Ok((tag, notifier))
    }

    pub fn reap(&mut self) -> Vec<(Owner, ChildExit)> {
        let with_owner = |death: ChildExit| {
            let owner = match death.gone {
                true => self.owners.remove(&death.tag),
                false => self.owners.get(&death.tag).copied(),
            };
            Some((owner?, death))
        };
        self.tracker
            .reap()
            .into_iter()
            .filter_map(with_owner)
            .collect()
    }

    pub fn keep_own_exit(&mut self, exit: ChildExit) {
        self.own_exits.push(exit);
    }

    pub fn take_own_exit(&mut self, tag: Tag) -> Option<ChildExit> {
        let index = self.own_exits.iter().position(|exit| exit.tag == tag)?;
        Some(self.own_exits.remove(index))
    }

    /// A process that stops raises SIGCHLD too, which is sooner than the app's next timer.
    pub fn expect_suspension(&mut self, app: AppId) {
        self.suspending.insert(app);
    }

    pub fn take_suspending(&mut self) -> BTreeSet<AppId> {
        std::mem::take(&mut self.suspending)
    }

    pub fn shrink(&mut self) {
        self.owners.shrink_to(4);
        self.tracker.shrink();
    }
}
