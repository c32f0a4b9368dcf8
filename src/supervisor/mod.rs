//! The loop. It holds the parts, and gives what the kernel reports to the one that it concerns.
//! One thread, and nothing in it waits for an app, a client or a disk: that goes to `worker`.
//!
//! docs/architecture.md says which part does what.

mod actions;
mod app;
mod apps;
mod budget;
mod conns;
mod context;
mod control;
mod engine;
mod events;
mod history;
mod ids;
mod instance;
mod limits;
mod needs;
mod observe;
mod processes;
mod reactor;
mod reload;
mod shutdown;
mod sizes;
mod sockets;
mod startup;
mod state_dir;
mod stats;
mod subprocess;
mod systemd;
mod trim;
mod upgrade;
mod wakes;
mod worker;

use std::fs::File;

use anyhow::{Context as _, anyhow};
use log::Level;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGUSR2};
use signal_hook_mio::v1_0::Signals;

pub use self::startup::{Predecessor, Startup};
pub use self::upgrade::{
    ACCEPTANCE, Handover, Invocation, PassedSockets, Program, Successor, Unapplied, check_start,
};

use self::conns::fallback;
use self::context::{Finished, Requester};
use self::control::admin::AdminPorts;
use self::control::commands::{Awaits, Commands};
use self::control::status::Snapshots;
use self::engine::Engine;
use self::events::{Milestone, Rejection};
use self::history::WakeCause;
use self::instance::Instance;
use self::reactor::{Io, Timer, Wakeup};
use self::reload::apply::Reloader;
use self::reload::read::Resolved;
use self::shutdown::{Sequel, Shutdown};
use self::systemd::Systemd;
use self::trim::TrimState;
use self::upgrade::Upgrade;
use crate::policy::{Event, ShutdownMode};
use crate::protocol::{Command, Reply, Request, Snapshot};
use crate::sys::heap;
use crate::sys::process::prefer_short_turns;

/// With more apps than this, a line for each at the start would only make as many log files.
const FEW_APPS: usize = 20;

pub struct Supervisor {
    engine: Engine,
    commands: Commands,
    snapshots: Snapshots,
    admin: AdminPorts,
    reloader: Reloader,
    shutdown: Shutdown,
    upgrade: Upgrade,
    systemd: Option<Systemd>,
    signals: Signals,
    /// zso was started from a terminal.
    had_terminal: bool,
    trim: TrimState,
}

/// A shortage of descriptors must not pass for a terminal that has closed.
fn has_terminal() -> Option<bool> {
    match File::open("/dev/tty").map_err(|error| error.raw_os_error()) {
        Err(Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => None,
        result => Some(result.is_ok()),
    }
}

impl Supervisor {
    /// Returns when every app has stopped and every socket is closed or, for an upgrade, has gone
    /// to the successor.
    pub fn run(mut self) -> anyhow::Result<Option<Successor>> {
        prefer_short_turns();
        let Engine { apps, cx, .. } = &self.engine;
        for app in apps.iter().filter(|_| apps.iter().len() <= FEW_APPS) {
            let addresses = app.bound.addresses().join(", ");
            app.bound
                .log(Level::Info, format_args!("listening on {addresses}"), cx);
        }
        self.settle();
        (self.systemd.iter_mut()).for_each(|it| it.on_ready(&self.engine.apps));
        let (mut wakeups, mut is_eventful) = (Vec::new(), true);
        while !self.is_over() {
            self.end_turn(is_eventful);
            let waited = self.engine.cx.reactor.wait(&mut wakeups);
            waited.context("cannot wait for events")?;
            is_eventful = wakeups
                .iter()
                .any(|&it| it != Wakeup::Timer(Timer::Systemd));
            for wakeup in wakeups.drain(..) {
                match wakeup {
                    Wakeup::Io(io) => self.on_io(io),
                    Wakeup::Timer(timer) => self.on_timer(timer),
                }
                self.settle();
            }
        }
        self.systemd.iter_mut().for_each(Systemd::settle);
        Ok(self.shutdown.is_for_upgrade().then(|| {
            (self.upgrade).into_successor(
                self.engine,
                self.reloader.inherited,
                self.admin,
                self.signals,
            )
        }))
    }

    /// Ask once a turn.
    fn is_over(&mut self) -> bool {
        let is_handing_over =
            self.shutdown.is_for_upgrade() && self.shutdown.are_apps_gone(&self.engine);
        let is_answering = is_handing_over && !self.admin.pause();
        let has_subprocess = !self.reloader.routes.is_idle() || self.upgrade.is_checking();
        !is_answering && !has_subprocess && self.shutdown.is_complete(&mut self.engine)
    }

    /// Delivers what the parts have left for each other, until nothing is left.
    fn settle(&mut self) {
        loop {
            if let Some(milestone) = self.engine.cx.events.next_milestone() {
                self.on_milestone(milestone);
            } else if !self.engine.step()
                && !self.reloader.advance(&mut self.engine)
                && !self.advance_upgrade()
                && !self.shutdown.advance(&mut self.engine)
            {
                return (self.commands).answer_heard(&self.engine.apps, &mut self.engine.cx);
            }
        }
    }

    fn end_turn(&mut self, is_eventful: bool) {
        let Engine { apps, cx, .. } = &mut self.engine;
        if let Some(listener) = cx.state_dir.take_new_control()
            && let Err(error) = self.commands.socket.listen(listener, &cx.reactor)
        {
            log::error!("cannot listen on the new control socket: {error}");
        }
        let is_answering = !self.commands.socket.is_idle() || self.reloader.is_reading();
        if self
            .trim
            .is_due(is_answering, apps.all_asleep(), apps.last_serial())
        {
            cx.shrink();
            heap::trim();
        }
        if let Some(systemd) = &mut self.systemd {
            if self.shutdown.has_begun() && !self.shutdown.is_for_upgrade() {
                systemd.on_stopping();
            }
            systemd.end_turn(
                is_eventful,
                apps,
                self.shutdown.shutdown_mode().is_some(),
                &mut cx.reactor,
            );
        }
    }

    fn on_io(&mut self, io: Io) {
        let (engine, is_stopping) = (&mut self.engine, self.shutdown.has_begun());
        match io {
            Io::Signals => self.on_signals(),
            Io::Arrivals => {
                let has_arrivals = engine.apps.count_arrivals(&mut engine.cx);
                self.settle();
                let Engine { apps, cx, .. } = &mut self.engine;
                let length = has_arrivals.then(|| apps.batch_length()).flatten();
                cx.arrivals.set_batch(length, &mut cx.reactor);
            }
            Io::Worker => {
                while let Some(finished) = self.engine.cx.next_finished() {
                    self.on_finished(finished);
                    self.settle();
                }
            }
            Io::Control => self.commands.socket.accept(&mut engine.cx.reactor),
            Io::Caller(key) => {
                if let Some(request) = self.commands.socket.on_ready(key, &mut engine.cx.reactor) {
                    self.on_request(key, request);
                }
            }
            Io::Admin => {
                for key in self.admin.accept(&mut engine.cx.reactor) {
                    self.on_io(Io::AdminClient(key));
                }
            }
            Io::AdminClient(key) => {
                self.admin
                    .on_client(key, is_stopping, &engine.apps, &mut engine.cx)
            }
            Io::Subprocess => {
                engine.cx.reactor.set_timer(Io::Subprocess, None);
                self.reloader.routes.on_subprocess(&mut engine.cx);
                self.upgrade
                    .on_subprocess(&mut self.commands, &mut engine.cx);
            }
            Io::Connection(key, readable) => engine.on_connection(key, readable),
            Io::Paths => engine.on_paths(),
            Io::Job(key) => engine.on_job(key),
            Io::Trap(id) => engine.with_app(id, |it| it.app.bound.empty_traps(it.cx)),
            Io::Lane(id, lane) => engine.with_app(id, |it| it.on_lane(lane)),
            Io::Output(id) => engine.each_instance(id, Instance::on_output),
            Io::Binds(id) => engine.on_binds(id),
            Io::Notify(id) => engine.each_instance(id, Instance::on_notify),
            Io::Probe(id) => engine.each_instance(id, Instance::on_probe),
        }
    }

    fn on_timer(&mut self, timer: Timer) {
        let engine = &mut self.engine;
        match timer {
            Timer::Io(io) => self.on_io(io),
            Timer::Policy(id) => engine.cx.events.post(id, Event::Tick),
            Timer::Memory(id) => {
                if let Some(app) = engine.apps.get(id) {
                    engine.arbiter.measure(app, &mut engine.cx);
                }
            }
            Timer::Thaw(id) => engine.each_instance(id, Instance::advance_thaw),
            Timer::Offline(id) => {
                let is_stopping = self.shutdown.shutdown_mode().is_some();
                engine.with_app(id, |it| {
                    self.commands.end_offline_delay(it.app, is_stopping, it.cx)
                });
            }
            Timer::Wakes => wakes::look_up(&mut engine.cx),
            Timer::Commands => {
                (self.commands).advance(self.shutdown.shutdown_mode().is_some(), engine)
            }
            Timer::Progress if self.commands.socket.is_idle() => self.shutdown.log_progress(engine),
            Timer::Progress => self
                .commands
                .report_progress(self.shutdown.is_announced(), engine),
            Timer::Status => {
                if let Some((requester, snapshot)) =
                    self.snapshots.advance(self.shutdown.has_begun(), engine)
                {
                    self.on_snapshot(requester, snapshot);
                }
            }
            Timer::Report => {
                self.admin
                    .advance(&mut self.snapshots, &engine.apps, &mut engine.cx.reactor)
            }
            Timer::Repair => engine.repair(),
            // They are looked at after every turn.
            Timer::Shutdown | Timer::Fleet | Timer::Systemd => {}
        }
    }

    fn on_finished(&mut self, finished: Finished) {
        let engine = &mut self.engine;
        match finished {
            Finished::EnvFile(reader, variables) => engine.on_env_file(reader, variables),
            Finished::FallbackFile(id, keys, content) => {
                let app = engine.apps.get(id).map(|app| &app.bound);
                fallback::on_file(app, keys, content, &mut engine.conns, &mut engine.cx);
            }
            Finished::Memory(id, sizes, took) => {
                if let Some(app) = engine.apps.get(id) {
                    engine
                        .arbiter
                        .on_measured(app, &sizes, took, &mut engine.cx);
                }
            }
            Finished::Sockets(requester, table) => {
                (self.snapshots).on_sockets(requester, *table, &mut engine.cx.reactor)
            }
            Finished::Clients(clients, took) => {
                wakes::on_clients(clients, took, &engine.apps, &mut engine.cx)
            }
            Finished::Sizes(sizes, took) => {
                (engine.sizes).on_measured(&sizes, took, &engine.apps, &mut engine.cx)
            }
            Finished::Snapshot(requester, snapshot) => self.on_snapshot(requester, *snapshot),
            Finished::ProgramSearch(id, is_found) => engine.with_app(id, |it| {
                conns::per_connection::on_program_search(is_found, &it.app.bound, it.conns, it.cx)
            }),
            Finished::Closed => {}
            Finished::Config(read) => {
                let outcome = match self.shutdown.shutdown_mode() {
                    Some(_) => Err(Rejection::Failed(anyhow!("zso is stopping"))),
                    None => read.and_then(|resolved| self.reload(resolved)),
                };
                self.reloader.conclude(outcome, &mut self.engine.cx);
                self.trim = TrimState::AfterReload;
            }
            Finished::Routes(result) => self.reloader.routes.on_written(result),
            Finished::Hibernation(id, event) => {
                if let Some((instance, app)) = engine.apps.instance_mut(id) {
                    instance.on_hibernation(event, app, &mut engine.cx);
                }
            }
            Finished::Move(id, result) => {
                // The policy has to hear all that was said of the old lane first.
                engine.apps.count_arrivals(&mut engine.cx);
                self.settle();
                self.engine.with_app(id.app, |it| it.on_moved(id, result));
            }
        }
    }

    fn on_signals(&mut self) {
        for signal in self.signals.pending().collect::<Vec<_>>() {
            match signal {
                SIGCHLD => self.engine.on_child_signal(),
                SIGHUP if self.had_terminal && has_terminal() == Some(false) => {
                    self.stop(ShutdownMode::Drain)
                }
                SIGHUP => self.reloader.request(),
                SIGUSR2 => self.stop_for(Sequel::Restart),
                _ if self.shutdown.has_begun() && !self.shutdown.is_for_upgrade() => {
                    self.stop(ShutdownMode::Abort)
                }
                // Whoever sent it may send KILL in a few seconds, and only systemd gives more time.
                _ if self.systemd.is_none() => self.stop(ShutdownMode::Brief),
                _ => self.stop(ShutdownMode::Drain),
            }
        }
    }

    fn on_request(&mut self, caller: usize, request: Request) {
        let (commands, Engine { apps, cx, .. }) = (&mut self.commands, &mut self.engine);
        match request {
            Request::Status {
                apps: names,
                details,
            } => {
                if let Some(ids) = commands.find(caller, &names, apps, &mut cx.reactor) {
                    (self.snapshots).request(
                        Requester::Caller(caller),
                        ids,
                        details,
                        &mut cx.reactor,
                    );
                }
            }
            Request::Shutdown { now } => {
                commands.wait(caller, Awaits::Shutdown, &mut cx.reactor);
                self.stop(if now {
                    ShutdownMode::Now
                } else {
                    ShutdownMode::Drain
                });
            }
            Request::Reload => {
                commands.wait(caller, Awaits::NextReload, &mut cx.reactor);
                self.reloader.request();
            }
            Request::Upgrade if !self.shutdown.has_begun() || self.shutdown.is_for_upgrade() => {
                self.upgrade.request(caller, commands, cx)
            }
            Request::Upgrade => commands.refuse_while_stopping(caller, &mut cx.reactor),
            Request::Command { .. } if self.shutdown.shutdown_mode().is_some() => {
                commands.refuse_while_stopping(caller, &mut cx.reactor)
            }
            Request::Command {
                command,
                apps: names,
            } => {
                if let Some(ids) = commands.find(caller, &names, apps, &mut cx.reactor) {
                    commands.command(caller, command, &ids, &mut self.engine);
                }
            }
        }
    }

    fn on_milestone(&mut self, milestone: Milestone) {
        match (&milestone, &mut self.systemd) {
            (Milestone::ReloadBegun, Some(systemd)) => systemd.on_reloading(),
            (Milestone::ReloadChecked(_), Some(systemd)) => systemd.on_ready(&self.engine.apps),
            (&Milestone::Installed(id, was_awake), _) => self.engine.with_app(id, |it| {
                let resume = if was_awake {
                    it.cx.wakes.expect(id, WakeCause::Named("a reload"));
                    Event::Command(Command::Wake)
                } else {
                    Event::Tick
                };
                it.cx
                    .events
                    .post(id, self.shutdown.adopt(it.app).unwrap_or(resume));
            }),
            _ => {}
        }
        self.commands.on_milestone(milestone, &mut self.engine);
    }

    fn on_snapshot(&mut self, requester: Requester, mut snapshot: Snapshot) {
        snapshot.routes = self.reloader.routes.snapshot();
        self.upgrade.describe(&mut snapshot);
        let reactor = &mut self.engine.cx.reactor;
        match requester {
            Requester::Caller(key) => {
                for reply in [Reply::Snapshot(snapshot), Reply::End] {
                    self.commands.socket.reply(key, &reply, reactor);
                }
            }
            Requester::Admin => self.admin.on_snapshot(snapshot, reactor),
        }
    }

    fn apply(&mut self, resolved: Resolved) -> Result<(), Rejection> {
        self.reloader
            .apply(resolved, &mut self.engine, |settings, cx| {
                self.admin.configure(settings, cx)?;
                self.commands.offline_delay = settings.offline_delay;
                Ok(())
            })
    }

    fn reload(&mut self, resolved: Resolved) -> Result<(), Rejection> {
        match self.upgrade.unapplied {
            Some(_) => self.resume(resolved)?,
            None => self.apply(resolved)?,
        }
        self.upgrade.error = None;
        Ok(())
    }

    /// Returns whether the apps have begun to stop for it.
    fn advance_upgrade(&mut self) -> bool {
        let is_due = self.reloader.is_idle()
            && self
                .upgrade
                .advance(&self.admin, &mut self.commands, &mut self.engine);
        if is_due {
            self.stop_for(Sequel::Upgrade);
        }
        is_due
    }

    fn stop_for(&mut self, sequel: Sequel) {
        self.upgrade.cancel(&mut self.commands, &mut self.engine.cx);
        let routed = self.reloader.routes.calls(&self.engine.apps);
        self.shutdown
            .request_sequel(sequel, routed, &mut self.engine);
    }

    fn stop(&mut self, shutdown_mode: ShutdownMode) {
        self.upgrade.cancel(&mut self.commands, &mut self.engine.cx);
        if shutdown_mode >= ShutdownMode::Now {
            self.reloader.routes.cancel(&mut self.engine.cx);
        }
        (self.shutdown).request(shutdown_mode, self.commands.offline_delay, &mut self.engine);
    }
}
