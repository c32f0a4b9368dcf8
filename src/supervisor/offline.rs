//! `offlineDelay`: a stop, of zso or of one app, is first only announced on the admin ports, so
//! that balancers move away while clients are still served.

use log::Level;

use super::Supervisor;
use super::reactor::{AppId, Source};
use crate::config::human;
use crate::policy::{Event, Haste};
use crate::protocol::Order;

impl Supervisor {
    /// Whether the app or, for `None`, zso itself is on its way out.
    pub(super) fn is_leaving(&self, id: Option<AppId>) -> bool {
        self.retiring.is_some() || self.is_announced(None) || self.is_announced(id)
    }

    pub(super) fn is_announced(&self, id: Option<AppId>) -> bool {
        self.reactor.has_timer(Source::Offline(id))
    }

    /// Begins the delay, if there is one. Returns whether the stop has to wait for its end.
    pub(super) fn announce_stop(&mut self, id: Option<AppId>) -> bool {
        if let Some(delay) = self.admin.settings.offline_delay
            && !self.is_announced(id)
        {
            self.reactor.set_timer_in(Source::Offline(id), delay);
            let news = format!("reporting draining for {} before the stop", human(delay));
            match id {
                Some(id) => self.note(id, Level::Info, format_args!("{news}")),
                None => {
                    log::info!("{news}");
                    // From now on systemd's stop timeout is extended.
                    self.notify_stopping();
                }
            }
        }
        self.is_announced(id)
    }

    pub(super) fn shut_down(&mut self, haste: Haste) {
        self.planned_haste = haste;
        if haste >= Haste::Now || self.retiring.is_some() || !self.announce_stop(None) {
            self.reactor.set_timer(Source::Offline(None), None);
            self.retire(haste);
        }
    }

    pub(super) fn on_offline(&mut self, id: Option<AppId>) {
        let Some(id) = id else {
            return self.retire(self.planned_haste);
        };
        if self.retiring.is_some() {
            return self.call_off_delay(id, "zso is stopping");
        }
        let stop = Order::Stop { now: false };
        self.end_delay(id, stop);
        // The command that asked may have been interrupted.
        if self
            .apps
            .get(id)
            .is_some_and(|it| it.policy.is_in_service())
        {
            self.note(id, Level::Info, format_args!("taken out of service"));
            self.cancel_starts(Some(id), "was taken out of service before it was ready");
            self.post(id, Event::Order(stop));
        }
    }

    /// What a command is told while it waits for the delay.
    pub(super) fn offline_progress(&self) -> String {
        let delay = self
            .admin
            .settings
            .offline_delay
            .map_or("off".to_owned(), human);
        format!("waiting for balancers to move away (offlineDelay is {delay}; --now skips it)")
    }
}
