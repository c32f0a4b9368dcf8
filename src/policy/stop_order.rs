//! The order in which apps stop when the supervisor does.
//!
//! An app that is finishing its requests may need any other. So an app's addresses stay open
//! until no other has an instance from before the stop, and an app to which another is connected,
//! or that another `needs`, drains only after that one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Event, ShutdownMode};

/// For how long an app is kept for another when zso itself may be killed soon.
const BRIEF_HOLD: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct StopOrder<Id> {
    shutdown_mode: ShutdownMode,
    began: Instant,
    /// The apps that have not been told to wind down, and those that have not been told to shut
    /// down.
    serving: BTreeSet<Id>,
    open: BTreeSet<Id>,
    finishing: BTreeSet<Id>,
    /// The first app of each pair has a connection to the second, or needs it.
    calls: BTreeSet<(Id, Id)>,
}

impl<Id: Copy + Ord> StopOrder<Id> {
    pub fn new(
        apps: BTreeSet<Id>,
        awake: BTreeSet<Id>,
        calls: Vec<(Id, Id)>,
        shutdown_mode: ShutdownMode,
        now: Instant,
    ) -> StopOrder<Id> {
        StopOrder {
            shutdown_mode,
            began: now,
            serving: apps.clone(),
            open: apps,
            finishing: awake,
            calls: calls.into_iter().filter(|(from, to)| from != to).collect(),
        }
    }

    /// `is_finishing` is whether an app still has an instance from before the stop.
    pub fn advance(&mut self, is_finishing: impl Fn(Id) -> bool, now: Instant) -> Vec<(Id, Event)> {
        self.finishing.retain(|&app| is_finishing(app));
        let shutting_down = match self.finishing.len() {
            0 => std::mem::take(&mut self.open),
            1 => &self.finishing & &self.open,
            _ => BTreeSet::new(),
        };
        for app in &shutting_down {
            self.open.remove(app);
            self.serving.remove(app);
        }
        let holds = self.shutdown_mode != ShutdownMode::Brief || now < self.began + BRIEF_HOLD;
        (self.calls).retain(|(from, to)| {
            holds && [from, to].map(|it| self.finishing.contains(it)) == [true; 2]
        });
        let mut needed: BTreeSet<Id> = self.calls.iter().map(|&(_, to)| to).collect();
        // Apps that are connected in a circle would wait for each other.
        if needed.len() == self.finishing.len() {
            needed.clear();
        }
        let winding_down = &self.serving - &needed;
        self.serving.retain(|app| needed.contains(app));
        let retire = shutting_down
            .into_iter()
            .map(|app| (app, Event::Shutdown(self.shutdown_mode)));
        let wind_down = winding_down
            .into_iter()
            .map(|app| (app, Event::WindDown(self.shutdown_mode)));
        retire.chain(wind_down).collect()
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let matters = self.shutdown_mode == ShutdownMode::Brief && !self.calls.is_empty();
        Some(self.began + BRIEF_HOLD).filter(|&at| matters && at > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETIRE: Event = Event::Shutdown(ShutdownMode::Drain);
    const WIND_DOWN: Event = Event::WindDown(ShutdownMode::Drain);

    /// Three apps, of which the last is asleep.
    fn command(
        calls: &[(usize, usize)],
        shutdown_mode: ShutdownMode,
        now: Instant,
    ) -> StopOrder<usize> {
        StopOrder::new(
            [0, 1, 2].into(),
            [0, 1].into(),
            calls.into(),
            shutdown_mode,
            now,
        )
    }

    #[test]
    fn an_address_stays_open_until_the_other_apps_have_finished() {
        let now = Instant::now();
        let mut command = command(&[], ShutdownMode::Drain, now);
        assert_eq!(
            command.advance(|_| true, now),
            [0, 1, 2].map(|app| (app, WIND_DOWN))
        );
        assert_eq!(command.advance(|_| true, now), []);
        assert_eq!(command.advance(|app| app == 1, now), [(1, RETIRE)]);
        assert_eq!(command.advance(|_| false, now), [(0, RETIRE), (2, RETIRE)]);
    }

    #[test]
    fn an_app_drains_only_after_one_that_is_connected_to_it() {
        let now = Instant::now();
        let mut command = command(&[(0, 1), (0, 0)], ShutdownMode::Drain, now);
        assert_eq!(
            command.advance(|_| true, now),
            [(0, WIND_DOWN), (2, WIND_DOWN)]
        );
        assert_eq!(command.deadline(now), None);
        assert_eq!(command.advance(|_| true, now + BRIEF_HOLD * 100), []);
        assert_eq!(command.advance(|app| app == 1, now), [(1, RETIRE)]);
    }

    #[test]
    fn apps_that_are_connected_in_a_circle_drain_together() {
        let now = Instant::now();
        let mut command = command(&[(0, 1), (1, 0)], ShutdownMode::Drain, now);
        assert_eq!(
            command.advance(|_| true, now),
            [0, 1, 2].map(|app| (app, WIND_DOWN))
        );
    }

    #[test]
    fn a_brief_stop_keeps_an_app_for_another_only_for_a_few_seconds() {
        let now = Instant::now();
        let mut command = command(&[(0, 1)], ShutdownMode::Brief, now);
        command.advance(|_| true, now);
        let end = now + BRIEF_HOLD;
        assert_eq!(command.deadline(now), Some(end));
        assert_eq!(
            command.advance(|_| true, end),
            [(1, Event::WindDown(ShutdownMode::Brief))]
        );
        assert_eq!(command.deadline(end), None);
    }
}
