//! The lanes of a Unix address: two listeners, and a path that names one of them.
//!
//! Each lane keeps a spare hard link, from which the path is renamed into place, so the path
//! never names nothing. All of it goes through held folders and follows no link, and only a
//! lane's own file or a dead socket is ever removed.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{
    FchmodatFlags, FileStat, Mode, SFlag, fchmod, fchmodat, fstat, fstatat, lstat,
};
use nix::unistd::{AccessFlags, UnlinkatFlags, faccessat, fchownat, geteuid, linkat, unlinkat};
use socket2::{Domain, SockAddr, Socket, Type};

use super::folder::{Ownership, open_parent};
use super::path_watch::Watches;
use super::store::stable_key;
use crate::protocol::{Lane, PerLane};
use crate::sys::socket::short_path;

pub struct SocketPath {
    path: Box<Path>,
    dir: Rc<OwnedFd>,
    /// The state folder if links reach it from `dir`, else `dir` itself.
    spare_dir: Rc<OwnedFd>,
    mode: u32,
    owner: Ownership,
    /// `path` is known to lead to `dir`.
    settled: bool,
    inodes: PerLane<Option<libc::ino_t>>,
    /// The files are left for the next zso.
    pub stays: bool,
    /// The path and its permissions are a socket unit's.
    of_unit: bool,
    pub(super) watches: Option<Watches>,
    pub(super) was_deleted: Cell<bool>,
}

impl SocketPath {
    pub fn new(
        path: &Path,
        mode: u32,
        owner: Ownership,
        state_dir: &Rc<OwnedFd>,
    ) -> io::Result<SocketPath> {
        let (dir, settled) = open_parent(path, owner)?;
        Ok(SocketPath {
            path: path.into(),
            dir: Rc::new(dir),
            spare_dir: Rc::clone(state_dir),
            mode,
            owner,
            settled,
            inodes: PerLane::default(),
            stays: false,
            of_unit: false,
            watches: None,
            was_deleted: Cell::new(false),
        })
    }

    /// Binds both lanes to the path, one after the other, and leaves it naming lane A. Apps
    /// pick an inherited socket by the name that it was bound to, and a lane made later could
    /// not have this one.
    pub fn bind_lanes(&mut self) -> io::Result<PerLane<Socket>> {
        match self.stat() {
            Some(stat) if !is_socket(&stat) => {
                return Err(io::Error::other(
                    "a file that is not a socket is in the way",
                ));
            }
            Some(_) if self.is_dead() => self.unlink()?,
            Some(_) | None => {}
        }
        let second = self.bind_at_path(Lane::B)?;
        self.unlink()?;
        Ok(PerLane([self.bind_at_path(Lane::A)?, second]))
    }

    fn bind_at_path(&mut self, lane: Lane) -> io::Result<Socket> {
        let socket = self.bind(&self.address()?)?;
        self.inodes[lane] = Some(self.grant(&self.dir, self.name(), None)?);
        self.keep_spare(lane)?;
        Ok(socket)
    }

    /// Links the file at the path as the lane's spare.
    fn keep_spare(&mut self, lane: Lane) -> io::Result<()> {
        let spare = self.spare(Some(lane));
        let keep = |spare_dir: &OwnedFd| {
            let _ = unlinkat(spare_dir, &*spare, UnlinkatFlags::NoRemoveDir);
            linkat(
                &*self.dir,
                self.name(),
                spare_dir,
                &*spare,
                AtFlags::empty(),
            )
        };
        match keep(&self.spare_dir) {
            Err(Errno::EXDEV) => {
                keep(&self.dir)?;
                self.spare_dir = Rc::clone(&self.dir);
            }
            result => result?,
        }
        Ok(())
    }

    /// Takes on inherited lanes, and makes any that is missing. `inodes` are those of the
    /// stored lanes' files; with `of_unit`, lane A is a socket unit's, which has set who may
    /// connect. Returns the lane that the path names.
    pub fn resume(
        &mut self,
        lanes: &mut PerLane<Option<Socket>>,
        inodes: PerLane<Option<u32>>,
        of_unit: bool,
    ) -> io::Result<Lane> {
        (self.stays, self.of_unit) = (true, of_unit);
        let spare = |path: &SocketPath, dir: &OwnedFd, lane| {
            fstatat(dir, &*path.spare(Some(lane)), AtFlags::AT_SYMLINK_NOFOLLOW)
                .ok()
                .filter(is_socket)
        };
        let mut spares = Lane::BOTH.map(|lane| spare(self, &self.spare_dir, lane));
        if spares.iter().all(Option::is_none) {
            spares = Lane::BOTH.map(|lane| spare(self, &self.dir, lane));
            if spares.iter().any(Option::is_some) {
                self.spare_dir = Rc::clone(&self.dir);
            }
        }
        let at_path = self.stat().filter(is_socket);
        let is_at_path =
            |lane| at_path.is_some_and(|stat| inodes[lane] == Some(stat.st_ino as u32));
        for (lane, spare) in Lane::BOTH.into_iter().zip(spares) {
            let is_units = of_unit && lane == Lane::A;
            let file = if is_at_path(lane) || is_units && at_path.is_some() && !is_at_path(Lane::B)
            {
                self.keep_spare(lane)?;
                at_path
            } else {
                spare.filter(|stat| is_units || inodes[lane] == Some(stat.st_ino as u32))
            };
            self.inodes[lane] = file.map(|stat| stat.st_ino);
            if is_units {
                let file = file.ok_or_else(|| {
                    io::Error::other("the socket unit's file is gone; restart that unit")
                })?;
                self.mode = file.st_mode & 0o777;
                (self.owner.uid, self.owner.gid) =
                    (Some(file.st_uid.into()), Some(file.st_gid.into()));
            }
        }
        for lane in Lane::BOTH {
            if self.inodes[lane].is_none() {
                lanes[lane] = Some(self.bind_again(lane)?);
            }
        }
        self.grant_lanes()?;
        Ok(Lane::BOTH
            .into_iter()
            .find(|&lane| is_at_path(lane))
            .unwrap_or(Lane::A))
    }

    /// Follows its folders if they have been made anew, and links what spares it can. Returns
    /// the lanes that have no name left, which cannot be given one.
    pub fn recover(&mut self, state_dir: &Rc<OwnedFd>) -> io::Result<Vec<Lane>> {
        let (dir, settled) = open_parent(&self.path, self.owner)?;
        let identity = |dir: &OwnedFd| fstat(dir).map(|stat| (stat.st_dev, stat.st_ino));
        let spares_lie_beside = Rc::ptr_eq(&self.dir, &self.spare_dir);
        if identity(&dir)? != identity(&self.dir)? {
            self.withdraw();
            (self.dir, self.settled, self.watches) = (Rc::new(dir), settled, None);
        }
        let home = if spares_lie_beside {
            &self.dir
        } else {
            state_dir
        };
        if !Rc::ptr_eq(home, &self.spare_dir) {
            self.remove_spares(&self.spare_dir);
            self.spare_dir = Rc::clone(home);
        }
        let mut nameless = Vec::new();
        for lane in Lane::BOTH {
            if self
                .open_lane(lane, &self.spare_dir, &self.spare(Some(lane)))
                .is_ok()
            {
                continue;
            }
            match self.open_lane(lane, &self.dir, self.name()) {
                Ok(_) => self.keep_spare(lane)?,
                Err(_) => nameless.push(lane),
            }
        }
        Ok(nameless)
    }

    pub fn inode(&self, lane: Lane) -> Option<libc::ino_t> {
        self.inodes[lane]
    }

    /// A new listener for a lane that an app has shut down, which cannot be undone.
    pub fn bind_again(&mut self, lane: Lane) -> io::Result<Socket> {
        let spare = self.spare(Some(lane));
        let _ = unlinkat(&*self.spare_dir, &*spare, UnlinkatFlags::NoRemoveDir);
        let socket = self.bind(&SockAddr::unix(short_path(self.spare_dir.as_fd(), &spare))?)?;
        self.inodes[lane] = Some(self.grant(&self.spare_dir, &spare, None)?);
        self.watches = None;
        Ok(socket)
    }

    /// A further socket, which only the returned descriptor of its file leads to.
    pub fn bind_nameless(&self) -> io::Result<(Socket, OwnedFd)> {
        let (dir, name) = (&*self.spare_dir, self.spare(None));
        let _ = unlinkat(dir, &*name, UnlinkatFlags::NoRemoveDir);
        let socket = self.bind(&SockAddr::unix(short_path(dir.as_fd(), &name))?)?;
        let file = self
            .grant(dir, &name, None)
            .and_then(|inode| open_socket(dir, &name, Some(inode)));
        unlinkat(dir, &*name, UnlinkatFlags::NoRemoveDir)?;
        Ok((socket, file?))
    }

    pub fn has_guests(&self) -> bool {
        self.owner.has_guests || self.owner.uid.is_some_and(|uid| uid != geteuid())
    }

    fn bind(&self, address: &SockAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        // The file is made with the socket's mode, so nobody else gets in before `grant`.
        fchmod(&socket, Mode::from_bits_truncate(self.mode & 0o700))?;
        socket.bind(address)?;
        Ok(socket)
    }

    pub fn set_access(&mut self, mode: u32, owner: Ownership) -> io::Result<()> {
        if !self.of_unit {
            (self.mode, self.owner) = (mode, owner);
        }
        self.grant_lanes()
    }

    fn grant_lanes(&self) -> io::Result<()> {
        let grant = |lane| {
            self.grant(&self.spare_dir, &self.spare(Some(lane)), self.inodes[lane])
                .map(drop)
        };
        Lane::BOTH.into_iter().try_for_each(grant)
    }

    /// Gives a lane's file its owner and its mode, and returns its inode. That is `known`, or
    /// the file has just been made; anything else is an app's swap, and is left alone.
    fn grant(
        &self,
        dir: &OwnedFd,
        name: &OsStr,
        known: Option<libc::ino_t>,
    ) -> io::Result<libc::ino_t> {
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let file = openat(dir, name, flags, Mode::empty())?;
        let stat = fstat(&file)?;
        let is_new = stat.st_nlink == 1 && stat.st_uid == geteuid().as_raw();
        if !is_socket(&stat) || !known.map_or(is_new, |inode| inode == stat.st_ino) {
            return Err(io::Error::other(
                "another file has taken the socket's place",
            ));
        }
        let Ownership { uid, gid, .. } = self.owner;
        fchownat(
            &file,
            "",
            uid.or(Some(geteuid())),
            gid,
            AtFlags::AT_EMPTY_PATH,
        )?;
        let itself = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mode = Mode::from_bits_truncate(self.mode);
        fchmodat(&file, itself.as_str(), mode, FchmodatFlags::FollowSymlink)?;
        Ok(stat.st_ino)
    }

    /// Makes the path name `lane`, with its mode, whatever an app has done to it.
    pub fn point_to(&self, lane: Lane) -> io::Result<()> {
        match self.stat() {
            Some(stat) if Some(stat.st_ino) == self.inodes[lane] => {
                if stat.st_mode & 0o777 != self.mode {
                    self.grant(&self.dir, self.name(), self.inodes[lane])?;
                }
                return Ok(());
            }
            Some(stat) if !self.is_lane(&stat) && !self.is_dead() => {
                return Err(Errno::EADDRINUSE.into());
            }
            Some(_) => {}
            None => self.was_deleted.set(true),
        }
        let (spares, staged) = (&*self.spare_dir, self.spare(None));
        let _ = unlinkat(spares, &*staged, UnlinkatFlags::NoRemoveDir);
        linkat(
            spares,
            &*self.spare(Some(lane)),
            spares,
            &*staged,
            AtFlags::empty(),
        )?;
        Ok(renameat(spares, &*staged, &*self.dir, self.name())?)
    }

    /// Removes the path, so that no new client can come.
    pub fn withdraw(&self) {
        if !self.of_unit && self.stat().is_some_and(|stat| self.is_lane(&stat)) {
            let _ = self.unlink();
        }
    }

    /// Removes what a killed zso has left of this address.
    pub fn remove_dead(&self) {
        if self.is_dead() {
            let _ = self.unlink();
        }
        if self.stat().is_none() {
            self.remove_spares(&self.dir);
            self.remove_spares(&self.spare_dir);
        }
    }

    fn remove_spares(&self, dir: &OwnedFd) {
        for lane in Lane::BOTH {
            let _ = unlinkat(dir, &*self.spare(Some(lane)), UnlinkatFlags::NoRemoveDir);
        }
    }

    /// Whether the path names a socket that no process has. Asking with the wrong type of
    /// socket tells a live stream listener from a dead one, and does not connect to it.
    fn is_dead(&self) -> bool {
        let connect = || Socket::new(Domain::UNIX, Type::DGRAM, None)?.connect(&self.address()?);
        self.stat().is_some_and(|stat| is_socket(&stat))
            && connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }

    /// The address to bind or connect to. Apps see it as the socket's name, so it is the
    /// path itself where that is safe and short enough.
    fn address(&self) -> io::Result<SockAddr> {
        let plain = SockAddr::unix(&self.path).ok().filter(|_| self.settled);
        plain.map_or_else(
            || SockAddr::unix(short_path(self.dir.as_fd(), self.name())),
            Ok,
        )
    }

    /// The lane's file, through which zso reaches it. It is checked, since an app could have put
    /// a link to another socket in the spare's place.
    pub fn file_of(&self, lane: Lane) -> io::Result<OwnedFd> {
        self.open_lane(lane, &self.spare_dir, &self.spare(Some(lane)))
            .or_else(|error| {
                self.open_lane(lane, &self.dir, self.name())
                    .map_err(|_| error)
            })
    }

    fn open_lane(&self, lane: Lane, dir: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
        open_socket(dir, name, self.inodes[lane])
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn folder(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }

    /// As a client would find it, and not by the folder that zso holds.
    pub fn leads_to_a_lane(&self) -> bool {
        lstat(&*self.path).is_ok_and(|stat| self.is_lane(&stat))
    }

    pub fn check_free(&self) -> io::Result<()> {
        let (dir, _) = open_parent(&self.path, self.owner)?;
        faccessat(&dir, ".", AccessFlags::W_OK, AtFlags::AT_EACCESS)?;
        match self.stat() {
            Some(stat) if !self.is_lane(&stat) && !self.is_dead() => Err(Errno::EADDRINUSE.into()),
            Some(_) | None => Ok(()),
        }
    }

    fn is_lane(&self, stat: &FileStat) -> bool {
        is_socket(stat) && self.inodes.0.contains(&Some(stat.st_ino))
    }

    fn stat(&self) -> Option<FileStat> {
        fstatat(&*self.dir, self.name(), AtFlags::AT_SYMLINK_NOFOLLOW).ok()
    }

    fn unlink(&self) -> io::Result<()> {
        Ok(unlinkat(
            &*self.dir,
            self.name(),
            UnlinkatFlags::NoRemoveDir,
        )?)
    }

    fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// The name of a lane's spare link, or of the link that is about to be renamed.
    fn spare(&self, lane: Option<Lane>) -> OsString {
        let role = [lane.map_or(2, |lane| lane as u8)];
        format!(
            ".zso-{:016x}",
            stable_key(&[self.path.as_os_str().as_bytes(), &role])
        )
        .into()
    }
}

impl Drop for SocketPath {
    fn drop(&mut self) {
        if self.inodes != PerLane::default() && !self.stays {
            self.withdraw();
            self.remove_spares(&self.spare_dir);
        }
    }
}

fn open_socket(dir: &OwnedFd, name: &OsStr, inode: Option<libc::ino_t>) -> io::Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let file = openat(dir, name, flags, Mode::empty())?;
    match fstat(&file)? {
        stat if is_socket(&stat) && Some(stat.st_ino) == inode => Ok(file),
        _ => Err(Errno::ENOTSOCK.into()),
    }
}

fn is_socket(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFSOCK
}
