//! Which apps stop first when the sockets stay open for the next zso.
//!
//! A stopped app's clients then wait for that zso. If one of them were another app in the middle
//! of a request, each would wait for the other. So an app that is known to use others stops while
//! these still serve and wake as usual.

use std::collections::BTreeSet;

/// The next apps to stop, of those that are `left`. In each pair the first app uses the second:
/// `declared` by the file, whether it is awake or not, and `connected` at this moment.
pub fn first_to_stop<Id: Copy + Ord>(
    left: &BTreeSet<Id>,
    declared: &[(Id, Id)],
    connected: &[(Id, Id)],
) -> BTreeSet<Id> {
    let is_left = |(from, to): &&(Id, Id)| from != to && left.contains(from) && left.contains(to);
    let all = declared.iter().chain(connected).filter(is_left);
    let used: BTreeSet<Id> = all.map(|&(_, to)| to).collect();
    let users = declared.iter().filter(is_left).map(|&(from, _)| from);
    let first: BTreeSet<Id> = users.filter(|app| !used.contains(app)).collect();
    if first.is_empty() {
        left.clone()
    } else {
        first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_web_server_stops_before_its_sites_and_these_before_their_database() {
        let declared = [("proxy", "wiki"), ("proxy", "blog"), ("wiki", "db")];
        let mut left = BTreeSet::from(["proxy", "wiki", "blog", "db"]);
        for expected in [&["proxy"][..], &["wiki"], &["blog", "db"]] {
            let first = first_to_stop(&left, &declared, &[]);
            assert!(first.iter().eq(expected), "{first:?}");
            left = &left - &first;
        }
    }

    #[test]
    fn apps_stop_together_if_none_can_go_first() {
        let left = BTreeSet::from([0, 1, 2]);
        assert_eq!(first_to_stop(&left, &[], &[(0, 1)]), left);
        assert_eq!(first_to_stop(&left, &[(0, 1), (1, 0)], &[]), left);
        assert_eq!(first_to_stop(&left, &[(0, 1)], &[(2, 0)]), left);
    }
}
