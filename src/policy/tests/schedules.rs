//! Seeded random schedules of clients, faults, commands and reloads, under which every promise
//! must hold. `ZSO_SCHEDULES` sets how many are run, on all cores, and `ZSO_SEED` the first.

use std::collections::BTreeSet;
use std::num::{NonZeroU32, NonZeroU64};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::site::{Outcome, Request, Server, Site};
use super::world::{Sabotage, World};
use super::{keep_alive, ms, request, secs};
use crate::config::{
    BreakerRules, Check, Command, Handoff, Health, Hook, Limits, Priority, Ready, Settings,
};
use crate::policy::{Event, Haste};
use crate::protocol::{BreakerState, Lane, Order};

const SCHEDULES: u64 = 500;
/// A run ends at this many failures.
const REPORTED: usize = 20;
const STEPS: usize = 60;
/// How long a queue may stand still. Every timeout is at most 10 s, and a few of them can follow
/// each other for each app that is served first.
const LONGEST_WAIT: Duration = Duration::from_secs(180);

fn pick<T: Clone>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())].clone()
}

fn sometimes<T>(dice: &mut Rng, one_in: u32, value: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (dice.u32(..one_in) == 0).then(|| value(dice))
}

fn span(dice: &mut Rng) -> Duration {
    let longest = pick(dice, &[1, 20, 300, 3000, 15_000]);
    ms(dice.u64(..=longest))
}

fn any_breaker(dice: &mut Rng) -> BreakerRules {
    BreakerRules {
        failures: NonZeroU32::MIN.saturating_add(dice.u32(..3)),
        error_percent: NonZeroU32::new(pick(dice, &[0, 10, 50])),
        volume: dice.u32(1..8),
        window: span(dice) + ms(1),
        cooldown: span(dice) * 4 + ms(1),
    }
}

/// New values for the keys that a reload changes under a running instance.
fn tune(rules: &mut Settings, dice: &mut Rng) {
    let command = || Command::Line("true".into());
    let limit = |dice: &mut Rng, one_in| sometimes(dice, one_in, |dice| span(dice) + ms(1));
    rules.priority = pick(dice, &[Priority::Low, Priority::Normal, Priority::High]);
    [rules.start_timeout, rules.drain_timeout, rules.stop_timeout] =
        [(); 3].map(|()| Some(secs(dice.u64(5..=10))));
    rules.breaker = sometimes(dice, 2, any_breaker).unwrap_or_default();
    if rules.handoff == Handoff::Connection {
        return;
    }
    (rules.idle_timeout, rules.freeze_after) = (limit(dice, 2), limit(dice, 4));
    rules.quiet_timeout = limit(dice, 8);
    rules.max_age = limit(dice, 8).map(|age| age + secs(1));
    rules.max_requests = sometimes(dice, 2, |dice| NonZeroU64::new(dice.u64(1..12))).flatten();
    rules.max_memory = sometimes(dice, 8, |_| NonZeroU64::new(100)).flatten();
    rules.keep_awake = dice.u32(..10) == 0;
    rules.busy = sometimes(dice, 5, |_| command());
    rules.overlap = !rules.handoff.zso_accepts() && rules.exclusive.is_none() && dice.u32(..3) == 0;
    (rules.start_delay, rules.warm_up) = (limit(dice, 4), limit(dice, 3));
    let check = Some(Check::Command(command()));
    rules.health = sometimes(dice, 3, |_| Health {
        check,
        interval: secs(1),
        lease: secs(3),
        timeout: secs(1),
    });
    rules.hooks = [Hook::Ready, Hook::Draining, Hook::Stopped]
        .into_iter()
        .filter(|_| dice.u32(..5) == 0)
        .map(|hook| (hook, command()))
        .collect();
}

fn any_rules(dice: &mut Rng) -> Settings {
    let handoff = pick(
        dice,
        &[
            Handoff::Auto,
            Handoff::Auto,
            Handoff::Auto,
            Handoff::Proxy,
            Handoff::Connection,
        ],
    );
    let ready = sometimes(dice, 4, |_| Ready::Notify).filter(|_| handoff != Handoff::Connection);
    let mut rules = Settings {
        handoff,
        ready,
        exclusive: sometimes(dice, 4, |_| "gpu".into()),
        ..Settings::default()
    };
    tune(&mut rules, dice);
    rules
}

fn good_server(dice: &mut Rng) -> Server {
    Server {
        boot: span(dice) / 5,
        dying: span(dice) / 10,
        ..Server::default()
    }
}

fn any_server(dice: &mut Rng) -> Server {
    Server {
        exits_at_boot: sometimes(dice, 6, Rng::bool),
        never_accepts: dice.u32(..12) == 0,
        ignores_signal: dice.u32(..12) == 0,
        quota: sometimes(dice, 8, |dice| dice.usize(1..5)),
        fails_checks: dice.u32(..5) == 0,
        memory: dice.u64(..150),
        ..good_server(dice)
    }
}

fn any_request(dice: &mut Rng) -> Request {
    Request {
        address: usize::from(dice.u32(..20) == 0),
        latency: sometimes(dice, 3, |dice| ms(dice.u64(..300))).unwrap_or_default(),
        work: span(dice),
        keep_alive: sometimes(dice, 6, |dice| span(dice) * 3).unwrap_or_default(),
        job: sometimes(dice, 6, span).unwrap_or_default(),
    }
}

fn any_limits(dice: &mut Rng) -> Limits {
    Limits {
        max_running: sometimes(dice, 3, |dice| NonZeroU32::new(dice.u32(1..3))).flatten(),
        memory: sometimes(dice, 6, |_| NonZeroU64::new(200)).flatten(),
        min_free_memory: None,
        max_load: sometimes(dice, 6, |_| 4.0),
        max_starting: NonZeroU32::new(dice.u32(1..4)),
    }
}

/// Does one random thing.
fn step(world: &mut World, dice: &mut Rng) {
    let (app, lane) = (dice.usize(..world.sites.len()), pick(dice, &Lane::BOTH));
    let site = &mut world.sites[app];
    match dice.u32(..30) {
        0..=11 => (0..pick(dice, &[1, 1, 1, 8]))
            .for_each(|_| _ = world.connect_to(app, any_request(dice))),
        12..=19 => world.run(span(dice)),
        20..=23 => {
            let stop = Order::Stop {
                now: dice.u32(..4) == 0,
            };
            let order = pick(
                dice,
                &[
                    Order::Restart,
                    Order::Restart,
                    Order::Wake,
                    Order::Sleep,
                    Order::Start,
                    Order::Start,
                    stop,
                ],
            );
            site.events.push_back(Event::Order(order));
        }
        24 => site.exit(lane, dice.bool()),
        25 => site.processes[lane]
            .iter_mut()
            .for_each(|process| process.server.never_accepts = true),
        26 => site.server = any_server(dice),
        27 => {
            tune(Arc::make_mut(&mut site.rules), dice);
            site.events.push_back(if dice.bool() {
                Event::Nudge
            } else {
                Event::Order(Order::Restart)
            });
            world.fleet.limits = any_limits(dice);
            world.fleet.review();
        }
        28 => world.machine.load = dice.f64() * 8.0,
        _ => {
            let stall = pick(dice, &[ms(300), secs(5), secs(3600)]);
            world.run(Duration::ZERO);
            world.jump_to(world.now + stall);
        }
    }
}

/// Runs one schedule, and returns the first promise that it saw broken.
fn breach(seed: u64, sabotage: Option<Sabotage>) -> Result<(), String> {
    let dice = &mut Rng::with_seed(seed);
    let sites = (0..dice.usize(1..=3)).map(|_| {
        Site::new(
            any_rules(dice),
            if dice.bool() {
                good_server(dice)
            } else {
                any_server(dice)
            },
        )
    });
    let mut world = World::of(sites.collect(), any_limits(dice));
    for site in &mut world.sites {
        site.is_unix = dice.u32(..6) == 0;
    }
    (world.dice, world.races, world.sabotage) = (dice.fork(), pick(dice, &[0, 0, 3]), sabotage);
    (0..STEPS).for_each(|_| step(&mut world, dice));
    world.races = 0;

    let retires = dice.u32(..3) == 0;
    if retires {
        world
            .sites
            .iter_mut()
            .for_each(|site| site.events.push_back(Event::Retire(Haste::Drain)));
    }
    if dice.u32(..3) == 0 {
        let pause = span(dice) + ms(200);
        catches_up(&mut world, retires, |world| {
            for app in 0..world.sites.len() {
                world.connect_to(app, request(ms(dice.u64(..100))));
            }
            world.run(pause);
        })?;
    }
    catches_up(&mut world, retires, |world| world.run(secs(1)))?;
    if !retires {
        recovers(&mut world, dice)?;
    }
    rests(&mut world)
}

/// What is still due from one app.
struct Wait {
    clients: BTreeSet<usize>,
    /// It has to end, and has not.
    owes_end: bool,
    /// When it last did any of that.
    since: Instant,
    has_grown: bool,
}

impl Wait {
    fn left(&self) -> usize {
        self.clients.len() + usize::from(self.owes_end)
    }

    fn goes_well(&mut self, site: &Site, retires: bool, now: Instant) -> bool {
        let before = self.left();
        self.clients
            .retain(|&client| site.outcome(client).is_none());
        self.owes_end = retires && (site.is_awake() || !site.app.has_retired());
        if self.left() < before {
            self.since = now;
        }
        // A relay puts a client behind newer ones. They count too, but only once, so that the
        // wait has a bound.
        if now >= self.since + LONGEST_WAIT && !std::mem::replace(&mut self.has_grown, true) {
            let before = self.left();
            let ahead: Vec<_> = self
                .clients
                .iter()
                .flat_map(|&client| site.ahead_of(client))
                .collect();
            self.clients.extend(ahead);
            if self.left() > before {
                self.since = now;
            }
        }
        self.left() == 0 || now < self.since + LONGEST_WAIT
    }
}

/// Every client that has come so far gets its answer or the fallback, and each app that
/// `retires` ends, whatever goes on `meanwhile`.
fn catches_up(
    world: &mut World,
    retires: bool,
    mut meanwhile: impl FnMut(&mut World),
) -> Result<(), String> {
    world.run(Duration::ZERO);
    let mut waits: Vec<_> = world
        .sites
        .iter()
        .map(|site| Wait {
            clients: (0..site.clients.len()).collect(),
            owes_end: retires,
            since: world.now,
            has_grown: false,
        })
        .collect();
    loop {
        world.breach().map_or(Ok(()), Err)?;
        for (app, (wait, site)) in waits.iter_mut().zip(&world.sites).enumerate() {
            if !wait.goes_well(site, retires, world.now) {
                return Err(format!(
                    "app {app}: a client or a stop was left waiting: {:#?}",
                    site.app
                ));
            }
        }
        if waits.iter().all(|wait| wait.left() == 0) {
            return Ok(());
        }
        meanwhile(world);
    }
}

/// Once told to sleep, the apps leave no process and no timer.
fn rests(world: &mut World) -> Result<(), String> {
    for site in &mut world.sites {
        site.events.push_back(Event::Order(Order::Sleep));
    }
    let is_at_rest =
        |world: &World| world.deadline().is_none() && !world.sites.iter().any(Site::is_awake);
    world.run_until(LONGEST_WAIT, is_at_rest);
    world.breach().map_or(Ok(()), Err)?;
    if is_at_rest(world) {
        return Ok(());
    }
    let apps: Vec<_> = world.sites.iter().map(|site| &site.app).collect();
    Err(format!(
        "a timer or a process outlasted the order to sleep: {apps:#?}"
    ))
}

/// Once the apps are repaired and the machine has room, each serves again with no command but
/// the one that puts it back in service, and its breaker closes.
fn recovers(world: &mut World, dice: &mut Rng) -> Result<(), String> {
    world.fleet.limits = Limits::default();
    world.fleet.review();
    for site in &mut world.sites {
        site.server = good_server(dice);
        site.processes
            .0
            .iter_mut()
            .flatten()
            .for_each(|process| process.server.never_accepts = false);
        // Under `connection` each client gets the program as it is then.
        if site.rules.handoff != Handoff::Connection {
            Lane::BOTH
                .into_iter()
                .for_each(|lane| site.exit(lane, false));
        }
        site.events.push_back(Event::Order(Order::Start));
    }
    world.run_until(secs(61), |world| {
        world
            .sites
            .iter()
            .all(|site| site.app.weight(world.now, &site.rules).is_some())
    });
    for app in 0..world.sites.len() {
        // The first is the breaker's trial, and the second must not have to wait for its end.
        let is_back = [keep_alive(), Request::default()]
            .into_iter()
            .all(|request| {
                let client = world.connect_to(app, request);
                world.run_until(secs(60), |world| world.sites[app].outcome(client).is_some());
                matches!(world.sites[app].outcome(client), Some(Outcome::Served(..)))
            });
        if !is_back || world.sites[app].app.breaker() != BreakerState::Closed {
            world.breach();
            return Err(format!(
                "app {app}: service did not return: {:#?}",
                world.sites[app].app
            ));
        }
    }
    world.breach().map_or(Ok(()), Err)
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

#[test]
fn every_schedule_keeps_every_promise() {
    let first = setting("ZSO_SEED", 0);
    let run = |seed| {
        panic::catch_unwind(AssertUnwindSafe(|| breach(seed, None))).unwrap_or_else(|panic| {
            Err(panic.downcast().map_or("a panic".to_owned(), |text| *text))
        })
    };
    let (next, end) = (
        AtomicU64::new(first),
        first + setting("ZSO_SCHEDULES", SCHEDULES),
    );
    let failures = Mutex::new(Vec::new());
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for seed in seeds.take_while(|&seed| seed < end) {
            if let Err(breach) = run(seed) {
                let mut failures = failures.lock().unwrap();
                failures.push((seed, breach));
                if failures.len() >= REPORTED {
                    next.fetch_max(end, Ordering::Relaxed);
                }
            }
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    let summary = failures.iter().map(|(seed, breach)| {
        format!(
            "ZSO_SEED={seed}: {}\n",
            breach.lines().next().unwrap_or_default()
        )
    });
    assert!(
        failures.is_empty(),
        "{}{}",
        summary.collect::<String>(),
        failures[0].1
    );
}

#[test]
fn each_broken_rule_is_caught() {
    for (sabotage, breach_of) in [
        (Sabotage::NoSteering, "accepted after the stop signal"),
        (Sabotage::NoSuspension, "while a connection was unanswered"),
        (
            Sabotage::BlindToConnections,
            "while a connection was unanswered",
        ),
        (Sabotage::NoFallback, "left waiting"),
        (Sabotage::AlwaysOverlap, "two instances"),
        (Sabotage::NoExclusion, "exclusive"),
        (Sabotage::EndlessCooldown, "did not return"),
        (Sabotage::AlwaysAwake, "timer"),
        (Sabotage::DeafToChecks, "healthy instance"),
    ] {
        let is_caught =
            |seed| breach(seed, Some(sabotage)).is_err_and(|breach| breach.contains(breach_of));
        assert!((0..2000).any(is_caught), "{sabotage:?} went unnoticed");
    }
}
