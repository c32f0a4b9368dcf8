//! The server that zso's tests run: a small HTTP server with the habits of real ones as switches.
//!
//! It records what happens to it in the journal and can be made to wait at the gate, so that a
//! test never has to guess at timing. Both are files in the folder that `TEST_ROOT` names.

mod health;
mod http;
mod journal;
mod ledger;
mod notify;
mod sockets;
mod udp;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use nix::sys::signal::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use sockets::Listener;

#[derive(Parser)]
struct Options {
    /// IP:PORT or unix:PATH; 127.0.0.1:$PORT if there is none
    #[arg(long)]
    bind: Vec<String>,
    /// Take the sockets in LISTEN_FDS if they are meant for this process, and bind otherwise
    #[arg(long)]
    inherit: bool,
    /// Accept from descriptor 0
    #[arg(long)]
    stdin: bool,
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
    /// Send WATCHDOG=1 while healthy
    #[arg(long)]
    heartbeat: bool,
    #[arg(long)]
    udp: bool,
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
}

struct Server {
    options: Options,
    instance: String,
    /// As it was at the start, since taking the descriptors removes their variables.
    environment: BTreeMap<String, String>,
    listeners: Vec<Listener>,
    lingering: AtomicBool,
    loading: AtomicBool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(peer) = options.transfer_to {
        return udp::transfer(peer);
    }
    if options.udp {
        return udp::serve(&options);
    }
    let environment = env::vars().collect();
    let mut entry = ledger::Entry::begin();
    let listeners = sockets::open(&options)?;
    entry.write(&listeners[0].source);
    if options.daemonize {
        nix::unistd::daemon(true, false)?;
    }
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGUSR1])?;
    let pid = process::id().to_string();
    let server = Arc::new(Server {
        instance: options.instance.clone().unwrap_or(pid),
        loading: AtomicBool::new(options.loading),
        options,
        environment,
        listeners,
        lingering: AtomicBool::new(false),
    });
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

    for signal in &mut signals {
        let on_signal = server.options.on_signal;
        let lingering = matches!(on_signal, OnSignal::Linger);
        server.lingering.store(lingering, Ordering::SeqCst);
        if let Some(fields) = &server.options.notify_on_signal {
            notify::send(fields);
        }
        journal::record(Signal::try_from(signal)?.as_str());
        match on_signal {
            OnSignal::Exit => server.exit(),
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
        while let Ok((client, entry)) = self.listeners[index].accept() {
            if let Some(limit) = self.options.exit_after {
                // A connection without a request, such as zso's probe, is no client.
                served += u64::from(http::converse(&self, index, &client, entry) > 0);
                if served == limit {
                    self.exit();
                }
            } else {
                let server = Arc::clone(&self);
                thread::spawn(move || http::converse(&server, index, &client, entry));
            }
        }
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
