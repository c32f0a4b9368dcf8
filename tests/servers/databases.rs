//! Databases accept before they can answer. With the manual's recipes, the client that wakes one
//! gets its query answered every time, and no idle stop loses a write.

use std::fs;

use crate::cookbook::with_key;
use crate::site::Site;

const WAKES: u64 = 20;

/// With a new cluster in `data`, and the server's programs on `PATH`.
pub fn postgres_site() -> Site {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let bin = (versions.map(|version| version.unwrap().path().join("bin")))
        .filter(|bin| bin.join("postgres").exists())
        .max()
        .expect("postgres is missing; .ci/run installs it");
    let site = Site::needing(&[]);
    site.output_of(&format!("ln -s {}/* ../bin", bin.display()));
    site.built_by("initdb --no-sync --auth=trust --username=test data")
}

pub fn psql(site: &Site, port: u16, sql: &str) -> String {
    site.output_of(&format!(
        "psql -XAtq -h 127.0.0.1 -p {port} -U test postgres -c '{sql}'"
    ))
}

/// Each key takes a millisecond to load, and clients are answered `LOADING` meanwhile.
pub fn redis_site() -> Site {
    let site = Site::needing(&["redis-server", "redis-cli"]);
    let config = "save 3600 1\nenable-debug-command local\n\
                  key-load-delay 1000\nloading-process-events-interval-bytes 1024\n";
    site.project.write("redis.conf", config);
    site
}

pub fn redis_cli(site: &Site, port: u16, command: &str) -> String {
    site.output_of(&format!("redis-cli -h 127.0.0.1 -p {port} {command}"))
}

/// The recipe on the site's own port, and quick to fall asleep.
fn drowsy(site: &Site, heading: &str) -> String {
    with_key(&site.recipe(heading), "idleTimeout", "0.2")
}

#[track_caller]
fn falls_asleep(site: &Site, name: &str) -> u64 {
    let app = site.project.wait_for_state(name, "asleep");
    assert_eq!(app.last_stop.as_deref(), Some("idle"));
    assert_eq!(app.last_error, None);
    site.project.assert_only_the_supervisor_runs();
    app.starts
}

#[test]
fn postgres_answers_every_waking_client_and_shuts_down_cleanly() {
    let site = postgres_site();
    let port = site.web.port();
    site.start_with(&drowsy(&site, "PostgreSQL"));
    psql(&site, port, "create table wakes (n int)");
    falls_asleep(&site, "postgres");
    for wake in 1..=WAKES {
        let sql = format!("insert into wakes values ({wake}); select sum(n) from wakes");
        assert_eq!(psql(&site, port, &sql), (1..=wake).sum::<u64>().to_string());
        assert_eq!(falls_asleep(&site, "postgres"), 1 + wake);
        site.output_of("pg_controldata data | grep 'cluster state: *shut down$'");
    }
}

#[test]
fn redis_with_a_slow_dump_answers_every_waking_client_and_keeps_its_data() {
    let site = redis_site();
    let toml = drowsy(&site, "Redis");
    let port = site.web.port();
    site.start_with(&toml);
    assert_eq!(redis_cli(&site, port, "debug populate 1000"), "OK");
    falls_asleep(&site, "redis");
    for wake in 1..=WAKES {
        let script = r#"eval "return {redis.call('incr', 'wakes'), redis.call('dbsize')}" 0"#;
        assert_eq!(redis_cli(&site, port, script), format!("{wake}\n1001"));
        assert_eq!(falls_asleep(&site, "redis"), 1 + wake);
    }
    site.project.stop();

    // The dump is slow enough to matter: without `ready`, the same client is turned down.
    site.start_with(&toml.replace("ready.log", "# ready.log"));
    let answer = redis_cli(&site, port, "get wakes");
    assert!(answer.contains("LOADING"), "{answer}");
}
