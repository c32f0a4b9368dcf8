//! The zso.toml of a run. An app keeps its address, and all else about it may change.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;

use crate::ledger::Ledger;
use crate::rig::{Address, Project};

/// A handoff, and a command in which ADDRESS stands for the address that it binds.
const STREAM_KINDS: [(&str, &str); 9] = [
    ("auto", "test-server --bind ADDRESS --unlink"),
    ("fds", "test-server --inherit"),
    ("stdin", "test-server --stdin"),
    ("connection", "test-server --one-client"),
    ("proxy", "test-server --bind ADDRESS"),
    ("auto", "test-server --bind ADDRESS --unlink --workers 2"),
    ("auto", "test-server --bind ADDRESS --unlink --daemonize"),
    ("fds", "test-server --inherit --shutdown"),
    ("fds", "test-server --inherit --clear-flags"),
];

const UDP_KINDS: [(&str, &str); 3] = [
    ("auto", "test-server --udp"),
    ("fds", "test-server --udp --inherit"),
    ("stdin", "test-server --udp --stdin"),
];

/// Where an app's clients go. Prints as `listen` takes it.
#[derive(Clone)]
pub enum Door {
    Stream(Address),
    Udp(SocketAddr),
}

impl Door {
    fn kinds(&self) -> &'static [(&'static str, &'static str)] {
        match self {
            Door::Stream(_) => &STREAM_KINDS,
            Door::Udp(_) => &UDP_KINDS,
        }
    }
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Door::Stream(address) => write!(f, "{address}"),
            Door::Udp(address) => write!(f, "udp:{address}"),
        }
    }
}

struct App {
    listen: Door,
    upstream: Address,
    /// All of its table but `listen`.
    keys: String,
}

pub struct Apps {
    apps: Vec<App>,
    admin: Address,
    drain_timeout: Duration,
    /// Kills need the ledgers. They would also open breakers, and a fallback counts as a loss.
    kills: bool,
}

pub fn name(index: usize) -> String {
    format!("app{index}")
}

impl Apps {
    /// Of seven apps, two listen on a Unix socket, one on UDP and four on TCP, at `ip`.
    pub fn declare(
        project: &Project,
        count: usize,
        ip: IpAddr,
        kills: bool,
        drain_timeout: Duration,
        rng: &mut Rng,
    ) -> Apps {
        let app = |index| {
            let mut app = App {
                listen: match index % 7 {
                    1 | 4 => Door::Stream(project.unix_address(&format!("{}.sock", name(index)))),
                    2 => Door::Udp((ip, project.address().port()).into()),
                    _ => Door::Stream(project.address().on(&ip.to_string())),
                },
                upstream: project.address(),
                keys: String::new(),
            };
            let kinds = app.listen.kinds();
            app.keys = app.draw_keys(kinds[index % kinds.len()], rng);
            project.write(Ledger::of(project, index).0, "");
            app
        };
        let apps = Apps {
            apps: (0..count).map(app).collect(),
            admin: project.address(),
            drain_timeout,
            kills,
        };
        apps.write(project, |app| app.keys.clone());
        apps
    }

    pub fn doors(&self) -> Vec<Door> {
        self.apps.iter().map(|app| app.listen.clone()).collect()
    }

    pub fn upstream(&self, index: usize) -> &Address {
        &self.apps[index].upstream
    }

    /// How many connections of each app the running zso says that it has cut.
    pub fn cuts(&self) -> Vec<u64> {
        let metrics = self.admin.get("/metrics").body;
        let count = |index| {
            let series = format!("zso_app_cut_connections_total{{app=\"{}\"}} ", name(index));
            let value = metrics.lines().find_map(|line| line.strip_prefix(&series));
            value.expect(&series).parse().unwrap()
        };
        (0..self.apps.len()).map(count).collect()
    }

    /// Gives one app another handoff, command and limits.
    pub fn edit(&mut self, project: &Project, index: usize, rng: &mut Rng) {
        let kind = *rng.choice(self.apps[index].listen.kinds()).unwrap();
        self.apps[index].keys = self.apps[index].draw_keys(kind, rng);
        self.write_as_drawn(project);
    }

    pub fn write_as_drawn(&self, project: &Project) {
        self.write(project, |app| app.keys.clone());
    }

    /// Makes every app one that needs both its lanes, and sleeps only when told.
    pub fn write_alike(&self, project: &Project) {
        self.write(project, |app| match app.listen {
            Door::Stream(_) => "command = 'test-server --inherit'\n".into(),
            Door::Udp(_) => "command = 'test-server --udp --inherit'\n".into(),
        });
    }

    fn write(&self, project: &Project, keys: impl Fn(&App) -> String) {
        let mut file = format!(
            "[admin]\nlisten = '{}'\n[defaults]\ndrainTimeout = '{}ms'\n",
            self.admin,
            self.drain_timeout.as_millis()
        );
        if self.kills {
            file += "breaker = { failures = 1000, volume = 1000000 }\n";
        }
        for (index, app) in self.apps.iter().enumerate() {
            let (name, listen) = (name(index), &app.listen);
            file += &format!("[apps.{name}]\nlisten = '{listen}'\n{}", keys(app));
            if self.kills {
                file += &format!("env.LEDGER = {:?}\n", Ledger::of(project, index).0);
            }
        }
        project.configure(file);
    }
}

impl App {
    fn draw_keys(&self, (handoff, command): (&str, &str), rng: &mut Rng) -> String {
        let is_relayed = handoff == "proxy";
        let binds = if is_relayed {
            self.upstream.to_string()
        } else {
            self.listen.to_string()
        };
        let mut command = command.replace("ADDRESS", &binds);
        // The app's answers tell each client which handoff it came by.
        let mut keys = format!("handoff = '{handoff}'\nenv.HANDOFF = '{handoff}'\n");
        if matches!(self.listen, Door::Stream(_)) && handoff != "connection" {
            // Workers are abrupt, whatever their parent is.
            if rng.u8(..5) < 2 && !command.contains("--workers") {
                command += " --on-signal graceful";
                keys += "graceful = true\n";
            }
            if rng.u8(..3) == 0 {
                command += " --notify READY=1";
                keys += "ready.notify = true\n";
            }
        }
        keys += &format!("command = {command:?}\n");
        if handoff == "connection" {
            return keys;
        }
        keys += &format!("idleTimeout = '{}ms'\n", rng.u32(300..3000));
        match rng.u8(..3) {
            0 => keys += &format!("maxRequests = {}\n", rng.u32(20..500)),
            1 => keys += &format!("maxAge = '{}ms'\n", rng.u32(500..3000)),
            _ => {}
        }
        if rng.bool() {
            keys += &format!("hibernateAfter = '{}ms'\n", rng.u32(10..250));
        }
        if is_relayed {
            return keys + &format!("upstream = '{binds}'\n");
        }
        if rng.bool() {
            keys += &format!("freezeAfter = '{}ms'\n", rng.u32(10..250));
        }
        if rng.u8(..3) == 0 {
            keys += "overlap = true\n";
            if !matches!(self.listen, Door::Stream(Address::Unix(_))) && rng.bool() {
                keys += "warmUp = '200ms'\n";
            }
        }
        keys
    }
}
