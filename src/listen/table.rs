//! One reading of the kernel's sockets for many addresses. Each reading walks its whole table.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;

use netlink_packet_core::Emitable;
use netlink_packet_sock_diag::unix::nlas::Nla;

use super::diag::{Diag, Peer, SocketInfo, every_family};

/// For more ports than this it is quicker to read all connections than to ask for each port's.
const FEW_PORTS: usize = 4;

/// What to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum SocketQuery {
    /// The family and the port.
    Tcp(SocketAddr),
    Unix,
}

impl SocketQuery {
    pub fn tcp(address: SocketAddr) -> SocketQuery {
        SocketQuery::Tcp(every_family(address.port())[usize::from(address.is_ipv6())])
    }
}

/// The kernel's attribute with a device and an inode, whose fields its crate keeps private.
type FileId = [u8; 12];

#[derive(Default)]
pub struct SocketTable {
    queries: HashSet<SocketQuery>,
    tcp: HashMap<SocketQuery, Vec<SocketInfo>>,
    unix: HashMap<FileId, Vec<SocketInfo>>,
    /// The file that each Unix socket is bound to, by its inode.
    files: HashMap<u64, FileId>,
}

impl SocketTable {
    pub fn read(queries: HashSet<SocketQuery>, diag: &Diag) -> io::Result<SocketTable> {
        let mut table = SocketTable::default();
        let ports = queries.iter().filter_map(|&query| match query {
            SocketQuery::Tcp(address) if queries.len() <= FEW_PORTS => Some(address),
            SocketQuery::Tcp(address) => Some(SocketAddr::new(address.ip(), 0)),
            SocketQuery::Unix => None,
        });
        for address in ports.collect::<HashSet<_>>() {
            for seen in diag.tcp_connections(address)? {
                let port = seen.local.map_or(0, |local| local.port());
                let query = SocketQuery::Tcp(SocketAddr::new(address.ip(), port));
                if queries.contains(&query) {
                    table.tcp.entry(query).or_default().push(seen);
                }
            }
        }
        if queries.contains(&SocketQuery::Unix) {
            table.read_unix(diag)?;
        }
        Ok(SocketTable { queries, ..table })
    }

    fn read_unix(&mut self, diag: &Diag) -> io::Result<()> {
        for socket in diag.unix_sockets()? {
            let Some(bound) = socket.nlas.iter().find(|nla| matches!(nla, Nla::Vfs(_))) else {
                continue;
            };
            let (mut file, inode) = (FileId::default(), socket.header.inode.into());
            bound.emit(&mut file);
            self.files.insert(inode, file);
            self.unix.entry(file).or_default().push(SocketInfo {
                peer: socket.peer().map(|peer| Peer::Unix(peer.into())),
                ..SocketInfo::opaque(inode)
            });
        }
        Ok(())
    }

    pub fn answers(&self, query: SocketQuery) -> bool {
        self.queries.contains(&query)
    }

    /// The connections that a listener on `address` has made or is making.
    pub(super) fn tcp(&self, address: SocketAddr) -> Vec<SocketInfo> {
        let ip = address.ip().to_canonical();
        let on_port = self
            .tcp
            .get(&SocketQuery::tcp(address))
            .into_iter()
            .flatten();
        let is_own =
            |it: &&SocketInfo| ip.is_unspecified() || it.local.is_some_and(|it| it.ip() == ip);
        on_port.filter(is_own).copied().collect()
    }

    /// An accepted socket is bound to the same file as its listener.
    pub(super) fn unix(&self, listeners: &[u64]) -> Vec<SocketInfo> {
        let files: HashSet<_> = listeners
            .iter()
            .filter_map(|it| self.files.get(it))
            .collect();
        let bound = files.into_iter().flat_map(|file| &self.unix[file]);
        bound
            .filter(|it| !listeners.contains(&it.inode))
            .copied()
            .collect()
    }
}
