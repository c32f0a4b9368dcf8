//! Starts an instance with its sockets, answers its `bind` calls, and takes the sockets back.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Context;
use mio::Interest;

use super::desk::Desk;
use super::entry::{Entry, Run, RunId, Waker, fingerprint, offers};
use super::jobs::Purpose;
use super::output::Output;
use super::reactor::{AppId, Source};
use super::{Owner, Supervisor};
use crate::config::{Handoff, Hook, Ready};
use crate::policy::News;
use crate::process::{Adopter, Exit, Launch, NotifySocket, env_from_file};
use crate::protocol::{Count, Lane};
use crate::sys::descriptors::check_room;
use crate::sys::socket::set_nonblocking;

impl Entry {
    /// What the app's `command` is started with, and its fingerprint.
    pub(super) fn prepare(&self, notify: &NotifySocket) -> anyhow::Result<(Launch, u64)> {
        let (app, settings, identity) = (&self.app, &self.app.settings, self.identity.as_deref());
        let from_file = env_from_file(&app.home, identity)?;
        let mut launch = Launch::new(
            app,
            identity,
            &app.command,
            &from_file,
            self.port_variable(),
        );
        settings
            .program
            .iter()
            .for_each(|program| launch.execute(program));
        launch.set("NOTIFY_SOCKET", &notify.name);
        if let Some(health) = settings
            .health
            .as_ref()
            .filter(|health| health.check.is_none())
        {
            launch.set("WATCHDOG_USEC", health.interval.as_micros().to_string());
        }
        Ok((launch, fingerprint(app, &from_file)))
    }
}

impl Supervisor {
    pub(super) fn start(&mut self, id: AppId, lane: Lane) {
        self.each_listener(id, "open a second listener", |listener, _| {
            listener.open(lane)
        });
        self.serial += 1;
        let run_id = RunId {
            app: id,
            lane,
            serial: self.serial,
        };
        let entry = &mut self.apps[id];
        let queued = |lane| {
            entry
                .listeners
                .iter()
                .map(move |listener| listener.tallies[lane].announced())
        };
        let clients = queued(lane).sum();
        let waker = queued(lane)
            .zip(queued(!lane))
            .position(|queued| queued != (0, 0));
        let run = Run::new(
            run_id,
            Output::new(&entry.app),
            waker.map_or(Waker::Command, Waker::Unknown),
        );
        entry.runs[lane] = Some(Box::new(run));
        self.awake.insert(id);
        self.report(id, lane, News::Arrived { clients });
        match self.apps[id].app.settings.hook(Hook::Starting).cloned() {
            Some(command) => {
                self.histories[id].counters.add(Count::Starts, 1);
                self.start_job(run_id, Purpose::Hook(Hook::Starting, None), &command);
            }
            None => {
                let is_process = self.apps[id].app.settings.handoff != Handoff::Connection;
                self.histories[id]
                    .counters
                    .add(Count::Starts, is_process.into());
                self.launch(id, lane);
            }
        }
        self.attend_or_warn(id, lane);
        self.end_batch();
        self.schedule_weighing(id);
    }

    pub(super) fn launch(&mut self, id: AppId, lane: Lane) {
        if let Err(error) = self.spawn(id, lane) {
            self.fail_start(id, lane, format!("{error:#}"));
        }
    }

    pub(super) fn fail_start(&mut self, id: AppId, lane: Lane, cause: String) {
        let Some(run) = &mut self.apps[id].runs[lane] else {
            return;
        };
        run.exit = Some(Exit::NeverRan(cause));
        let gone = run.tag.is_none();
        self.report(id, lane, News::Exited { clean: false, gone });
    }

    fn spawn(&mut self, id: AppId, lane: Lane) -> anyhow::Result<()> {
        check_room().context("zso is out of descriptors (ulimit -Hn)")?;
        let entry = &mut self.apps[id];
        let notify = NotifySocket::open().context("cannot open a notify socket")?;
        self.reactor
            .watch(&notify, Source::Notify(id, lane), Interest::READABLE)?;
        let (mut launch, fingerprint) = entry.prepare(&notify)?;
        let (app, settings) = (&entry.app, &*entry.app.settings);
        let run = entry.runs[lane].as_mut().context("it has ended")?;
        let offers = offers(app, &entry.listeners, lane);
        anyhow::ensure!(
            offers.len() == entry.listeners.len(),
            "cannot open a second listener"
        );

        run.fingerprint = fingerprint;
        run.notify = Some(notify);
        if let Some(Ready::Log(text)) = &settings.ready {
            run.output.watch_for(text);
        }
        let output = run
            .output
            .open(&self.reactor, Source::Output(id, lane))
            .context("cannot make a pipe for its output")?;

        for offer in &offers {
            // The flag is shared with every earlier instance. Apps expect it as `socket` leaves it.
            set_nonblocking(offer.socket, settings.handoff.zso_accepts())?;
        }
        let sockets = offers.iter().map(|offer| Some(offer.socket));
        let mut fds = vec![None, Some(output.as_fd()), Some(output.as_fd())];
        match settings.handoff {
            Handoff::Auto | Handoff::Fds => {
                launch.announce_sockets(app);
                fds.extend(sockets);
                if settings.handoff == Handoff::Auto {
                    launch.filter(Adopter::filter(&offers));
                }
            }
            Handoff::Stdin => fds[0] = Some(offers[0].socket),
            Handoff::Proxy => run.desk = Some(Desk::new(None)),
            Handoff::Connection => {
                (run.desk, run.spawned) = (Some(Desk::new(Some((launch, output)))), true);
                return Ok(());
            }
        }

        let (tag, pid, notifier) = self
            .family
            .spawn(launch, &fds)
            .context("cannot start a process")?;
        log::debug!("{}: started pid {pid}", app.name);
        (run.tag, run.spawned) = (Some(tag), true);
        self.owners.insert(tag, Owner::Instance(id, lane));
        match notifier {
            Some(Ok(notifier)) => {
                self.reactor
                    .watch(&notifier, Source::Calls(id, lane), Interest::READABLE)?;
                run.adopter = Some(Adopter::new(notifier));
            }
            Some(Err(error)) => run.hint = Some(super::findings::adoption_hint(&error)),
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

    /// Takes the lane back from an instance that has ended.
    pub(super) fn release(&mut self, id: AppId, lane: Lane) {
        self.last_words(id, lane);
        let Some(run) = self.apps[id].runs[lane].take() else {
            return;
        };
        self.cancel_checks(run.id);
        if self.apps[id].all_runs().next().is_none() {
            self.awake.remove(&id);
            self.reactor.set_timer(Source::Scales(id), None);
        }
        for source in [Source::Output(id, lane), Source::Lane(id, lane)] {
            self.reactor.set_timer(source, None);
        }
        self.each_listener(id, "listen again", |listener, _| {
            listener.close_aside(lane);
            listener.revive(lane)
        });
        self.attend_or_warn(id, lane);
    }
}
