//! Makes again what has been deleted under zso: the state folder, by which commands find it,
//! and the files of Unix sockets. Its timer runs only while something is missing.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use log::Level;

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::listen::Listener;
use crate::policy::Event;
use crate::protocol::{AppState, Lane, Order, PerLane};
use crate::sys::signals::signal_deletions;

/// Lets an `rm -r` finish, which a new file would make fail.
const SETTLING: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

impl Supervisor {
    pub(super) fn watch_state_folder(&self) {
        if let Err(error) = signal_deletions(self.state_dir.as_fd()) {
            log::debug!("cannot watch the state folder: {error}");
        }
    }

    /// zso's own renames come here too.
    pub(super) fn on_deletion(&mut self) {
        if !self.is_findable() {
            self.reactor.set_timer_in(Source::Repair, SETTLING);
        }
    }

    fn is_findable(&self) -> bool {
        self.lock.is_in_place(&self.folder) && self.folder.has_control()
    }

    pub(super) fn repair(&mut self) {
        self.reactor.set_timer(Source::Repair, None);
        self.repair_state_folder();
        for id in self.apps.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.repair_paths(id);
        }
    }

    fn repair_state_folder(&mut self) {
        if self.is_findable() {
            return;
        }
        let trouble = self
            .make_state_folder()
            .err()
            .map(|error| error.to_string());
        let folder = self.folder.path().display();
        match &trouble {
            None => log::warn!("the lock or control socket in {folder} was deleted; made it again"),
            Some(_) if trouble == self.folder_trouble => {}
            Some(error) => {
                log::error!("cannot make {folder} again, so commands cannot reach zso: {error}")
            }
        }
        self.folder_trouble = trouble;
        // The apps' spare links may have gone with it, and the deletion may not be over.
        self.reactor.set_timer_within(Source::Repair, RETRY);
    }

    fn make_state_folder(&mut self) -> io::Result<()> {
        self.folder.create()?;
        self.lock.renew(&self.folder)?;
        let found = File::open(self.folder.path())?;
        let identity = |dir| nix::sys::stat::fstat(dir).map(|stat| (stat.st_dev, stat.st_ino));
        if identity(found.as_fd())? != identity(self.state_dir.as_fd())? {
            self.state_dir = Rc::new(found.into());
            self.watch_state_folder();
        }
        self.control.reopen(&self.folder, &self.reactor)
    }

    /// Returns whether each of the app's paths leads to the lane that it should. If not, that
    /// has been said, and is tried again.
    pub(super) fn repair_paths(&mut self, id: AppId) -> bool {
        if !self.apps[id].listeners.iter().any(Listener::is_unix) {
            return true;
        }
        self.repair_state_folder();
        let mut reachable = true;
        for index in 0..self.apps[id].listeners.len() {
            let entry = &mut self.apps[id];
            let app_accepts = !entry.app.settings.handoff.zso_accepts();
            let taken = PerLane(Lane::BOTH.map(|lane| app_accepts && entry.runs[lane].is_some()));
            let listener = &mut entry.listeners[index];
            let (front, address) = (listener.front(), listener.address());
            match listener.recover(&self.state_dir, taken) {
                Ok(nameless) if nameless.is_empty() => continue,
                Ok(nameless) if !nameless.contains(&front) => {}
                Ok(_) => {
                    reachable = false;
                    if matches!(entry.state(), AppState::Running | AppState::Frozen) {
                        let error = format!("{address} was deleted, so the app is restarted");
                        self.complain(id, Level::Warn, error);
                        self.post(id, Event::Order(Order::Restart { now: false }));
                    }
                }
                Err(error) => {
                    reachable = false;
                    self.complain(
                        id,
                        Level::Error,
                        format!("cannot put {address} back: {error}"),
                    );
                }
            }
            self.reactor.set_timer_within(Source::Repair, RETRY);
        }
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.attend_or_warn(id, lane));
        reachable
    }
}
