//! Reads the file for a reload, and answers those who asked for it. A thread does the reading,
//! so that neither a long file nor a slow disk holds a client up.

use std::io::{self, PipeReader};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::anyhow;
use mio::Interest;

use super::Supervisor;
use super::control::Stage;
use super::reactor::Source;
use super::reload::Rejection;
use crate::config::{self, Config};
use crate::protocol::Reply;

pub struct Reading {
    thread: JoinHandle<Result<Config, config::Error>>,
    /// It closes when the thread is done.
    _sign: PipeReader,
}

impl Supervisor {
    /// Reloads now, or when the last reload is complete. Callers in `Stage::Reload` get the answer.
    pub(super) fn reload(&mut self) {
        if self.transition.is_under_way() {
            self.transition.again = true;
            return;
        }
        for (_, caller) in &mut self.control.callers {
            if let Stage::Reload { begun } = &mut caller.stage {
                *begun = true;
            }
        }
        self.notify_reloading();
        self.repair();
        let reading = match self.folder.source().as_file() {
            None => Err(anyhow!(
                "this zso was started with flags, and has no file to reload"
            )),
            Some(path) => (self.begin_reading(path.into()))
                .map_err(|error| anyhow!("cannot start a thread to read the file: {error}")),
        };
        match reading {
            Ok(reading) => self.transition.reading = Some(reading),
            Err(error) => self.conclude(Err(Rejection::Failed(error))),
        }
    }

    fn begin_reading(&self, path: PathBuf) -> io::Result<Reading> {
        let (sign, writer) = io::pipe()?;
        (self.reactor).watch(&sign, Source::Reading, Interest::READABLE)?;
        let thread = thread::Builder::new().spawn(move || {
            let _writer = writer;
            config::load(&path)
        })?;
        Ok(Reading {
            thread,
            _sign: sign,
        })
    }

    pub(super) fn on_reading(&mut self) {
        let Some(Reading { thread, .. }) = self.transition.reading.take() else {
            return;
        };
        let outcome = match thread.join().expect("reading a file cannot panic") {
            _ if self.retiring.is_some() => Err(Rejection::Failed(anyhow!("zso is stopping"))),
            Ok(config) => self.apply(config),
            Err(error) => Err(Rejection::BadFile(error.to_string())),
        };
        self.conclude(outcome);
    }

    fn conclude(&mut self, outcome: Result<(), Rejection>) {
        match outcome {
            Ok(()) => log::info!("reloaded: {}", self.transition.summary),
            Err(Rejection::BadFile(error)) => {
                log::error!("cannot reload, so nothing has changed: {error}");
                self.answer_reload(&[Reply::BadFile(error)]);
            }
            Err(Rejection::Failed(error)) => {
                log::error!("cannot reload, so nothing has changed: {error:#}");
                self.answer_reload(&[Reply::Refused(format!("{error:#}"))]);
            }
        }
        self.notify_ready();
        self.litter = super::Litter::Much;
    }

    pub(super) fn answer_reload(&mut self, replies: &[Reply]) {
        let callers = self.control.callers.iter();
        let callers =
            callers.filter(|(_, caller)| matches!(caller.stage, Stage::Reload { begun: true }));
        for index in callers.map(|(index, _)| index).collect::<Vec<_>>() {
            replies.iter().for_each(|reply| self.reply(index, reply));
        }
    }
}
