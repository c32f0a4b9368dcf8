//! Builds the supervisor: takes the sockets that it has inherited, and binds the others.

use std::rc::Rc;

use anyhow::{Context as _, anyhow};
use mio::Interest;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::SigSet;
use signal_hook_mio::v1_0::Signals;

use super::context::Context;
use super::control::admin::AdminPorts;
use super::control::commands::Commands;
use super::control::status::Snapshots;
use super::engine::Engine;
use super::events::Rejection;
use super::reactor::Io;
use super::reload::apply::Reloader;
use super::reload::read::{Resolved, resolve};
use super::shutdown::Shutdown;
use super::state_dir::StateDir;
use super::systemd::Systemd;
use super::trim::TrimState;
use super::upgrade::{PassedSockets, Program, SIGNALS, Unapplied, Upgrade, rehearse};
use super::{Supervisor, has_terminal};
use crate::config::{AppConfig, Config};
use crate::listen::{self, InheritedSockets};
use crate::policy::Event;
use crate::process::ProcessTracker;
use crate::protocol::Command;
use crate::state::{Lock, Logs, StateFolder};
use crate::sys::heap;

/// How a supervisor has come to be.
pub struct Startup {
    pub program: Program,
    pub predecessor: Option<Predecessor>,
}

/// What the supervisor before an upgrade has left.
#[derive(Default)]
pub struct Predecessor {
    pub sockets: PassedSockets,
    pub unapplied: Unapplied,
    pub error: Option<String>,
    /// The file has gone bad since its check, so the sockets are only held, for a reload.
    pub awaits_reload: bool,
}

impl Supervisor {
    /// Binds every socket. Call it before any thread is started.
    pub fn new(
        config: Config,
        folder: StateFolder,
        lock: Rc<Lock>,
        logs: Logs,
        tag: u32,
        Startup {
            program,
            predecessor,
        }: Startup,
    ) -> anyhow::Result<Supervisor> {
        heap::use_one_arena();
        let (is_upgrade, predecessor) = (predecessor.is_some(), predecessor.unwrap_or_default());
        let inherited = InheritedSockets::take(predecessor.sockets.apps);
        let tracker = ProcessTracker::new(tag)?;
        let systemd = logs.is_foreground().then(Systemd::connect).flatten();
        let mut cx = Context::new(tracker, logs, StateDir::open(folder, lock)?)?;
        cx.store = systemd.as_ref().map(Systemd::store);
        let mut signals = Signals::new(SIGNALS.map(|signal| signal as i32))?;
        SigSet::from_iter(SIGNALS).thread_unblock()?;
        (cx.reactor.registry()).register(&mut signals, Io::Signals.into(), Interest::READABLE)?;
        let mut commands = Commands::default();
        (cx.state_dir.folder().listen_control())
            .and_then(|listener| commands.socket.listen(listener, &cx.reactor))
            .context("cannot open the control socket")?;

        // Growing the table of descriptors stalls a process with threads for milliseconds.
        let addresses: usize = config.apps.iter().map(|app| app.listen.len()).sum();
        let highest = FcntlArg::F_DUPFD_CLOEXEC((2 * addresses + 1000) as i32);
        if let Ok(fd) = fcntl(&**cx.state_dir.dir(), highest) {
            nix::unistd::close(fd)?;
        }
        // Closing any copy of the descriptor would end the watch.
        cx.state_dir.watch();
        let admin = AdminPorts::inherit(predecessor.sockets.admin, &cx.reactor);

        let mut supervisor = Supervisor {
            engine: Engine::new(cx),
            commands,
            snapshots: Snapshots::default(),
            admin,
            reloader: Reloader::new(inherited),
            shutdown: Shutdown::default(),
            upgrade: Upgrade::new(program, predecessor.error),
            systemd,
            signals,
            had_terminal: has_terminal() == Some(true),
            trim: TrimState::AfterReload,
        };
        supervisor.upgrade.unapplied = Some(predecessor.unapplied);
        match predecessor.awaits_reload {
            true => supervisor.apply(resolve(config)?)?,
            false => supervisor.apply_first(resolve(config)?)?,
        }
        supervisor.reloader.routes.write_now();
        match supervisor.reloader.routes.error() {
            // After an upgrade, clients are waiting on the sockets.
            Some(error) if !is_upgrade => Err(anyhow!("{error}")),
            Some(_) | None => Ok(supervisor),
        }
    }

    /// Applies the first good file after an upgrade that has found a bad one.
    pub(super) fn resume(&mut self, resolved: Resolved) -> Result<(), Rejection> {
        if let Some(unapplied) = &self.upgrade.unapplied {
            // A plan that fails would close the lanes that it has taken.
            let folder = self.engine.cx.state_dir.folder();
            rehearse(&resolved, &unapplied.addresses, folder).map_err(Rejection::Failed)?;
        }
        self.apply_first(resolved)
    }

    fn apply_first(&mut self, resolved: Resolved) -> Result<(), Rejection> {
        self.close_unwanted_sockets(&resolved.config.apps);
        self.apply(resolved)?;
        let stopped = self
            .upgrade
            .unapplied
            .take()
            .unwrap_or_default()
            .out_of_service;
        let Engine { apps, cx, .. } = &mut self.engine;
        for app in stopped.iter().filter_map(|name| apps.by_name(name)) {
            (cx.events).post(app.id(), Event::Command(Command::Stop { now: true }));
        }
        Ok(())
    }

    /// Inherited lanes that the file no longer has may be in the way of new sockets.
    fn close_unwanted_sockets(&mut self, apps: &[AppConfig]) {
        let cx = &self.engine.cx;
        let paths = self.reloader.inherited.prune(apps, cx.store.as_deref());
        if cx
            .store
            .as_ref()
            .is_some_and(|it| !it.changes.borrow().is_empty())
        {
            self.systemd.iter_mut().for_each(Systemd::settle);
        }
        listen::remove_paths(&paths, cx.state_dir.dir());
    }
}
