//! The ways in which a server comes by its listeners.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Context, Result};
use listenfd::ListenFd;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::setsockopt;
use nix::{setsockopt_impl, sockopt_impl};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use socket2::{SockAddr, Socket, Type};

use crate::graceful::Graceful;
use crate::ledger::{self, Entry};
use crate::{Options, dial};

pub struct Listener {
    pub socket: Socket,
    /// "bind ADDRESS" or "descriptor N".
    pub source: String,
    pub path: Option<PathBuf>,
}

pub fn open(options: &Options) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    if options.stdin {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        listeners.push(Listener::inherited(socket.into(), 0));
    }
    if options.inherit {
        let mut passed = ListenFd::from_env();
        for index in 0..passed.len() {
            let socket = match passed.take_tcp_listener(index) {
                Ok(tcp) => tcp.map(Socket::from),
                Err(_) => passed.take_unix_listener(index)?.map(Socket::from),
            };
            listeners.extend(socket.map(|socket| Listener::inherited(socket, 3 + index)));
        }
    }
    if listeners.is_empty() || options.bind_too {
        let mut addresses = options.bind.clone();
        if addresses.is_empty() {
            addresses.push(format!("127.0.0.1:{}", env::var("PORT").context("PORT")?));
        }
        for mut address in &addresses {
            let mut _dialled = None;
            if let Some(other) = &options.if_taken
                && let Ok(socket) = dial::connect(address)
            {
                anyhow::ensure!(other != "exit", "{address} is taken");
                (address, _dialled) = (other, Some(socket));
            }
            if options.try_bind {
                Listener::bind(address, options)?;
            }
            listeners.push(Listener::bind(address, options)?);
        }
    }
    if options.clear_flags {
        for listener in &listeners {
            fcntl(&listener.socket, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
    }
    if options.defer_accept {
        for listener in &listeners {
            setsockopt(&listener.socket, TcpDeferAccept, &30)?;
        }
    }
    Ok(listeners)
}

sockopt_impl!(
    TcpDeferAccept,
    SetOnly,
    libc::IPPROTO_TCP,
    libc::TCP_DEFER_ACCEPT,
    libc::c_int
);

/// IP:PORT or unix:PATH.
pub fn parse(text: &str) -> Result<SockAddr> {
    Ok(match text.strip_prefix("unix:") {
        Some(path) => SockAddr::unix(path)?,
        None => text.parse::<SocketAddr>()?.into(),
    })
}

/// From now on, a call that could replace a listener kills the process.
pub fn forbid_new_listeners() -> Result<()> {
    let calls = [
        libc::SYS_bind,
        libc::SYS_dup3,
        libc::SYS_pidfd_getfd,
        libc::SYS_recvmsg,
    ];
    let filter = SeccompFilter::new(
        calls.map(|call| (call, Vec::new())).into(),
        SeccompAction::Allow,
        SeccompAction::KillProcess,
        env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

impl Listener {
    fn inherited(socket: Socket, descriptor: usize) -> Listener {
        Listener {
            socket,
            source: format!("descriptor {descriptor}"),
            path: None,
        }
    }

    fn bind(text: &str, options: &Options) -> Result<Listener> {
        let path = text.strip_prefix("unix:").map(PathBuf::from);
        let address = parse(text)?;
        if let Some(path) = path.as_ref().filter(|_| options.unlink) {
            let _ = fs::remove_file(path);
        }
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        let mut epoll = options.epoll_first.then(mio::Poll::new).transpose()?;
        if let Some(epoll) = &epoll {
            let mut source = mio::unix::SourceFd(&socket.as_raw_fd());
            (epoll.registry()).register(&mut source, mio::Token(0), mio::Interest::READABLE)?;
        }
        socket
            .bind(&address)
            .with_context(|| format!("cannot bind {text}"))?;
        socket.listen(options.backlog)?;
        if let Some(epoll) = &mut epoll {
            epoll.poll(&mut mio::Events::with_capacity(1), None)?;
        }
        Ok(Listener {
            socket,
            source: format!("bind {text}"),
            path,
        })
    }

    /// Waits for a client, whether the listener blocks or not.
    pub fn accept(&self, graceful: Option<&Graceful>) -> io::Result<(Socket, Entry)> {
        let next = || match graceful {
            Some(graceful) => graceful.accept(&self.socket),
            None => Ok(self.socket.accept()?.0),
        };
        loop {
            match ledger::take(&self.socket, next) {
                Ok(taken) => return Ok(taken),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ledger::wait_for_client(&self.socket);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}
