//! A model of one app's sockets, clients and server. This file has the kernel's part; `client`
//! and `server` have what those do, `look` what zso sees of them, and `act` what it does to them.

mod act;
mod client;
mod observe;
mod server;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::client::{Client, FOREVER, Held, Outcome, Reply, Request};
pub use self::server::{Process, Server};
use crate::config::{Hook, Settings};
use crate::policy::{AcceptLimit, AppPolicy, Event, InstanceEvent, LogEvent, ShutdownMode};
use crate::protocol::{AppState, Lane, PerLane, Share};

/// The server listens on the first address and ignores the second.
const ADDRESSES: usize = 2;

/// Harm that has come to a client, for the audit to judge.
#[derive(Debug, Clone, Copy)]
pub enum Incident {
    /// The lane's instance has accepted it after the stop signal, and died with its request.
    /// Its handshake had taken this long.
    Lost(Lane, Duration),
    /// An instance has accepted it before it was ready.
    Premature,
    /// It is from another machine, and the app has seen zso's address.
    Disguised,
}

#[derive(Default)]
struct Socket {
    /// `None` is the probe.
    queue: VecDeque<Option<usize>>,
    moved: bool,
}

pub struct Site {
    pub app: AppPolicy,
    pub settings: Arc<Settings>,
    pub server: Server,
    /// Its sockets are Unix ones, and zso is not root.
    pub is_unix: bool,
    /// A fault of the supervisor, which must not relay clients from other machines.
    pub relays_everyone: bool,
    pub starts: usize,
    pub notices: Vec<LogEvent>,
    pub hooks: Vec<Hook>,
    pub clients: Vec<Client>,
    pub processes: PerLane<Option<Process>>,
    pub moves: usize,
    pub incidents: Vec<Incident>,
    /// What the policy has yet to hear.
    pub events: VecDeque<Event>,
    front: Lane,
    share: Share,
    sealed: bool,
    was_told_to_seal: bool,
    /// A reload has given its sockets a next owner.
    has_heir: bool,
    /// When the move that is under way ends, and the lane that it was asked for.
    move_ends: Option<(Instant, Lane)>,
    /// Where zso accepts: the lane whose instance gets the other's clients after its own.
    reaches_over: Option<Lane>,
    sockets: [PerLane<Socket>; ADDRESSES],
    handshakes: Vec<(Instant, Lane, usize)>,
    /// The ends of hooks and checks, each with its event for the instance of a number. `None` is
    /// the `stopped` hook.
    jobs: Vec<(Instant, Option<(usize, InstanceEvent)>)>,
}

impl Site {
    pub fn new(settings: Settings, server: Server) -> Site {
        let (app, notices, hooks, clients, processes, incidents, sockets, handshakes, jobs) =
            Default::default();
        Site {
            app,
            settings: Arc::new(settings),
            server,
            is_unix: false,
            relays_everyone: false,
            starts: 0,
            notices,
            hooks,
            clients,
            processes,
            moves: 0,
            incidents,
            events: [Event::Tick].into(),
            front: Lane::A,
            share: Share::NONE,
            sealed: false,
            was_told_to_seal: false,
            has_heir: false,
            move_ends: None,
            reaches_over: None,
            sockets,
            handshakes,
            jobs,
        }
    }

    pub fn outcome(&self, client: usize) -> Option<Outcome> {
        self.clients[client].outcome
    }

    /// Whether it has neither been accepted nor sent away.
    pub fn is_waiting(&self, client: usize) -> bool {
        let processes = self.processes.0.iter().flatten();
        let mut held = processes.flat_map(|process| &process.held);
        self.outcome(client).is_none() && !held.any(|held| held.client == client)
    }

    pub fn state(&self) -> AppState {
        self.app.state(&self.settings)
    }

    pub fn is_awake(&self) -> bool {
        self.processes.0.iter().any(Option::is_some)
    }

    /// The clients that stand before this one in its queue.
    pub fn ahead_of(&self, client: usize) -> impl Iterator<Item = usize> {
        let sockets = self.sockets.iter().flat_map(|lanes| &lanes.0);
        sockets
            .filter(move |socket| socket.queue.contains(&Some(client)))
            .flat_map(|socket| socket.queue.iter().flatten().copied())
            .take_while(move |&other| other != client)
    }

    /// Whether a new client may come to this lane.
    pub fn is_reached(&self, lane: Lane) -> bool {
        let none = if lane == self.front {
            Share::ALL
        } else {
            Share::NONE
        };
        !self.sealed && self.share != none
    }

    /// Whether its `stopped` hook is running.
    pub fn is_cleaning(&self) -> bool {
        self.jobs.iter().any(|(_, job)| job.is_none())
    }

    pub fn is_restoring(&self) -> bool {
        (self.jobs.iter()).any(|(_, job)| matches!(job, Some((_, InstanceEvent::InMemory))))
    }

    pub fn is_moving(&self) -> bool {
        self.move_ends.is_some()
    }

    /// The clients in a lane's queue at the address that the server listens on.
    pub fn queued(&self, lane: Lane) -> impl Iterator<Item = usize> {
        self.sockets[0][lane].queue.iter().flatten().copied()
    }

    pub fn ignores_clients(&self, lane: Lane) -> bool {
        self.sockets[1][lane].queue.iter().any(Option::is_some)
    }

    /// Shuts the app down for a reload, after which another takes its sockets over.
    pub fn bequeath(&mut self) {
        self.has_heir = true;
        self.events.push_back(Event::Shutdown(ShutdownMode::Gentle));
    }

    /// Shuts it down for good, even if a reload was under way.
    pub fn retire(&mut self, shutdown_mode: ShutdownMode) {
        self.sealed |= std::mem::take(&mut self.has_heir) && self.was_told_to_seal;
        self.events.push_back(Event::Shutdown(shutdown_mode));
    }

    /// Gives the sockets to their next owner, if that is due. Returns whether it was.
    pub fn install_heir(&mut self) -> bool {
        let is_due = self.has_heir && self.app.has_shut_down();
        if is_due {
            let old = std::mem::replace(&mut self.app, AppPolicy::new(self.front));
            self.app.inherit(&old);
            (self.has_heir, self.was_told_to_seal) = (false, false);
            self.events.push_back(Event::Tick);
        }
        is_due
    }

    /// Every client that has been accepted closes its connection.
    pub fn hang_up(&mut self, now: Instant) {
        let processes = self.processes.0.iter_mut().flatten();
        (processes.flat_map(|process| &mut process.held)).for_each(|held| held.closes = now);
    }

    /// `dice` is from 0 to 999.
    pub fn connect(&mut self, mut request: Request, dice: u32, now: Instant) -> usize {
        if self.is_unix {
            (request.latency, request.is_remote) = (Duration::ZERO, false);
        }
        let client = self.clients.len();
        let outcome = (self.sealed || request.is_syn_only).then_some(Outcome::TurnedAway);
        self.clients.push(Client {
            request,
            came: now,
            is_relayed: false,
            outcome,
        });
        let lane = if dice < self.share.permille() {
            !self.front
        } else {
            self.front
        };
        self.handshakes
            .extend((!self.sealed).then_some((now + request.latency, lane, client)));
        client
    }

    fn enqueue(&mut self, lane: Lane, client: usize) {
        self.sockets[self.clients[client].request.address][lane]
            .queue
            .push_back(Some(client));
        self.events
            .push_back(Event::On(lane, InstanceEvent::Arrived { clients: 1 }));
        let is_watched = |process: &Process| {
            process.frozen
                || self.settings.handoff.zso_accepts() && process.gate != AcceptLimit::Open
        };
        self.events.extend(
            self.processes[lane]
                .as_ref()
                .is_none_or(is_watched)
                .then_some(Event::Tick),
        );
    }

    /// When something happens next without the policy's doing.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        (self.processes.0.iter().flatten())
            .filter_map(|process| process.next_change(now))
            .chain(self.handshakes.iter().map(|&(at, ..)| at))
            .chain(self.jobs.iter().map(|&(at, _)| at))
            .chain(self.move_ends.map(|(at, _)| at))
            .min()
    }

    /// Lets the kernel and the processes do what is due.
    pub fn step(&mut self, now: Instant) {
        let handshakes = self.handshakes.extract_if(.., |&mut (at, ..)| at <= now);
        for (_, lane, client) in handshakes.collect::<Vec<_>>() {
            if !self.clients[client].request.is_syn_only {
                self.enqueue(lane, client);
            }
        }
        for (_, job) in self.jobs.extract_if(.., |&mut (at, _)| at <= now) {
            let event = job.map_or(Some(Event::Cleaned), |(number, event)| {
                let is_it = |&lane: &Lane| {
                    (self.processes[lane].as_ref()).is_some_and(|it| it.number == number)
                };
                let lane = Lane::BOTH.into_iter().find(is_it)?;
                self.processes[lane].as_mut()?.is_hibernating &= event != InstanceEvent::InMemory;
                Some(Event::On(lane, event))
            });
            self.events.extend(event);
        }
        if let Some((_, lane)) = self.move_ends.take_if(|(at, _)| *at <= now) {
            self.end_move(lane);
        }
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.serve(lane, now));
    }
}
