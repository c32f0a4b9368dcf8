//! Random settings, servers and clients.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use fastrand::Rng;

use crate::config::{
    BreakerRules, Check, Command, DrainQuiet, Handoff, Health, Hook, Limits, Priority, Ready,
    Settings,
};
use crate::policy::tests::site::{FOREVER, Reply, Request, Server};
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

fn any_breaker(dice: &mut Rng) -> BreakerRules {
    BreakerRules {
        failures: NonZeroU32::MIN.saturating_add(dice.u32(..3)),
        error_percent: NonZeroU32::new(pick(dice, &[0, 10, 50])),
        volume: dice.u32(1..8),
        window: span(dice) + ms(1),
        cooldown: span(dice) * 4 + ms(1),
    }
}

/// New values for the keys that a reload changes under a running instance.
pub fn tune(rules: &mut Settings, dice: &mut Rng) {
    let command = || Command::Line("true".into());
    let limit = |dice: &mut Rng, one_in| sometimes(dice, one_in, |dice| span(dice) + ms(1));
    rules.priority = pick(dice, &[Priority::Low, Priority::Normal, Priority::High]);
    [rules.start_timeout, rules.drain_timeout, rules.stop_timeout] =
        [(); 3].map(|()| Some(secs(dice.u64(5..=10))));
    rules.breaker = sometimes(dice, 2, any_breaker).unwrap_or_default();
    if rules.handoff == Handoff::Connection {
        return;
    }
    let quiet = |dice: &mut Rng| DrainQuiet::Set(dice.bool().then(|| span(dice)));
    rules.drain_quiet = sometimes(dice, 5, quiet).unwrap_or(DrainQuiet::Default);
    (rules.idle_timeout, rules.freeze_after) = (limit(dice, 2), limit(dice, 4));
    rules.quiet_timeout = limit(dice, 8);
    rules.max_age = limit(dice, 8).map(|age| age + secs(1));
    rules.max_requests = sometimes(dice, 2, |dice| NonZeroU64::new(dice.u64(1..12))).flatten();
    rules.max_memory = sometimes(dice, 8, |_| NonZeroU64::new(100)).flatten();
    rules.keep_awake = dice.u32(..10) == 0;
    rules.busy = sometimes(dice, 5, |_| command());
    rules.overlap = !rules.handoff.zso_accepts() && rules.exclusive.is_none() && dice.u32(..3) == 0;
    (rules.start_delay, rules.warm_up) = (limit(dice, 4), limit(dice, 3));
    let check = Some(Check::Command(command()));
    rules.health = sometimes(dice, 3, |_| Health {
        check,
        interval: secs(1),
        lease: secs(3),
        timeout: secs(1),
    });
    rules.hooks = [Hook::Ready, Hook::Draining, Hook::Stopped]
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
    let mut rules = Settings {
        handoff,
        ready,
        graceful: dice.u32(..4) == 0,
        exclusive: sometimes(dice, 4, |_| "gpu".into()),
        ..Settings::default()
    };
    tune(&mut rules, dice);
    rules
}

pub fn good_server(dice: &mut Rng) -> Server {
    Server {
        boot: span(dice) / 5,
        dying: span(dice) / 10,
        is_immovable: dice.u32(..5) == 0,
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

pub fn any_limits(dice: &mut Rng) -> Limits {
    Limits {
        max_running: sometimes(dice, 3, |dice| NonZeroU32::new(dice.u32(1..3))).flatten(),
        memory: sometimes(dice, 6, |_| NonZeroU64::new(200)).flatten(),
        min_free_memory: None,
        max_load: sometimes(dice, 6, |_| 4.0),
        max_starting: NonZeroU32::new(dice.u32(1..4)),
    }
}
