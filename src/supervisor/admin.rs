//! The admin ports: holds them, and answers their clients from what the supervisor knows. Nothing
//! here gives a policy an event of its own, and no timer is set while there is no client.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use mio::Interest;
use slab::Slab;
use socket2::Socket;

use super::Supervisor;
use super::reactor::{AppId, Source};
use super::status::{StatusJob, TURN};
use crate::config::{self, Address, Name};
use crate::listen;
use crate::protocol::Exposition;
use crate::serve::{Dialect, Inquiry, Next, Query, Report, Verdict};
use crate::sys::descriptors::check_room;

const MOST_CLIENTS: usize = 128;
/// With 10,000 apps, an answer that its client does not read holds 20 MB.
const MOST_UNREAD: usize = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Admin {
    pub settings: config::Admin,
    ports: Vec<Port>,
    inquiries: Slab<Inquiry>,
    /// The inquiries that wait for a report. One is made at a time, for the first.
    queue: VecDeque<(usize, Report)>,
    work: Option<Work>,
    /// The apps that have been asked about. A reload can make an entry stale.
    by_name: HashMap<Name, AppId>,
}

struct Port {
    address: SocketAddr,
    dialect: Dialect,
    socket: Socket,
}

enum Work {
    Looking(StatusJob),
    Writing(Exposition),
}

impl Supervisor {
    /// Holds the ports of `wanted` and no others or, on failure, those that it held before.
    pub(super) fn set_admin(&mut self, wanted: config::Admin) -> anyhow::Result<()> {
        let result = self.hold_admin_ports(wanted);
        if result.is_ok() {
            self.admin.settings = wanted;
        } else if let Err(error) = self.hold_admin_ports(self.admin.settings) {
            log::error!("{error}");
        }
        result
    }

    /// Old ports are closed first, since 0.0.0.0 cannot be bound while 127.0.0.1 has the port.
    fn hold_admin_ports(&mut self, wanted: config::Admin) -> anyhow::Result<()> {
        let wanted = [
            (wanted.listen, Dialect::Http, "listen"),
            (wanted.agent, Dialect::Agent, "agent"),
        ];
        let is_wanted = |port: &Port| wanted.iter().any(|want| want.0 == Some(port.address));
        self.admin.ports.retain(is_wanted);
        for (address, dialect, key) in wanted {
            let Some(address) = address else {
                continue;
            };
            let mut ports = self.admin.ports.iter_mut();
            if let Some(port) = ports.find(|port| port.address == address) {
                port.dialect = dialect;
                continue;
            }
            let socket = self.open_admin_port(address).map_err(|error| {
                let cause = listen::why_not_bound(&Address::Tcp(address), &error, &self.diag);
                anyhow!("cannot listen on {address} for {key} in [admin]: {cause}")
            })?;
            self.admin.ports.push(Port {
                address,
                dialect,
                socket,
            });
        }
        Ok(())
    }

    fn open_admin_port(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = listen::own_port(address)?;
        (self.reactor).watch(&socket, Source::Admin, Interest::READABLE)?;
        Ok(socket)
    }

    /// Takes one client from each port.
    pub(super) fn on_admin(&mut self) {
        for index in 0..self.admin.ports.len() {
            let port = &self.admin.ports[index];
            let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
            match check_room().and_then(|()| port.socket.accept4(flags)) {
                Ok((client, _)) => {
                    self.add_inquiry(Inquiry::new(client, port.dialect, Instant::now()));
                    self.reactor.set_timer(Source::Admin, Instant::now());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.reactor.set_timer_in(Source::Admin, ACCEPT_RETRY),
            }
        }
    }

    fn add_inquiry(&mut self, inquiry: Inquiry) {
        let inquiries = &self.admin.inquiries;
        if inquiries.len() >= MOST_CLIENTS
            && let Some((least, _)) = inquiries
                .iter()
                .min_by_key(|(_, it)| (it.is_owed(), it.came))
        {
            self.dismiss(least);
        }
        let source = Source::Inquiry(self.admin.inquiries.vacant_key());
        let both = Interest::READABLE | Interest::WRITABLE;
        if self.reactor.watch(&inquiry.client, source, both).is_ok() {
            let index = self.admin.inquiries.insert(inquiry);
            self.on_inquiry(index);
        }
    }

    fn dismiss(&mut self, index: usize) {
        let admin = &mut self.admin;
        admin.inquiries.remove(index);
        if admin.queue.front().is_some_and(|first| first.0 == index) {
            admin.work = None;
        }
        admin.queue.retain(|&(waiting, _)| waiting != index);
        self.reactor.set_timer(Source::Inquiry(index), None);
    }

    pub(super) fn on_inquiry(&mut self, index: usize) {
        let Some(inquiry) = self.admin.inquiries.get_mut(index) else {
            return;
        };
        let (now, had_asked) = (Instant::now(), inquiry.query().is_some());
        let timer = match inquiry.advance(self.conduit.buffer(), now) {
            Next::Wait => inquiry.deadline,
            Next::Again => now,
            Next::Close => return self.dismiss(index),
        };
        self.reactor.set_timer(Source::Inquiry(index), timer);
        match inquiry.query().filter(|_| !had_asked).cloned() {
            Some(Query::Health(name)) => {
                let verdict = self.verdict(name.as_deref(), now);
                self.admin.inquiries[index].judge(verdict);
            }
            Some(Query::Report(report)) => {
                self.admin.queue.push_back((index, report));
                self.reactor.set_timer(Source::Report, now);
            }
            None => {}
        }
    }

    /// Asks the policy alone, and looks at no process or socket.
    fn verdict(&mut self, name: Option<&str>, now: Instant) -> Verdict {
        let Some(name) = name else {
            return match self.is_leaving(None) {
                true => Verdict::Draining,
                false => Verdict::Up(100),
            };
        };
        let Some(id) = self.recall(name).filter(|&id| self.is_listed(id)) else {
            return Verdict::NoSuchApp;
        };
        let entry = &self.apps[id];
        match entry.policy.weight(now, &entry.app.settings) {
            _ if self.is_leaving(Some(id)) => Verdict::Draining,
            Some(weight) => Verdict::Up(weight),
            // A reload is replacing it, and its clients queue for the successor.
            None if self.is_ghost(id) && entry.policy.is_in_service() => Verdict::Up(100),
            None => Verdict::Down,
        }
    }

    /// A balancer asks about every app all the time, so each is searched for only once.
    fn recall(&mut self, name: &str) -> Option<AppId> {
        let is_current = |&id: &AppId| self.apps.get(id).is_some_and(|it| *it.app.name == *name);
        let known = self.admin.by_name.remove(name).filter(is_current);
        let id = known.or_else(|| self.id_of(name))?;
        self.admin
            .by_name
            .insert(self.apps[id].app.name.clone(), id);
        Some(id)
    }

    /// Works on the first report in the queue for one turn.
    pub(super) fn on_report(&mut self) {
        let Some(&(index, report)) = self.admin.queue.front() else {
            return;
        };
        let now = Instant::now();
        self.reactor.set_timer(Source::Report, now);
        let work = self.admin.work.take();
        let body = match work.unwrap_or_else(|| Work::Looking(StatusJob::new(self.ids(), false))) {
            Work::Looking(mut job) => match (self.advance_status(&mut job), report) {
                (None, _) => Err(Work::Looking(job)),
                (Some(snapshot), Report::Metrics) => Err(Work::Writing(Exposition::of(snapshot))),
                (Some(snapshot), Report::Status) => {
                    let json = serde_json::to_string(&snapshot).expect("a snapshot is plain data");
                    Ok(vec![json + "\n"])
                }
            },
            Work::Writing(mut text) => std::iter::repeat_with(|| text.advance())
                .find(|parts| parts.is_some() || now.elapsed() > TURN)
                .flatten()
                .ok_or(Work::Writing(text)),
        };
        match body {
            Err(work) => self.admin.work = Some(work),
            Ok(body) => {
                self.admin.queue.pop_front();
                self.make_room_for_a_report();
                self.admin.inquiries[index].report(report, body);
                self.on_inquiry(index);
            }
        }
    }

    fn make_room_for_a_report(&mut self) {
        let unread = || {
            self.admin
                .inquiries
                .iter()
                .filter(|(_, it)| it.holds_report())
        };
        if unread().count() >= MOST_UNREAD
            && let Some((oldest, _)) = unread().min_by_key(|(_, it)| it.came)
        {
            self.dismiss(oldest);
        }
    }
}
