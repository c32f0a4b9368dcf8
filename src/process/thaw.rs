//! Resumes a tree that has stood still for long, each parent only after its children have run.
//!
//! The clock has gone on meanwhile. A master that ran first would find its workers' heartbeats
//! too old, and kill the very worker that is taking the first client.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

use super::inspect;
use super::tree::Tree;

/// A process that does not go back to waiting has run once it has had this much of a CPU.
const ENOUGH_CPU: Duration = Duration::from_millis(5);
/// The parent may be the one that serves.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub struct Thaw {
    began: Instant,
    /// Those that have yet to run, children before their parents.
    members: Vec<Member>,
}

struct Member {
    pid: Pid,
    parent: Option<Pid>,
    /// Its CPU time when it was resumed.
    resumed_at: Option<Duration>,
}

fn cpu_time(pid: Pid) -> Duration {
    (clock_getcpuclockid(pid).and_then(clock_gettime)).map_or(Duration::ZERO, Duration::from)
}

impl Thaw {
    /// `None` if that has resumed them all.
    pub fn begin(tree: Tree) -> Option<Thaw> {
        // The first has no parent in the tree.
        let member = |(index, &pid): (usize, &Pid)| Member {
            pid,
            parent: (index > 0)
                .then(|| Some(Pid::from_raw(inspect::stat(pid)?.ppid)))
                .flatten(),
            resumed_at: None,
        };
        let thaw = Thaw {
            began: Instant::now(),
            members: tree.0.iter().enumerate().rev().map(member).collect(),
        };
        thaw.advance()
    }

    /// Resumes those whose turn has come. `None` once that is all of them.
    pub fn advance(mut self) -> Option<Thaw> {
        let is_overdue = self.began.elapsed() > LONGEST_WAIT;
        self.members.retain(|member| !member.has_run());
        let parents: Vec<Pid> = self.members.iter().filter_map(|it| it.parent).collect();
        for member in self.members.iter_mut().filter(|it| it.resumed_at.is_none()) {
            if is_overdue || !parents.contains(&member.pid) {
                member.resumed_at = Some(cpu_time(member.pid));
                let _ = kill(member.pid, Signal::SIGCONT);
            }
        }
        (self.members.iter().any(|it| it.resumed_at.is_none())).then_some(self)
    }

    /// Resumes the rest at once.
    pub fn finish(self) {
        let left = self.members.iter().filter(|it| it.resumed_at.is_none());
        Tree(left.rev().map(|it| it.pid).collect()).resume();
    }
}

impl Member {
    fn has_run(&self) -> bool {
        self.resumed_at.is_some_and(|before| {
            inspect::stat(self.pid).is_none_or(|stat| !matches!(stat.state, 'R' | 'D'))
                || cpu_time(self.pid) >= before + ENOUGH_CPU
        })
    }
}
