//! What a supervisor tells the program that replaces it, and the exec itself.
//!
//! `ZSO_HANDOVER` is `check` when the new program is only asked whether it could take over, with
//! a [`Handover`] as JSON on its stdin. At the exec it is `PID:FD`, and the JSON is in that
//! descriptor. The two programs are of different versions: add fields with a default, and change
//! none.

use std::convert::Infallible;
use std::env;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::Context as _;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::unistd::execve;
use serde::{Deserialize, Serialize};
use signal_hook_mio::v1_0::Signals;

use super::program::{FileVersion, RUNNING};
use crate::state::{ConfigSource, Lock, StateFolder};
use crate::sys::inherit::{move_up, own};
use crate::sys::signals::discard_io_signals;

pub const VARIABLE: &str = "ZSO_HANDOVER";
pub const CHECK: &str = "check";
/// The start of the last line of a check that has passed. The version follows.
pub const ACCEPTANCE: &str = "ready to take over: ";

/// Those that the supervisor acts on. They are blocked while it has no handler for them.
pub const SIGNALS: [Signal; 5] = [
    Signal::SIGCHLD,
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGUSR2,
];

/// Paths are `OsString`s, because JSON's text could not hold every one.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Handover {
    pub program: OsString,
    /// The command line that started the first supervisor.
    pub arguments: Vec<OsString>,
    /// `None` for an app that was given by flags, in `flags_dir`.
    file: Option<OsString>,
    flags_dir: OsString,
    state_folder: OsString,
    pub is_foreground: bool,
    /// The addresses that the supervisor holds.
    pub addresses: Vec<String>,
    lock: Option<RawFd>,
    /// Each with the name that it would have in `LISTEN_FDNAMES`.
    sockets: Vec<(String, RawFd)>,
    admin_ports: Vec<RawFd>,
    /// The apps that `zso stop APP` has stopped.
    pub out_of_service: Vec<String>,
    /// Why the supervisor has executed its old program again.
    pub error: Option<String>,
}

/// Why this program has been given a handover.
pub enum Invocation {
    Check(Handover),
    TakeOver(Handover, Lock, PassedSockets),
}

#[derive(Default)]
pub struct PassedSockets {
    pub apps: Vec<(String, OwnedFd)>,
    pub admin: Vec<OwnedFd>,
}

impl Handover {
    pub(super) fn new(program: &Path, folder: &StateFolder, is_foreground: bool) -> Handover {
        let (file, flags_dir) = match folder.source() {
            ConfigSource::File(file) => (Some(file.into()), OsString::new()),
            ConfigSource::Flags(dir) => (None, dir.into()),
        };
        Handover {
            program: program.into(),
            arguments: env::args_os().collect(),
            file,
            flags_dir,
            state_folder: folder.path().into(),
            is_foreground,
            ..Handover::default()
        }
    }

    pub fn folder(&self) -> StateFolder {
        let source = match &self.file {
            Some(file) => ConfigSource::File(file.into()),
            None => ConfigSource::Flags((&self.flags_dir).into()),
        };
        StateFolder::at((&self.state_folder).into(), source)
    }

    /// In memory, and ready to be read.
    pub(super) fn to_file(&self) -> io::Result<File> {
        let mut file = File::from(memfd_create("zso-handover", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&serde_json::to_vec(self)?)?;
        file.rewind()?;
        Ok(file)
    }

    /// `None` in an ordinary run of the program.
    pub fn receive() -> anyhow::Result<Option<Invocation>> {
        let read = |input: &mut dyn io::Read| {
            serde_json::from_reader::<_, Handover>(io::BufReader::new(input))
                .context("cannot understand the supervisor that is to be replaced")
        };
        let value = env::var(VARIABLE).unwrap_or_default();
        if value == CHECK {
            return Ok(Some(Invocation::Check(read(&mut io::stdin())?)));
        }
        let fd = value.strip_prefix(&format!("{}:", std::process::id()));
        let Some(file) = fd.and_then(|fd| own(fd.parse().ok()?)) else {
            return Ok(None);
        };
        let mut handover = read(&mut File::from(file))?;
        let lock = handover.lock.and_then(own).map(Lock::inherit);
        let lock = lock.context("the last supervisor has not passed on its lock")?;
        let take = |fd| own(fd).map(move_up);
        let apps = std::mem::take(&mut handover.sockets).into_iter();
        let sockets = PassedSockets {
            apps: apps
                .filter_map(|(name, fd)| Some((name, take(fd)?)))
                .collect(),
            admin: handover.admin_ports.drain(..).filter_map(take).collect(),
        };
        Ok(Some(Invocation::TakeOver(handover, lock, sockets)))
    }
}

/// All that is left of a supervisor whose apps have stopped for an upgrade.
pub struct Successor {
    pub(super) handover: Handover,
    /// Of the program, when it made its check.
    pub(super) checked: Option<FileVersion>,
    pub(super) sockets: PassedSockets,
    pub(super) signals: Signals,
    pub(super) files_limit: [u64; 2],
}

impl Successor {
    /// Becomes the new program or, failing that, the old one again, so that the sockets stay open.
    pub fn exec(mut self, lock: &Lock) -> io::Result<Infallible> {
        let lock = lock.file();
        let (handover, sockets) = (&mut self.handover, &self.sockets);
        handover.lock = Some(keep_open(&*lock)?);
        for (name, socket) in &sockets.apps {
            handover.sockets.push((name.clone(), keep_open(socket)?));
        }
        handover.admin_ports = sockets
            .admin
            .iter()
            .map(keep_open)
            .collect::<Result<_, _>>()?;

        discard_io_signals();
        SigSet::from_iter(SIGNALS).thread_block()?;
        // What has been caught since the loop's end is for the next program to act on.
        for signal in self.signals.pending() {
            raise(Signal::try_from(signal)?)?;
        }
        let program = self.handover.program.clone();
        let cause = match FileVersion::of(program.as_ref()) == self.checked {
            true => {
                let Err(error) = self.exec_program(program.clone());
                format!("could not be executed: {error}")
            }
            false => "has changed since its check".to_owned(),
        };
        let program = program.display();
        self.handover.error = Some(format!(
            "zso still runs its old program, because {program} {cause}"
        ));
        self.exec_program(RUNNING.into())
    }

    fn exec_program(&self, program: OsString) -> io::Result<Infallible> {
        let [soft, hard] = self.files_limit;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        let file = self.handover.to_file()?;
        let place = format!("{}:{}", std::process::id(), keep_open(&file)?);
        // The descriptors that `LISTEN_FDS` has announced are no longer at their numbers.
        let is_kept =
            |name: &OsString| name != VARIABLE && !name.as_encoded_bytes().starts_with(b"LISTEN_");
        let variables = env::vars_os().filter(|(name, _)| is_kept(name));
        let variables = variables.chain([(VARIABLE.into(), place.into())]);
        let variables = variables.map(|(name, value)| [name, value].join("=".as_ref()));
        let c_string = |text: OsString| CString::new(text.into_vec());
        let variables: Vec<_> = variables.map(c_string).collect::<Result<_, _>>()?;
        let arguments = self.handover.arguments.iter().cloned();
        let arguments: Vec<_> = arguments.map(c_string).collect::<Result<_, _>>()?;
        // The next program gives its apps the limit that it finds.
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        Ok(execve(&c_string(program)?, &arguments, &variables)?)
    }
}

fn keep_open(fd: &impl AsFd) -> io::Result<RawFd> {
    fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(fd.as_fd().as_raw_fd())
}
