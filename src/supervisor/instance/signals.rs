//! Which of an instance's processes get the stop signal, and when.
//!
//! A parent that passes the signal on gets the chance to: a worker that had it from zso as well
//! could be killed by the second as it exits.

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::process::Tree;

/// Exists from the first signal on.
pub struct StopSignals {
    signalled: Tree,
    /// The processes that it had at the first signal, and that did not get it then.
    passed_over: Tree,
    /// It had workers that were still booting then. Those can miss a signal.
    was_booting: bool,
    has_repeated: bool,
}

impl StopSignals {
    /// Signals `first`, and resumes the whole tree.
    pub fn begin(first: Tree, tree: &Tree, signal: Signal) -> StopSignals {
        let was_booting = !tree.booting().is_empty();
        first.ask(signal);
        tree.resume();
        StopSignals {
            passed_over: tree.without(&first),
            signalled: first,
            was_booting,
            has_repeated: false,
        }
    }

    /// For when a parent has ended. A process that was started after the first signal is most
    /// likely cleaning up, and is left to its parent unless it is among the `orphans`.
    pub fn signal_the_rest(&mut self, tree: &Tree, orphans: &Tree, signal: Signal) {
        let spared = tree.without(&self.passed_over).without(orphans);
        self.send(tree.without(&self.signalled).without(&spared), signal);
        tree.resume();
    }

    /// Signals the processes that have not ended on their parent's word, and booting workers
    /// each time.
    pub fn repeat(&mut self, tree: &Tree, signal: Signal) {
        let left = tree.among(&self.passed_over).without(&self.signalled);
        // One that is running may be exiting already, and is left until the next time.
        let mut due = match std::mem::replace(&mut self.has_repeated, true) {
            true => left,
            false => left.sleeping(),
        };
        if self.was_booting {
            due.extend(tree.booting().sleeping().without(&due));
        }
        self.send(due, signal);
    }

    fn send(&mut self, processes: Tree, signal: Signal) {
        processes.ask(signal);
        self.signalled.extend(processes);
    }

    pub fn has_seen(&self, pid: Pid) -> bool {
        self.signalled.contains(pid) || self.passed_over.contains(pid)
    }
}
