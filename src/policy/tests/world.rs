//! A model of the supervisor, in which the policy of some apps runs in simulated time.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::audit::Audit;
use super::site::{Request, Server, Site};
use crate::config::{Hook, Limits, SelfPreservation, Settings};
use crate::policy::needs::{NeedChange, Wakefulness};
use crate::policy::{
    Action, Event, Fleet, FleetCommand, FleetDecision, LogEvent, Machine, ObserveDepth,
};
use crate::protocol::{Command, ConnectionStage, Observation};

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
    /// A connection on which the server spoke last is taken to be finished.
    TrustsAnswers,
    /// A turn under `exclusive` ends as a stop does.
    ImpatientTurn,
    SilentCut,
    RelayForMove,
    RelayEveryone,
    NeverAside,
    RepeatedHook,
    /// Every drain steers at once and for good.
    NoCallingOff,
    NoRecycling,
    DeafToRestart,
    RefusalForMove,
    DeafToNeeds,
    ResumeForRestore,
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
    pub fleet: Fleet<usize>,
    pub machine: Machine,
    pub decisions: Vec<FleetDecision<usize>>,
    pub now: Instant,
    pub dice: Rng,
    /// How often in 100 a client comes between an observation and what is done about it.
    pub races: u32,
    pub sabotage: Option<Sabotage>,
    /// If set, what happens is printed with the time since then.
    pub traced_since: Option<Instant>,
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
    pub fn new(settings: Settings, server: Server) -> World {
        World::of(vec![Site::new(settings, server)], Limits::default())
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
            decisions: Vec::new(),
            now: Instant::now(),
            dice: Rng::with_seed(0),
            races: 0,
            sabotage: None,
            traced_since: None,
        }
    }

    /// The first promise that has been broken since the last call.
    pub fn breach(&mut self) -> Option<String> {
        self.audit.breach.take()
    }

    pub fn trace(&self, app: usize, what: fmt::Arguments<'_>) {
        if let Some(since) = self.traced_since {
            println!("{:.3} app {app} {what}", (self.now - since).as_secs_f64());
        }
    }

    pub fn connect(&mut self, request: Request) -> usize {
        self.connect_to(0, request)
    }

    pub fn connect_to(&mut self, app: usize, request: Request) -> usize {
        let client = self.sites[app].connect(request, self.dice.u32(..1000), self.now);
        self.trace(app, format_args!("client {client}: {request:?}"));
        self.run(Duration::ZERO);
        client
    }

    pub fn feed(&mut self, event: Event) {
        self.events.push_back(event);
        self.run(Duration::ZERO);
    }

    /// Each pair is an app and one that it needs.
    pub fn link(&mut self, needs: &[(usize, usize)]) {
        let needed = |app| needs.iter().filter(move |it| it.0 == app).map(|it| it.1);
        let direct = (0..self.sites.len()).map(|app| (app, needed(app).collect::<Box<_>>()));
        let changes = self.fleet.needs.link(direct.filter(|it| !it.1.is_empty()));
        self.tell(changes);
        (0..self.sites.len()).for_each(|app| self.report_demand(app));
        self.fleet.review();
    }

    fn report_demand(&mut self, app: usize) {
        let changes = self.fleet.needs.update(app, self.sites[app].app.demand());
        self.tell(changes);
    }

    fn tell(&mut self, changes: Vec<(usize, NeedChange)>) {
        for (app, change) in changes {
            self.sites[app].events.push_back(Event::Needed(change));
        }
    }

    /// The rules as the policy is given them.
    fn settings(&self, app: usize) -> Arc<Settings> {
        let mut settings = self.sites[app].settings.clone();
        match self.sabotage {
            Some(Sabotage::AlwaysOverlap) => Arc::make_mut(&mut settings).overlap = true,
            Some(Sabotage::NoExclusion) => Arc::make_mut(&mut settings).exclusive = None,
            Some(Sabotage::EndlessCooldown) => {
                Arc::make_mut(&mut settings).breaker.cooldown = Duration::from_secs(1 << 30)
            }
            Some(Sabotage::NoRecycling) => Arc::make_mut(&mut settings).max_requests = None,
            _ => {}
        }
        settings
    }

    /// The events that the policy is given for one.
    fn as_heard(&self, event: Event) -> Vec<Event> {
        let stop = [Command::Stop { now: false }, Command::Start].map(Event::Command);
        match (self.sabotage, event) {
            (Some(Sabotage::ImpatientTurn), Event::Fleet(FleetCommand::EndTurn))
            | (Some(Sabotage::NoCallingOff), Event::Command(Command::Sleep { now: false })) => {
                stop.into()
            }
            (Some(Sabotage::DeafToRestart), Event::Command(Command::Restart { .. }))
            | (Some(Sabotage::DeafToNeeds), Event::Needed(_)) => Vec::new(),
            (_, event) => vec![event],
        }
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
            let next = changes.chain(deadline).fold(end, Instant::min);
            self.audit
                .judge_waits(&self.sites, &self.fleet, self.now..next);
            self.audit
                .judge_needs(&self.sites, &self.fleet, self.now..next);
            self.jump_to(next);
            if let Some(since) = self.traced_since.filter(|_| self.audit.breach.is_some()) {
                println!(
                    "{:.3} BREACH {:?}",
                    (self.now - since).as_secs_f64(),
                    self.audit.breach
                );
                self.traced_since = None;
            }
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
                site.events.push_back(Event::Tick);
            }
        }
    }

    fn step(&mut self, app: usize) {
        let site = &mut self.sites[app];
        site.step(self.now);
        self.alarms[app].change = site.next_change(self.now);
        for incident in site.incidents.drain(..) {
            self.audit.judge_incident(app, incident);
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
                self.cx(app);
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

    /// Feeds an app all its events, and then the observation that it asks for.
    fn cx(&mut self, app: usize) {
        let (now, settings, mut look) = (self.now, self.settings(app), None);
        for _ in 0..SPIN {
            let event = self.sites[app].events.pop_front();
            let Some(event) = event.or_else(|| Some(Event::Observed(self.look(app, look.take()?))))
            else {
                let site = &mut self.sites[app];
                self.fleet
                    .update(app, site.app.summary(&settings), &settings);
                if site.install_heir() {
                    self.audit.on_heir(app);
                    let need = self.fleet.needs.need_for(app);
                    site.events.push_back(Event::Needed(NeedChange {
                        need,
                        wakes: need.wakefulness == Wakefulness::Awake,
                        used_at: None,
                    }));
                }
                self.alarms[app].timer = site.app.deadline(now, &settings);
                return;
            };
            if !matches!(event, Event::Tick | Event::Observed(_)) {
                self.trace(app, format_args!("hears {event:?}"));
            }
            self.audit.on_event(app, &self.sites[app], &event, now);
            for event in self.as_heard(event) {
                for action in self.sites[app].app.handle(event, now, &settings) {
                    match action {
                        Action::Observe(depth) => look = look.max(Some(depth)),
                        action => self.on_command(app, action),
                    }
                }
            }
            self.audit.note_drains(app, &self.sites[app], now);
            self.report_demand(app);
        }
        panic!("the policy spins: {:#?}", self.sites[app].app);
    }

    fn look(&mut self, app: usize, depth: ObserveDepth) -> Observation {
        let mut observation = self.sites[app].look(depth, self.dice.u32(..4) > 0, self.now);
        for held in observation
            .connections
            .iter_mut()
            .flat_map(|held| &mut held.0)
        {
            match self.sabotage {
                Some(Sabotage::BlindToConnections) => held.clear(),
                Some(Sabotage::TrustsAnswers) => (held.iter_mut())
                    .filter(|held| held.stage == ConnectionStage::Answered)
                    .for_each(|held| held.silent += Duration::from_secs(3600)),
                _ => {}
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
        observation
    }

    fn on_command(&mut self, app: usize, action: Action) {
        self.sites[app].relays_everyone = self.sabotage == Some(Sabotage::RelayEveryone);
        match (self.sabotage, action) {
            (Some(Sabotage::NoSteering), Action::Steer(..))
            | (Some(Sabotage::NoFallback), Action::Refuse { .. })
            | (Some(Sabotage::DeafToChecks), Action::CheckHealth(_))
            | (Some(Sabotage::SilentCut), Action::Log(_, LogEvent::Cut(_))) => {}
            (Some(Sabotage::NoSuspension), Action::Suspend(lane)) => {
                self.act(app, Action::Signal(lane))
            }
            (Some(Sabotage::RelayForMove), Action::Move(lane)) => {
                self.act(app, Action::Relay(!lane));
                self.act(app, action);
            }
            (Some(Sabotage::RefusalForMove), Action::Move(lane)) => {
                self.act(
                    app,
                    Action::Refuse {
                        lane: !lane,
                        address: None,
                    },
                );
                self.act(app, action);
            }
            (Some(Sabotage::ResumeForRestore), Action::Restore(lane)) => {
                self.act(app, action);
                self.act(app, Action::Resume(lane));
            }
            (Some(Sabotage::NeverAside), Action::StartAside(lane)) => {
                self.act(app, Action::Start(lane))
            }
            (Some(Sabotage::RepeatedHook), Action::Hook(_, Hook::Draining, _)) => {
                (0..2).for_each(|_| self.act(app, action))
            }
            (_, action) => self.act(app, action),
        }
    }

    fn act(&mut self, app: usize, action: Action) {
        self.trace(app, format_args!("does {action:?}"));
        self.audit.judge(&self.sites, app, action, self.now);
        self.sites[app].act(action, self.now);
        self.alarms[app].change = Some(self.now);
    }

    fn arbitrate(&mut self) {
        let reading = self.fleet.wants_reading(self.now).then_some(self.machine);
        for decision in self.fleet.decide(self.now, reading) {
            self.decisions.push(decision);
            self.audit
                .judge_decision(&self.sites, &self.fleet, decision);
            let (app, command) = match decision {
                FleetDecision::Start(app) => (app, FleetCommand::Start),
                FleetDecision::Refuse(app, _) => (app, FleetCommand::Refuse),
                FleetDecision::Yield { app, .. } => (app, FleetCommand::Yield),
                FleetDecision::EndTurn { app, .. } => (app, FleetCommand::EndTurn),
                FleetDecision::KeepTurn(app) => (app, FleetCommand::KeepTurn),
                FleetDecision::Evict(app) => (app, FleetCommand::Evict),
                FleetDecision::FreshLease(app) => (app, FleetCommand::FreshLease),
                FleetDecision::Wait(..)
                | FleetDecision::Hold { .. }
                | FleetDecision::Release { .. } => continue,
            };
            self.sites[app].events.push_back(Event::Fleet(command));
        }
    }
}
