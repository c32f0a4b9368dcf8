//! The server that zso's tests run: a small HTTP server with the habits of real ones as switches.
//!
//! It records what happens to it in the journal and can be made to wait at the gate, so that a
//! test never has to guess at timing. Both are files in the folder that `TEST_ROOT` names.

mod dial;
mod graceful;
mod health;
mod http;
mod journal;
mod ledger;
mod memory;
mod notify;
mod report;
mod sockets;
mod udp;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, io, thread};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use graceful::Graceful;
use sockets::Listener;

#[derive(Parser)]
struct Options {
    /// IP:PORT or unix:PATH; 127.0.0.1:$PORT if there is none
    #[arg(long)]
    bind: Vec<String>,
    /// Take the sockets in LISTEN_FDS if they are meant for this process, and bind otherwise
    #[arg(long)]
    inherit: bool,
    /// With --inherit, bind as well
    #[arg(long)]
    bind_too: bool,
    /// Connect to each address first, and if that works, bind this one or, with `exit`, give up
    #[arg(long)]
    if_taken: Option<String>,
    /// Tell each client what the process can observe, and nothing else
    #[arg(long)]
    report: bool,
    /// With --report, set many options before bind
    #[arg(long)]
    tune: bool,
    /// Accept from descriptor 0
    #[arg(long)]
    stdin: bool,
    /// Serve the connection on descriptor 0, and exit
    #[arg(long)]
    one_client: bool,
    /// Bind and close each address first, to see whether it is free
    #[arg(long)]
    try_bind: bool,
    /// Add the socket to an epoll before bind, as Asio does, and wait there for the first client
    #[arg(long)]
    epoll_first: bool,
    /// Unlink a Unix socket's path before bind and at exit
    #[arg(long)]
    unlink: bool,
    /// Call shutdown() on the listeners at exit
    #[arg(long)]
    shutdown: bool,
    #[arg(long, default_value_t = 128)]
    backlog: i32,
    /// Overwrite the listeners' status flags, O_ASYNC among them
    #[arg(long)]
    clear_flags: bool,
    /// Set TCP_DEFER_ACCEPT
    #[arg(long)]
    defer_accept: bool,
    /// Load a seccomp filter that kills it for any call that could replace a listener
    #[arg(long)]
    seccomp: bool,
    /// Only ask the server at this address, and exit 0 if it answers
    #[arg(long)]
    ask: Option<String>,
    /// Ask the server at this address at the start, and keep the connection
    #[arg(long)]
    connect: Option<String>,
    /// On a signal, connect to this address and hang up, as Tomcat does to end its accept
    #[arg(long)]
    connect_on_signal: Option<String>,
    /// On a signal, ask the server at this address: over the connection that it kept, if any
    #[arg(long)]
    ask_on_signal: Option<String>,
    /// Leave the session, and let the first process exit
    #[arg(long)]
    daemonize: bool,
    /// Leave accepting to this many children, which get no signal from their parent
    #[arg(long, default_value_t = 0)]
    workers: u32,
    /// The name to answer with; the pid if there is none
    #[arg(long)]
    instance: Option<String>,
    /// Accept nothing until the gate opens
    #[arg(long)]
    gated: bool,
    /// Accept nothing while there is a file `stall`
    #[arg(long)]
    stallable: bool,
    /// Serve this many clients, one at a time, and exit
    #[arg(long)]
    exit_after: Option<u64>,
    #[arg(long, value_enum, default_value_t = OnSignal::Exit)]
    on_signal: OnSignal,
    /// Send this to NOTIFY_SOCKET at the start
    #[arg(long)]
    notify: Option<String>,
    /// Send this to NOTIFY_SOCKET on a signal
    #[arg(long)]
    notify_on_signal: Option<String>,
    /// Answer 500 until the gate opens; then print `now serving` and send READY=1
    #[arg(long)]
    loading: bool,
    /// Answer 400 to a request for any other host
    #[arg(long)]
    only_host: Option<String>,
    /// Send WATCHDOG=1 while healthy
    #[arg(long)]
    heartbeat: bool,
    #[arg(long)]
    udp: bool,
    /// Keep changing this many MiB of memory, and check all of it for each client
    #[arg(long)]
    memory: Option<usize>,
    /// With --memory, use something that rules hibernation out
    #[arg(long, value_enum)]
    hazard: Option<memory::Hazard>,
    #[arg(long, hide = true)]
    transfer_to: Option<std::net::SocketAddr>,
    /// Not used, but reported with the other arguments
    words: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum OnSignal {
    /// Exit at once, whatever is in flight
    Exit,
    Ignore,
    /// Go on accepting, answer nobody, and exit when the gate opens
    Linger,
    /// Stop accepting, close idle connections, finish the others with `Connection: close`, and exit
    Graceful,
}

struct Server {
    options: Options,
    instance: String,
    /// As it was at the start, since taking the descriptors removes their variables.
    environment: BTreeMap<String, String>,
    listeners: Vec<Listener>,
    graceful: Option<Graceful>,
    lingering: AtomicBool,
    loading: AtomicBool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(peer) = options.transfer_to {
        return udp::transfer(peer);
    }
    if let Some(address) = &options.ask {
        anyhow::ensure!(dial::ask(Some(&dial::connect(address)?)), "no answer");
        return Ok(());
    }
    if options.report {
        return report::serve(&options);
    }
    if options.udp {
        return udp::serve(&options);
    }
    if let Some(size) = options.memory {
        return memory::serve(size << 20, &options);
    }
    let environment = env::vars().collect();
    if options.one_client {
        let client = io::stdin().as_fd().try_clone_to_owned()?.into();
        let server = Server::new(options, environment, Vec::new())?;
        http::converse(&server, "descriptor 0", &client, ledger::Entry::begin());
        return Ok(());
    }
    let mut entry = ledger::Entry::begin();
    let listeners = sockets::open(&options)?;
    entry.write(&listeners[0].source);
    if options.daemonize {
        nix::unistd::daemon(true, false)?;
    }
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1])?;
    if options.seccomp {
        sockets::forbid_new_listeners()?;
    }
    let server = Arc::new(Server::new(options, environment, listeners)?);
    if let Some(fields) = &server.options.notify {
        notify::send(fields);
    }
    journal::record("start");
    if server.options.heartbeat {
        thread::spawn(health::beat);
    }
    if server.options.loading {
        let server = Arc::clone(&server);
        thread::spawn(move || server.load());
    }

    for _ in 0..server.options.workers {
        Command::new(env::current_exe()?)
            .args(["--stdin", "--instance", &server.instance])
            .stdin(OwnedFd::from(server.listeners[0].socket.try_clone()?))
            .spawn()?;
    }
    if server.options.workers == 0 {
        for index in 0..server.listeners.len() {
            let server = Arc::clone(&server);
            thread::spawn(move || server.accept_from(index));
        }
    }

    let kept = (server.options.connect.as_deref().map(dial::connect)).transpose()?;
    if kept.is_some() {
        dial::ask(kept.as_ref());
    }

    for signal in &mut signals {
        let on_signal = server.options.on_signal;
        let lingering = matches!(on_signal, OnSignal::Linger);
        server.lingering.store(lingering, Ordering::SeqCst);
        if let Some(fields) = &server.options.notify_on_signal {
            notify::send(fields);
        }
        journal::record(Signal::try_from(signal)?.as_str());
        if let Some(address) = &server.options.connect_on_signal {
            dial::connect(address)?;
        }
        if let Some(address) = &server.options.ask_on_signal {
            let fresh = kept.is_none().then(|| dial::connect(address).ok());
            dial::ask(kept.as_ref().or(fresh.flatten().as_ref()));
        }
        if let Some(graceful) = &server.graceful {
            graceful.shut_down();
        }
        match on_signal {
            OnSignal::Exit | OnSignal::Graceful => server.exit(),
            OnSignal::Ignore => {}
            OnSignal::Linger => {
                journal::wait_at_gate();
                server.exit();
            }
        }
    }
    Ok(())
}

impl Server {
    fn new(
        options: Options,
        environment: BTreeMap<String, String>,
        listeners: Vec<Listener>,
    ) -> io::Result<Server> {
        let is_graceful = matches!(options.on_signal, OnSignal::Graceful);
        Ok(Server {
            instance: (options.instance.clone()).unwrap_or(process::id().to_string()),
            loading: AtomicBool::new(options.loading),
            options,
            environment,
            listeners,
            graceful: is_graceful.then(Graceful::new).transpose()?,
            lingering: AtomicBool::new(false),
        })
    }

    fn is_shutting_down(&self) -> bool {
        (self.graceful.as_ref()).is_some_and(Graceful::is_shutting_down)
    }

    fn serve(&self, index: usize, client: socket2::Socket, entry: ledger::Entry) -> u64 {
        let answers = http::converse(self, &self.listeners[index].source, &client, entry);
        if let Some(graceful) = &self.graceful {
            graceful.close(client);
        }
        answers
    }

    fn load(&self) {
        journal::wait_at_gate();
        self.loading.store(false, Ordering::SeqCst);
        println!("the data is loaded: now serving clients");
        notify::send("READY=1");
    }

    fn accept_from(self: Arc<Self>, index: usize) {
        if self.options.gated {
            journal::wait_at_gate();
        }
        let mut served = 0;
        while let Ok((client, entry)) = self.accept(&self.listeners[index]) {
            if let Some(limit) = self.options.exit_after {
                // A connection without a request, such as zso's probe, is no client.
                served += u64::from(self.serve(index, client, entry) > 0);
                if served == limit {
                    self.exit();
                }
            } else {
                let server = Arc::clone(&self);
                thread::spawn(move || server.serve(index, client, entry));
            }
        }
    }

    fn accept(&self, listener: &Listener) -> io::Result<(socket2::Socket, ledger::Entry)> {
        if self.options.stallable {
            ledger::wait_for_client(&listener.socket);
            journal::wait_while("stall");
        }
        listener.accept(self.graceful.as_ref())
    }

    fn exit(&self) -> ! {
        for listener in &self.listeners {
            if self.options.shutdown {
                let _ = listener.socket.shutdown(std::net::Shutdown::Both);
            }
            if let Some(path) = listener.path.as_ref().filter(|_| self.options.unlink) {
                let _ = fs::remove_file(path);
            }
        }
        journal::record("exit");
        process::exit(0)
    }
}
