//! The admin ports: holds them, and answers their clients from what the supervisor knows. Nothing
//! here gives a policy an event of its own, and no timer is set while there is no client.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use mio::Interest;
use socket2::Socket;

use super::status::{Snapshots, TURN};
use crate::config::{self, Address, AppName};
use crate::listen;
use crate::protocol::{Exposition, Snapshot};
use crate::serve::{AdminConnection, Availability, Dialect, Next, Query, Report};
use crate::supervisor::app::{Listing, ManagedApp};
use crate::supervisor::apps::Apps;
use crate::supervisor::context::{Context, Requester};
use crate::supervisor::ids::{AppId, Counter};
use crate::supervisor::reactor::{Io, Reactor, Timer};
use crate::sys::descriptors::check_room;

const MOST_CLIENTS: usize = 128;
/// With 10,000 apps, an answer that its client does not read holds 20 MB.
const MOST_UNREAD: usize = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct AdminPorts {
    settings: config::AdminSettings,
    ports: Vec<AdminPort>,
    /// New clients wait for the next zso.
    is_paused: bool,
    /// The oldest first.
    clients: BTreeMap<usize, AdminConnection>,
    keys: Counter,
    /// The clients that wait for a report.
    queue: VecDeque<(usize, Report)>,
    /// One report is made at a time, for this client, who may have gone since.
    work: Option<(usize, Report, Option<Exposition>)>,
    /// The apps that have been asked about. A reload can make an entry stale.
    by_name: HashMap<AppName, AppId>,
}

struct AdminPort {
    address: SocketAddr,
    dialect: Dialect,
    socket: Socket,
}

impl AdminPorts {
    /// With the ports that an upgrade has passed on, for `configure` to keep or close.
    pub fn inherit(sockets: Vec<OwnedFd>, reactor: &Reactor) -> AdminPorts {
        let port = |socket: Socket| {
            reactor.watch(&socket, Io::Admin, Interest::READABLE).ok()?;
            Some(AdminPort {
                address: socket.local_addr().ok()?.as_socket()?,
                dialect: Dialect::Http,
                socket,
            })
        };
        AdminPorts {
            ports: sockets
                .into_iter()
                .map(Socket::from)
                .filter_map(port)
                .collect(),
            ..AdminPorts::default()
        }
    }

    /// Takes no further client. Returns whether the last one has gone.
    pub fn pause(&mut self) -> bool {
        self.is_paused = true;
        self.clients.is_empty()
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.ports.iter().map(|port| Address::Tcp(port.address))
    }

    pub fn into_sockets(self) -> Vec<OwnedFd> {
        self.ports.into_iter().map(|it| it.socket.into()).collect()
    }

    /// Holds the ports of `wanted` and no others or, on failure, those that it held before.
    pub fn configure(&mut self, wanted: config::AdminSettings, cx: &Context) -> anyhow::Result<()> {
        let result = self.hold(wanted, cx);
        if result.is_ok() {
            self.settings = wanted;
        } else if let Err(error) = self.hold(self.settings, cx) {
            log::error!("{error}");
        }
        result
    }

    /// Old ports are closed first, since 0.0.0.0 cannot be bound while 127.0.0.1 has the port.
    fn hold(&mut self, wanted: config::AdminSettings, cx: &Context) -> anyhow::Result<()> {
        let wanted = [
            (wanted.listen, Dialect::Http, "listen"),
            (wanted.agent, Dialect::Agent, "agent"),
        ];
        (self.ports).retain(|port| wanted.iter().any(|want| want.0 == Some(port.address)));
        for (address, dialect, key) in wanted {
            let Some(address) = address else { continue };
            if let Some(port) = self.ports.iter_mut().find(|port| port.address == address) {
                port.dialect = dialect;
                continue;
            }
            let watch = |socket| {
                cx.reactor
                    .watch(&socket, Io::Admin, Interest::READABLE)
                    .map(|()| socket)
            };
            let socket = listen::own_port(address).and_then(watch).map_err(|error| {
                let cause = listen::why_not_bound(&Address::Tcp(address), &error, &cx.diag);
                anyhow!("cannot listen on {address} for {key} in [admin]: {cause}")
            })?;
            self.ports.push(AdminPort {
                address,
                dialect,
                socket,
            });
        }
        Ok(())
    }

    /// Takes one client from each port, and returns their keys.
    pub fn accept(&mut self, reactor: &mut Reactor) -> Vec<usize> {
        let mut accepted = Vec::new();
        for port in self.ports.iter().filter(|_| !self.is_paused) {
            let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
            match check_room().and_then(|()| port.socket.accept4(flags)) {
                Ok((client, _)) => {
                    accepted.push(AdminConnection::new(client, port.dialect, Instant::now()));
                    reactor.again(Io::Admin);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => reactor.set_timer_within(Io::Admin, ACCEPT_RETRY),
            }
        }
        (accepted
            .into_iter()
            .filter_map(|client| self.add(client, reactor)))
        .collect()
    }

    fn add(&mut self, client: AdminConnection, reactor: &mut Reactor) -> Option<usize> {
        if self.clients.len() >= MOST_CLIENTS
            && let Some((&least, _)) = self.clients.iter().min_by_key(|(_, it)| it.is_owed())
        {
            self.dismiss(least, reactor);
        }
        let (key, both) = (self.keys.next(), Interest::READABLE | Interest::WRITABLE);
        reactor
            .watch(&client.client, Io::AdminClient(key), both)
            .ok()?;
        self.clients.insert(key, client);
        Some(key)
    }

    fn dismiss(&mut self, key: usize, reactor: &mut Reactor) {
        self.clients.remove(&key);
        self.queue.retain(|&(waiting, _)| waiting != key);
        reactor.set_timer(Io::AdminClient(key), None);
    }

    /// `is_stopping` is whether zso itself is on its way out.
    pub fn on_client(&mut self, key: usize, is_stopping: bool, apps: &Apps, cx: &mut Context) {
        let Some(client) = self.clients.get_mut(&key) else {
            return;
        };
        let (now, had_asked) = (Instant::now(), client.query().is_some());
        let timer = match client.advance(cx.buffer.buffer(), now) {
            Next::Wait => client.deadline,
            Next::Again => now,
            Next::Close => return self.dismiss(key, &mut cx.reactor),
        };
        cx.reactor.set_timer(Io::AdminClient(key), timer);
        match client.query().filter(|_| !had_asked).cloned() {
            Some(Query::Health(None)) if is_stopping => client.judge(Availability::Draining),
            Some(Query::Health(None)) => client.judge(Availability::Up(100)),
            Some(Query::Health(Some(name))) => {
                let app = find(&name, &mut self.by_name, apps);
                client.judge(
                    app.map_or(Availability::NoSuchApp, |app| health(app, is_stopping, now)),
                );
            }
            Some(Query::Report(report)) => {
                self.queue.push_back((key, report));
                cx.reactor.again(Timer::Report);
            }
            None => {}
        }
    }

    /// Begins the next report, or writes on for one turn.
    pub fn advance(&mut self, snapshots: &mut Snapshots, apps: &Apps, reactor: &mut Reactor) {
        match &mut self.work {
            Some((_, _, Some(text))) => {
                let began = Instant::now();
                let mut steps = std::iter::repeat_with(|| text.advance());
                match steps
                    .find(|parts| parts.is_some() || began.elapsed() > TURN)
                    .flatten()
                {
                    Some(body) => self.deliver(body, reactor),
                    None => reactor.again(Timer::Report),
                }
            }
            Some((_, _, None)) => {}
            None => {
                let Some((key, report)) = self.queue.pop_front() else {
                    return;
                };
                self.work = Some((key, report, None));
                let ids = apps.listed().into_iter().map(ManagedApp::id).collect();
                snapshots.request(Requester::Admin, ids, false, reactor);
            }
        }
    }

    pub fn on_snapshot(&mut self, snapshot: Snapshot, reactor: &mut Reactor) {
        if let Some((_, Report::Metrics, text)) = &mut self.work {
            *text = Some(Exposition::of(snapshot));
            reactor.again(Timer::Report);
        } else {
            let json = serde_json::to_string(&snapshot).expect("a snapshot is plain data");
            self.deliver(vec![json + "\n"], reactor);
        }
    }

    fn deliver(&mut self, body: Vec<String>, reactor: &mut Reactor) {
        let unread = self.clients.iter().filter(|(_, it)| it.holds_report());
        if let Some((&oldest, _)) = unread.rev().nth(MOST_UNREAD - 1) {
            self.dismiss(oldest, reactor);
        }
        if let Some((key, report, _)) = self.work.take()
            && let Some(client) = self.clients.get_mut(&key)
        {
            client.report(report, body);
            reactor.again(Io::AdminClient(key));
        }
        reactor.again(Timer::Report);
    }
}

/// A balancer asks about every app all the time, so each is searched for only once.
fn find<'a>(
    name: &str,
    known: &mut HashMap<AppName, AppId>,
    apps: &'a Apps,
) -> Option<&'a ManagedApp> {
    let app = known
        .remove(name)
        .and_then(|id| apps.get(id))
        .or_else(|| apps.by_name(name))?;
    known.insert(app.bound.config.name.clone(), app.id());
    Some(app).filter(|app| app.listing != Listing::Removed)
}

/// Asks the policy alone, and looks at no process or socket.
fn health(app: &ManagedApp, is_stopping: bool, now: Instant) -> Availability {
    match app.policy.weight(now, app.bound.settings()) {
        _ if is_stopping || app.is_going_offline => Availability::Draining,
        Some(weight) => Availability::Up(weight),
        // Its clients are served by it, or queue for its successor.
        None if app.listing == Listing::Replaced && app.policy.is_in_service() => {
            Availability::Up(100)
        }
        None => Availability::Down,
    }
}
