//! zso as a contender: `zso start` on a file, with default settings but for those that a row names.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::lab::{Lab, output};
use crate::tool::{Shape, Tool, command_in};

/// Limits that zso must watch but that no row reaches.
pub const WATCHED: &str = "idleTimeout = 60\nmaxRequests = 1000000000";

/// A zso.toml and its state folder. The app on port 10000 is `app10000`.
pub struct Site<'a> {
    lab: &'a Lab,
    pub ports: Range<u16>,
    pub home: PathBuf,
    toml: String,
}

impl<'a> Site<'a> {
    /// `app` gives the table for each port, as [`app`] writes it.
    pub fn new(lab: &'a Lab, apps: u16, app: impl Fn(u16) -> String) -> Result<Site<'a>> {
        let ports = lab.ports(apps);
        let site = Site {
            lab,
            home: lab.home(&ports)?,
            toml: ports.clone().map(app).collect(),
            ports,
        };
        site.edit("")?;
        Ok(site)
    }

    /// Apps that bind their own port, under the default handoff.
    pub fn unmodified(lab: &'a Lab, apps: u16, habit: &str, keys: &str) -> Result<Site<'a>> {
        Site::new(lab, apps, |port| {
            app(lab, port, &format!("{port} {habit}"), keys)
        })
    }

    /// Writes the file with `ending` after the last app's keys.
    pub fn edit(&self, ending: &str) -> Result<()> {
        let text = format!("{}{ending}\n", self.toml);
        Ok(fs::write(self.home.join("zso.toml"), text)?)
    }

    /// Changes one app's environment in the file.
    pub fn change(&self, edit: usize) -> Result<()> {
        self.edit(&format!("env = {{ EDIT = \"{edit}\" }}"))
    }

    pub fn start(&self, name: &str) -> Result<Tool> {
        let (ports, command) = (self.ports.clone(), &mut self.command("start"));
        Tool::start(self.lab, name, ports, command, Shape::Daemon)
    }

    pub fn zso(&self, arguments: &str) -> Result<String> {
        output(&mut self.command(arguments))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = command_in(&self.home, &self.lab.zso);
        command.args(arguments.split(' '));
        command.env("ZSO_STATE_DIR", self.home.join("state"));
        command
    }
}

pub fn app(lab: &Lab, port: u16, arguments: &str, keys: &str) -> String {
    let server = lab.server.to_string_lossy();
    let words: Vec<&str> = ([&*server].into_iter().chain(arguments.split_whitespace())).collect();
    let command = serde_json::json!(words);
    format!("[apps.app{port}]\ncommand = {command}\nlisten = {port}\n{keys}\n")
}
