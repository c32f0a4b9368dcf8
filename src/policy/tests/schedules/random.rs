//! Random settings, servers and clients.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use fastrand::Rng;

use crate::config::{
    BreakerSettings, Check, CommandLine, DrainQuiet, Handoff, Health, Hook, Limits, Priority,
    Ready, Settings,
};
use crate::policy::tests::site::{FOREVER, Reply, Request, Server, Site};
use crate::policy::tests::{ms, secs};

pub fn pick<T: Clone>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())].clone()
}

pub fn sometimes<T>(dice: &mut Rng, one_in: u32, value: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (dice.u32(..one_in) == 0).then(|| value(dice))
}

pub fn span(dice: &mut Rng) -> Duration {
    let longest = pick(dice, &[1, 20, 300, 3000, 15_000]);
    ms(dice.u64(..=longest))
}

fn any_breaker(dice: &mut Rng) -> BreakerSettings {
    BreakerSettings {
        failures: NonZeroU32::MIN.saturating_add(dice.u32(..3)),
        error_percent: NonZeroU32::new(pick(dice, &[0, 10, 50])),
        volume: dice.u32(1..8),
        window: span(dice) + ms(1),
        cooldown: span(dice) * 4 + ms(1),
    }
}

/// New values for the keys that a reload changes under a running instance.
pub fn tune(settings: &mut Settings, dice: &mut Rng) {
    let command = || CommandLine::Line("true".into());
    let limit = |dice: &mut Rng, one_in| sometimes(dice, one_in, |dice| span(dice) + ms(1));
    settings.priority = pick(dice, &[Priority::Low, Priority::Normal, Priority::High]);
    [
        settings.start_timeout,
        settings.drain_timeout,
        settings.stop_timeout,
    ] = [(); 3].map(|()| Some(secs(dice.u64(5..=10))));
    settings.breaker = sometimes(dice, 2, any_breaker).unwrap_or_default();
    if settings.handoff == Handoff::Connection {
        return;
    }
    let quiet = |dice: &mut Rng| DrainQuiet::Set(dice.bool().then(|| span(dice)));
    settings.drain_quiet = sometimes(dice, 5, quiet).unwrap_or(DrainQuiet::Default);
    (settings.idle_timeout, settings.freeze_after) = (limit(dice, 2), limit(dice, 4));
    settings.hibernate_after = limit(dice, 3);
    settings.quiet_timeout = limit(dice, 8);
    settings.max_age = limit(dice, 8).map(|age| age + secs(1));
    settings.max_requests = sometimes(dice, 2, |dice| NonZeroU64::new(dice.u64(1..12))).flatten();
    settings.max_memory = sometimes(dice, 8, |_| NonZeroU64::new(100)).flatten();
    settings.keep_awake = dice.u32(..10) == 0;
    settings.busy = sometimes(dice, 5, |_| command());
    settings.overlap =
        !settings.handoff.zso_accepts() && settings.exclusive.is_none() && dice.u32(..3) == 0;
    (settings.start_delay, settings.warm_up) = (limit(dice, 4), limit(dice, 3));
    let check = Some(Check::Command(command()));
    settings.health = sometimes(dice, 3, |_| Health {
        check,
        interval: secs(1),
        lease: secs(3),
        timeout: secs(1),
    });
    settings.hooks = [Hook::Ready, Hook::Draining, Hook::Stopped]
        .into_iter()
        .filter(|_| dice.u32(..5) == 0)
        .map(|hook| (hook, command()))
        .collect();
}

pub fn any_rules(dice: &mut Rng) -> Settings {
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
    let mut settings = Settings {
        handoff,
        ready,
        graceful: dice.u32(..4) == 0,
        exclusive: sometimes(dice, 4, |_| "gpu".into()),
        ..Settings::default()
    };
    tune(&mut settings, dice);
    settings
}

pub fn good_server(dice: &mut Rng) -> Server {
    Server {
        boot: span(dice) / 5,
        dying: span(dice) / 10,
        is_immovable: dice.u32(..5) == 0,
        cannot_hibernate: dice.u32(..8) == 0,
        moving: ms(pick(dice, &[1, 1, 3, 40, 500])),
        ..Server::default()
    }
}

pub fn any_server(dice: &mut Rng) -> Server {
    Server {
        exits_at_boot: sometimes(dice, 6, Rng::bool),
        never_accepts: dice.u32(..12) == 0,
        ignores_signal: dice.u32(..12) == 0,
        quota: sometimes(dice, 8, |dice| dice.usize(1..5)),
        workers: sometimes(dice, 4, |dice| dice.usize(1..4)),
        fails_checks: dice.u32(..5) == 0,
        memory: dice.u64(..150),
        ..good_server(dice)
    }
}

pub fn any_request(dice: &mut Rng) -> Request {
    let longest_handshake = pick(dice, &[0, 0, 0, 0, 0, 0, 20, 300, 300, 3000]);
    let period = span(dice) + ms(1);
    let plain = Request {
        address: usize::from(dice.u32(..20) == 0),
        is_remote: dice.bool(),
        latency: ms(dice.u64(..=longest_handshake)),
        work: span(dice),
        reply: pick(
            dice,
            &[Reply::AtTheEnd, Reply::Early, Reply::Streamed(period)],
        ),
        is_pooled: dice.u32(..6) == 0,
        job: sometimes(dice, 6, span).unwrap_or_default(),
        ..Request::default()
    };
    match dice.u32(..40) {
        0..=3 => Request {
            keep_alive: span(dice) * 3,
            ..plain
        },
        4..=5 => Request {
            silence: span(dice),
            ..plain
        },
        6..=7 => Request {
            repeats: dice.u32(..1000),
            pause: span(dice),
            ..plain
        },
        8 => Request {
            silence: FOREVER,
            ..plain
        },
        9 => Request {
            work: FOREVER,
            ..plain
        },
        10..=11 => Request {
            is_syn_only: true,
            latency: secs(60),
            ..plain
        },
        _ => plain,
    }
}

/// Pairs of an app and one that it needs, as a file could have them.
pub fn any_needs(sites: &[Site], dice: &mut Rng) -> Vec<(usize, usize)> {
    let mut apps = Vec::from_iter(0..sites.len());
    dice.shuffle(&mut apps);
    // Two that take turns cannot be in one group.
    let mut has_exclusive = false;
    apps.retain(|&app| {
        sites[app].settings.exclusive.is_none() || !std::mem::replace(&mut has_exclusive, true)
    });
    let pairs = (0..apps.len()).flat_map(|last| (0..last).map(move |first| (first, last)));
    (pairs.filter(|_| dice.u32(..3) == 0))
        .map(|(first, last)| (apps[first], apps[last]))
        .collect()
}

pub fn any_limits(dice: &mut Rng) -> Limits {
    Limits {
        max_running: sometimes(dice, 3, |dice| NonZeroU32::new(dice.u32(1..3))).flatten(),
        memory: sometimes(dice, 6, |_| NonZeroU64::new(200)).flatten(),
        min_free_memory: None,
        max_load: sometimes(dice, 6, |_| 4.0),
        max_starting: NonZeroU32::new(dice.u32(1..4)),
    }
}
