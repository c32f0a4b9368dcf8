//! `[limits]`: idle apps give way, the least important first, and busy ones are never cut.

use crate::rig::{Load, Project, assert_mentions, holds_for, processes, serve_all, wait_until};

const LOW: &str = "priority = 'low'";
const HIGH: &str = "priority = 'high'";

fn awake(project: &Project) -> Vec<String> {
    let apps = project.apps().into_iter().filter(|app| app.pid.is_some());
    let mut names: Vec<_> = apps.map(|app| app.name).collect();
    names.sort();
    names
}

#[test]
fn a_fourth_app_stops_the_idle_low_one_though_the_high_one_has_idled_longer() {
    let apps = [("high", HIGH), ("busy", LOW), ("low", LOW), ("api", "")];
    let (project, [high, busy, low, api]) = serve_all("[limits]\nmaxRunning = 3", apps);
    high.get("/");
    let held = project.request_in_flight(&busy);
    holds_for(1.2, "two are awake", || awake(&project).len() == 2);
    low.get("/");
    api.get("/");
    assert_eq!(awake(&project), ["api", "busy", "high"]);
    assert_eq!(project.app("low").last_stop.as_deref(), Some("pressure"));
    project.wait_for_log("low", &["stopped to make room for api"]);
    project.zso("status low").says(&["to make room for api"]);
    project.open_gate();
    held.reply().served();
}

#[test]
fn among_equals_the_longest_idle_goes_even_if_it_is_frozen() {
    let apps = [("a", ""), ("b", "freezeAfter = 0.1"), ("c", "")];
    let (project, [a, b, c]) = serve_all("[limits]\nmaxRunning = 2", apps);
    a.get("/");
    b.get("/");
    project.wait_for_state("b", "frozen");
    a.get("/");
    c.get("/");
    assert_eq!(awake(&project), ["a", "c"]);
}

#[test]
fn a_low_app_takes_the_room_of_one_that_has_only_just_fallen_idle() {
    let (project, [a, low]) = serve_all("[limits]\nmaxRunning = 1", [("a", ""), ("low", LOW)]);
    a.get("/");
    low.get("/");
    assert_eq!(awake(&project), ["low"]);
}

#[test]
fn with_all_busy_low_apps_get_the_fallback_and_others_wait_for_room() {
    let apps = [
        ("busy", LOW),
        ("low", LOW),
        ("api", ""),
        ("hasty", "startTimeout = 0.5"),
    ];
    let (project, [busy, low, api, hasty]) = serve_all("[limits]\nmaxRunning = 1", apps);
    let held = project.request_in_flight(&busy);
    low.send("/").reply().assert_fallback();
    hasty.send("/").reply().assert_fallback();
    let app = project.app("low");
    assert_eq!((&*app.state, &*app.breaker), ("asleep", "closed"));
    assert_mentions(&app.last_error.unwrap(), &["maxRunning"]);

    let waiting = api.send("/");
    project.wait_for_log("api", &["waiting for room (maxRunning)"]);
    project
        .zso("status")
        .says(&["api: waiting for room (maxRunning)"]);
    project.open_gate();
    held.reply().served();
    waiting.reply().served();
    assert_eq!(awake(&project), ["api"]);
}

#[test]
fn an_app_with_a_stream_of_short_requests_is_busy() {
    let apps = [("low", LOW), ("high", HIGH), ("api", "")];
    let (project, [low, high, api]) = serve_all("[limits]\nmaxRunning = 2", apps);
    let flood = Load::steady(4).against(&low);
    flood.let_pass(10);
    high.get("/");
    api.get("/");
    assert_eq!(awake(&project), ["api", "low"]);
    assert_eq!(flood.stop().served.len(), 1);
}

#[test]
fn keep_awake_and_work_of_its_own_protect_an_app() {
    let apps = [
        ("a", "keepAwake = true"),
        ("b", "busy = 'true'"),
        ("c", "startTimeout = 3"),
    ];
    let (project, [a, b, c]) = serve_all("[limits]\nmaxRunning = 2", apps);
    let pids = [&a, &b].map(|app| app.get("/").pid());
    c.send("/").reply().assert_fallback();
    assert_eq!([&a, &b].map(|app| app.get("/").pid()), pids);
    assert_eq!(project.app("c").starts, 0);
}

#[test]
fn past_the_memory_limit_only_as_many_go_as_must() {
    let apps = [("high", HIGH), ("low", LOW)];
    let (project, [high, low]) = serve_all("[limits]\nmemory = '100MB'", apps);
    high.get("/grow/55");
    low.get("/grow/55");
    project.wait_for_log("low", &["stopped to make room", "memory"]);
    holds_for(2.5, "high stays", || awake(&project) == ["high"]);
}

#[test]
fn busy_apps_do_not_shield_an_idle_one_from_the_memory_limit() {
    let apps = [("a", LOW), ("b", LOW), ("c", LOW), ("big", HIGH)];
    let (project, [busy @ .., big]) = serve_all("[limits]\nmemory = '50MB'", apps);
    let held = busy.map(|app| project.request_in_flight(&app));
    big.get("/grow/60");
    project.wait_for_state("big", "asleep");
    project.open_gate();
    for client in held {
        client.reply().served();
    }
}

#[test]
fn a_machine_that_is_short_of_memory_starts_nothing_until_the_limit_is_lifted() {
    let limit = "minFreeMemory = '1000TB'";
    let (project, [low, api]) =
        serve_all(&format!("[limits]\n{limit}"), [("low", LOW), ("api", "")]);
    low.send("/").reply().assert_fallback();
    let waiting = api.send("/");
    project.wait_for_log("api", &["waiting for room (minFreeMemory)"]);

    let file = std::fs::read_to_string(project.dir().join("zso.toml")).unwrap();
    project.configure(file.replace(limit, "minFreeMemory = '1MB'"));
    project.zso("reload").succeeds();
    waiting.reply().served();
    low.get("/");
}

#[test]
fn with_every_app_asleep_no_limit_or_check_keeps_a_timer() {
    let top = "[limits]\nmaxRunning = 1\nmemory = '1TB'\nminFreeMemory = '1MB'\nmaxLoad = 10000\n\
               [defaults]\nidleTimeout = 0.3\nhealth = { http = '/health', interval = 0.1 }";
    let broken = "command = 'false'\nbreaker = { cooldown = 0.2 }";
    let (project, [web, bad]) = serve_all(top, [("web", ""), ("bad", broken)]);
    web.get("/");
    bad.send("/").reply().assert_fallback();
    project.wait_for_state("web", "asleep");
    let zso = project.supervisor();
    let mut last = (0, std::time::Instant::now());
    wait_until("three seconds without a wake-up", || {
        let switches = processes::context_switches(zso);
        if switches != last.0 {
            last = (switches, std::time::Instant::now());
        }
        last.1.elapsed().as_secs() >= 3
    });
}

#[test]
fn starts_wait_their_turn_by_priority() {
    let gated = "command = 'test-server --gated'";
    let apps = [
        ("first", gated),
        ("low", LOW),
        ("normal", ""),
        ("high", HIGH),
    ];
    let (project, [first, rest @ ..]) = serve_all("[limits]\nmaxStarting = 1", apps);
    let held = first.send("/");
    project.wait_for_event("start");
    let clients = rest.map(|app| app.send("/"));
    let pids = clients.map(|client| client.reply().served().pid());
    assert_eq!(project.events("start")[1..], [pids[2], pids[1], pids[0]]);
    project.open_gate();
    held.reply().served();
}

/// Served in the order of their coming, `db` would start after all the others had timed out.
#[test]
fn starting_apps_that_need_a_sleeping_one_do_not_deadlock() {
    let project = Project::new();
    let needy = "command = 'sh needy.sh'\nstartTimeout = 20";
    let names: [String; 13] = std::array::from_fn(|index| format!("app{index}"));
    let mut apps = names.each_ref().map(|name| (&**name, needy));
    apps[0] = ("db", "");
    let [_, others @ ..] = project.declare_all("[limits]\nmaxStarting = 1", apps);
    project.write(
        "needy.sh",
        "until [ -e go ]; do sleep 0.05; done; zso wake db && exec test-server",
    );
    project.start();
    let clients = others.map(|app| app.send("/"));
    project.wait_for_app("app12", |app| app.state == "starting");
    project.write("go", "");
    for client in clients {
        client.reply().served();
    }
    assert!(project.apps().iter().all(|app| app.starts == 1));
}

#[test]
fn more_apps_than_there_is_room_for_are_all_served_and_never_too_many_run() {
    let apps = ["a", "b", "c", "d", "e", "f", "g"].map(|name| (name, ""));
    let (project, addresses) = serve_all("[limits]\nmaxRunning = 2", apps);
    for client in addresses.map(|app| app.send("/")) {
        client.reply().served();
    }
    let running = project.journal().into_iter().scan(0, |count, (_, event)| {
        *count += i32::from(event == "start") - i32::from(event == "exit");
        Some(*count)
    });
    assert_eq!(running.max(), Some(2));
}

#[test]
fn an_app_whose_busy_command_does_not_object_gives_way() {
    let (project, [a, b]) = serve_all(
        "[limits]\nmaxRunning = 1",
        [("a", "busy = 'false'"), ("b", LOW)],
    );
    a.get("/");
    b.get("/");
    assert_eq!(awake(&project), ["b"]);
}
