//! Variants of one test that run at the same time, because each spends its time waiting.

use std::thread;

/// Checks each variant on a thread that has its name, and fails with the names of all that failed.
#[track_caller]
pub fn in_parallel<T: Sync>(variants: &[(&str, T)], check: impl Fn(&T) + Sync) {
    let failed: Vec<_> = thread::scope(|scope| {
        let mut threads = Vec::new();
        for (name, variant) in variants {
            let builder = thread::Builder::new().name((*name).to_owned());
            let thread = builder.spawn_scoped(scope, || check(variant));
            threads.push((name, thread.unwrap()));
        }
        (threads.into_iter())
            .filter_map(|(name, thread)| thread.join().is_err().then_some(name))
            .collect()
    });
    assert!(failed.is_empty(), "these variants failed: {failed:?}");
}
