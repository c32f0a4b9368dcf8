//! The server on UDP. It answers each datagram with its pid and the same text. As tftpd does, it
//! leaves the datagram `transfer` to a child, which talks to the client from a socket of its own.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::process::{self, Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result};
use listenfd::ListenFd;

use crate::{Options, journal, ledger};

pub fn serve(options: &Options) -> Result<()> {
    let socket = if options.stdin {
        io::stdin().as_fd().try_clone_to_owned()?.into()
    } else if options.inherit {
        let passed = ListenFd::from_env().take_udp_socket(0)?;
        passed.context("no socket was passed")?
    } else if let Some(address) = options.bind.first() {
        UdpSocket::bind(address)?
    } else {
        UdpSocket::bind(format!("0.0.0.0:{}", env::var("PORT")?))?
    };
    journal::record("start");
    let is_ipv6 = options.bind.first().is_some_and(|it| it.starts_with('['));
    if options.gated {
        journal::wait_at_gate();
    }
    let mut buffer = [0; 1500];
    for _ in 0..options.exit_after.unwrap_or(u64::MAX) {
        let ((length, peer), mut entry) = ledger::take(&socket, || socket.recv_from(&mut buffer))?;
        anyhow::ensure!(
            !is_ipv6 || peer.is_ipv6(),
            "an IPv6 socket has heard from {peer}"
        );
        let text = String::from_utf8_lossy(&buffer[..length]);
        entry.write(&text);
        if text == "transfer" {
            Command::new(env::current_exe()?)
                .args(["--transfer-to", &peer.to_string()])
                .stdin(Stdio::null())
                .spawn()?;
        } else {
            socket.send_to(format!("{} {text}", process::id()).as_bytes(), peer)?;
        }
    }
    Ok(())
}

/// Says `begun`, and `done` once the gate opens.
pub fn transfer(peer: SocketAddr) -> Result<()> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.connect(peer)?;
    socket.send(format!("{} begun", process::id()).as_bytes())?;
    journal::wait_at_gate();
    socket.send(format!("{} done", process::id()).as_bytes())?;
    Ok(())
}
