//! An app of the file with its sockets bound: all that its instances and jobs need to know of it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use log::Level;
use mio::Interest;
use smallvec::SmallVec;
use socket2::Socket;

use crate::config::{Address, AppConfig, CommandLine, Settings, UserAccount};
use crate::listen::{self, Diag, Listener, PathWatch};
use crate::process::{Launch, Offer, env_from_file};
use crate::protocol::{Count, Lane};
use crate::state::LogName;
use crate::supervisor::context::{Context, EnvFor, Finished, Variables};
use crate::supervisor::ids::AppId;
use crate::supervisor::reactor::Io;
use crate::supervisor::stats::LastError;

/// When to try again after `accept` has failed, for want of descriptors or memory.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct BoundApp {
    pub id: AppId,
    pub config: AppConfig,
    pub identity: Option<Arc<UserAccount>>,
    /// In the order of `config.listen`.
    pub listeners: SmallVec<[Listener; 1]>,
}

/// A client from a queue, and its address; `None` for a datagram.
pub type Accepted = Option<(Socket, Option<SocketAddr>)>;

impl BoundApp {
    pub fn settings(&self) -> &Settings {
        &self.config.settings
    }

    pub fn log(&self, level: Level, message: impl std::fmt::Display, cx: &Context) {
        (cx.logs).event(&LogName::of(&self.config), level, format_args!("{message}"));
    }

    /// Logs it, and makes it the app's `lastError`.
    pub fn set_error<'a>(
        &self,
        level: Level,
        message: String,
        cx: &'a mut Context,
    ) -> &'a mut LastError {
        self.log(level, &message, cx);
        let error = LastError {
            message,
            last_lines: Vec::new(),
            until_ready: false,
        };
        cx.stats.get_mut(self.id).last_error.insert(Box::new(error))
    }

    /// As `set_error`, unless it is the last error already.
    pub fn set_error_once(&self, level: Level, message: String, cx: &mut Context) {
        let last = cx.stats.get(self.id).last_error.as_ref();
        if last.is_none_or(|last| last.message != message) {
            self.set_error(level, message, cx);
        }
    }

    pub fn count(&self, what: Count, change: i64, cx: &mut Context) {
        cx.stats.get_mut(self.id).counters.add(what, change);
    }

    /// The variables of its `envFile`, if it has none. Otherwise they come later, as
    /// [`Finished::EnvFile`].
    pub fn read_env_file(&self, reader: EnvFor, cx: &mut Context) -> Option<Variables> {
        if self.config.home.env_file.is_none() {
            return Some(Vec::new());
        }
        let (home, identity) = (self.config.home.clone(), self.identity.clone());
        (cx.worker)
            .run(move || Finished::EnvFile(reader, env_from_file(&home, identity.as_deref())));
        None
    }

    /// Runs `command` in the app's folder and environment, and as its user.
    pub fn launch(&self, command: &CommandLine, env_file: &Variables) -> Launch {
        let port = match &self.settings().upstream {
            Some(upstream) => upstream.port(),
            None => self
                .settings()
                .app_port
                .map(u16::from)
                .or(self.first_port()),
        };
        Launch::new(
            &self.config,
            self.identity.as_deref(),
            command,
            env_file,
            port,
        )
    }

    /// The first port in `listen`, which `appPort` stands for.
    pub fn first_port(&self) -> Option<u16> {
        (self.listeners.iter()).find_map(|listener| listener.address().port())
    }

    /// Whether an argument of its command is one of its addresses. A server that then found that
    /// address among `LISTEN_FDS` might not bind it, and forget what else it was told about it.
    pub fn is_told_to_bind(&self) -> bool {
        let mut command = self.config.command.argv().join(" ");
        if let (Some(port), None) = (self.first_port(), self.settings().app_port) {
            let port = port.to_string();
            command = command.replace("${PORT}", &port).replace("$PORT", &port);
        }
        let is_argument = |text: String| {
            (command.split([' ', '\t', '\n', '=', '"', '\'', ';'])).any(|word| word == text)
        };
        self.listeners.iter().any(|it| match it.address() {
            Address::Tcp(own) | Address::Udp(own) => {
                is_argument(own.to_string())
                    || own.ip().is_unspecified() && is_argument(format!(":{}", own.port()))
            }
            Address::Unix(path) => is_argument(path.display().to_string()),
        })
    }

    pub fn addresses(&self) -> Vec<String> {
        (self.listeners.iter().map(|it| it.address().to_string())).collect()
    }

    /// The lane's listeners, as an instance gets them.
    pub fn offers(&self, lane: Lane) -> Vec<Offer<'_>> {
        let (first_port, app_port) = (self.first_port(), self.settings().app_port.map(u16::from));
        let offers = self.listeners.iter().filter_map(|listener| {
            let address = listener.address();
            Some(Offer {
                socket: listener.instance_socket(lane)?,
                app_port: app_port.filter(|_| address.port() == first_port),
                address,
            })
        });
        offers.collect()
    }

    pub fn queue_length(&mut self, lane: Lane, diag: &Diag) -> u32 {
        (self.listeners.iter_mut().map(|it| it.length(lane, diag))).sum()
    }

    /// The clients that the lane's signals have announced, and no observation has seen leave.
    pub fn announced(&self, lane: Lane) -> u32 {
        (self
            .listeners
            .iter()
            .map(|it| it.counters[lane].announced()))
        .sum()
    }

    /// The next in one address's queue, if any. The error is when to try again.
    pub fn accept(
        &mut self,
        lane: Lane,
        address: usize,
        cx: &mut Context,
    ) -> Result<Option<Accepted>, Duration> {
        match self.listeners[address].accept(lane) {
            Ok(client) => Ok(Some(client)),
            Err(error) => match error.kind() {
                // The second is a lane that an app has shut down.
                ErrorKind::WouldBlock | ErrorKind::InvalidInput => Ok(None),
                ErrorKind::ConnectionAborted => Err(Duration::ZERO),
                _ => {
                    self.set_error_once(
                        Level::Error,
                        format!("cannot accept a client: {error}"),
                        cx,
                    );
                    Err(ACCEPT_RETRY)
                }
            },
        }
    }

    /// Watches a lane for clients unless an app `is_accepting` on it, and then only for
    /// `shutdown`, so that a running app's connections do not wake zso one by one.
    pub fn watch_lane(&mut self, lane: Lane, is_accepting: bool, cx: &mut Context) {
        self.update_store(cx);
        self.watch_files(cx);
        if let Err(error) = self.register(lane, is_accepting, cx) {
            self.set_error_once(
                Level::Error,
                format!("cannot watch its sockets: {error}"),
                cx,
            );
        }
    }

    /// Without inotify, a reload or the next start of an instance puts a deleted path back.
    fn watch_files(&mut self, cx: &mut Context) {
        for listener in self.listeners.iter_mut().filter(|it| it.is_unix()) {
            if cx.path_watch.is_none() {
                let watch = PathWatch::open().ok();
                cx.path_watch = watch
                    .filter(|it| (cx.reactor.watch(it, Io::Paths, Interest::READABLE)).is_ok());
            }
            (cx.path_watch.iter()).for_each(|watch| listener.watch_files(watch));
        }
    }

    fn register(&self, lane: Lane, is_accepting: bool, cx: &mut Context) -> io::Result<()> {
        // A listener is never writable, while each arrival wakes a wait for `PRIORITY` too.
        let interest = match is_accepting {
            true => Interest::WRITABLE,
            false => Interest::READABLE,
        };
        for listener in &self.listeners {
            for trap in listener.traps() {
                (cx.reactor).rewatch(trap, Io::Trap(self.id), Interest::READABLE)?;
            }
            let Some(socket) = listener.socket(lane) else {
                continue;
            };
            let is_new = cx.arrivals.route(socket, self.id);
            if is_accepting && listener.is_udp() {
                // It becomes writable with each reply.
                cx.reactor.unwatch(socket);
            } else if is_new {
                cx.reactor
                    .watch(socket, Io::Lane(self.id, lane), interest)?;
            } else {
                cx.reactor
                    .rewatch(socket, Io::Lane(self.id, lane), interest)?;
            }
        }
        Ok(())
    }

    /// Gives systemd its copy of each lane.
    pub fn update_store(&mut self, cx: &Context) {
        let Some(store) = &cx.store else { return };
        for (index, listener) in self.listeners.iter_mut().enumerate() {
            listener.deposit(store, listen::key(&self.config, index));
        }
    }

    /// Resets the connections that `allowFrom` has kept out.
    pub fn empty_traps(&self, cx: &mut Context) {
        if self.listeners.iter().filter(|it| it.empty_traps()).count() > 0 {
            cx.reactor.again(Io::Trap(self.id));
        }
    }
}
