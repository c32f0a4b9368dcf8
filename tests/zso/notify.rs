//! What `zso run` tells a service manager, and what it takes from one, with a test as the manager.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::chown;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::rig::{
    DEADLINE, Project, Running, assert_mentions, declare, holds_for, processes, wait_for,
};

struct Manager {
    socket: UnixDatagram,
    name: String,
}

impl Manager {
    fn at_path(project: &Project) -> Manager {
        let path = project.root().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        chown(&path, Some(project.uid()), None).unwrap();
        Manager {
            socket,
            name: path.display().to_string(),
        }
    }

    fn at_abstract_name(project: &Project) -> Manager {
        let name = project.root().display().to_string();
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
        Manager {
            socket: socket.unwrap(),
            name: format!("@{name}"),
        }
    }

    fn command(&self, project: &Project) -> Command {
        let mut command = project.command("zso run");
        command.env("NOTIFY_SOCKET", &self.name);
        command
    }

    /// The next message that has `text`.
    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        self.socket.set_read_timeout(Some(DEADLINE)).unwrap();
        wait_for(text, || {
            let mut buffer = [0; 4096];
            let length = self.socket.recv(&mut buffer).expect("no message came");
            Some(String::from_utf8_lossy(&buffer[..length]).into_owned())
                .filter(|message| message.contains(text))
        })
    }
}

#[test]
fn the_manager_hears_of_the_start_each_reload_and_the_stop() {
    for open in [Manager::at_path, Manager::at_abstract_name] {
        let (project, web) = declare("test-server", "");
        let manager = open(&project);
        let zso = Running::spawn(&mut manager.command(&project));
        assert_mentions(&manager.wait_for("READY=1"), &["STATUS=1 asleep"]);
        let environment = web.get("/").facts().env;
        assert_ne!(environment.get("NOTIFY_SOCKET"), Some(&manager.name));
        manager.wait_for("STATUS=1 running (web)");

        // A reload that fails ends too.
        for keys in ["idleTimeout = 600", "idleTimout = 600"] {
            project.declare("test-server", &web, keys);
            zso.signal(Signal::SIGHUP);
            assert_mentions(&manager.wait_for("RELOADING=1"), &["MONOTONIC_USEC="]);
            manager.wait_for("READY=1");
        }

        let in_flight = project.request_in_flight(&web);
        zso.signal(Signal::SIGTERM);
        manager.wait_for("STOPPING=1");
        manager.wait_for("EXTEND_TIMEOUT_USEC=");
        manager.wait_for("EXTEND_TIMEOUT_USEC=");
        project.open_gate();
        in_flight.reply().served();
        manager.wait_for("BARRIER=1");
        zso.wait().succeeds();
    }
}

#[test]
fn a_manager_that_reads_nothing_delays_no_client() {
    let project = Project::new();
    let apps = (0..700).map(|n| format!("[apps.a{n}]\ncommand = 'test-server'\nlisten = 0\n"));
    project.configure(apps.collect::<String>());
    let manager = Manager::at_abstract_name(&project);
    let zso = Running::spawn(&mut manager.command(&project));
    project.wait_for_supervisor();
    project.app("a699").address(0).get("/");
    for _ in 0..700 {
        manager.wait_for("FDSTORE=1");
    }
    drop(manager);
    zso.signal(Signal::SIGTERM);
    zso.wait().succeeds();
}

#[test]
fn asleep_zso_wakes_only_for_a_watchdog_that_is_its_own() {
    let (project, _) = declare("test-server", "");
    let manager = Manager::at_path(&project);
    let mut command = manager.command(&project);
    let zso = Running::spawn(command.env("WATCHDOG_USEC", "100000"));
    for _ in 0..3 {
        manager.wait_for("WATCHDOG=1");
    }
    zso.signal(Signal::SIGTERM);
    manager.wait_for("BARRIER=1");
    zso.wait().succeeds();

    let zso = Running::spawn(command.env("WATCHDOG_PID", "1"));
    manager.wait_for("READY=1");
    let switches = wait_for("a quiet half second", || {
        let before = processes::context_switches(zso.pid());
        std::thread::sleep(std::time::Duration::from_millis(500));
        (processes::context_switches(zso.pid()) == before).then_some(before)
    });
    holds_for(1.5, "zso sleeps", || {
        processes::context_switches(zso.pid()) == switches
    });
    drop(manager);
}

#[test]
fn usr2_with_no_manager_serves_the_queue() {
    let (project, web) = declare("test-server --exit-after 1", "");
    let zso = project.run("");
    let (in_flight, queued) = (project.request_in_flight(&web), web.send("/"));
    zso.signal(Signal::SIGUSR2);
    zso.wait_for_output("stopping");
    project.open_gate();
    in_flight.reply().served();
    queued.reply().served();
    zso.wait().succeeds();
}

/// `zso run` with the listener as descriptor 3 and a file as 4, which are counted as `count`.
fn run_with(project: &Project, listener: TcpListener, count: u32) -> Running {
    let script =
        format!("LISTEN_PID=$$ LISTEN_FDS={count} exec zso run 3<&0 4<zso.toml </dev/null");
    Running::with_input(
        project.command("sh -c").arg(script),
        OwnedFd::from(listener),
    )
}

#[test]
fn an_inherited_listener_is_served_with_its_queue_and_other_descriptors_are_reported() {
    let project = Project::keeping_privileges();
    let web = project.address();
    project.declare("test-server", &web, "");
    let listener = TcpListener::bind(web.to_string()).unwrap();
    let queued = web.send("/");
    let zso = run_with(&project, listener, 1_000_000);
    queued.reply().served();
    zso.wait_for_output("ignoring the descriptor");
    web.get("/");
    project.wait_for_app("web", |web| web.connections == 2);
    project.zso("restart web").succeeds();
    web.get("/");
    project.stop();
}
