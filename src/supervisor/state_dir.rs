//! Keeps the state folder in place, by which commands find zso: it is made again if it is deleted.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::stat::fstat;

use super::reactor::{Reactor, Timer};
use crate::state::{Lock, StateFolder};
use crate::sys::signals::signal_deletions;

/// Lets an `rm -r` finish, which a new file would make fail.
const SETTLING: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

pub struct StateDir {
    folder: StateFolder,
    lock: Rc<Lock>,
    dir: Rc<OwnedFd>,
    /// Why it could not be made again, as last logged.
    error: Option<String>,
    /// Something is missing, here or among the files of Unix sockets, and the timer is set.
    needs_repair: bool,
    new_control: Option<UnixListener>,
}

impl StateDir {
    pub fn open(folder: StateFolder, lock: Rc<Lock>) -> io::Result<StateDir> {
        Ok(StateDir {
            dir: Rc::new(File::open(folder.path())?.into()),
            folder,
            lock,
            error: None,
            needs_repair: false,
            new_control: None,
        })
    }

    pub fn folder(&self) -> &StateFolder {
        &self.folder
    }

    pub fn dir(&self) -> &Rc<OwnedFd> {
        &self.dir
    }

    /// Its signal comes with those of arrivals, which must be blocked by now.
    pub fn watch(&self) {
        if let Err(error) = signal_deletions(self.dir.as_fd()) {
            log::debug!("cannot watch the state folder: {error}");
        }
    }

    /// zso's own renames come here too.
    pub fn on_deletion(&mut self, reactor: &mut Reactor) {
        if !self.is_whole() {
            self.needs_repair = true;
            reactor.set_timer(Timer::Repair, std::time::Instant::now() + SETTLING);
        }
    }

    /// The file of a Unix socket has gone. `is_urgent` if its app must have done that.
    pub fn on_lost_path(&mut self, is_urgent: bool, reactor: &mut Reactor) {
        self.needs_repair = true;
        let delay = if is_urgent { Duration::ZERO } else { SETTLING };
        reactor.set_timer_within(Timer::Repair, delay);
    }

    fn is_whole(&self) -> bool {
        self.lock.is_in_place(&self.folder) && self.folder.has_control()
    }

    pub fn needs_repair(&self) -> bool {
        self.needs_repair
    }

    pub fn retry_later(&mut self, reactor: &mut Reactor) {
        self.needs_repair = true;
        reactor.set_timer_within(Timer::Repair, RETRY);
    }

    /// Begins a repair of everything. Whatever then fails asks for the next.
    pub fn begin_repair(&mut self, reactor: &mut Reactor) {
        self.needs_repair = false;
        reactor.set_timer(Timer::Repair, None);
        self.repair(reactor);
    }

    pub fn repair(&mut self, reactor: &mut Reactor) {
        if self.is_whole() {
            return;
        }
        let error = self.make().err().map(|error| error.to_string());
        let folder = self.folder.path().display();
        match &error {
            None => log::warn!("the lock or control socket in {folder} was deleted; made it again"),
            Some(_) if error == self.error => {}
            Some(error) => {
                log::error!("cannot make {folder} again, so commands cannot reach zso: {error}")
            }
        }
        self.error = error;
        // The apps' spare links may have gone with it, and the deletion may not be over.
        self.retry_later(reactor);
    }

    fn make(&mut self) -> io::Result<()> {
        self.folder.create()?;
        self.folder.record_source()?;
        self.lock.renew(&self.folder)?;
        let found = File::open(self.folder.path())?;
        let identity = |dir| fstat(dir).map(|stat| (stat.st_dev, stat.st_ino));
        if identity(found.as_fd())? != identity(self.dir.as_fd())? {
            self.dir = Rc::new(found.into());
            self.watch();
        }
        self.new_control = Some(self.folder.listen_control()?);
        Ok(())
    }

    /// The control socket that a repair has made.
    pub fn take_new_control(&mut self) -> Option<UnixListener> {
        self.new_control.take()
    }
}
