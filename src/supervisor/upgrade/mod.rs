//! `zso upgrade`: the supervisor becomes the program that is now installed, and keeps its pid, its
//! lock and its sockets.
//!
//! That program first checks the file, while this one serves as before. Then the apps stop as for
//! a restart by systemd, and the lanes go through the exec under the names of systemd's store.

mod handover;
mod program;
mod rehearsal;

use std::os::fd::AsFd;

use signal_hook_mio::v1_0::Signals;

pub use handover::{ACCEPTANCE, Handover, Invocation, PassedSockets, SIGNALS, Successor};
pub use program::Program;
pub use rehearsal::{check_start, rehearse};

use self::program::FileVersion;
use super::apps::Apps;
use super::context::Context;
use super::control::admin::AdminPorts;
use super::control::commands::{Awaits, Commands};
use super::engine::Engine;
use super::subprocess::{Completed, Subprocess};
use crate::listen::{self, InheritedSockets};
use crate::process::Launch;
use crate::protocol::{Reply, Snapshot};

/// With which a command exits for a bad file.
const BAD_FILE: i32 = 2;

pub struct Upgrade {
    program: Program,
    stage: Stage,
    /// The commands that wait for the check.
    callers: Vec<usize>,
    /// Of the program, when its check began.
    checked: Option<FileVersion>,
    /// What went wrong in the upgrade that started this program.
    pub error: Option<String>,
    /// Until this program has applied a file.
    pub unapplied: Option<Unapplied>,
}

/// What a handover says of the apps of the last program.
#[derive(Default)]
pub struct Unapplied {
    pub addresses: Vec<String>,
    pub out_of_service: Vec<String>,
}

enum Stage {
    Idle,
    Requested,
    Checking(Subprocess),
    Accepted,
    Stopping,
}

impl Upgrade {
    pub fn new(program: Program, error: Option<String>) -> Upgrade {
        Upgrade {
            program,
            stage: Stage::Idle,
            callers: Vec::new(),
            checked: None,
            error,
            unapplied: None,
        }
    }

    pub fn describe(&self, snapshot: &mut Snapshot) {
        let path = || self.program.path.display().to_string();
        snapshot.replaced_program = self.program.is_replaced().then(path);
        snapshot.upgrade_error = self.error.clone();
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.stage, Stage::Checking(_))
    }

    /// A caller that comes while one is under way waits for the same.
    pub fn request(&mut self, caller: usize, commands: &mut Commands, cx: &mut Context) {
        match self.stage {
            Stage::Stopping => return commands.wait(caller, Awaits::Upgrade, &mut cx.reactor),
            Stage::Idle => self.stage = Stage::Requested,
            Stage::Requested | Stage::Checking(_) | Stage::Accepted => {}
        }
        self.callers.push(caller);
    }

    /// Call it only between reloads. Returns whether the apps are to stop now.
    pub fn advance(
        &mut self,
        admin: &AdminPorts,
        commands: &mut Commands,
        engine: &mut Engine,
    ) -> bool {
        match self.stage {
            Stage::Requested => match self.start_check(admin, engine) {
                Ok(check) => self.stage = Stage::Checking(check),
                Err(error) => {
                    let error = format!("cannot run {}: {error}", self.program.path.display());
                    self.refuse(Reply::Refused, &error, commands, &mut engine.cx);
                }
            },
            Stage::Accepted => {
                for caller in self.callers.drain(..) {
                    commands.wait(caller, Awaits::Upgrade, &mut engine.cx.reactor);
                }
                self.stage = Stage::Stopping;
                return true;
            }
            Stage::Idle | Stage::Checking(_) | Stage::Stopping => {}
        }
        false
    }

    fn handover(&self, cx: &Context) -> Handover {
        let (folder, is_foreground) = (cx.state_dir.folder(), cx.logs.is_foreground());
        let mut handover = Handover::new(&self.program.path, folder, is_foreground);
        if let Some(unapplied) = &self.unapplied {
            handover.addresses = unapplied.addresses.clone();
            handover.out_of_service = unapplied.out_of_service.clone();
        }
        handover
    }

    fn start_check(
        &mut self,
        admin: &AdminPorts,
        engine: &mut Engine,
    ) -> std::io::Result<Subprocess> {
        let Engine { apps, cx, .. } = engine;
        let mut handover = self.handover(cx);
        handover.addresses.extend(held_addresses(apps, admin));
        self.checked = FileVersion::of(&self.program.path);
        let argv = vec![self.program.path.display().to_string(), "check".to_owned()];
        let mut launch = Launch::as_supervisor(argv, "/".as_ref());
        launch.set(handover::VARIABLE, handover::CHECK);
        // For a program that knows nothing of handovers, and must not look for another file.
        if let Some(file) = cx.state_dir.folder().source().as_file() {
            launch.set("ZSO_CONFIG", file);
        }
        Subprocess::start(launch, Some(handover.to_file()?.as_fd()), cx)
    }

    pub fn on_subprocess(&mut self, commands: &mut Commands, cx: &mut Context) {
        if let Stage::Checking(check) = &mut self.stage
            && let Some(completed) = check.poll(cx)
        {
            self.on_checked(&completed, commands, cx);
        }
    }

    fn on_checked(&mut self, check: &Completed, commands: &mut Commands, cx: &mut Context) {
        let program = self.program.path.display();
        let version = check
            .output
            .lines()
            .find_map(|it| it.strip_prefix(ACCEPTANCE));
        match (&check.result, version) {
            (Ok(()), Some(version)) => {
                let line = format!("upgrading to {program} ({version})");
                log::info!("{line}");
                for &caller in &self.callers {
                    (commands.socket).reply(
                        caller,
                        &Reply::Progress(line.clone()),
                        &mut cx.reactor,
                    );
                }
                self.stage = Stage::Accepted;
            }
            (Ok(()), None) => {
                let error = format!("{program} is not a version of zso that can take over");
                self.refuse(Reply::Refused, &error, commands, cx);
            }
            (Err(cause), _) => {
                let error = format!(
                    "the check by {program} failed: {cause}{}",
                    check.quoted_output()
                );
                let reply = if check.code == Some(BAD_FILE) {
                    Reply::BadFile
                } else {
                    Reply::Refused
                };
                self.refuse(reply, &error, commands, cx);
            }
        }
    }

    /// For when zso is told to stop.
    pub fn cancel(&mut self, commands: &mut Commands, cx: &mut Context) {
        let why = "zso is stopping";
        match &mut self.stage {
            Stage::Checking(check) => check.cancel(why, cx),
            Stage::Requested | Stage::Accepted => self.refuse(Reply::Refused, why, commands, cx),
            Stage::Idle | Stage::Stopping => {}
        }
    }

    fn refuse(
        &mut self,
        reply: fn(String) -> Reply,
        error: &str,
        commands: &mut Commands,
        cx: &mut Context,
    ) {
        let error = format!("cannot upgrade, so nothing has changed: {error}");
        log::error!("{error}");
        for caller in self.callers.drain(..) {
            (commands.socket).reply(caller, &reply(error.clone()), &mut cx.reactor);
        }
        self.stage = Stage::Idle;
    }

    /// Takes the sockets from the parts of a supervisor whose apps have stopped.
    pub fn into_successor(
        self,
        Engine { mut apps, cx, .. }: Engine,
        inherited: InheritedSockets,
        admin: AdminPorts,
        signals: Signals,
    ) -> Successor {
        let mut handover = self.handover(&cx);
        handover.addresses.extend(held_addresses(&apps, &admin));
        let mut sockets = Vec::from_iter(inherited.into_descriptors());
        for app in apps.iter_mut() {
            if !app.policy.is_in_service() || app.is_going_offline {
                handover.out_of_service.push(app.name().to_owned());
            }
            for (index, listener) in app.bound.listeners.iter_mut().enumerate() {
                sockets.extend(listener.take_lanes(listen::key(&app.bound.config, index)));
            }
        }
        Successor {
            handover,
            checked: self.checked,
            sockets: PassedSockets {
                apps: sockets,
                admin: admin.into_sockets(),
            },
            signals,
            files_limit: cx.processes.tracker.files_limit(),
        }
    }
}

fn held_addresses(apps: &Apps, admin: &AdminPorts) -> Vec<String> {
    let own = admin.addresses().map(|address| address.to_string());
    (apps.iter().flat_map(|app| app.bound.addresses()).chain(own)).collect()
}
