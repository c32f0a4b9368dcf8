//! Whose a Unix socket is, and how its folder is opened: root does that on behalf of an app that
//! may own part of the path.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, open, openat, readlinkat};
use nix::sys::stat::{Mode, fstat};
use nix::unistd::{Gid, Group, Uid, getegid, geteuid};

const MAX_LINKS: usize = 40;

/// Whose socket it is. `None` is zso's own user or group.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ownership {
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
    /// The app runs as another user, who may have laid a trap in the path.
    pub distrust: bool,
    /// Users beside its owner and root may connect.
    pub has_guests: bool,
}

impl Ownership {
    /// It looks the group up, which may be slow.
    pub fn has_guests(mode: u32, gid: Option<Gid>) -> bool {
        let has_members =
            || !matches!(Group::from_gid(getegid()), Ok(Some(it)) if it.mem.is_empty());
        mode & 0o002 != 0 || mode & 0o020 != 0 && (gid.is_some() || has_members())
    }
}

/// The path's folder, and whether the path is known to lead there.
pub fn open_parent(path: &Path, owner: Ownership) -> io::Result<(OwnedFd, bool)> {
    let parent = path.parent().ok_or(Errno::EISDIR)?;
    match owner.distrust && geteuid().is_root() {
        true => open_distrusting(parent),
        false => Ok((
            open(
                parent,
                OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?,
            true,
        )),
    }
}

/// Follows only links that root owns. Also returns whether the path is settled: no other user
/// can make it lead elsewhere.
fn open_distrusting(path: &Path) -> io::Result<(OwnedFd, bool)> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let (mut left, mut links, mut settled) = (parts(path), 0, true);
    let mut dir = openat(AT_FDCWD, "/", flags, Mode::empty())?;
    while let Some(part) = left.pop() {
        let next = openat(&dir, &*part, flags, Mode::empty())?;
        let (outer, inner) = (fstat(&dir)?, fstat(&next)?);
        let guarded =
            outer.st_mode & 0o022 == 0 || outer.st_mode & libc::S_ISVTX != 0 && inner.st_uid == 0;
        settled &= outer.st_uid == 0 && guarded;
        match inner.st_mode & libc::S_IFMT {
            libc::S_IFDIR => dir = next,
            libc::S_IFLNK if inner.st_uid != 0 => {
                let cause = format!(
                    "{part:?} in its path is a symlink that root does not own, which zso does not follow for another user"
                );
                return Err(io::Error::other(cause));
            }
            libc::S_IFLNK if links == MAX_LINKS => return Err(Errno::ELOOP.into()),
            libc::S_IFLNK => {
                links += 1;
                left.extend(parts(readlinkat(&next, "")?.as_ref()));
            }
            _ => return Err(Errno::ENOTDIR.into()),
        }
    }
    Ok((dir, settled))
}
