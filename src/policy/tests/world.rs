//! A model of the kernel, the supervisor and a server, in which the policy runs in simulated time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::config::Settings;
use crate::policy::{Action, App, Event, News, Notice, Verdict};
use crate::protocol::{AppState, Connection, Lane, PerLane, Queue, Sight, Stage};

/// The server listens on the first address and ignores the second.
const ADDRESSES: usize = 2;

#[derive(Debug, Clone, Copy, Default)]
pub struct Server {
    pub boot: Duration,
    /// It exits when it has booted, with success or not.
    pub exits_at_boot: Option<bool>,
    pub never_accepts: bool,
    pub ignores_signal: bool,
    /// It accepts this many and exits when it has served them.
    pub quota: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub address: usize,
    pub work: Duration,
    /// The client keeps the connection open after its answer.
    pub keep_alive: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// By the instance with this number, after this long.
    Served(usize, Duration),
    Fallback(Duration),
    TurnedAway,
    Lost,
}

struct Client {
    request: Request,
    came: Instant,
    outcome: Option<Outcome>,
}

struct Process {
    number: usize,
    server: Server,
    booted: Instant,
    suspended: bool,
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

pub struct World {
    pub app: App,
    pub rules: Settings,
    pub server: Server,
    pub starts: usize,
    pub notices: Vec<Notice>,
    now: Instant,
    front: Lane,
    sealed: bool,
    sockets: [PerLane<Socket>; ADDRESSES],
    processes: PerLane<Option<Process>>,
    clients: Vec<Client>,
    /// Exits that the policy has yet to hear of.
    exits: Vec<Event>,
}

impl World {
    pub fn new(rules: Settings, server: Server) -> World {
        World {
            app: App::default(),
            rules,
            server,
            starts: 0,
            notices: Vec::new(),
            now: Instant::now(),
            front: Lane::A,
            sealed: false,
            sockets: Default::default(),
            processes: PerLane::default(),
            clients: Vec::new(),
            exits: Vec::new(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.app.deadline(self.now, &self.rules)
    }

    pub fn state(&self) -> AppState {
        self.app.state(&self.rules)
    }

    pub fn outcome(&self, client: usize) -> Option<Outcome> {
        self.clients[client].outcome
    }

    pub fn connect(&mut self, request: Request) -> usize {
        let (client, lane) = (self.clients.len(), self.front);
        let outcome = self.sealed.then_some(Outcome::TurnedAway);
        self.clients.push(Client {
            request,
            came: self.now,
            outcome,
        });
        if !self.sealed {
            self.sockets[request.address][lane]
                .queue
                .push_back(Some(client));
            let awake = self.processes[lane].is_some();
            self.feed(if awake {
                Event::On(lane, News::Arrived { clients: 1 })
            } else {
                Event::Nudge
            });
            self.run(Duration::ZERO);
        }
        client
    }

    /// Lets time pass, from one thing that happens to the next.
    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            Lane::BOTH.into_iter().for_each(|lane| self.serve(lane));
            if let Some(exit) = self.exits.pop() {
                self.feed(exit);
                continue;
            }
            let deadline = self.deadline();
            if deadline.is_some_and(|deadline| deadline <= self.now) {
                self.feed(Event::Nudge);
                assert!(
                    self.deadline().is_none_or(|next| next > self.now),
                    "the policy spins"
                );
                continue;
            }
            if self.now == end {
                return;
            }
            let processes = self.processes.0.iter().flatten();
            let times = processes.flat_map(|process| {
                process
                    .held
                    .iter()
                    .map(|&(_, at)| at)
                    .chain([process.booted])
            });
            self.now = times
                .chain(deadline)
                .filter(|&at| at > self.now)
                .fold(end, Instant::min);
        }
    }

    fn serve(&mut self, lane: Lane) {
        let now = self.now;
        let Some(process) = self.processes[lane]
            .as_mut()
            .filter(|p| !p.suspended && now >= p.booted)
        else {
            return;
        };
        if let Some(clean) = process.server.exits_at_boot {
            return self.exit(lane, clean);
        }
        let socket = &mut self.sockets[0][lane];
        while !process.server.never_accepts
            && process.server.quota != Some(process.accepted)
            && let Some(entry) = socket.queue.pop_front()
        {
            socket.moved = true;
            process.accepted += usize::from(entry.is_some());
            process
                .held
                .extend(entry.map(|client| (client, now + self.clients[client].request.work)));
        }
        process.held.retain(|&(client, answered)| {
            let client = &mut self.clients[client];
            if now >= answered {
                client
                    .outcome
                    .get_or_insert(Outcome::Served(process.number, now - client.came));
            }
            now < answered || client.request.keep_alive
        });
        if process.server.quota == Some(process.accepted) && process.held.is_empty() {
            self.exit(lane, true);
        }
    }

    pub fn exit(&mut self, lane: Lane, clean: bool) {
        let Some(process) = self.processes[lane].take() else {
            return;
        };
        for (client, _) in process.held {
            self.clients[client].outcome.get_or_insert(Outcome::Lost);
        }
        self.exits
            .push(Event::On(lane, News::Exited { clean, gone: true }));
    }

    pub fn feed(&mut self, event: Event) {
        let mut events = VecDeque::from([event]);
        let mut look = None;
        while let Some(event) = events
            .pop_front()
            .or_else(|| look.take().map(|deep| Event::Seen(self.look(deep))))
        {
            for action in self.app.handle(event, self.now, &self.rules) {
                match action {
                    Action::Look { connections } => look = look.max(Some(connections)),
                    action => events.extend(self.act(action)),
                }
            }
        }
        if self.app.presence(&self.rules).want.is_some() {
            self.feed(Event::Verdict(Verdict::Start));
        }
    }

    fn look(&mut self, with_connections: bool) -> Sight {
        let queue = |socket: &mut Socket| Queue {
            waiting: socket.queue.iter().flatten().count() as u32,
            moved: std::mem::take(&mut socket.moved),
            ..Queue::default()
        };
        let queues = self
            .sockets
            .iter_mut()
            .map(|lanes| PerLane(lanes.0.each_mut().map(queue)))
            .collect();
        let connection = |&(client, answered): &(usize, Instant)| {
            let stage = match self.now.checked_duration_since(answered) {
                Some(_) => Stage::Answered {
                    since_request: self.now - self.clients[client].came,
                },
                None => Stage::Unanswered,
            };
            Connection {
                id: client as u64,
                stage,
                silent: self.now.saturating_duration_since(answered),
            }
        };
        let held = |process: &Option<Process>| {
            process
                .iter()
                .flat_map(|p| &p.held)
                .map(connection)
                .collect()
        };
        Sight {
            queues,
            connections: with_connections.then(|| PerLane(self.processes.0.each_ref().map(held))),
        }
    }

    fn act(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Look { .. } | Action::Remind(_) => {}
            Action::Steer(lane, _) => self.front = lane,
            Action::Admit(..)
            | Action::Freeze(_)
            | Action::AskBusy(_)
            | Action::CheckHealth(_)
            | Action::Hook(..) => unreachable!("{action:?}"),
            Action::Seal => self.sealed = true,
            Action::Start(lane) => {
                assert!(
                    self.processes.0.iter().all(Option::is_none),
                    "two instances at once"
                );
                self.starts += 1;
                let (number, server) = (self.starts, self.server);
                let booted = self.now + server.boot;
                self.processes[lane] = Some(Process {
                    number,
                    server,
                    booted,
                    suspended: false,
                    accepted: 0,
                    held: Vec::new(),
                });
                let clients = self
                    .sockets
                    .iter()
                    .flat_map(|lanes| &lanes[lane].queue)
                    .flatten()
                    .count() as u32;
                return Some(Event::On(lane, News::Arrived { clients }));
            }
            Action::Probe(lane) => {
                let queues = self.sockets.iter_mut().map(|lanes| &mut lanes[lane].queue);
                queues
                    .filter(|queue| queue.is_empty())
                    .for_each(|queue| queue.push_back(None));
            }
            Action::Refuse { lane, address } => {
                for index in address.map_or(0..ADDRESSES, |index| index..index + 1) {
                    for client in self.sockets[index][lane].queue.drain(..).flatten() {
                        self.clients[client].outcome =
                            Some(Outcome::Fallback(self.now - self.clients[client].came));
                    }
                }
            }
            Action::Relay(lane) => {
                for lanes in &mut self.sockets {
                    let stragglers = std::mem::take(&mut lanes[lane].queue);
                    lanes[self.front].queue.extend(stragglers);
                }
            }
            Action::Suspend(lane) => {
                self.processes[lane].as_mut()?.suspended = true;
                return Some(Event::On(lane, News::Suspended { all: true }));
            }
            Action::Resume(lane) => self.processes[lane].as_mut()?.suspended = false,
            Action::Signal(lane) => {
                let process = self.processes[lane].as_mut()?;
                process.suspended = false;
                if !process.server.ignores_signal {
                    self.exit(lane, true);
                }
            }
            Action::Kill(lane) => self.exit(lane, false),
            Action::Tell(_, notice) => self.notices.push(notice),
        }
        None
    }
}
