//! What an instance does by itself: boot, accept, answer and exit.

use std::time::{Duration, Instant};

use super::{ADDRESSES, Held, Incident, Outcome, Site};
use crate::config::Handoff;
use crate::policy::{self, AcceptLimit, Event, InstanceEvent};
use crate::protocol::Lane;

/// For how long a server that accepts no more keeps a connection. zso takes it to be at work.
const LAST_WORK: Duration = Duration::from_secs(30);
const WENT_WELL: Event = Event::Served(policy::Outcome::Good(1));

#[derive(Debug, Clone, Copy, Default)]
pub struct Server {
    /// An app that needs `ready` accepts from half of this time on.
    pub boot: Duration,
    /// It exits when it has booted, with success or not. Under `connection`, no success means
    /// that no client's process can be run.
    pub exits_at_boot: Option<bool>,
    pub never_accepts: bool,
    pub ignores_signal: bool,
    /// How long it goes on accepting after the signal. Then an abrupt server exits with what it
    /// holds, and a graceful one finishes the requests in progress.
    pub dying: Duration,
    /// It accepts this many and exits when it has served them.
    pub quota: Option<usize>,
    /// It holds no more connections than this at a time.
    pub workers: Option<usize>,
    pub fails_checks: bool,
    pub memory: u64,
    pub is_immovable: bool,
    pub cannot_hibernate: bool,
    /// How long a move takes, or the attempt at one, or a wake from hibernation.
    pub moving: Duration,
}

impl Server {
    pub fn is_limited(&self) -> bool {
        self.never_accepts || self.quota.or(self.workers).is_some()
    }
}

pub struct Process {
    pub number: usize,
    pub server: Server,
    pub began: Instant,
    pub is_signalled: bool,
    pub held: Vec<Held>,
    pub(super) is_aside: bool,
    pub suspended: bool,
    pub frozen: bool,
    /// It may lack some of its memory.
    pub is_hibernating: bool,
    /// When it acts on the signal.
    pub(super) dies: Option<Instant>,
    pub(super) gate: AcceptLimit,
    pub(super) busy_until: Instant,
    accepted: usize,
}

impl Process {
    pub(super) fn new(number: usize, server: Server, is_aside: bool, now: Instant) -> Process {
        Process {
            number,
            server,
            began: now,
            is_signalled: false,
            held: Vec::new(),
            is_aside,
            suspended: false,
            frozen: false,
            is_hibernating: false,
            dies: None,
            gate: AcceptLimit::Closed,
            busy_until: now,
            accepted: 0,
        }
    }

    pub fn has_booted(&self, now: Instant) -> bool {
        now >= self.began + self.server.boot
    }

    pub fn is_full(&self) -> bool {
        self.server.workers == Some(self.held.len())
    }

    pub fn stop_accepting(&mut self, now: Instant) {
        self.server.never_accepts = true;
        for held in &mut self.held {
            held.closes = held.closes.min(now + LAST_WORK);
        }
    }

    pub(super) fn next_change(&self, now: Instant) -> Option<Instant> {
        let boot = self.server.boot;
        (self.held.iter())
            .flat_map(|held| [held.first_answered(), held.closes])
            .chain([self.began + boot / 2, self.began + boot])
            .chain(self.dies)
            .filter(|&at| at > now)
            .min()
    }
}

impl Site {
    pub(super) fn serve(&mut self, lane: Lane, now: Instant) {
        let is_running = |process: &&Process| !process.suspended && self.move_ends.is_none();
        let Some(process) = self.processes[lane].as_ref().filter(is_running) else {
            return;
        };
        let exit = process.server.exits_at_boot;
        if let Some(clean) = exit.filter(|_| process.has_booted(now)) {
            return self.exit(lane, clean);
        }
        self.reaches_over.take_if(|to| {
            self.sockets
                .iter()
                .all(|lanes| lanes[!*to].queue.is_empty())
        });
        loop {
            self.accept(lane, lane, now);
            if self.reaches_over == Some(lane) {
                self.accept(lane, !lane, now);
            }
            let was_full = self.processes[lane].as_ref().is_some_and(Process::is_full);
            self.work(lane, now);
            if !was_full || self.processes[lane].as_ref().is_none_or(Process::is_full) {
                return;
            }
        }
    }

    fn accept(&mut self, lane: Lane, from: Lane, now: Instant) {
        let (settings, Some(process)) = (&self.settings, &mut self.processes[lane]) else {
            return;
        };
        let (zso_accepts, forks) = (
            settings.handoff.zso_accepts(),
            settings.handoff == Handoff::Connection,
        );
        let (server, has_booted) = (process.server, process.has_booted(now));
        let listens = has_booted
            || settings.delays_clients_until_ready() && now >= process.began + server.boot / 2;
        let has_closed = settings.graceful && process.dies.is_some_and(|at| now > at);
        if !listens || has_closed || server.never_accepts || process.is_aside {
            return;
        }
        for lanes in &mut self.sockets[..if zso_accepts { ADDRESSES } else { 1 }] {
            while server.quota != Some(process.accepted)
                && !process.is_full()
                && (!zso_accepts || process.gate != AcceptLimit::Closed)
                && let Some(entry) = lanes[from].queue.pop_front()
            {
                lanes[from].moved = true;
                let Some(index) = entry else { continue };
                if process.gate == AcceptLimit::One {
                    process.gate = AcceptLimit::Closed;
                }
                let client = &mut self.clients[index];
                if forks && self.server.exits_at_boot == Some(false) {
                    client.outcome = Some(Outcome::Fallback(now - client.came));
                    self.events
                        .push_back(Event::Served(policy::Outcome::Crashed));
                    continue;
                }
                // A handshake that was under way at the start ends on the lane where it began.
                let was_in_flight =
                    (client.came..client.came + client.request.latency).contains(&process.began);
                if !has_booted && !was_in_flight {
                    self.incidents.push(Incident::Premature);
                }
                if client.is_relayed && client.request.is_remote {
                    self.incidents.push(Incident::Disguised);
                }
                process.accepted += 1;
                process.busy_until = process.busy_until.max(now + client.request.job);
                let mut held = Held::new(index, client, process.is_signalled, now);
                if server.is_limited() {
                    held.closes = held.closes.min(now + LAST_WORK);
                }
                process.held.push(held);
                self.events
                    .extend((zso_accepts && !forks).then_some(WENT_WELL));
            }
        }
    }

    fn work(&mut self, lane: Lane, now: Instant) {
        let Some(process) = &mut self.processes[lane] else {
            return;
        };
        let forks = self.settings.handoff == Handoff::Connection;
        let is_dying = process.dies.is_some_and(|at| now >= at);
        let had_any = !process.held.is_empty();
        process.held.retain_mut(|held| {
            if is_dying && self.settings.graceful {
                held.finish(now);
            }
            let client = &mut self.clients[held.client];
            if now >= held.first_answered() {
                let served = Outcome::Served(process.number, now - client.came);
                client.outcome.get_or_insert(served);
            }
            if now >= held.closes {
                client.outcome.get_or_insert(Outcome::Lost);
                self.events.extend(forks.then_some(WENT_WELL));
            }
            now < held.closes
        });
        let is_spent = process.server.quota == Some(process.accepted) || had_any && forks;
        if is_dying && !self.settings.graceful {
            let is_lost = |held: &&Held| held.is_late && held.is_working(now);
            let lost = process.held.iter().filter(is_lost);
            self.incidents
                .extend(lost.map(|held| Incident::Lost(lane, held.request.latency)));
            self.exit(lane, true);
        } else if (is_dying || is_spent) && process.held.is_empty() {
            self.exit(lane, true);
        }
    }

    pub fn exit(&mut self, lane: Lane, clean: bool) {
        let Some(process) = self.processes[lane].take() else {
            return;
        };
        self.reaches_over.take_if(|to| *to == lane);
        for held in process.held {
            self.clients[held.client]
                .outcome
                .get_or_insert(Outcome::Lost);
        }
        self.events
            .push_back(Event::On(lane, InstanceEvent::Exited { clean, gone: true }));
    }
}
