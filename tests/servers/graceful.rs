//! Which servers finish their own requests on a signal. The recipes and `zso init` set `graceful`
//! for those that do so here, and for no other.

use crate::cookbook::{recipe, recipes};
use crate::databases::{postgres_site, psql, redis_site};
use crate::nginx;
use crate::rig::{Load, Project, holds_for, in_parallel};
use crate::site::{DEBIAN_PYTHON, Site};

/// Longer than zso takes to send the signal to the instance's other processes as well.
const WORK_AFTER_THE_SIGNAL: f64 = 2.5;

/// A request in progress is answered, an idle connection holds nothing up, and no new client is lost.
/// The server logs `on_signal` when it gets the signal.
#[track_caller]
fn finishes_its_requests(site: &Site, app: &str, on_signal: &str) {
    let Site { project, web } = site;
    let mut idle = web.connect();
    idle.get_and_keep_alive("/");
    let request = project.request_in_flight(web);
    let sleep = project.spawn(&format!("zso sleep {app}"));
    project.wait_for_log(app, &[on_signal]);
    holds_for(WORK_AFTER_THE_SIGNAL, "the request lasts", || {
        request.is_silent()
    });
    project.open_gate();
    request.reply().served();
    sleep.wait().succeeds();
    assert_eq!(project.app(app).last_error, None);

    let flood = Load::steady(4).against(web);
    for _ in 0..3 {
        flood.let_pass(50);
        project.zso(&format!("restart {app}")).succeeds();
    }
    flood.stop();
}

#[test]
fn the_recipes_with_graceful_finish_their_requests() {
    let with_graceful = recipes().filter(|(_, toml)| toml.contains("graceful"));
    let headings: Vec<_> = with_graceful.map(|(heading, _)| heading).collect();
    assert_eq!(headings, ["gunicorn behind a web server", "nginx"]);

    let mut site = Site::needing(&["gunicorn"]);
    site.web = site.project.unix_address("wiki.sock");
    site.start_with(recipe("gunicorn behind a web server"));
    finishes_its_requests(&site, "wiki", "Handling signal: term");

    let site = Site::needing(&["nginx", "node"]);
    let (web, behind) = (&site.web, site.project.address());
    let server = format!("server {{ listen {web}; location / {{ proxy_pass http://{behind}; }} }}");
    nginx::configure(&site.project, &server);
    site.output_of("echo 'error_log stderr notice;' >> nginx.conf");
    let behind = format!("[apps.behind]\ncommand = 'node abrupt.js http'\nlisten = '{behind}'");
    site.start_with(&(site.recipe("nginx") + &behind));
    finishes_its_requests(&site, "nginx", "gracefully shutting down");
}

#[track_caller]
fn is_graceful_after_init(on_signal: &str, commands: &[&str]) {
    let variants: Vec<_> = commands.iter().map(|&line| (line, line)).collect();
    in_parallel(&variants, |command| {
        let site = Site::needing(&["gunicorn", "uvicorn", "puma"]);
        site.project.write("Procfile", format!("web: {command}\n"));
        site.project
            .zso(&format!("init --listen {}", site.web))
            .succeeds();
        site.project.start();
        finishes_its_requests(&site, "project", on_signal);
    });
}

#[test]
fn gunicorn_finishes_its_requests_as_init_sets_it_up() {
    is_graceful_after_init(
        "Handling signal: term",
        &[
            "gunicorn --threads 8 app:wsgi",
            &format!("{DEBIAN_PYTHON} -m gunicorn --workers 2 app:wsgi"),
            "gunicorn --worker-class uvicorn.workers.UvicornWorker app:asgi",
        ],
    );
}

#[test]
fn uvicorn_finishes_its_requests_as_init_sets_it_up() {
    is_graceful_after_init(
        "Shutting down",
        &[
            "uvicorn --port $PORT app:asgi",
            "uvicorn --port $PORT --workers 2 app:asgi",
        ],
    );
}

#[test]
fn puma_finishes_its_requests_as_init_sets_it_up() {
    is_graceful_after_init("- Gracefully", &["puma", "puma --workers 2"]);
}

#[track_caller]
fn put_to_sleep(project: &Project, app: &str) {
    project.zso(&format!("sleep {app}")).succeeds();
}

#[test]
fn node_runserver_and_the_databases_drop_their_work_at_the_signal() {
    let variants: [(_, fn()); 5] = [
        ("node", || drops_a_request("node abrupt.js http")),
        ("runserver", || {
            drops_a_request(&format!("{DEBIAN_PYTHON} django_site.py runserver $PORT"))
        }),
        ("PostgreSQL on INT", || postgres_drops_a_transaction("INT")),
        // Alone it would wait for every session, idle or not. The sessions get TERM too, and end.
        ("PostgreSQL on TERM", || {
            postgres_drops_a_transaction("TERM")
        }),
        ("Redis", redis_drops_a_transaction),
    ];
    in_parallel(&variants, |variant| variant());
}

fn drops_a_request(command: &str) {
    let site = Site::needing(&["node"]);
    site.start(command, "graceful = true");
    let request = site.project.request_in_flight(&site.web);
    put_to_sleep(&site.project, "web");
    request.assert_dropped();
}

fn postgres_drops_a_transaction(signal: &str) {
    let site = postgres_site();
    let (project, port) = (&site.project, site.web.port());
    site.start_with(&(site.recipe("PostgreSQL").replace("INT", signal) + "graceful = true"));
    psql(&site, port, "create table t (n int)");
    let client = project.spawn(&format!(
        r"psql -X -h 127.0.0.1 -p {port} -U test postgres -c 'begin; insert into t values (1)' -c '\! sh hold.sh' -c commit"
    ));
    project.wait_for_event("hold");
    put_to_sleep(project, "postgres");
    project.open_gate();
    client.wait().exits(2);
    assert_eq!(psql(&site, port, "select count(*) from t"), "0");
}

fn redis_drops_a_transaction() {
    let site = redis_site();
    site.start_with(&(site.recipe("Redis") + "graceful = true"));
    let mut client = site.web.connect();
    client.say("MULTI\r\nINCR n\r\n");
    client.hear("+OK\r\n+QUEUED\r\n");
    put_to_sleep(&site.project, "redis");
    client.assert_dropped();
}
