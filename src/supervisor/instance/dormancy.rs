//! Freezes and hibernates an instance, and brings it back. `policy/instance/dormant.rs` says when,
//! and `process/hibernate` moves the memory, off the loop.

use std::mem::take;
use std::time::Duration;

use log::Level;

use super::Instance;
use crate::policy::InstanceEvent;
use crate::process::{Hibernation, HibernationEvent, Thaw};
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::events::Milestone;
use crate::supervisor::reactor::Timer;
use crate::supervisor::sockets::bound_app::BoundApp;

const THAW_PERIOD: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct Dormancy {
    is_frozen: bool,
    hibernation: Option<Hibernation>,
    /// The policy has asked for its memory back.
    is_restoring: bool,
    /// Why its memory could not be put back.
    pub loss: Option<String>,
    thaw: Option<Thaw>,
}

impl Dormancy {
    /// Before any other signal, which a late CONT could undo.
    pub fn finish_thaw(&mut self) {
        self.thaw.take().into_iter().for_each(Thaw::finish);
    }

    /// Its processes are being killed.
    pub fn discard(&mut self) {
        self.hibernation = None;
    }
}

impl Instance {
    /// Whether it is frozen or hibernated.
    pub fn is_frozen(&self) -> bool {
        self.dormancy.is_frozen
    }

    pub fn freeze(&mut self, cx: &mut Context) {
        (self.dormancy.is_frozen, self.dormancy.thaw) = (true, None);
        self.stop.suspended = self.tree(cx);
        self.stop.suspended.suspend();
    }

    /// Returns whether it was frozen.
    pub fn resume(&mut self, cx: &mut Context) -> bool {
        let tree = take(&mut self.stop.suspended);
        let was_frozen = take(&mut self.dormancy.is_frozen);
        match was_frozen {
            true => self.await_thaw(Thaw::begin(tree), cx),
            false => tree.resume(),
        }
        was_frozen
    }

    pub fn advance_thaw(&mut self, _: &mut BoundApp, cx: &mut Context) {
        let thaw = self.dormancy.thaw.take().and_then(Thaw::advance);
        self.await_thaw(thaw, cx);
    }

    fn await_thaw(&mut self, thaw: Option<Thaw>, cx: &mut Context) {
        if thaw.is_some() {
            (cx.reactor).set_timer_within(Timer::Thaw(self.id().app), THAW_PERIOD);
        }
        self.dormancy.thaw = thaw;
    }

    /// For one that is frozen. What comes of it comes as [`Finished::Hibernation`].
    pub fn hibernate(&mut self, app: &BoundApp, cx: &mut Context) {
        let (id, mailbox) = (self.id(), cx.worker.mailbox());
        let begun = Hibernation::begin(
            self.tree(cx),
            cx.state_dir.folder().path().to_owned(),
            self.binds.has_filter(),
            move |event| mailbox(Finished::Hibernation(id, event)),
        );
        match begun {
            Ok(hibernation) => self.dormancy.hibernation = Some(hibernation),
            Err(error) => {
                let error = anyhow::Error::new(error).context("cannot start a thread");
                self.on_hibernation(HibernationEvent::NotSaved(error), app, cx);
            }
        }
    }

    pub fn restore(&mut self) {
        if let Some(hibernation) = &self.dormancy.hibernation {
            self.dormancy.is_restoring = true;
            hibernation.restore();
        }
    }

    pub fn on_hibernation(&mut self, event: HibernationEvent, app: &BoundApp, cx: &mut Context) {
        let (id, is_restoring) = (self.id(), self.dormancy.is_restoring);
        match event {
            HibernationEvent::Saved(bytes) => {
                return self.handle.report(InstanceEvent::Saved { bytes }, cx);
            }
            HibernationEvent::NotSaved(cause) if !is_restoring => {
                let error = format!("cannot hibernate, and keeps its memory: {cause:#}");
                app.set_error_once(Level::Warn, error.clone(), cx);
                cx.events.announce(Milestone::Hibernated(id, Err(error)));
            }
            HibernationEvent::NotSaved(_) | HibernationEvent::Restored => {
                let outcome = format!("running{}", self.handle.with_pid(cx));
                cx.events.announce(Milestone::Started(id, Ok(outcome)));
            }
            HibernationEvent::Lost(cause) => self.dormancy.loss = Some(format!("{cause:#}")),
        }
        (self.dormancy.hibernation, self.dormancy.is_restoring) = (None, false);
        self.handle.report(InstanceEvent::InMemory, cx);
    }
}
