//! What the supervisor keeps for each app, and for each instance while it runs.

use std::time::Instant;

use mio::unix::pipe::Receiver;

use crate::config::{Address, App};
use crate::listen::Listener;
use crate::policy;
use crate::process::{Adopter, Exit, Offer, Tag, Tree};
use crate::protocol::{Lane, PerLane};
use crate::state::Capture;

pub struct Entry {
    pub app: App,
    /// In the order of `app.listen`.
    pub listeners: Box<[Listener]>,
    pub policy: policy::App,
    pub runs: PerLane<Option<Box<Run>>>,
    pub starts: u64,
    pub connections: u64,
    pub trouble: Option<Box<Trouble>>,
}

/// An app's last error.
pub struct Trouble {
    pub error: String,
    pub last_lines: Vec<String>,
    /// It is a suspicion, which the instance's first `accept` disproves.
    pub until_ready: bool,
}

pub struct Run {
    /// Which of the app's starts this is.
    pub number: u64,
    pub began: Instant,
    /// `None` if no process could be made.
    pub tag: Option<Tag>,
    pub exit: Option<Exit>,
    pub output: Option<Receiver>,
    pub capture: Capture,
    pub adopter: Option<Adopter>,
    pub adopted: bool,
    pub suspended: Tree,
    pub signalled: Tree,
    /// It had workers that were still booting when it got the stop signal.
    pub was_booting: bool,
    pub woken_by: Waker,
    pub other_ports: Vec<String>,
    /// What may explain a failure to start.
    pub hint: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Waker {
    Command,
    /// A client of this listener, who has yet to be looked up.
    Unknown(usize),
    Client(String),
}

impl Entry {
    pub fn new(app: App, listeners: Box<[Listener]>) -> Entry {
        let (policy, runs) = Default::default();
        Entry {
            app,
            listeners,
            policy,
            runs,
            starts: 0,
            connections: 0,
            trouble: None,
        }
    }

    pub fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.0.iter().flatten().map(Box::as_ref)
    }

    /// The port of the first TCP address, which `appPort` stands for.
    pub fn first_port(&self) -> Option<u16> {
        first_port(&self.listeners)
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
        let address: Address = listener.address();
        let app_port = app
            .settings
            .app_port
            .filter(|_| address.port() == first_port)
            .map(u16::from);
        Some(Offer {
            socket: listener.socket(lane)?,
            address,
            app_port,
        })
    };
    listeners.iter().filter_map(offer).collect()
}
