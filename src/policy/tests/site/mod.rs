//! A model of one app's sockets, clients and server: what they do by themselves, and what a
//! look at them shows. `act` has what zso does to them.

mod act;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::{Handoff, Hook, Settings};
use crate::policy::{self, App, Event, Gate, News, Notice};
use crate::protocol::{AppState, Connection, Lane, PerLane, Queue, Share, Sight, Stage};

/// The server listens on the first address and ignores the second.
const ADDRESSES: usize = 2;
const WENT_WELL: Event = Event::Served(policy::Outcome::Good(1));

#[derive(Debug, Clone, Copy, Default)]
pub struct Server {
    pub boot: Duration,
    /// It exits when it has booted, with success or not. Under `connection`, no success means
    /// that no client's process can be run.
    pub exits_at_boot: Option<bool>,
    pub never_accepts: bool,
    pub ignores_signal: bool,
    /// How long it goes on accepting after the signal, before it exits with what it holds.
    pub dying: Duration,
    /// It accepts this many and exits when it has served them.
    pub quota: Option<usize>,
    pub fails_checks: bool,
    pub memory: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub address: usize,
    /// How long its handshake takes.
    pub latency: Duration,
    pub work: Duration,
    /// How long the client keeps the connection open after its answer.
    pub keep_alive: Duration,
    /// How long the server is busy with a job of its own after it has accepted.
    pub job: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// By the instance with this number, after this long.
    Served(usize, Duration),
    Fallback(Duration),
    TurnedAway,
    Lost,
}

pub struct Client {
    request: Request,
    came: Instant,
    pub outcome: Option<Outcome>,
}

pub struct Process {
    number: usize,
    pub server: Server,
    booted: Instant,
    suspended: bool,
    frozen: bool,
    /// When it acts on the signal.
    dies: Option<Instant>,
    gate: Gate,
    busy_until: Instant,
    accepted: usize,
    /// Each client with the time of its answer.
    held: Vec<(usize, Instant)>,
}

#[derive(Default)]
struct Socket {
    /// `None` is the probe.
    queue: VecDeque<Option<usize>>,
    moved: bool,
}

pub struct Site {
    pub app: App,
    pub rules: Arc<Settings>,
    pub server: Server,
    /// Its sockets are Unix ones, and zso is not root.
    pub is_unix: bool,
    pub starts: usize,
    pub notices: Vec<Notice>,
    pub hooks: Vec<Hook>,
    pub clients: Vec<Client>,
    pub processes: PerLane<Option<Process>>,
    /// The lanes whose process has died of zso's signal or KILL while it owed an answer.
    pub losses: Vec<Lane>,
    /// What the policy has yet to hear.
    pub events: VecDeque<Event>,
    front: Lane,
    share: Share,
    sealed: bool,
    /// Where zso accepts: the lane whose instance gets the other's clients after its own.
    reaches_over: Option<Lane>,
    sockets: [PerLane<Socket>; ADDRESSES],
    handshakes: Vec<(Instant, Lane, usize)>,
    /// The ends of hooks and checks, each for the instance with a number or for the app.
    jobs: Vec<(Instant, Option<usize>, Event)>,
}

impl Site {
    pub fn new(rules: Settings, server: Server) -> Site {
        let (app, notices, hooks, clients, processes, losses, sockets, handshakes, jobs) =
            Default::default();
        Site {
            app,
            rules: Arc::new(rules),
            server,
            is_unix: false,
            starts: 0,
            notices,
            hooks,
            clients,
            processes,
            losses,
            events: [Event::Nudge].into(),
            front: Lane::A,
            share: Share::NONE,
            sealed: false,
            reaches_over: None,
            sockets,
            handshakes,
            jobs,
        }
    }

    pub fn outcome(&self, client: usize) -> Option<Outcome> {
        self.clients[client].outcome
    }

    pub fn state(&self) -> AppState {
        self.app.state(&self.rules)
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

    pub fn owes_answer(&self, lane: Lane, now: Instant) -> bool {
        let mut held = self.processes[lane]
            .iter()
            .flat_map(|process| &process.held);
        held.any(|&(_, answered)| now < answered)
    }

    /// `dice` is from 0 to 999.
    pub fn connect(&mut self, request: Request, dice: u32, now: Instant) -> usize {
        let client = self.clients.len();
        let outcome = self.sealed.then_some(Outcome::TurnedAway);
        self.clients.push(Client {
            request,
            came: now,
            outcome,
        });
        let lane = if dice < self.share.permille() {
            !self.front
        } else {
            self.front
        };
        let latency = request.latency * u32::from(!self.is_unix);
        self.handshakes
            .extend((!self.sealed).then_some((now + latency, lane, client)));
        client
    }

    fn enqueue(&mut self, lane: Lane, client: usize) {
        self.sockets[self.clients[client].request.address][lane]
            .queue
            .push_back(Some(client));
        self.events
            .push_back(Event::On(lane, News::Arrived { clients: 1 }));
        let is_watched = |process: &Process| {
            process.frozen || self.rules.handoff.zso_accepts() && process.gate != Gate::Open
        };
        self.events.extend(
            self.processes[lane]
                .as_ref()
                .is_none_or(is_watched)
                .then_some(Event::Nudge),
        );
    }

    /// When something happens next without the policy's doing.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let closes = |&(client, answered): &(usize, Instant)| {
            [answered, answered + self.clients[client].request.keep_alive]
        };
        let of_process = |process: &Process| {
            let times = process
                .held
                .iter()
                .flat_map(closes)
                .chain([process.booted])
                .chain(process.dies);
            times.filter(|&at| at > now).min()
        };
        let processes = self.processes.0.iter().flatten().filter_map(of_process);
        processes
            .chain(self.handshakes.iter().map(|&(at, ..)| at))
            .chain(self.jobs.iter().map(|&(at, ..)| at))
            .min()
    }

    /// Lets the kernel and the processes do what is due.
    pub fn step(&mut self, now: Instant) {
        for (_, lane, client) in self
            .handshakes
            .extract_if(.., |&mut (at, ..)| at <= now)
            .collect::<Vec<_>>()
        {
            self.enqueue(lane, client);
        }
        for (_, number, event) in self
            .jobs
            .extract_if(.., |&mut (at, ..)| at <= now)
            .collect::<Vec<_>>()
        {
            let is_there = |number| {
                self.processes
                    .0
                    .iter()
                    .flatten()
                    .any(|process| process.number == number)
            };
            self.events
                .extend(number.is_none_or(is_there).then_some(event));
        }
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.serve(lane, now));
    }

    fn serve(&mut self, lane: Lane, now: Instant) {
        let Some(process) = self.processes[lane]
            .as_mut()
            .filter(|process| !process.suspended)
        else {
            return;
        };
        let (server, booted) = (process.server, now >= process.booted);
        if let Some(clean) = server.exits_at_boot.filter(|_| booted) {
            return self.exit(lane, clean);
        }
        let zso_accepts = self.rules.handoff.zso_accepts();
        let forks = self.rules.handoff == Handoff::Connection;
        self.reaches_over.take_if(|to| {
            self.sockets
                .iter()
                .all(|lanes| lanes[!*to].queue.is_empty())
        });
        let lanes = [lane, !lane]
            .into_iter()
            .take(1 + usize::from(self.reaches_over == Some(lane)));
        let addresses = if zso_accepts { ADDRESSES } else { 1 };
        for (from, address) in
            lanes.flat_map(|from| (0..addresses).map(move |address| (from, address)))
        {
            let socket = &mut self.sockets[address][from];
            while booted
                && !server.never_accepts
                && server.quota != Some(process.accepted)
                && (!zso_accepts || process.gate != Gate::Closed)
                && let Some(entry) = socket.queue.pop_front()
            {
                socket.moved = true;
                let Some(client) = entry else { continue };
                if process.gate == Gate::One {
                    process.gate = Gate::Closed;
                }
                let Client {
                    request,
                    came,
                    outcome,
                } = &mut self.clients[client];
                if forks && self.server.exits_at_boot == Some(false) {
                    *outcome = Some(Outcome::Fallback(now - *came));
                    self.events
                        .push_back(Event::Served(policy::Outcome::Crashed));
                    continue;
                }
                process.accepted += 1;
                process.busy_until = process.busy_until.max(now + request.job);
                process.held.push((client, now + request.work));
                self.events
                    .extend((zso_accepts && !forks).then_some(WENT_WELL));
            }
        }
        let had_any = !process.held.is_empty();
        process.held.retain(|&(client, answered)| {
            let client = &mut self.clients[client];
            if now >= answered {
                client
                    .outcome
                    .get_or_insert(Outcome::Served(process.number, now - client.came));
            }
            let is_open = now < answered + client.request.keep_alive;
            if forks && !is_open {
                self.events.push_back(WENT_WELL);
            }
            is_open
        });
        let is_spent = server.quota == Some(process.accepted) || had_any && forks;
        if process.dies.is_some_and(|at| now >= at) {
            self.put_down(lane, true, now);
        } else if is_spent && process.held.is_empty() {
            self.exit(lane, true);
        }
    }

    /// An exit that zso has brought about.
    fn put_down(&mut self, lane: Lane, clean: bool, now: Instant) {
        self.losses
            .extend(self.owes_answer(lane, now).then_some(lane));
        self.exit(lane, clean);
    }

    pub fn exit(&mut self, lane: Lane, clean: bool) {
        let Some(process) = self.processes[lane].take() else {
            return;
        };
        self.reaches_over.take_if(|to| *to == lane);
        for (client, _) in process.held {
            self.clients[client].outcome.get_or_insert(Outcome::Lost);
        }
        self.events
            .push_back(Event::On(lane, News::Exited { clean, gone: true }));
    }

    pub fn look(&mut self, with_connections: bool, now: Instant) -> Sight {
        let queue = |socket: &mut Socket| Queue {
            waiting: socket.queue.iter().flatten().count() as u32,
            moved: std::mem::take(&mut socket.moved),
            divisible: !self.is_unix,
            personal: self.is_unix,
            ..Queue::default()
        };
        let queues = self
            .sockets
            .iter_mut()
            .map(|lanes| PerLane(lanes.0.each_mut().map(queue)))
            .collect();
        let open = |&(client, answered): &(usize, Instant)| {
            let since_request = now - self.clients[client].came;
            let stage = if now >= answered {
                Stage::Answered { since_request }
            } else {
                Stage::Unanswered
            };
            Connection {
                id: client as u64,
                stage,
                silent: now.saturating_duration_since(answered),
            }
        };
        let half_open = |&(.., client): &(_, _, usize)| Connection {
            stage: Stage::HalfOpen,
            ..Connection::unanswered(client as u64)
        };
        let held = |process: &Option<Process>| {
            process
                .iter()
                .flat_map(|process| {
                    process
                        .held
                        .iter()
                        .map(open)
                        .chain(self.handshakes.iter().map(half_open))
                })
                .collect()
        };
        Sight {
            queues,
            connections: with_connections.then(|| PerLane(self.processes.0.each_ref().map(held))),
        }
    }
}
