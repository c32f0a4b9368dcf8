//! What a drain waits for, and who is served meanwhile.

use std::time::Duration;

use super::features::command;
use super::site::{FOREVER, Outcome, Reply, Request, Server};
use super::world::World;
use super::{
    RESTART, distant, endless, keep_alive, ms, recycled_after, request, running, secs, served,
    server, syn_only,
};
use crate::config::{DrainQuiet, Handoff, Hook, Settings};
use crate::policy::{Cut, Event, LogEvent, ShutdownMode};
use crate::protocol::{AppState, Command, StopReason};

fn graceful() -> Settings {
    Settings {
        graceful: true,
        ..Settings::default()
    }
}

fn pausing(work: Duration) -> Request {
    Request {
        reply: Reply::Early,
        ..request(work)
    }
}

/// A proxy's keep-alive connection, which never rests for long.
fn pooled() -> Request {
    Request {
        repeats: 100_000,
        pause: ms(40),
        ..request(ms(10))
    }
}

fn cuts(world: &World) -> Vec<(usize, usize)> {
    let cuts = world.notices.iter().filter_map(|notice| match *notice {
        LogEvent::Cut(Cut { unfinished, silent }) => Some((unfinished, silent)),
        _ => None,
    });
    cuts.collect()
}

/// Sends a client every 100 ms, and returns how long each has waited.
fn waits(world: &mut World, span: Duration) -> Vec<Duration> {
    let mut clients = Vec::new();
    for _ in 0..span.as_millis() / 100 {
        clients.push(world.connect(request(Duration::ZERO)));
        world.run(ms(100));
    }
    world.run(secs(1));
    clients
        .iter()
        .map(|&client| served(world, client).1)
        .collect()
}

#[test]
fn a_request_is_not_cut_for_a_pause_after_the_server_has_spoken() {
    let mut world = running(Settings::default(), server());
    let client = world.connect(pausing(secs(29)));
    world.feed(RESTART);
    world.run(secs(30));
    assert_eq!((served(&world, client).0, world.starts), (1, 2));
    assert_eq!(cuts(&world), []);
}

#[test]
fn a_longer_drain_timeout_allows_a_longer_pause() {
    let settings = Settings {
        drain_timeout: Some(secs(120)),
        ..Settings::default()
    };
    let mut world = running(settings, server());
    let client = world.connect(pausing(secs(100)));
    world.feed(RESTART);
    world.run(secs(101));
    assert_eq!((served(&world, client).0, world.starts), (1, 2));
}

#[test]
fn a_drain_quiet_that_is_set_cuts_a_pause_and_counts_it() {
    let settings = Settings {
        drain_quiet: DrainQuiet::Set(Some(secs(2))),
        ..Settings::default()
    };
    let mut world = running(settings, server());
    let client = world.connect(pausing(secs(10)));
    world.feed(RESTART);
    world.run(secs(3));
    assert_eq!(world.outcome(client), Some(Outcome::Lost));
    assert_eq!(cuts(&world), [(0, 1)]);
}

#[test]
fn a_long_connection_stalls_no_new_client() {
    let silent = Request {
        silence: FOREVER,
        ..Request::default()
    };
    for (long, is_unix) in [
        (endless(), false),
        (silent, false),
        (keep_alive(), true),
        (pooled(), false),
    ] {
        let mut world = running(Settings::default(), server());
        world.is_unix = is_unix;
        world.connect(long);
        world.feed(RESTART);
        let longest = waits(&mut world, secs(32)).into_iter().max();
        assert!(longest < Some(ms(400)), "{long:?}: {longest:?}");
        assert_eq!((world.starts, cuts(&world).len()), (2, 1), "{long:?}");
    }
}

#[test]
fn a_connection_that_has_carried_nothing_holds_a_drain_for_a_few_seconds() {
    let mut world = running(Settings::default(), server());
    world.connect(Request {
        silence: FOREVER,
        ..Request::default()
    });
    world.feed(RESTART);
    world.run(ms(4900));
    assert_eq!(world.starts, 1);
    world.run(ms(300));
    assert_eq!((world.starts, cuts(&world)), (2, vec![(0, 1)]));
}

#[test]
fn an_attempt_is_called_off_for_a_request_that_began_just_before_it() {
    let hooks = [Hook::Ready, Hook::Draining];
    let settings = Settings {
        hooks: hooks.map(|hook| (hook, command())).into(),
        ..recycled_after(3)
    };
    let mut world = running(settings, server());
    world.connect(request(ms(1)));
    world.run(ms(10));
    let slow = world.connect(Request {
        latency: ms(200),
        ..request(secs(10))
    });
    world.connect(request(ms(1)));
    let longest = waits(&mut world, secs(9)).into_iter().max();
    assert!(
        (Some(ms(400))..Some(secs(1))).contains(&longest),
        "{longest:?}"
    );
    assert_eq!((world.moves, &world.hooks[..]), (1, &hooks[..]));
    world.run(secs(1));
    assert_eq!(served(&world, slow).0, 1);
    assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
    assert_eq!(world.hooks, hooks);
}

#[test]
fn late_handshakes_do_not_prolong_an_attempt_one_after_another() {
    let mut world = running(Settings::default(), server());
    for latency in [400, 800, 1200, 1600] {
        world.connect(Request {
            work: ms(450),
            ..distant(ms(latency))
        });
    }
    world.feed(RESTART);
    let client = world.connect(request(Duration::ZERO));
    world.run(secs(5));
    assert!(served(&world, client).1 < secs(1));
}

#[test]
fn a_handshake_that_is_never_completed_holds_a_restart_for_half_a_second() {
    let mut world = running(Settings::default(), server());
    world.connect(syn_only());
    world.feed(RESTART);
    world.run(ms(600));
    assert_eq!((world.starts, cuts(&world)), (2, vec![]));
}

#[test]
fn an_app_that_is_always_busy_with_long_requests_is_restarted_and_loses_none() {
    let mut world = running(Settings::default(), server());
    world.connect(request(secs(10)));
    world.feed(RESTART);
    for _ in 0..45 {
        world.connect(pausing(secs(10)));
        world.run(secs(1));
    }
    world.run(secs(10));
    (0..world.clients.len()).for_each(|client| _ = served(&world, client));
    assert_eq!((world.starts, cuts(&world)), (2, vec![]));
    let is_overdue = |notice: &&LogEvent| matches!(notice, LogEvent::Overdue { .. });
    assert_eq!(world.notices.iter().filter(is_overdue).count(), 1);
}

#[test]
fn a_pool_that_never_rests_is_cut_between_two_requests() {
    let mut world = running(Settings::default(), server());
    let began = world.now;
    world.connect(pooled());
    world.feed(RESTART);
    while cuts(&world).is_empty() {
        world.run(ms(1));
    }
    let age = world.now - began;
    assert!(
        (secs(30)..secs(31)).contains(&age) && age.as_millis() % 50 >= 10,
        "{age:?}"
    );
}

#[test]
fn now_cuts_at_once_and_counts_what_was_open() {
    for command in [Command::Restart { now: true }, Command::Sleep { now: true }] {
        let mut world = running(Settings::default(), server());
        world.connect(keep_alive());
        world.run(secs(40));
        world.connect(endless());
        world.feed(Event::Command(command));
        world.run(ms(10));
        assert_eq!(cuts(&world), [(1, 1)]);
    }
}

#[test]
fn a_graceful_app_is_signalled_promptly_and_finishes_its_own_requests() {
    let mut world = running(graceful(), server());
    world.connect(pooled());
    let slow = world.connect(pausing(secs(2)));
    world.feed(RESTART);
    world.run(ms(250));
    assert!(world.app.is_stopping());
    world.run(secs(2));
    assert_eq!((served(&world, slow).0, world.starts), (1, 2));
    assert_eq!(cuts(&world), []);
}

#[test]
fn with_overlap_a_graceful_app_is_signalled_at_the_handover() {
    let mut world = running(
        Settings {
            overlap: true,
            ..graceful()
        },
        server(),
    );
    world.connect(pooled());
    world.feed(RESTART);
    world.run(ms(500));
    assert_eq!(world.app.last_stop(), Some(StopReason::Requested));
}

#[test]
fn with_overlap_a_recycle_too_signals_a_graceful_app_at_the_handover() {
    let settings = Settings {
        overlap: true,
        graceful: true,
        ..recycled_after(2)
    };
    let mut world = running(settings, server());
    world.connect(pooled());
    world.run(ms(500));
    assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
}

#[test]
fn the_recycle_of_a_graceful_app_still_waits_for_a_calm_moment() {
    let mut world = running(
        Settings {
            graceful: true,
            ..recycled_after(5)
        },
        server(),
    );
    world.connect(request(secs(10)));
    assert_eq!(
        waits(&mut world, secs(8)).into_iter().max(),
        Some(Duration::ZERO)
    );
    assert_eq!(world.state(), AppState::Running);
    world.run(secs(2));
    assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
}

#[test]
fn an_app_that_a_reload_retires_serves_until_its_long_connections_end() {
    let mut world = running(Settings::default(), server());
    world.connect(Request {
        work: secs(10),
        ..distant(ms(100))
    });
    world.bequeath();
    let longest = waits(&mut world, secs(12)).into_iter().max();
    assert!(longest < Some(secs(1)), "{longest:?}");
    assert_eq!((world.starts, world.moves, cuts(&world)), (2, 1, vec![]));
}

#[test]
fn the_queue_of_an_app_that_a_reload_retires_goes_to_the_next_owner() {
    let mut world = running(
        Settings::default(),
        Server {
            workers: Some(1),
            ..server()
        },
    );
    world.connect(endless());
    let queued = world.connect(request(ms(1)));
    world.bequeath();
    world.feed(Event::Command(Command::Sleep { now: true }));
    world.run(secs(1));
    assert_eq!(served(&world, queued).0, 2);
}

#[test]
fn an_overdue_drain_leaves_the_first_client_of_an_address_to_the_next_instance() {
    let settings = Settings {
        handoff: Handoff::Proxy,
        ..Settings::default()
    };
    let mut world = running(settings, server());
    world.connect(endless());
    world.feed(RESTART);
    world.run(secs(29));
    // Its handshake ends while the instance is suspended.
    let late = world.connect(Request {
        address: 1,
        ..distant(secs(2))
    });
    while !world.processes.0.iter().flatten().any(|it| it.suspended) {
        world.run(Duration::from_micros(500));
    }
    world.jump_to(world.now + secs(2));
    world.run(secs(1));
    assert_eq!(served(&world, late).0, 2);
}

#[test]
fn an_app_that_winds_down_is_started_again_for_a_new_client() {
    let mut world = running(Settings::default(), server());
    world.feed(Event::WindDown(ShutdownMode::Drain));
    world.run(secs(1));
    assert_eq!(world.state(), AppState::Asleep);
    let client = world.connect(request(ms(1)));
    world.run(secs(1));
    assert_eq!(served(&world, client).0, 2);
}

#[test]
fn a_client_during_an_idle_stop_leaves_no_second_instance_under_overlap() {
    for delay in (800..1400).step_by(20) {
        let settings = Settings {
            overlap: true,
            ..super::idle_after(secs(1))
        };
        let mut world = running(settings, server());
        world.run(ms(delay));
        // Its handshake holds the stop up.
        world.connect(super::distant(ms(450)));
        world.run(ms(250));
        world.connect(request(ms(1)));
        world.run(secs(10));
        assert!(!world.is_awake(), "{delay}");
    }
}
