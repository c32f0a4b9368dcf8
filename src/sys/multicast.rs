//! Takes a UDP socket out of its multicast groups. No call lists them, so each group of the
//! machine is tried.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::BorrowedFd;

use socket2::{InterfaceIndexOrAddress::Index, SockRef};

/// `to`, if any, joins the groups that `from` leaves.
pub fn move_memberships(from: BorrowedFd<'_>, to: Option<BorrowedFd<'_>>) {
    let (from, to) = (SockRef::from(&from), to.as_ref().map(SockRef::from));
    let table = |name| fs::read_to_string(name).unwrap_or_default();
    let mut interface = 0;
    // An interface's line begins with its index, and those of its groups with a tab.
    for line in table("/proc/net/igmp").lines().skip(1) {
        let word = line.split_whitespace().next().unwrap_or_default();
        if !line.starts_with('\t') {
            interface = word.parse().unwrap_or(0);
        } else if let Ok(group) = u32::from_str_radix(word, 16) {
            let group = Ipv4Addr::from(group.to_ne_bytes());
            if let (Ok(()), Some(to)) = (from.leave_multicast_v4_n(&group, &Index(interface)), &to)
            {
                let _ = to.join_multicast_v4_n(&group, &Index(interface));
            }
        }
    }
    for line in table("/proc/net/igmp6").lines() {
        let mut words = line.split_whitespace();
        let interface = words.next().and_then(|word| word.parse().ok());
        let group = words
            .nth(1)
            .and_then(|word| u128::from_str_radix(word, 16).ok());
        if let (Some(interface), Some(group)) = (interface, group.map(Ipv6Addr::from))
            && let (Ok(()), Some(to)) = (from.leave_multicast_v6(&group, interface), &to)
        {
            let _ = to.join_multicast_v6(&group, interface);
        }
    }
}
