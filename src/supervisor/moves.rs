//! Moves an instance to the other lane, off the loop.

use std::io;
use std::os::fd::BorrowedFd;

use log::Level;
use mio::Interest;

use super::entry::RunId;
use super::reactor::{AppId, Source};
use super::{Owner, Supervisor};
use crate::policy::{Event, News};
use crate::process::{ListenerSwap, move_listeners};
use crate::protocol::Lane;

pub type MoveResult = (RunId, anyhow::Result<()>);

impl Supervisor {
    pub(super) fn begin_move(&mut self, id: AppId, lane: Lane) {
        let Some(run) = &self.apps[id].runs[lane] else {
            return;
        };
        let (run_id, is_filtered) = (run.id, run.adopter.is_some());
        let roots = self.family.roots(run.tags());
        let copy = |socket: Option<BorrowedFd<'_>>| {
            socket.ok_or(io::ErrorKind::NotFound)?.try_clone_to_owned()
        };
        let swaps = self.apps[id].listeners.iter().map(|listener| {
            Ok(ListenerSwap {
                old: copy(listener.instance_socket(lane))?,
                new: copy(listener.next_socket(lane))?,
            })
        });
        let begun = swaps.collect::<io::Result<Vec<_>>>().and_then(|swaps| {
            (self.tracer).submit(move || (run_id, move_listeners(roots, &swaps, is_filtered)))
        });
        if let Err(error) = begun {
            self.end_move(run_id, Err(error.into()));
        }
    }

    pub(super) fn on_worker(&mut self) {
        while let Some((run, result)) = self.tracer.next_result() {
            // The policy has to hear all that was said of the old lane first.
            self.collect_arrivals();
            self.settle_events();
            self.end_move(run, result);
            self.settle_events();
        }
    }

    fn end_move(&mut self, run_id: RunId, result: anyhow::Result<()>) {
        let RunId { app: id, lane, .. } = run_id;
        self.post(id, Event::Moved(result.is_ok()));
        if let Err(cause) = result {
            let error = format!("cannot move it to its waiting clients: {cause:#}");
            return self.complain(id, Level::Warn, error);
        }
        self.note(
            id,
            Level::Debug,
            format_args!("moved to its waiting clients"),
        );
        let listeners = self.apps[id].listeners.iter_mut();
        if listeners
            .filter_map(|it| it.close_aside(lane).then_some(()))
            .count()
            > 0
        {
            return;
        }
        let moved = RunId {
            lane: !lane,
            ..run_id
        };
        let entry = &mut self.apps[id];
        entry.runs.0.swap(0, 1);
        let clients = (entry.listeners.iter())
            .map(|it| it.tallies[!lane].announced())
            .sum();
        let Some(run) = &mut entry.runs[!lane] else {
            return;
        };
        run.id = moved;
        self.owners
            .extend(run.tag.map(|tag| (tag, Owner::Instance(id, !lane))));
        let output = run.output.pipe().map(|it| (it, Source::Output(id, !lane)));
        let notify = run
            .notify
            .as_ref()
            .map(|it| (std::os::fd::AsFd::as_fd(it), Source::Notify(id, !lane)));
        let calls = run
            .adopter
            .as_ref()
            .map(|it| (std::os::fd::AsFd::as_fd(it), Source::Calls(id, !lane)));
        for (fd, source) in [output, notify, calls].into_iter().flatten() {
            let _ = self.reactor.rewatch(fd, source, Interest::READABLE);
        }
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| job.run == run_id) {
            job.run = moved;
        }
        self.clients.rename(run_id, moved);
        self.report(id, !lane, News::Arrived { clients });
        for lane in Lane::BOTH {
            self.attend_or_warn(id, lane);
        }
    }
}
