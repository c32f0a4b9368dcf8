//! One app while zso runs: its sockets, its policy and its instances, and what needs all three.

use std::io;

use log::Level;

use super::context::Context;
use super::ids::{AppId, InstanceId};
use super::instance::Instance;
use super::sockets::bound_app::BoundApp;
use crate::listen::Listener;
use crate::policy::{self, Event};
use crate::protocol::{AppState, Command, Lane, PerLane};

pub struct ManagedApp {
    pub bound: BoundApp,
    pub policy: policy::AppPolicy,
    pub instances: PerLane<Option<Box<Instance>>>,
    /// Its place in the file.
    pub rank: u32,
    pub listing: Listing,
    /// Its stop has been announced, and waits for `offlineDelay`.
    pub is_going_offline: bool,
}

/// What the last reload has made of an app.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listing {
    Current,
    /// It is stopping, and an app of the same name follows.
    Replaced,
    /// It is stopping, and the file no longer has its name.
    Removed,
}

impl ManagedApp {
    pub fn id(&self) -> AppId {
        self.bound.id
    }

    pub fn name(&self) -> &str {
        &self.bound.config.name
    }

    pub fn state(&self) -> AppState {
        self.policy.state(self.bound.settings())
    }

    pub fn instance_state(&self, lane: Lane) -> Option<AppState> {
        Some(self.policy.instance(lane)?.0)
    }

    pub fn all_instances(&self) -> impl Iterator<Item = &Instance> {
        self.instances.0.iter().flatten().map(Box::as_ref)
    }

    pub fn is_awake(&self) -> bool {
        self.all_instances().next().is_some()
    }

    pub fn newest_instance(&self) -> Option<&Instance> {
        self.all_instances().max_by_key(|it| it.id().serial)
    }

    /// The instance that stands for the app: the newest that serves, else the newest.
    pub fn main_instance(&self) -> Option<&Instance> {
        let serves = |it: &Instance| self.instance_state(it.lane()) == Some(AppState::Running);
        self.all_instances()
            .max_by_key(|it| (serves(it), it.id().serial))
    }

    pub fn instance_mut(&mut self, id: InstanceId) -> Option<(&mut Instance, &mut BoundApp)> {
        let instance = self
            .instances
            .0
            .iter_mut()
            .flatten()
            .find(|it| it.id() == id)?;
        Some((instance, &mut self.bound))
    }

    pub fn each_instance(&mut self, mut act: impl FnMut(&mut Instance, &mut BoundApp)) {
        (self.instances.0.iter_mut().flatten()).for_each(|it| act(it, &mut self.bound));
    }

    /// Whether the clients in this queue are for the socket's next owner.
    pub fn is_held_over(&self, lane: Lane, address: usize) -> bool {
        let listener = &self.bound.listeners[address];
        (listener.returned_lane() == Some(lane) || listener.has_next_owner())
            && self.instances[lane].is_none()
    }

    /// Whether the lane's instance takes clients from it without zso.
    pub fn is_accepting(&self, lane: Lane) -> bool {
        self.instances[lane]
            .as_ref()
            .is_some_and(|it| !it.is_frozen())
            && !self.bound.settings().handoff.zso_accepts()
    }

    pub fn watch_lane(&mut self, lane: Lane, cx: &mut Context) {
        self.bound.watch_lane(lane, self.is_accepting(lane), cx);
    }

    pub fn watch_lanes(&mut self, cx: &mut Context) {
        Lane::BOTH
            .into_iter()
            .for_each(|lane| self.watch_lane(lane, cx));
    }

    /// `purpose` completes "cannot …" for an error.
    pub fn each_listener(
        &mut self,
        purpose: &str,
        cx: &mut Context,
        mut act: impl FnMut(&mut Listener) -> io::Result<()>,
    ) {
        for index in 0..self.bound.listeners.len() {
            let mut outcome = act(&mut self.bound.listeners[index]);
            let is_missing = |error: &io::Error| error.kind() == io::ErrorKind::NotFound;
            if self.bound.listeners[index].is_unix() && outcome.as_ref().is_err_and(is_missing) {
                if !self.repair_paths(cx) {
                    continue;
                }
                outcome = act(&mut self.bound.listeners[index]);
            }
            if let Err(error) = outcome {
                let address = self.bound.listeners[index].address();
                let error = format!("cannot {purpose} on {address}: {error}");
                self.bound.set_error_once(Level::Error, error, cx);
            }
        }
    }

    /// Puts back the files of its Unix sockets. Returns whether each path leads to the lane that
    /// it should. If not, that has been logged, and is tried again.
    pub fn repair_paths(&mut self, cx: &mut Context) -> bool {
        if !self.bound.listeners.iter().any(Listener::is_unix) {
            return true;
        }
        cx.state_dir.repair(&mut cx.reactor);
        let is_direct = !self.bound.settings().handoff.zso_accepts();
        let taken = PerLane(Lane::BOTH.map(|lane| is_direct && self.instances[lane].is_some()));
        let mut is_reachable = true;
        for index in 0..self.bound.listeners.len() {
            let listener = &mut self.bound.listeners[index];
            let (front, address) = (listener.front(), listener.address());
            match listener.recover(cx.state_dir.dir(), taken) {
                Ok(nameless) if nameless.is_empty() => continue,
                Ok(nameless) if !nameless.contains(&front) => {}
                Ok(_) => {
                    is_reachable = false;
                    if matches!(
                        self.state(),
                        AppState::Running | AppState::Frozen | AppState::Hibernated
                    ) {
                        let error = format!("{address} was deleted, so the app is restarted");
                        self.bound.set_error_once(Level::Warn, error, cx);
                        cx.events
                            .post(self.id(), Event::Command(Command::Restart { now: false }));
                    }
                }
                Err(error) => {
                    is_reachable = false;
                    let error = format!("cannot put {address} back: {error}");
                    self.bound.set_error_once(Level::Error, error, cx);
                }
            }
            cx.state_dir.retry_later(&mut cx.reactor);
        }
        self.watch_lanes(cx);
        is_reachable
    }
}
