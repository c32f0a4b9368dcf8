//! The loop: what the kernel reports becomes an event for an app's policy, and what the policy
//! decides is carried out. One thread, and nothing in it waits for an app, a client or a disk.

mod act;
mod admin;
mod arrivals;
mod checks;
mod clients;
mod control;
mod desk;
mod ending;
mod entry;
mod findings;
mod ghosts;
mod handoff;
mod history;
mod jobs;
mod look;
mod moves;
mod notifier;
mod offline;
mod orders;
mod output;
mod plan;
mod reactor;
mod redirect;
mod reload;
mod repair;
mod reread;
mod retirement;
mod rulings;
mod status;
mod systemd;
mod tell;
mod turnover;
mod worker;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::Interest;
use nix::fcntl::{FcntlArg, fcntl};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use signal_hook_mio::v1_0::Signals;
use slab::Slab;

use self::admin::Admin;
use self::arrivals::Arrivals;
use self::clients::Clients;
use self::control::Control;
use self::entry::Entry;
use self::history::Histories;
use self::jobs::Job;
use self::orders::Waiter;
use self::reactor::{AppId, Reactor, Source};
use self::reload::{Rejection, Transition};
use self::retirement::Retirement;
use self::systemd::Systemd;
use crate::config::Config;
use crate::listen::{Diag, Heritage};
use crate::policy::{Event, Fleet, Haste};
use crate::process::{Family, Tag};
use crate::protocol::Lane;
use crate::serve::{Conduit, Readable};
use crate::state::{Folder, Lock, Logs};
use crate::sys::heap;
use crate::sys::process::prefer_short_turns;

const STARTS_PER_TIDYING: u64 = 16;

/// The freed memory that zso has not given back.
#[derive(Clone, Copy)]
enum Litter {
    /// What the starts have left since `serial` had this value.
    Since(u64),
    /// What a command has left.
    Some,
    /// What reading the file has left.
    Much,
}

/// Whose a tree of processes is.
#[derive(Clone, Copy)]
enum Owner {
    Instance(AppId, Lane),
    /// One client's, under `connection`.
    Connection(AppId, Lane),
    Job(usize),
}

pub struct Supervisor {
    reactor: Reactor,
    signals: Signals,
    apps: Slab<Entry>,
    histories: Histories,
    /// The apps that have an instance.
    awake: BTreeSet<AppId>,
    /// The apps whose processes have been told to stand still since the last SIGCHLD.
    suspending: BTreeSet<AppId>,
    /// What the apps' policies have yet to hear.
    events: VecDeque<(AppId, Event)>,
    /// How many instances have been started.
    serial: u64,
    fleet: Fleet,
    owners: HashMap<Tag, Owner>,
    family: Family,
    jobs: Slab<Job>,
    tracer: worker::Worker<moves::MoveResult>,
    diag: Diag,
    arrivals: Arrivals,
    clients: Clients,
    control: Control,
    admin: Admin,
    waiters: Vec<Waiter>,
    transition: Transition,
    folder: Folder,
    lock: Rc<Lock>,
    /// Why the state folder could not be made again, as last said.
    folder_trouble: Option<String>,
    state_dir: Rc<OwnedFd>,
    logs: Logs,
    /// For reads whose bytes are passed on at once.
    conduit: Conduit,
    /// When the next waking client may be looked up.
    next_lookup: Instant,
    /// How long the kernel last took to list the connections of a TCP port.
    listing_cost: Duration,
    /// zso was started from a terminal.
    has_terminal: bool,
    retiring: Option<Retirement>,
    /// How zso stops when `offlineDelay` has passed.
    planned_haste: Haste,
    litter: Litter,
    heritage: Heritage,
    systemd: Option<Systemd>,
}

/// A shortage of descriptors must not pass for a terminal that has closed.
fn has_terminal() -> Option<bool> {
    match File::open("/dev/tty").map_err(|error| error.raw_os_error()) {
        Err(Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => None,
        result => Some(result.is_ok()),
    }
}

impl Supervisor {
    /// Binds every socket. Call it before any thread is started.
    pub fn new(
        config: Config,
        folder: Folder,
        lock: Rc<Lock>,
        logs: Logs,
        tag: u32,
    ) -> anyhow::Result<Supervisor> {
        let heritage = Heritage::take();
        let family = Family::new(tag)?;
        let reactor = Reactor::new()?;
        let mut signals = Signals::new([SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR2])?;
        reactor
            .registry()
            .register(&mut signals, Source::Signals.into(), Interest::READABLE)?;
        let diag =
            Diag::open().context("cannot use sock_diag netlink, by which zso sees connections")?;
        let state_dir = Rc::new(OwnedFd::from(File::open(folder.path())?));

        // Growing the table of descriptors stalls a process with threads for milliseconds.
        let addresses: usize = config.apps.iter().map(|app| app.listen.len()).sum();
        if let Ok(fd) = fcntl(
            &*state_dir,
            FcntlArg::F_DUPFD_CLOEXEC((2 * addresses + 1000) as i32),
        ) {
            nix::unistd::close(fd)?;
        }

        let mut supervisor = Supervisor {
            arrivals: Arrivals::open(&reactor)?,
            control: Control::open(&folder, &reactor).context("cannot open the control socket")?,
            tracer: worker::Worker::new(
                1,
                mio::Waker::new(reactor.registry(), Source::Worker.into())?.into(),
            ),
            apps: Slab::new(),
            histories: Histories::default(),
            awake: BTreeSet::new(),
            suspending: BTreeSet::new(),
            events: VecDeque::new(),
            serial: 0,
            fleet: Fleet::new(config.limits, config.self_preservation),
            owners: HashMap::new(),
            jobs: Slab::new(),
            clients: Clients::default(),
            admin: Admin::default(),
            waiters: Vec::new(),
            transition: Transition::default(),
            conduit: Conduit::default(),
            listing_cost: Duration::ZERO,
            next_lookup: Instant::now(),
            has_terminal: has_terminal() == Some(true),
            retiring: None,
            planned_haste: Haste::Drain,
            litter: Litter::Much,
            systemd: logs.is_foreground().then(Systemd::connect).flatten(),
            heritage,
            reactor,
            signals,
            family,
            diag,
            folder,
            lock,
            folder_trouble: None,
            state_dir,
            logs,
        };
        supervisor.watch_state_folder();
        supervisor.review_heritage(&config.apps);
        supervisor
            .apply(config)
            .map_err(|rejection| match rejection {
                Rejection::BadFile(error) => anyhow::Error::msg(error),
                Rejection::Failed(error) => error,
            })?;
        Ok(supervisor)
    }

    /// Returns when every app has stopped and every socket is closed.
    pub fn run(mut self) -> anyhow::Result<()> {
        prefer_short_turns();
        self.announce();
        self.settle_events();
        self.notify_ready();
        let (mut sources, mut eventful) = (Vec::new(), true);
        while !self.has_retired() {
            self.tidy();
            self.tend_systemd(eventful);
            self.reactor
                .wait(&mut sources)
                .context("cannot wait for events")?;
            eventful = sources.iter().any(|&source| source != Source::Systemd);
            for source in sources.drain(..) {
                self.dispatch(source);
                self.settle_events();
            }
        }
        self.systemd
            .iter_mut()
            .for_each(|systemd| systemd.notifier.settle());
        Ok(())
    }

    /// Gives memory back when zso falls idle, and after a reload. A few starts leave little, and
    /// the next would only have to fetch it again.
    fn tidy(&mut self) {
        let is_due = match self.litter {
            Litter::Much => self.control.callers.is_empty(),
            _ if !self.control.callers.is_empty() => return self.litter = Litter::Some,
            Litter::Some => self.awake.is_empty(),
            Litter::Since(at) => self.awake.is_empty() && self.serial >= at + STARTS_PER_TIDYING,
        };
        if is_due && self.transition.reading.is_none() {
            self.litter = Litter::Since(self.serial);
            self.events.shrink_to(16);
            self.owners.shrink_to(4);
            self.waiters.shrink_to_fit();
            self.reactor.shrink();
            self.family.shrink();
            self.histories.shrink();
            self.conduit = Conduit::default();
            heap::trim();
        }
    }

    fn dispatch(&mut self, source: Source) {
        match source {
            Source::Signals => self.on_signals(),
            Source::Arrivals => self.on_arrivals(),
            Source::Control => self.on_control(),
            Source::Caller(index) => self.on_caller(index),
            Source::Admin => self.on_admin(),
            Source::Inquiry(index) => self.on_inquiry(index),
            Source::Report => self.on_report(),
            Source::Reading => self.on_reading(),
            Source::Worker => self.on_worker(),
            Source::Offline(id) => self.on_offline(id),
            Source::Repair => self.repair(),
            Source::Progress => self.on_progress(),
            // They are looked at after every turn.
            Source::Retirement | Source::Fleet | Source::Systemd => {}
            Source::Client(index) => self.on_client(index, Readable::Either),
            Source::Relay(index, readable) => self.on_client(index, readable),
            Source::Job(index) => self.on_job(index),
            Source::Policy(id) => self.post(id, Event::Nudge),
            Source::Scales(id) => self.on_scales(id),
            Source::Trap(id) => self.on_trap(id),
            Source::Lane(id, lane) => self.on_lane(id, lane),
            Source::Output(id, lane) => self.on_output(id, lane),
            Source::Calls(id, lane) => self.on_calls(id, lane),
            Source::Notify(id, lane) => self.on_notify(id, lane),
        }
    }

    fn on_signals(&mut self) {
        for signal in self.signals.pending().collect::<Vec<_>>() {
            match signal {
                SIGCHLD => self.on_child_signal(),
                SIGHUP if self.has_terminal && has_terminal() == Some(false) => {
                    self.shut_down(Haste::Drain)
                }
                SIGHUP => self.reload(),
                SIGUSR2 => self.retire_for_restart(),
                _ if self.is_leaving(None) => self.shut_down(Haste::Abort),
                // Whoever sent it may send KILL in a few seconds, and only systemd gives more time.
                _ if self.systemd.is_none() => self.shut_down(Haste::Brief),
                _ => self.shut_down(Haste::Drain),
            }
        }
    }
}
