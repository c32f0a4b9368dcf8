//! Which process has taken which client, by the apps' own record.
//!
//! examples/test-server/ledger.rs writes it, and says what its lock means.

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use nix::fcntl::{Flock, FlockArg};

use crate::apps::name;
use crate::clients::Ticket;
use crate::rig::{Address, Project};

pub struct Ledger(pub PathBuf);

pub struct Taken {
    pub pid: u32,
    pub ticket: Ticket,
    /// The port or pid that it came from, where that could be zso's.
    pub peer: Option<u32>,
}

impl Ledger {
    pub fn of(project: &Project, app: usize) -> Ledger {
        Ledger(project.dir().join(format!("{}.ledger", name(app))))
    }

    /// Keeps the app's servers from taking any client while the lock lives. There is none to be
    /// had if one of them stays in the middle of an entry, as it may when zso has suspended it.
    pub fn close(&self) -> Option<Flock<File>> {
        (0..200).find_map(|_| {
            thread::sleep(Duration::from_millis(1));
            let file = File::open(&self.0).unwrap();
            Flock::lock(file, FlockArg::LockExclusiveNonblock).ok()
        })
    }

    /// The entries of the clients that `wanted` picks.
    pub fn taken(&self, wanted: impl Fn(Ticket) -> bool) -> Vec<Taken> {
        let entry = |line: &str| {
            let mut words = line.split(' ');
            Some(Taken {
                pid: words.next()?.parse().ok()?,
                ticket: words.next()?.strip_prefix('/')?.parse().ok()?,
                peer: words.next().and_then(|peer| peer.parse().ok()),
            })
        };
        let text = self.text();
        let entries = text.lines().filter_map(entry);
        entries.filter(|taken| wanted(taken.ticket)).collect()
    }

    pub fn has_bound(&self, pid: u32, address: &Address) -> bool {
        let entry = format!("{pid} bind {address}");
        self.text().lines().any(|line| line == entry)
    }

    /// Without a last line that is only half written.
    fn text(&self) -> String {
        let mut text = fs::read_to_string(&self.0).unwrap();
        text.truncate(text.rfind('\n').unwrap_or(0));
        text
    }
}
