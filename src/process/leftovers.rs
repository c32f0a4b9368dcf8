//! Ends the processes of a supervisor that was killed. They are found by the tag that they
//! bear, so no stranger is signalled, whoever has the old pids now.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};
use procfs::process::all_processes;

use super::inspect;
use super::killer::Killer;
use super::tracker::Tag;
use super::tree::Tree;

/// Time for an orderly exit. Somebody is waiting for the ports, so it is short.
const GRACE: Duration = Duration::from_secs(3);
/// A process can outlast KILL while it waits for a dead disk.
const LIMIT: Duration = Duration::from_secs(15);

/// Returns how many there were.
pub fn clear_leftovers(prefix: u32) -> usize {
    let began = Instant::now();
    let first = Tree(bearers(prefix));
    // Those that start from now on may be cleaning up after the others, and get no TERM.
    first.ask(Signal::SIGTERM);
    // zso may have been killed while it had them suspended.
    first.resume();
    let mut killer = Killer::default();
    loop {
        let left = Tree(bearers(prefix));
        if left.is_empty() || began.elapsed() > LIMIT {
            return first.0.len();
        }
        if began.elapsed() > GRACE {
            killer.kill(&left);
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
