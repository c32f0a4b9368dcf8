//! What is done to zso and its apps, mostly to those that have clients.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fmt, fs, thread};

use fastrand::Rng;

use crate::apps::{Apps, name};
use crate::clients::Crowd;
use crate::kills::Kill;
use crate::rig::Project;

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

    fn kill_app(&mut self, app: usize) -> &'static str {
        match Kill::of_app(self.project, self.apps, app, self.crowd, &mut self.rng) {
            Some(kill) => self.crowd.note(kill),
            None => return "kills that found no process",
        }
        "kills of an app"
    }

    fn kill_zso(&mut self) -> &'static str {
        (self.crowd).note(Kill::of_zso(self.project, self.crowd, &mut self.rng));
        "kills of zso"
    }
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
