//! Finds the connections that one instance holds, as cheaply as each question allows.
//!
//! To list a port's connections the kernel walks its whole table, which takes time for every
//! socket of the machine in `TIME_WAIT`. So an idle check looks up one connection that it knows,
//! and on a machine with many such sockets a recycle reads the instance's descriptors.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::time::{Duration, Instant};

use super::bound_app::BoundApp;
use crate::listen::{Diag, FarEnd, Listener, Peer, SocketInfo, SocketQuery, SocketTable};
use crate::process::{HeldSocket, ProcessTracker, Tag, Tree};
use crate::protocol::{Connection, Lane};
use crate::sys::socket::inode;

/// For this long a new descriptor is taken for a client's. One that stays is worth a listing.
const UNQUESTIONED: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Observer {
    /// Its oldest connection at the last listing.
    oldest: Option<SocketInfo>,
    /// Whether each connection of the last listing, by inode, comes from the instance itself.
    is_own: HashMap<u64, bool>,
    /// Its sockets when its descriptors were last read, by inode.
    descriptors: HashMap<u64, SocketUse>,
}

#[derive(Clone, Copy)]
enum SocketUse {
    UnknownSince(Instant),
    Client,
    Other,
}

/// What tells one instance's connections from the others on its addresses.
pub struct Holder {
    pub tags: Vec<Tag>,
    /// The commands that zso runs for the app.
    pub job_tags: Vec<Tag>,
    /// How zso's last probe shows among its connections.
    pub probe: Option<Peer>,
    /// The app has another instance.
    pub has_sibling: bool,
}

/// Every connection on the app's addresses, whoever has it.
pub fn list(app: &BoundApp, diag: &Diag) -> io::Result<Vec<SocketInfo>> {
    list_in(&SocketTable::default(), app, diag)
}

/// As `list`, from `table` if that has the app's addresses.
pub fn list_in(table: &SocketTable, app: &BoundApp, diag: &Diag) -> io::Result<Vec<SocketInfo>> {
    let from = |table: &SocketTable| {
        Vec::from_iter(app.listeners.iter().flat_map(|it| it.connections_in(table)))
    };
    match queries(app).all(|query| table.answers(query)) {
        true => Ok(from(table)),
        false => Ok(from(&SocketTable::read(queries(app).collect(), diag)?)),
    }
}

pub fn queries(app: &BoundApp) -> impl Iterator<Item = SocketQuery> {
    app.listeners.iter().filter_map(Listener::socket_query)
}

impl Observer {
    /// The connection that the last listing has found, if it is still open.
    pub fn any_connection(&self, diag: &Diag) -> Option<Connection> {
        diag.find_again(self.oldest.as_ref()?)
    }

    /// The open connections, with nothing of their state. `None` if the kernel has to be asked.
    pub fn by_descriptors(
        &mut self,
        app: &BoundApp,
        lane: Lane,
        tree: &Tree,
        decoys: &[u64],
    ) -> Option<Vec<Connection>> {
        let lanes = app.listeners.iter().filter_map(|it| it.socket(lane));
        let (lanes, now): (Vec<u64>, _) = (lanes.map(inode).collect(), Instant::now());
        let known = |inode| self.descriptors.get(&inode).copied();
        self.descriptors = (tree.socket_inodes()?.into_iter())
            .filter(|inode| !lanes.contains(inode) && !decoys.contains(inode))
            .map(|inode| (inode, known(inode).unwrap_or(SocketUse::UnknownSince(now))))
            .collect();
        let mut held = Vec::new();
        for (&inode, socket) in &self.descriptors {
            match *socket {
                SocketUse::UnknownSince(since) if now - since > UNQUESTIONED => return None,
                SocketUse::UnknownSince(_) | SocketUse::Client => {
                    held.push(Connection::unanswered(inode))
                }
                SocketUse::Other => {}
            }
        }
        Some(held)
    }

    /// Those of a listing that are the instance's clients, and the handshakes that may yet reach
    /// it.
    pub fn held(
        &mut self,
        app: &BoundApp,
        listed: &[SocketInfo],
        holder: &Holder,
        tracker: &mut ProcessTracker,
        diag: &Diag,
    ) -> Vec<Connection> {
        let is_tcp = app.listeners.iter().all(|it| it.address().is_tcp());
        let tree = match holder.has_sibling || !is_tcp {
            true => tracker.tree(holder.tags.iter().copied()),
            false => Tree::default(),
        };
        // If zso may not look into the processes, any connection could be theirs.
        let inodes = holder.has_sibling.then(|| tree.socket_inodes()).flatten();
        let is_held = |seen: &&SocketInfo| {
            let is_other = inodes.as_ref().is_some_and(|it| !it.contains(&seen.inode));
            !(seen.connection.is_open() && is_other
                || holder.probe.is_some() && seen.peer == holder.probe)
        };
        self.find_own(listed.iter().filter(is_held), holder, tracker, diag);
        let clients =
            (listed.iter().filter(is_held)).filter(|it| self.is_own.get(&it.inode) != Some(&true));
        let open = clients.clone().filter(|seen| seen.connection.is_open());
        self.oldest = open.min_by_key(|seen| seen.cookie).copied();

        let unlisted = unlisted(&app.listeners, &tree, listed, diag).into_iter();
        let held: Vec<_> = (clients.map(|seen| seen.connection))
            .chain(unlisted.map(Connection::unanswered))
            .collect();
        if !self.descriptors.is_empty() {
            self.descriptors
                .values_mut()
                .for_each(|it| *it = SocketUse::Other);
            (self.descriptors).extend(held.iter().map(|it| (it.id, SocketUse::Client)));
        }
        held
    }

    /// Asks once for each connection who has its other end.
    fn find_own<'a>(
        &mut self,
        listed: impl Iterator<Item = &'a SocketInfo>,
        holder: &Holder,
        tracker: &mut ProcessTracker,
        diag: &Diag,
    ) {
        let own_sockets = LazyCell::new(|| -> HashSet<u64> {
            let tree = tracker.tree(holder.tags.iter().chain(&holder.job_tags).copied());
            tree.sockets().map(|socket| socket.inode).collect()
        });
        let ask =
            |seen| matches!(diag.far_end(seen), FarEnd::Held(far) if own_sockets.contains(&far));
        let is_own = |seen: &'a SocketInfo| {
            self.is_own
                .get(&seen.inode)
                .copied()
                .unwrap_or_else(|| ask(seen))
        };
        self.is_own = (listed.filter(|seen| seen.inode != 0))
            .map(|seen| (seen.inode, is_own(seen)))
            .collect();
    }
}

/// The inodes of connections that show only among the processes' descriptors.
fn unlisted(listeners: &[Listener], tree: &Tree, listed: &[SocketInfo], diag: &Diag) -> Vec<u64> {
    let mut inodes = Vec::new();
    // The kernel files a Unix connection from a container under the container's namespace.
    if listeners.iter().any(Listener::is_unix) {
        let mut known: HashSet<u64> = listed.iter().map(|seen| seen.inode).collect();
        let unknown = tree.sockets().filter(|held| known.insert(held.inode));
        let local = LazyCell::new(|| -> HashSet<u64> {
            let sockets = diag.unix_sockets().into_iter().flatten();
            sockets.map(|socket| socket.header.inode.into()).collect()
        });
        let is_accepted = |held: &HeldSocket| match held.copy_if_unix() {
            Some(Ok(socket)) => listeners.iter().any(|own| own.has_accepted(&socket)),
            // With no copy to ask, any socket of another namespace could be a client's.
            Some(Err(_)) => !local.contains(&held.inode),
            None => false,
        };
        inodes.extend(unknown.filter(is_accepted).map(|held| held.inode));
    }
    if listeners.iter().any(Listener::is_udp) {
        let lanes = listeners
            .iter()
            .flat_map(|it| Lane::BOTH.map(|lane| it.socket(lane)));
        inodes.extend(tree.datagram_sessions(&lanes.flatten().map(inode).collect::<Vec<_>>()));
    }
    inodes
}
