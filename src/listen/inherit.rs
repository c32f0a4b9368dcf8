//! The sockets that zso is started with: those of socket units, and the lanes that an earlier
//! zso has stored or passed on. Each goes to the app that has its address, with its queue as it is.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use nix::sys::stat::fstat;
use nix::unistd::geteuid;
use socket2::{Domain, Socket, Type};

use super::diag::Diag;
use super::folder::Ownership;
use super::inet::InetSocket;
use super::listener::{Endpoint, Listener, arm};
use super::store::{AddressKey, FdName, FdStore, StoredLanes, stable_key};
use super::unix::SocketPath;
use crate::config::{Address, AppConfig};
use crate::protocol::{Lane, PerLane};
use crate::sys::socket as sys;

#[derive(Default)]
pub struct InheritedSockets {
    /// By the key of the address. They stay, since a reload may give one to an app.
    units: HashMap<AddressKey, (String, Socket)>,
    stored: RefCell<HashMap<AddressKey, Vec<(FdName, Socket)>>>,
    /// From the key of a port 0 to that of the port that was chosen for it.
    chosen: HashMap<AddressKey, AddressKey>,
    /// The names of descriptors that no app could listen on.
    unusable: Vec<String>,
}

fn key_of(address: &Address) -> AddressKey {
    match address {
        // /var/run and /run are one folder.
        Address::Unix(path) => {
            let folder = path
                .parent()
                .map(|folder| folder.canonicalize().unwrap_or(folder.into()));
            let name = path.file_name().unwrap_or_default();
            stable_key(&[
                folder.unwrap_or_default().as_os_str().as_bytes(),
                name.as_bytes(),
            ])
        }
        Address::Tcp(_) | Address::Udp(_) => stable_key(&[address.to_string().as_bytes()]),
    }
}

/// What the stored lanes of one of an app's addresses are found by, if not by their own address.
pub fn key(app: &AppConfig, index: usize) -> Option<AddressKey> {
    let address = &app.listen.get(index)?.address;
    match address.port() {
        None => Some(key_of(address)),
        Some(0) => {
            let twins = app.listen[..index]
                .iter()
                .filter(|listen| listen.address == *address);
            Some(stable_key(&[format!(
                "{} {address} {}",
                app.name,
                twins.count()
            )
            .as_bytes()]))
        }
        Some(_) => None,
    }
}

fn address_of(socket: &Socket) -> Option<Address> {
    let (name, kind) = (socket.local_addr().ok()?, socket.r#type().ok()?);
    let is_stream = kind == Type::STREAM && socket.peer_addr().is_err();
    match name.as_socket() {
        Some(inet) if is_stream => Some(Address::Tcp(inet)),
        Some(mut inet) if kind == Type::DGRAM => {
            inet.set_ip(inet.ip().to_canonical());
            Some(Address::Udp(inet))
        }
        None if is_stream => Some(Address::Unix(name.as_pathname()?.into())),
        Some(_) | None => None,
    }
}

impl InheritedSockets {
    /// Those of `LISTEN_FDS`, and the ones that an upgrade has `passed` with their names. Call it
    /// early: it frees the low descriptors.
    pub fn take(passed: Vec<(String, OwnedFd)>) -> InheritedSockets {
        let mut inherited = InheritedSockets::default();
        for (label, fd) in crate::sys::inherit::take().into_iter().chain(passed) {
            let socket = Socket::from(fd);
            let Some(address) = address_of(&socket) else {
                inherited.unusable.push(label);
                continue;
            };
            let Some(name) = FdName::parse(&label) else {
                if let Some((twin, _)) = inherited.units.insert(key_of(&address), (label, socket)) {
                    inherited.unusable.push(twin);
                }
                continue;
            };
            let key = name
                .key
                .filter(|_| address.is_unix())
                .unwrap_or_else(|| key_of(&address));
            inherited
                .chosen
                .extend(name.key.map(|configured| (configured, key)));
            inherited
                .stored
                .get_mut()
                .entry(key)
                .or_default()
                .push((name, socket));
        }
        inherited
    }

    /// The units' sockets and any lanes that no app has taken, as `take` wants them.
    pub fn into_descriptors(self) -> impl Iterator<Item = (String, OwnedFd)> {
        let stored = self.stored.into_inner().into_values().flatten();
        let stored = stored.map(|(name, socket)| (name.to_string(), socket));
        (self.units.into_values().chain(stored)).map(|(name, socket)| (name, socket.into()))
    }

    fn find(&self, app: &AppConfig, index: usize) -> AddressKey {
        match key(app, index) {
            Some(key) => self.chosen.get(&key).copied().unwrap_or(key),
            None => key_of(&app.listen[index].address),
        }
    }

    /// Reports the sockets of units that none of `apps` has, and gives up such stored ones.
    /// Returns the paths of the latter, which are dead once the store has let go too.
    pub fn prune(&mut self, apps: &[AppConfig], store: Option<&FdStore>) -> Vec<PathBuf> {
        for label in std::mem::take(&mut self.unusable) {
            log::warn!(
                "ignoring the descriptor {label:?} in LISTEN_FDS: zso takes one TCP, UDP or Unix stream listener an address"
            );
        }
        if self.units.is_empty() && self.stored.borrow().is_empty() {
            return Vec::new();
        }
        let addresses = apps
            .iter()
            .flat_map(|app| (0..app.listen.len()).map(move |index| (app, index)));
        let wanted: HashSet<AddressKey> = addresses
            .map(|(app, index)| self.find(app, index))
            .collect();
        for (_, (label, socket)) in self.units.iter().filter(|(key, _)| !wanted.contains(key)) {
            if let Some(address) = address_of(socket) {
                log::warn!(
                    "no app listens on {address}, which zso got as {label:?} in LISTEN_FDS; give an app listen = \"{address}\""
                );
            }
        }
        if let Some(store) = store {
            self.stored
                .get_mut()
                .values()
                .flatten()
                .for_each(|_| store.count());
        }
        let stale = self
            .stored
            .get_mut()
            .extract_if(|key, _| !wanted.contains(key))
            .flat_map(|(_, lanes)| lanes);
        let close = |(name, socket): (FdName, Socket)| {
            store.inspect(|store| store.remove(name));
            Some(socket.local_addr().ok()?.as_pathname()?.to_owned())
        };
        stale
            .filter_map(close)
            .filter(|path| !path.starts_with("/proc"))
            .collect()
    }

    /// The listener of one of an app's addresses, if zso has inherited any of its lanes.
    pub fn resume(
        &self,
        app: &AppConfig,
        index: usize,
        owner: Ownership,
        state_dir: &Rc<OwnedFd>,
        store: Option<&Rc<FdStore>>,
        diag: &Diag,
    ) -> io::Result<Option<Listener>> {
        if self.units.is_empty() && self.stored.borrow().is_empty() {
            return Ok(None);
        }
        let (key, address) = (self.find(app, index), &app.listen[index].address);
        let mut stored_lanes = StoredLanes {
            store: store.cloned(),
            ..StoredLanes::default()
        };
        let mut lanes = PerLane::<Option<Socket>>::default();
        let mut traps = [None, None];
        for (name, socket) in self.stored.borrow_mut().remove(&key).unwrap_or_default() {
            let (names, sockets) = match name.is_trap {
                true => (&mut stored_lanes.trap_names, &mut traps),
                false => (&mut stored_lanes.names.0, &mut lanes.0),
            };
            let index = usize::from(name.is_second);
            (names[index], sockets[index]) = (Some(name), Some(socket));
        }
        // A Unix lane that an app has shut down has been replaced by a stored one.
        let is_alive = |socket: &Socket| !address.is_unix() || !sys::is_shut(socket.as_fd());
        if let Some((_, socket)) = self.units.get(&key).filter(|(_, socket)| is_alive(socket)) {
            check_unit(socket)?;
            let is_second = !address.is_unix() && lanes[Lane::A].is_some();
            let lane = Lane::BOTH[usize::from(is_second)];
            stored_lanes.names[lane]
                .take()
                .zip(store)
                .into_iter()
                .for_each(|(name, store)| store.remove(name));
            stored_lanes.unit = Some((lane, sys::inode(socket.as_fd())));
            lanes[lane] = Some(socket.try_clone()?);
        }
        let Some(real) = lanes.0.iter().flatten().find_map(address_of) else {
            return Ok(None);
        };

        let (place, front) = match (address, real) {
            (Address::Unix(path), _) => {
                let mut path = SocketPath::new(path, app.settings.socket_mode, owner, state_dir)?;
                let inodes = PerLane(stored_lanes.names.0.map(|name| name.map(|name| name.inode)));
                let front = path.resume(&mut lanes, inodes, stored_lanes.unit.is_some())?;
                (Endpoint::Unix(Box::new(path)), Some(front))
            }
            (_, Address::Tcp(inet) | Address::Udp(inet)) => {
                let eldest = if lanes[Lane::A].is_some() {
                    Lane::A
                } else {
                    Lane::B
                };
                (
                    Endpoint::Inet(InetSocket {
                        address: inet,
                        is_udp: address.is_udp(),
                        is_mapped: inet.is_ipv4()
                            && (lanes.0.iter().flatten())
                                .any(|lane| lane.domain().is_ok_and(|it| it == Domain::IPV6)),
                        eldest,
                    }),
                    None,
                )
            }
            (_, Address::Unix(_)) => unreachable!("a path has the key of no port"),
        };
        let mut listener = Listener::of(place, lanes, &app.settings);
        listener.stored_lanes = Some(Box::new(stored_lanes));
        listener.resume_traps(traps);
        let queued = PerLane(Lane::BOTH.map(|lane| listener.length(lane, diag)));
        // The kernel does not tell where it steers, but that is where clients have come since.
        let rank = |lane| (queued[lane], listener.lanes[lane].is_some());
        let fuller = if rank(Lane::B) > rank(Lane::A) {
            Lane::B
        } else {
            Lane::A
        };
        listener.front = front.unwrap_or(fuller);
        // Their signals have gone to another process.
        for lane in Lane::BOTH {
            (0..queued[lane]).for_each(|_| listener.counters[lane].arrive());
        }
        listener.take_over()?;
        Ok(Some(listener))
    }
}

/// A second lane must be able to join the socket, and be open to the same clients.
fn check_unit(socket: &Socket) -> io::Result<()> {
    let Some(inet) = socket.local_addr()?.as_socket() else {
        return Ok(());
    };
    let (owner, own) = (fstat(socket)?.st_uid, geteuid().as_raw());
    let problem = if owner != own {
        format!(
            "belongs to uid {owner}, and zso runs as uid {own}; let zso bind the address itself"
        )
    } else if socket.device()?.is_some() {
        "is tied to a device; remove BindToDevice= from its unit".into()
    } else if inet.is_ipv6() && inet.ip().is_unspecified() && socket.only_v6()? {
        "is for IPv6 only; set BindIPv6Only=both in its unit".into()
    } else {
        return Ok(());
    };
    Err(io::Error::other(format!(
        "the socket in LISTEN_FDS {problem}"
    )))
}

impl Listener {
    /// Replaces what the lanes' last holder has set on them with this zso's own settings.
    fn take_over(&mut self) -> io::Result<()> {
        for lane in Lane::BOTH {
            let Some(socket) = &self.lanes[lane] else {
                continue;
            };
            socket.set_nonblocking(true)?;
            if !self.is_unix() && !self.is_udp() {
                socket.set_tcp_nodelay(true)?;
            }
            if !self.is_filtered() {
                // It fails if there is none.
                let _ = socket.detach_filter();
            }
            // A signal carries the number that the descriptor had when they were turned on.
            sys::set_signals(socket.as_fd(), false)?;
            arm(socket)?;
        }
        for lane in Lane::BOTH {
            self.revive(lane)?;
            self.mend(lane)?;
            self.counters[lane].mark_count_lost();
        }
        if self.is_filtered() && !self.is_unix() {
            self.filter(None)?;
        }
        self.complete()?;
        self.point(None)?;
        // A stop hands new clients to the unit's lane and serves the other, so both must exist.
        self.unit_lane().map_or(Ok(()), |lane| self.open(!lane))
    }
}

/// Removes the files of stored sockets that have been closed.
pub fn remove_paths(paths: &[PathBuf], state_dir: &Rc<OwnedFd>) {
    let owner = Ownership {
        distrust: true,
        ..Ownership::default()
    };
    paths
        .iter()
        .flat_map(|path| SocketPath::new(path, 0, owner, state_dir))
        .for_each(|path| path.remove_dead());
}
