//! Ends the processes of a supervisor that was killed. They are found by the tag that they
//! bear, so no stranger is signalled, whoever has the old pids now.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use procfs::process::all_processes;

use super::inspect;
use super::tracker::Tag;

/// Time for an orderly exit. Somebody is waiting for the ports, so it is short.
const GRACE: Duration = Duration::from_secs(3);
/// A process can outlast KILL while it waits for a dead disk.
const LIMIT: Duration = Duration::from_secs(10);

/// Returns how many there were.
pub fn clear_leftovers(prefix: u32) -> usize {
    let began = Instant::now();
    let mut signalled = HashSet::new();
    loop {
        let left = bearers(prefix);
        if left.is_empty() || began.elapsed() > LIMIT {
            return signalled.len();
        }
        for pid in left {
            if signalled.insert(pid) {
                // zso may have been killed while it had them suspended.
                let _ = kill(pid, Signal::SIGTERM).and(kill(pid, Signal::SIGCONT));
            } else if began.elapsed() > GRACE {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
        sleep(Duration::from_millis(10));
    }
}

fn bearers(prefix: u32) -> Vec<Pid> {
    let processes = all_processes().into_iter().flatten().flatten();
    processes
        .map(|process| Pid::from_raw(process.pid))
        .filter(|&pid| pid != getpid() && Tag::of(pid).is_some_and(|tag| tag.prefix() == prefix))
        .filter(|&pid| {
            inspect::stat(pid).is_some_and(|stat| stat.state != 'Z' || stat.num_threads > 1)
        })
        .filter(|&pid| kill(pid, None).is_ok())
        .collect()
}
