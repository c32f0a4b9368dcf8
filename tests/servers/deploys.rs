//! What a client of node sees of a deploy and of a freeze. These read the clock, so they are here,
//! where one test runs at a time.

use std::time::{Duration, Instant};

use crate::rig::{Load, holds_for, processes, wait_until};
use crate::samples::record;
use crate::site::Site;

fn restarts_unnoticed(site: &Site, server: &str) {
    let Site { project, web } = site;
    project.write("run.sh", format!("sleep 1.5; exec {server}"));
    site.start("sh run.sh", "overlap = true");
    web.get("/");
    let (flood, samples) = record(Load::steady(8), web);
    for _ in 0..3 {
        project.zso("restart web").succeeds();
        flood.let_pass(200);
    }
    project.write("run.sh", "sleep 1.5; exec node -e 'require(\"left-out\")'");
    project
        .zso("restart web")
        .exits(1)
        .complains(&["MODULE_NOT_FOUND"]);
    flood.let_pass(200);
    let tally = flood.stop();
    let slowest = samples.slowest();
    println!("{server} on {web}: {tally}; the slowest took {slowest:.1?}");
    assert_eq!(tally.served.len(), 4);
    assert!(slowest < Duration::from_millis(500));
}

#[test]
fn nobody_notices_the_restart_of_a_slow_starter_on_tcp() {
    restarts_unnoticed(&Site::needing(&["node"]), "node server.js");
}

#[test]
fn nobody_notices_the_restart_of_a_slow_starter_on_a_unix_socket() {
    let site = Site::needing(&["node", "gunicorn"]).on_unix();
    restarts_unnoticed(&site, "gunicorn app:wsgi --bind unix:web.sock");
}

#[test]
fn the_share_of_a_warming_instance_follows_the_square_of_the_time() {
    const DELAY: f64 = 1.0;
    const WARM_UP: f64 = 10.0;
    let site = Site::needing(&["node"]);
    let keys = format!("overlap = true\nstartDelay = {DELAY}\nwarmUp = {WARM_UP}");
    site.start("node server.js", &keys);
    let old = site.web.try_instance().unwrap();
    let (flood, samples) = record(Load::steady(8), &site.web);
    site.project.zso("restart web").succeeds();
    let ready = Instant::now();
    let seconds = (DELAY + WARM_UP) as u64 + 1;
    holds_for(seconds as f64, "none is lost", || !flood.is_over());
    flood.stop();

    let samples = samples.all();
    for second in 0..seconds {
        let (mut all, mut new, mut due) = (0.0, 0.0, 0.0);
        for sample in samples.iter() {
            let age = sample.began.checked_duration_since(ready);
            if let Some(age) = age.filter(|age| age.as_secs() == second) {
                all += 1.0;
                new += f64::from(sample.instance != old);
                due += ((age.as_secs_f64() - DELAY) / WARM_UP)
                    .clamp(0.0, 1.0)
                    .powi(2);
            }
        }
        let (share, curve) = (100.0 * new / all, 100.0 * due / all);
        println!("second {second}: {share:.1}% of {all} connections; the curve has {curve:.1}%");
        assert!((share - curve).abs() <= 10.0);
    }
}

#[test]
fn a_frozen_node_uses_no_cpu_and_answers_thirty_times_sooner_than_a_cold_one() {
    let site = Site::needing(&["node"]);
    let Site { project, web } = &site;
    site.start("node server.js", "freezeAfter = 0.2");
    let times_from = |reach: &dyn Fn()| {
        let mut times = [(); 21].map(|()| {
            reach();
            let began = Instant::now();
            web.get("/");
            began.elapsed()
        });
        times.sort_unstable();
        [times[0], times[times.len() / 2]]
    };
    let cold = times_from(&|| drop(project.zso("sleep web").succeeds()));
    let pid = project.app("web").pid.unwrap();
    let is_suspended = || processes::is_suspended(pid);
    let frozen = times_from(&|| {
        project.wait_for_state("web", "frozen");
        wait_until("node to be suspended", is_suspended);
    });
    println!("node's best and median time to answer: {cold:.1?} cold, {frozen:.2?} frozen");
    // A wait for a CPU that other programs hold is longer than a whole frozen answer.
    assert!(cold[0] >= 30 * frozen[0]);

    project.wait_for_state("web", "frozen");
    let before = processes::context_switches(pid);
    holds_for(2.0, "node does not run", || {
        is_suspended() && processes::context_switches(pid) == before
    });
}
