//! `maxMemory` and `maxAge`.

use std::time::Instant;

use crate::rig::{Load, holds_for, processes, serve, wait_until};

#[test]
fn an_instance_that_outgrows_max_memory_is_replaced_and_nothing_is_lost() {
    for overlap in [false, true] {
        let keys = format!("maxMemory = \"60MB\"\noverlap = {overlap}");
        let (project, web) = serve("test-server", &keys);
        let flood = Load::steady(2).against(&web);
        let old = web.get("/grow/80").pid();
        wait_until("the instance to end", || !processes::is_alive(old));
        flood.let_pass(50);
        assert_ne!(web.get("/").pid(), old);
        flood.stop();
        let app = project.wait_for_app("web", |app| app.last_stop.is_some());
        assert_eq!(app.last_stop.as_deref(), Some("maxMemory"));
        assert_eq!((app.starts, app.last_error), (2, None));
    }
}

#[test]
fn max_memory_counts_all_processes_of_the_instance_together() {
    let command = "test-server & test-server --bind unix:other.sock";
    let (project, web) = serve(command, "maxMemory = \"100MB\"");
    let first = web.get("/grow/60").pid();
    project.wait_for_app("web", |app| app.memory_bytes > 60_000_000);
    holds_for(1.5, "the instance lives", || processes::is_alive(first));
    let other = project.unix_address("other.sock");
    wait_until("the second process", || !other.refuses());
    // The stop may come before the answer.
    let _growing = other.send("/grow/60");
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("maxMemory"));
}

#[test]
fn instances_are_replaced_at_max_age_and_nothing_is_lost() {
    for overlap in [false, true] {
        let (project, web) = serve("test-server", &format!("maxAge = 0.5\noverlap = {overlap}"));
        let began = Instant::now();
        let flood = Load::steady(4).against(&web);
        let app = project.wait_for_app("web", |app| app.starts >= 4 && app.last_stop.is_some());
        assert!(began.elapsed().as_secs_f64() >= 1.5);
        flood.stop();
        assert_eq!(app.last_stop.as_deref(), Some("maxAge"));
        assert_eq!(app.last_error, None);
    }
}

#[test]
fn max_age_waits_for_a_request_in_flight() {
    let (project, web) = serve("test-server", "maxAge = 0.3");
    let slow = project.request_in_flight(&web);
    let pid = project.wait_for_event("hold");
    holds_for(1.0, "it serves", || web.get("/").pid() == pid);
    project.open_gate();
    slow.reply().served();
    let app = project.wait_for_state("web", "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("maxAge"));
}
