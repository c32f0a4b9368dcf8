//! Ports that stay free until a test uses them.
//!
//! They lie outside the range that the kernel gives to clients, and each is locked against other
//! tests, of any process and user, by a name in the abstract socket namespace.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, process};

use socket2::{Domain, Socket, Type};

pub struct Port {
    pub number: u16,
    _lock: UnixDatagram,
}

impl Port {
    pub fn reserve() -> Port {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap();
        let ephemeral: Vec<u16> = range.split_whitespace().flat_map(str::parse).collect();
        let candidates: Vec<u16> = (20_000..=u16::MAX)
            .filter(|port| !(ephemeral[0]..=ephemeral[1]).contains(port))
            .collect();
        let offset = process::id() as usize * 211;
        (0..candidates.len())
            .map(|_| offset + NEXT.fetch_add(1, Ordering::Relaxed))
            .find_map(|index| Port::lock(candidates[index % candidates.len()]))
            .expect("no free port outside ip_local_port_range")
    }

    /// For a file whose ports the test cannot choose.
    #[track_caller]
    pub fn reserve_exactly(number: u16) -> Port {
        super::wait_for(&format!("port {number} to be free"), || Port::lock(number))
    }

    fn lock(number: u16) -> Option<Port> {
        let name = net::SocketAddr::from_abstract_name(format!("zso-test-port-{number}")).unwrap();
        let _lock = UnixDatagram::bind_addr(&name).ok()?;
        let everywhere: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let taken = everywhere.into_iter().any(|ip| in_use((ip, number).into()));
        (!taken).then_some(Port { number, _lock })
    }
}

/// Binds but does not listen, so that a copy in another test's fork is in nobody's way.
fn in_use(address: SocketAddr) -> bool {
    Socket::new(Domain::for_address(address), Type::STREAM, None)
        .and_then(|socket| {
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())
        })
        .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}
