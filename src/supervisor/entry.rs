//! What the supervisor keeps for each app, and for each instance while it runs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Instant;

use smallvec::SmallVec;

use super::desk::Desk;
use super::output::Output;
use super::reactor::AppId;
use super::turnover::Turnover;
use crate::config::{App, Identity};
use crate::listen::{Listener, Peer, Seen};
use crate::policy;
use crate::process::{Adopter, Exit, NotifySocket, Offer, Tag, Tree};
use crate::protocol::{Lane, PerLane};

pub struct Entry {
    pub app: App,
    pub identity: Option<Rc<Identity>>,
    /// Its place in the file.
    pub rank: u32,
    /// In the order of `app.listen`.
    pub listeners: SmallVec<[Listener; 1]>,
    pub policy: policy::App,
    pub runs: PerLane<Option<Box<Run>>>,
}

/// Names one instance, for what may outlive it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RunId {
    pub app: AppId,
    pub lane: Lane,
    /// Counts the instances of all apps.
    pub serial: u64,
}

pub struct Run {
    pub id: RunId,
    pub began: Instant,
    /// What it was started with.
    pub fingerprint: u64,
    /// Its processes, while it has any.
    pub tag: Option<Tag>,
    /// Its `command` has been started.
    pub spawned: bool,
    pub exit: Option<Exit>,
    pub output: Output,
    pub notify: Option<NotifySocket>,
    pub status: Option<String>,
    pub adopter: Option<Adopter>,
    pub adopted: bool,
    /// Where zso accepts in its name.
    pub desk: Option<Desk>,
    /// It has given the sign that `ready` asks for.
    pub signed: bool,
    /// A check of readiness or health is under way.
    pub checking: bool,
    pub checked_at: Option<Instant>,
    /// How zso's last probe shows among its connections.
    pub probe: Option<Peer>,
    /// The index among zso's clients that its last probe had.
    pub probe_client: Option<usize>,
    /// Its oldest connection at the last full look.
    pub witness: Option<Seen>,
    pub turnover: Turnover,
    /// Whether each connection of the last look, by inode, comes from the instance itself.
    pub is_own: std::collections::HashMap<u64, bool>,
    /// The cookies of the connections that it has queued as it stopped. `None` if clients were
    /// waiting at the signal, so that the next instance is needed anyway.
    pub ghosts: Option<Vec<u64>>,
    /// Its checks cannot run under a seccomp filter.
    pub has_plain_checks: bool,
    pub frozen: bool,
    pub suspended: Tree,
    pub signalled: Tree,
    /// The processes that it had at the stop signal, and that did not get it then.
    pub unsignalled: Tree,
    pub reminded: bool,
    /// It had workers that were still booting when it got the stop signal.
    pub was_booting: bool,
    pub stop: Stop,
    pub woken_by: Waker,
    pub other_ports: Vec<String>,
    /// What may explain a failure to start.
    pub hint: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    NotAsked,
    /// `stopCommand` is running.
    Asking,
    Asked,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Waker {
    Command,
    /// A client of this listener, who has yet to be looked up.
    Unknown(usize),
    Client(String),
}

impl Run {
    pub fn new(id: RunId, output: Output, woken_by: Waker) -> Run {
        Run {
            id,
            began: Instant::now(),
            fingerprint: 0,
            tag: None,
            spawned: false,
            exit: None,
            output,
            notify: None,
            status: None,
            adopter: None,
            adopted: false,
            desk: None,
            signed: false,
            checking: false,
            checked_at: None,
            probe: None,
            probe_client: None,
            witness: None,
            turnover: Turnover::default(),
            is_own: Default::default(),
            ghosts: Some(Vec::new()),
            has_plain_checks: false,
            frozen: false,
            suspended: Tree::default(),
            signalled: Tree::default(),
            unsignalled: Tree::default(),
            reminded: false,
            was_booting: false,
            stop: Stop::NotAsked,
            woken_by,
            other_ports: Vec::new(),
            hint: None,
        }
    }

    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        self.tag
            .into_iter()
            .chain(self.desk.iter().flat_map(Desk::tags))
    }
}

impl Entry {
    pub fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.0.iter().flatten().map(Box::as_ref)
    }

    pub fn newest_run(&self) -> Option<&Run> {
        self.all_runs().max_by_key(|run| run.id.serial)
    }

    pub fn state(&self) -> crate::protocol::AppState {
        self.policy.state(&self.app.settings)
    }

    /// The first port in `listen`, which `appPort` stands for.
    pub fn first_port(&self) -> Option<u16> {
        first_port(&self.listeners)
    }

    /// The value of `PORT`.
    pub fn port_variable(&self) -> Option<u16> {
        let settings = &self.app.settings;
        match &settings.upstream {
            Some(upstream) => upstream.port(),
            None => settings.app_port.map(u16::from).or(self.first_port()),
        }
    }
}

fn first_port(listeners: &[Listener]) -> Option<u16> {
    listeners
        .iter()
        .find_map(|listener| listener.address().port())
}

/// The lane's listeners, as an instance gets them.
pub fn offers<'a>(app: &App, listeners: &'a [Listener], lane: Lane) -> Vec<Offer<'a>> {
    let first_port = first_port(listeners);
    let offer = |listener: &'a Listener| {
        let address = listener.address();
        let app_port = app
            .settings
            .app_port
            .filter(|_| address.port() == first_port)
            .map(u16::from);
        Some(Offer {
            socket: listener.instance_socket(lane)?,
            address,
            app_port,
        })
    };
    listeners.iter().filter_map(offer).collect()
}

/// A digest of all that an instance cannot change its mind about once it is started.
pub fn fingerprint(app: &App, from_file: &[(String, String)]) -> u64 {
    let settings = &app.settings;
    let watchdog = settings
        .health
        .as_ref()
        .filter(|health| health.check.is_none())
        .map(|health| health.interval);
    let names: Vec<_> = app.listen.iter().map(|listen| &listen.name).collect();
    let env: std::collections::BTreeMap<_, _> = from_file
        .iter()
        .chain(&app.home.env)
        .map(|(name, value)| (name, value))
        .collect();
    let mut hasher = DefaultHasher::new();
    (&app.command, &settings.program, &app.home.dir, env, names).hash(&mut hasher);
    (
        &settings.user,
        &settings.group,
        settings.app_port,
        &settings.exclusive,
        watchdog,
    )
        .hash(&mut hasher);
    hasher.finish()
}
