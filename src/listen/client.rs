//! Finds out who a listener's client is, without accepting it. Only `ClientQuery::of` is quick
//! enough for the loop.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use netlink_packet_sock_diag::constants::IPPROTO_UDP;
use netlink_packet_sock_diag::inet::StateFlags;
use nix::sys::socket::{MsgFlags, SockaddrStorage, getsockopt, recvmsg, setsockopt, sockopt};
use procfs::process::{FDTarget, Process, Stat};

use super::diag::{Diag, FarEnd, Peer, SocketInfo, every_family, is_local};
use super::listener::Listener;
use super::table::{SocketQuery, SocketTable};
use crate::config::Address;
use crate::protocol::Lane;
use crate::sys::socket::inode;

/// How many of a listener's connections are considered. One may be zso's own probe.
const CANDIDATES: usize = 3;

/// Where to look for the first client of a listener.
pub struct ClientQuery {
    /// The inodes of the listener's lanes.
    lanes: Vec<u64>,
    place: Place,
}

enum Place {
    Tcp(SocketAddr),
    Unix,
    Udp {
        local: SocketAddr,
        sender: SocketAddr,
    },
}

#[derive(Debug, Default)]
pub struct Client {
    /// `None` on a Unix socket.
    pub address: Option<SocketAddr>,
    /// The pid and the name, if it is on this machine and zso may look into it.
    pub process: Option<(u32, String)>,
}

impl ClientQuery {
    pub fn of(listener: &Listener) -> Option<ClientQuery> {
        let lanes = Lane::BOTH.into_iter().filter_map(|it| listener.socket(it));
        let place = match listener.address() {
            Address::Tcp(address) => Place::Tcp(address),
            Address::Unix(_) => Place::Unix,
            Address::Udp(local) => lanes.clone().find_map(|socket| {
                // zso tells by the socket's stamp that an app has read, and a peek would set that
                // too, unless the reader takes the stamps.
                let takes_stamps = getsockopt(&socket, sockopt::ReceiveTimestamp).ok()?
                    || getsockopt(&socket, sockopt::ReceiveTimestampns).ok()?;
                let take_stamps = |on| {
                    takes_stamps || setsockopt(&socket, sockopt::ReceiveTimestamp, &on).is_ok()
                };
                take_stamps(true).then_some(())?;
                let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
                let from = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut [], None, flags);
                take_stamps(false);
                let from = from.ok()?.address?;
                let sender = (from.as_sockaddr_in().map(|&it| SocketAddr::from(it)))
                    .or_else(|| Some((*from.as_sockaddr_in6()?).into()))?;
                let sender = SocketAddr::new(sender.ip().to_canonical(), sender.port());
                Some(Place::Udp { local, sender })
            })?,
        };
        let lanes = lanes.map(inode).collect();
        Some(ClientQuery { lanes, place })
    }

    fn listing(&self) -> Option<SocketQuery> {
        match self.place {
            Place::Tcp(address) => Some(SocketQuery::tcp(address)),
            Place::Unix => Some(SocketQuery::Unix),
            Place::Udp { .. } => None,
        }
    }

    /// The clients' addresses and sockets, the oldest first.
    fn candidates(&self, table: &SocketTable, diag: &Diag) -> Vec<(Option<SocketAddr>, FarEnd)> {
        let ends = |seen: &SocketInfo| match seen.peer {
            Some(Peer::Inet(peer)) => (Some(peer), diag.far_end(seen)),
            Some(Peer::Unix(_)) | None => (None, diag.far_end(seen)),
        };
        match self.place {
            Place::Tcp(address) => {
                let mut live = table.tcp(address);
                live.retain(|seen| seen.is_live);
                // Those of a needing app's pool have been accepted long ago.
                live.sort_by_key(|seen| (seen.inode != 0, Reverse(seen.connection.silent)));
                live.iter().take(CANDIDATES).map(ends).collect()
            }
            Place::Unix => {
                let queues = self.lanes.iter().flat_map(|&it| diag.unix_queue(it as u32));
                let queued = queues.flatten().map(|end| (None, end));
                let accepted = table.unix(&self.lanes);
                (queued.chain(accepted.iter().map(ends)).take(CANDIDATES)).collect()
            }
            Place::Udp { local, sender } => {
                let mut end = FarEnd::Unknown;
                for any in every_family(sender.port())
                    .into_iter()
                    .filter(|_| is_local(local, sender))
                {
                    let _ = diag.inet(IPPROTO_UDP, any, StateFlags::all(), |socket| {
                        let ip = socket.header.socket_id.source_address.to_canonical();
                        if ip.is_unspecified() || ip == sender.ip() {
                            end = FarEnd::Held(socket.header.inode.into());
                        }
                    });
                }
                vec![(Some(sender), end)]
            }
        }
    }
}

/// One for each query. A client that has gone is not found.
pub fn find_clients(queries: &[ClientQuery]) -> Vec<Client> {
    let Ok(diag) = Diag::open() else {
        return queries.iter().map(|_| Client::default()).collect();
    };
    let listings = queries.iter().filter_map(ClientQuery::listing).collect();
    let table = SocketTable::read(listings, &diag).unwrap_or_default();
    let candidates = Vec::from_iter(queries.iter().map(|it| it.candidates(&table, &diag)));
    let held = |end: FarEnd| match end {
        FarEnd::Held(inode) => Some(inode),
        FarEnd::Closed | FarEnd::Unknown => None,
    };
    let owners = owners(
        candidates
            .iter()
            .flatten()
            .filter_map(|it| held(it.1))
            .collect(),
    );
    let owner = |end| owners.get(&held(end)?).map(Rc::as_ref);
    let choose = |(query, mut candidates): (&ClientQuery, Vec<(_, FarEnd)>)| {
        // An app that has gone on may have connections to itself.
        let is_app = |it: &Owner| query.lanes.iter().any(|lane| it.sockets.contains(lane));
        candidates.retain(|it| !owner(it.1).is_some_and(is_app));
        let is_other = |it: &&(_, FarEnd)| it.1 == FarEnd::Unknown || owner(it.1).is_some();
        let &(address, end) = candidates.iter().find(is_other).or(candidates.first())?;
        let process = owner(end).map(|it| (it.pid, it.name.clone()));
        Some(Client { address, process })
    };
    let clients = queries.iter().zip(candidates).map(choose);
    clients.map(Option::unwrap_or_default).collect()
}

struct Owner {
    pid: u32,
    name: String,
    sockets: HashSet<u64>,
}

/// The processes, other than zso, that have these sockets. The newest are asked first, since many
/// a client was started for its one request.
fn owners(mut wanted: HashSet<u64>) -> HashMap<u64, Rc<Owner>> {
    let entries = (!wanted.is_empty()).then(|| std::fs::read_dir("/proc").ok());
    let entries = entries.flatten().into_iter().flatten().flatten();
    let mut pids = Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
    let own = std::process::id();
    pids.retain(|&pid| pid != own);
    let mut owners = HashMap::new();
    while let Some(pid) = pids.pop().filter(|_| !wanted.is_empty()) {
        let Ok(process) = Process::new(pid as i32) else {
            continue;
        };
        let descriptors = process.fd().into_iter().flatten().flatten();
        let sockets = HashSet::from_iter(descriptors.filter_map(|it| match it.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        }));
        let found = Vec::from_iter(sockets.iter().copied().filter(|it| wanted.remove(it)));
        if !found.is_empty()
            && let Ok(Stat { comm: name, .. }) = process.stat()
        {
            let owner = Rc::new(Owner { pid, name, sockets });
            owners.extend(found.into_iter().map(|inode| (inode, owner.clone())));
        }
    }
    owners
}
