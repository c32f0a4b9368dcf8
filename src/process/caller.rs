//! Reads the arguments of a system call that an app is waiting in.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use super::inspect;
use crate::config::Address;
use crate::sys::process::copy_descriptor;
use crate::sys::seccomp::{Call, Calls};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SocketName {
    Inet(SocketAddr),
    /// As the caller gave it, so it may be relative.
    Unix(PathBuf),
}

/// The thread that makes the call.
#[derive(Clone, Copy)]
pub struct Caller(pub Pid);

impl Caller {
    /// Up to `length` bytes of its memory. Fails only if zso may not look at all: a bad
    /// pointer gives no bytes, and is the kernel's to refuse.
    fn read(self, pointer: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let (base, len) = (pointer as usize, length);
        let ours = &mut [IoSliceMut::new(&mut bytes)];
        let read = match process_vm_readv(self.0, ours, &[RemoteIoVec { base, len }]) {
            Ok(read) => read,
            Err(Errno::EFAULT) => 0,
            // Some containers refuse that call.
            Err(_) => File::open(format!("/proc/{}/mem", self.0))?
                .read_at(&mut bytes, pointer)
                .unwrap_or(0),
        };
        bytes.truncate(read);
        Ok(bytes)
    }

    /// A copy of its descriptor. Containers and Yama may refuse that.
    pub fn descriptor(self, fd: RawFd) -> io::Result<OwnedFd> {
        // Only a process's first thread has a pidfd.
        copy_descriptor(self.0, fd).or_else(|error| {
            let process = inspect::status_number(self.0, "Tgid:").ok_or(error)?;
            copy_descriptor(Pid::from_raw(process as i32), fd)
        })
    }

    pub fn socket_name(self, pointer: u64, length: u64) -> io::Result<Option<SocketName>> {
        let length = (length as libc::socklen_t as usize).min(size_of::<libc::sockaddr_storage>());
        Ok(parse_socket_name(&self.read(pointer, length)?))
    }

    pub fn path(self, pointer: u64) -> Option<PathBuf> {
        let bytes = self.read(pointer, libc::PATH_MAX as usize).ok()?;
        Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()).into())
    }

    /// The path by which zso reaches what `given` means, seen from the caller's descriptor `dir`.
    pub fn resolve(self, dir: RawFd, given: &Path) -> PathBuf {
        let base = match dir {
            _ if given.is_absolute() => format!("/proc/{}/root", self.0),
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.0),
            dir => format!("/proc/{}/fd/{dir}", self.0),
        };
        Path::new(&base).join(given.strip_prefix("/").unwrap_or(given))
    }

    /// Whether `given`, seen from the caller's descriptor `dir`, is the same folder entry as
    /// `ours`.
    pub fn means(self, dir: RawFd, given: &Path, ours: &Path) -> bool {
        let folder = |path: &Path| {
            let folder = fs::metadata(path.parent()?).ok()?;
            Some((folder.dev(), folder.ino()))
        };
        given.file_name() == ours.file_name()
            && folder(ours).is_some_and(|ours| folder(&self.resolve(dir, given)) == Some(ours))
    }
}

/// The next call that waits, with its real arguments.
pub fn next_call(calls: &Calls) -> Option<Call> {
    let mut call = calls.next()?;
    if let Some(pointer) = call.packed_args {
        let bytes = Caller(call.thread).read(pointer, 12).unwrap_or_default();
        let mut words = bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes);
        call.args = [(); 3].map(|()| words.next().unwrap_or(u32::MAX).into());
    }
    Some(call)
}

/// Which of `addresses` a `connect` would reach.
pub fn connect_target<'a>(
    call: &Call,
    mut addresses: impl Iterator<Item = &'a Address>,
) -> Option<usize> {
    let caller = Caller(call.thread);
    let name = caller.socket_name(call.args[1], call.args[2]).ok()??;
    let protocol = || inspect::socket_protocol(call.thread, call.args[0] as RawFd);
    addresses.position(|own| match (&name, own) {
        (&SocketName::Inet(asked), &Address::Tcp(own)) => {
            reaches(asked, own) && protocol() == Some(inspect::Protocol::Tcp)
        }
        (SocketName::Unix(asked), Address::Unix(own)) => caller.means(libc::AT_FDCWD, asked, own),
        (SocketName::Inet(_) | SocketName::Unix(_), _) => false,
    })
}

fn reaches(asked: SocketAddr, own: SocketAddr) -> bool {
    let ip = match asked.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    let is_covered = own.ip().is_unspecified() && (own.is_ipv6() || ip.is_ipv4());
    // Only an address of this machine can be bound.
    let is_here = || std::net::UdpSocket::bind((ip, 0)).is_ok();
    asked.port() == own.port() && (ip == own.ip() || is_covered && is_here())
}

fn parse_socket_name(bytes: &[u8]) -> Option<SocketName> {
    let (family, rest) = bytes.split_first_chunk()?;
    let inet = |ip| {
        Some(SocketName::Inet(SocketAddr::new(
            ip,
            u16::from_be_bytes(*rest.first_chunk()?),
        )))
    };
    match libc::sa_family_t::from_ne_bytes(*family).into() {
        libc::AF_INET => inet(Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => inet(Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?).into()),
        libc::AF_UNIX => {
            // A name that starts with a NUL is abstract, and no path.
            let path = rest
                .split(|&byte| byte == 0)
                .next()
                .filter(|path| !path.is_empty())?;
            Some(SocketName::Unix(OsStr::from_bytes(path).into()))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use socket2::SockAddr;

    use super::*;

    /// Reads it out of this process, as out of an app.
    fn read(address: &SockAddr, length: u32) -> Option<SocketName> {
        let pointer = address.as_ptr().expose_provenance() as u64;
        Caller(Pid::this())
            .socket_name(pointer, length.into())
            .unwrap()
    }

    proptest! {
        #[test]
        fn an_address_is_read_rightly_or_if_cut_short_not_at_all(inet: SocketAddr, length in 0..200_u32) {
            let address = SockAddr::from(inet);
            let name = SocketName::Inet(SocketAddr::new(inet.ip(), inet.port()));
            let needed = if inet.is_ipv4() { 8 } else { 24 };
            prop_assert_eq!(read(&address, length), (length >= needed).then_some(name));
        }

        #[test]
        fn a_path_is_read_with_or_without_its_nul(path in vec(1..=u8::MAX, 1..108), more in 0..9_u32) {
            let path = Path::new(OsStr::from_bytes(&path));
            let address = SockAddr::unix(path).unwrap();
            prop_assert_eq!(read(&address, address.len() - 1 + more), Some(SocketName::Unix(path.into())));
        }

        #[test]
        fn another_family_or_an_abstract_name_is_nothing_of_zsos(family in 0..48_u16, rest in vec(any::<u8>(), 0..126)) {
            let name = parse_socket_name(&[&family.to_ne_bytes()[..], &[0], &rest].concat());
            prop_assert!(name.is_none() || [libc::AF_INET, libc::AF_INET6].contains(&family.into()));
        }
    }
}
