//! Accepts in an instance's name, under `connection` and `proxy`.
//!
//! zso takes a client from the lane's queue only when it can serve it, so the excess waits
//! there, and lanes, drains and counts work as for an app that accepts by itself.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use log::Level;
use mio::Interest;
use mio::unix::pipe::Sender;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockAddr, Socket, Type};

use super::clients::Service;
use super::entry::{Entry, RunId};
use super::reactor::{AppId, Source};
use super::{Owner, Supervisor};
use crate::config::{Address, human};
use crate::policy::{Event, Gate, News, Outcome};
use crate::process::{Death, Exit, Launch, Tag, as_app};
use crate::protocol::{Count, Lane};
use crate::serve::Relay;
use crate::sys::socket::{set_nonblocking, short_path};

const ADMISSIONS_PER_TURN: usize = 16;
/// When to try again after a refusal or a shortage.
const RETRY: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an instance of `connection` outlives its last process, so that clients who come
/// one after the other share one.
const LINGER: Duration = Duration::from_millis(50);
/// When zso looks whether a process has become its program.
const EXEC_PERIOD: Duration = Duration::from_millis(5);

pub struct Desk {
    pub gate: Gate,
    /// Under `connection`: what each client's process is started with, and its stderr.
    template: Option<(Launch, Sender)>,
    children: HashMap<Tag, Child>,
    /// The trees whose first process has ended.
    remains: HashSet<Tag>,
    /// The clients whose process may yet fail to run, and who would then get the fallback.
    held: Vec<(Tag, Socket)>,
    empty_since: Instant,
    /// Indexes into the supervisor's clients.
    pub relays: HashSet<usize>,
    /// Connections to the upstream for clients that are still in the queue.
    dialling: Vec<(Socket, Instant)>,
    /// The source address that the last client needed, and the next one probably does.
    source: Option<IpAddr>,
    refused: bool,
}

struct Child {
    peer: Option<SocketAddr>,
    began: Instant,
}

impl Desk {
    pub fn new(template: Option<(Launch, Sender)>) -> Desk {
        let (children, remains, held, relays, dialling) = Default::default();
        Desk {
            gate: Gate::Closed,
            template,
            children,
            remains,
            held,
            empty_since: Instant::now(),
            relays,
            dialling,
            source: None,
            refused: false,
        }
    }

    pub fn tags(&self) -> impl Iterator<Item = Tag> {
        self.children.keys().chain(&self.remains).copied()
    }

    pub fn children(&self) -> impl Iterator<Item = Tag> {
        self.children.keys().copied()
    }

    pub fn has_remains(&self) -> bool {
        !self.remains.is_empty()
    }

    fn open(&self) -> usize {
        self.children.len() + self.relays.len()
    }
}

impl Entry {
    /// Begins to connect.
    pub(super) fn connect_upstream(&self, source: Option<IpAddr>) -> io::Result<Socket> {
        let connect = |address: &SockAddr| {
            let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
            if !address.is_unix() {
                socket.set_tcp_nodelay(true)?;
                socket.set_tcp_keepalive(&crate::listen::KEEP_ALIVE)?;
            }
            if let Some(source) = source {
                // Or each connection would need a port that no other has.
                setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
                socket.bind(&SocketAddr::new(source, 0).into())?;
            }
            match socket.connect(address) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                Ok(()) | Err(_) => Ok(socket),
            }
        };
        match &self.app.settings.upstream {
            Some(Address::Tcp(address)) => connect(&(*address).into()),
            Some(Address::Unix(path)) => {
                as_app(self.identity.as_deref(), || match SockAddr::unix(path) {
                    Ok(address) => connect(&address),
                    Err(_) => {
                        let dir = std::fs::File::open(path.parent().unwrap_or(path))?;
                        connect(&SockAddr::unix(short_path(
                            dir.as_fd(),
                            path.file_name().unwrap_or_default(),
                        ))?)
                    }
                })?
            }
            Some(Address::Udp(_)) | None => Err(ErrorKind::InvalidInput.into()),
        }
    }
}

impl Supervisor {
    fn desk(&mut self, id: AppId, lane: Lane) -> Option<&mut Desk> {
        self.apps[id].runs[lane].as_mut()?.desk.as_mut()
    }

    pub(super) fn set_gate(&mut self, id: AppId, lane: Lane, gate: Gate) {
        if let Some(desk) = self.desk(id, lane) {
            desk.gate = gate;
            self.admit(id, lane, lane);
        }
    }

    /// Serves the clients that wait on `from` as the instance on `lane`, as far as it has room.
    pub(super) fn admit(&mut self, id: AppId, lane: Lane, from: Lane) {
        let limit = self.apps[id]
            .app
            .settings
            .max_connections
            .map_or(usize::MAX, |limit| limit.get() as usize);
        let mut again = Some(Duration::ZERO);
        let mut relayed = 0;
        for turn in 0..ADMISSIONS_PER_TURN {
            let Some(desk) = self.desk(id, lane) else {
                return;
            };
            let room = if desk.gate == Gate::Closed {
                0
            } else {
                limit.saturating_sub(desk.open())
            };
            let is_proxy = desk.template.is_none();
            let step = match room {
                // The end of a connection asks for its own lane only.
                0 => Err((from != lane).then_some(RETRY)),
                _ if is_proxy => self.admit_to_upstream(id, lane, from, turn, room),
                _ => self.admit_to_process(id, lane, from, turn),
            };
            if let Err(pause) = step {
                again = pause;
                break;
            }
            relayed += u32::from(is_proxy);
            if let Some(desk) = self.desk(id, lane).filter(|desk| desk.gate == Gate::One) {
                desk.gate = Gate::Closed;
            }
        }
        if relayed > 0 {
            self.events
                .push_back((id, Event::Served(Outcome::Good(relayed))));
        }
        let upkeep = self.keep_desk(id, lane);
        for (lane, pause) in [(from, again), (lane, upkeep)] {
            if let Some(pause) = pause {
                self.reactor.set_timer_within(Source::Lane(id, lane), pause);
            }
        }
    }

    /// Lets go of clients whose process runs, and ends an instance that has had no process for
    /// a while. Returns when to look again.
    fn keep_desk(&mut self, id: AppId, lane: Lane) -> Option<Duration> {
        let desk = self.apps[id].runs[lane]
            .as_mut()?
            .desk
            .as_mut()
            .filter(|desk| desk.template.is_some())?;
        desk.held.retain(|&(tag, _)| !self.family.has_executed(tag));
        if !desk.children.is_empty() || desk.has_remains() {
            return (!desk.held.is_empty()).then_some(EXEC_PERIOD);
        }
        let left = LINGER.checked_sub(desk.empty_since.elapsed());
        if left.is_none() {
            self.report_if_gone(id, lane, true);
        }
        left
    }

    /// The next client from any address. Each gets its turn at being asked first. The error is
    /// when to try again, if no event will tell.
    fn next_client(
        &mut self,
        id: AppId,
        lane: Lane,
        turn: usize,
    ) -> Result<(Socket, Option<SocketAddr>), Option<Duration>> {
        let count = self.apps[id].listeners.len();
        let first = turn + self.serial as usize;
        for index in (0..count).map(|offset| (first + offset) % count) {
            if let Some(client) = self.accept(id, lane, index).map_err(Some)?.flatten() {
                self.apps[id].listeners[index].tallies[lane].serve();
                return Ok(client);
            }
        }
        Err(None)
    }

    fn admit_to_process(
        &mut self,
        id: AppId,
        lane: Lane,
        from: Lane,
        turn: usize,
    ) -> Result<(), Option<Duration>> {
        let (client, peer) = self.next_client(id, from, turn)?;
        let entry = &mut self.apps[id];
        self.histories[id].counters.add(Count::Starts, 1);
        // `envFile` is read at each start.
        let notify = entry.runs[lane]
            .as_ref()
            .and_then(|run| run.notify.as_ref());
        let fresh = notify
            .filter(|_| entry.app.home.env_file.is_some())
            .map(|notify| entry.prepare(notify));
        let fresh = match fresh.transpose() {
            Ok(fresh) => fresh,
            Err(error) => {
                self.fail_client(id, Some(client), format!("{error:#}"));
                return Err(Some(RETRY));
            }
        };
        let desk = entry.runs[lane]
            .as_mut()
            .and_then(|run| run.desk.as_mut())
            .ok_or(None)?;
        let (template, stderr) = desk.template.as_ref().ok_or(None)?;
        let mut launch = fresh.map_or_else(|| template.clone(), |(launch, _)| launch);
        if let Some(peer) = peer {
            launch.set("REMOTE_ADDR", peer.ip().to_string());
            launch.set("REMOTE_PORT", peer.port().to_string());
        }
        let fds = [
            Some(client.as_fd()),
            Some(client.as_fd()),
            Some(stderr.as_fd()),
        ];
        match set_nonblocking(client.as_fd(), false).and_then(|()| self.family.spawn(launch, &fds))
        {
            Ok((tag, ..)) => {
                desk.children.insert(
                    tag,
                    Child {
                        peer,
                        began: Instant::now(),
                    },
                );
                desk.held.push((tag, client));
                self.owners.insert(tag, Owner::Connection(id, lane));
                Ok(())
            }
            Err(error) => {
                self.fail_client(id, Some(client), format!("cannot start a process: {error}"));
                Err(Some(RETRY))
            }
        }
    }

    fn fail_client(&mut self, id: AppId, client: Option<Socket>, error: String) {
        self.complain(id, Level::Error, error);
        self.give_fallback(
            id,
            client.filter(|client| set_nonblocking(client.as_fd(), true).is_ok()),
        );
        self.events.push_back((id, Event::Served(Outcome::Crashed)));
    }

    pub(super) fn on_child_death(&mut self, id: AppId, lane: Lane, death: Death) {
        let uses_shell = self.apps[id].app.command.uses_shell();
        let Some(desk) = self.desk(id, lane) else {
            return;
        };
        let child = desk.children.remove(&death.tag);
        let client = desk
            .held
            .iter()
            .position(|&(tag, _)| tag == death.tag)
            .map(|index| desk.held.swap_remove(index).1);
        desk.empty_since = Instant::now();
        if death.gone {
            desk.remains.remove(&death.tag);
        } else {
            desk.remains.insert(death.tag);
        }
        match (child, death.exit) {
            (None, _) => {}
            (Some(_), Exit::NeverRan(cause)) => self.fail_client(id, client, cause),
            (Some(Child { peer, began }), exit) => {
                drop(client);
                let peer = peer.map_or("a local client".to_owned(), |peer| peer.to_string());
                self.note(
                    id,
                    Level::Info,
                    format_args!("{peer} {exit} after {}", human(began.elapsed())),
                );
                if exit.is_crash() || uses_shell && exit.is_shell_failure() {
                    self.fail_client(id, None, format!("a connection's process {exit}"));
                } else {
                    self.events.push_back((id, Event::Served(Outcome::Good(1))));
                }
            }
        }
        self.admit(id, lane, lane);
    }

    /// The upstream is dialled first, so that a client whom it would refuse stays in the queue,
    /// for the next try or the next instance.
    fn admit_to_upstream(
        &mut self,
        id: AppId,
        lane: Lane,
        from: Lane,
        turn: usize,
        room: usize,
    ) -> Result<(), Option<Duration>> {
        let listeners = self.apps[id].listeners.iter_mut();
        let waiting: u32 = listeners
            .map(|listener| listener.length(from, &self.diag))
            .sum();
        let server = match self.connected_upstream(id, lane, room.min(waiting as usize)) {
            Ok(Some(server)) => server,
            Ok(None) => return Err((waiting > 0).then_some(CONNECT_TIMEOUT)),
            Err(error) => {
                let is_refusal = !matches!(
                    error.raw_os_error(),
                    Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::EADDRNOTAVAIL)
                );
                let desk = self.desk(id, lane).ok_or(None)?;
                // The machine may have lost that address.
                desk.source = None;
                desk.dialling.clear();
                if is_refusal
                    && (!std::mem::replace(&mut desk.refused, true) || desk.gate == Gate::One)
                {
                    self.events
                        .push_back((id, Event::Served(Outcome::Refused(waiting))));
                }
                if is_refusal {
                    self.report(id, lane, News::Unreachable);
                }
                return Err(Some(RETRY));
            }
        };
        let (client, _) = self.next_client(id, from, turn)?;
        let server = match self.redial_for(id, lane, &client, server) {
            Ok(server) => server,
            Err(error) => {
                self.complain(
                    id,
                    Level::Error,
                    format!("cannot pass a client on: {error}"),
                );
                self.give_fallback(id, [client]);
                return Ok(());
            }
        };
        let run: RunId = self.apps[id].runs[lane].as_ref().ok_or(None)?.id;
        let index = self.serve(
            Service::Relay(Relay::new(client, server, Instant::now())),
            Some(run),
        );
        let desk = self.desk(id, lane).ok_or(None)?;
        desk.relays.extend(index);
        desk.refused = false;
        Ok(())
    }

    /// Replaces a connection to the upstream that would show `client` as coming from loopback
    /// when it does not, or the other way round.
    fn redial_for(
        &mut self,
        id: AppId,
        lane: Lane,
        client: &Socket,
        server: Socket,
    ) -> io::Result<Socket> {
        let Some(Address::Tcp(upstream)) = self.apps[id].app.settings.upstream else {
            return Ok(server);
        };
        let source = crate::listen::source_for(client, upstream.ip().to_canonical())?;
        let Some(desk) = self
            .desk(id, lane)
            .filter(|desk| desk.source.is_some() != source.is_some())
        else {
            return Ok(server);
        };
        desk.source = source;
        desk.dialling.clear();
        drop(server);
        self.apps[id].connect_upstream(source)
    }

    /// A connection to the upstream, if one is complete. Up to `wanted` are made at a time.
    fn connected_upstream(
        &mut self,
        id: AppId,
        lane: Lane,
        wanted: usize,
    ) -> io::Result<Option<Socket>> {
        let has_connected = |(socket, began): &(Socket, Instant)| match socket.peer_addr() {
            Ok(_) => Ok(true),
            Err(_) if began.elapsed() >= CONNECT_TIMEOUT => {
                Err(io::Error::from(ErrorKind::TimedOut))
            }
            Err(_) => socket.take_error()?.map_or(Ok(false), Err),
        };
        let Some(desk) = self.desk(id, lane) else {
            return Ok(None);
        };
        desk.dialling.truncate(wanted);
        for index in 0..desk.dialling.len() {
            let outcome = has_connected(&desk.dialling[index]);
            if !matches!(outcome, Ok(false)) {
                let (socket, _) = desk.dialling.remove(index);
                self.reactor.unwatch(&socket);
                return outcome.map(|_| Some(socket));
            }
        }
        let source = desk.source;
        for _ in desk.dialling.len()..wanted {
            let attempt = (self.apps[id].connect_upstream(source)?, Instant::now());
            if has_connected(&attempt)? {
                return Ok(Some(attempt.0));
            }
            self.reactor
                .watch(&attempt.0, Source::Lane(id, lane), Interest::WRITABLE)?;
            self.desk(id, lane)
                .into_iter()
                .zip([attempt])
                .for_each(|(desk, attempt)| desk.dialling.push(attempt));
        }
        Ok(None)
    }
}
