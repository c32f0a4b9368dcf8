//! A model of the supervisor, in which the policy of some apps runs in simulated time.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::audit::Audit;
use super::site::{Request, Server, Site};
use crate::config::{Limits, SelfPreservation, Settings};
use crate::policy::{Action, Depth, Event, Fleet, Machine, Ruling, Verdict};
use crate::protocol::{Connection, Sight};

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

/// When an app next needs attention. Most turns are looks that change nothing, and these spare
/// the other apps and the model from being gone through at each.
#[derive(Clone, Copy, Default)]
struct Alarms {
    /// The policy's deadline, as it was after its last event.
    timer: Option<Instant>,
    /// The model does nothing by itself before this time.
    change: Option<Instant>,
}

pub struct World {
    pub sites: Vec<Site>,
    alarms: Vec<Alarms>,
    audit: Audit,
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
            alarms: vec![Alarms::default(); sites.len()],
            audit: Audit::new(sites.len()),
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
        self.audit.breach.take()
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

    /// When the supervisor's loop would wake by itself.
    pub fn deadline(&self) -> Option<Instant> {
        let tick = (self.sabotage == Some(Sabotage::AlwaysAwake))
            .then(|| self.now + Duration::from_secs(3600));
        self.alarms
            .iter()
            .filter_map(|alarms| alarms.timer)
            .chain(self.fleet.deadline())
            .chain(tick)
            .min()
    }

    /// Lets time pass, from one thing that happens to the next.
    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        // The test may have done anything to the model.
        (0..self.sites.len()).for_each(|app| self.step(app));
        loop {
            self.settle();
            let deadline = self.deadline();
            if deadline.is_some() {
                self.audit.judge_timer(&self.sites);
            }
            if self.now == end {
                return;
            }
            let changes = self.alarms.iter().filter_map(|alarms| alarms.change);
            self.jump_to(changes.chain(deadline).fold(end, Instant::min));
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
        self.now = time;
        for (site, alarms) in self.sites.iter_mut().zip(&mut self.alarms) {
            if alarms.timer.take_if(|at| *at <= time).is_some() {
                site.events.push_back(Event::Nudge);
            }
        }
    }

    fn step(&mut self, app: usize) {
        let site = &mut self.sites[app];
        site.step(self.now);
        self.alarms[app].change = site.next_change(self.now);
        for lane in site.losses.drain(..) {
            self.audit.judge_loss(app, lane);
        }
    }

    fn settle(&mut self) {
        let now = self.now;
        let is_due = |time: Option<Instant>| time.is_some_and(|at| at <= now);
        for _ in 0..SPIN {
            for app in 0..self.sites.len() {
                if is_due(self.alarms[app].change) {
                    self.step(app);
                }
            }
            if let Some(app) = self.sites.iter().position(|site| !site.events.is_empty()) {
                self.turn(app);
            } else if self.fleet.is_due(now) {
                self.arbitrate();
            } else if self.alarms.iter().any(|alarms| is_due(alarms.timer)) {
                self.jump_to(now);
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
        for _ in 0..SPIN {
            let news = self.sites[app].events.pop_front();
            let Some(event) = news.or_else(|| Some(Event::Seen(self.look(app, look.take()?))))
            else {
                let policy = &self.sites[app].app;
                self.alarms[app].timer = policy.deadline(now, &rules);
                return self.fleet.update(app, policy.presence(&rules), &rules);
            };
            self.audit.hear(app, &event);
            for action in self.sites[app].app.handle(event, now, &rules) {
                match (action, self.sabotage) {
                    (Action::Look(depth), _) => look = look.max(Some(depth)),
                    (Action::Steer(..), Some(Sabotage::NoSteering))
                    | (Action::Refuse { .. }, Some(Sabotage::NoFallback))
                    | (Action::CheckHealth(_), Some(Sabotage::DeafToChecks)) => {}
                    (Action::Suspend(lane), Some(Sabotage::NoSuspension)) => {
                        self.act(app, Action::Signal(lane))
                    }
                    (action, _) => self.act(app, action),
                }
            }
            self.audit.note_drains(app, &self.sites[app], now);
        }
        panic!("the policy spins: {:#?}", self.sites[app].app);
    }

    fn look(&mut self, app: usize, depth: Depth) -> Sight {
        let mut sight = self.sites[app].look(depth != Depth::Queues, self.now);
        for held in sight.connections.iter_mut().flat_map(|held| &mut held.0) {
            if self.sabotage == Some(Sabotage::BlindToConnections) {
                held.clear();
            } else if depth == Depth::AnyConnection && held.first().is_some_and(Connection::is_open)
            {
                held.truncate(1);
            } else if depth == Depth::Turnover {
                held.retain(Connection::is_open);
                held.iter_mut()
                    .for_each(|held| *held = Connection::unanswered(held.id));
            }
        }
        if self.dice.u32(..100) < self.races {
            let request = Request {
                work: Duration::from_millis(50),
                ..Request::default()
            };
            self.sites[app].connect(request, self.dice.u32(..1000), self.now);
            self.step(app);
        }
        sight
    }

    fn act(&mut self, app: usize, action: Action) {
        self.audit.judge(&self.sites, app, action, self.now);
        let site = &mut self.sites[app];
        site.act(action, self.now);
        for lane in site.losses.drain(..) {
            self.audit.judge_loss(app, lane);
        }
        self.alarms[app].change = Some(self.now);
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
}
