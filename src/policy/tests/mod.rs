//! The policy's promises, checked in simulated time.

mod audit;
mod drains;
mod features;
mod moves;
mod needs;
mod schedules;
mod site;
mod starvation;
mod turns;
mod world;

use std::num::NonZeroU64;
use std::time::Duration;

use self::site::{FOREVER, Outcome, Reply, Request, Server};
use self::world::World;
use super::{Cut, Event, Failure, LogEvent, ShutdownMode};
use crate::config::Settings;
use crate::protocol::{AppState, BreakerState, Command, Lane, StopReason};

const RESTART: Event = Event::Command(Command::Restart { now: false });

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn server() -> Server {
    Server {
        boot: ms(100),
        ..Server::default()
    }
}

fn request(work: Duration) -> Request {
    Request {
        work,
        ..Request::default()
    }
}

fn keep_alive() -> Request {
    Request {
        keep_alive: secs(100_000),
        ..request(ms(1))
    }
}

/// The request of a client that needs `latency` for its handshake.
fn distant(latency: Duration) -> Request {
    Request {
        latency,
        is_remote: true,
        ..request(ms(1))
    }
}

/// A WebSocket.
fn endless() -> Request {
    Request {
        reply: Reply::Streamed(secs(1)),
        ..request(FOREVER)
    }
}

fn syn_only() -> Request {
    Request {
        is_syn_only: true,
        ..distant(secs(60))
    }
}

fn idle_after(timeout: Duration) -> Settings {
    Settings {
        idle_timeout: Some(timeout),
        ..Settings::default()
    }
}

fn recycled_after(limit: u64) -> Settings {
    Settings {
        max_requests: NonZeroU64::new(limit),
        ..Settings::default()
    }
}

/// A world in which the app has served one client and is running.
fn running(settings: Settings, server: Server) -> World {
    let mut world = World::new(settings, server);
    world.connect(request(ms(1)));
    world.run(ms(200));
    assert_eq!(world.state(), AppState::Running);
    world
}

#[track_caller]
fn served(world: &World, client: usize) -> (usize, Duration) {
    match world.outcome(client) {
        Some(Outcome::Served(instance, after)) => (instance, after),
        other => panic!("client {client} was not served: {other:?}"),
    }
}

#[test]
fn an_idle_app_sleeps_soon_after_its_timeout_and_then_has_no_deadline() {
    let mut world = World::new(idle_after(secs(900)), server());
    world.connect(request(secs(3600)));
    world.run(ms(100) + secs(3600 + 899));
    assert_eq!(world.state(), AppState::Running);
    world.run(secs(4));
    assert_eq!(
        (world.state(), world.app.last_stop()),
        (AppState::Asleep, Some(StopReason::Idle))
    );
    assert_eq!(world.deadline(), None);
}

#[test]
fn short_requests_keep_an_app_awake() {
    let mut world = running(idle_after(secs(1)), server());
    for _ in 0..100 {
        world.connect(request(Duration::ZERO));
        world.run(ms(990));
    }
    assert_eq!(world.starts, 1);
}

#[test]
fn an_open_connection_keeps_an_app_awake_however_silent() {
    let mut world = running(idle_after(secs(1)), server());
    world.connect(keep_alive());
    world.run(secs(600));
    assert_eq!(world.state(), AppState::Running);
}

#[test]
fn one_client_at_a_time_gets_a_new_instance_at_the_limit() {
    for work in [Duration::from_micros(200), ms(3), ms(40), ms(500)] {
        let mut world = World::new(recycled_after(100), server());
        let mut counts = [0; 4];
        for _ in 0..310 {
            let client = world.connect(request(work));
            while world.outcome(client).is_none() {
                world.run(work);
            }
            counts[served(&world, client).0 - 1] += 1;
        }
        assert!(
            counts[..3].iter().all(|count| (100..=102).contains(count)),
            "{work:?}: {counts:?}"
        );
    }
}

#[test]
fn a_due_recycle_makes_nobody_wait_for_a_slow_request() {
    let mut world = running(recycled_after(2), server());
    let slow = world.connect(request(secs(10)));
    for _ in 0..9 {
        world.run(secs(1));
        let quick = world.connect(request(Duration::ZERO));
        assert_eq!(served(&world, quick), (1, Duration::ZERO));
    }
    world.run(secs(2));
    assert_eq!(served(&world, slow).0, 1);
    assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
}

#[test]
fn a_keep_alive_connection_delays_a_recycle_but_no_client() {
    let mut world = running(recycled_after(2), server());
    world.connect(keep_alive());
    for _ in 0..35 {
        let client = world.connect(request(Duration::ZERO));
        world.run(secs(1));
        assert!(served(&world, client).1 < ms(200));
    }
    assert!(world.starts > 1);
}

#[test]
fn a_keep_alive_connection_holds_a_stop_only_until_it_is_quiet() {
    for (shutdown_mode, quiet) in [
        (ShutdownMode::Drain, secs(30)),
        (ShutdownMode::Brief, secs(5)),
    ] {
        let mut world = running(Settings::default(), server());
        world.connect(keep_alive());
        world.run(secs(2));
        world.feed(Event::Shutdown(shutdown_mode));
        world.run(quiet - ms(2100));
        assert_eq!(world.state(), AppState::Draining);
        world.run(ms(300));
        assert_eq!(world.state(), AppState::Asleep);
        let cut = Cut {
            unfinished: 0,
            silent: 1,
        };
        assert!(world.notices.contains(&LogEvent::Cut(cut)));
    }
}

#[test]
fn an_unanswered_connection_is_cut_only_at_the_drain_timeout() {
    let mut world = running(Settings::default(), server());
    let client = world.connect(request(secs(3600)));
    world.feed(Event::Command(Command::Sleep { now: false }));
    world.run(ms(29_999));
    assert_eq!(world.outcome(client), None);
    world.run(ms(3));
    assert_eq!(world.outcome(client), Some(Outcome::Lost));
    assert!(world.notices.contains(&LogEvent::Cut(Cut {
        unfinished: 1,
        silent: 0
    })));
}

#[test]
fn a_restart_finishes_what_is_in_flight_and_serves_others_meanwhile() {
    let mut world = running(Settings::default(), server());
    let slow = world.connect(request(secs(2)));
    world.feed(RESTART);
    let next = world.connect(request(ms(1)));
    world.run(secs(3));
    assert_eq!(
        (served(&world, slow).0, served(&world, next)),
        (1, (1, ms(1)))
    );
    assert_eq!(world.starts, 2);
}

#[test]
fn a_stop_serves_both_queues_and_turns_new_clients_away() {
    let mut world = running(Settings::default(), server());
    let slow = world.connect(request(secs(2)));
    world.feed(Event::Command(Command::Stop { now: false }));
    world.feed(Event::Command(Command::Start));
    let queued = world.connect(request(ms(1)));
    world.feed(Event::Shutdown(ShutdownMode::Drain));
    let late = world.connect(request(ms(1)));
    world.run(secs(3));
    assert_eq!((served(&world, slow).0, served(&world, queued).0), (1, 2));
    assert_eq!(world.outcome(late), Some(Outcome::TurnedAway));
    assert_eq!(world.deadline(), None);
}

#[test]
fn queued_clients_restart_an_app_that_exited() {
    let mut world = World::new(
        Settings::default(),
        Server {
            quota: Some(1),
            ..server()
        },
    );
    let clients: Vec<_> = (0..5).map(|_| world.connect(request(ms(1)))).collect();
    world.run(secs(1));
    assert_eq!(
        clients
            .iter()
            .map(|&client| served(&world, client).0)
            .collect::<Vec<_>>(),
        [1, 2, 3, 4, 5]
    );
    assert_eq!(
        (world.app.last_stop(), world.app.breaker()),
        (Some(StopReason::Exited), BreakerState::Closed)
    );
}

#[test]
fn three_failed_starts_open_the_breaker_and_a_trial_closes_it() {
    for clean in [false, true] {
        let mut world = World::new(
            Settings::default(),
            Server {
                exits_at_boot: Some(clean),
                ..server()
            },
        );
        let first = world.connect(request(ms(1)));
        world.run(secs(4));
        let second = world.connect(request(ms(1)));
        assert_eq!(world.outcome(first), Some(Outcome::Fallback(ms(300))));
        assert_eq!(
            world.outcome(second),
            Some(Outcome::Fallback(Duration::ZERO))
        );
        assert_eq!((world.starts, world.state()), (3, AppState::Failing));
        assert_eq!(world.deadline(), None);

        world.server = server();
        world.run(secs(2));
        let third = world.connect(request(ms(1)));
        assert_eq!(world.app.breaker(), BreakerState::Trial);
        world.run(secs(1));
        assert_eq!(
            (served(&world, third).0, world.app.breaker()),
            (4, BreakerState::Closed)
        );
    }
}

#[test]
fn the_cooldown_doubles_up_to_a_minute() {
    let mut world = World::new(
        Settings::default(),
        Server {
            exits_at_boot: Some(false),
            ..server()
        },
    );
    for _ in 0..7 {
        world.connect(request(ms(1)));
        world.run(secs(61));
    }
    let cooldowns = world.notices.iter().filter_map(|notice| match notice {
        LogEvent::BreakerOpened { cooldown, .. } => Some(cooldown.as_secs()),
        _ => None,
    });
    assert_eq!(cooldowns.collect::<Vec<_>>(), [5, 10, 20, 40, 60, 60, 60]);
}

#[test]
fn crashes_count_only_soon_after_the_start() {
    for (age, breaker) in [
        (secs(1), BreakerState::Open),
        (secs(11), BreakerState::Closed),
    ] {
        let mut world = World::new(Settings::default(), server());
        for _ in 0..3 {
            world.connect(request(ms(1)));
            world.run(age);
            world.exit(Lane::A, false);
            world.run(Duration::ZERO);
        }
        assert_eq!(
            (world.app.breaker(), world.app.last_stop()),
            (breaker, Some(StopReason::Crashed))
        );
    }
}

#[test]
fn clients_of_an_app_that_never_accepts_get_the_fallback_at_the_start_timeout() {
    let mut world = World::new(
        Settings::default(),
        Server {
            never_accepts: true,
            ..server()
        },
    );
    let client = world.connect(request(ms(1)));
    world.run(secs(61));
    assert_eq!(world.outcome(client), Some(Outcome::Fallback(secs(60))));
    assert!(
        world
            .notices
            .contains(&LogEvent::Failed(Failure::NeverReady))
    );
    assert_eq!(world.state(), AppState::Asleep);
}

#[test]
fn an_address_that_the_app_ignores_gets_the_fallback_and_does_not_fail_the_start() {
    let mut world = World::new(Settings::default(), server());
    let ignored = Request {
        address: 1,
        ..request(ms(1))
    };
    let first = world.connect(ignored);
    world.run(secs(61));
    let second = world.connect(ignored);
    world.run(secs(1));
    assert!(matches!(world.outcome(first), Some(Outcome::Fallback(_))));
    assert!(matches!(world.outcome(second), Some(Outcome::Fallback(_))));
    assert!(world.notices.contains(&LogEvent::Unserved { address: 1 }));
    assert_eq!((world.starts, world.state()), (1, AppState::Running));
}

#[test]
fn an_app_that_ignores_the_signal_is_killed_and_the_queue_goes_to_the_next() {
    let mut world = running(
        Settings::default(),
        Server {
            ignores_signal: true,
            ..server()
        },
    );
    world.feed(Event::Command(Command::Sleep { now: false }));
    let client = world.connect(request(Duration::ZERO));
    world.run(secs(91));
    assert_eq!(served(&world, client), (2, secs(90) + ms(100)));
    assert!(world.notices.contains(&LogEvent::Killed));
}

#[test]
fn an_app_out_of_service_gives_the_fallback_until_it_is_put_back() {
    let mut world = running(Settings::default(), server());
    let slow = world.connect(request(secs(1)));
    world.feed(Event::Command(Command::Stop { now: false }));
    let refused = world.connect(request(ms(1)));
    world.run(secs(2));
    assert_eq!(
        (served(&world, slow).0, world.state()),
        (1, AppState::Stopped)
    );
    assert_eq!(
        world.outcome(refused),
        Some(Outcome::Fallback(Duration::ZERO))
    );

    world.feed(Event::Command(Command::Start));
    let next = world.connect(request(ms(1)));
    world.run(secs(1));
    assert_eq!(served(&world, next).0, 2);
}

#[test]
fn wake_starts_an_app_without_a_client_and_restart_leaves_one_asleep() {
    let mut world = World::new(Settings::default(), server());
    world.feed(RESTART);
    assert_eq!(world.starts, 0);
    world.feed(Event::Command(Command::Wake));
    world.run(ms(200));
    assert_eq!(world.state(), AppState::Running);
}
