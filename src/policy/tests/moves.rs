//! How an instance gets to the clients on the other lane, and what is done if it cannot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::site::{Outcome, Request, Server};
use super::world::World;
use super::{
    RESTART, distant, ms, recycled_after, request, running, secs, served, server, syn_only,
};
use crate::config::{Ready, Settings};
use crate::policy::{Action, AppPolicy, Event, FleetCommand, InstanceEvent, ShutdownMode};
use crate::protocol::{Command, Lane, Observation, PerLane, Queue, StopReason};

fn held_back() -> Settings {
    Settings {
        ready: Some(Ready::Notify),
        ..Settings::default()
    }
}

fn immovable() -> Server {
    Server {
        is_immovable: true,
        ..server()
    }
}

fn remote() -> Request {
    distant(Duration::ZERO)
}

/// The second instance is running, and this client's handshake ends on the other lane in 1 s.
fn with_straggler(server: Server) -> (World, usize) {
    let mut world = running(Settings::default(), server);
    let straggler = world.connect(distant(secs(3)));
    world.feed(RESTART);
    world.run(secs(2));
    (world, straggler)
}

/// The first instance has crashed, and the client that it left is on one lane, a later one on
/// the other. Both are given by `client`.
fn with_clients_on_both_lanes(server: Server, client: Request) -> (World, [usize; 2]) {
    let mut world = running(held_back(), super::server());
    let lane = Lane::BOTH
        .into_iter()
        .find(|&lane| world.processes[lane].is_some())
        .unwrap();
    let now = world.now;
    world.processes[lane].as_mut().unwrap().stop_accepting(now);
    let left = world.connect(client);
    world.feed(Event::Command(Command::Stop { now: false }));
    world.feed(Event::Command(Command::Start));
    let later = world.connect(client);
    world.server = server;
    world.exit(lane, false);
    world.run(Duration::ZERO);
    (world, [left, later])
}

#[test]
fn an_instance_is_moved_to_the_clients_that_waited_for_its_readiness() {
    let mut world = World::new(held_back(), server());
    let client = world.connect(remote());
    world.run(secs(1));
    assert_eq!((served(&world, client).0, world.moves), (1, 1));
}

#[test]
fn an_instance_is_moved_to_a_straggler() {
    let (mut world, straggler) = with_straggler(server());
    world.run(ms(1100));
    assert_eq!((served(&world, straggler).0, world.moves), (2, 1));
}

#[test]
fn a_move_waits_for_the_handshakes_on_the_lane_that_is_left() {
    let (mut world, straggler) = with_straggler(server());
    world.run(ms(900));
    let client = world.connect(distant(ms(300)));
    world.run(secs(1));
    assert_eq!([straggler, client].map(|it| served(&world, it).0), [2, 2]);
    assert_eq!(world.moves, 1);
}

#[test]
fn a_drain_does_not_wait_again_for_a_handshake_that_a_move_has_waited_for() {
    let (mut world, straggler) = with_straggler(server());
    world.connect(syn_only());
    world.run(ms(1490));
    world.feed(RESTART);
    world.run(secs(2));
    assert!(served(&world, straggler).1 < secs(3) + ms(700));
}

#[test]
fn no_handshake_is_waited_for_on_a_lane_that_no_client_has_been_steered_to() {
    let mut world = running(held_back(), server());
    world.connect(syn_only());
    world.feed(RESTART);
    let client = world.connect(remote());
    world.run(ms(600));
    world.feed(RESTART);
    world.run(secs(1));
    assert_eq!(served(&world, client).0, 3);
    assert!(served(&world, client).1 < ms(800));
}

#[test]
fn a_recycle_that_falls_due_does_not_spin_while_a_move_is_prepared() {
    let (mut world, straggler) = with_straggler(server());
    world.settings = Arc::new(recycled_after(1));
    world.run(ms(900));
    let client = world.connect(distant(ms(300)));
    world.connect(syn_only());
    world.run(secs(2));
    assert_eq!([straggler, client].map(|it| served(&world, it).0), [2, 2]);
    assert_eq!(world.app.last_stop(), Some(StopReason::MaxRequests));
}

#[test]
fn with_clients_on_both_lanes_an_instance_starts_aside() {
    let (mut world, clients) = with_clients_on_both_lanes(server(), remote());
    let moves = world.moves;
    world.run(secs(1));
    assert_eq!(clients.map(|client| served(&world, client).0), [2, 2]);
    assert_eq!(world.moves, moves + 2);
}

#[test]
fn the_clients_of_an_instance_that_starts_aside_wait_for_an_extended_start() {
    let slow = Server {
        boot: secs(100),
        ..server()
    };
    let (mut world, clients) = with_clients_on_both_lanes(slow, remote());
    for lane in Lane::BOTH {
        world.feed(Event::On(lane, InstanceEvent::Extend(secs(200))));
    }
    world.run(secs(101));
    assert_eq!(clients.map(|client| served(&world, client).0), [2, 2]);
}

#[test]
fn a_stop_turns_new_clients_away_though_each_instance_starts_aside() {
    let short_lived = Server {
        quota: Some(1),
        ..server()
    };
    let (mut world, _) = with_clients_on_both_lanes(short_lived, remote());
    world.feed(Event::Shutdown(ShutdownMode::Drain));
    for _ in 0..100 {
        world.connect(remote());
        world.run(ms(20));
    }
    let late = world.connect(remote());
    assert_eq!(world.outcome(late), Some(Outcome::TurnedAway));
}

#[test]
fn a_straggler_gets_an_instance_of_its_own_if_the_app_cannot_be_moved() {
    let (mut world, straggler) = with_straggler(immovable());
    world.run(secs(2));
    assert_eq!(served(&world, straggler).0, 3);
    assert!(!world.clients[straggler].is_relayed);
}

#[test]
fn a_drain_is_not_called_off_if_the_app_cannot_be_moved() {
    let mut world = running(Settings::default(), immovable());
    let slow = world.connect(Request {
        work: secs(10),
        ..distant(ms(100))
    });
    world.feed(RESTART);
    let next = world.connect(remote());
    world.run(secs(11));
    assert_eq!([slow, next].map(|it| served(&world, it).0), [1, 2]);
    assert_eq!(world.moves, 1);
}

#[test]
fn of_the_early_clients_of_an_immovable_app_only_local_ones_are_relayed() {
    let mut world = World::new(held_back(), immovable());
    let [local, remote] = [request(ms(1)), remote()].map(|client| world.connect(client));
    world.run(secs(1));
    assert_eq!(served(&world, local).0, 1);
    assert!(matches!(world.outcome(remote), Some(Outcome::Fallback(_))));
}

#[test]
fn an_immovable_instance_that_started_aside_makes_way_for_one_that_need_not() {
    let (mut world, clients) = with_clients_on_both_lanes(immovable(), request(ms(1)));
    world.run(secs(1));
    assert_eq!(clients.map(|client| served(&world, client).0), [3, 3]);
}

#[test]
fn a_client_that_comes_between_the_look_and_the_start_is_held_back_too() {
    let (mut app, settings, now) = (AppPolicy::new(Lane::A), held_back(), Instant::now());
    let seen = |waiting: [u32; 2]| {
        Event::Observed(Observation {
            queues: vec![PerLane(waiting.map(|waiting| Queue {
                waiting,
                ..Queue::default()
            }))],
            connections: None,
        })
    };
    let events = [
        Event::Fleet(FleetCommand::Start),
        seen([0, 1]),
        seen([1, 1]),
    ];
    let actions = events
        .map(|event| app.handle(event, now, &settings))
        .concat();
    assert!(
        actions.contains(&Action::StartAside(Lane::A)),
        "{actions:?}"
    );
}
