//! Acting as another user for a moment, as root.
//!
//! The raw system calls change one thread. libc's wrappers would change the log's threads too.

use std::io;

use nix::unistd::{Gid, Uid, getegid, geteuid, getgroups};
use syscalls::{Errno, Sysno, syscall};

use super::process::os_error;

/// Where the old calls take 16-bit ids, the full ones have other names.
#[cfg(any(target_arch = "x86", target_arch = "arm"))]
const CALLS: [Sysno; 3] = [Sysno::setgroups32, Sysno::setresgid32, Sysno::setresuid32];
#[cfg(not(any(target_arch = "x86", target_arch = "arm")))]
const CALLS: [Sysno; 3] = [Sysno::setgroups, Sysno::setresgid, Sysno::setresuid];

const UNCHANGED: u32 = u32::MAX;

#[derive(Debug, Clone)]
pub struct Credentials {
    uid: libc::uid_t,
    gid: libc::gid_t,
    groups: Vec<libc::gid_t>,
}

impl Credentials {
    pub fn new(uid: Uid, gid: Gid, groups: &[Gid]) -> Credentials {
        let groups = groups.iter().map(|group| group.as_raw()).collect();
        Credentials {
            uid: uid.as_raw(),
            gid: gid.as_raw(),
            groups,
        }
    }

    /// Sets the effective ids and, `for_good`, the real and saved ones, with raw calls alone.
    pub(super) fn assume(&self, for_good: bool) -> Result<(), Errno> {
        let [set_groups, set_gid, set_uid] = CALLS;
        let other = |id| if for_good { id } else { UNCHANGED };
        // SAFETY: the one pointer is to as many groups as are announced.
        unsafe {
            syscall!(set_groups, self.groups.len(), self.groups.as_ptr())?;
            syscall!(set_gid, other(self.gid), self.gid, other(self.gid))?;
            syscall!(set_uid, other(self.uid), self.uid, other(self.uid))?;
        }
        Ok(())
    }

    /// Runs `work` with these credentials and none of root's powers.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        let own = Credentials::new(geteuid(), getegid(), &getgroups()?);
        // Where root may not set groups, as in some containers, it could not come back either.
        own.assume(false).map_err(os_error)?;
        let result = self.assume(false).map(|()| work()).map_err(os_error);
        // SAFETY: it takes no pointer. The uid comes back first, and with it the right to the rest.
        let restored = unsafe { syscall!(CALLS[2], UNCHANGED, own.uid, UNCHANGED) }
            .and_then(|_| own.assume(false));
        restored.expect("the saved uid is root's");
        result
    }
}
