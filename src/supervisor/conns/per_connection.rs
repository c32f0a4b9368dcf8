//! `handoff = "connection"`: a process for each client, with the connection on stdin and stdout.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use log::Level;
use mio::unix::pipe::Sender;
use socket2::Socket;

use super::table::Connections;
use crate::config::human;
use crate::policy::{Event, Outcome};
use crate::process::{ChildExit, Exit, Launch, Tag};
use crate::protocol::Count;
use crate::supervisor::context::{Context, Finished};
use crate::supervisor::ids::InstanceId;
use crate::supervisor::processes::Owner;
use crate::supervisor::sockets::bound_app::BoundApp;
use crate::sys::socket::set_nonblocking;

/// How long an instance outlives its last process, so that clients who come one after the other
/// share one.
const LINGER: Duration = Duration::from_millis(50);
/// When zso looks whether a process has become its program.
const EXEC_PERIOD: Duration = Duration::from_millis(5);

pub struct PerConnection {
    /// What each process is started with, or why none can be.
    template: Result<Launch, String>,
    stderr: Sender,
    children: HashMap<Tag, ConnectionProcess>,
    /// The trees whose first process has ended.
    orphans: HashSet<Tag>,
    /// The clients whose process may yet fail to run, and who would then get the fallback.
    held: Vec<(Tag, Socket)>,
    empty_since: Instant,
}

struct ConnectionProcess {
    peer: Option<SocketAddr>,
    began: Instant,
}

impl PerConnection {
    pub fn new(template: Launch, stderr: Sender) -> PerConnection {
        PerConnection {
            template: Ok(template),
            stderr,
            children: HashMap::new(),
            orphans: HashSet::new(),
            held: Vec::new(),
            empty_since: Instant::now(),
        }
    }

    pub fn set_template(&mut self, template: Result<Launch, String>) {
        self.template = template;
    }

    /// One for each client that is being served.
    pub fn children(&self) -> impl ExactSizeIterator<Item = Tag> {
        self.children.keys().copied()
    }

    pub fn orphans(&self) -> impl ExactSizeIterator<Item = Tag> {
        self.orphans.iter().copied()
    }

    /// Returns whether the client has its process.
    pub fn serve(
        &mut self,
        (client, peer): (Socket, Option<SocketAddr>),
        instance: InstanceId,
        app: &BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) -> bool {
        app.count(Count::Starts, 1, cx);
        let spawned = self.template.clone().and_then(|mut launch| {
            if let Some(peer) = peer {
                describe_client(&mut launch, &client, peer);
            }
            let fds = [client.as_fd(), client.as_fd(), self.stderr.as_fd()].map(Some);
            set_nonblocking(client.as_fd(), false)
                .and_then(|()| cx.processes.spawn(Owner::Instance(instance), launch, &fds))
                .map_err(|error| format!("cannot start a process: {error}"))
        });
        match spawned {
            Ok((tag, _)) => {
                let began = Instant::now();
                self.children.insert(tag, ConnectionProcess { peer, began });
                self.held.push((tag, client));
                true
            }
            Err(error) => {
                fail(Some(client), error, app, conns, cx);
                false
            }
        }
    }

    /// Lets go of clients whose process runs. Returns when to do so again, or with no process
    /// left, how long the instance still lasts.
    pub fn upkeep(&mut self, cx: &Context) -> Option<Duration> {
        (self.held).retain(|&(tag, _)| !cx.processes.tracker.has_executed(tag));
        if self.children.is_empty() && self.orphans.is_empty() {
            Some(LINGER.saturating_sub(self.empty_since.elapsed()))
        } else {
            (!self.held.is_empty()).then_some(EXEC_PERIOD)
        }
    }

    pub fn on_exit(
        &mut self,
        death: ChildExit,
        app: &BoundApp,
        conns: &mut Connections,
        cx: &mut Context,
    ) {
        let held = self.held.iter().position(|&(tag, _)| tag == death.tag);
        let client = held.map(|index| self.held.swap_remove(index).1);
        self.empty_since = Instant::now();
        if death.gone {
            self.orphans.remove(&death.tag);
        } else {
            self.orphans.insert(death.tag);
        }
        match (self.children.remove(&death.tag), death.exit) {
            (None, _) => {}
            (Some(_), Exit::NeverRan(cause)) => fail(client, cause, app, conns, cx),
            (Some(ConnectionProcess { peer, began }), exit) => {
                drop(client);
                let peer = peer.map_or("a local client".to_owned(), |peer| peer.to_string());
                let lasted = human(began.elapsed());
                app.log(
                    Level::Info,
                    format_args!("{peer} {exit} after {lasted}"),
                    cx,
                );
                if exit.is_crash() {
                    fail(
                        None,
                        format!("a connection's process {exit}"),
                        app,
                        conns,
                        cx,
                    );
                } else if let Ok(launch) = &self.template
                    && exit.is_shell_failure()
                    && app.config.command.uses_shell()
                {
                    // A client can bring that status about too, so it only gives cause to look.
                    let (id, launch, program) =
                        (app.id, launch.clone(), app.config.command.program());
                    cx.worker
                        .run(move || Finished::ProgramSearch(id, launch.finds(&program)));
                } else {
                    cx.events.post(app.id, Event::Served(Outcome::Good(1)));
                }
            }
        }
    }
}

/// Also under the names that xinetd and GNU inetd use. As theirs do, those show the addresses as
/// the socket has them, so an IPv4 client of `[::]` is `::ffff:192.0.2.1`.
fn describe_client(launch: &mut Launch, client: &Socket, peer: SocketAddr) {
    launch.set("REMOTE_ADDR", peer.ip().to_string());
    launch.set("REMOTE_PORT", peer.port().to_string());
    let Some(local) = client.local_addr().ok().and_then(|local| local.as_socket()) else {
        return;
    };
    let remote = match peer.ip() {
        IpAddr::V4(ip) if local.is_ipv6() => ip.to_ipv6_mapped().into(),
        ip => ip,
    };
    launch.set_unless_configured("REMOTE_HOST", remote.to_string());
    launch.set_unless_configured("PROTO", "TCP");
    launch.set_unless_configured("TCPREMOTEIP", remote.to_string());
    launch.set_unless_configured("TCPREMOTEPORT", peer.port().to_string());
    launch.set_unless_configured("TCPLOCALIP", local.ip().to_string());
    launch.set_unless_configured("TCPLOCALPORT", local.port().to_string());
}

/// Concludes a connection whose shell has ended with 126 or 127.
pub fn on_program_search(
    is_found: bool,
    app: &BoundApp,
    conns: &mut Connections,
    cx: &mut Context,
) {
    if is_found {
        return cx.events.post(app.id, Event::Served(Outcome::Good(1)));
    }
    let program = app.config.command.program();
    let error = format!("cannot run {program:?}: there is no such executable file");
    fail(None, error, app, conns, cx);
}

fn fail(
    client: Option<Socket>,
    error: String,
    app: &BoundApp,
    conns: &mut Connections,
    cx: &mut Context,
) {
    app.set_error_once(Level::Error, error, cx);
    if let Some(client) = client.filter(|client| set_nonblocking(client.as_fd(), true).is_ok()) {
        conns.give_fallback(app.id, client);
    }
    cx.events.post(app.id, Event::Served(Outcome::Crashed));
}
