//! A contender that is running: zso, a peer, or the server alone. Killed when dropped.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::gauge;
use crate::lab::{Lab, PATH, milliseconds_since, wait_until};
use crate::manager::Manager;
use crate::rig::processes;

pub struct Tool {
    pub name: String,
    pub ports: Range<u16>,
    /// Its own processes, as they were before any app ran.
    pub pids: Vec<u32>,
    /// From the spawn until every port listened.
    pub milliseconds_to_listen: f64,
    /// Those and their lasting children, such as systemd's journal.
    household: Vec<u32>,
    home: PathBuf,
    child: Child,
    /// Stops its own processes when dropped.
    manager: Option<Manager<'static>>,
}

/// Where a tool's own processes are, once it listens.
pub enum Shape {
    Foreground,
    /// The command exits and leaves them behind.
    Daemon,
    /// The command is an order to this systemd.
    Managed(Manager<'static>),
}

/// A command whose processes can be told from those of other tools.
pub fn command_in(home: &Path, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir(home).env_clear();
    command.env("PATH", PATH).env("TEST_ROOT", home);
    command
}

impl Tool {
    pub fn start(
        lab: &Lab,
        name: &str,
        ports: Range<u16>,
        command: &mut Command,
        shape: Shape,
    ) -> Result<Tool> {
        let home = lab.home(&ports)?;
        let log = home.join("output");
        let file = File::create(&log)?;
        (command.stdin(Stdio::null()))
            .stdout(file.try_clone()?)
            .stderr(file);
        let sockets = gauge::tcp_sockets()? + ports.len();
        let start = Instant::now();
        let mut tool = Tool {
            child: (command.spawn()).with_context(|| format!("cannot run {name}"))?,
            name: name.into(),
            ports,
            pids: Vec::new(),
            milliseconds_to_listen: 0.0,
            household: Vec::new(),
            home,
            manager: None,
        };
        let failure = || format!("{name}: {}", fs::read_to_string(&log).unwrap_or_default());
        wait_until("its ports", || {
            let exit = tool.child.try_wait()?;
            ensure!(exit.is_none_or(|status| status.success()), "it exited");
            Ok(gauge::tcp_sockets()? >= sockets)
        })
        .with_context(failure)?;
        tool.milliseconds_to_listen = milliseconds_since(start);
        if !matches!(shape, Shape::Foreground) {
            ensure!(tool.child.wait()?.success(), failure());
        }
        tool.pids = match shape {
            Shape::Foreground => vec![tool.child.id()],
            Shape::Daemon => processes::under(&tool.home),
            Shape::Managed(manager) => vec![tool.manager.insert(manager).pid()],
        };
        tool.household = gauge::families(&tool.pids)?;
        ensure!(!tool.pids.is_empty(), "{name} has no process");
        Ok(tool)
    }

    pub fn port(&self) -> u16 {
        self.ports.start
    }

    /// Waits until its apps are gone and it has tidied up after them, so that the next client
    /// finds it cold.
    pub fn settle(&self) -> Result<()> {
        wait_until(&format!("the apps of {} to end", self.name), || {
            let all = gauge::families(&self.pids)?;
            Ok(all.iter().all(|pid| self.household.contains(pid)))
        })?;
        self.fall_silent()
    }

    /// Waits for a millisecond in which it does nothing, so that the next contender has the machine.
    pub fn fall_silent(&self) -> Result<()> {
        wait_until(&format!("{} to come to rest", self.name), || {
            let before = gauge::cpu_time(&self.household)?;
            sleep(Duration::from_millis(1));
            let busy = self.household.iter().any(|&pid| gauge::is_runnable(pid));
            Ok(!busy && gauge::cpu_time(&self.household)? == before)
        })
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        let all = processes::under(&self.home);
        for &pid in &all {
            processes::signal(pid, Signal::SIGKILL);
        }
        let _ = self.child.wait();
        // A process closes its sockets after it has lost its program, and before it is reaped.
        let gone = |pid: &u32| processes::read(*pid, "stat").is_empty();
        let _ = wait_until("its end", || Ok(all.iter().all(gone)));
    }
}
