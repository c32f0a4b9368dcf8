//! Self-preservation: a lone failure is evicted, and a mass failure is not.

use crate::rig::{Project, assert_mentions, holds_for, processes, serve_all, wait_until};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const TIMES: &str = "interval = 0.5, lease = 2.5";

/// Five watched apps that are awake, and their pids.
fn five(times: &str, rules: &str) -> (Project, [u32; 5]) {
    let top = format!(
        "[defaults]\nhealth = {{ http = '/health', {times} }}\n[selfPreservation]\n{rules}"
    );
    let (project, addresses) = serve_all(&top, NAMES.map(|name| (name, "")));
    let pids = addresses.map(|address| address.get("/").pid());
    (project, pids)
}

fn is_preserving(project: &Project) -> bool {
    project.snapshot()["selfPreservation"] == true
}

fn all_live(pids: &[u32]) -> bool {
    pids.iter().all(|&pid| processes::is_alive(pid))
}

#[track_caller]
fn wait_for_evictions(project: &Project, pids: &[u32]) {
    for (name, &pid) in NAMES.iter().zip(pids) {
        let app = project.wait_for_app(name, |app| app.state == "running" && app.pid != Some(pid));
        assert_eq!(app.last_stop.as_deref(), Some("unhealthy"));
    }
}

#[test]
fn one_that_fails_alone_is_replaced() {
    let (project, pids) = five(TIMES, "");
    project.sicken(pids[0]);
    wait_for_evictions(&project, &pids[..1]);
    assert!(all_live(&pids[1..]));
}

#[test]
fn four_that_fail_at_once_are_kept_loudly_until_they_recover() {
    let ports = Project::new();
    let admin = ports.address();
    let (project, pids) = five(TIMES, &format!("[admin]\nlisten = '{admin}'"));
    pids[..4].iter().for_each(|pid| project.sicken(pid));
    wait_until("self-preservation", || is_preserving(&project));
    holds_for(4.0, "all are kept", || all_live(&pids));
    project.zso("status").says(&["self-preservation is on"]);
    project.wait_for_log("a", &["self-preservation is on", "of 5"]);
    assert_mentions(
        &admin.get("/metrics").body,
        &["\nzso_self_preservation 1\n"],
    );

    pids[..4].iter().for_each(|pid| project.heal(pid));
    wait_until("its end", || !is_preserving(&project));
    project.wait_for_log("a", &["self-preservation is off"]);
    holds_for(3.0, "all are kept", || all_live(&pids));
}

#[test]
fn one_that_is_still_overdue_gets_a_fresh_lease_and_is_then_evicted() {
    let (project, pids) = five(TIMES, "");
    pids[..4].iter().for_each(|pid| project.sicken(pid));
    holds_for(4.0, "all are kept", || all_live(&pids));
    let healed = std::time::Instant::now();
    pids[1..4].iter().for_each(|pid| project.heal(pid));
    project.wait_for_log("a", &["passed no health check"]);
    assert!(healed.elapsed().as_secs_f64() >= 2.5, "no fresh lease");
    wait_for_evictions(&project, &pids[..1]);
    assert!(all_live(&pids[1..]));
}

#[test]
fn a_lease_as_short_as_the_interval_does_not_hide_a_mass_failure() {
    let (project, pids) = five("interval = 2, lease = 2", "");
    pids[..4].iter().for_each(|pid| project.sicken(pid));
    holds_for(6.0, "all are kept", || all_live(&pids));
    assert!(is_preserving(&project));
}

#[test]
fn evictions_go_on_after_max_hold() {
    let (project, pids) = five(TIMES, "maxHold = 3");
    pids[..4].iter().for_each(|pid| project.sicken(pid));
    project.wait_for_log("e", &["self-preservation is off", "maxHold"]);
    wait_for_evictions(&project, &pids[..4]);
    assert!(all_live(&pids[4..]));
}

#[test]
fn it_can_be_turned_off_or_given_a_lower_threshold() {
    for (rules, sick) in [("enabled = false", 4), ("threshold = 0.2", 2)] {
        let (project, pids) = five(TIMES, rules);
        pids[..sick].iter().for_each(|pid| project.sicken(pid));
        wait_for_evictions(&project, &pids[..sick]);
    }
}
