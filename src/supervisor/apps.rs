//! The table of apps.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::app::{Listing, ManagedApp};
use super::context::Context;
use super::ids::{AppId, InstanceId};
use super::instance::Instance;
use super::sockets::bound_app::BoundApp;
use crate::policy::InstanceEvent;
use crate::protocol::{Count, Lane};

#[derive(Default)]
pub struct Apps {
    /// Sorted by id. Thousands of sleeping apps take no more than their entries.
    table: Vec<ManagedApp>,
    awake: BTreeSet<AppId>,
    last_id: u32,
    last_serial: u64,
}

impl Apps {
    fn position(&self, id: AppId) -> Option<usize> {
        self.table.binary_search_by_key(&id, ManagedApp::id).ok()
    }

    pub fn get(&self, id: AppId) -> Option<&ManagedApp> {
        self.position(id).map(|index| &self.table[index])
    }

    pub fn get_mut(&mut self, id: AppId) -> Option<&mut ManagedApp> {
        self.position(id).map(|index| &mut self.table[index])
    }

    pub fn instance_mut(&mut self, id: InstanceId) -> Option<(&mut Instance, &mut BoundApp)> {
        self.get_mut(id.app)?.instance_mut(id)
    }

    pub fn by_name(&self, name: &str) -> Option<&ManagedApp> {
        self.table.iter().find(|app| app.name() == name)
    }

    pub fn name(&self, id: AppId) -> &str {
        self.get(id).map_or("another app", ManagedApp::name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &ManagedApp> {
        self.table.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut ManagedApp> {
        self.table.iter_mut()
    }

    /// The apps of the file, in its order.
    pub fn listed(&self) -> Vec<&ManagedApp> {
        let mut apps: Vec<_> = self
            .iter()
            .filter(|it| it.listing != Listing::Removed)
            .collect();
        apps.sort_by_key(|app| app.rank);
        apps
    }

    /// The apps that have an instance.
    pub fn awake(&self) -> impl Iterator<Item = &ManagedApp> {
        self.awake.iter().filter_map(|&id| self.get(id))
    }

    pub fn all_asleep(&self) -> bool {
        self.awake.is_empty()
    }

    /// For after the app's policy has acted.
    pub fn update_awake(&mut self, id: AppId) {
        let Some(app) = self.get(id) else { return };
        match app.newest_instance().map(|it| it.id().serial) {
            Some(serial) => {
                self.last_serial = self.last_serial.max(serial);
                self.awake.insert(id);
            }
            None => _ = self.awake.remove(&id),
        }
    }

    /// Of the last instance that was started.
    pub fn last_serial(&self) -> u64 {
        self.last_serial
    }

    pub fn reserve(&mut self, total: usize) {
        (self.table).reserve_exact(total.saturating_sub(self.table.len()));
    }

    pub fn insert(&mut self, make: impl FnOnce(AppId) -> ManagedApp) -> &mut ManagedApp {
        self.last_id += 1;
        let index = self.table.len();
        self.table.push(make(AppId(self.last_id)));
        &mut self.table[index]
    }

    pub fn remove(&mut self, ids: &BTreeSet<AppId>) -> Vec<ManagedApp> {
        (self.table.extract_if(.., |app| ids.contains(&app.id()))).collect()
    }

    /// Reads the signals of arrivals into the listeners' counters. Returns whether there was any.
    pub fn count_arrivals(&mut self, cx: &mut Context) -> bool {
        let batch = cx.arrivals.read(|id, fd| {
            for listener in self
                .get_mut(id)
                .into_iter()
                .flat_map(|it| &mut it.bound.listeners)
            {
                let is_it =
                    |&lane: &Lane| listener.socket(lane).is_some_and(|it| it.as_raw_fd() == fd);
                if let Some(lane) = Lane::BOTH.into_iter().find(is_it) {
                    listener.counters[lane].arrive();
                }
            }
        });
        if batch.has_overflowed {
            let listeners = self.iter_mut().flat_map(|app| &mut app.bound.listeners);
            listeners.for_each(|listener| listener.counters.mark_count_lost());
        }
        if batch.has_deletion {
            cx.state_dir.on_deletion(&mut cx.reactor);
        }
        batch.has_arrivals
    }

    /// Tells the policies of the clients that have been counted.
    pub fn report_arrivals(&mut self, cx: &mut Context) {
        while let Some(id) = cx.arrivals.next_unreported() {
            let Some(app) = self.get_mut(id) else {
                continue;
            };
            for lane in Lane::BOTH {
                let listeners = app.bound.listeners.iter_mut();
                let clients: u32 = listeners.map(|it| it.counters.take_clients(lane)).sum();
                if clients > 0 {
                    app.bound.count(Count::Connections, clients.into(), cx);
                    cx.events
                        .report(id, lane, InstanceEvent::Arrived { clients });
                }
            }
        }
    }

    /// For how long arrivals may go unread, if at all.
    pub fn batch_length(&self) -> Option<Duration> {
        let now = Instant::now();
        let lengths = self
            .awake()
            .filter_map(|it| it.policy.batch(now, it.bound.settings()));
        lengths.min().filter(|length| !length.is_zero())
    }
}
