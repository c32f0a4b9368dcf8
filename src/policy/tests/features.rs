//! Overlap, freezing, `busy`, health and limits, in simulated time.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::site::{Outcome, Request, Server, Site};
use super::world::World;
use super::{
    RESTART, idle_after, keep_alive, ms, recycled_after, request, running, secs, served, server,
};
use crate::config::{Check, CommandLine, Health, Hook, Limits, Priority, Ready, Settings};
use crate::policy::{Event, FleetDecision, LogEvent};
use crate::protocol::{AppState, Command, Lane, StopReason};

pub fn command() -> CommandLine {
    CommandLine::Line("true".into())
}

fn overlapping() -> Settings {
    Settings {
        overlap: true,
        ..Settings::default()
    }
}

pub fn fleet(settings: impl IntoIterator<Item = Settings>, limits: Limits) -> World {
    World::of(
        settings
            .into_iter()
            .map(|settings| Site::new(settings, server()))
            .collect(),
        limits,
    )
}

fn states(world: &World) -> Vec<AppState> {
    world.sites.iter().map(Site::state).collect()
}

#[test]
fn a_replacement_takes_a_share_that_grows_with_the_square_of_time() {
    let mut world = running(
        Settings {
            start_delay: Some(secs(60)),
            warm_up: Some(secs(600)),
            ..overlapping()
        },
        server(),
    );
    world.feed(RESTART);
    let mut share_after = |span| {
        world.run(span);
        world
            .app
            .instance(Lane::B)
            .map(|(_, share)| share.percent())
    };
    assert_eq!(share_after(secs(59)), Some(0));
    assert_eq!(share_after(secs(2)), Some(1));
    assert_eq!(share_after(secs(303)), Some(25));
    assert_eq!(share_after(secs(300)), Some(100));
    assert_eq!(world.app.instance(Lane::A), None);
}

#[test]
fn a_replacement_that_fails_leaves_the_old_instance_serving() {
    let mut world = running(overlapping(), server());
    world.server.exits_at_boot = Some(false);
    world.feed(RESTART);
    world.run(secs(60));
    let client = world.connect(request(Duration::ZERO));
    assert_eq!(
        (served(&world, client), world.starts),
        ((1, Duration::ZERO), 2)
    );
}

#[test]
fn with_overlap_a_long_connection_gets_the_whole_drain_timeout() {
    let mut world = running(overlapping(), server());
    world.connect(keep_alive());
    world.feed(RESTART);
    world.run(secs(29));
    assert!(world.app.instance(Lane::A).is_some());
    world.run(secs(2));
    assert_eq!(world.app.instance(Lane::A), None);
}

/// The first instance drains for 10 s on one lane, and this one serves on the other.
fn overlapped(server: Server) -> World {
    let mut world = running(overlapping(), super::server());
    world.connect(request(secs(10)));
    world.server = server;
    world.feed(RESTART);
    world.run(secs(1));
    assert!(matches!(
        world.app.instance(Lane::A),
        Some((AppState::Draining, _))
    ));
    world
}

#[test]
fn a_recycle_waits_for_the_other_lane_when_a_reload_has_ended_overlap() {
    let mut world = overlapped(Server {
        dying: secs(1),
        ..server()
    });
    world.settings = Arc::new(recycled_after(20));
    world.feed(Event::Tick);
    for _ in 0..1500 {
        world.connect(request(ms(1)));
        world.run(ms(10));
    }
    world.run(secs(60));
    assert!(world.starts > 2);
    assert!(
        world
            .clients
            .iter()
            .all(|client| matches!(client.outcome, Some(Outcome::Served(..))))
    );
}

#[test]
fn of_two_instances_that_leave_the_last_gets_no_new_clients() {
    let mut world = overlapped(Server {
        ignores_signal: true,
        ..server()
    });
    world.feed(Event::Command(Command::Stop { now: true }));
    world.run(secs(1));
    assert!(world.is_awake());
    let client = world.connect(request(secs(3600)));
    assert_eq!(
        world.outcome(client),
        Some(Outcome::Fallback(Duration::ZERO))
    );
}

#[test]
fn clients_are_held_back_until_the_sign_of_readiness() {
    let mut world = World::new(
        Settings {
            ready: Some(Ready::Notify),
            ..Settings::default()
        },
        Server {
            boot: secs(20),
            ..server()
        },
    );
    let client = world.connect(request(Duration::ZERO));
    world.run(secs(21));
    assert!(served(&world, client).1 >= secs(20));
}

#[test]
fn a_start_does_not_time_out_while_zso_is_stalled() {
    let settings = Settings {
        ready: Some(Ready::Notify),
        ..Settings::default()
    };
    let mut world = running(settings, server());
    let slow = world.connect(Request {
        latency: secs(10),
        ..request(secs(20))
    });
    world.feed(RESTART);
    while world.starts < 2 {
        world.run(ms(1));
    }
    world.jump_to(world.now + secs(61));
    world.run(secs(30));
    let has_failed = |notice: &LogEvent| matches!(notice, LogEvent::Failed(_));
    assert!(!world.notices.iter().any(has_failed));
    assert_eq!(served(&world, slow).0, 2);
}

#[test]
fn a_frozen_app_needs_no_timer_but_that_of_its_idle_timeout() {
    let mut world = running(
        Settings {
            freeze_after: Some(secs(1)),
            ..idle_after(secs(600))
        },
        server(),
    );
    world.run(secs(10));
    assert_eq!(world.state(), AppState::Frozen);
    assert!(
        world
            .deadline()
            .is_some_and(|at| at - world.now > secs(589))
    );
    let client = world.connect(request(Duration::ZERO));
    assert_eq!(served(&world, client), (1, Duration::ZERO));
    world.run(secs(605));
    assert_eq!(
        (world.state(), world.app.last_stop()),
        (AppState::Asleep, Some(StopReason::Idle))
    );
}

#[test]
fn a_job_that_outlives_its_request_keeps_the_app() {
    let mut world = running(
        Settings {
            busy: Some(command()),
            ..idle_after(secs(1))
        },
        server(),
    );
    world.connect(Request {
        job: secs(900),
        ..request(ms(1))
    });
    world.run(secs(899));
    assert_eq!(world.state(), AppState::Running);
    world.run(secs(3));
    assert_eq!(world.state(), AppState::Asleep);
}

#[test]
fn a_recycle_that_the_apps_own_work_has_put_off_follows_when_that_ends() {
    for overlap in [false, true] {
        let settings = Settings {
            busy: Some(command()),
            overlap,
            ..recycled_after(2)
        };
        let mut world = running(settings, server());
        world.connect(Request {
            job: secs(100),
            ..request(ms(1))
        });
        world.run(secs(99));
        assert_eq!(world.app.last_stop(), None);
        world.run(secs(3));
        assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
    }
}

#[test]
fn a_quiet_connection_stops_counting() {
    let mut world = running(
        Settings {
            quiet_timeout: Some(secs(10)),
            ..idle_after(secs(5))
        },
        server(),
    );
    world.connect(keep_alive());
    world.run(secs(14));
    assert_eq!(world.state(), AppState::Running);
    world.run(secs(3));
    assert_eq!(world.state(), AppState::Asleep);
}

#[test]
fn hooks_run_in_the_order_of_a_life() {
    let hooks = [Hook::Ready, Hook::Draining, Hook::Stopped];
    let mut world = running(
        Settings {
            hooks: hooks.map(|hook| (hook, command())).into(),
            ..idle_after(secs(1))
        },
        server(),
    );
    world.run(secs(2));
    assert_eq!(world.hooks, hooks);
}

/// Five watched apps, of which the first `failing` fail their checks from now on.
fn watched(failing: usize) -> World {
    let health = Health {
        check: Some(Check::Command(command())),
        interval: secs(30),
        lease: secs(90),
        timeout: secs(5),
    };
    let mut world = fleet(
        vec![
            Settings {
                health: Some(health),
                ..Settings::default()
            };
            5
        ],
        Limits::default(),
    );
    (0..5).for_each(|app| _ = world.connect_to(app, request(ms(1))));
    world.run(secs(1));
    set_failing(&mut world, failing, true);
    world
}

fn set_failing(world: &mut World, apps: usize, fails: bool) {
    let processes = world.sites[..apps]
        .iter_mut()
        .flat_map(|site| site.processes.0.iter_mut().flatten());
    processes.for_each(|process| process.server.fails_checks = fails);
}

fn starts(world: &World) -> Vec<usize> {
    world.sites.iter().map(|site| site.starts).collect()
}

#[test]
fn a_lone_failure_is_evicted() {
    let mut world = watched(1);
    world.run(secs(95));
    assert_eq!(starts(&world), [2, 1, 1, 1, 1]);
}

#[test]
fn a_mass_failure_evicts_nothing_and_ends_by_itself() {
    let mut world = watched(4);
    world.run(secs(800));
    assert!(world.fleet.is_preserving());
    set_failing(&mut world, 4, false);
    world.run(secs(800));
    assert_eq!(
        (starts(&world), world.fleet.is_preserving()),
        (vec![1; 5], false)
    );
}

#[test]
fn a_mass_failure_is_held_for_at_most_max_hold() {
    let mut world = watched(4);
    world.run(secs(940));
    assert_eq!(starts(&world), [2, 2, 2, 2, 1]);
    assert!(
        world
            .decisions
            .contains(&FleetDecision::Release { recovered: false })
    );
}

#[test]
fn an_hour_in_which_zso_did_not_run_costs_no_lease() {
    let mut world = watched(0);
    world.jump_to(world.now + secs(3600));
    world.run(secs(100));
    assert_eq!(starts(&world), [1; 5]);
}

#[test]
fn the_least_important_idle_app_makes_room() {
    let settings = [
        Priority::High,
        Priority::Low,
        Priority::Low,
        Priority::Normal,
    ]
    .map(|priority| Settings {
        priority,
        ..Settings::default()
    });
    let mut world = fleet(
        settings,
        Limits {
            max_running: NonZeroU32::new(3),
            ..Limits::default()
        },
    );
    for (app, work) in [(0, ms(1)), (1, secs(600)), (2, ms(1))] {
        world.connect_to(app, request(work));
    }
    world.run(secs(10));
    let client = world.connect_to(3, request(ms(1)));
    world.run(secs(3));
    assert!(matches!(
        world.sites[3].outcome(client),
        Some(Outcome::Served(..))
    ));
    assert_eq!(
        states(&world),
        [
            AppState::Running,
            AppState::Running,
            AppState::Asleep,
            AppState::Running
        ]
    );
}

#[test]
fn exclusive_apps_under_constant_load_take_turns() {
    let mut world = fleet(
        vec![
            Settings {
                exclusive: Some("gpu".into()),
                ..Settings::default()
            };
            2
        ],
        Limits::default(),
    );
    for step in 0..2000 {
        world.connect_to(step % 2, request(ms(20)));
        world.run(ms(10));
    }
    world.run(secs(5));
    let mut clients = world.sites.iter().flat_map(|site| &site.clients);
    assert!(clients.all(
        |client| matches!(client.outcome, Some(Outcome::Served(_, after)) if after < secs(3))
    ));
}
