//! Real servers keep their state through hibernation, and a master spares its workers after it.
//! lifecycle.rs and recipes.rs hibernate each of their servers too.

use crate::databases::{postgres_site, psql, redis_cli, redis_site};
use crate::rig::holds_for;
use crate::site::{DEBIAN_PYTHON, Site};

const WAKES: u64 = 5;

impl Site {
    /// Hibernates the running app, and has `ask` wake the same instance.
    #[track_caller]
    pub fn hibernates_and_wakes<T>(&self, name: &str, ask: impl FnOnce() -> T) -> T {
        let before = self.project.app(name);
        self.project.zso(&format!("hibernate {name}")).succeeds();
        let app = self.project.app(name);
        assert_eq!(app.state, "hibernated");
        assert!(app.hibernated_bytes > 100 << 10, "{app:?}");
        let answer = ask();
        let app = self.project.app(name);
        assert_eq!((app.pid, app.starts), (before.pid, before.starts));
        assert_eq!(app.last_error, None);
        answer
    }
}

#[test]
fn redis_keeps_the_data_that_it_has_not_saved() {
    let site = redis_site();
    let redis = |command| redis_cli(&site, site.web.port(), command);
    site.start_with(&site.recipe("Redis"));
    assert_eq!(redis("debug populate 200000"), "OK");
    for wake in 1..=WAKES {
        assert_eq!(redis("incr wakes"), wake.to_string());
        let digest = redis("debug digest");
        assert_eq!(
            site.hibernates_and_wakes("redis", || redis("debug digest")),
            digest
        );
    }
    redis("config set save ''");
}

#[test]
fn postgres_keeps_its_tables_and_shuts_down_cleanly_from_hibernation() {
    let site = postgres_site();
    let sql = |sql: &str| psql(&site, site.web.port(), sql);
    site.start_with(&site.recipe("PostgreSQL"));
    sql("create extension amcheck; create table rows (n serial primary key, data text)");
    let digest = "select count(*), md5(string_agg(data, null order by n)), \
                  bt_index_check($$rows_pkey$$, true) from rows";
    let digest = || sql(digest);
    for _ in 0..WAKES {
        sql("insert into rows (data) select md5(random()::text) from generate_series(1, 10000)");
        let before = digest();
        assert_eq!(site.hibernates_and_wakes("postgres", digest), before);
    }
    let before = digest();
    site.project.zso("hibernate postgres").succeeds();
    site.project.zso("sleep postgres").succeeds();
    site.output_of("pg_controldata data | grep 'cluster state: *shut down$'");
    assert_eq!(digest(), before);
}

#[test]
fn sqlite_keeps_a_database_in_memory_and_an_open_transaction() {
    let site = Site::needing(&[DEBIAN_PYTHON]);
    site.start(&format!("{DEBIAN_PYTHON} ledger.py"), "");
    site.web.get("/");
    for rows in 2..=WAKES + 1 {
        let path = ["/commit", "/"][rows as usize % 2];
        let reply = site.hibernates_and_wakes("web", || site.web.get(path));
        assert_eq!(reply.body, format!("{rows} ok"));
    }
}

#[test]
fn a_jupyter_kernel_keeps_its_variables() {
    let site = Site::needing(&["jupyter-server"]);
    let command = "jupyter-server --port $PORT --ip 127.0.0.1 --ServerApp.token=test";
    site.start(command, "ready.log = 'is running at'");
    let run = |code| {
        site.output_of(&format!(
            "{DEBIAN_PYTHON} notebook.py {} '{code}'",
            site.web
        ))
    };
    run("import os, zlib; data = [os.urandom(1000) for _ in range(20000)]; print(1)");
    let digest = || run("print(os.getpid(), zlib.crc32(bytes().join(data)))");
    let before = digest();
    for _ in 0..2 {
        assert_eq!(site.hibernates_and_wakes("web", digest), before);
    }
}

/// Its master kills a worker whose last heartbeat is older than `--timeout`.
#[test]
fn gunicorn_spares_the_worker_that_takes_the_client_after_a_long_freeze_or_hibernation() {
    let tiers = ["freezeAfter", "hibernateAfter"];
    let sites = [0, 1, 0, 1].map(|tier| {
        let site = Site::needing(&["gunicorn"]);
        site.start(
            "gunicorn --timeout 1 app:wsgi",
            &format!("{} = 0.05", tiers[tier]),
        );
        site.web.get("/");
        (site, ["frozen", "hibernated"][tier])
    });
    for _ in 0..WAKES {
        for (site, state) in &sites {
            site.project.wait_for_state("web", state);
        }
        holds_for(1.1, "the heartbeats grow old", || true);
        sites.iter().for_each(|(site, _)| drop(site.web.get("/")));
    }
    for (site, _) in &sites {
        let log = site.project.zso("logs web -n 1000").stdout;
        assert!(!log.contains("WORKER TIMEOUT"), "{log}");
    }
}
