//! One app: what is wanted of it, which lane its new clients reach, and its instances.
//!
//! This file takes in events and tells the state. After each observation, `advance_instances` moves
//! the instances on, `handover` brings new clients and the right instance together, and `provision`
//! sees to it that every client that waits has an instance that will take it, or gets the fallback.

mod advance_instances;
mod handover;
mod holds;
mod provision;
mod restore;

use std::time::{Duration, Instant};

use super::breaker::Breaker;
use super::fleet::{AppSummary, FleetCommand, StartRequest};
use super::instance::InstancePolicy;
use super::needs::{Hold, Need, Wakefulness};
use super::stall::AbandonedQueues;
use super::stop_request::{StopMode, StopRequest};
use super::{
    Action, Event, Failure, ObserveDepth, PolicyContext, ShutdownMode, Steering, earliest, warm_up,
};
use crate::config::{Handoff, Settings};
use crate::protocol::{AppState, BreakerState, Command, Lane, PerLane, Share, StopReason};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
enum DesiredState {
    #[default]
    Serve,
    /// As `Serve`, but `keepAwake` rests until the next start.
    Sleep,
    /// Out of service: clients get the fallback.
    Refuse,
}

/// The fleet's answer to a [`StartRequest`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Admission {
    Granted,
    Denied,
}

/// What only an app that is awake, or about to be, has to keep.
#[derive(Debug, Default)]
struct AwakeState {
    start_request: Option<StartRequest>,
    /// `keepAwake` starts no instance before this time.
    rest_until: Option<Instant>,
    /// The end of `zso wake --for`.
    kept_until: Option<Instant>,
    abandoned_queues: AbandonedQueues,
    /// When the first of the starts began that have failed the clients who wait now.
    failing_since: Option<Instant>,
}

#[derive(Debug, Default)]
struct Lifecycle {
    desired: DesiredState,
    /// No new client will come, and the queued ones are the last.
    shutting_down: Option<ShutdownMode>,
    sealed: bool,
    /// An instance is wanted although no client may be waiting.
    wake_requested: bool,
    /// What the apps that need it are doing.
    need: Need,
    /// The `stopped` hooks that are running.
    cleaning: u8,
    room: Option<Admission>,
    /// The lane that gets the next instance while clients wait there: they have been passed
    /// over, and would starve if that were repeated.
    owed: Option<Lane>,
    awake_state: Option<Box<AwakeState>>,
    /// An app has at most one instance on each lane.
    instances: PerLane<Option<Box<InstancePolicy>>>,
    breaker: Breaker,
    last_stop: Option<StopReason>,
}

#[derive(Debug, Default)]
pub struct AppPolicy {
    steering: Steering,
    lifecycle: Lifecycle,
}

/// Processes that each have their own connection never stand in each other's way.
fn overlaps(settings: &Settings) -> bool {
    settings.overlap || settings.handoff == Handoff::Connection
}

impl AppPolicy {
    /// `front` is the lane that new clients reach now.
    pub fn new(front: Lane) -> AppPolicy {
        AppPolicy {
            steering: Steering {
                front,
                ..Steering::default()
            },
            lifecycle: Lifecycle::default(),
        }
    }

    /// Goes on from where the app of the same name left off.
    pub fn inherit(&mut self, old: &AppPolicy) {
        (self.lifecycle.desired, self.lifecycle.last_stop) =
            (old.lifecycle.desired, old.lifecycle.last_stop);
        if let Some(until) = old.kept_until() {
            self.lifecycle.keep_until(until);
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant, settings: &Settings) -> Vec<Action> {
        let lifecycle = &mut self.lifecycle;
        let mut cx = PolicyContext {
            now,
            settings,
            steering: &mut self.steering,
            closed: lifecycle.closed(settings),
            actions: Vec::new(),
        };
        let look = lifecycle.apply(event, &mut cx);
        lifecycle.adjust_holds(&mut cx);
        lifecycle.adjust_gates(&mut cx);
        if lifecycle.is_moving() {
            return cx.actions;
        }
        let alone = lifecycle.is_alone();
        let is_due = |instance: &InstancePolicy| {
            instance
                .poll_connections_at(alone, settings)
                .is_some_and(|at| at <= now)
        };
        let depth = match lifecycle.all().any(is_due) {
            false => ObserveDepth::Queues,
            true if alone => lifecycle
                .all()
                .map(|instance| instance.depth(now, settings))
                .max()
                .unwrap_or_default(),
            true => ObserveDepth::AllConnections,
        };
        if look || depth != ObserveDepth::Queues {
            cx.act(Action::Observe(depth));
        }
        cx.actions
    }

    /// When the app needs [`Event::Tick`]. One that is asleep and not kept awake never does.
    pub fn deadline(&self, now: Instant, settings: &Settings) -> Option<Instant> {
        let (lifecycle, alone) = (&self.lifecycle, self.lifecycle.is_alone());
        if lifecycle.is_moving() {
            return None;
        }
        let instances = lifecycle
            .all()
            .filter_map(|instance| instance.deadline(alone, settings))
            .min();
        let own = [
            lifecycle.ramp_at(self.steering, now, settings),
            lifecycle.keep_awake_at(settings),
            lifecycle.trial_end(settings),
            lifecycle.kept_until(),
        ];
        earliest([
            instances,
            own.into_iter().flatten().filter(|&at| at > now).min(),
        ])
    }

    /// How long arrivals may go unread, if the app is awake.
    pub fn batch(&self, now: Instant, settings: &Settings) -> Option<Duration> {
        self.lifecycle
            .all()
            .map(|instance| instance.batch(now, settings))
            .min()
    }

    pub fn summary(&self, settings: &Settings) -> AppSummary {
        let lifecycle = &self.lifecycle;
        let staying = || {
            lifecycle
                .all()
                .filter(|instance| instance.stop_request.is_none())
        };
        let settled = staying().find(|instance| instance.is_ready() && lifecycle.is_alone());
        let starting = lifecycle
            .all()
            .find(|instance| instance.state() == AppState::Starting);
        let residence =
            (lifecycle.all().next()).map_or(Default::default(), InstancePolicy::residence);
        let in_memory = || lifecycle.all().filter(|_| residence.takes_room());
        let awake = lifecycle.all().next().is_some() || lifecycle.cleaning > 0;
        let is_kept = settings.keep_awake || lifecycle.hold() > Hold::Pool;
        AppSummary {
            awake,
            residence,
            is_kept: awake && is_kept,
            is_needed: lifecycle.start_request().is_some()
                && lifecycle.need.wakefulness > Wakefulness::Hibernated,
            is_pinned: lifecycle.all().any(|it| it.is_pinned(settings)),
            stops_later: awake && lifecycle.need.is_finishing,
            staying: staying()
                .any(|instance| !instance.is_asked_to_yield() && !instance.is_saving()),
            ends_turn: lifecycle.all().any(InstancePolicy::ends_turn),
            starting_since: starting.map(|instance| instance.began),
            last_active: settled
                .filter(|instance| !is_kept && !instance.is_busy())
                .filter(|instance| residence.takes_room() && !instance.is_saving())
                .map(InstancePolicy::last_active),
            memory: in_memory().map(|instance| instance.memory).sum(),
            lease_state: staying().filter_map(InstancePolicy::lease_state).max(),
            start_request: lifecycle.start_request(),
        }
    }

    pub fn state(&self, settings: &Settings) -> AppState {
        let lifecycle = &self.lifecycle;
        let front = lifecycle.instances[self.steering.front].as_deref();
        let instance = front
            .into_iter()
            .chain(lifecycle.all())
            .min_by_key(|instance| instance.is_leaving());
        match (instance, lifecycle.desired, self.breaker()) {
            // Under `connection` and `proxy` the breaker can open while processes live on.
            (Some(instance), _, BreakerState::Open)
                if instance.can_accept() && settings.handoff.zso_accepts() =>
            {
                AppState::Failing
            }
            (Some(instance), ..) => instance.state(),
            (None, DesiredState::Refuse, _) => AppState::Stopped,
            (None, ..) if lifecycle.start_request().is_some() => AppState::Starting,
            (None, _, BreakerState::Open) => AppState::Failing,
            (None, _, BreakerState::Closed | BreakerState::Trial) => AppState::Asleep,
        }
    }

    /// The state of the lane's instance, and its share of the new clients.
    pub fn instance(&self, lane: Lane) -> Option<(AppState, Share)> {
        let Steering { front, share, .. } = self.steering;
        let share = if lane == front { share.rest() } else { share };
        Some((self.lifecycle.instances[lane].as_ref()?.state(), share))
    }

    /// The percentage of its full load that a balancer should send, or `None` while a client
    /// would get the fallback.
    pub fn weight(&self, now: Instant, settings: &Settings) -> Option<u8> {
        let lifecycle = &self.lifecycle;
        let serving = || {
            lifecycle
                .all()
                .filter(|instance| instance.is_ready() && !instance.is_leaving())
        };
        let cooling = lifecycle.breaker.is_cooling(now)
            && (serving().next().is_none() || settings.handoff.zso_accepts());
        let warmest = serving().filter_map(|instance| instance.ready_at).min();
        let warmth = warm_up::share_after(warmest.map_or(Duration::ZERO, |at| now - at), settings);
        (lifecycle.desired != DesiredState::Refuse && lifecycle.shutting_down.is_none() && !cooling)
            .then_some(warmth.percent())
    }

    pub fn is_in_service(&self) -> bool {
        self.lifecycle.desired != DesiredState::Refuse
    }

    /// Whether it is shutting down and nothing of it is left.
    pub fn has_shut_down(&self) -> bool {
        self.lifecycle.sealed
            && self.lifecycle.all().next().is_none()
            && self.lifecycle.cleaning == 0
            && self.lifecycle.start_request().is_none()
    }

    /// Whether an instance has had the stop signal.
    pub fn is_stopping(&self) -> bool {
        self.lifecycle.all().any(InstancePolicy::is_stopping)
    }

    /// Whether its `busy` command last said so.
    pub fn is_busy(&self) -> bool {
        self.lifecycle.all().any(InstancePolicy::is_busy)
    }

    /// Whether its memory is on disk, or on its way there or back.
    pub fn is_hibernating(&self) -> bool {
        self.lifecycle.is_hibernating()
    }

    /// Whether it has hibernated, and nobody wants it back.
    pub fn is_on_disk(&self) -> bool {
        self.lifecycle.all().any(InstancePolicy::is_on_disk)
    }

    pub fn is_asked_to_hibernate(&self) -> bool {
        (self.lifecycle.all()).any(InstancePolicy::is_asked_to_hibernate)
    }

    pub fn hibernated_bytes(&self) -> u64 {
        (self.lifecycle.all().map(InstancePolicy::hibernated_bytes)).sum()
    }

    pub fn breaker(&self) -> BreakerState {
        self.lifecycle.breaker.state()
    }

    pub fn last_stop(&self) -> Option<StopReason> {
        self.lifecycle.last_stop
    }
}

impl Lifecycle {
    fn all(&self) -> impl Iterator<Item = &InstancePolicy> {
        self.instances.0.iter().flatten().map(Box::as_ref)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut InstancePolicy> {
        self.instances.0.iter_mut().flatten().map(Box::as_mut)
    }

    fn is_alone(&self) -> bool {
        self.all().count() < 2
    }

    /// Meanwhile it is not known which lane the instance has, so nothing is decided.
    fn is_moving(&self) -> bool {
        self.all().any(InstancePolicy::is_moving)
    }

    fn start_request(&self) -> Option<StartRequest> {
        self.awake_state.as_ref()?.start_request
    }

    fn closed(&self, settings: &Settings) -> PerLane<bool> {
        let is_closed = |instance: &InstancePolicy| {
            instance.is_leaving() || !instance.is_ready() && settings.delays_clients_until_ready()
        };
        PerLane(
            self.instances
                .0
                .each_ref()
                .map(|instance| instance.as_deref().is_some_and(is_closed)),
        )
    }

    /// Returns whether the event calls for an observation.
    fn apply(&mut self, event: Event, cx: &mut PolicyContext<'_>) -> bool {
        match event {
            Event::Command(command) => self.on_command(command, cx),
            Event::Shutdown(shutdown_mode) => {
                (self.shutting_down, self.wake_requested) =
                    (self.shutting_down.max(Some(shutdown_mode)), false);
                self.request_stop(StopRequest::shutting_down(shutdown_mode), cx);
            }
            Event::WindDown(shutdown_mode) => {
                self.sleep(StopRequest::shutting_down(shutdown_mode).gently(), cx)
            }
            Event::Moved(has_moved) => {
                let instance = self
                    .instances
                    .0
                    .iter_mut()
                    .find_map(|it| it.take_if(|it| it.is_moving()));
                if let Some(mut instance) = instance {
                    let lane = instance.end_move(has_moved);
                    self.instances[lane] = Some(instance);
                }
            }
            Event::Tick => {}
            Event::Observed(_) if self.is_moving() => {}
            Event::On(lane, event) => {
                let Some(instance) = &mut self.instances[lane] else {
                    return false;
                };
                let stop_request = instance.stop_request;
                return instance.on_event(event, cx) || instance.stop_request != stop_request;
            }
            Event::Cleaned => self.cleaning = self.cleaning.saturating_sub(1),
            Event::Served(outcome) => return self.count(outcome, cx),
            Event::Fleet(command) => self.submit(command, cx),
            Event::Needed(change) => self.on_need(change, cx),
            Event::Observed(observation) => {
                let had_instance = self.all().next().is_some();
                if let Some(awake_state) = &mut self.awake_state {
                    awake_state
                        .abandoned_queues
                        .observe(&observation, |lane| self.instances[lane].is_some());
                }
                for lane in Lane::BOTH {
                    self.advance_instances(lane, &observation, cx);
                }
                if self.is_hibernating() {
                    self.restore_if_wanted(&observation, cx);
                } else {
                    self.limit_retries(&observation, cx);
                    self.hand_over(&observation, cx);
                    self.provision(&observation, had_instance, cx);
                    self.seal(&observation, cx);
                }
                return false;
            }
        }
        true
    }

    fn on_command(&mut self, command: Command, cx: &mut PolicyContext<'_>) {
        let stop_request =
            |now, mode| StopRequest::requested(if now { StopMode::Now } else { mode });
        match command {
            Command::Start => self.desired = DesiredState::Serve,
            Command::Stop { now } => {
                (self.desired, self.wake_requested) = (DesiredState::Refuse, false);
                self.stop_keeping();
                self.request_stop(stop_request(now, StopMode::Firm), cx);
            }
            Command::Sleep { now } => self.sleep(stop_request(now, StopMode::Firm).gently(), cx),
            Command::Hibernate => {
                self.stop_keeping();
                (self.all_mut()).for_each(|instance| instance.ask_to_hibernate(cx))
            }
            Command::Wake | Command::Restart { .. } if !self.is_serving() => {}
            Command::WakeFor(_) if !self.is_serving() => {}
            Command::WakeFor(time) => {
                self.keep_until(cx.now + time);
                self.on_command(Command::Wake, cx);
            }
            Command::Wake => {
                self.wake_requested = true;
                self.breaker.end_cooldown(cx.now);
                for instance in self.all_mut() {
                    instance.touch(cx);
                    instance.cancel_hibernation();
                    // The user waits for the next instance, so this one must not come back.
                    if instance
                        .stop_request
                        .is_some_and(|stop_request| stop_request.mode == StopMode::IfIdle)
                    {
                        instance
                            .request_stop(StopRequest::requested(StopMode::Hurried).gently(), cx);
                    }
                }
            }
            Command::Restart { now } => {
                self.wake_requested |=
                    self.all().next().is_some() || self.breaker.state() == BreakerState::Open;
                self.breaker = Breaker::default();
                self.request_stop(stop_request(now, StopMode::Hurried).gently(), cx);
            }
        }
    }

    fn sleep(&mut self, stop_request: StopRequest, cx: &mut PolicyContext<'_>) {
        if self.desired != DesiredState::Refuse {
            (self.desired, self.wake_requested) = (DesiredState::Sleep, false);
        }
        self.stop_keeping();
        self.request_stop(stop_request, cx);
    }

    fn submit(&mut self, command: FleetCommand, cx: &mut PolicyContext<'_>) {
        match command {
            FleetCommand::Start => self.room = Some(Admission::Granted),
            FleetCommand::Refuse => self.room = Some(Admission::Denied),
            FleetCommand::Yield => self
                .all_mut()
                .for_each(|instance| instance.ask_to_yield(cx)),
            FleetCommand::EndTurn => {
                let stop_request = StopRequest::new(StopReason::Pressure, StopMode::Patient);
                self.all_mut()
                    .for_each(|instance| instance.request_stop_if_free(stop_request, cx));
            }
            FleetCommand::KeepTurn => self
                .all_mut()
                .filter(|instance| instance.ends_turn())
                .for_each(|instance| instance.cancel_stop(cx)),
            FleetCommand::Evict => {
                for lane in Lane::BOTH {
                    if let Some(instance) = self.instances[lane]
                        .as_mut()
                        .filter(|instance| instance.has_expired())
                    {
                        instance.fail(Failure::Evicted, cx);
                        self.wake_requested = self.is_serving();
                        self.record_failure(lane, cx);
                    }
                }
            }
            FleetCommand::FreshLease => self.all_mut().for_each(InstancePolicy::renew_lease),
        }
    }

    fn is_serving(&self) -> bool {
        self.desired != DesiredState::Refuse && self.shutting_down.is_none()
    }

    fn request_stop(&mut self, stop_request: StopRequest, cx: &mut PolicyContext<'_>) {
        self.all_mut()
            .for_each(|instance| instance.request_stop(stop_request, cx));
    }
}
