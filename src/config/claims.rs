//! Finds two `listen` entries that the kernel would not let listen together, in constant
//! time for each entry.

use std::collections::HashMap;
use std::net::SocketAddr;

use smallvec::{SmallVec, smallvec};

use super::app::{Address, Name};
use super::error::Fault;

/// What an entry takes, or needs to be free.
#[derive(PartialEq, Eq, Hash)]
enum Slot {
    Exact(Address),
    /// The port, on any address.
    Port(Protocol, u16),
    /// The port, on any IPv4 address.
    PortV4(Protocol, u16),
}

type Slots = SmallVec<[Slot; 3]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Protocol {
    Tcp,
    Udp,
}

#[derive(Default)]
pub(super) struct Claims {
    holders: HashMap<Slot, usize>,
    claims: Vec<(Name, Address)>,
}

impl Claims {
    /// The app, and the address of it, that is in the way of `address`.
    pub fn holder(&self, address: &Address) -> Option<&(Name, Address)> {
        let (needs, _) = Claims::slots(address);
        let &holder = needs.iter().find_map(|slot| self.holders.get(slot))?;
        Some(&self.claims[holder])
    }

    /// What an address needs to be free, and what it takes.
    fn slots(address: &Address) -> (Slots, Slots) {
        let exact = || Slot::Exact(address.clone());
        match address {
            Address::Unix(_) => (smallvec![exact()], smallvec![exact()]),
            Address::Tcp(inet) | Address::Udp(inet) if inet.port() == 0 => Default::default(),
            Address::Tcp(inet) | Address::Udp(inet) => {
                let port = inet.port();
                let (protocol, at): (_, fn(_) -> _) = match address.is_udp() {
                    true => (Protocol::Udp, Address::Udp),
                    false => (Protocol::Tcp, Address::Tcp),
                };
                let all_v4 = Slot::Exact(at(SocketAddr::from(([0u8; 4], port))));
                let all = Slot::Exact(at(SocketAddr::from(([0u8; 16], port))));
                let needs = match (inet.is_ipv4(), inet.ip().is_unspecified()) {
                    (true, true) => smallvec![Slot::PortV4(protocol, port), all],
                    (true, false) => smallvec![exact(), all_v4, all],
                    (false, true) => smallvec![Slot::Port(protocol, port)],
                    (false, false) => smallvec![exact(), all],
                };
                let mut takes: Slots = smallvec![exact(), Slot::Port(protocol, port)];
                takes.extend(inet.is_ipv4().then_some(Slot::PortV4(protocol, port)));
                (needs, takes)
            }
        }
    }

    pub fn add(&mut self, app: &Name, address: &Address) -> Result<(), Fault> {
        if let Some((other_app, other)) = self.holder(address) {
            return Err(clash(app, address, other_app, other));
        }
        let (_, takes) = Claims::slots(address);
        self.holders
            .extend(takes.into_iter().map(|slot| (slot, self.claims.len())));
        self.claims.push((app.clone(), address.clone()));
        Ok(())
    }
}

fn clash(app: &str, address: &Address, other_app: &str, other: &Address) -> Fault {
    let overlap = "0.0.0.0 covers every IPv4 address, and [::] every address of both families";
    match (app == other_app, address == other) {
        (true, true) => Fault::new(format!("app \"{app}\" lists {address} twice")),
        (false, true) => Fault::new(format!(
            "apps \"{other_app}\" and \"{app}\" both listen on {address}"
        )),
        (true, false) => {
            Fault::new(format!("{address} overlaps {other} in app \"{app}\"")).hint(overlap)
        }
        (false, false) => Fault::new(format!(
            "{address} of app \"{app}\" overlaps {other} of app \"{other_app}\""
        ))
        .hint(overlap),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_clash_where_they_overlap_in_either_order() {
        for (a, b, clashes) in [
            ("127.0.0.1:80", "127.0.0.1:80", true),
            ("127.0.0.1:80", "0.0.0.0:80", true),
            ("127.0.0.1:80", "[::]:80", true),
            ("0.0.0.0:80", "[::]:80", true),
            ("[::1]:80", "[::]:80", true),
            ("[::]:80", "[::]:80", true),
            ("127.0.0.1:80", "127.0.0.2:80", false),
            ("127.0.0.1:80", "[::1]:80", false),
            ("0.0.0.0:80", "[::1]:80", false),
            ("[::]:80", "[::]:81", false),
            ("127.0.0.1:0", "127.0.0.1:0", false),
        ] {
            for (first, second) in [(a, b), (b, a)] {
                let mut claims = Claims::default();
                let mut add =
                    |text: &str| claims.add(&"web".into(), &Address::Tcp(text.parse().unwrap()));
                add(first).unwrap();
                assert_eq!(add(second).is_err(), clashes, "{first} then {second}");
            }
        }
    }
}
