//! Says why zso could not bind an address, and who has it.

use std::io;
use std::path::Path;

use netlink_packet_sock_diag::constants::{IPPROTO_TCP, IPPROTO_UDP};
use netlink_packet_sock_diag::inet::StateFlags;
use nix::errno::Errno;
use nix::unistd::{Uid, User};
use procfs::process::{FDTarget, all_processes};

use super::diag::{Diag, every_family};
use crate::config::Address;

pub fn why_not_bound(address: &Address, error: &io::Error, diag: &Diag) -> String {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EADDRINUSE) => match address_owner(address, diag) {
            Some(address_owner) => format!("address in use by {address_owner}"),
            None => "address in use".to_owned(),
        },
        Some(Errno::EACCES) if address.port().is_some() => {
            "permission denied; a low port needs root or CAP_NET_BIND_SERVICE".to_owned()
        }
        Some(Errno::EADDRNOTAVAIL) => "this machine has no such address".to_owned(),
        Some(Errno::EMFILE) => {
            "zso has no descriptor left; raise the hard limit (ulimit -Hn, or LimitNOFILE)"
                .to_owned()
        }
        Some(errno) => errno.desc().to_lowercase(),
        None => error.to_string(),
    }
}

/// Such as "pid 812 (nginx)". Another user's process can only be named by its user.
fn address_owner(address: &Address, diag: &Diag) -> Option<String> {
    let mut inodes = Vec::new();
    let mut uid = None;
    match address {
        Address::Tcp(wanted) | Address::Udp(wanted) => {
            let protocol = if address.is_udp() {
                IPPROTO_UDP
            } else {
                IPPROTO_TCP
            };
            for any in every_family(wanted.port()) {
                let _ = diag.inet(protocol, any, StateFlags::all(), |socket| {
                    let ip = socket.header.socket_id.source_address.to_canonical();
                    let overlaps =
                        ip == wanted.ip() || ip.is_unspecified() || wanted.ip().is_unspecified();
                    if overlaps && socket.header.inode != 0 {
                        inodes.push(u64::from(socket.header.inode));
                        uid.get_or_insert(socket.header.uid);
                    }
                });
            }
        }
        Address::Unix(path) => {
            let sockets = procfs::net::unix().ok()?.into_iter();
            let named = |name: &Path| name.file_name().is_some() && path.ends_with(name);
            inodes.extend(
                sockets
                    .filter(|s| s.path.as_deref().is_some_and(named))
                    .map(|s| s.inode),
            );
        }
    }
    let process = all_processes().ok()?.flatten().find(|process| {
        let mut fds = process.fd().into_iter().flatten().flatten();
        fds.any(|fd| matches!(fd.target, FDTarget::Socket(inode) if inodes.contains(&inode)))
    });
    if let Some(stat) = process.and_then(|process| process.stat().ok()) {
        return Some(format!("pid {} ({})", stat.pid, stat.comm.escape_debug()));
    }
    let uid = uid?;
    let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
    Some(format!(
        "a process of user {}",
        user.map_or(uid.to_string(), |user| user.name)
    ))
}
