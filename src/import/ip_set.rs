//! Sets of IP addresses, with the operations that turn allow and deny lists into `allowFrom`.
//!
//! An IPv4 address is stored as its IPv6 form in ::ffff:0:0/96, as on a dual-stack socket.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};

/// First and last address.
type Span = (u128, u128);

const IPV4: Span = (0xffff_0000_0000, 0xffff_ffff_ffff);

/// Sorted spans that neither touch nor overlap.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IpSet(Vec<Span>);

impl IpSet {
    pub fn all() -> IpSet {
        IpSet(vec![(0, u128::MAX)])
    }

    pub fn ipv4() -> IpSet {
        IpSet(vec![IPV4])
    }

    pub fn ipv6() -> IpSet {
        IpSet::ipv4().complement()
    }

    pub fn of(nets: impl IntoIterator<Item = IpNet>) -> IpSet {
        let span = |net: IpNet| (number(net.network()), number(net.broadcast()));
        IpSet::merged(nets.into_iter().map(span).collect())
    }

    pub fn union(sets: impl IntoIterator<Item = IpSet>) -> IpSet {
        IpSet::merged(sets.into_iter().flat_map(|set| set.0).collect())
    }

    fn merged(mut spans: Vec<Span>) -> IpSet {
        spans.sort();
        spans.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        IpSet(spans)
    }

    pub fn complement(&self) -> IpSet {
        let mut gaps = Vec::new();
        let mut next = Some(0);
        for &(first, last) in &self.0 {
            if let Some(start) = next.filter(|&start| start < first) {
                gaps.push((start, first - 1));
            }
            next = last.checked_add(1);
        }
        gaps.extend(next.map(|start| (start, u128::MAX)));
        IpSet(gaps)
    }

    pub fn difference(&self, other: &IpSet) -> IpSet {
        IpSet::union([self.complement(), other.clone()]).complement()
    }

    pub fn intersection(&self, other: &IpSet) -> IpSet {
        self.difference(&other.complement())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, net: IpNet) -> bool {
        let after = (self.0).partition_point(|span| span.0 <= number(net.network()));
        after > 0 && number(net.broadcast()) <= self.0[after - 1].1
    }

    /// As `allowFrom` reads them: there, no IPv6 range admits an IPv4 client.
    pub fn ranges(&self) -> Vec<IpNet> {
        let mut v6 = self.intersection(&IpSet::ipv6());
        let around = IpSet(vec![(IPV4.0 - 1, IPV4.0 - 1), (IPV4.1 + 1, IPV4.1 + 1)]);
        if around.difference(&v6).is_empty() {
            // Spelling out the hole would take 96 ranges.
            v6 = IpSet::union([v6, IpSet::ipv4()]);
        }
        let v4 = self.intersection(&IpSet::ipv4()).0.into_iter();
        let v4 = v4.flat_map(|(a, z)| Ipv4Subnets::new((a as u32).into(), (z as u32).into(), 0));
        let v6 = (v6.0.into_iter()).flat_map(|(a, z)| Ipv6Subnets::new(a.into(), z.into(), 0));
        v4.map(IpNet::V4).chain(v6.map(IpNet::V6)).collect()
    }
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
        IpAddr::V6(ip) => ip.into(),
    }
}

/// The network that one to four leading octets, such as "10.1", stand for.
pub fn leading_octets(text: &str) -> Option<IpNet> {
    let given = text.split('.').count();
    let whole = text.to_owned() + &".0".repeat(4usize.checked_sub(given)?);
    IpNet::new(whole.parse::<Ipv4Addr>().ok()?.into(), 8 * given as u8).ok()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use proptest::prelude::*;

    use super::*;

    /// Few enough addresses that ranges meet, at both ends of both families.
    fn address() -> impl Strategy<Value = IpAddr> {
        prop_oneof![
            (-8..8i32).prop_map(|n| Ipv4Addr::from(n as u32).into()),
            (-8..8i128).prop_map(|n| Ipv6Addr::from(n as u128).into()),
        ]
    }

    fn nets() -> impl Strategy<Value = Vec<IpNet>> {
        let net = (address(), prop_oneof![0..4u8, 0..=32u8]).prop_map(|(ip, bits)| {
            IpNet::new_assert(ip, IpNet::from(ip).max_prefix_len() - bits).trunc()
        });
        prop::collection::vec(net, 0..5)
    }

    proptest! {
        #[test]
        fn the_ranges_admit_who_is_allowed_and_not_denied(
            allowed in nets(), denied in nets(), client in address(),
        ) {
            let has = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&client));
            let left = IpSet::of(allowed.clone()).difference(&IpSet::of(denied.clone()));
            prop_assert_eq!(has(&left.ranges()), has(&allowed) && !has(&denied));
            prop_assert_eq!(left.covers(client.into()), has(&left.ranges()));
        }
    }

    #[test]
    fn a_whole_family_is_one_range() {
        let text = |clients: IpSet| format!("{:?}", clients.ranges());
        assert_eq!(text(IpSet::ipv6()), "[::/0]");
        assert_eq!(text(IpSet::all()), "[0.0.0.0/0, ::/0]");
    }
}
