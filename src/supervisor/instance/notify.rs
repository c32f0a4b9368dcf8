//! Hears what an instance says of itself with sd_notify.

use std::time::Duration;

use nix::sys::socket::UnixCredentials;
use nix::unistd::{Pid, geteuid};

use super::Instance;
use crate::config::{Handoff, Ready};
use crate::policy::InstanceEvent;
use crate::process::{Gone, Notification};
use crate::supervisor::context::Context;
use crate::supervisor::reactor::Io;
use crate::supervisor::sockets::bound_app::BoundApp;

const MESSAGES_PER_TURN: usize = 32;

impl Instance {
    pub fn on_notify(&mut self, app: &mut BoundApp, cx: &mut Context) {
        for _ in 0..MESSAGES_PER_TURN {
            let Some((sender, notifications)) = self.notify.as_ref().and_then(|it| it.receive())
            else {
                return;
            };
            if sender.is_some_and(|sender| self.is_own(sender, app, cx)) {
                notifications
                    .into_iter()
                    .for_each(|it| self.hear(it, app, cx));
            }
        }
        (cx.reactor).set_timer_within(Io::Notify(app.id), Duration::from_millis(1));
    }

    fn is_own(&self, sender: UnixCredentials, app: &BoundApp, cx: &Context) -> bool {
        match cx.processes.tracker.tag_of(Pid::from_raw(sender.pid())) {
            Ok(tag) => tag.is_some_and(|tag| self.tags().contains(&tag)),
            // A helper that only sends the message may have ended already. Then its user must do.
            Err(Gone) => {
                sender.uid()
                    == app
                        .identity
                        .as_ref()
                        .map_or(geteuid(), |it| it.uid)
                        .as_raw()
            }
        }
    }

    fn hear(&mut self, notification: Notification, app: &mut BoundApp, cx: &mut Context) {
        let settings = app.settings();
        let event = match notification {
            Notification::Status(text) => return self.status = Some(text),
            // One connection's process does not speak for the others.
            _ if settings.handoff == Handoff::Connection => return,
            Notification::Ready if settings.ready == Some(Ready::Notify) => {
                return self.checks.on_sign(self.handle, app, cx);
            }
            Notification::Heartbeat(healthy) if settings.watchdog().is_some() => {
                InstanceEvent::Healthy(healthy)
            }
            Notification::Stopping if !settings.is_external() => InstanceEvent::Stopping,
            Notification::Extend(time) => InstanceEvent::Extend(time),
            Notification::Ready | Notification::Heartbeat(_) | Notification::Stopping => return,
        };
        self.handle.report(event, cx);
    }
}
