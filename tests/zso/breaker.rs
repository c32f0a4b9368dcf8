//! The breaker: what opens it, what never does, and how it closes again.

use std::time::Duration;

use crate::rig::{Address, Project, assert_mentions, declare, holds_for, serve, wait_until};

const PER_CONNECTION: &str = "handoff = 'connection'";

fn serve_script(script: &str, keys: &str) -> (Project, Address) {
    let (project, web) = declare("sh run.sh", keys);
    project.write("run.sh", script);
    project.start();
    (project, web)
}

/// Sends a line, and returns all that comes back.
fn exchange(web: &Address, line: &str) -> String {
    let mut client = web.connect();
    client.say(&format!("{line}\n"));
    client.rest()
}

#[test]
fn each_failed_trial_is_one_start_and_doubles_the_cooldown() {
    let (project, web) = serve("false", "breaker = { failures = 2, cooldown = 0.25 }");
    let mut log = String::new();
    wait_until("the third opening", || {
        web.send("/").reply().assert_fallback();
        log = project.zso("logs web -n 1000").stdout;
        log.matches("the breaker is open").count() >= 3
    });
    let openings = [
        "2 times in a row; the breaker is open, with a trial in 250 ms",
        "3 times in a row; the breaker is open, with a trial in 500 ms",
        "4 times in a row; the breaker is open, with a trial in 1 s",
    ];
    assert_mentions(&log, &openings);
}

#[test]
fn no_trial_is_made_without_a_client() {
    let (project, web) = serve("false", "breaker = { failures = 1, cooldown = 0.2 }");
    web.send("/").reply().assert_fallback();
    let starts = project.app("web").starts;
    holds_for(1.0, "no start", || project.app("web").starts == starts);
}

#[test]
fn clients_wait_for_the_one_trial_and_are_served_by_it() {
    let (project, web) = serve_script("false", "breaker = { failures = 1, cooldown = 0.5 }");
    web.send("/").reply().assert_fallback();
    project.write("run.sh", "exec test-server --gated");
    let mut first = web.send("/");
    wait_until("the trial", || {
        if !first.is_silent() {
            first = web.send("/");
        }
        project.app("web").breaker == "trial"
    });
    let starts = project.app("web").starts;
    let clients: Vec<_> = (0..10).map(|_| web.send("/")).collect();
    project.open_gate();
    for client in clients {
        client.reply().served();
    }
    project.wait_for_log("web", &["the breaker is closed"]);
    let app = project.app("web");
    assert_eq!((&*app.breaker, app.starts), ("closed", starts));
}

#[test]
fn crashes_soon_after_the_start_open_it_and_later_ones_do_not() {
    for (window, breaker) in [(600.0, "open"), (0.1, "closed")] {
        let keys = format!("breaker = {{ failures = 2, window = {window}, cooldown = 60 }}");
        let (project, web) = serve("test-server", &keys);
        for _ in 0..2 {
            web.get("/");
            holds_for(0.2, "running", || project.app("web").pid.is_some());
            web.send("/crash").assert_dropped();
            project.wait_for_app("web", |app| app.pid.is_none());
        }
        assert_eq!(project.app("web").breaker, breaker);
    }
}

#[test]
fn a_start_that_times_out_is_a_failure() {
    let keys = "startTimeout = 0.2\nbreaker = { failures = 1, cooldown = 60 }";
    let (project, web) = serve("sleep 1000", keys);
    web.send("/").reply().assert_fallback();
    assert_eq!(project.wait_for_state("web", "failing").breaker, "open");
}

#[test]
fn crashing_children_open_it_and_one_good_connection_closes_it() {
    let keys = format!("{PER_CONNECTION}\nbreaker = {{ cooldown = 1 }}");
    let (project, web) = serve_script("read line; kill -SEGV $$", &keys);
    for _ in 0..3 {
        assert_eq!(exchange(&web, "hello"), "");
    }
    project.wait_for_app("web", |app| app.breaker == "open");
    project.write("run.sh", "read line; echo back");
    wait_until("the trial", || exchange(&web, "hello") == "back\n");
    project.wait_for_app("web", |app| app.breaker == "closed");
    assert_eq!(exchange(&web, "hello"), "back\n");
}

#[test]
fn a_child_that_cannot_be_run_opens_it_and_its_client_gets_the_fallback() {
    let keys = format!("{PER_CONNECTION}\nbreaker = {{ cooldown = 60 }}");
    let (project, web) = serve("test-server", &keys);
    std::fs::remove_file(project.root().join("bin/test-server")).unwrap();
    for _ in 0..6 {
        web.send("/").reply().assert_fallback();
    }
    let app = project.app("web");
    assert_eq!((&*app.state, &*app.breaker), ("failing", "open"));
    assert_mentions(&app.last_error.unwrap(), &["test-server"]);
}

#[test]
fn a_share_of_crashes_opens_it_though_none_are_in_a_row() {
    let keys = format!(
        "{PER_CONNECTION}\nbreaker = {{ errorPercent = 50, volume = 8, window = 600, cooldown = 60 }}"
    );
    let (project, web) = serve_script("read line; [ $line = good ] || kill -SEGV $$", &keys);
    for (index, line) in ["good", "bad"].repeat(4).into_iter().enumerate() {
        assert_eq!(project.app("web").breaker, "closed");
        exchange(&web, line);
        wait_until("the child's end", || {
            let log = project.zso("logs web -n 1000").stdout;
            log.matches(" after ").count() > index
        });
    }
    project.wait_for_log("web", &["4 of its last 8", "the breaker is open"]);
    web.send("/").reply().assert_fallback();
}

#[test]
fn failed_logins_never_open_it() {
    // sshd ends with 255, and a login shell with whatever its last command did.
    for code in [1, 127, 139, 255] {
        let (project, web) = serve_script(&format!("read x; echo no; exit {code}"), PER_CONNECTION);
        for _ in 0..25 {
            assert_eq!(exchange(&web, "guess"), "no\n", "with {code}");
        }
        assert_eq!(project.app("web").breaker, "closed");
    }
}

#[test]
fn a_shells_status_for_a_missing_program_opens_it_only_if_the_program_is_missing() {
    for command in ["read word; echo no; $word", "sh run.sh $PORT"] {
        let (project, web) = serve(command, PER_CONNECTION);
        project.write("run.sh", "read word; echo no; $word");
        for word in ["no-such-program", "/"].repeat(6) {
            assert_eq!(exchange(&web, word), "no\n");
        }
        let app = project.wait_for_state("web", "asleep");
        assert_eq!((&*app.breaker, app.last_error), ("closed", None));
    }
    let keys = format!("{PER_CONNECTION}\nbreaker = {{ failures = 1, cooldown = 60 }}");
    let (project, web) = serve("no-such-program $PORT", &keys);
    web.connect().rest();
    let app = project.wait_for_app("web", |app| app.breaker == "open");
    assert_mentions(&app.last_error.unwrap(), &["no-such-program"]);
}

#[test]
fn clients_that_hang_up_never_open_it() {
    let apps = [
        ("yes", PER_CONNECTION),
        ("cd . && yes", PER_CONNECTION),
        ("test-server", ""),
    ];
    for (command, keys) in apps {
        let (project, web) = serve(command, keys);
        for _ in 0..25 {
            let client = web.connect();
            client.socket.set_linger(Some(Duration::ZERO)).unwrap();
        }
        let app = project.wait_for_app("web", |app| app.starts > 0 && app.open + app.queued == 0);
        assert_eq!((&*app.breaker, app.last_error), ("closed", None));
    }
}

#[test]
fn an_upstream_that_refuses_opens_it_and_service_returns_with_the_upstream() {
    let project = Project::new();
    let (web, upstream) = (project.address(), project.address());
    let keys = format!(
        "handoff = 'proxy'\nupstream = '{upstream}'\nbreaker = {{ failures = 1, cooldown = 1 }}"
    );
    project.declare("sh run.sh", &web, &keys);
    let server = format!("test-server --bind {upstream}");
    project.write("run.sh", format!("{server} --exit-after 1; sleep 1000"));
    project.start();
    web.get("/");
    wait_until("the upstream to go", || upstream.refuses());
    project.write("run.sh", "false");
    web.send("/").reply().assert_fallback();
    let log = project.wait_for_log("web", &["the breaker is open"]);
    assert_mentions(
        &log,
        &[&format!("no longer takes connections on {upstream}")],
    );

    project.write("run.sh", server);
    wait_until("the trial", || web.send("/").reply().status == 200);
    assert_eq!(project.app("web").breaker, "closed");
}
