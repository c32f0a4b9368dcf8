//! Tells an instance's connections to itself from its clients.

use std::cell::LazyCell;
use std::collections::HashSet;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use super::Supervisor;
use super::entry::Stop;
use super::reactor::AppId;
use crate::listen::{FarEnd, Seen, has_spoken};
use crate::protocol::{Count, Lane};

/// With more than this in the queue, some are clients.
const MOST_GHOSTS: u32 = 8;

impl Supervisor {
    /// The sockets of the instance's processes, and of the commands that zso runs for it.
    fn own_sockets(&mut self, id: AppId, lane: Lane) -> HashSet<u64> {
        let jobs = self.jobs.iter().filter(|(_, job)| job.run.app == id);
        let own = self.apps[id].runs[lane].iter().filter_map(|run| run.tag);
        let tree = self.family.tree(own.chain(jobs.map(|(_, job)| job.tag)));
        tree.sockets().map(|socket| socket.inode).collect()
    }

    /// Those of `seen` that do not come from the instance itself.
    pub(super) fn without_own(&mut self, id: AppId, lane: Lane, seen: &[Seen]) -> Vec<Seen> {
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return Vec::new();
        };
        let known = std::mem::take(&mut run.is_own);
        let accepted = || seen.iter().filter(|seen| seen.inode != 0);
        let new = accepted().filter(|seen| !known.contains_key(&seen.inode));
        let ends: Vec<_> = new
            .map(|seen| (seen.inode, self.diag.far_end(seen)))
            .collect();
        let mut sockets = LazyCell::new(|| self.own_sockets(id, lane));
        let mut is_own: std::collections::HashMap<u64, bool> = (ends.into_iter())
            .map(|(inode, end)| {
                (
                    inode,
                    matches!(end, FarEnd::Held(far) if sockets.contains(&far)),
                )
            })
            .collect();
        let _ = &mut sockets;
        is_own.extend(accepted().filter_map(|seen| Some((seen.inode, *known.get(&seen.inode)?))));
        let clients = seen
            .iter()
            .filter(|seen| is_own.get(&seen.inode) != Some(&true));
        let clients = clients.copied().collect();
        if let Some(run) = &mut self.apps[id].runs[lane] {
            run.is_own = is_own;
        }
        clients
    }

    pub(super) fn queued(&mut self, id: AppId) -> u32 {
        let listeners = self.apps[id].listeners.iter_mut();
        (listeners.flat_map(|it| Lane::BOTH.map(|lane| it.length(lane, &self.diag)))).sum()
    }

    fn may_have_ghosts(&mut self, id: AppId, lane: Lane) -> bool {
        let entry = &self.apps[id];
        let run = entry.runs[lane]
            .as_ref()
            .filter(|_| entry.runs[!lane].is_none());
        run.is_some_and(|run| {
            run.desk.is_none() && run.stop != Stop::NotAsked && run.ghosts.is_some()
        }) && (1..=MOST_GHOSTS).contains(&self.queued(id))
    }

    /// Notes the connections that a stopping instance has queued, while it still has them.
    pub(super) fn note_ghosts(&mut self, id: AppId, lane: Lane) {
        if !self.may_have_ghosts(id, lane) {
            return;
        }
        let listeners = self.apps[id].listeners.iter().filter(|it| !it.is_unix());
        let seen = listeners
            .flat_map(|it| it.connections(&self.diag))
            .flatten();
        let queued = seen.filter(|seen| seen.inode == 0 && seen.is_live);
        let ends: Vec<_> = queued
            .map(|seen| (seen.cookie, self.diag.far_end(&seen)))
            .collect();
        let sockets = self.own_sockets(id, lane);
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        for (cookie, end) in ends {
            match end {
                FarEnd::Held(far) if sockets.contains(&far) => run
                    .ghosts
                    .iter_mut()
                    .filter(|it| !it.contains(&cookie))
                    .for_each(|it| it.push(cookie)),
                FarEnd::Held(_) | FarEnd::Unknown => run.ghosts = None,
                FarEnd::Closed => {}
            }
        }
    }

    /// Empties the queues of an instance that has ended, if no client is in them.
    pub(super) fn drop_ghosts(&mut self, id: AppId, lane: Lane) {
        if !self.may_have_ghosts(id, lane) {
            return;
        }
        for index in 0..self.apps[id].listeners.len() {
            let entry = &mut self.apps[id];
            let (listener, Some(run)) = (&mut entry.listeners[index], &entry.runs[lane]) else {
                return;
            };
            // Whoever comes after this is behind them.
            let lengths = Lane::BOTH.map(|lane| (lane, listener.length(lane, &self.diag)));
            let own = run.ghosts.as_deref().unwrap_or_default();
            if lengths.iter().all(|it| it.1 == 0) || !listener.has_only_ghosts(own, &self.diag) {
                continue;
            }
            let (mut spoken, is_unix) = (Vec::new(), listener.is_unix());
            for (lane, length) in lengths {
                for (client, _) in (0..length).filter_map(|_| listener.accept(lane).ok().flatten())
                {
                    let peer = getsockopt(&client, sockopt::PeerCredentials)
                        .map(|it| Pid::from_raw(it.pid()));
                    let is_own = peer.is_ok_and(|pid| {
                        run.signalled.contains(pid) || run.unsignalled.contains(pid)
                    });
                    if is_unix && !is_own && has_spoken(&client) {
                        spoken.push(client);
                    } else {
                        self.histories[id].counters.add(Count::Connections, -1);
                    }
                }
            }
            let front = listener.front();
            for client in spoken {
                self.pass_on(id, index, client, front);
            }
        }
    }
}
