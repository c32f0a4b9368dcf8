//! Looks up users and groups. That may ask a directory server, so it is done when the file is
//! loaded and never while a client waits.

use std::ffi::{CString, OsString};
use std::fmt;
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid, getgrouplist};

use crate::config::error::quoted;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct SocketOwner {
    pub user: Option<String>,
    pub group: Option<String>,
}

impl SocketOwner {
    /// The owner and the group that the socket is to have, each `None` for zso's own.
    pub fn resolve(&self, app: Option<&UserAccount>) -> Result<(Option<Uid>, Option<Gid>), String> {
        let user = self.user.as_deref().map(find_user).transpose()?;
        let (uid, gid) = user
            .map(|user| (user.uid, user.gid))
            .or(app.map(|app| (app.uid, app.gid)))
            .unzip();
        if uid.is_some_and(|uid| uid != geteuid()) && !geteuid().is_root() {
            return Err(
                "socketOwner names another user, which needs zso to run as root".to_owned(),
            );
        }
        Ok((
            uid,
            self.group.as_deref().map(find_group).transpose()?.or(gid),
        ))
    }
}

impl fmt::Display for SocketOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.user.as_deref().unwrap_or_default())?;
        self.group
            .iter()
            .try_for_each(|group| write!(f, ":{group}"))
    }
}

/// The user and groups that an app runs as, if they differ from zso's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UserAccount {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl UserAccount {
    /// Its `PATH`, unless the app sets one.
    pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

    /// What its processes get in place of root's environment.
    pub fn environment(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let is_harmless = |(name, _): &(OsString, OsString)| {
            let name = name.as_encoded_bytes();
            (["LANG", "LC_", "TZ"].iter()).any(|start| name.starts_with(start.as_bytes()))
        };
        let own: [(_, OsString); 5] = [
            ("PATH", UserAccount::PATH.into()),
            ("HOME", self.home.clone().into()),
            ("SHELL", self.shell.clone().into()),
            ("USER", self.name.clone().into()),
            ("LOGNAME", self.name.clone().into()),
        ];
        let own = own.map(|(name, value)| (name.into(), value));
        std::env::vars_os().filter(is_harmless).chain(own)
    }

    pub(super) fn look_up(
        user: Option<&str>,
        group: Option<&str>,
    ) -> Result<Option<UserAccount>, String> {
        if user.is_none() && group.is_none() {
            return Ok(None);
        }
        let user = find_user(user.unwrap_or(&geteuid().to_string()))?;
        let gid = group.map_or(Ok(user.gid), find_group)?;
        if !geteuid().is_root() {
            let is_own = user.uid == geteuid() && (group.is_none() || gid == getegid());
            return is_own
                .then_some(None)
                .ok_or_else(|| "another user or group needs zso to run as root".to_owned());
        }
        let groups = CString::new(&*user.name)
            .ok()
            .and_then(|name| getgrouplist(&name, gid).ok());
        let groups = groups
            .ok_or_else(|| format!("cannot list the groups of user {}", quoted(&user.name)))?;
        Ok(Some(UserAccount {
            uid: user.uid,
            gid,
            groups,
            name: user.name,
            home: user.dir,
            shell: user.shell,
        }))
    }
}

fn find_user(name: &str) -> Result<User, String> {
    let found = name.parse().map_or_else(
        |_| User::from_name(name),
        |uid| User::from_uid(Uid::from_raw(uid)),
    );
    found
        .ok()
        .flatten()
        .ok_or_else(|| format!("there is no user {}", quoted(name)))
}

fn find_group(name: &str) -> Result<Gid, String> {
    let by_name = || Some(Group::from_name(name).ok()??.gid);
    // The highest number means "unchanged" to the kernel.
    let by_number = name
        .parse()
        .ok()
        .filter(|&gid| gid != u32::MAX)
        .map(Gid::from_raw);
    by_number
        .or_else(by_name)
        .ok_or_else(|| format!("there is no group {}", quoted(name)))
}
