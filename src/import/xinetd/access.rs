//! `only_from` and `no_access`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::attributes::MergedAttributes;
use super::syntax::Operator;
use crate::config::{Diagnostic, Error, localhost, quoted};
use crate::import::ip_set::{IpSet, leading_octets};
use crate::import::service::Collector;

/// Where both lists match, xinetd's manual lets the closer match win and its code the earlier
/// one. Refusing opens nothing under either reading.
pub fn admitted(
    attrs: &MergedAttributes,
    ip: IpAddr,
    collector: &mut Collector,
) -> Result<IpSet, Error> {
    // An IPv6 range such as ::/0 matches IPv4 clients too, but only on an IPv6 socket.
    let applies = |net: &IpNet| ip.is_ipv6() || net.addr().is_ipv4();
    let denied = IpSet::of(
        list(attrs, "no_access")?
            .into_iter()
            .flatten()
            .filter(applies),
    );
    let Some(mut allowed) = list(attrs, "only_from")? else {
        return Ok(denied.complement());
    };
    allowed.retain(applies);
    for net in allowed.iter().filter(|&&net| denied.covers(net)) {
        let change = format!("{net} is refused: it is in only_from, but no_access covers it");
        collector.warn(attrs.place, change);
    }
    Ok(IpSet::of(allowed).difference(&denied))
}

/// In the defaults every line adds. In a service, "=" starts afresh.
fn list(attrs: &MergedAttributes, name: &str) -> Result<Option<BTreeSet<IpNet>>, Error> {
    let defaults = attrs.defaults.lines(name).iter().map(|line| (line, true));
    let own = attrs.own.lines(name).iter().map(|line| (line, false));
    let mut list: Option<BTreeSet<IpNet>> = None;
    for (line, is_default) in defaults.chain(own) {
        let list = list.get_or_insert_default();
        if line.operator == Operator::Set && !is_default {
            list.clear();
        }
        for word in &line.values {
            let nets = networks(word).ok_or_else(|| line.place.locate(not_numeric(name, word)))?;
            for net in nets {
                match line.operator {
                    Operator::Set | Operator::Add => list.insert(net),
                    Operator::Remove => list.remove(&net),
                };
            }
        }
    }
    Ok(list)
}

fn not_numeric(name: &str, word: &str) -> Diagnostic {
    Diagnostic::new(format!(
        "{} in {name} is not a numeric address or range",
        quoted(word)
    ))
    .hint("allowFrom does not look up clients' names; write a range, such as 192.168.1.0/24")
}

fn networks(word: &str) -> Option<Vec<IpNet>> {
    if word.eq_ignore_ascii_case("localhost") {
        return Some(localhost().to_vec());
    }
    if let Some((start, choices)) = word.strip_suffix('}').and_then(|word| word.split_once('{')) {
        if !(start.is_empty() || start.ends_with('.')) {
            return None;
        }
        let net = |last| leading_octets(&format!("{start}{last}"));
        return choices.split(',').map(net).collect();
    }
    let word = word.trim_end_matches(',');
    let net = match word.parse() {
        // Zeros at the end are wildcards.
        Ok(IpAddr::V4(ip)) => {
            let wild = ip.octets().iter().rev().take_while(|&&n| n == 0).count();
            IpNet::new(ip.into(), 32 - 8 * wild as u8).ok()?
        }
        Ok(ip) => ip.into(),
        Err(_) => word.parse::<IpNet>().ok()?.trunc(),
    };
    Some(vec![net])
}
