//! The lock that makes one supervisor the only one for its source.
//!
//! It is a POSIX record lock: the kernel drops it when its holder dies, no child inherits
//! it, and the kernel names the holder. No pid is ever read from a file. Closing any
//! descriptor of the file drops it too, so its holder must not open the file a second time.

use std::cell::{Ref, RefCell};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::{fmt, str};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::geteuid;

use super::StateFolder;

const LOCK: &str = "lock";

#[derive(Debug)]
pub struct Lock {
    file: RefCell<File>,
    previous_tag: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LockHolder {
    /// `None` for a process in a pid namespace that this one cannot see.
    pub pid: Option<NonZeroU32>,
}

impl fmt::Display for LockHolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "pid {pid}"),
            None => f.write_str("in another pid namespace"),
        }
    }
}

impl Lock {
    /// `None` if another process has it. The folder must have been created.
    pub fn take(folder: &StateFolder) -> io::Result<Option<Lock>> {
        let mut file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path(folder))?;
        match fcntl(&file, FcntlArg::F_SETLK(&whole_file())) {
            Err(Errno::EAGAIN | Errno::EACCES) => return Ok(None),
            result => result?,
        };
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        let previous_tag = parse_tag(&contents);
        Ok(Some(Lock {
            file: file.into(),
            previous_tag,
        }))
    }

    /// From the program that this process was before, which has kept the file open.
    pub fn inherit(file: OwnedFd) -> Lock {
        Lock {
            file: File::from(file).into(),
            previous_tag: None,
        }
    }

    /// To keep open through an exec. It must not be duplicated.
    pub fn file(&self) -> Ref<'_, File> {
        self.file.borrow()
    }

    /// Whether its file is still the one that commands find.
    pub fn is_in_place(&self, folder: &StateFolder) -> bool {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let own = self.file.borrow().metadata().map(identity).ok();
        fs::metadata(path(folder)).map(identity).ok() == own
    }

    /// Moves to a new file, with its tag, if its own is no longer in place.
    pub fn renew(&self, folder: &StateFolder) -> io::Result<()> {
        if !self.is_in_place(folder) {
            let new = Lock::take(folder)?.ok_or_else(|| io::Error::other("another zso has it"))?;
            let mut tag = [0; 11];
            self.file.borrow().read_exact_at(&mut tag, 0)?;
            new.record_tag(parse_tag(&tag).unwrap_or(0))?;
            self.file.swap(&new.file);
        }
        Ok(())
    }

    /// Who has the lock now. Not for the holder itself to call.
    pub fn holder(folder: &StateFolder) -> io::Result<Option<LockHolder>> {
        let file = match File::open(path(folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut found = whole_file();
        fcntl(file, FcntlArg::F_GETLK(&mut found))?;
        let pid = u32::try_from(found.l_pid).ok().and_then(NonZeroU32::new);
        Ok((i32::from(found.l_type) != libc::F_UNLCK).then_some(LockHolder { pid }))
    }

    /// Whether a supervisor began here and has not ended cleanly: it runs, or was killed.
    /// Not for the holder itself to call.
    pub fn has_tag(folder: &StateFolder) -> bool {
        read_tag(folder).is_some()
    }

    /// Whether the last supervisor ended without clearing its tag. One that starts or stops
    /// meanwhile changes the tag, or has the lock. Not for the holder itself to call.
    pub fn was_killed(folder: &StateFolder) -> bool {
        read_tag(folder).is_some_and(|tag| {
            matches!(Lock::holder(folder), Ok(None)) && read_tag(folder) == Some(tag)
        })
    }

    /// A supervisor of this user whose lock has been deleted, and who is about to make it again.
    pub fn deleted_holder() -> Option<LockHolder> {
        let root = StateFolder::root().ok()?;
        let (existing, real) =
            (root.ancestors()).find_map(|it| Some((it, it.canonicalize().ok()?)))?;
        let root = real.join(root.strip_prefix(existing).ok()?);
        let name = format!("{LOCK} (deleted)");
        let is_deleted_lock = |fd: fs::DirEntry| {
            let file = fs::read_link(fd.path()).unwrap_or_default();
            file.ends_with(&name) && file.ancestors().nth(2) == Some(&root)
        };
        let program = fs::read("/proc/self/comm").ok()?;
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let pid = process.file_name().to_str()?.parse().ok()?;
            let is_zso = process.metadata().ok()?.uid() == geteuid().as_raw()
                && fs::read(process.path().join("comm")).ok()? == program;
            let fds = is_zso
                .then(|| fs::read_dir(process.path().join("fd")))?
                .ok()?;
            (fds.flatten().any(is_deleted_lock)).then_some(LockHolder { pid: Some(pid) })
        })
    }

    /// The tag of the last supervisor, if it did not end cleanly.
    pub fn previous_tag(&self) -> Option<u32> {
        self.previous_tag
    }

    /// Keeps `tag`, which is not 0, for whoever has to clear up after this process.
    pub fn record_tag(&self, tag: u32) -> io::Result<()> {
        // A fixed width overwrites in place, which takes no new block of a full disk.
        self.file
            .borrow()
            .write_all_at(format!("{tag:010}\n").as_bytes(), 0)
    }

    /// Marks the end as clean. A lock that is merely dropped keeps its tag.
    pub fn release(&self) {
        // If this fails, the next start looks for leftovers and finds none.
        let _ = self.record_tag(0);
    }
}

fn path(folder: &StateFolder) -> PathBuf {
    folder.path().join(LOCK)
}

fn read_tag(folder: &StateFolder) -> Option<u32> {
    parse_tag(&fs::read(path(folder)).ok()?)
}

fn parse_tag(contents: &[u8]) -> Option<u32> {
    let tag = str::from_utf8(contents).ok()?.trim().parse().ok()?;
    (tag != 0).then_some(tag)
}

fn whole_file() -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(folder: &StateFolder) -> Lock {
        Lock::take(folder).unwrap().unwrap()
    }

    #[test]
    fn the_tag_outlives_only_an_unclean_end() {
        let (_root, folder) = StateFolder::temporary();
        let lock = take(&folder);
        assert_eq!(lock.previous_tag(), None);
        lock.record_tag(77).unwrap();
        drop(lock);
        assert!(Lock::has_tag(&folder));
        assert_eq!(Lock::holder(&folder).unwrap(), None);

        let lock = take(&folder);
        assert_eq!(lock.previous_tag(), Some(77));
        lock.release();
        drop(lock);
        assert!(!Lock::has_tag(&folder));
        assert_eq!(take(&folder).previous_tag(), None);
    }

    #[test]
    fn a_held_lock_is_not_taken_whatever_its_file_says() {
        let (_root, folder) = StateFolder::temporary();
        fs::write(path(&folder), "1\n").unwrap();
        // This kind of lock conflicts even within one process, and has no pid.
        let other = File::options().write(true).open(path(&folder)).unwrap();
        fcntl(&other, FcntlArg::F_OFD_SETLK(&whole_file())).unwrap();
        assert!(Lock::take(&folder).unwrap().is_none());
        assert_eq!(
            Lock::holder(&folder).unwrap(),
            Some(LockHolder { pid: None })
        );
    }
}
