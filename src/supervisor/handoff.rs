//! Starts an instance with its sockets, and attends to it: its output and its `bind` calls.

use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Context;
use log::Level;
use mio::Interest;
use mio::unix::pipe;

use super::Supervisor;
use super::entry::{Run, Waker, offers};
use super::reactor::{AppId, Source};
use crate::config::Handoff;
use crate::policy::Event;
use crate::process::{Adopter, Exit, Launch, Tree};
use crate::protocol::Lane;
use crate::state::{Capture, LogName};
use crate::sys::socket::set_nonblocking;

/// How long an app's output is left unread while the disk is behind.
const OUTPUT_PAUSE: Duration = Duration::from_millis(10);
/// Enough reads to empty the largest pipe that an ordinary user can make.
const LAST_READS: usize = 17;

impl Supervisor {
    /// Returns what the policy needs to hear of it.
    pub(super) fn start(&mut self, id: AppId, lane: Lane) -> Event {
        let entry = &mut self.apps[id];
        let queued: Vec<u32> = entry
            .listeners
            .iter()
            .map(|listener| listener.tallies[lane].announced())
            .collect();
        entry.starts += 1;
        let mut run = Box::new(Run {
            number: entry.starts,
            began: Instant::now(),
            tag: None,
            exit: None,
            output: None,
            capture: Capture::new(LogName::of(&entry.app)),
            adopter: None,
            adopted: false,
            suspended: Tree::default(),
            signalled: Tree::default(),
            was_booting: false,
            woken_by: queued
                .iter()
                .position(|&clients| clients > 0)
                .map_or(Waker::Command, Waker::Unknown),
            other_ports: Vec::new(),
            hint: None,
        });
        let event = match self.spawn(id, lane, &mut run) {
            Ok(()) => Event::Arrived {
                lane,
                clients: queued.iter().sum(),
            },
            Err(error) => {
                run.exit = Some(Exit::NeverRan(format!("{error:#}")));
                Event::Exited {
                    lane,
                    clean: false,
                    gone: run.tag.is_none(),
                }
            }
        };
        self.apps[id].runs[lane] = Some(run);
        self.awake.insert(id);
        self.attend_or_warn(id, lane);
        self.end_batch();
        event
    }

    fn spawn(&mut self, id: AppId, lane: Lane, run: &mut Run) -> anyhow::Result<()> {
        let entry = &self.apps[id];
        let (app, settings) = (&entry.app, &*entry.app.settings);
        let offers = offers(app, &entry.listeners, lane);
        anyhow::ensure!(
            offers.len() == entry.listeners.len(),
            "cannot open a second listener"
        );
        let mut launch = Launch::new(
            app,
            &app.command,
            settings.app_port.map(u16::from).or(entry.first_port()),
        )?;
        launch.announce_sockets(app);
        match settings.handoff {
            Handoff::Auto => launch.filter(Adopter::filter(&offers)),
            Handoff::Fds => {}
        }

        let (writer, reader) = pipe::new().context("cannot make a pipe for its output")?;
        writer.set_nonblocking(false)?;
        self.reactor
            .watch(&reader, Source::Output(id, lane), Interest::READABLE)?;
        run.output = Some(reader);
        let mut fds = vec![None, Some(writer.as_fd()), Some(writer.as_fd())];
        for offer in &offers {
            // The flag is shared with every earlier instance. Apps expect it as `socket` leaves it.
            set_nonblocking(offer.socket, false)?;
            fds.push(Some(offer.socket));
        }

        let (tag, pid, notifier) = self
            .family
            .spawn(launch, &fds)
            .context("cannot start a process")?;
        log::debug!("{}: started pid {pid}", app.name);
        run.tag = Some(tag);
        self.owners.insert(tag, (id, lane));
        match notifier {
            Some(Ok(notifier)) => {
                self.reactor
                    .watch(&notifier, Source::Calls(id, lane), Interest::READABLE)?;
                run.adopter = Some(Adopter::new(notifier));
            }
            Some(Err(error)) => run.hint = Some(super::tell::adoption_hint(&error)),
            None => {}
        }
        Ok(())
    }

    pub(super) fn on_calls(&mut self, id: AppId, lane: Lane) {
        let Some(entry) = self.apps.get_mut(id) else {
            return;
        };
        let Some(adopter) = entry.runs[lane]
            .as_mut()
            .and_then(|run| run.adopter.as_mut())
        else {
            return;
        };
        let mut findings = Vec::new();
        if adopter.serve(&offers(&entry.app, &entry.listeners, lane), &mut findings) {
            self.reactor
                .set_timer(Source::Calls(id, lane), Instant::now());
        }
        for finding in findings {
            self.tell_finding(id, lane, finding);
        }
    }

    pub(super) fn on_output(&mut self, id: AppId, lane: Lane) {
        let source = Source::Output(id, lane);
        if !self.reactor.has_timer(source) && self.read_output(id, lane) {
            self.reactor.set_timer_in(
                source,
                if self.logs.is_behind() {
                    OUTPUT_PAUSE
                } else {
                    Duration::ZERO
                },
            );
        }
    }

    /// Returns whether there may be more.
    fn read_output(&mut self, id: AppId, lane: Lane) -> bool {
        let Some(run) = self
            .apps
            .get_mut(id)
            .and_then(|entry| entry.runs[lane].as_mut())
        else {
            return false;
        };
        match run
            .output
            .as_mut()
            .map(|output| output.read(&mut self.buffer))
        {
            Some(Ok(length @ 1..)) => {
                run.capture.feed(&self.logs, &self.buffer[..length]);
                return true;
            }
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Some(Ok(0) | Err(_)) | None => run.output = None,
        }
        false
    }

    /// Logs all that the instance has written, and returns its last lines.
    pub(super) fn last_words(&mut self, id: AppId, lane: Lane) -> Vec<String> {
        for _ in 0..LAST_READS {
            if !self.read_output(id, lane) {
                break;
            }
        }
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return Vec::new();
        };
        run.capture.finish(&self.logs);
        run.capture.last_lines()
    }

    /// Takes the lane back from an instance that has ended.
    pub(super) fn release(&mut self, id: AppId, lane: Lane) -> Option<Box<Run>> {
        self.last_words(id, lane);
        let run = self.apps[id].runs[lane].take()?;
        run.tag.and_then(|tag| self.owners.remove(&tag));
        if self.apps[id].all_runs().next().is_none() {
            self.awake.remove(&id);
        }
        self.reactor.set_timer(Source::Output(id, lane), None);
        self.each_listener(id, "listen again", |listener, _| listener.revive(lane));
        self.attend_or_warn(id, lane);
        self.note(id, Level::Debug, format_args!("took its sockets back"));
        Some(run)
    }
}
