//! The peers as contenders, with their throttles raised and their optional work turned off.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use nix::unistd::geteuid;

use crate::client::{Call, Reuse};
use crate::lab::{Lab, PATH};
use crate::manager::Manager;
use crate::rig::Project;
use crate::tool::{Shape, Tool, command_in};

/// What the server gets. Either way it answers one client and exits.
#[derive(Clone, Copy, PartialEq)]
pub enum Gives {
    Listener,
    Connection,
}

/// The floor: no activator at all. The client, which knows when it connects, spawns the server.
pub struct Bare {
    port: u16,
    command: Command,
}

impl Bare {
    pub const NAME: &str = "bare spawn";

    /// Rust's `Command` is one call of `posix_spawn` here.
    pub fn new(lab: &Lab, habit: &str) -> Result<Bare> {
        let port = lab.ports(1).start;
        let listener = OwnedFd::from(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?);
        let mut command = Command::new(&lab.server);
        command.args(["stdin", habit]).stdin(listener);
        command.env_clear().env("PATH", PATH);
        Ok(Bare { port, command })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn spawn(&mut self) -> Result<Child> {
        Ok(self.command.spawn()?)
    }

    /// Milliseconds to the first byte, with the same pause after it that the others get.
    pub fn wake(&mut self) -> Result<f64> {
        let mut call = Call::new(self.port, "/", Reuse::Close)?;
        let mut server = self.spawn()?;
        let answer = call.answer()?;
        server.wait()?;
        sleep(Duration::from_millis(1));
        Ok(answer.milliseconds)
    }
}

/// The server on a port that it binds itself.
pub fn alone(lab: &Lab, name: &str, habit: &str) -> Result<Tool> {
    let ports = lab.ports(1);
    let mut command = command_in(&lab.home(&ports)?, &lab.server);
    command.args([&ports.start.to_string(), habit]);
    Tool::start(lab, name, ports, &mut command, Shape::Foreground)
}

pub fn xinetd(lab: &Lab, ports: Range<u16>, gives: Gives) -> Result<Tool> {
    let (wait, arguments) = match gives {
        Gives::Listener => ("yes", "stdin once"),
        Gives::Connection => ("no", "connection"),
    };
    let (server, user) = (lab.server.display(), geteuid());
    let service = |port| {
        format!(
            "service app{port}\n{{\n type = UNLISTED\n flags = IPv4 NOLIBWRAP\n port = {port}\n \
             socket_type = stream\n protocol = tcp\n wait = {wait}\n user = {user}\n \
             server = {server}\n server_args = {arguments}\n}}\n"
        )
    };
    let defaults = "defaults\n{\n bind = 127.0.0.1\n instances = UNLIMITED\n \
                    per_source = UNLIMITED\n cps = 1000000 1\n}\n";
    let home = lab.home(&ports)?;
    let services: String = ports.clone().map(service).collect();
    fs::write(home.join("xinetd.conf"), defaults.to_owned() + &services)?;
    let mut command = command_in(&home, "xinetd");
    command.args(["-dontfork", "-f", "xinetd.conf", "-filelog", "output"]);
    Tool::start(lab, "xinetd", ports, &mut command, Shape::Foreground)
}

/// With [`Gives::Listener`] it becomes the server, so it is good for one client.
pub fn socket_activate(lab: &Lab, ports: Range<u16>, gives: Gives) -> Result<Tool> {
    let mut command = activator(lab, &ports)?;
    let name = if gives == Gives::Listener {
        command.arg(&lab.server).args(["fds", "once"]);
        "systemd-socket-activate"
    } else {
        command.args(["--accept", "--inetd"]);
        command.arg(&lab.server).arg("connection");
        "socket-activate --accept"
    };
    Tool::start(lab, name, ports, &mut command, Shape::Foreground)
}

pub fn socket_proxyd(lab: &Lab, upstream: &Tool) -> Result<Tool> {
    let ports = lab.ports(1);
    let mut command = activator(lab, &ports)?;
    // It counts on systemd to ignore PIPE for it, or a client that hangs up kills it.
    command.args(["env", "--ignore-signal=PIPE"]);
    command.args(["/lib/systemd/systemd-socket-proxyd", "-c", "10000"]);
    command.arg(format!("127.0.0.1:{}", upstream.port()));
    Tool::start(lab, "socket-proxyd", ports, &mut command, Shape::Foreground)
}

fn activator(lab: &Lab, ports: &Range<u16>) -> Result<Command> {
    let mut command = command_in(&lab.home(ports)?, "systemd-socket-activate");
    command.arg(format!("--listen=127.0.0.1:{}", ports.start));
    command.env("SYSTEMD_LOG_LEVEL", "warning");
    Ok(command)
}

/// A socket unit and a service for each port. Its time to listen starts when the manager is up.
pub fn systemd(lab: &Lab, ports: Range<u16>, gives: Gives) -> Result<Option<Tool>> {
    if !lab.privileged {
        return Ok(None);
    }
    // The manager borrows it. Its folder goes with the row's.
    let project: &Project = Box::leak(Box::new(Project::keeping_privileges()));
    let manager = Manager::boot(project, "user/zso.service");
    let (accept, template, run) = match gives {
        Gives::Listener => ("", "", "fds once"),
        Gives::Connection => (
            "Accept=yes\nMaxConnections=10000\n",
            "@",
            "connection\nStandardInput=socket",
        ),
    };
    let unit = "[Unit]\nDefaultDependencies=no\nStartLimitIntervalSec=0\n";
    let server = lab.server.display();
    let mut target = unit.to_owned();
    for port in ports.clone() {
        let socket = format!("ListenStream=127.0.0.1:{port}\nTriggerLimitIntervalSec=0\n{accept}");
        project.write(
            format!("../units/app{port}.socket"),
            format!("{unit}[Socket]\n{socket}PollLimitIntervalSec=0\n"),
        );
        project.write(
            format!("../units/app{port}{template}.service"),
            format!("{unit}[Service]\nExecStart=-\"{server}\" {run}\n"),
        );
        target += &format!("Requires=app{port}.socket\nAfter=app{port}.socket\n");
    }
    manager.add("apps.target", &target);
    let mut command = project.command("systemctl --user start apps.target");
    command.env("XDG_RUNTIME_DIR", project.root().join("run/user"));
    Tool::start(lab, "systemd", ports, &mut command, Shape::Managed(manager)).map(Some)
}
