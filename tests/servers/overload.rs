//! Failure and overload at full size, and with bounds on time that need the machine to themselves.

use std::thread;
use std::time::{Duration, Instant};

use crate::rig::{Project, declare, serve_all, wait_until};

#[test]
fn a_crashing_app_under_a_flood_fails_fast_and_comes_back() {
    let (project, web) = declare("sh run.sh", "");
    project.write("run.sh", "kill -SEGV $$");
    project.start();
    let end = Instant::now() + Duration::from_secs(4);
    let client = || {
        let mut slowest = Duration::ZERO;
        while Instant::now() < end {
            let began = Instant::now();
            web.send("/").reply().assert_fallback();
            slowest = slowest.max(began.elapsed());
            // Each connection leaves a port in TIME_WAIT.
            thread::sleep(Duration::from_millis(5));
        }
        slowest
    };
    let slowest = thread::scope(|scope| {
        let clients = [(); 16].map(|()| scope.spawn(client));
        clients
            .map(|client| client.join().unwrap())
            .into_iter()
            .max()
            .unwrap()
    });
    let starts = project.app("web").starts;
    println!("a crashing app: {starts} starts, the slowest 503 after {slowest:.1?}");
    assert!(starts <= 5 && slowest < Duration::from_secs(2));

    project.write("run.sh", "exec test-server");
    wait_until("the trial", || web.send("/").reply().status == 200);
}

#[test]
fn two_hundred_apps_woken_at_once_all_answer_and_start_four_at_a_time() {
    let project = Project::new();
    let names: [String; 200] = std::array::from_fn(|index| format!("app{index}"));
    let apps = names
        .each_ref()
        .map(|name| (&**name, "command = 'sh run.sh'"));
    let addresses = project.declare_all("[limits]\nmaxStarting = 4", apps);
    project.write(
        "run.sh",
        "echo + >> starts; sleep 0.05; echo - >> starts; exec test-server",
    );
    project.start();
    let began = Instant::now();
    for client in addresses.map(|address| address.send("/")) {
        client.reply().served();
    }
    println!("200 apps answered in {:.1?}", began.elapsed());
    let starts = std::fs::read_to_string(project.dir().join("starts")).unwrap();
    let at_once = starts.lines().scan(0, |count, line| {
        *count += if line == "+" { 1 } else { -1 };
        Some(*count)
    });
    assert_eq!((starts.lines().count(), at_once.max()), (400, Some(4)));
    project.stop();
}

#[test]
fn past_max_load_a_low_app_gets_its_fallback() {
    let (project, [low]) = serve_all("[limits]\nmaxLoad = 0.01", [("low", "priority = 'low'")]);
    let _load = project.spawn("sh -c 'while :; do :; done'");
    wait_until("the load to rise", || {
        let load = std::fs::read_to_string("/proc/loadavg").unwrap();
        load.split(' ').next().unwrap().parse::<f64>().unwrap() > 0.05
    });
    low.send("/").reply().assert_fallback();
    project.wait_for_log("low", &["room (maxLoad)"]);
}
