//! `needs` and `zso wake --for`. App 0 needs app 1, unless a test says otherwise.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use super::features::fleet;
use super::site::{Outcome, Request, Site};
use super::world::World;
use super::{idle_after, keep_alive, ms, request, secs};
use crate::config::{Limits, Settings};
use crate::policy::{Event, FleetDecision, ShutdownMode};
use crate::protocol::AppState::{
    self, Asleep, Draining, Frozen, Hibernated, Running, Starting, Stopped,
};
use crate::protocol::{Command, Lane};

const SLEEP: Event = Event::Command(Command::Sleep { now: false });

fn linked<const N: usize>(settings: [Settings; N], limits: Limits) -> World {
    let mut world = fleet(settings, limits);
    world.link(&[(0, 1)]);
    world
}

fn plain<const N: usize>() -> [Settings; N] {
    [(); N].map(|()| Settings::default())
}

fn at_most(apps: u32) -> Limits {
    Limits {
        max_running: NonZeroU32::new(apps),
        max_starting: NonZeroU32::new(1),
        ..Limits::default()
    }
}

#[track_caller]
fn after(span: Duration, world: &mut World, expected: &[AppState]) {
    world.run(span);
    assert_eq!(
        Vec::from_iter(world.sites.iter().map(Site::state)),
        expected
    );
}

fn use_once(world: &mut World, app: usize) -> usize {
    world.connect_to(app, request(ms(1)))
}

fn open_pool(world: &mut World) {
    let pooled = Request {
        is_pooled: true,
        ..keep_alive()
    };
    world.connect_to(1, pooled);
}

#[test]
fn a_whole_chain_starts_at_one_moment_whatever_the_limits() {
    let mut world = fleet(plain::<3>(), at_most(1));
    world.link(&[(0, 1), (1, 2)]);
    use_once(&mut world, 0);
    assert!(world.sites.iter().all(Site::is_awake));
    after(secs(60), &mut world, &[Running; 3]);
}

#[test]
fn idle_times_do_not_add_up_though_a_pool_stays_open() {
    for (needed_for, stops_at) in [(900, 900), (60, 600)] {
        let settings = [600, needed_for].map(|it| idle_after(secs(it)));
        let mut world = linked(settings, Limits::default());
        use_once(&mut world, 0);
        open_pool(&mut world);
        world.run(secs(300));
        use_once(&mut world, 0);
        after(secs(599), &mut world, &[Running, Running]);
        // The server is slow to close its ends.
        after(secs(5), &mut world, &[Asleep, Running]);
        world.sites[1].hang_up(world.now);
        if stops_at > 604 {
            after(secs(stops_at - 605), &mut world, &[Asleep, Running]);
        }
        after(secs(4), &mut world, &[Asleep, Asleep]);
        assert_eq!(world.deadline(), None);
    }
}

#[test]
fn a_needed_apps_own_client_counts() {
    let mut world = linked([10, 60].map(|it| idle_after(secs(it))), Limits::default());
    use_once(&mut world, 0);
    world.connect_to(1, request(secs(9)));
    after(secs(68), &mut world, &[Asleep, Running]);
    after(secs(4), &mut world, &[Asleep, Asleep]);
}

#[test]
fn a_frozen_app_lets_the_needed_one_freeze_but_not_stop() {
    let settings = [(10, 1000), (1, 20)].map(|(freeze, stop)| Settings {
        freeze_after: Some(secs(freeze)),
        ..idle_after(secs(stop))
    });
    let mut world = linked(settings, Limits::default());
    use_once(&mut world, 0);
    open_pool(&mut world);
    after(secs(9), &mut world, &[Running, Running]);
    after(secs(500), &mut world, &[Frozen, Frozen]);
    use_once(&mut world, 0);
    after(Duration::ZERO, &mut world, &[Running, Running]);
    world.sites[1].hang_up(world.now);
    after(secs(1010), &mut world, &[Asleep, Asleep]);
    assert_eq!(world.sites[1].starts, 1);
}

fn hibernating(idle_timeout: Duration) -> Settings {
    Settings {
        hibernate_after: Some(secs(10)),
        ..idle_after(idle_timeout)
    }
}

#[test]
fn both_hibernate_under_an_open_pool_and_come_back_together() {
    let mut world = linked([1000, 20].map(|it| hibernating(secs(it))), at_most(1));
    use_once(&mut world, 0);
    open_pool(&mut world);
    after(secs(500), &mut world, &[Hibernated; 2]);
    use_once(&mut world, 0);
    assert!(!world.sites.iter().any(|site| site.app.is_on_disk()));
    after(secs(2), &mut world, &[Running; 2]);
    assert_eq!(world.sites[1].starts, 1);
}

#[test]
fn a_recycle_that_a_hibernated_apps_pool_holds_up_waits_for_the_wake() {
    let aging = Settings {
        freeze_after: Some(secs(20)),
        max_age: Some(secs(100)),
        ..Settings::default()
    };
    let mut world = linked([hibernating(secs(1000)), aging], Limits::default());
    use_once(&mut world, 0);
    open_pool(&mut world);
    after(secs(500), &mut world, &[Hibernated, Frozen]);
    assert_eq!(world.sites[1].starts, 1);
    use_once(&mut world, 0);
    world.sites[1].hang_up(world.now);
    after(secs(2), &mut world, &[Running; 2]);
    assert_eq!(world.sites[1].starts, 2);
}

#[test]
fn a_hibernated_app_keeps_the_needed_one_only_by_its_connections() {
    let settings = [hibernating(secs(1000)), idle_after(secs(60))];
    let mut world = linked(settings, Limits::default());
    use_once(&mut world, 0);
    open_pool(&mut world);
    after(secs(100), &mut world, &[Hibernated, Running]);
    world.sites[1].hang_up(world.now);
    after(secs(6), &mut world, &[Hibernated, Asleep]);
    use_once(&mut world, 0);
    assert!(world.sites[1].is_awake());
    // Its own idle stop wakes nothing.
    after(secs(1100), &mut world, &[Asleep; 2]);
    assert_eq!(world.sites[1].starts, 2);
}

#[test]
fn a_hibernated_app_stops_if_its_pool_holds_the_room_that_another_wants() {
    let [db, other] = plain();
    let mut world = linked([hibernating(secs(9000)), db, other], at_most(1));
    use_once(&mut world, 0);
    open_pool(&mut world);
    after(secs(100), &mut world, &[Hibernated, Running, Asleep]);
    use_once(&mut world, 2);
    after(secs(5), &mut world, &[Asleep, Running, Starting]);
    world.sites[1].hang_up(world.now);
    after(secs(3), &mut world, &[Asleep, Asleep, Running]);
}

#[test]
fn hibernated_apps_stop_in_order_with_no_memory_to_spare() {
    for needed in [hibernating(secs(9000)), Settings::default()] {
        let mut world = fleet([needed, hibernating(secs(9000))], Limits::default());
        world.link(&[(1, 0)]);
        (world.sites.iter_mut()).for_each(|site| site.server.memory = 100);
        use_once(&mut world, 1);
        world.run(secs(100));
        world.machine.free_memory = 1;
        (world.sites.iter_mut().rev()).for_each(|site| site.events.push_back(SLEEP));
        after(secs(5), &mut world, &[Asleep; 2]);
    }
}

#[test]
fn a_needed_app_that_exits_is_started_again_but_not_one_that_was_put_to_sleep() {
    let mut world = linked(plain::<2>(), Limits::default());
    use_once(&mut world, 0);
    world.run(secs(20));
    world.sites[1].exit(Lane::A, false);
    after(secs(1), &mut world, &[Running, Running]);
    world.sites[1].events.push_back(SLEEP);
    after(secs(60), &mut world, &[Running, Asleep]);
    world.feed(SLEEP);
    after(secs(1), &mut world, &[Asleep, Asleep]);
    use_once(&mut world, 0);
    after(secs(1), &mut world, &[Running, Running]);
}

#[test]
fn a_needed_app_stops_last_and_serves_until_then() {
    let stop = Event::Command(Command::Stop { now: false });
    let shut_down = Event::Shutdown(ShutdownMode::Drain);
    for (event, end) in [(SLEEP, Asleep), (stop, Stopped), (shut_down, Asleep)] {
        let mut world = linked(plain::<2>(), Limits::default());
        world.connect(request(secs(10)));
        world.run(secs(1));
        (world.sites.iter_mut()).for_each(|site| site.events.push_back(event.clone()));
        after(secs(5), &mut world, &[Draining, Running]);
        let query = use_once(&mut world, 1);
        after(secs(6), &mut world, &[end; 2]);
        let outcome = world.sites[1].outcome(query);
        assert_eq!(outcome, Some(Outcome::Served(1, ms(1))));
    }
}

#[test]
fn another_app_makes_room_though_the_needed_one_has_idled_longer() {
    let mut world = linked(plain::<3>(), at_most(2));
    use_once(&mut world, 1);
    world.run(secs(10));
    use_once(&mut world, 2);
    world.run(secs(10));
    use_once(&mut world, 0);
    after(secs(1), &mut world, &[Running, Running, Asleep]);
    assert_eq!(world.sites[1].starts, 1);
}

#[test]
fn two_groups_that_each_have_half_of_the_room_both_get_served() {
    let mut world = fleet(plain::<4>(), at_most(2));
    world.link(&[(0, 1), (2, 3)]);
    for apps in [[1, 3], [0, 2]] {
        apps.into_iter()
            .for_each(|app| _ = use_once(&mut world, app));
        world.run(secs(10));
    }
    for app in [0, 2] {
        assert!(matches!(
            world.sites[app].outcome(0),
            Some(Outcome::Served(..))
        ));
    }
    after(secs(1), &mut world, &[Asleep, Asleep, Running, Running]);
}

#[test]
fn the_memory_of_a_needed_app_does_not_keep_out_the_one_that_needs_it() {
    let limits = Limits {
        memory: NonZeroU64::new(100),
        ..Limits::default()
    };
    let mut world = linked(plain::<2>(), limits);
    world.sites[1].server.memory = 200;
    world.connect_to(1, request(secs(5)));
    world.run(secs(1));
    use_once(&mut world, 0);
    after(Duration::ZERO, &mut world, &[Starting, Running]);
}

#[test]
fn a_needed_app_that_was_refused_its_turn_starts_when_that_is_free() {
    let gpu = Settings {
        exclusive: Some("gpu".into()),
        ..idle_after(secs(5))
    };
    let mut world = linked([Settings::default(), gpu.clone(), gpu], Limits::default());
    world.connect_to(2, request(secs(100)));
    world.run(secs(1));
    use_once(&mut world, 0);
    after(secs(90), &mut world, &[Running, Starting, Running]);
    after(secs(20), &mut world, &[Running, Running, Asleep]);
}

#[test]
fn a_reload_adds_and_removes_a_need_under_a_running_app() {
    let mut world = fleet(
        [Settings::default(), idle_after(secs(5))],
        Limits::default(),
    );
    use_once(&mut world, 0);
    world.run(secs(1));
    world.link(&[(0, 1)]);
    after(secs(60), &mut world, &[Running, Running]);
    world.link(&[]);
    after(secs(1), &mut world, &[Running, Asleep]);
}

#[test]
fn a_wake_for_some_time_outlasts_idleness_exits_reloads_and_shorter_ones() {
    let settings = Settings {
        freeze_after: Some(secs(1)),
        ..idle_after(secs(5))
    };
    let mut world = fleet([settings, Settings::default()], at_most(1));
    for time in [600, 10] {
        world.feed(Event::Command(Command::WakeFor(secs(time))));
    }
    use_once(&mut world, 1);
    after(secs(100), &mut world, &[Running, Asleep]);
    let has_yielded = |it: &FleetDecision<usize>| matches!(it, FleetDecision::Yield { .. });
    assert!(!world.decisions.iter().any(has_yielded));
    world.exit(Lane::A, true);
    after(secs(100), &mut world, &[Running, Asleep]);
    world.bequeath();
    after(secs(399), &mut world, &[Running, Asleep]);
    after(secs(2), &mut world, &[Asleep, Asleep]);
    assert_eq!((world.starts, world.deadline()), (3, None));
}

#[test]
fn sleep_ends_a_wake_for_some_time() {
    let mut world = fleet([idle_after(secs(5))], Limits::default());
    world.feed(Event::Command(Command::WakeFor(secs(600))));
    world.run(secs(1));
    world.feed(SLEEP);
    world.run(secs(1));
    use_once(&mut world, 0);
    after(secs(10), &mut world, &[Asleep]);
    assert_eq!(world.deadline(), None);
}
