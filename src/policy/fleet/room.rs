//! Shares the machine out under `[limits]` and `exclusive`. Only idle apps give way for a
//! limit, the least important and longest idle first.
//!
//! An app gets room together with those that it needs, so that none of them waits for the others'
//! room. A group that is larger than `maxRunning` runs alone.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::idle_apps::{IdleApps, IdleCandidate, SETTLE};
use super::{
    BlockedBy, Fleet, FleetDecision, Limit, Member, READING_PERIOD, StartRequest, takes_slot,
};
use crate::config::Priority;

/// A start that takes longer gives its slot up: it may be waiting for another app.
const SLOT: Duration = Duration::from_secs(3);
/// How often the apps that wait are thought about, if nothing else happens.
const RETRY: Duration = Duration::from_millis(100);
/// A shortage ends only this far from its limit, so that apps do not flap around it.
const MARGIN: f64 = 0.1;

impl<Id> Member<Id> {
    fn is_running(&self) -> bool {
        self.summary.awake && self.summary.residence.takes_room()
    }

    fn has_room(&self) -> bool {
        self.is_running()
            || self.summary.is_needed
            || self
                .summary
                .start_request
                .is_some_and(|start_request| start_request.incumbent)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_running() && !self.summary.staying && self.summary.start_request.is_none()
    }

    fn has_timed_out(&self, start_request: StartRequest, now: Instant) -> bool {
        (self.settings.start_timeout).is_some_and(|timeout| now >= start_request.since + timeout)
    }

    fn may_be_asked(&self, now: Instant) -> bool {
        self.summary.staying && self.asked_at.is_none_or(|at| now >= at + SETTLE)
    }
}

impl<Id: Copy + Ord> Fleet<Id> {
    /// Returns when to think again.
    pub(super) fn share_room(
        &mut self,
        now: Instant,
        decisions: &mut Vec<FleetDecision<Id>>,
    ) -> Option<Instant> {
        self.shortage = self.find_shortage();
        let excess_since = self.excess_since.take().unwrap_or(now);
        let wants = self.members.iter().filter_map(|(&app, member)| {
            Some((app, member.summary.start_request?, member.settings.priority))
        });
        let mut wants: Vec<_> = wants.collect();
        for (&app, holder) in self.members.iter().filter(|(_, it)| it.summary.ends_turn) {
            let awaits_it = |&(other, start_request, _): &(Id, StartRequest, Priority)| {
                start_request.urgent
                    && self.members[&other].settings.exclusive == holder.settings.exclusive
            };
            if !wants.iter().any(awaits_it) {
                decisions.push(FleetDecision::KeepTurn(app));
            }
        }
        if wants.is_empty() && self.shortage.is_none() && self.limits.max_running.is_none() {
            return None;
        }
        let preferred = self.preferred(now);
        wants.sort_by_cached_key(|&(app, start_request, priority)| {
            // Or more important apps that keep starting would take every slot.
            let is_overdue =
                start_request.urgent && self.members[&app].has_timed_out(start_request, now);
            (
                Reverse(start_request.urgent),
                Reverse(if is_overdue { Priority::High } else { priority }),
                Some(app) != preferred,
                start_request.since,
            )
        });
        let holders = self.holders();

        let count = |is: &dyn Fn(&Member<Id>) -> bool| {
            self.members.values().filter(|member| is(member)).count()
        };
        let limit =
            |limit: Option<NonZeroU32>| limit.map_or(usize::MAX, |limit| limit.get() as usize);
        let (max_running, max_starting) = (
            limit(self.limits.max_running),
            limit(self.limits.max_starting),
        );
        let mut running = count(&Member::has_room);
        let mut starting = count(&|member| {
            takes_slot(&member.settings)
                && member
                    .summary
                    .starting_since
                    .is_some_and(|at| now < at + SLOT)
        });
        // Room that is about to come free, and that no waiting app counts on yet.
        let mut freeing = count(&Member::is_leaving);
        let mut idle = self.idle_apps(now);

        if let Some(&(first, ..)) = wants.first().filter(|it| it.1.urgent) {
            idle.spare(&self.needs.needed_by(first));
        }

        let allowed = max_running.max(self.needs.largest_group());
        let excess = self
            .shortage
            .or((running.saturating_sub(freeing) > allowed).then_some(Limit::MaxRunning));
        self.excess_since = excess.map(|_| excess_since);
        let awaits_effect = self.awaits_effect(now);
        if let Some(limit) = excess.filter(|_| freeing == 0 && !awaits_effect)
            && let IdleCandidate::App(app) = idle.take(excess_since, now)
        {
            freeing += 1;
            self.shed = Some((app, now));
            let to = wants
                .first()
                .filter(|(_, start_request, _)| start_request.urgent)
                .map(|&(app, ..)| app);
            self.ask(app, now, FleetDecision::Yield { app, limit, to }, decisions);
        }

        let mut waiting = false;
        // The apps that have been given room just now.
        let mut admitted = BTreeSet::new();
        for (app, start_request, priority) in wants {
            let member = &self.members[&app];
            let (is_needed, settings) = (member.summary.is_needed, member.settings.clone());
            let mut group = self.needs.needed_by(app);
            idle.spare(&group);
            group.insert(app);
            let lacks_room = |it: &Id| {
                !admitted.contains(it) && !self.members.get(it).is_some_and(Member::has_room)
            };
            let has_room = !lacks_room(&app);
            let missing = Vec::from_iter(group.iter().copied().filter(lacks_room));
            let over = (running + missing.len()).saturating_sub(max_running.max(group.len()));
            // No memory can be freed for it, but by stopping what it needs.
            let is_own_shortage = running > 0
                && running + missing.len() == group.len()
                && self.shortage != Some(Limit::MaxLoad);
            // A wake from hibernation is no start.
            let takes_slot = takes_slot(&settings) && member.summary.residence.takes_room();
            let holder = settings
                .exclusive
                .as_ref()
                .map(|name| holders[name])
                .filter(|&holder| holder != app);
            // Whether the obstacle is going away by itself.
            let (blocked_by, passing) = if let Some(holder) = holder {
                let member = &self.members[&holder];
                // A turn lasts for as long as its connections do.
                let passing = !member.summary.staying && !member.summary.ends_turn
                    || member.summary.starting_since.is_some();
                if start_request.urgent && member.may_be_asked(now) {
                    self.ask(
                        holder,
                        now,
                        FleetDecision::EndTurn {
                            app: holder,
                            to: app,
                        },
                        decisions,
                    );
                }
                (BlockedBy::Holder(holder), passing)
            } else if let Some(limit) = self.shortage.filter(|_| !has_room && !is_own_shortage) {
                let is_shedding = freeing > 0
                    || awaits_effect
                    || idle.choose(start_request.since, now) != IdleCandidate::Nobody;
                (BlockedBy::Limit(limit), is_shedding)
            } else if !has_room && over > 0 {
                let (short, mut choice) = (over.min(missing.len()), IdleCandidate::Nobody);
                while start_request.urgent && freeing < short {
                    choice = idle.take(start_request.since, now);
                    let IdleCandidate::App(victim) = choice else {
                        break;
                    };
                    let decision = FleetDecision::Yield {
                        app: victim,
                        limit: Limit::MaxRunning,
                        to: Some(app),
                    };
                    self.ask(victim, now, decision, decisions);
                    freeing += 1;
                }
                let passing = freeing > 0 || choice == IdleCandidate::Soon;
                freeing = freeing.saturating_sub(short);
                if passing && start_request.urgent {
                    // Or single apps would take each place that comes free for the group.
                    running += missing.len() - short;
                }
                (BlockedBy::Limit(Limit::MaxRunning), passing)
            } else {
                running += missing.len();
                admitted.extend(missing);
                if takes_slot && starting >= max_starting && !is_needed {
                    // Its room is kept for it meanwhile.
                    (BlockedBy::MaxStarting, true)
                } else {
                    starting += usize::from(takes_slot);
                    if Some(app) == preferred {
                        self.favoured_at = Some(now);
                    }
                    decisions.push(FleetDecision::Start(app));
                    continue;
                }
            };

            let is_limit = matches!(blocked_by, BlockedBy::Limit(_));
            let timed_out = self.members[&app].has_timed_out(start_request, now);
            if start_request.urgent
                && (is_limit && priority == Priority::Low && !passing
                    || timed_out && (is_limit || !passing))
            {
                decisions.push(FleetDecision::Refuse(app, blocked_by));
                // The holder's own clients have waited as long, and some rival may always wait.
                if let Some(holder) = holder.filter(|it| self.members[it].summary.ends_turn) {
                    self.ask(holder, now, FleetDecision::KeepTurn(holder), decisions);
                }
            } else if self
                .members
                .get_mut(&app)
                .is_some_and(|member| member.blocked_by.replace(blocked_by) != Some(blocked_by))
            {
                decisions.push(FleetDecision::Wait(app, blocked_by));
            }
            // Only these waits can end by the passing of time.
            waiting |= start_request.urgent || blocked_by == BlockedBy::MaxStarting;
        }
        let can_shed = excess.is_some()
            && self
                .members
                .values()
                .any(|member| member.summary.last_active.is_some());
        (waiting || can_shed).then_some(now + RETRY)
    }

    /// The app that an overdue start is most likely waiting for: the latest to want a slot since
    /// that start began. There is one in each `SLOT` at most, so that the others are not starved.
    fn preferred(&self, now: Instant) -> Option<Id> {
        let starts = self
            .members
            .values()
            .filter_map(|member| member.summary.starting_since);
        let overdue = starts.min().filter(|&began| {
            now >= began + SLOT && self.favoured_at.is_none_or(|at| now >= at + SLOT)
        })?;
        self.members
            .iter()
            .filter(|(_, member)| member.blocked_by == Some(BlockedBy::MaxStarting))
            .filter_map(|(&app, member)| Some((member.summary.start_request?.since, app)))
            .max()
            .filter(|&(since, _)| since >= overdue)
            .map(|(_, app)| app)
    }

    /// Whether an app has given way and no reading shows that yet. One that has declined is
    /// not waited for, or a few busy apps would shield the idle ones behind them.
    fn awaits_effect(&mut self, now: Instant) -> bool {
        self.shed = self
            .shed
            .and_then(|(app, at)| match self.members.get(&app) {
                Some(member) if member.is_running() && member.summary.staying => None,
                Some(member) if member.is_running() => Some((app, now)),
                Some(_) | None => (now < at + READING_PERIOD).then_some((app, at)),
            });
        self.shed.is_some()
    }

    fn ask(
        &mut self,
        app: Id,
        now: Instant,
        decision: FleetDecision<Id>,
        decisions: &mut Vec<FleetDecision<Id>>,
    ) {
        if let Some(member) = self.members.get_mut(&app) {
            member.asked_at = Some(now);
            match decision {
                FleetDecision::Yield { limit, to, .. } if member.summary.is_pinned => {
                    let dependents = self.needs.dependents_of(app);
                    decisions.extend(dependents.map(|(app, _)| FleetDecision::Yield {
                        app,
                        limit,
                        to,
                    }));
                }
                decision => decisions.push(decision),
            }
        }
    }

    /// For each `exclusive` name, the app that has it or is next: the one that has waited
    /// longest, whatever its priority, so that all get their turn.
    fn holders(&self) -> HashMap<Arc<str>, Id> {
        let rank = |member: &Member<Id>| {
            let start_request = member
                .summary
                .start_request
                .map(|StartRequest { since, urgent, .. }| (!urgent, since));
            (!member.summary.awake, start_request)
        };
        let mut holders = HashMap::new();
        for (&app, member) in &self.members {
            if let Some(name) = &member.settings.exclusive {
                let holder = holders.entry(name.clone()).or_insert(app);
                if rank(member) < rank(&self.members[holder]) {
                    *holder = app;
                }
            }
        }
        holders
    }

    fn idle_apps(&self, now: Instant) -> IdleApps<Id> {
        let candidates = self
            .members
            .iter()
            .filter(|(_, member)| member.may_be_asked(now));
        IdleApps::new(candidates.filter_map(|(&app, member)| {
            // zso may not have seen yet that it is ready, and has served its one client.
            let is_starting = member.summary.starting_since.is_some() && !member.summary.is_kept;
            let last_active = member.summary.last_active.or(is_starting.then_some(now))?;
            Some((member.settings.priority, last_active, app))
        }))
    }

    fn find_shortage(&self) -> Option<Limit> {
        let machine = self.machine.map(|(_, machine)| machine);
        let used = || {
            self.members
                .values()
                .map(|member| member.summary.memory)
                .sum::<u64>() as f64
        };
        let limits = &self.limits;
        // Each as a share of what is allowed.
        let usage = [
            (
                Limit::Memory,
                limits.memory.map(|limit| used() / limit.get() as f64),
            ),
            (
                Limit::MinFreeMemory,
                limits
                    .min_free_memory
                    .zip(machine)
                    .map(|(least, m)| least.get() as f64 / m.free_memory as f64),
            ),
            (
                Limit::MaxLoad,
                limits
                    .max_load
                    .zip(machine)
                    .map(|(most, machine)| machine.load / most),
            ),
        ];
        let is_short = |&(limit, usage): &(Limit, Option<f64>)| {
            usage.is_some_and(|usage| {
                usage
                    > if self.shortage == Some(limit) {
                        1.0 - MARGIN
                    } else {
                        1.0
                    }
            })
        };
        usage.into_iter().find(is_short).map(|(limit, _)| limit)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use super::super::{AppSummary, Machine};
    use super::*;
    use crate::config::{Limits, SelfPreservation};

    /// Whether a waiting app may start, after each reading in turn.
    fn starts<const N: usize>(limits: Limits, readings: [(u64, f64); N]) -> [bool; N] {
        let mut fleet = Fleet::new(limits, SelfPreservation::default());
        let mut now = Instant::now();
        let start_request = Some(StartRequest {
            since: now,
            urgent: true,
            incumbent: false,
        });
        fleet.update(
            0,
            AppSummary {
                start_request,
                ..AppSummary::default()
            },
            &Arc::default(),
        );
        readings.map(|(free_memory, load)| {
            now += READING_PERIOD;
            fleet
                .decide(now, Some(Machine { free_memory, load }))
                .contains(&FleetDecision::Start(0))
        })
    }

    #[test]
    fn a_shortage_lasts_until_its_limit_is_left_well_behind() {
        let expected = [true, false, false, true, true];
        let memory = Limits {
            min_free_memory: NonZeroU64::new(1000),
            ..Limits::default()
        };
        let readings = [1010, 990, 1010, 1200, 1010].map(|free| (free, 0.0));
        assert_eq!(starts(memory, readings), expected);

        let load = Limits {
            max_load: Some(4.0),
            ..Limits::default()
        };
        let readings = [3.9, 4.1, 3.9, 3.5, 3.9].map(|load| (0, load));
        assert_eq!(starts(load, readings), expected);
    }
}
