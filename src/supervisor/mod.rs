//! The loop: what the kernel reports becomes an event for an app's policy, and what the policy
//! decides is carried out. One thread, and nothing in it waits for an app, a client or a disk.

mod act;
mod arrivals;
mod clients;
mod control;
mod entry;
mod handoff;
mod look;
mod orders;
mod reactor;
mod status;
mod tell;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use mio::Interest;
use nix::fcntl::{FcntlArg, fcntl};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook_mio::v1_0::Signals;
use slab::Slab;

use self::arrivals::Arrivals;
use self::clients::Clients;
use self::control::Control;
use self::entry::Entry;
use self::orders::Waiter;
use self::reactor::{AppId, Reactor, Source};
use crate::config::{App, Config};
use crate::listen::{Diag, Listener, holder};
use crate::policy::{Event, Haste};
use crate::process::{Family, Tag};
use crate::protocol::Lane;
use crate::state::{Folder, Logs};
use crate::sys::process::trim_heap;

/// How long a stop waits for handshakes that began before it.
const LAST_HANDSHAKES: Duration = Duration::from_secs(1);
const BUFFER_BYTES: usize = 64 * 1024;

pub struct Supervisor {
    reactor: Reactor,
    signals: Signals,
    apps: Slab<Entry>,
    /// The apps that have an instance.
    awake: BTreeSet<AppId>,
    owners: HashMap<Tag, (AppId, Lane)>,
    family: Family,
    diag: Diag,
    arrivals: Arrivals,
    clients: Clients,
    control: Control,
    waiters: Vec<Waiter>,
    folder: Folder,
    state_dir: Rc<OwnedFd>,
    logs: Logs,
    /// For reads whose bytes are passed on at once.
    buffer: Box<[u8]>,
    /// When the next waking client may be looked up.
    next_lookup: Instant,
    retiring: Option<Retirement>,
}

struct Retirement {
    haste: Haste,
    since: Instant,
    /// Nothing was left to do at the end of the last turn.
    settled: bool,
}

impl Supervisor {
    /// Binds every socket. Call it before any thread is started.
    pub fn new(config: Config, folder: Folder, logs: Logs, tag: u32) -> anyhow::Result<Supervisor> {
        let family = Family::new(tag)?;
        let reactor = Reactor::new()?;
        let mut signals = Signals::new([SIGCHLD, SIGTERM, SIGINT, SIGHUP])?;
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
            apps: Slab::with_capacity(config.apps.len()),
            awake: BTreeSet::new(),
            owners: HashMap::new(),
            clients: Clients::default(),
            waiters: Vec::new(),
            buffer: vec![0; BUFFER_BYTES].into(),
            next_lookup: Instant::now(),
            retiring: None,
            reactor,
            signals,
            family,
            diag,
            folder,
            state_dir,
            logs,
        };
        for app in config.apps {
            let listeners = supervisor.bind(&app)?;
            let id = supervisor.apps.insert(Entry::new(app, listeners));
            for lane in Lane::BOTH {
                supervisor.attend(id, lane)?;
            }
        }
        trim_heap();
        Ok(supervisor)
    }

    fn bind(&self, app: &App) -> anyhow::Result<Box<[Listener]>> {
        let bind = |address| {
            Listener::bind(address, &app.settings, &self.state_dir).map_err(|error| {
                let cause = match error.raw_os_error().map(nix::errno::Errno::from_raw) {
                    Some(nix::errno::Errno::EADDRINUSE) => match holder(address, &self.diag) {
                        Some(holder) => format!("address in use by {holder}"),
                        None => "address in use".to_owned(),
                    },
                    Some(nix::errno::Errno::EACCES) if address.port().is_some() => {
                        "permission denied; a low port needs root or CAP_NET_BIND_SERVICE"
                            .to_owned()
                    }
                    Some(nix::errno::Errno::EADDRNOTAVAIL) => {
                        "this machine has no such address".to_owned()
                    }
                    Some(errno) => errno.desc().to_lowercase(),
                    None => error.to_string(),
                };
                anyhow!("cannot listen on {address} for app {:?}: {cause}", app.name)
            })
        };
        app.listen
            .iter()
            .map(|listen| bind(&listen.address))
            .collect()
    }

    /// Returns when every app has stopped and every socket is closed.
    pub fn run(mut self) -> anyhow::Result<()> {
        self.announce();
        let mut sources = Vec::new();
        while !self.has_retired() {
            self.reactor
                .wait(&mut sources)
                .context("cannot wait for events")?;
            for source in sources.drain(..) {
                self.dispatch(source);
                self.report_arrivals();
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, source: Source) {
        match source {
            Source::Signals => self.on_signals(),
            Source::Arrivals => self.on_arrivals(),
            Source::Control => self.on_control(),
            Source::Caller(index) => self.on_caller(index),
            Source::Progress => self.on_progress(),
            Source::Retirement => {}
            Source::Client(index) => self.on_client(index),
            Source::Policy(id) => self.feed(id, Event::Nudge),
            Source::Lane(id, lane) => self.on_lane(id, lane),
            Source::Output(id, lane) => self.on_output(id, lane),
            Source::Calls(id, lane) => self.on_calls(id, lane),
        }
    }

    fn on_lane(&mut self, id: AppId, lane: Lane) {
        let Some(entry) = self.apps.get(id) else {
            return;
        };
        let shut = entry.runs[lane].is_some()
            && entry
                .listeners
                .iter()
                .any(|listener| listener.is_shut(lane));
        self.feed(
            id,
            if shut {
                Event::Shut(lane)
            } else {
                Event::Nudge
            },
        );
    }

    fn on_signals(&mut self) {
        for signal in self.signals.pending().collect::<Vec<_>>() {
            match signal {
                SIGCHLD => self.reap(),
                _ if self.retiring.is_some() => self.retire(Haste::Abort),
                _ => self.retire(Haste::Drain),
            }
        }
    }

    fn reap(&mut self) {
        for death in self.family.reap() {
            let Some(&(id, lane)) = self.owners.get(&death.tag) else {
                continue;
            };
            // While the daemon that an app has left lives, its other processes may end as they like.
            let clean = death.exit.is_success() || !death.first && !death.gone;
            if let Some(run) = &mut self.apps[id].runs[lane]
                && run
                    .exit
                    .as_ref()
                    .is_none_or(|exit| exit.is_success() && !clean)
            {
                run.exit = Some(death.exit);
            }
            self.feed(
                id,
                Event::Exited {
                    lane,
                    clean,
                    gone: death.gone,
                },
            );
        }
    }

    fn retire(&mut self, haste: Haste) {
        let retirement = self.retiring.get_or_insert_with(|| {
            log::info!("stopping");
            Retirement {
                haste,
                since: Instant::now(),
                settled: false,
            }
        });
        retirement.haste = retirement.haste.max(haste);
        self.cancel_starts(None, "zso is stopping");
        for id in self.ids() {
            self.feed(id, Event::Retire(haste));
        }
    }

    /// A client can still complete its handshake after the seal, so the end comes only after a
    /// whole turn in which none was under way and none had come.
    fn has_retired(&mut self) -> bool {
        let Some(retirement) = &mut self.retiring else {
            return false;
        };
        let busy =
            !self.awake.is_empty() || !self.clients.is_empty() && retirement.haste != Haste::Abort;
        let was_settled = std::mem::take(&mut retirement.settled);
        if busy || was_settled {
            return !busy;
        }
        let ports = self.diag.handshaking_ports();
        let listeners = self.apps.iter().flat_map(|(_, entry)| &entry.listeners);
        let shaking = listeners
            .filter_map(|listener| listener.address().port())
            .any(|port| ports.contains(&port));
        retirement.settled = !shaking || retirement.since.elapsed() > LAST_HANDSHAKES;
        self.reactor.set_timer_in(
            Source::Retirement,
            Duration::from_millis(if shaking { 10 } else { 0 }),
        );
        false
    }

    fn ids(&self) -> Vec<AppId> {
        self.apps.iter().map(|(id, _)| id).collect()
    }
}
