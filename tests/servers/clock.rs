//! The wall clock jumps, as it does when it is set or the machine has slept. No limit of an app
//! ends sooner or later for it. libfaketime moves the clock for zso and its apps alone.

use std::panic::resume_unwind;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use crate::rig::{
    Address, Project, Running, assert_mentions, declare, holds_for, processes, wait_until,
};

const HOUR: i64 = 3600;

/// A zso with the app `web`, whose clock is right until it jumps.
struct Clock {
    project: Project,
    web: Address,
    jump: i64,
    supervisor: Running,
}

/// libfaketime leaves these if zso is killed, as it is after a failure.
impl Drop for Clock {
    fn drop(&mut self) {
        for name in ["faketime_shm", "sem.faketime_sem"] {
            let _ = fs::remove_file(format!("/dev/shm/{name}_{}", self.supervisor.pid()));
        }
    }
}

/// Runs `story` on a zso of its own for each jump: an hour and a day, forward and back.
fn with_each_jump(command: &str, keys: &str, story: impl Fn(&Clock) + Sync) {
    let tell = |jump| {
        let clock = Clock::start(command, keys, jump);
        story(&clock);
        clock.assert_zso_saw_the_jump();
    };
    thread::scope(|scope| {
        let runs = [HOUR, -HOUR, 24 * HOUR, -24 * HOUR].map(|jump| {
            let named = thread::Builder::new().name(format!("{jump:+} s"));
            named.spawn_scoped(scope, move || tell(jump)).unwrap()
        });
        for run in runs {
            run.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    });
}

impl Clock {
    fn start(command: &str, keys: &str, jump: i64) -> Clock {
        let library = glob::glob("/usr/lib/*/faketime/libfaketimeMT.so.1").unwrap();
        let library = library.flatten().next();
        let (project, web) = declare(command, keys);
        let supervisor = Running::spawn(
            project
                .command("zso run")
                .env(
                    "LD_PRELOAD",
                    library.expect("libfaketime is missing; .ci/run installs it"),
                )
                .env("FAKETIME_TIMESTAMP_FILE", project.write("offset", "+0\n"))
                .env("FAKETIME_NO_CACHE", "1")
                .env("DONT_FAKE_MONOTONIC", "1"),
        );
        project.wait_for_supervisor();
        Clock {
            project,
            web,
            jump,
            supervisor,
        }
    }

    fn jump(&self) {
        // By a rename, since the file is read at each look at the clock.
        let next = self.project.write("next", format!("{:+}\n", self.jump));
        fs::rename(next, self.project.dir().join("offset")).unwrap();
    }

    /// The log begins at the real time, and ends at the false one.
    fn assert_zso_saw_the_jump(&self) {
        self.project.stop();
        let log = self.project.zso("logs web -n 1000").succeeds().stdout;
        let seconds =
            |time: SystemTime| (time.duration_since(SystemTime::UNIX_EPOCH).unwrap()).as_secs_f64();
        let mut offsets: Vec<_> = (log.lines())
            .filter_map(|line| humantime::parse_rfc3339(line.split(' ').next()?).ok())
            .map(|time| ((seconds(time) - seconds(SystemTime::now())) / HOUR as f64).round())
            .map(|hours| hours as i64 * HOUR)
            .collect();
        offsets.dedup();
        assert_eq!(offsets, [0, self.jump], "{log}");
    }
}

/// Not late either, since the rig would not have waited for an hour.
#[track_caller]
fn assert_not_early(began: Instant, seconds: u64) {
    let took = began.elapsed();
    assert!(took >= Duration::from_secs(seconds), "after {took:?}");
}

#[test]
fn a_slow_start_is_not_given_up() {
    with_each_jump("test-server --gated", "", |clock| {
        let Clock { project, web, .. } = clock;
        let client = web.send("/");
        let pid = project.wait_for_event("start");
        clock.jump();
        holds_for(1.0, "it starts", || project.app("web").state == "starting");
        project.open_gate();
        assert_eq!(client.reply().served().pid(), pid);
        assert_eq!(project.app("web").last_error, None);
    });
}

#[test]
fn a_start_that_hangs_fails_on_time() {
    with_each_jump("test-server --gated", "startTimeout = 3", |clock| {
        let (began, client) = (Instant::now(), clock.web.send("/"));
        clock.project.wait_for_event("start");
        clock.jump();
        let app = (clock.project).wait_for_app("web", |app| app.last_error.is_some());
        assert_not_early(began, 3);
        assert_mentions(&app.last_error.unwrap(), &["startTimeout"]);
        client.reply().assert_fallback();
    });
}

#[test]
fn a_healthy_app_keeps_its_lease_and_a_sick_one_loses_it() {
    for (command, check) in [
        ("test-server", "http = '/health'"),
        ("test-server --heartbeat", "watchdog = true"),
    ] {
        let keys = format!("health = {{ {check}, interval = 0.2, lease = 3 }}");
        with_each_jump(command, &keys, |clock| {
            let Clock { project, web, .. } = clock;
            let pid = web.get("/").pid();
            project.wait_for_state("web", "running");
            clock.jump();
            holds_for(4.0, "it is kept", || project.app("web").pid == Some(pid));
            assert_eq!(project.app("web").last_error, None);

            fs::write(project.root().join(format!("sick-{pid}")), "").unwrap();
            wait_until("the eviction", || !processes::is_alive(pid));
            assert_ne!(web.get("/").pid(), pid);
            assert_eq!(project.app("web").last_stop.as_deref(), Some("unhealthy"));
        });
    }
}

#[test]
fn idle_timeout_and_max_age_end_on_time() {
    for (keys, reason) in [("idleTimeout = 3", "idle"), ("maxAge = 3", "maxAge")] {
        with_each_jump("test-server", keys, |clock| {
            let began = Instant::now();
            clock.web.get("/");
            clock.jump();
            let app = clock.project.wait_for_state("web", "asleep");
            assert_not_early(began, 3);
            assert_eq!(app.last_stop.as_deref(), Some(reason));
            assert_eq!(app.last_error, None);
        });
    }
}

#[test]
fn a_drain_waits_for_its_request() {
    with_each_jump("test-server", "", |clock| {
        let Clock { project, web, .. } = clock;
        let request = project.request_in_flight(web);
        let sleep = project.spawn("zso sleep web");
        project.wait_for_state("web", "draining");
        clock.jump();
        holds_for(1.0, "it drains", || project.app("web").state == "draining");
        project.open_gate();
        request.reply().served();
        sleep.wait().succeeds();
        assert_eq!(project.app("web").last_error, None);
    });
}

#[test]
fn a_drain_and_a_stop_that_hang_are_cut_on_time() {
    let keys = "drainTimeout = 3\nstopTimeout = 1";
    with_each_jump("test-server --on-signal ignore", keys, |clock| {
        let Clock { project, web, .. } = clock;
        let request = project.request_in_flight(web);
        let (began, _sleep) = (Instant::now(), project.spawn("zso sleep web"));
        project.wait_for_state("web", "draining");
        clock.jump();
        project.wait_for_app("web", |_| !project.events("SIGTERM").is_empty());
        assert_not_early(began, 3);
        request.assert_dropped();
        assert_not_early(began, 4);
    });
}
