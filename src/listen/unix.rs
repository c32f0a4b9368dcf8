//! The lanes of a Unix address: two listeners, and a path that names one of them.
//!
//! Each lane keeps a spare hard link, from which the path is renamed into place, so the path
//! never names nothing. All of it goes through held folders and follows no link, and only a
//! lane's own file or a dead socket is ever removed.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, renameat};
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, SFlag, fchmod, fchmodat, fstat, fstatat};
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::protocol::{Lane, PerLane};
use crate::sys::socket::short_path;

pub struct SocketPath {
    path: Box<Path>,
    dir: Rc<OwnedFd>,
    /// The state folder if links reach it from `dir`, else `dir` itself.
    spare_dir: Rc<OwnedFd>,
    mode: u32,
    inodes: PerLane<Option<libc::ino_t>>,
}

impl SocketPath {
    pub fn new(path: &Path, mode: u32, state_dir: &Rc<OwnedFd>) -> io::Result<SocketPath> {
        let parent = path.parent().ok_or(Errno::EISDIR)?;
        let dir = open(
            parent,
            OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
            Mode::empty(),
        )?;
        Ok(SocketPath {
            path: path.into(),
            dir: Rc::new(dir),
            spare_dir: Rc::clone(state_dir),
            mode,
            inodes: PerLane::default(),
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
        self.inodes[lane] = Some(self.set_mode(&self.dir, self.name())?);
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
        Ok(socket)
    }

    /// A new listener for a lane that an app has shut down, which cannot be undone.
    pub fn bind_again(&mut self, lane: Lane) -> io::Result<Socket> {
        let spare = self.spare(Some(lane));
        let _ = unlinkat(&*self.spare_dir, &*spare, UnlinkatFlags::NoRemoveDir);
        let socket = self.bind(&SockAddr::unix(short_path(self.spare_dir.as_fd(), &spare))?)?;
        self.inodes[lane] = Some(self.set_mode(&self.spare_dir, &spare)?);
        Ok(socket)
    }

    fn bind(&self, address: &SockAddr) -> io::Result<Socket> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        // The file is made with the socket's mode, so it is never wider than asked.
        fchmod(&socket, Mode::from_bits_truncate(self.mode))?;
        socket.bind(address)?;
        Ok(socket)
    }

    /// Gives the socket file the bits that the umask took, and returns its inode.
    fn set_mode(&self, dir: &OwnedFd, name: &OsStr) -> io::Result<libc::ino_t> {
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let file = openat(dir, name, flags, Mode::empty())?;
        let stat = fstat(&file)?;
        if !is_socket(&stat) {
            return Err(Errno::ENOTSOCK.into());
        }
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
                    self.set_mode(&self.dir, self.name())?;
                }
                return Ok(());
            }
            Some(stat) if !self.is_lane(&stat) && !self.is_dead() => {
                return Err(Errno::EADDRINUSE.into());
            }
            Some(_) | None => {}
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
        if self.stat().is_some_and(|stat| self.is_lane(&stat)) {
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

    /// The address to bind or connect to.
    pub fn address(&self) -> io::Result<SockAddr> {
        SockAddr::unix(&self.path)
            .or_else(|_| SockAddr::unix(short_path(self.dir.as_fd(), self.name())))
    }

    pub fn path(&self) -> &Path {
        &self.path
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
        let mut hasher = DefaultHasher::new();
        (&self.path, lane).hash(&mut hasher);
        format!(".zso-{:016x}", hasher.finish()).into()
    }
}

impl Drop for SocketPath {
    fn drop(&mut self) {
        if self.inodes != PerLane::default() {
            self.withdraw();
            self.remove_spares(&self.spare_dir);
        }
    }
}

fn is_socket(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFSOCK
}
