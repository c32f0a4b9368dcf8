//! Which super-server read the files. They differ in the IP versions that they listen on where a
//! file names none, and a file does not show whom it was written for.

use std::path::Path;

use crate::config::read_text;

const MAX_STATUS_SIZE: usize = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Daemon {
    /// Debian's openbsd-inetd since 0.20221205: `tcp` is both IP versions.
    DualStackInetd,
    /// GNU inetutils: `tcp` is IPv4, and `tcp6` is both versions.
    GnuInetd,
    /// xinetd since 2.3.15.3: a service with no address and no flag gets both versions.
    DualStackXinetd,
    /// An older one, or one that is not known. IPv4 is what all of them open.
    Other,
}

impl Daemon {
    /// By the list of Debian packages of the machine that `etc` belongs to.
    pub fn beside(etc: &Path) -> Daemon {
        let status = read_text(&etc.join("../var/lib/dpkg/status"), MAX_STATUS_SIZE);
        let status = status.unwrap_or_default();
        let mut packages = status.split("\n\n");
        packages.find_map(of_package).unwrap_or(Daemon::Other)
    }
}

fn of_package(fields: &str) -> Option<Daemon> {
    let field = |name| fields.lines().find_map(|line| line.strip_prefix(name));
    let (daemon, since): (_, &[u32]) = match field("Package: ")? {
        "openbsd-inetd" => (Daemon::DualStackInetd, &[0, 20221205]),
        "inetutils-inetd" => (Daemon::GnuInetd, &[]),
        "xinetd" => (Daemon::DualStackXinetd, &[2, 3, 15, 3]),
        _ => return None,
    };
    // Without the epoch and Debian's revision.
    let upstream = field("Version: ")?.rsplit(':').next()?.split('-').next()?;
    let version: Vec<u32> = upstream.split('.').map_while(|n| n.parse().ok()).collect();
    (field("Status: ")?.ends_with(" installed") && *version >= *since).then_some(daemon)
}
