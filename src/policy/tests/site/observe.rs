//! What an observation at the model shows: no more than the kernel would.

use std::time::Instant;

use super::{Held, Process, Site};
use crate::config::Handoff;
use crate::policy::ObserveDepth;
use crate::protocol::{Connection, ConnectionStage, Lane, Observation, PerLane, Queue};

impl Site {
    /// A `cheap` look shows the least that its depth allows.
    pub fn look(&mut self, depth: ObserveDepth, cheap: bool, now: Instant) -> Observation {
        let queues = self.sockets.iter_mut().map(|lanes| {
            PerLane(Lane::BOTH.map(|lane| {
                let clients = lanes[lane].queue.iter().flatten().count() as u32;
                let is_held_over = self.has_heir && self.processes[lane].is_none();
                Queue {
                    waiting: if is_held_over { 0 } else { clients },
                    held_over: if is_held_over { clients } else { 0 },
                    moved: std::mem::take(&mut lanes[lane].moved),
                    divisible: !self.is_unix,
                    ..Queue::default()
                }
            }))
        });
        let queues = queues.collect();
        let listed = |process: &Option<Process>| match (process, depth) {
            (None, _) => Vec::new(),
            (Some(process), ObserveDepth::AnyConnection) if cheap && !process.held.is_empty() => {
                vec![self.shown(&process.held[0], now)]
            }
            (Some(process), ObserveDepth::Turnover) if cheap => {
                process.held.iter().map(opaque).collect()
            }
            (Some(process), _) => {
                let open = process.held.iter().map(|held| self.shown(held, now));
                let half_open = self.handshakes.iter().map(|&(.., client)| Connection {
                    stage: ConnectionStage::HalfOpen,
                    ..Connection::unanswered(client as u64)
                });
                open.chain(half_open).collect()
            }
        };
        Observation {
            queues,
            connections: (depth != ObserveDepth::Queues)
                .then(|| PerLane(self.processes.0.each_ref().map(listed))),
        }
    }

    pub fn shown(&self, held: &Held, now: Instant) -> Connection {
        if self.is_unix || self.settings.handoff == Handoff::Connection {
            return opaque(held);
        }
        let (stage, silent) = held.on_the_wire(now);
        Connection {
            stage,
            silent,
            ..opaque(held)
        }
    }
}

fn opaque(held: &Held) -> Connection {
    Connection {
        is_pooled: held.request.is_pooled,
        ..Connection::unanswered(held.client as u64)
    }
}
