//! Tells which connections an instance holds from its descriptors, where that is quicker than
//! asking the kernel, whose answer takes time for every socket of the machine in `TIME_WAIT`.
//!
//! A descriptor does not say whether it is a client's. That matters only for one that stays, so
//! the kernel is asked about those, once each.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::reactor::AppId;
use crate::protocol::{Connection, PerLane};
use crate::sys::socket::inode;

/// For this long a new socket is taken for a client's.
const UNQUESTIONED: Duration = Duration::from_millis(50);
/// What reading the descriptors is taken to cost before it has been tried.
const FIRST_GUESS: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
enum Kind {
    New(Instant),
    Client,
    Other,
}

/// An instance's sockets at the last look, by inode.
#[derive(Default)]
pub struct Turnover {
    sockets: HashMap<u64, Kind>,
    cost: Option<Duration>,
}

impl Supervisor {
    /// The open connections, with nothing of their state.
    pub(super) fn turnover(&mut self, id: AppId) -> PerLane<Vec<Connection>> {
        self.by_descriptors(id).unwrap_or_else(|| {
            let held = self.connections(id);
            for run in self.apps[id]
                .runs
                .0
                .iter_mut()
                .flatten()
                .filter(|run| !run.turnover.sockets.is_empty())
            {
                let clients: HashMap<_, _> = held[run.id.lane]
                    .iter()
                    .map(|client| (client.id, Kind::Client))
                    .collect();
                run.turnover
                    .sockets
                    .values_mut()
                    .for_each(|kind| *kind = Kind::Other);
                run.turnover.sockets.extend(clients);
            }
            held
        })
    }

    fn by_descriptors(&mut self, id: AppId) -> Option<PerLane<Vec<Connection>>> {
        let (entry, began) = (&self.apps[id], Instant::now());
        let run = entry
            .newest_run()
            .filter(|run| run.desk.is_none() && !run.checking)?;
        let is_tcp = entry
            .listeners
            .iter()
            .all(|listener| listener.address().is_tcp());
        if !is_tcp || self.listing_cost < run.turnover.cost.unwrap_or(FIRST_GUESS) {
            return None;
        }
        let lane = run.id.lane;
        let listeners: Vec<u64> = entry
            .listeners
            .iter()
            .filter_map(|listener| listener.socket(lane))
            .map(inode)
            .collect();
        let inodes = self.tree(id, lane).socket_inodes()?;
        let turnover = &mut self.apps[id].runs[lane].as_mut()?.turnover;
        let kind = |inode| {
            turnover
                .sockets
                .get(&inode)
                .copied()
                .unwrap_or(Kind::New(began))
        };
        turnover.sockets = inodes
            .into_iter()
            .filter(|inode| !listeners.contains(inode))
            .map(|inode| (inode, kind(inode)))
            .collect();
        turnover.cost = Some(
            began
                .elapsed()
                .min(turnover.cost.map_or(FIRST_GUESS, |cost| cost * 2)),
        );

        let mut held: PerLane<Vec<Connection>> = PerLane::default();
        for (&inode, kind) in &turnover.sockets {
            match *kind {
                Kind::New(since) if began - since > UNQUESTIONED => return None,
                Kind::New(_) | Kind::Client => held[lane].push(Connection::unanswered(inode)),
                Kind::Other => {}
            }
        }
        Some(held)
    }
}
