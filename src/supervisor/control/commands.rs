//! Carries out what a command asks of some apps, and answers each command when its wait is over.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use log::Level;

use super::backlog::Backlog;
use super::goal::{Goal, end_goal, goal};
use super::progress::{self, ProgressLog};
use super::socket::ControlSocket;
use crate::config::{AppName, human, nearest};
use crate::policy::Event;
use crate::protocol::{AppState, Command, Reply};
use crate::supervisor::app::{Listing, ManagedApp};
use crate::supervisor::apps::Apps;
use crate::supervisor::context::Context;
use crate::supervisor::engine::Engine;
use crate::supervisor::events::{Milestone, Rejection};
use crate::supervisor::history::WakeCause;
use crate::supervisor::ids::AppId;
use crate::supervisor::reactor::{Reactor, Timer};

pub const PROGRESS_PERIOD: Duration = Duration::from_secs(1);
/// Of those that have nothing to start or stop.
const APPS_PER_TURN: usize = 256;

#[derive(Default)]
pub struct Commands {
    pub socket: ControlSocket,
    pub offline_delay: Option<Duration>,
    /// By caller.
    pending: BTreeMap<usize, (Awaits, ProgressLog)>,
    backlogs: Vec<Backlog>,
    waiters: BTreeMap<AppId, Vec<Waiter>>,
    /// The apps with a waiter for [`Goal::Heard`].
    told: Vec<AppId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    /// This many apps.
    Apps(usize),
    /// The next reload. The one under way may have read the file before it was saved.
    NextReload,
    ThisReload,
    Shutdown,
    Upgrade,
}

/// A command that waits for one app.
struct Waiter {
    caller: usize,
    name: AppName,
    goal: Goal,
}

impl Commands {
    pub fn wait(&mut self, caller: usize, awaits: Awaits, reactor: &mut Reactor) {
        self.pending
            .insert(caller, (awaits, ProgressLog::default()));
        reactor.set_timer_within(Timer::Progress, PROGRESS_PERIOD);
    }

    pub fn refuse_while_stopping(&mut self, caller: usize, reactor: &mut Reactor) {
        let refusal = Reply::Refused("zso is stopping".to_owned());
        self.socket.reply(caller, &refusal, reactor);
    }

    /// The named apps, or all for no name. Tells the caller of a name that is not known.
    pub fn find(
        &mut self,
        caller: usize,
        names: &[String],
        apps: &Apps,
        reactor: &mut Reactor,
    ) -> Option<Vec<AppId>> {
        let listed = apps.listed();
        if names.is_empty() {
            return Some(listed.into_iter().map(ManagedApp::id).collect());
        }
        let known: HashMap<&str, AppId> = listed.iter().map(|app| (app.name(), app.id())).collect();
        if let Some(name) = names.iter().find(|name| !known.contains_key(name.as_str())) {
            let nearest = nearest(name, listed.iter().map(|app| app.name())).map(str::to_owned);
            let name = name.clone();
            self.socket
                .reply(caller, &Reply::UnknownApp { name, nearest }, reactor);
            return None;
        }
        let (ids, mut seen) = (
            names.iter().map(|name| known[name.as_str()]),
            BTreeSet::new(),
        );
        Some(ids.filter(|&id| seen.insert(id)).collect())
    }

    pub fn command(&mut self, caller: usize, command: Command, ids: &[AppId], engine: &mut Engine) {
        let Engine {
            apps, arbiter, cx, ..
        } = engine;
        if ids.is_empty() {
            return self.socket.reply(caller, &Reply::End, &mut cx.reactor);
        }
        self.wait(caller, Awaits::Apps(ids.len()), &mut cx.reactor);
        let named = |&id| Some((id, apps.get(id)?.bound.config.name.clone()));
        // An app needs more apps than any of those, so it gets the command before them.
        let mut ids = ids.to_vec();
        ids.sort_by_cached_key(|&id| Reverse(arbiter.needs().needed_by(id).len()));
        let backlog = Backlog::new(caller, command, ids.iter().filter_map(named).collect());
        self.work_off(backlog, engine);
    }

    /// Gives each command to the next of its apps.
    pub fn advance(&mut self, is_shutting_down: bool, engine: &mut Engine) {
        for mut backlog in std::mem::take(&mut self.backlogs) {
            if !is_shutting_down {
                self.work_off(backlog, engine);
                continue;
            }
            for name in backlog.give_up() {
                let error = Err("zso is stopping".to_owned());
                self.answer(backlog.caller, &name, error, &mut engine.cx.reactor);
            }
        }
    }

    fn work_off(&mut self, mut backlog: Backlog, engine: &mut Engine) {
        let Engine { apps, cx, .. } = engine;
        let (caller, command, now) = (backlog.caller, backlog.command, Instant::now());
        let next_serial = apps.last_serial() + 1;
        for _ in 0..APPS_PER_TURN {
            let Some((id, name)) = backlog.next(now) else {
                break;
            };
            let Some(app) = apps.get_mut(id) else {
                let error = Err("was changed or removed by a reload".to_owned());
                self.answer(caller, &name, error, &mut cx.reactor);
                continue;
            };
            let goal = match command {
                Command::Stop { now: false } if self.begin_offline_delay(app, cx) => {
                    Ok(Goal::Offline)
                }
                _ => goal(command, app, next_serial),
            };
            let goal = match goal {
                Ok(goal) => goal,
                Err(error) => {
                    self.answer(caller, &name, Err(error), &mut cx.reactor);
                    continue;
                }
            };
            (self.waiters.entry(id).or_default()).push(Waiter { caller, name, goal });
            if goal != Goal::Offline {
                self.give(command, app, cx);
            }
            if !matches!(goal, Goal::Offline | Goal::Heard) {
                backlog.on_begun(id, now);
            }
        }
        if let Some(at) = backlog.due(now) {
            cx.reactor.set_timer_within(Timer::Commands, at - now);
            self.backlogs.push(backlog);
        }
    }

    fn give(&mut self, command: Command, app: &mut ManagedApp, cx: &mut Context) {
        let (id, in_service) = (app.id(), app.policy.is_in_service());
        match command {
            Command::Start => {
                self.cancel_offline_delay(app, "was put back in service before it had stopped", cx);
                if !in_service {
                    app.bound.log(Level::Info, "back in service", cx);
                }
            }
            Command::Stop { .. } => {
                self.cancel_starts(id, "was taken out of service before it was ready", cx);
                app.is_going_offline = false;
                cx.reactor.set_timer(Timer::Offline(id), None);
                for waiter in self.waiters.get_mut(&id).into_iter().flatten() {
                    if waiter.goal == Goal::Offline {
                        waiter.goal = end_goal(app);
                    }
                }
                if in_service {
                    app.bound.log(Level::Info, "taken out of service", cx);
                }
            }
            Command::Sleep { .. } => {
                self.cancel_starts(id, "was put to sleep before it was ready", cx)
            }
            Command::Restart { .. } => {
                cx.stats.clear_error(id);
                cx.wakes.expect(id, WakeCause::Named("zso restart"));
            }
            Command::Wake | Command::WakeFor(_) => {
                cx.wakes.expect(id, WakeCause::Named("zso wake"));
                if let Command::WakeFor(time) = command {
                    let line = format!("kept awake for {} (zso wake --for)", human(time));
                    app.bound.log(Level::Info, line, cx);
                }
                let why = Err("was woken before it had hibernated".to_owned());
                self.settle(id, |goal| matches!(goal, Goal::Hibernation(_)), &why, cx);
            }
            Command::Hibernate => {}
        }
        self.told.push(id);
        cx.events.post(id, Event::Command(command));
    }

    /// A stop is first only announced on the admin ports, so that balancers move away while
    /// clients are still served. Returns whether the stop has to wait for that.
    fn begin_offline_delay(&self, app: &mut ManagedApp, cx: &mut Context) -> bool {
        let is_served = app.policy.is_in_service() && app.listing == Listing::Current;
        if let Some(delay) = self
            .offline_delay
            .filter(|_| is_served && !app.is_going_offline)
        {
            app.is_going_offline = true;
            cx.reactor.set_timer_within(Timer::Offline(app.id()), delay);
            let line = format!("reporting draining for {} before the stop", human(delay));
            app.bound.log(Level::Info, line, cx);
        }
        app.is_going_offline
    }

    pub fn end_offline_delay(
        &mut self,
        app: &mut ManagedApp,
        is_shutting_down: bool,
        cx: &mut Context,
    ) {
        match is_shutting_down {
            true => self.cancel_offline_delay(app, "zso is stopping", cx),
            false if app.is_going_offline => self.give(Command::Stop { now: false }, app, cx),
            false => {}
        }
    }

    fn cancel_offline_delay(&mut self, app: &mut ManagedApp, why: &str, cx: &mut Context) {
        app.is_going_offline = false;
        cx.reactor.set_timer(Timer::Offline(app.id()), None);
        self.settle(
            app.id(),
            |goal| goal == Goal::Offline,
            &Err(why.to_owned()),
            cx,
        );
    }

    fn cancel_starts(&mut self, id: AppId, why: &str, cx: &mut Context) {
        self.settle(
            id,
            |goal| matches!(goal, Goal::Start(_)),
            &Err(why.to_owned()),
            cx,
        );
    }

    /// Answers the commands that wait only for the policies, which must have heard everything.
    pub fn answer_heard(&mut self, apps: &Apps, cx: &mut Context) {
        for id in std::mem::take(&mut self.told) {
            let result = apps
                .get(id)
                .ok_or("has been removed".to_owned())
                .map(|app| {
                    let pid = app.main_instance().map(|it| it.handle().with_pid(cx));
                    format!("{}{}", app.state(), pid.unwrap_or_default())
                });
            self.settle(id, |goal| goal == Goal::Heard, &result, cx);
        }
    }

    pub fn on_milestone(&mut self, milestone: Milestone, engine: &mut Engine) {
        let Engine { apps, cx, .. } = engine;
        match milestone {
            Milestone::Started(id, result) => {
                let is_met = |goal| matches!(goal, Goal::Start(first) if first <= id.serial);
                self.settle(id.app, is_met, &result, cx);
            }
            Milestone::Hibernated(id, result) => {
                self.settle(
                    id.app,
                    |goal| goal == Goal::Hibernation(id.serial),
                    &result,
                    cx,
                );
            }
            Milestone::Ended(id) => {
                let instances = apps.get(id).into_iter().flat_map(ManagedApp::all_instances);
                let oldest = instances.map(|it| it.id().serial).min();
                let is_met = |goal| matches!(goal, Goal::End(last) | Goal::Hibernation(last) if oldest.is_none_or(|it| it > last));
                let state = match apps.get(id).is_some_and(|app| app.policy.is_in_service()) {
                    true => AppState::Asleep,
                    false => AppState::Stopped,
                };
                self.settle(id, is_met, &Ok(state.to_string()), cx);
            }
            Milestone::NoStart(id, why) => {
                for id in id.map_or_else(|| self.waiters.keys().copied().collect(), |id| vec![id]) {
                    self.cancel_starts(id, &why, cx);
                }
            }
            Milestone::Replaced(id) => {
                let why = "was changed or removed by a reload before it";
                self.cancel_starts(id, &format!("{why} was ready"), cx);
                if let Some(app) = apps.get_mut(id) {
                    self.cancel_offline_delay(app, &format!("{why} had stopped"), cx);
                }
            }
            Milestone::Warning(id, line) => self.warn(id, &line, engine),
            Milestone::Overlapping(id, lane) => {
                let line = self
                    .waiters
                    .get(&id)
                    .and_then(|_| progress::left_behind(id, lane, engine));
                line.iter().for_each(|line| self.warn(id, line, engine));
            }
            Milestone::ReloadBegun => {
                let next = self
                    .pending
                    .values_mut()
                    .filter(|it| it.0 == Awaits::NextReload);
                next.for_each(|it| it.0 = Awaits::ThisReload);
            }
            Milestone::ReloadChecked(Ok(())) | Milestone::Installed(..) => {}
            Milestone::ReloadChecked(Err(Rejection::BadFile(error))) => {
                self.answer_reload(&[Reply::BadFile(error)], cx)
            }
            Milestone::ReloadChecked(Err(Rejection::Failed(error))) => {
                self.answer_reload(&[Reply::Refused(format!("{error:#}"))], cx)
            }
            Milestone::ReloadDone(summary, error) => {
                let last = error.map_or(Reply::End, Reply::Refused);
                self.answer_reload(&[Reply::Reloaded(summary), last], cx)
            }
        }
    }

    fn settle(
        &mut self,
        id: AppId,
        is_met: impl Fn(Goal) -> bool,
        result: &Result<String, String>,
        cx: &mut Context,
    ) {
        let waiters = self.waiters.remove(&id).unwrap_or_default();
        let (done, waiting): (Vec<_>, Vec<_>) = waiters.into_iter().partition(|it| is_met(it.goal));
        self.waiters
            .extend((!waiting.is_empty()).then_some((id, waiting)));
        for Waiter { caller, name, .. } in done {
            if let Some(backlog) = self.backlogs.iter_mut().find(|it| it.caller == caller) {
                backlog.on_answered(id);
                cx.reactor.again(Timer::Commands);
            }
            self.answer(caller, &name, result.clone(), &mut cx.reactor);
        }
    }

    fn answer(
        &mut self,
        caller: usize,
        app: &str,
        result: Result<String, String>,
        reactor: &mut Reactor,
    ) {
        let app = app.to_owned();
        let reply = match result {
            Ok(outcome) => Reply::Done { app, outcome },
            Err(error) => Reply::Failed { app, error },
        };
        self.socket.reply(caller, &reply, reactor);
        match self.pending.get_mut(&caller) {
            Some((Awaits::Apps(left @ 2..), _)) => *left -= 1,
            Some(_) | None => {
                self.pending.remove(&caller);
                self.socket.reply(caller, &Reply::End, reactor);
            }
        }
    }

    fn answer_reload(&mut self, replies: &[Reply], cx: &mut Context) {
        self.pending.retain(|&caller, (awaits, _)| {
            let replies = replies.iter().filter(|_| *awaits == Awaits::ThisReload);
            replies.for_each(|reply| self.socket.reply(caller, reply, &mut cx.reactor));
            *awaits != Awaits::ThisReload
        });
    }

    fn is_waiting_for(&self, caller: usize, awaits: Awaits, app: &ManagedApp) -> bool {
        match awaits {
            Awaits::Apps(_) => {
                (self.waiters.get(&app.id()).into_iter().flatten()).any(|it| it.caller == caller)
            }
            Awaits::NextReload | Awaits::ThisReload => {
                app.listing != Listing::Current && app.is_awake()
            }
            Awaits::Shutdown | Awaits::Upgrade => app.is_awake(),
        }
    }

    /// Tells every command that waits for the app.
    fn warn(&mut self, id: AppId, line: &str, engine: &mut Engine) {
        let Some(app) = engine.apps.get(id) else {
            return;
        };
        let reply = Reply::Progress(format!("{}: {line}", app.name()));
        for (&caller, &(awaits, _)) in &self.pending {
            if self.is_waiting_for(caller, awaits, app) {
                self.socket.reply(caller, &reply, &mut engine.cx.reactor);
            }
        }
    }

    /// Tells each caller that is kept waiting what for, when that has changed. `is_announcing` is
    /// whether zso's own stop waits for `offlineDelay`.
    pub fn report_progress(&mut self, is_announcing: bool, engine: &mut Engine) {
        self.pending
            .retain(|&caller, _| self.socket.is_connected(caller));
        for (caller, awaits) in
            Vec::from_iter(self.pending.iter().map(|(&caller, it)| (caller, it.0)))
        {
            let awaited = engine
                .apps
                .iter()
                .filter(|app| self.is_waiting_for(caller, awaits, app));
            let ids: Vec<_> = awaited.map(ManagedApp::id).collect();
            let lines = match awaits {
                Awaits::Shutdown if is_announcing => vec![progress::offline(self.offline_delay)],
                Awaits::Apps(_) | Awaits::Shutdown => {
                    progress::lines(&ids, "--now", self.offline_delay, engine)
                }
                Awaits::Upgrade => progress::lines(&ids, "`zso stop --now`", None, engine),
                Awaits::NextReload | Awaits::ThisReload => {
                    progress::lines(&ids, "`zso sleep --now APP`", None, engine)
                }
            };
            let lines = self.pending.get_mut(&caller).map(|it| it.1.keep_new(lines));
            for line in lines.into_iter().flatten() {
                (self.socket).reply(caller, &Reply::Progress(line), &mut engine.cx.reactor);
            }
            (engine.cx.reactor).set_timer_within(Timer::Progress, PROGRESS_PERIOD);
        }
    }
}
