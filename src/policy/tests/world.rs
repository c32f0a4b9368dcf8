//! A model of the supervisor, in which the policy of some apps runs in simulated time.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::site::{Request, Server, Site};
use crate::config::{Limits, SelfPreservation, Settings};
use crate::policy::{Action, Depth, Event, Fleet, Machine, Ruling, Verdict};
use crate::protocol::Connection;

/// More turns than this at one instant is a policy that spins.
const SPIN: usize = 10_000;

/// A fault that is put between the policy and the world, to show that it would be noticed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    NoSteering,
    NoSuspension,
    BlindToConnections,
    NoFallback,
    AlwaysOverlap,
    NoExclusion,
    EndlessCooldown,
    AlwaysAwake,
    DeafToChecks,
}

pub struct World {
    pub sites: Vec<Site>,
    pub fleet: Fleet,
    pub machine: Machine,
    pub rulings: Vec<Ruling>,
    pub now: Instant,
    pub dice: Rng,
    /// How often in 100 a client comes between a look and what is done about it.
    pub races: u32,
    pub sabotage: Option<Sabotage>,
}

/// Most tests have one app.
impl Deref for World {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.sites[0]
    }
}

impl DerefMut for World {
    fn deref_mut(&mut self) -> &mut Site {
        &mut self.sites[0]
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let breach = self.breach();
        assert!(std::thread::panicking() || breach.is_none(), "{breach:?}");
    }
}

impl World {
    pub fn new(rules: Settings, server: Server) -> World {
        World::of(vec![Site::new(rules, server)], Limits::default())
    }

    pub fn of(sites: Vec<Site>, limits: Limits) -> World {
        World {
            sites,
            fleet: Fleet::new(limits, SelfPreservation::default()),
            machine: Machine {
                free_memory: u64::MAX,
                load: 0.0,
            },
            rulings: Vec::new(),
            now: Instant::now(),
            dice: Rng::with_seed(0),
            races: 0,
            sabotage: None,
        }
    }

    /// The first promise that has been broken since the last call.
    pub fn breach(&mut self) -> Option<String> {
        let breaches = self
            .sites
            .iter_mut()
            .enumerate()
            .flat_map(|(app, site)| site.breaches.drain(..).map(move |breach| (app, breach)));
        breaches
            .map(|(app, breach)| format!("app {app}: {breach}"))
            .collect::<Vec<_>>()
            .into_iter()
            .next()
    }

    pub fn connect(&mut self, request: Request) -> usize {
        self.connect_to(0, request)
    }

    pub fn connect_to(&mut self, app: usize, request: Request) -> usize {
        let client = self.sites[app].connect(request, self.dice.u32(..1000), self.now);
        self.run(Duration::ZERO);
        client
    }

    pub fn feed(&mut self, event: Event) {
        self.events.push_back(event);
        self.run(Duration::ZERO);
    }

    /// The rules as the policy is given them.
    fn rules(&self, app: usize) -> Arc<Settings> {
        let mut rules = self.sites[app].rules.clone();
        match self.sabotage {
            Some(Sabotage::AlwaysOverlap) => Arc::make_mut(&mut rules).overlap = true,
            Some(Sabotage::NoExclusion) => Arc::make_mut(&mut rules).exclusive = None,
            Some(Sabotage::EndlessCooldown) => {
                Arc::make_mut(&mut rules).breaker.cooldown = Duration::from_secs(1 << 30)
            }
            _ => {}
        }
        rules
    }

    fn deadline_of(&self, app: usize) -> Option<Instant> {
        self.sites[app].app.deadline(self.now, &self.rules(app))
    }

    /// When the supervisor's loop would wake by itself.
    pub fn deadline(&self) -> Option<Instant> {
        let tick = (self.sabotage == Some(Sabotage::AlwaysAwake))
            .then(|| self.now + Duration::from_secs(3600));
        (0..self.sites.len())
            .filter_map(|app| self.deadline_of(app))
            .chain(self.fleet.deadline())
            .chain(tick)
            .min()
    }

    /// Lets time pass, from one thing that happens to the next.
    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        loop {
            self.settle();
            self.check();
            if self.now == end {
                return;
            }
            let changes = self
                .sites
                .iter()
                .filter_map(|site| site.next_change(self.now));
            self.jump_to(changes.chain(self.deadline()).fold(end, Instant::min));
        }
    }

    pub fn run_until(&mut self, longest: Duration, is_done: impl Fn(&World) -> bool) {
        let end = self.now + longest;
        self.run(Duration::ZERO);
        while self.now < end && !is_done(self) {
            self.run(Duration::from_secs(1));
        }
    }

    /// Moves the clock while nothing runs, and fires the timers that have passed.
    pub fn jump_to(&mut self, time: Instant) {
        for app in 0..self.sites.len() {
            let is_due = self
                .deadline_of(app)
                .is_some_and(|deadline| deadline <= time);
            self.sites[app]
                .events
                .extend(is_due.then_some(Event::Nudge));
        }
        self.now = time;
    }

    fn settle(&mut self) {
        for _ in 0..SPIN {
            let now = self.now;
            self.sites.iter_mut().for_each(|site| site.step(now));
            if let Some(app) = self.sites.iter().position(|site| !site.events.is_empty()) {
                self.turn(app);
            } else if self.fleet.is_due(now) {
                self.arbitrate();
            } else if let Some(app) =
                (0..self.sites.len()).find(|&app| self.deadline_of(app).is_some_and(|at| at <= now))
            {
                self.sites[app].events.push_back(Event::Nudge);
            } else {
                return;
            }
        }
        panic!(
            "the policy spins: {:#?}",
            self.sites.iter().map(|site| &site.app).collect::<Vec<_>>()
        );
    }

    /// Feeds an app all its news, and then the look that it asks for.
    fn turn(&mut self, app: usize) {
        let (now, rules, mut look) = (self.now, self.rules(app), None);
        let site = &mut self.sites[app];
        for _ in 0..SPIN {
            let event = match (site.events.pop_front(), look.take()) {
                (Some(event), wanted) => {
                    look = wanted;
                    event
                }
                (None, Some(depth)) => {
                    let mut sight = site.look(depth != Depth::Queues, now);
                    for held in sight.connections.iter_mut().flat_map(|held| &mut held.0) {
                        if depth == Depth::AnyConnection
                            && held.first().is_some_and(Connection::is_open)
                        {
                            held.truncate(1);
                        }
                    }
                    if self.sabotage == Some(Sabotage::BlindToConnections) {
                        sight
                            .connections
                            .iter_mut()
                            .flat_map(|held| &mut held.0)
                            .for_each(Vec::clear);
                    }
                    if self.dice.u32(..100) < self.races {
                        site.connect(
                            Request {
                                work: Duration::from_millis(50),
                                ..Request::default()
                            },
                            self.dice.u32(..1000),
                            now,
                        );
                        site.step(now);
                    }
                    Event::Seen(sight)
                }
                (None, None) => return self.fleet.update(app, site.app.presence(&rules), &rules),
            };
            for action in site.app.handle(event, now, &rules) {
                match (action, self.sabotage) {
                    (Action::Look(depth), _) => look = look.max(Some(depth)),
                    (Action::Steer(..), Some(Sabotage::NoSteering))
                    | (Action::Refuse { .. }, Some(Sabotage::NoFallback))
                    | (Action::CheckHealth(_), Some(Sabotage::DeafToChecks)) => {}
                    (Action::Suspend(lane), Some(Sabotage::NoSuspension)) => {
                        site.act(Action::Signal(lane), now)
                    }
                    (action, _) => site.act(action, now),
                }
            }
            site.observe(now);
        }
        panic!("the policy spins: {:#?}", site.app);
    }

    fn arbitrate(&mut self) {
        let reading = self.fleet.wants_reading(self.now).then_some(self.machine);
        for ruling in self.fleet.decide(self.now, reading) {
            self.rulings.push(ruling);
            let (app, verdict) = match ruling {
                Ruling::Start(app) => (app, Verdict::Start),
                Ruling::Refuse(app, _) => (app, Verdict::Refuse),
                Ruling::Yield { app, .. } => (app, Verdict::Yield),
                Ruling::EndTurn { app, .. } => (app, Verdict::EndTurn),
                Ruling::Evict(app) => (app, Verdict::Evict),
                Ruling::FreshLease(app) => (app, Verdict::FreshLease),
                Ruling::Wait(..) | Ruling::Hold { .. } | Ruling::Release { .. } => continue,
            };
            self.sites[app].events.push_back(Event::Verdict(verdict));
        }
    }

    /// The promises that are about more than one app.
    fn check(&mut self) {
        let holders = self
            .sites
            .iter()
            .filter(|site| site.is_awake() && site.rules.exclusive.is_some())
            .count();
        if holders > 1 {
            self.breaches
                .push("two apps of one exclusive name ran at once".to_owned());
        }
        let is_asleep = |site: &Site| {
            !site.rules.keep_awake && site.app.presence(&site.rules) == Default::default()
        };
        if self.sites.iter().all(is_asleep) && self.deadline().is_some() {
            self.breaches
                .push("a timer was set while every app slept".to_owned());
        }
    }
}
