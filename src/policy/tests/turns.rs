//! A turn under `exclusive` cuts no work.

use std::time::Duration;

use super::features::fleet;
use super::site::{Outcome, Reply, Request};
use super::world::World;
use super::{endless, keep_alive, ms, request, secs, served};
use crate::config::{Limits, Settings};
use crate::policy::FleetDecision;

/// The first app holds `connection`, and this client of the second waits for its turn.
fn contested(connection: Request) -> (World, usize) {
    let settings = Settings {
        exclusive: Some("gpu".into()),
        ..Settings::default()
    };
    let mut world = fleet(vec![settings; 2], Limits::default());
    world.connect(connection);
    world.run(secs(1));
    let rival = world.connect_to(1, request(Duration::ZERO));
    (world, rival)
}

#[test]
fn a_turn_outlasts_the_drain_timeout() {
    for reply in [Reply::AtTheEnd, Reply::Streamed(secs(20))] {
        let (mut world, rival) = contested(Request {
            reply,
            ..request(secs(50))
        });
        world.run(secs(51));
        assert_eq!(served(&world, 0).0, 1);
        assert!(matches!(
            world.sites[1].outcome(rival),
            Some(Outcome::Served(..))
        ));
    }
}

#[test]
fn a_turn_ends_when_its_connections_have_been_silent_for_drain_quiet() {
    let (mut world, rival) = contested(keep_alive());
    world.run(secs(29));
    assert_eq!(world.sites[1].outcome(rival), None);
    world.run(ms(500));
    assert!(matches!(
        world.sites[1].outcome(rival),
        Some(Outcome::Served(..))
    ));
}

#[test]
fn an_app_keeps_its_turn_and_serves_again_when_its_rival_has_given_up() {
    let (mut world, rival) = contested(endless());
    world.run(secs(10));
    let own = world.connect(request(ms(1)));
    world.run(secs(51));
    assert!(matches!(
        world.sites[1].outcome(rival),
        Some(Outcome::Fallback(_))
    ));
    assert!(world.decisions.contains(&FleetDecision::KeepTurn(0)));
    assert_eq!((served(&world, own).0, world.outcome(0)), (1, None));
}

#[test]
fn an_app_serves_its_own_clients_though_some_rival_always_waits() {
    let settings = Settings {
        exclusive: Some("gpu".into()),
        ..Settings::default()
    };
    let mut world = fleet(vec![settings; 3], Limits::default());
    world.connect(endless());
    world.run(secs(1));
    world.connect_to(1, request(ms(1)));
    world.run(secs(30));
    world.connect_to(2, request(ms(1)));
    let own = world.connect(request(ms(1)));
    world.run(secs(31));
    assert_eq!(served(&world, own).0, 1);
    assert_eq!(world.sites[2].outcome(0), None);
}
