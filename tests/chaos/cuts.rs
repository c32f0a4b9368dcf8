//! The long connections that may end without a kill, and who has to own up to each.
//!
//! | Ended                                               | Must be                               |
//! |-----------------------------------------------------|---------------------------------------|
//! | At an abrupt server's signal, after its time was up | in zso's count of cut connections     |
//! | Between two requests, by a graceful server          | in that server's journal, as idle     |

use std::fmt;
use std::io::ErrorKind;
use std::time::Duration;

use crate::clients::Loss;
use crate::rig::Project;
use crate::traffic::{Kind, Visit};

pub struct Cuts {
    drain_timeout: Duration,
    /// For each app, the connections that its clients found cut, and zso's count.
    apps: Vec<(Vec<Visit>, u64)>,
    closed_as_idle: u64,
}

impl Cuts {
    pub fn new(apps: usize, drain_timeout: Duration) -> Cuts {
        Cuts {
            drain_timeout,
            apps: vec![(Vec::new(), 0); apps],
            closed_as_idle: 0,
        }
    }

    /// False if the loss is of neither kind.
    pub fn admit(&mut self, Loss { visit, error }: &Loss, project: &Project) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if ![BrokenPipe, ConnectionReset, UnexpectedEof].contains(&error.kind()) {
            return false;
        }
        if visit.kind == Kind::Pool && visit.graceful == Some(true) {
            self.closed_as_idle += 1;
            return !(project.events(&format!("closed idle /{}", visit.ticket))).is_empty();
        }
        let may_be_cut = visit.may_be_cut(self.drain_timeout);
        if may_be_cut {
            self.apps[visit.app].0.push(visit.clone());
        }
        may_be_cut
    }

    pub fn add_counted(&mut self, counts: &[u64]) {
        for ((_, sum), count) in self.apps.iter_mut().zip(counts) {
            *sum += count;
        }
    }

    /// zso may count more, since a client can leave between the count and the app's exit.
    pub fn uncounted(&self) -> Option<(Visit, String)> {
        let (cut, counted) = (self.apps.iter()).find(|(cut, sum)| cut.len() as u64 > *sum)?;
        let what = format!(
            "is the last of {} cut, but zso counted {counted}",
            cut.len()
        );
        Some((cut.last()?.clone(), what))
    }
}

impl fmt::Display for Cuts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cut: usize = self.apps.iter().map(|(cut, _)| cut.len()).sum();
        let counted: u64 = self.apps.iter().map(|(_, counted)| counted).sum();
        write!(
            f,
            "{cut} long connections cut, {counted} by zso's count, {} closed as idle by their app",
            self.closed_as_idle
        )
    }
}
