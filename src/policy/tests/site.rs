//! A model of one app's sockets and server, which carries out the policy's actions and checks
//! each against the promises.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::{Handoff, Hook, Settings};
use crate::policy::{self, Action, App, Event, Failure, Gate, News, Notice};
use crate::protocol::{AppState, Connection, Lane, PerLane, Queue, Share, Sight, Stage};

/// The server listens on the first address and ignores the second.
const ADDRESSES: usize = 2;
const JOB: Duration = Duration::from_millis(30);

#[derive(Debug, Clone, Copy, Default)]
pub struct Server {
    pub boot: Duration,
    /// It exits when it has booted, with success or not.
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
    /// When it acts on the signal, and whether it may then lose clients.
    dies: Option<(Instant, bool)>,
    draining_since: Option<Instant>,
    failed: bool,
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
    pub starts: usize,
    pub notices: Vec<Notice>,
    pub hooks: Vec<Hook>,
    pub clients: Vec<Client>,
    pub processes: PerLane<Option<Process>>,
    /// A user has asked for a stop with no drain.
    pub hasty: bool,
    /// The promises that have been broken.
    pub breaches: Vec<String>,
    /// What the policy has yet to hear.
    pub events: VecDeque<Event>,
    front: Lane,
    share: Share,
    sealed: bool,
    sockets: [PerLane<Socket>; ADDRESSES],
    handshakes: Vec<(Instant, Lane, usize)>,
    /// The ends of hooks and checks, each for the instance with a number or for the app.
    jobs: Vec<(Instant, Option<usize>, Event)>,
}

impl Site {
    pub fn new(rules: Settings, server: Server) -> Site {
        let (app, notices, hooks, clients, processes, breaches, sockets, handshakes, jobs) =
            Default::default();
        Site {
            app,
            rules: Arc::new(rules),
            server,
            starts: 0,
            notices,
            hooks,
            clients,
            processes,
            hasty: false,
            breaches,
            events: [Event::Nudge].into(),
            front: Lane::A,
            share: Share::NONE,
            sealed: false,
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
        self.handshakes
            .extend((!self.sealed).then_some((now + request.latency, lane, client)));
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
                .chain(process.dies.map(|(at, _)| at));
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
        for socket in self
            .sockets
            .iter_mut()
            .take(if zso_accepts { ADDRESSES } else { 1 })
            .map(|lanes| &mut lanes[lane])
        {
            while booted
                && !server.never_accepts
                && server.quota != Some(process.accepted)
                && (!zso_accepts || process.gate != Gate::Closed)
                && let Some(entry) = socket.queue.pop_front()
            {
                socket.moved = true;
                let Some(client) = entry else { continue };
                let request = self.clients[client].request;
                process.accepted += 1;
                process.busy_until = process.busy_until.max(now + request.job);
                process.held.push((client, now + request.work));
                self.events
                    .extend(zso_accepts.then_some(Event::Served(policy::Outcome::Good(1))));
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
            now < answered + client.request.keep_alive
        });
        let is_spent = server.quota == Some(process.accepted)
            || had_any && self.rules.handoff == Handoff::Connection;
        if let Some((_, may_lose)) = process.dies.filter(|&(at, _)| now >= at) {
            if !may_lose && process.held.iter().any(|&(_, answered)| now < answered) {
                self.breaches
                    .push("a client was accepted after the stop signal, and lost".to_owned());
            }
            self.exit(lane, true);
        } else if is_spent && process.held.is_empty() {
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
        self.events
            .push_back(Event::On(lane, News::Exited { clean, gone: true }));
    }

    pub fn look(&mut self, with_connections: bool, now: Instant) -> Sight {
        let queue = |socket: &mut Socket| Queue {
            waiting: socket.queue.iter().flatten().count() as u32,
            moved: std::mem::take(&mut socket.moved),
            divisible: true,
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

    /// Notes since when each instance has been draining.
    pub fn observe(&mut self, now: Instant) {
        for lane in Lane::BOTH {
            let is_draining = self
                .app
                .instance(lane)
                .is_some_and(|(state, _)| state == AppState::Draining);
            if let Some(process) = &mut self.processes[lane] {
                process.draining_since = is_draining.then(|| process.draining_since.unwrap_or(now));
            }
        }
    }

    pub fn act(&mut self, action: Action, now: Instant) {
        match action {
            Action::Look(_) | Action::Remind(_) => {}
            Action::Steer(lane, share) => (self.front, self.share) = (lane, share),
            Action::Seal => self.sealed = true,
            Action::Start(lane) => self.start(lane, now),
            Action::Refuse { lane, address } => {
                for index in address.map_or(0..ADDRESSES, |index| index..index + 1) {
                    for client in self.sockets[index][lane].queue.drain(..).flatten() {
                        self.clients[client].outcome =
                            Some(Outcome::Fallback(now - self.clients[client].came));
                    }
                }
            }
            Action::Relay(lane) => {
                let stragglers: Vec<_> = self
                    .sockets
                    .iter_mut()
                    .flat_map(|lanes| lanes[lane].queue.drain(..))
                    .flatten()
                    .collect();
                stragglers
                    .into_iter()
                    .for_each(|client| self.enqueue(!lane, client));
            }
            Action::Hook(lane, hook, _) => {
                self.hooks.push(hook);
                match hook {
                    Hook::Draining => self.answer(lane, now + JOB, News::Announced),
                    Hook::Stopped => self.jobs.push((now + JOB, None, Event::Cleaned)),
                    Hook::Starting | Hook::Ready | Hook::Failing => {}
                }
            }
            Action::Tell(lane, notice) => {
                if let (Notice::Failed(failure), Some(process)) =
                    (notice, &mut self.processes[lane])
                {
                    process.failed = true;
                    if failure == Failure::Evicted && !process.server.fails_checks {
                        self.breaches
                            .push("a healthy instance was evicted".to_owned());
                    }
                }
                self.notices.push(notice);
            }
            Action::Kill(lane) => self.exit(lane, false),
            Action::Probe(lane)
            | Action::Admit(lane, _)
            | Action::Suspend(lane)
            | Action::Freeze(lane)
            | Action::Resume(lane)
            | Action::Signal(lane)
            | Action::AskBusy(lane)
            | Action::CheckHealth(lane) => self.act_on_process(action, lane, now),
        }
    }

    fn answer(&mut self, lane: Lane, at: Instant, news: News) {
        self.jobs.extend(
            self.processes[lane]
                .as_ref()
                .map(|process| (at, Some(process.number), Event::On(lane, news))),
        );
    }

    fn start(&mut self, lane: Lane, now: Instant) {
        let may_overlap = self.rules.overlap || self.rules.handoff == Handoff::Connection;
        if self.processes[lane].is_some() || self.is_awake() && !may_overlap {
            self.breaches.push("two instances ran at once".to_owned());
        }
        self.starts += 1;
        let server = if self.rules.handoff == Handoff::Connection {
            Server::default()
        } else {
            self.server
        };
        self.processes[lane] = Some(Process {
            number: self.starts,
            server,
            booted: now + server.boot,
            suspended: false,
            frozen: false,
            dies: None,
            draining_since: None,
            failed: false,
            gate: Gate::Closed,
            busy_until: now,
            accepted: 0,
            held: Vec::new(),
        });
        let clients = self
            .sockets
            .iter()
            .flat_map(|lanes| &lanes[lane].queue)
            .flatten()
            .count() as u32;
        self.events
            .retain(|event| !matches!(event, Event::On(_, News::Arrived { .. })));
        self.events
            .push_back(Event::On(lane, News::Arrived { clients }));
        self.answer(
            lane,
            now + server.boot + JOB,
            News::Weighed {
                bytes: server.memory,
            },
        );
    }

    fn act_on_process(&mut self, action: Action, lane: Lane, now: Instant) {
        let Some(process) = &mut self.processes[lane] else {
            return;
        };
        let server = process.server;
        match action {
            Action::Probe(_) if self.rules.ready.is_some() || self.rules.handoff.zso_accepts() => {
                if now >= process.booted && !server.never_accepts {
                    self.answer(lane, now, News::Ready);
                }
            }
            Action::Probe(_) => {
                let queues = self.sockets.iter_mut().map(|lanes| &mut lanes[lane].queue);
                queues
                    .filter(|queue| queue.is_empty())
                    .for_each(|queue| queue.push_back(None));
            }
            Action::Admit(_, gate) => process.gate = gate,
            Action::Suspend(_) => {
                let all = std::mem::replace(&mut process.suspended, true);
                self.events
                    .push_back(Event::On(lane, News::Suspended { all }));
            }
            Action::Freeze(_) => (process.suspended, process.frozen) = (true, true),
            Action::Resume(_) => (process.suspended, process.frozen) = (false, false),
            Action::Signal(_) => {
                let deadline = process
                    .draining_since
                    .zip(self.rules.drain_timeout)
                    .map(|(since, timeout)| since + timeout);
                let may_cut = self.hasty || deadline.is_some_and(|deadline| now >= deadline);
                if !may_cut && process.held.iter().any(|&(_, answered)| now < answered) {
                    self.breaches
                        .push("the stop signal came while a connection was unanswered".to_owned());
                }
                process.suspended = false;
                process.dies = (!server.ignores_signal)
                    .then_some((now + server.dying, may_cut || process.failed));
            }
            Action::AskBusy(_) => {
                let busy = now < process.busy_until;
                self.answer(lane, now + JOB, News::Busy(busy));
            }
            Action::CheckHealth(_) => {
                self.answer(lane, now + JOB, News::Healthy(!server.fails_checks))
            }
            other => unreachable!("{other:?} is not for a process"),
        }
    }
}
