//! No client waits for good, however instances and other clients come and go.

use std::num::NonZeroU32;
use std::time::Duration;

use super::features::{command, fleet};
use super::site::{Outcome, Request, Server};
use super::world::World;
use super::{RESTART, ms, request, running, secs, served, server};
use crate::config::{BreakerSettings, Check, Handoff, Health, Limits, Priority, Ready, Settings};
use crate::policy::{Event, ShutdownMode};

#[test]
fn newcomers_do_not_overtake_a_client_that_was_left_behind_again_at_each_restart() {
    let mut world = World::new(
        Settings::default(),
        Server {
            quota: Some(1),
            ..server()
        },
    );
    let early = [(); 3].map(|()| world.connect(request(secs(1))));
    for _ in 0..10 {
        world.run(ms(500));
        world.feed(RESTART);
        (0..2).for_each(|_| _ = world.connect(request(secs(1))));
        world.run(ms(600));
    }
    assert_eq!(early.map(|client| served(&world, client).0), [1, 2, 3]);
}

#[test]
fn the_lane_of_clients_that_were_left_behind_does_not_starve_the_other() {
    let mut world = World::new(
        Settings::default(),
        Server {
            quota: Some(1),
            ..server()
        },
    );
    (0..2).for_each(|_| _ = world.connect(request(secs(1))));
    for round in 0..30 {
        // From the third on, each instance is told to go before it is ready.
        world.run(ms(if round < 2 { 500 } else { 50 }));
        (0..2).for_each(|_| _ = world.connect(request(secs(1))));
        world.feed(RESTART);
        (0..2).for_each(|_| _ = world.connect(request(secs(1))));
        let starts = world.starts;
        while world.starts == starts {
            world.run(ms(10));
        }
    }
    (0..20).for_each(|client| _ = served(&world, client));
}

#[test]
fn a_straggler_is_served_though_each_instance_ends_before_it_can_be_moved() {
    let mut world = running(Settings::default(), server());
    let straggler = world.connect(Request {
        latency: secs(3),
        ..request(Duration::ZERO)
    });
    world.server.quota = Some(1);
    world.feed(RESTART);
    for _ in 0..100 {
        world.connect(request(Duration::ZERO));
        world.run(ms(50));
    }
    served(&world, straggler);
}

#[test]
fn where_zso_accepts_an_open_breaker_gives_a_straggler_the_fallback_too() {
    let settings = Settings {
        handoff: Handoff::Connection,
        ..Settings::default()
    };
    let mut world = World::new(settings, server());
    world.connect(request(secs(1)));
    let straggler = world.connect(Request {
        latency: secs(3),
        ..request(ms(1))
    });
    world.feed(RESTART);
    world.run(secs(2));
    world.server.exits_at_boot = Some(false);
    (0..3).for_each(|_| _ = world.connect(request(ms(1))));
    world.run(secs(2));
    assert_eq!(world.outcome(straggler), Some(Outcome::Fallback(secs(3))));
}

#[test]
fn an_ignored_address_gets_the_fallback_though_no_instance_lives_for_the_start_timeout() {
    let mut world = World::new(
        Settings::default(),
        Server {
            quota: Some(1),
            ..server()
        },
    );
    let ignored = world.connect(Request {
        address: 1,
        ..request(ms(1))
    });
    for second in 0..65 {
        assert!(second > 60 || world.outcome(ignored).is_none());
        let client = world.connect(request(ms(1)));
        world.run(secs(1));
        served(&world, client);
    }
    assert!(matches!(world.outcome(ignored), Some(Outcome::Fallback(_))));
}

#[test]
fn an_ignored_address_gets_the_fallback_though_each_instance_is_evicted_first() {
    let health = Health {
        check: Some(Check::Command(command())),
        interval: secs(1),
        lease: secs(3),
        timeout: secs(1),
    };
    // Each cooldown is over before the instance has ended.
    let breaker = BreakerSettings {
        failures: NonZeroU32::MIN,
        cooldown: ms(1),
        ..BreakerSettings::default()
    };
    let settings = Settings {
        health: Some(health),
        breaker,
        start_timeout: Some(secs(5)),
        ..Settings::default()
    };
    let mut world = World::new(
        settings,
        Server {
            fails_checks: true,
            ..server()
        },
    );
    let ignored = world.connect(Request {
        address: 1,
        ..request(ms(1))
    });
    world.run(secs(15));
    assert!(matches!(world.outcome(ignored), Some(Outcome::Fallback(_))));
}

#[test]
fn important_apps_that_keep_starting_do_not_take_every_slot() {
    let settings = [Priority::High, Priority::High, Priority::Low].map(|priority| Settings {
        priority,
        ..Settings::default()
    });
    let mut world = fleet(
        settings,
        Limits {
            max_starting: NonZeroU32::new(1),
            ..Limits::default()
        },
    );
    for app in 0..2 {
        world.sites[app].server.quota = Some(1);
        (0..500).for_each(|_| _ = world.connect_to(app, request(ms(1))));
    }
    let client = world.connect_to(2, request(ms(1)));
    world.run(secs(59));
    assert_eq!(world.sites[2].outcome(client), None);
    world.run(secs(2));
    assert!(matches!(
        world.sites[2].outcome(client),
        Some(Outcome::Served(..))
    ));
}

#[test]
fn a_stop_turns_new_clients_away_though_each_instance_is_short_lived() {
    let settings = Settings {
        ready: Some(Ready::Notify),
        ..Settings::default()
    };
    let mut world = World::new(
        settings,
        Server {
            boot: secs(2),
            quota: Some(1),
            ..server()
        },
    );
    (0..5).for_each(|_| _ = world.connect(request(ms(20))));
    world.feed(Event::Shutdown(ShutdownMode::Drain));
    world.run(secs(3));
    let late = world.connect(request(ms(20)));
    assert_eq!(world.outcome(late), Some(Outcome::TurnedAway));
}

#[test]
fn where_zso_accepts_a_straggler_shows_that_the_instance_is_hung() {
    let settings = Settings {
        handoff: Handoff::Proxy,
        ..Settings::default()
    };
    let mut world = running(settings, server());
    let straggler = world.connect(Request {
        latency: secs(3),
        ..request(ms(1))
    });
    world.feed(RESTART);
    world.run(secs(2));
    for process in world.processes.0.iter_mut().flatten() {
        process.server.never_accepts = true;
    }
    world.run(secs(65));
    assert_eq!(served(&world, straggler).0, 3);
}
