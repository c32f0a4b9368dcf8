//! Carries the policy's actions out on the model.

use std::time::{Duration, Instant};

use super::{ADDRESSES, Outcome, Process, Server, Site};
use crate::config::{Handoff, Hook};
use crate::policy::{Action, Event, InstanceEvent};
use crate::protocol::Lane;

/// How long a hook or a check takes.
const JOB: Duration = Duration::from_millis(30);

impl Site {
    pub fn act(&mut self, action: Action, now: Instant) {
        match action {
            Action::Observe(_) | Action::Remind(_) => {}
            Action::Steer(lane, share) => {
                (self.front, self.share, self.reaches_over) = (lane, share, None)
            }
            Action::Seal => (self.sealed, self.was_told_to_seal) = (!self.has_heir, true),
            Action::Start(lane) => self.start(lane, false, now),
            Action::StartAside(lane) => self.start(lane, true, now),
            Action::Move(lane) => {
                let time = self.processes[lane].as_ref().map(|it| it.server.moving);
                self.move_ends = Some((now + time.unwrap_or_default(), lane));
                self.moves += 1;
            }
            Action::Refuse { lane, address } => {
                for index in address.map_or(0..ADDRESSES, |index| index..index + 1) {
                    for client in self.sockets[index][lane].queue.drain(..).flatten() {
                        self.clients[client].outcome =
                            Some(Outcome::Fallback(now - self.clients[client].came));
                    }
                }
            }
            Action::Relay(lane) if self.settings.handoff.zso_accepts() => {
                self.reaches_over = Some(!lane)
            }
            Action::Relay(lane) => {
                let stragglers: Vec<_> = self
                    .sockets
                    .iter_mut()
                    .flat_map(|lanes| lanes[lane].queue.drain(..))
                    .flatten()
                    .collect();
                for index in stragglers {
                    let client = &mut self.clients[index];
                    if client.request.is_remote && !self.relays_everyone {
                        client.outcome = Some(Outcome::Fallback(now - client.came));
                    } else {
                        client.is_relayed = true;
                        self.enqueue(!lane, index);
                    }
                }
            }
            Action::Hook(lane, hook, _) => {
                self.hooks.push(hook);
                match hook {
                    Hook::Draining => self.answer(lane, now + JOB, InstanceEvent::Announced),
                    Hook::Stopped => self.jobs.push((now + JOB, None)),
                    Hook::Starting | Hook::Ready | Hook::Failing => {}
                }
            }
            Action::Log(_, notice) => self.notices.push(notice),
            Action::Kill(lane) => self.exit(lane, false),
            Action::Probe(lane)
            | Action::Admit(lane, _)
            | Action::Suspend(lane)
            | Action::Freeze(lane)
            | Action::Resume(lane)
            | Action::Hibernate(lane)
            | Action::Restore(lane)
            | Action::Signal(lane)
            | Action::AskBusy(lane)
            | Action::CheckHealth(lane) => self.act_on_process(action, lane, now),
        }
    }

    fn answer(&mut self, lane: Lane, at: Instant, event: InstanceEvent) {
        self.jobs.extend(
            self.processes[lane]
                .as_ref()
                .map(|process| (at, Some((process.number, event)))),
        );
    }

    fn start(&mut self, lane: Lane, is_aside: bool, now: Instant) {
        self.starts += 1;
        let server = if self.settings.handoff == Handoff::Connection {
            Server::default()
        } else {
            self.server
        };
        self.processes[lane] = Some(Process::new(self.starts, server, is_aside, now));
        self.events
            .retain(|event| !matches!(event, Event::On(_, InstanceEvent::Arrived { .. })));
        if !is_aside {
            self.report_queue(lane);
        }
        self.answer(
            lane,
            now + server.boot + JOB,
            InstanceEvent::Memory {
                bytes: server.memory,
            },
        );
    }

    fn report_queue(&mut self, lane: Lane) {
        let queues = self.sockets.iter().flat_map(|lanes| &lanes[lane].queue);
        let clients = queues.flatten().count() as u32;
        self.events
            .push_back(Event::On(lane, InstanceEvent::Arrived { clients }));
    }

    pub(super) fn end_move(&mut self, lane: Lane) {
        let process = self.processes[lane].take_if(|process| !process.server.is_immovable);
        self.events.push_back(Event::Moved(process.is_some()));
        if let Some(mut process) = process {
            let was_aside = std::mem::take(&mut process.is_aside);
            let to = if was_aside { lane } else { !lane };
            self.processes[to] = Some(process);
            self.report_queue(to);
        }
    }

    fn act_on_process(&mut self, action: Action, lane: Lane, now: Instant) {
        let Some(process) = &mut self.processes[lane] else {
            return;
        };
        let server = process.server;
        match action {
            Action::Probe(_)
                if self.settings.ready.is_some() || self.settings.handoff.zso_accepts() =>
            {
                if process.has_booted(now) && !server.never_accepts {
                    self.answer(lane, now, InstanceEvent::Ready);
                }
            }
            Action::Probe(_) => {
                let queues = self.sockets.iter_mut().map(|lanes| &mut lanes[lane].queue);
                queues
                    .filter(|queue| queue.is_empty())
                    .for_each(|queue| queue.push_back(None));
            }
            Action::Admit(_, gate) => process.gate = gate,
            Action::Suspend(_) => {
                let all = std::mem::replace(&mut process.suspended, true);
                self.events
                    .push_back(Event::On(lane, InstanceEvent::Suspended { all }));
            }
            Action::Freeze(_) => (process.suspended, process.frozen) = (true, true),
            Action::Resume(_) => (process.suspended, process.frozen) = (false, false),
            Action::Hibernate(_) => {
                process.is_hibernating = true;
                let event = match server.cannot_hibernate {
                    true => InstanceEvent::InMemory,
                    false => InstanceEvent::Saved {
                        bytes: server.memory,
                    },
                };
                self.answer(lane, now + server.moving * 5, event);
            }
            Action::Restore(_) => {
                let (number, is_hibernating) = (process.number, process.is_hibernating);
                self.jobs.retain(|&(_, job)| {
                    !matches!(job, Some((it, InstanceEvent::Saved { .. } | InstanceEvent::InMemory)) if it == number)
                });
                // Otherwise the save has just failed.
                if is_hibernating {
                    self.answer(lane, now + server.moving, InstanceEvent::InMemory);
                }
            }
            Action::Signal(_) => {
                (process.suspended, process.is_signalled) = (false, true);
                process.dies = (!server.ignores_signal).then_some(now + server.dying);
            }
            Action::AskBusy(_) => {
                let busy = now < process.busy_until;
                self.answer(lane, now + JOB, InstanceEvent::Busy(busy));
            }
            Action::CheckHealth(_) => self.answer(
                lane,
                now + JOB,
                InstanceEvent::Healthy(!server.fails_checks),
            ),
            other => unreachable!("{other:?} is not for a process"),
        }
    }
}
