//! What is done to zso and its apps, mostly to those that have clients.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fmt, fs, thread};

use fastrand::Rng;

use crate::apps::{Apps, name};
use crate::clients::Crowd;
use crate::kills::Kill;
use crate::rig::{Project, Running};

/// What zso does of its own accord, by the words in its logs.
const LOGGED: [(&str, &str); 6] = [
    ("instances", "ready in"),
    ("recycles", "recycl"),
    ("freezes", "frozen"),
    ("hibernations", "to disk in"),
    ("failed hibernations", "cannot hibernate"),
    ("idle stops", "idle"),
];

pub struct Mischief<'a> {
    project: &'a Project,
    apps: &'a mut Apps,
    crowd: &'a Crowd,
    rng: Rng,
    done: BTreeMap<&'static str, u64>,
    commands: Vec<Command>,
}

/// One that may still be running. Its app is left alone until it has ended.
struct Command {
    running: Running,
    app: usize,
    is_reload: bool,
    may_fail: bool,
    /// It waits for as long as the app has clients.
    may_last: bool,
}

impl Command {
    fn finish(self) {
        if self.may_last {
            return;
        }
        let outcome = self.running.wait();
        if !self.may_fail {
            outcome.succeeds();
        }
    }
}

impl<'a> Mischief<'a> {
    pub fn new(project: &'a Project, apps: &'a mut Apps, crowd: &'a Crowd, rng: Rng) -> Self {
        Mischief {
            project,
            apps,
            crowd,
            rng,
            done: BTreeMap::new(),
            commands: Vec::new(),
        }
    }

    pub fn strike(&mut self, kills: bool) {
        thread::sleep(Duration::from_millis(self.rng.u64(..100)));
        let app = match self.rng.u8(..4) {
            0 => Some(self.crowd.any_app(&mut self.rng)),
            1 => self.crowd.app_with_a_long_connection(&mut self.rng),
            _ => None,
        };
        let app = app.unwrap_or_else(|| self.crowd.busy_app(&mut self.rng));
        self.collect_commands();
        if self.commands.iter().any(|command| command.app == app) {
            return;
        }
        let deed = match self.rng.u8(..if kills { 16 } else { 10 }) {
            0..3 => self.order("restarts", &["restart"], app),
            3 => self.order("hibernations on request", &["hibernate"], app),
            4..6 => self.order("sleeps", &["sleep"], app),
            6 => self.order("clashes of orders", &["restart", "sleep", "restart"], app),
            7..10 if self.commands.iter().any(|command| command.is_reload) => return,
            7..10 => self.reload(app),
            10..15 => self.kill_app(app),
            _ => self.kill_zso(),
        };
        *self.done.entry(deed).or_default() += 1;
    }

    /// Checks the commands that have ended. The others wait for long connections.
    fn collect_commands(&mut self) {
        let has_ended = |command: &mut Command| !command.running.is_running();
        for command in self.commands.extract_if(.., has_ended) {
            command.finish();
        }
    }

    pub fn finish_commands(&mut self) {
        self.commands.drain(..).for_each(Command::finish);
    }

    /// Gives all the orders at once. One may fail because another overtook it.
    fn order(&mut self, deed: &'static str, orders: &[&str], app: usize) -> &'static str {
        self.commands.extend(orders.iter().map(|order| Command {
            running: self.project.spawn(&format!("zso {order} {}", name(app))),
            app,
            is_reload: false,
            may_fail: orders.len() > 1,
            may_last: *order == "hibernate",
        }));
        deed
    }

    fn reload(&mut self, app: usize) -> &'static str {
        self.apps.edit(self.project, app, &mut self.rng);
        self.commands.push(Command {
            running: self.project.spawn("zso reload"),
            app,
            is_reload: true,
            may_fail: false,
            may_last: false,
        });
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
        let crowd = self.crowd;
        crowd.without_long_connections(|| {
            self.finish_commands();
            crowd.note(Kill::of_zso(self.project, self.apps, crowd, &mut self.rng));
        });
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
