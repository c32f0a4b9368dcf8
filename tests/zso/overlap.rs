//! `overlap`, `startDelay` and `warmUp`: the old instance serves until its replacement can.

use std::fs;

use crate::rig::{Address, Load, Project, holds_for, processes, wait_until};

/// The app `web`, whose run.sh a test replaces as a deploy would.
struct Deployed {
    project: Project,
    web: Address,
}

impl Deployed {
    /// Starts zso and wakes the version "v1".
    fn new((project, web): (Project, Address), keys: &str) -> Deployed {
        let app = Deployed { project, web };
        app.configure(keys);
        app.deploy("v1", "");
        app.project.start();
        assert_eq!(app.version(), "v1");
        app
    }

    fn on_tcp(keys: &str) -> Deployed {
        let project = Project::new();
        let web = project.address();
        Deployed::new((project, web), keys)
    }

    fn on_each_transport(keys: &str) -> impl Iterator<Item = Deployed> {
        Project::of_each_transport().map(move |place| Deployed::new(place, keys))
    }

    fn configure(&self, keys: &str) {
        let keys = format!("overlap = true\n{keys}");
        self.project.declare("sh run.sh", &self.web, &keys);
    }

    /// `first` is shell that runs before the server.
    fn deploy(&self, version: &str, first: &str) {
        let server = format!("test-server --instance {version} --bind {}", self.web);
        // A shell may still be reading the old script.
        let new = (self.project).write("run.new", format!("{first}\nexec {server}\n"));
        fs::rename(new, self.project.dir().join("run.sh")).unwrap();
    }

    /// A version that goes on booting until it is released.
    fn deploy_slow(&self, version: &str) {
        let wait =
            format!("touch {version}.booting; until [ -e {version}.go ]; do sleep 0.02; done");
        self.deploy(version, &wait);
    }

    #[track_caller]
    fn wait_until_booting(&self, version: &str) {
        let sign = self.project.dir().join(format!("{version}.booting"));
        wait_until("the replacement to be started", || sign.exists());
    }

    fn release(&self, version: &str) {
        self.project.write(format!("{version}.go"), "");
    }

    #[track_caller]
    fn version(&self) -> String {
        self.web.get("/").instance().to_owned()
    }

    /// Has `begin` replace the instance under load, and holds the replacement in its boot for a
    /// while: a client that had to wait for it would never be answered.
    #[track_caller]
    fn replaces_without_a_wait<T>(&self, begin: impl FnOnce() -> T) -> T {
        let old = self.project.wait_for_event("start");
        self.deploy_slow("v2");
        let flood = Load::steady(4).against(&self.web);
        let begun = begin();
        self.wait_until_booting("v2");
        flood.let_pass(100);
        assert_eq!(self.version(), "v1");
        self.release("v2");
        wait_until("the old instance to end", || !processes::is_alive(old));
        assert_eq!(self.version(), "v2");
        flood.let_pass(50);
        assert_eq!(flood.stop().served.len(), 2);
        assert_eq!(self.project.app("web").last_error, None);
        begun
    }

    /// The pid and share of each instance, while there are two.
    fn shares(&self) -> Vec<(u32, f64)> {
        let snapshot = self.project.snapshot();
        let instances = snapshot["apps"][0]["instances"].as_array().into_iter();
        let mut shares: Vec<_> = (instances.flatten())
            .map(|it| {
                (
                    it["pid"].as_u64().unwrap() as u32,
                    it["share"].as_f64().unwrap(),
                )
            })
            .collect();
        shares.sort_by(|a, b| a.1.total_cmp(&b.1));
        shares
    }
}

#[test]
fn the_old_instance_serves_until_the_one_of_a_restart_is_ready() {
    for app in Deployed::on_each_transport("") {
        let restart = app.replaces_without_a_wait(|| app.project.spawn("zso restart web"));
        restart.wait().succeeds();
        let status = app
            .project
            .wait_for_app("web", |web| web.last_stop.is_some());
        assert_eq!((&*status.state, status.starts), ("running", 2));
        assert_eq!(status.last_stop.as_deref(), Some("requested"));
    }
}

#[test]
fn the_old_instance_serves_until_the_one_of_a_reload_is_ready() {
    for app in Deployed::on_each_transport("") {
        app.configure("env = { RELEASE = \"2\" }");
        let reload = app.replaces_without_a_wait(|| app.project.spawn("zso reload"));
        reload.wait().succeeds();
        assert_eq!(app.web.get("/").facts().env["RELEASE"], "2");
    }
}

#[test]
fn the_old_instance_serves_until_the_one_of_a_recycle_is_ready() {
    for app in Deployed::on_each_transport("maxRequests = 200") {
        app.replaces_without_a_wait(|| ());
        let status = app
            .project
            .wait_for_app("web", |web| web.last_stop.is_some());
        assert_eq!(status.last_stop.as_deref(), Some("maxRequests"));
    }
}

#[test]
fn a_flood_through_many_overlapping_recycles_loses_nothing() {
    for (project, web) in Project::of_each_transport() {
        let command = format!("test-server --bind {web}");
        project.declare(&command, &web, "overlap = true\nmaxRequests = 100");
        project.start();
        let tally = Load::new(8, 3000).against(&web).finish();
        assert_eq!(tally.total(), 3000);
        assert!(tally.served.len() > 1, "{tally:?}");
        assert_eq!(project.app("web").last_error, None);
        project.stop();
    }
}

#[test]
fn a_broken_deploy_fails_the_restart_and_loses_nothing() {
    for app in Deployed::on_each_transport("") {
        let old = app.project.wait_for_event("start");
        let flood = Load::steady(4).against(&app.web);
        app.deploy("v2", "echo no such table: users >&2; exit 1");
        // More failures than open the breaker of an app that has no instance.
        for _ in 0..4 {
            let restart = app.project.zso("restart web");
            restart.exits(1).complains(&["no such table: users"]);
            flood.let_pass(20);
            let status = app.project.app("web");
            assert_eq!((&*status.state, status.pid), ("running", Some(old)));
        }
        app.deploy("v3", "");
        app.project.zso("restart web").succeeds();
        assert_eq!(app.version(), "v3");
        flood.let_pass(20);
        assert_eq!(flood.stop().served.len(), 2);
    }
}

#[test]
fn a_replacement_that_never_gets_ready_is_ended_and_the_old_instance_stays() {
    let app = Deployed::on_tcp("");
    app.configure("startTimeout = 1");
    app.project.zso("reload").succeeds();
    let flood = Load::steady(2).against(&app.web);
    app.deploy("v2", "exec sleep 1000");
    app.project.zso("restart web").exits(1);
    wait_until("the replacement to end", || {
        app.project.processes().len() == 2
    });
    flood.let_pass(20);
    assert_eq!(flood.stop().served.len(), 1);
}

#[test]
fn a_restart_while_a_replacement_boots_ends_with_the_newest_version() {
    for app in Deployed::on_each_transport("") {
        let flood = Load::steady(4).against(&app.web);
        app.deploy_slow("v2");
        let first = app.project.spawn("zso restart web");
        app.wait_until_booting("v2");
        app.deploy("v3", "");
        let second = app.project.spawn("zso restart web");
        flood.let_pass(100);
        app.release("v2");
        first.wait().succeeds();
        second.wait().succeeds();
        assert_eq!(app.version(), "v3");
        wait_until("one instance", || app.project.processes().len() == 2);
        flood.stop();
    }
}

#[test]
fn a_restart_while_the_old_instance_drains_cuts_nothing() {
    for app in Deployed::on_each_transport("") {
        let slow = app.project.request_in_flight(&app.web);
        let flood = Load::steady(4).against(&app.web);
        app.deploy("v2", "");
        app.project.zso("restart web").succeeds();
        app.deploy("v3", "");
        let second = app.project.spawn("zso restart web");
        flood.let_pass(200);
        app.project.open_gate();
        assert_eq!(slow.reply().served().instance(), "v1");
        second.wait().succeeds();
        assert_eq!(app.version(), "v3");
        flood.stop();
    }
}

#[test]
fn a_restart_during_the_warm_up_loses_nothing_and_ends_with_the_newest_version() {
    let app = Deployed::on_tcp("warmUp = 2");
    let flood = Load::steady(4).against(&app.web);
    for version in ["v2", "v3"] {
        app.deploy(version, "");
        app.project.zso("restart web").succeeds();
    }
    wait_until("one instance", || app.project.processes().len() == 2);
    assert_eq!(app.version(), "v3");
    flood.stop();
}

#[test]
fn a_quiet_connection_of_the_old_instance_is_not_hurried() {
    for app in Deployed::on_each_transport("") {
        let mut kept = app.web.connect();
        let old = kept.get_and_keep_alive("/").pid();
        app.deploy("v2", "");
        app.project.zso("restart web").succeeds();
        assert_eq!(app.version(), "v2");
        holds_for(1.0, "the old instance lives", || processes::is_alive(old));
        assert_eq!(kept.get_and_keep_alive("/").pid(), old);
        drop(kept);
        wait_until("the old instance to end", || !processes::is_alive(old));
        assert_eq!(app.project.app("web").last_error, None);
    }
}

#[test]
fn a_connection_that_is_silent_for_drain_quiet_is_cut_and_reported() {
    let app = Deployed::on_tcp("drainTimeout = 600\ndrainQuiet = 0.1");
    let mut kept = app.web.connect();
    kept.get_and_keep_alive("/");
    app.project.zso("restart web").succeeds();
    kept.assert_dropped();
    app.project
        .wait_for_log("web", &["cut 1 connection", "1 silent"]);
}

#[test]
fn a_connection_that_outlasts_the_drain_timeout_is_cut_and_reported() {
    let app = Deployed::on_tcp("drainTimeout = 1.5\ndrainQuiet = 0.1");
    let endless = app.project.request_in_flight(&app.web);
    let began = std::time::Instant::now();
    app.project.zso("restart web").succeeds();
    endless.assert_dropped();
    assert!(began.elapsed().as_secs_f64() >= 1.5);
    app.project
        .wait_for_app("web", |web| web.last_error.is_some());
}

#[test]
fn a_warming_instance_begins_with_one_percent_and_status_shows_both() {
    let app = Deployed::on_tcp("warmUp = \"1h\"");
    app.project.zso("restart web").succeeds();
    let [old, new] = app.project.events("start")[..] else {
        panic!("{:?}", app.project.journal());
    };
    assert_eq!(app.shares(), [(new, 1.0), (old, 99.0)]);
    app.project
        .zso("status web")
        .says(&[&old.to_string(), &new.to_string(), "1%"]);
    // Chance alone leaves these bounds once in 10^13 runs.
    let warming = (0..3000).filter(|_| app.web.get("/").pid() == new).count();
    assert!((1..=100).contains(&warming), "{warming} of 3000");
}

#[test]
fn a_replacement_gets_no_client_during_its_start_delay() {
    for app in Deployed::on_each_transport("startDelay = \"1h\"") {
        app.deploy("v2", "");
        app.project.zso("restart web").succeeds();
        let shares: Vec<f64> = app.shares().iter().map(|&(_, share)| share).collect();
        assert_eq!(shares, [0.0, 100.0]);
        assert!((0..500).all(|_| app.version() == "v1"));
    }
}

#[test]
fn the_replacement_takes_over_when_delay_and_warm_up_have_passed() {
    for app in Deployed::on_each_transport("startDelay = 0.3\nwarmUp = 0.5") {
        app.replaces_without_a_wait(|| app.project.spawn("zso restart web"));
        wait_until("status to show one instance", || app.shares().is_empty());
    }
}

#[test]
fn the_old_instance_takes_everything_back_if_the_warming_one_dies() {
    let app = Deployed::on_tcp("warmUp = \"1h\"");
    app.deploy("v2", "");
    app.project.zso("restart web").succeeds();
    processes::signal(app.shares()[0].0, nix::sys::signal::Signal::SIGKILL);
    wait_until("status to show one instance", || app.shares().is_empty());
    assert!((0..500).all(|_| app.version() == "v1"));
}

#[test]
fn the_warming_instance_takes_everything_if_the_old_one_dies() {
    let app = Deployed::on_tcp("warmUp = \"1h\"");
    app.deploy("v2", "");
    app.project.zso("restart web").succeeds();
    processes::signal(app.shares()[1].0, nix::sys::signal::Signal::SIGKILL);
    wait_until("status to show one instance", || app.shares().is_empty());
    assert!((0..100).all(|_| app.version() == "v2"));
}

#[test]
fn a_stop_during_the_warm_up_finishes_the_requests_and_ends_both_instances() {
    let app = Deployed::on_tcp("warmUp = \"1h\"");
    let slow = app.project.request_in_flight(&app.web);
    app.project.zso("restart web").succeeds();
    let stop = app.project.spawn("zso stop");
    app.project.wait_for_state("web", "draining");
    app.project.open_gate();
    slow.reply().served();
    stop.wait().succeeds();
    app.project.assert_no_process();
}
