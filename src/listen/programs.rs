//! The two classic BPF programs on a TCP or UDP address: which lane a new client reaches, and
//! who may reach it at all. Both can make an exception for one connection of zso's own.

use std::net::SocketAddr;

use ipnet::IpNet;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD,
    BPF_MOD, BPF_RET, BPF_W, SKF_AD_IFINDEX, SKF_AD_OFF, SKF_AD_RANDOM, SKF_NET_OFF, sock_filter,
};

use crate::protocol::Share;
use crate::sys::socket::instruction;

const KEEP: u32 = u32::MAX;
const DROP: u32 = 0;
const LOOPBACK_INDEX: u32 = 1;

/// That a field of the packet, masked, has a value.
struct FieldTest {
    size: u32,
    offset: i32,
    mask: u32,
    value: u32,
}

fn test(size: u32, offset: i32, value: u32) -> FieldTest {
    FieldTest {
        size,
        offset,
        mask: u32::MAX,
        value,
    }
}

fn give(result: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, result)
}

/// Runs `then` if every test holds, and else skips it.
fn rule(tests: &[FieldTest], then: sock_filter) -> Vec<sock_filter> {
    let mut code = vec![then];
    for test in tests.iter().rev() {
        let check = sock_filter {
            jf: code.len() as u8,
            ..instruction(BPF_JMP | BPF_JEQ | BPF_K, test.value & test.mask)
        };
        let mask =
            (test.mask != u32::MAX).then(|| instruction(BPF_ALU | BPF_AND | BPF_K, test.mask));
        let load = instruction(BPF_LD | test.size | BPF_ABS, test.offset as u32);
        code.splice(0..0, [load].into_iter().chain(mask).chain([check]));
    }
    code
}

fn version(is_ipv4: bool) -> FieldTest {
    FieldTest {
        mask: 0xf0,
        ..test(BPF_B, SKF_NET_OFF, if is_ipv4 { 0x40 } else { 0x60 })
    }
}

/// The packets of zso's own connection from `source`. They have no IP options.
fn own(source: SocketAddr) -> [FieldTest; 3] {
    let is_ipv4 = source.ip().to_canonical().is_ipv4();
    [
        test(BPF_W, SKF_AD_OFF + SKF_AD_IFINDEX, LOOPBACK_INDEX),
        version(is_ipv4),
        test(
            BPF_H,
            SKF_NET_OFF + if is_ipv4 { 20 } else { 40 },
            source.port().into(),
        ),
    ]
}

fn from_network(network: &IpNet) -> Vec<FieldTest> {
    let (offset, words) = match network {
        IpNet::V4(network) => (
            12,
            vec![(network.addr().to_bits(), network.netmask().to_bits())],
        ),
        IpNet::V6(network) => {
            let word = |shift: u32| {
                (
                    (network.addr().to_bits() >> shift) as u32,
                    (network.netmask().to_bits() >> shift) as u32,
                )
            };
            (8, [96, 64, 32, 0].map(word).to_vec())
        }
    };
    let words = (0..).zip(words).filter(|&(_, (_, mask))| mask != 0);
    let tests = words.map(|(index, (value, mask))| FieldTest {
        mask,
        ..test(BPF_W, SKF_NET_OFF + offset + 4 * index, value)
    });
    [version(matches!(network, IpNet::V4(_)))]
        .into_iter()
        .chain(tests)
        .collect()
}

/// Where a group sends its new clients, by the members' numbers.
pub struct Routes<'a> {
    pub front: u32,
    /// Of the clients, those that go to the other lane.
    pub share: Share,
    /// Who may reach a lane. All others go to `THIRD`.
    pub allowed: Option<&'a [IpNet]>,
    pub exception: Option<(SocketAddr, u32)>,
}

/// The member that joins a group after both its lanes: a trap, or a socket set aside.
pub const THIRD: u32 = 2;

pub fn steering(routes: Routes<'_>) -> Vec<sock_filter> {
    let Routes {
        front,
        share,
        allowed,
        exception,
    } = routes;
    let mut code = exception.map_or(Vec::new(), |(source, member)| {
        rule(&own(source), give(member))
    });
    if let Some(allowed) = allowed {
        let mut checks = vec![give(THIRD)];
        for network in allowed {
            let skip_the_rest = instruction(BPF_JMP | BPF_JA, checks.len() as u32);
            checks.splice(0..0, rule(&from_network(network), skip_the_rest));
        }
        code.extend(checks);
    }
    if share != Share::NONE {
        code.extend([
            instruction(
                BPF_LD | BPF_W | BPF_ABS,
                (SKF_AD_OFF + SKF_AD_RANDOM) as u32,
            ),
            instruction(BPF_ALU | BPF_MOD | BPF_K, Share::ALL.permille()),
            sock_filter {
                jt: 1,
                ..instruction(BPF_JMP | BPF_JGE | BPF_K, share.permille())
            },
            give(1 - front),
        ]);
    }
    code.push(give(front));
    code
}

/// Drops the packets of all but `allowed` and `exception`.
pub fn filter(allowed: Option<&[IpNet]>, exception: Option<SocketAddr>) -> Vec<sock_filter> {
    let mut code = exception.map_or(Vec::new(), |source| rule(&own(source), give(KEEP)));
    code.extend(
        allowed
            .into_iter()
            .flatten()
            .flat_map(|network| rule(&from_network(network), give(KEEP))),
    );
    code.push(give(if allowed.is_some() { DROP } else { KEEP }));
    code
}
