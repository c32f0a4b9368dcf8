//! What must come about in the end, after a schedule's random steps.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::random::{any_request, good_server};
use crate::config::{Handoff, Limits};
use crate::policy::Event;
use crate::policy::tests::site::{Outcome, Process, Request, Site};
use crate::policy::tests::world::World;
use crate::policy::tests::{keep_alive, ms, secs};
use crate::protocol::{BreakerState, Command, Lane};

/// How long a queue may stand still. Every timeout is at most 10 s, and a few of them can follow
/// each other for each app that is served first.
const LONGEST_WAIT: Duration = Duration::from_secs(180);
/// A start, `startDelay`, `warmUp`, twice `drainTimeout` and `stopTimeout`, and a slow handshake.
/// All that twice, since the instance may itself be replacing another.
const LONGEST_REPLACEMENT: Duration = Duration::from_secs(2 * (3 + 15 + 15 + 2 * 10 + 10 + 3));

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
        self.clients.retain(|&client| site.is_waiting(client));
        self.owes_end = retires && (site.is_awake() || !site.app.has_shut_down());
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

/// Every client that has come so far is accepted or gets the fallback, and each app that
/// `retires` ends, whatever goes on `meanwhile`.
pub fn catches_up(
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
pub fn rests(world: &mut World) -> Result<(), String> {
    for site in &mut world.sites {
        site.events
            .push_back(Event::Command(Command::Sleep { now: false }));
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
pub fn recovers(world: &mut World, dice: &mut Rng) -> Result<(), String> {
    world.fleet.limits = Limits::default();
    world.fleet.review();
    for site in &mut world.sites {
        site.server = good_server(dice);
        site.hang_up(world.now);
        site.processes
            .0
            .iter_mut()
            .flatten()
            .for_each(|process| process.server.never_accepts = false);
        // Under `connection` each client gets the program as it is then.
        if site.settings.handoff != Handoff::Connection {
            Lane::BOTH
                .into_iter()
                .for_each(|lane| site.exit(lane, false));
        }
        site.events.push_back(Event::Command(Command::Start));
    }
    world.run_until(secs(61), |world| {
        world
            .sites
            .iter()
            .all(|site| site.app.weight(world.now, &site.settings).is_some())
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
        // Or it would keep its turn.
        world.sites[app].hang_up(world.now);
    }
    world.breach().map_or(Ok(()), Err)
}

/// A restart, a reload or a recycle ends the instance of a sound app, whatever its clients do.
pub fn is_replaced(world: &mut World, dice: &mut Rng) -> Result<(), String> {
    // Its own work may put a recycle off for good, and an address that it ignores is a fault.
    let client = |dice: &mut Rng| Request {
        job: Duration::ZERO,
        address: 0,
        ..any_request(dice)
    };
    let app = world.sites.len() - 1;
    let (last, site) = (world.sites[app].starts, &mut world.sites[app]);
    let settings = Arc::make_mut(&mut site.settings);

    let mut way = dice.u32(..4);
    match way {
        0 if settings.handoff != Handoff::Connection => settings.max_requests = NonZeroU64::new(3),
        1 if settings.handoff != Handoff::Connection => settings.max_age = Some(secs(3)),
        _ => way = way.max(2),
    }
    (0..3).for_each(|_| _ = world.connect_to(app, client(dice)));
    match way {
        2 => world.sites[app]
            .events
            .push_back(Event::Command(Command::Restart { now: false })),
        3 => world.sites[app].bequeath(),
        _ => world.sites[app].events.push_back(Event::Tick),
    }
    let (end, pause) = (world.now + LONGEST_REPLACEMENT, ms(dice.u64(100..1000)));
    let is_old = |process: &Process| process.number <= last;
    while world.sites[app].processes.0.iter().flatten().any(is_old) {
        world.breach().map_or(Ok(()), Err)?;
        if world.now > end {
            let policy = &world.sites[app].app;
            return Err(format!(
                "app {app}: it was not replaced ({way}): {policy:#?}"
            ));
        }
        world.connect_to(app, client(dice));
        world.run(pause);
    }
    world.breach().map_or(Ok(()), Err)
}
