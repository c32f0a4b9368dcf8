//! The zso.toml of a run. An app keeps its address, and all else about it may change.

use std::net::IpAddr;

use fastrand::Rng;

use crate::rig::{Address, Project};

/// Reads the three lines of a request, and answers.
const ONE_CLIENT: &str =
    r#"read a && read b && read c && printf "HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok""#;

/// A handoff, and a command in which ADDRESS stands for the address that it binds.
const KINDS: [(&str, &str); 9] = [
    ("auto", "test-server --bind ADDRESS --unlink"),
    ("fds", "test-server --inherit"),
    ("stdin", "test-server --stdin"),
    ("connection", ONE_CLIENT),
    ("proxy", "test-server --bind ADDRESS"),
    ("auto", "test-server --bind ADDRESS --unlink --workers 2"),
    ("auto", "test-server --bind ADDRESS --unlink --daemonize"),
    ("fds", "test-server --inherit --shutdown"),
    ("fds", "test-server --inherit --clear-flags"),
];

struct App {
    listen: Address,
    upstream: Address,
    /// All of its table but `listen`.
    keys: String,
}

pub struct Apps {
    apps: Vec<App>,
    /// Kills would open breakers, and a fallback counts as a loss.
    spare_breakers: bool,
}

pub fn name(index: usize) -> String {
    format!("app{index}")
}

impl Apps {
    /// Every fourth app listens on a Unix socket, and the others on `ip`.
    pub fn declare(
        project: &Project,
        count: usize,
        ip: IpAddr,
        kills: bool,
        rng: &mut Rng,
    ) -> Apps {
        let app = |index| {
            let mut app = App {
                listen: match index % 4 {
                    3 => project.unix_address(&format!("{}.sock", name(index))),
                    _ => project.address().on(&ip.to_string()),
                },
                upstream: project.address(),
                keys: String::new(),
            };
            app.keys = app.draw_keys(KINDS[index % KINDS.len()], rng);
            app
        };
        let apps = Apps {
            apps: (0..count).map(app).collect(),
            spare_breakers: kills,
        };
        apps.write(project, |app| app.keys.clone());
        apps
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.apps.iter().map(|app| app.listen.clone()).collect()
    }

    /// Gives one app another handoff, command and limits.
    pub fn edit(&mut self, project: &Project, index: usize, rng: &mut Rng) {
        let kind = KINDS[rng.usize(..KINDS.len())];
        self.apps[index].keys = self.apps[index].draw_keys(kind, rng);
        self.write_as_drawn(project);
    }

    pub fn write_as_drawn(&self, project: &Project) {
        self.write(project, |app| app.keys.clone());
    }

    /// Makes every app one that needs both its lanes, and sleeps only when told.
    pub fn write_alike(&self, project: &Project) {
        self.write(project, |_| "command = 'test-server --inherit'\n".into());
    }

    fn write(&self, project: &Project, keys: impl Fn(&App) -> String) {
        let mut file = String::new();
        if self.spare_breakers {
            file += "[defaults]\nbreaker = { failures = 1000, volume = 1000000 }\n";
        }
        for (index, app) in self.apps.iter().enumerate() {
            let (name, listen) = (name(index), &app.listen);
            file += &format!("[apps.{name}]\nlisten = '{listen}'\n{}", keys(app));
        }
        project.configure(file);
    }
}

impl App {
    fn draw_keys(&self, (handoff, command): (&str, &str), rng: &mut Rng) -> String {
        let is_relayed = handoff == "proxy";
        let binds = if is_relayed {
            &self.upstream
        } else {
            &self.listen
        };
        let command = command.replace("ADDRESS", &binds.to_string());
        let mut keys = format!("handoff = '{handoff}'\ncommand = {command:?}\n");
        if handoff == "connection" {
            return keys;
        }
        keys += &format!("idleTimeout = '{}ms'\n", rng.u32(300..3000));
        match rng.u8(..3) {
            0 => keys += &format!("maxRequests = {}\n", rng.u32(20..500)),
            1 => keys += &format!("maxAge = '{}ms'\n", rng.u32(500..3000)),
            _ => {}
        }
        if is_relayed {
            return keys + &format!("upstream = '{binds}'\n");
        }
        if rng.bool() {
            keys += &format!("freezeAfter = '{}ms'\n", rng.u32(10..250));
        }
        if rng.u8(..3) == 0 {
            keys += "overlap = true\n";
            if matches!(self.listen, Address::Tcp(_)) && rng.bool() {
                keys += "warmUp = '200ms'\n";
            }
        }
        keys
    }
}
