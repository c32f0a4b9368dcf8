//! Seeded random schedules of clients, faults, commands and reloads, under which every promise
//! must hold. `ZSO_SCHEDULES` sets how many are run, on all cores, and `ZSO_SEED` the first.
//! A schedule that is run alone prints all that happens in it.

mod ending;
mod random;

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use self::ending::{catches_up, is_replaced, recovers, rests};
use self::random::{
    any_limits, any_needs, any_request, any_rules, any_server, good_server, pick, span, tune,
};
use super::site::Site;
use super::world::{Sabotage, World};
use super::{ms, request, secs};
use crate::policy::{Event, ShutdownMode};
use crate::protocol::{Command, Lane};

const SCHEDULES: u64 = 500;
/// A run ends at this many failures.
const REPORTED: usize = 20;
const STEPS: usize = 60;

fn describe(world: &World, app: usize) {
    let Site {
        is_unix,
        server,
        settings,
        ..
    } = &world.sites[app];
    world.trace(
        app,
        format_args!("is {server:?}, Unix: {is_unix}, {settings:?}"),
    );
}

/// Does one random thing.
fn step(world: &mut World, dice: &mut Rng) {
    let (app, lane) = (dice.usize(..world.sites.len()), pick(dice, &Lane::BOTH));
    let site = &mut world.sites[app];
    match dice.u32(..33) {
        0..=11 => (0..pick(dice, &[1, 1, 1, 8]))
            .for_each(|_| _ = world.connect_to(app, any_request(dice))),
        12..=19 => world.run(span(dice)),
        20..=23 => {
            let now = dice.u32(..8) == 0;
            let (restart, sleep) = (Command::Restart { now }, Command::Sleep { now });
            let (start, stop) = (Command::Start, Command::Stop { now });
            let wake = [Command::Wake, Command::WakeFor(span(dice))];
            let wake = pick(dice, &wake);
            let command = pick(dice, &[restart, restart, wake, sleep, start, start, stop]);
            site.events.push_back(Event::Command(command));
        }
        24 => site.exit(lane, dice.bool()),
        25 => site.processes[lane]
            .iter_mut()
            .for_each(|process| process.stop_accepting(world.now)),
        26 => {
            site.server = any_server(dice);
            describe(world, app);
        }
        27 => {
            tune(Arc::make_mut(&mut site.settings), dice);
            site.events.push_back(if dice.bool() {
                Event::Tick
            } else {
                Event::Command(Command::Restart { now: false })
            });
            world.fleet.limits = any_limits(dice);
            world.link(&any_needs(&world.sites, dice));
            describe(world, app);
        }
        28 => world.machine.load = dice.f64() * 8.0,
        29 => site.bequeath(),
        30 if site.settings.may_hibernate() => {
            site.events.push_back(Event::Command(Command::Hibernate))
        }
        30 | 31 => world.machine.free_memory = dice.u64(1..300),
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
    world.traced_since = (setting("ZSO_SCHEDULES", SCHEDULES) == 1).then_some(world.now);
    (0..world.sites.len()).for_each(|app| describe(&world, app));
    world.link(&any_needs(&world.sites, dice));
    (0..STEPS).for_each(|_| step(&mut world, dice));
    world.races = 0;

    let retires = dice.u32(..3) == 0;
    if retires {
        let shutdown_mode = pick(dice, &[ShutdownMode::Drain, ShutdownMode::Brief]);
        if world.sites.len() > 1 {
            (world.sites.iter_mut())
                .for_each(|site| site.events.push_back(Event::WindDown(shutdown_mode)));
            world.run(span(dice));
        }
        world
            .sites
            .iter_mut()
            .for_each(|site| site.retire(shutdown_mode));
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
        is_replaced(&mut world, dice)?;
        catches_up(&mut world, false, |world| world.run(secs(1)))?;
    }
    rests(&mut world)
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
        (Sabotage::NoSuspension, "came early"),
        (Sabotage::BlindToConnections, "came early"),
        (Sabotage::NoFallback, "left waiting"),
        (Sabotage::AlwaysOverlap, "two instances"),
        (Sabotage::NoExclusion, "exclusive"),
        (Sabotage::EndlessCooldown, "did not return"),
        (Sabotage::AlwaysAwake, "timer"),
        (Sabotage::DeafToChecks, "healthy instance"),
        (Sabotage::TrustsAnswers, "came early"),
        (Sabotage::ImpatientTurn, "came early"),
        (Sabotage::SilentCut, "0 counted"),
        (Sabotage::RelayForMove, "relayed without need"),
        (Sabotage::RefusalForMove, "fallback without need"),
        (Sabotage::RelayEveryone, "from another machine"),
        (Sabotage::NeverAside, "before it was ready"),
        (Sabotage::RepeatedHook, "hook ran twice"),
        (Sabotage::NoCallingOff, "was stalled"),
        (Sabotage::ResumeForRestore, "without its memory"),
        (Sabotage::NoRecycling, "not replaced"),
        (Sabotage::DeafToRestart, "not replaced"),
        (Sabotage::DeafToNeeds, "slept while needed"),
    ] {
        let is_caught =
            |seed| breach(seed, Some(sabotage)).is_err_and(|breach| breach.contains(breach_of));
        assert!((0..2000).any(is_caught), "{sabotage:?} went unnoticed");
    }
}
