//! Finds two addresses that the kernel would not bind together, in constant time for each.

use std::collections::HashMap;
use std::net::SocketAddr;

use crate::config::error::Diagnostic;
use crate::config::model::{Address, AppName};

/// Something that a listening socket occupies.
#[derive(PartialEq, Eq, Hash)]
enum Binding {
    Exact(Address),
    /// A port on some address. It is written with `[::]`.
    AnyIp(Address),
    /// A port on some IPv4 address. It is written with `0.0.0.0`.
    AnyIpv4(Address),
}

/// The addresses of the apps read so far.
#[derive(Default)]
pub struct AddressTable {
    /// With the index in `owners`.
    bindings: HashMap<Binding, usize>,
    owners: Vec<(AppName, Address)>,
}

impl AddressTable {
    /// The app, and its address, that `address` conflicts with.
    pub fn conflict(&self, address: &Address) -> Option<&(AppName, Address)> {
        let (must_be_free, _) = bindings(address);
        let &owner = must_be_free.iter().find_map(|one| self.bindings.get(one))?;
        Some(&self.owners[owner])
    }

    pub fn add(&mut self, app: &AppName, address: &Address) -> Result<(), Diagnostic> {
        if let Some((other_app, other)) = self.conflict(address) {
            return Err(clash(app, address, other_app, other));
        }
        for binding in bindings(address).1 {
            self.bindings.insert(binding, self.owners.len());
        }
        self.owners.push((app.clone(), address.clone()));
        Ok(())
    }
}

/// What must be free for an address, and what it occupies.
fn bindings(address: &Address) -> (Vec<Binding>, Vec<Binding>) {
    use Binding::{AnyIp, AnyIpv4, Exact};
    let exact = || Exact(address.clone());
    let (inet, with_protocol): (_, fn(_) -> _) = match address {
        Address::Unix(_) => return (vec![exact()], vec![exact()]),
        _ if address.port() == Some(0) => return Default::default(),
        Address::Tcp(inet) => (inet, Address::Tcp),
        Address::Udp(inet) => (inet, Address::Udp),
    };
    let all_v4 = || with_protocol(SocketAddr::from(([0u8; 4], inet.port())));
    let all = || with_protocol(SocketAddr::from(([0u8; 16], inet.port())));
    let must_be_free = match (inet.is_ipv4(), inet.ip().is_unspecified()) {
        (true, true) => vec![AnyIpv4(all_v4()), Exact(all())],
        (true, false) => vec![exact(), Exact(all_v4()), Exact(all())],
        (false, true) => vec![AnyIp(all())],
        (false, false) => vec![exact(), Exact(all())],
    };
    let mut occupied = vec![exact(), AnyIp(all())];
    occupied.extend(inet.is_ipv4().then(|| AnyIpv4(all_v4())));
    (must_be_free, occupied)
}

fn clash(app: &str, address: &Address, other_app: &str, other: &Address) -> Diagnostic {
    let overlap = "0.0.0.0 covers every IPv4 address, and [::] every address of both families";
    match (app == other_app, address == other) {
        (true, true) => Diagnostic::new(format!("app \"{app}\" lists {address} twice")),
        (false, true) => Diagnostic::new(format!(
            "apps \"{other_app}\" and \"{app}\" both listen on {address}"
        )),
        (true, false) => {
            Diagnostic::new(format!("{address} overlaps {other} in app \"{app}\"")).hint(overlap)
        }
        (false, false) => Diagnostic::new(format!(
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
                let mut addresses = AddressTable::default();
                let mut add =
                    |text: &str| addresses.add(&"web".into(), &Address::Tcp(text.parse().unwrap()));
                add(first).unwrap();
                assert_eq!(add(second).is_err(), clashes, "{first} then {second}");
            }
        }
    }
}
