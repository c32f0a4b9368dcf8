//! Carries out what a command asks, and answers it when that has happened.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::Supervisor;
use super::control::Stage;
use super::reactor::{AppId, Source};
use super::status::StatusJob;
use crate::config::nearest;
use crate::policy::{Event, Haste};
use crate::protocol::{AppState, Lane, Order, Reply, Request};
use crate::state::text::count;

const PROGRESS_PERIOD: Duration = Duration::from_secs(1);
/// How many apps a report of progress names.
const PROGRESS_LINES: usize = 5;

/// A command that waits for one app.
pub struct Waiter {
    pub caller: usize,
    pub id: AppId,
    goal: Goal,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    /// That the instance with this serial, or a later one, is ready or has failed.
    Start(u64),
    /// That the instance with this serial, and every earlier one, has ended.
    End(u64),
    /// That `offlineDelay` has passed, before the app is taken out of service.
    Offline,
}

impl Supervisor {
    pub(super) fn obey(&mut self, caller: usize, request: Request) {
        match request {
            Request::Status { apps, details } => {
                if let Some(ids) = self.find(caller, &apps) {
                    self.control.callers[caller].stage =
                        Stage::Status(StatusJob::new(ids, details));
                }
            }
            Request::Shutdown { now } => {
                self.control.callers[caller].stage = Stage::Shutdown;
                self.shut_down(if now { Haste::Now } else { Haste::Drain });
            }
            Request::Reload => {
                self.control.callers[caller].stage = Stage::Reload { begun: false };
                self.reload();
            }
            Request::Order { .. } if self.retiring.is_some() => {
                self.reply(caller, &Reply::Refused("zso is stopping".to_owned()));
            }
            Request::Order { order, apps } => {
                let Some(ids) = self.find(caller, &apps) else {
                    return;
                };
                self.control.callers[caller].stage = Stage::Waiting(ids.len());
                if ids.is_empty() {
                    self.reply(caller, &Reply::End);
                }
                ids.into_iter()
                    .for_each(|id| self.order_or_delay(caller, id, order));
            }
        }
        if self.is_awaited() && !self.reactor.has_timer(Source::Progress) {
            self.reactor.set_timer_in(Source::Progress, PROGRESS_PERIOD);
        }
    }

    /// The named apps, or all for no name. Tells the caller of a name that is not known.
    fn find(&mut self, caller: usize, names: &[String]) -> Option<Vec<AppId>> {
        if names.is_empty() {
            return Some(self.ids());
        }
        let known: HashMap<&str, AppId> = self
            .ids()
            .into_iter()
            .map(|id| (&*self.apps[id].app.name, id))
            .collect();
        let Some(name) = names.iter().find(|name| !known.contains_key(name.as_str())) else {
            let mut seen = BTreeSet::new();
            return Some(
                names
                    .iter()
                    .map(|name| known[name.as_str()])
                    .filter(|&id| seen.insert(id))
                    .collect(),
            );
        };
        let nearest =
            nearest(name, self.apps.iter().map(|(_, entry)| &*entry.app.name)).map(str::to_owned);
        self.reply(
            caller,
            &Reply::UnknownApp {
                name: name.clone(),
                nearest,
            },
        );
        None
    }

    fn order_or_delay(&mut self, caller: usize, id: AppId, order: Order) {
        let serves = self
            .apps
            .get(id)
            .is_some_and(|entry| entry.policy.is_in_service());
        match order {
            Order::Stop { now: false }
                if serves && !self.is_ghost(id) && self.announce_stop(Some(id)) =>
            {
                let goal = Goal::Offline;
                return self.waiters.push(Waiter { caller, id, goal });
            }
            Order::Stop { .. } => self.end_delay(id, order),
            Order::Start => {
                self.call_off_delay(id, "was put back in service before it had stopped")
            }
            Order::Wake | Order::Sleep { .. } | Order::Restart { .. } => {}
        }
        self.order(caller, id, order);
    }

    /// Carries out the `stop` of those who wait for the app's `offlineDelay`.
    pub(super) fn end_delay(&mut self, id: AppId, stop: Order) {
        self.reactor.set_timer(Source::Offline(Some(id)), None);
        let waits = |waiter: &mut Waiter| waiter.id == id && waiter.goal == Goal::Offline;
        for waiter in self.waiters.extract_if(.., waits).collect::<Vec<_>>() {
            self.order(waiter.caller, id, stop);
        }
    }

    pub(super) fn call_off_delay(&mut self, id: AppId, why: &str) {
        self.reactor.set_timer(Source::Offline(Some(id)), None);
        let waits = |waiter: &Waiter| waiter.id == id && waiter.goal == Goal::Offline;
        self.settle(waits, &Err(why.to_owned()));
    }

    fn order(&mut self, caller: usize, id: AppId, order: Order) {
        let (is_ghost, next) = (self.is_ghost(id), Goal::Start(self.serial + 1));
        let Some(entry) = self.apps.get_mut(id) else {
            return self.answer(caller, id, Err("has been removed".to_owned()));
        };
        let (state, in_service) = (entry.state(), entry.policy.is_in_service());
        let newest = entry.newest_run().map(|run| run.id.serial);
        let goal = match (order, state) {
            (Order::Wake | Order::Restart { .. }, _) if is_ghost => {
                return self.answer(
                    caller,
                    id,
                    Err("is being replaced by a reload; try again when that is done".to_owned()),
                );
            }
            (Order::Wake, _) if !in_service => {
                let error = format!(
                    "is out of service; `zso start {}` puts it back",
                    entry.app.name
                );
                return self.answer(caller, id, Err(error));
            }
            (Order::Start, _)
            | (Order::Wake, AppState::Running | AppState::Frozen)
            | (Order::Restart { .. }, AppState::Asleep) => None,
            (Order::Restart { .. }, _) if !in_service => None,
            (Order::Wake, AppState::Starting) => newest.map(Goal::Start).or(Some(next)),
            (Order::Wake | Order::Restart { .. }, _) => Some(next),
            (Order::Stop { .. } | Order::Sleep { .. }, _) => newest.map(Goal::End),
        };
        match order {
            Order::Restart { .. } => self.histories.clear_trouble(id),
            Order::Stop { .. } => {
                self.cancel_starts(Some(id), "was taken out of service before it was ready")
            }
            Order::Sleep { .. } => {
                self.cancel_starts(Some(id), "was put to sleep before it was ready")
            }
            Order::Start | Order::Wake => {}
        }
        match order {
            Order::Stop { .. } if in_service => {
                self.note(id, log::Level::Info, format_args!("taken out of service"))
            }
            Order::Start if !in_service => {
                self.note(id, log::Level::Info, format_args!("back in service"))
            }
            Order::Stop { .. }
            | Order::Start
            | Order::Wake
            | Order::Sleep { .. }
            | Order::Restart { .. } => {}
        }
        self.waiters
            .extend(goal.map(|goal| Waiter { caller, id, goal }));
        self.post(id, Event::Order(order));
        self.settle_events();
        if goal.is_none() && !self.apps.contains(id) {
            self.answer(caller, id, Err("has been removed".to_owned()));
        } else if goal.is_none() {
            let pid = self
                .main_lane(id)
                .map(|lane| self.with_pid(id, lane))
                .unwrap_or_default();
            self.answer(caller, id, Ok(format!("{}{pid}", self.apps[id].state())));
        }
    }

    fn answer(&mut self, caller: usize, id: AppId, result: Result<String, String>) {
        let app = self
            .apps
            .get(id)
            .map_or("an app", |entry| &entry.app.name)
            .to_owned();
        self.reply(
            caller,
            &match result {
                Ok(outcome) => Reply::Done { app, outcome },
                Err(error) => Reply::Failed { app, error },
            },
        );
        if let Some(Stage::Waiting(left)) = self
            .control
            .callers
            .get_mut(caller)
            .map(|caller| &mut caller.stage)
        {
            *left -= 1;
            if *left == 0 {
                self.reply(caller, &Reply::End);
            }
        }
    }

    fn settle(&mut self, reached: impl Fn(&Waiter) -> bool, result: &Result<String, String>) {
        for waiter in self
            .waiters
            .extract_if(.., |waiter| reached(waiter))
            .collect::<Vec<_>>()
        {
            self.answer(waiter.caller, waiter.id, result.clone());
        }
    }

    pub(super) fn settle_start(&mut self, id: AppId, lane: Lane, result: Result<String, String>) {
        let Some(number) = self.apps[id].runs[lane].as_ref().map(|run| run.id.serial) else {
            return;
        };
        self.settle(
            |waiter| {
                waiter.id == id && matches!(waiter.goal, Goal::Start(first) if first <= number)
            },
            &result,
        );
    }

    pub(super) fn settle_end(&mut self, id: AppId) {
        let oldest = self.apps[id].all_runs().map(|run| run.id.serial).min();
        let has_ended =
            |goal| matches!(goal, Goal::End(last) if oldest.is_none_or(|oldest| oldest > last));
        let state = if self.apps[id].policy.is_in_service() {
            AppState::Asleep
        } else {
            AppState::Stopped
        };
        self.settle(
            |waiter| waiter.id == id && has_ended(waiter.goal),
            &Ok(state.to_string()),
        );
    }

    /// Tells those who wait for a start, of one app or of any, that it will not come.
    pub(super) fn cancel_starts(&mut self, id: Option<AppId>, why: &str) {
        let waits = |waiter: &Waiter| {
            id.is_none_or(|id| waiter.id == id) && matches!(waiter.goal, Goal::Start(_))
        };
        self.settle(waits, &Err(why.to_owned()));
    }

    /// Tells every command that waits for the app.
    pub(super) fn tell_callers(&mut self, id: AppId, line: &str) {
        let callers = self
            .control
            .callers
            .iter()
            .filter(|(index, caller)| match caller.stage {
                Stage::Shutdown => true,
                Stage::Reload { .. } => self.is_ghost(id),
                Stage::Waiting(_) => self
                    .waiters
                    .iter()
                    .any(|it| (it.caller, it.id) == (*index, id)),
                Stage::Reading { .. } | Stage::Status(_) | Stage::Closing { .. } => false,
            });
        let reply = Reply::Progress(format!("{}: {line}", self.apps[id].app.name));
        for index in callers.map(|(index, _)| index).collect::<Vec<_>>() {
            self.reply(index, &reply);
        }
    }

    fn is_awaited(&self) -> bool {
        self.retiring.is_some()
            || self.control.callers.iter().any(|(_, caller)| {
                matches!(
                    caller.stage,
                    Stage::Waiting(_) | Stage::Reload { .. } | Stage::Shutdown
                )
            })
    }

    /// Tells each caller that is kept waiting what for, when that has changed.
    pub(super) fn on_progress(&mut self) {
        if self.retiring.is_some() && self.control.callers.is_empty() {
            let ids: Vec<_> = self.awake.iter().copied().take(PROGRESS_LINES).collect();
            let lines: Vec<_> = ids
                .into_iter()
                .map(|id| self.progress(id, "a second Ctrl-C or TERM"))
                .collect();
            if let Some(retirement) = &mut self.retiring {
                lines
                    .iter()
                    .filter(|line| !retirement.told.contains(line))
                    .for_each(|line| log::info!("{line}"));
                retirement.told = lines;
            }
        }
        for index in self
            .control
            .callers
            .iter()
            .map(|(index, _)| index)
            .collect::<Vec<_>>()
        {
            let mut delay = None;
            let skip = match self.control.callers[index].stage {
                Stage::Reload { .. } => "`zso sleep --now APP`",
                _ => "--now",
            };
            let ids: Vec<AppId> = match self.control.callers[index].stage {
                Stage::Reload { .. } => self
                    .awake
                    .iter()
                    .copied()
                    .filter(|&id| self.is_ghost(id))
                    .collect(),
                Stage::Shutdown if self.retiring.is_none() => {
                    delay = Some(self.offline_progress());
                    Vec::new()
                }
                Stage::Shutdown => self.awake.iter().copied().collect(),
                Stage::Waiting(_) => self
                    .waiters
                    .iter()
                    .filter(|w| w.caller == index)
                    .map(|w| w.id)
                    .collect(),
                Stage::Reading { .. } | Stage::Status(_) | Stage::Closing { .. } => continue,
            };
            let mut lines: Vec<String> = ids
                .iter()
                .take(PROGRESS_LINES)
                .map(|&id| match self.is_announced(Some(id)) {
                    true => format!("{}: {}", self.apps[id].app.name, self.offline_progress()),
                    false => self.progress(id, skip),
                })
                .chain(delay)
                .collect();
            if let Some(more @ 1..) = ids.len().checked_sub(PROGRESS_LINES) {
                lines.push(format!("and {}", count(more as u64, "more app")));
            }
            let told = std::mem::replace(&mut self.control.callers[index].told, lines.clone());
            for line in lines.into_iter().filter(|line| !told.contains(line)) {
                self.reply(index, &Reply::Progress(line));
            }
        }
        if self.is_awaited() {
            self.reactor.set_timer_in(Source::Progress, PROGRESS_PERIOD);
        }
    }
}
