//! What is done to zso and its apps, mostly to those that have clients.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::apps::{Apps, name};
use crate::clients::{Crowd, Kill};
use crate::rig::{Project, processes, wait_until};

/// What zso does of its own accord, by the words in its logs.
const LOGGED: [(&str, &str); 4] = [
    ("instances", "woke"),
    ("recycles", "recycl"),
    ("freezes", "frozen"),
    ("idle stops", "idle"),
];

pub struct Mischief<'a> {
    project: &'a Project,
    apps: &'a mut Apps,
    crowd: &'a Crowd,
    rng: Rng,
    done: BTreeMap<&'static str, u64>,
}

impl<'a> Mischief<'a> {
    pub fn new(project: &'a Project, apps: &'a mut Apps, crowd: &'a Crowd, rng: Rng) -> Self {
        Mischief {
            project,
            apps,
            crowd,
            rng,
            done: BTreeMap::new(),
        }
    }

    pub fn strike(&mut self, kills: bool) {
        thread::sleep(Duration::from_millis(self.rng.u64(..100)));
        let app = match self.rng.u8(..4) {
            0 => self.crowd.any_app(&mut self.rng),
            _ => self.crowd.busy_app(&mut self.rng),
        };
        let deed = match self.rng.u8(..if kills { 16 } else { 10 }) {
            0..3 => self.order("restarts", &["restart"], app),
            3..6 => self.order("sleeps", &["sleep"], app),
            6 => self.order("clashes of orders", &["restart", "sleep", "restart"], app),
            7..10 => self.reload(app),
            10..15 => self.kill_app(app),
            _ => self.kill_zso(),
        };
        *self.done.entry(deed).or_default() += 1;
    }

    /// Gives all the orders at once. One may fail because another overtook it.
    fn order(&self, deed: &'static str, orders: &[&str], app: usize) -> &'static str {
        let spawn = |order| self.project.spawn(&format!("zso {order} {}", name(app)));
        for command in orders.iter().map(spawn).collect::<Vec<_>>() {
            let outcome = command.wait();
            if orders.len() == 1 {
                outcome.succeeds();
            }
        }
        deed
    }

    fn reload(&mut self, app: usize) -> &'static str {
        self.apps.edit(self.project, app, &mut self.rng);
        self.project.zso("reload").succeeds();
        "reloads"
    }

    fn kill_app(&self, app: usize) -> &'static str {
        let mark = format!("ZSO_APP={}\0", name(app));
        let mut pids = self.project.processes();
        pids.retain(|&pid| processes::read(pid, "environ").contains(&mark));
        if pids.is_empty() {
            return "kills that found no process";
        }
        let began = Instant::now();
        kill(&pids);
        // Until zso has noticed, it may still relay to the dead, or have to kill their workers.
        let zso_knows = || !(pids.iter()).any(|pid| fs::exists(format!("/proc/{pid}")).unwrap());
        wait_until("the app's processes to be reaped", zso_knows);
        self.crowd.note(Kill {
            app: Some(app),
            during: began..Instant::now(),
        });
        "kills of an app"
    }

    fn kill_zso(&mut self) -> &'static str {
        let supervisor = self.project.supervisor();
        let began = Instant::now();
        let old = self.project.processes();
        kill(&[supervisor]);
        if self.rng.bool() {
            self.project.stop();
        }
        self.project.start();
        let mut left = self.project.processes();
        left.retain(|pid| old.contains(pid));
        assert!(left.is_empty(), "left:\n{}", processes::describe(&left));
        self.crowd.note(Kill {
            app: None,
            during: began..Instant::now(),
        });
        "kills of zso"
    }
}

fn kill(pids: &[u32]) {
    for &pid in pids {
        processes::signal(pid, Signal::SIGKILL);
    }
    wait_until("the killed to die", || {
        !pids.iter().copied().any(processes::is_alive)
    });
}

impl fmt::Display for Mischief<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = self.project.state_files();
        let logs: String = files.iter().flat_map(fs::read_to_string).collect();
        let logged = LOGGED.map(|(what, word)| (what, logs.matches(word).count() as u64));
        let counts = self.done.clone().into_iter().chain(logged);
        let counts: Vec<_> = counts.map(|(what, n)| format!("{n} {what}")).collect();
        f.write_str(&counts.join(", "))
    }
}
