//! Sees to the clients that no instance is about to take, and starts instances.

use std::time::{Duration, Instant};

use super::{Facts, Room, Wish, overlaps};
use crate::config::Settings;
use crate::policy::doom::Doom;
use crate::policy::fleet::Want;
use crate::policy::instance::Instance;
use crate::policy::{Action, Depth, Haste, Turn};
use crate::protocol::{BreakerState, Lane, Share, Sight, StopReason};

/// The least time between two starts that only `keepAwake` asks for.
const REST: Duration = Duration::from_secs(1);

impl Facts {
    /// `had_instance` is whether the app had one before this look.
    pub(super) fn provide(&mut self, sight: &Sight, had_instance: bool, turn: &mut Turn<'_>) {
        let (now, front, room) = (turn.now, turn.front(), self.room.take());
        if self.all().any(|instance| instance.doom.is_none()) {
            self.summoned = false;
        }
        let unattended = |lane: &Lane| self.instances[*lane].is_none() && sight.waiting(*lane) > 0;
        self.owed.take_if(|lane| sight.waiting(*lane) == 0);
        let first = self.owed.unwrap_or(front);
        let unattended: Vec<Lane> = [first, !first].into_iter().filter(unattended).collect();
        let staying = Lane::BOTH.into_iter().find(|&lane| {
            self.instances[lane]
                .as_ref()
                .is_some_and(|i| !i.is_leaving())
        });
        let cooling = self.breaker.is_cooling(now);

        if self.is_out_of_service() || staying.is_none() && (cooling || room == Some(Room::Denied))
        {
            self.summoned = false;
            turn.actions
                .extend(unattended.into_iter().map(|lane| Action::Refuse {
                    lane,
                    address: None,
                }));
            if self.all().next().is_none()
                && let Some(waking) = &mut self.waking
            {
                waking.leftovers = Default::default();
            }
            self.watch_breaker(sight, turn);
            return self.set_want(None);
        }
        self.watch_breaker(sight, turn);

        let urgent = !unattended.is_empty() || self.summoned;
        let wanted = urgent
            || self.is_kept_awake(turn.rules)
                && self.awakening(turn.rules).is_none_or(|at| now >= at);
        let clients = unattended.first().copied().unwrap_or(front);
        let lanes = match (
            self.instances[front].is_some(),
            self.instances[!front].is_some(),
        ) {
            _ if cooling || self.cleaning > 0 => None,
            (false, false) if wanted && turn.rules.holds_clients_back() => {
                Some((clients, !clients))
            }
            (false, false) if wanted => Some((clients, clients)),
            (true, false) if unattended.is_empty() && self.awaits_successor(front, turn.rules) => {
                Some((front, !front))
            }
            (false, true)
                if urgent
                    && staying.is_none()
                    && overlaps(turn.rules)
                    && !turn.rules.holds_clients_back() =>
            {
                Some((front, front))
            }
            (true | false, _) => None,
        };
        let Some((steer_to, lane)) = lanes else {
            return self.set_want(None);
        };
        if room != Some(Room::Granted) {
            // An app that is only being replaced has not given its room up.
            let incumbent = had_instance
                && !matches!(
                    self.last_stop,
                    Some(StopReason::Idle | StopReason::Pressure)
                );
            let want = self.want().unwrap_or(Want {
                since: now,
                urgent,
                incumbent,
            });
            let since = if urgent && !want.urgent {
                now
            } else {
                want.since
            };
            return self.set_want(Some(Want {
                since,
                urgent,
                ..want
            }));
        }

        turn.steer(steer_to, Share::NONE);
        if turn.rules.holds_clients_back() && lane == front {
            // A client may have come to that lane since the look.
            self.room = room;
            return turn.act(Action::Look(Depth::Queues));
        }
        let other = !steer_to;
        if self.instances[other].is_none() && sight.waiting(other) > 0 {
            self.owed = Some(other);
        }
        self.breaker.attempt(now);
        let instance = self.instances[lane].insert(Box::new(Instance::start(lane, sight, turn)));
        if let Some(haste) = self.retiring {
            instance.condemn(Doom::retiring(haste), turn);
        }
        (self.wish, self.summoned) = (Wish::Serve, false);
        self.waking.get_or_insert_default().rest_until = turn.rules.keep_awake.then(|| now + REST);
        self.set_want(None);
    }

    pub(super) fn is_out_of_service(&self) -> bool {
        self.wish == Wish::Refuse || self.retiring >= Some(Haste::Now)
    }

    /// Whether a client that waits will get an instance.
    pub(super) fn will_serve(&self, now: Instant) -> bool {
        !self.is_out_of_service() && !self.breaker.is_cooling(now)
    }

    fn set_want(&mut self, want: Option<Want>) {
        if want.is_some() || self.waking.is_some() {
            self.waking.get_or_insert_default().want = want;
        }
        self.waking.take_if(|waking| {
            waking.want.is_none() && waking.rest_until.is_none() && waking.leftovers.is_empty()
        });
    }

    /// Where zso accepts, an instance can outlive the breaker's opening, and must get no client.
    fn watch_breaker(&mut self, sight: &Sight, turn: &mut Turn<'_>) {
        for lane in Lane::BOTH {
            // The clients of a lane with no instance go to the other's.
            let instance = self.instances[lane]
                .as_ref()
                .or(self.instances[!lane].as_ref());
            let has_clients = sight.waiting(lane) > 0 && instance.is_some_and(|i| i.can_accept());
            if has_clients
                && turn.rules.handoff.zso_accepts()
                && self.breaker.state() == BreakerState::Open
            {
                if self.breaker.is_cooling(turn.now) {
                    turn.act(Action::Refuse {
                        lane,
                        address: None,
                    });
                } else {
                    self.breaker.attempt(turn.now);
                }
            }
        }
    }

    fn is_kept_awake(&self, rules: &Settings) -> bool {
        rules.keep_awake
            && self.wish == Wish::Serve
            && self.retiring.is_none()
            && self.all().next().is_none()
    }

    /// When `keepAwake` may start it again.
    pub(super) fn awakening(&self, rules: &Settings) -> Option<Instant> {
        let rested = self.waking.as_ref().and_then(|waking| waking.rest_until);
        rested
            .max(self.breaker.cooldown_end())
            .filter(|_| self.is_kept_awake(rules))
    }
}
