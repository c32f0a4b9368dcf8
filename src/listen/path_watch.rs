//! Notices when the file of a Unix address is deleted or moved, or its folder is.
//!
//! It watches the lanes' own files, so nothing else that happens in a folder wakes zso.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::listener::{Endpoint, Listener};
use crate::protocol::Lane;

pub struct PathWatch(Inotify);

/// Those on the two lanes' files and on the folder. A file's ends when it is gone.
pub(super) type Watches = [Option<WatchDescriptor>; 3];

/// The watches that have fired, or `None` if they were too many to tell.
pub struct Changes(Option<Vec<WatchDescriptor>>);

impl PathWatch {
    pub fn open() -> io::Result<PathWatch> {
        let flags = InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC;
        Ok(PathWatch(Inotify::init(flags)?))
    }

    fn add(&self, file: BorrowedFd<'_>, events: AddWatchFlags) -> Option<WatchDescriptor> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        self.0.add_watch(path.as_str(), events).ok()
    }

    pub fn read(&self) -> Changes {
        let events = std::iter::from_fn(|| self.0.read_events().ok()).flatten();
        let fired =
            events.map(|it| (!it.mask.contains(AddWatchFlags::IN_Q_OVERFLOW)).then_some(it.wd));
        // The queue has to be emptied, whatever is in it.
        Changes(fired.collect::<Vec<_>>().into_iter().collect())
    }
}

impl AsFd for PathWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// Does nothing if they are watched already.
    pub fn watch_files(&mut self, watch: &PathWatch) {
        if let Endpoint::Unix(path) = &mut self.place
            && path.watches.is_none()
        {
            // The number of links is among a file's attributes.
            let events = AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MOVE_SELF;
            let [a, b] = Lane::BOTH.map(|it| watch.add(path.file_of(it).ok()?.as_fd(), events));
            path.watches = Some([a, b, watch.add(path.folder(), AddWatchFlags::IN_MOVE_SELF)]);
        }
    }

    /// Whether one of the changes has left the path without a lane. Most are zso's own steering.
    pub fn has_lost_path(&self, changes: &Changes) -> bool {
        let (Endpoint::Unix(path), false) = (&self.place, self.is_closing()) else {
            return false;
        };
        let mut own = path.watches.iter().flatten().flatten();
        (changes.0.as_ref()).is_none_or(|fired| own.any(|it| fired.contains(it)))
            && !path.leads_to_a_lane()
    }

    /// Whether zso has had to put the path back since the last call.
    pub fn take_was_deleted(&self) -> bool {
        matches!(&self.place, Endpoint::Unix(path) if path.was_deleted.take())
    }

    /// Fails if the path does not lead to a lane, and cannot be made to.
    pub fn check_path(&self) -> io::Result<()> {
        match &self.place {
            Endpoint::Unix(path) if !path.leads_to_a_lane() => path.check_free(),
            Endpoint::Unix(_) | Endpoint::Inet(_) => Ok(()),
        }
    }
}
