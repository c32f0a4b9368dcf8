//! Every process that zso has started, sorted into trees.
//!
//! zso is a subreaper, so a process whose parent ends becomes zso's child. To tell whose it
//! is, each tree carries a tag in `RLIMIT_LOCKS`, which is inherited and which the kernel
//! does not enforce. A tree is the children of zso that bear its tag, and their descendants.
//! Where a seccomp filter can be had, it keeps the limit from being reset.

use std::collections::HashMap;
use std::fmt;
use std::io;
use std::iter::successors;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use anyhow::{Context, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::inspect;
use super::launch::Launch;
use super::tree::Tree;
use crate::sys::process::reap;
use crate::sys::spawn::{Child, SeccompFd, Spawner, Step};

/// The upper half is the supervisor's random prefix, the lower half counts its trees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tag(u64);

impl From<Tag> for u64 {
    fn from(tag: Tag) -> u64 {
        tag.0
    }
}

/// The process has ended.
pub struct Gone;

impl Tag {
    pub(super) fn of(pid: Pid) -> Option<Tag> {
        inspect::locks_limit(pid).map(Tag)
    }

    /// The count wraps after a few weeks of a process for each connection, while a server from
    /// the first round may still run.
    fn next(self, is_taken: impl Fn(&Tag) -> bool) -> Tag {
        let serials = (1..=u32::MAX).map(|step| (self.0 as u32).wrapping_add(step));
        let mut tags =
            serials.map(|serial| Tag(u64::from(self.prefix()) << 32 | u64::from(serial)));
        tags.find(|tag| !is_taken(tag))
            .expect("there are fewer processes than tags")
    }

    pub(super) fn prefix(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// How a process ended.
#[derive(Debug)]
pub enum Exit {
    Ran(ExitStatus),
    NeverRan(String),
}

impl Exit {
    /// Whether it died of a fault. A client that hangs up or misbehaves brings about other ends.
    pub fn is_crash(&self) -> bool {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        let is_fault =
            |signal| [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP].contains(&signal);
        matches!(self, Exit::Ran(status) if status.signal().is_some_and(is_fault))
    }

    /// Whether it is how a shell ends that could not run its command.
    pub fn is_shell_failure(&self) -> bool {
        matches!(self, Exit::Ran(status) if matches!(status.code(), Some(126 | 127)))
    }

    pub fn is_success(&self) -> bool {
        matches!(self, Exit::Ran(status) if status.success())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Exit::NeverRan(cause) => f.write_str(cause),
            Exit::Ran(status) => match (status.code(), status.signal().unwrap_or(0)) {
                (Some(code), _) => write!(f, "exited with status {code}"),
                (None, number) => match Signal::try_from(number) {
                    Ok(signal) => write!(f, "was killed by {signal}"),
                    Err(_) => write!(f, "was killed by signal {number}"),
                },
            },
        }
    }
}

/// A tree has lost its first process, or a child of zso that outlived it.
#[derive(Debug)]
pub struct ChildExit {
    pub tag: Tag,
    pub exit: Exit,
    pub first: bool,
    /// No process of the tree is left.
    pub gone: bool,
}

struct FirstProcess {
    child: Child,
    program: String,
    dir: PathBuf,
}

struct TreeRecord {
    first: Option<FirstProcess>,
    /// The first process's pid, which names its session for as long as that has members.
    session: Pid,
    /// The tree's processes that are zso's children.
    roots: Vec<Pid>,
}

pub struct ProcessTracker {
    spawner: Spawner,
    last_tag: Tag,
    /// The soft limit that zso was started with, and the hard one.
    files_limit: [u64; 2],
    locks_hard_limit: u64,
    trees: HashMap<Tag, TreeRecord>,
    /// zso's children, with `None` for one that it inherited from elsewhere.
    children: HashMap<Pid, Option<Tag>>,
}

impl ProcessTracker {
    /// Also raises zso's own limit on descriptors.
    pub fn new(prefix: u32) -> anyhow::Result<ProcessTracker> {
        super::support::check_kernel().map_err(anyhow::Error::msg)?;
        ensure!(
            inspect::lists_children(),
            "cannot follow an app's processes: /proc is not mounted, or the kernel lacks CONFIG_PROC_CHILDREN"
        );
        let (_, locks_hard_limit) = getrlimit(Resource::RLIMIT_LOCKS)?;
        ensure!(
            locks_hard_limit >> 32 > prefix.into(),
            "cannot follow an app's processes: the hard limit on file locks must be unlimited (ulimit -Hx)"
        );
        prctl::set_child_subreaper(true).context("cannot become a subreaper")?;
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)
            .context("cannot raise the limit on descriptors")?;
        Ok(ProcessTracker {
            spawner: Spawner::new().context("cannot open /dev/null")?,
            last_tag: Tag(u64::from(prefix) << 32),
            files_limit: [soft, hard],
            locks_hard_limit,
            trees: HashMap::new(),
            children: HashMap::new(),
        })
    }

    /// Starts a new tree. `fds` become its descriptors 0, 1, 2…, with /dev/null for `None`.
    pub fn spawn(
        &mut self,
        launch: Launch,
        fds: &[Option<BorrowedFd<'_>>],
    ) -> io::Result<(Tag, SeccompFd)> {
        let tag = self.last_tag.next(|tag| self.trees.contains_key(tag));
        self.last_tag = tag;
        let (program, dir) = (launch.program().to_owned(), launch.dir().to_owned());
        let spec = launch.into_spec([tag.0, self.locks_hard_limit], self.files_limit)?;
        let (child, notifier) = self.spawner.spawn(spec, fds)?;
        let pid = child.pid;
        self.children.insert(pid, Some(tag));
        let first = Some(FirstProcess {
            child,
            program,
            dir,
        });
        self.trees.insert(
            tag,
            TreeRecord {
                first,
                session: pid,
                roots: vec![pid],
            },
        );
        Ok((tag, notifier))
    }

    /// The soft and hard limit on descriptors that zso was started with, and that apps get.
    pub fn files_limit(&self) -> [u64; 2] {
        self.files_limit
    }

    pub fn shrink(&mut self) {
        self.trees.shrink_to(4);
        self.children.shrink_to(4);
    }

    /// Reaps every child that has exited.
    pub fn reap(&mut self) -> Vec<ChildExit> {
        let mut deaths: Vec<ChildExit> = Vec::new();
        while let Some((pid, status)) = reap() {
            let Some(Some(tag)) = self.children.remove(&pid) else {
                continue;
            };
            let Some(record) = self.trees.get_mut(&tag) else {
                continue;
            };
            record.roots.retain(|&root| root != pid);
            if let Some(first) = record.first.take_if(|first| first.child.pid == pid) {
                deaths.push(ChildExit {
                    tag,
                    exit: first.exit(status),
                    first: true,
                    gone: false,
                });
            } else if record.first.is_none() && deaths.iter().all(|death| death.tag != tag) {
                deaths.push(ChildExit {
                    tag,
                    exit: Exit::Ran(status),
                    first: false,
                    gone: false,
                });
            }
        }
        if !deaths.is_empty() {
            self.sort_orphans();
        }
        for death in &mut deaths {
            death.gone = self.trees[&death.tag].roots.is_empty();
            if death.gone {
                self.trees.remove(&death.tag);
            }
        }
        deaths
    }

    /// Only zso removes entries from its list of children, so a reading misses none.
    pub fn sort_orphans(&mut self) {
        for pid in inspect::own_children() {
            if self.children.contains_key(&pid) {
                continue;
            }
            // A process that has reset its limits is usually still in its tree's session.
            let by_session = || {
                let session = inspect::stat(pid)?.session;
                let mut trees = self.trees.iter();
                trees
                    .find(|(_, record)| record.session.as_raw() == session)
                    .map(|(&tag, _)| tag)
            };
            let tag = Tag::of(pid)
                .filter(|tag| self.trees.contains_key(tag))
                .or_else(by_session);
            self.children.insert(pid, tag);
            if let Some(record) = tag.and_then(|tag| self.trees.get_mut(&tag)) {
                record.roots.push(pid);
            }
        }
    }

    /// The trees' processes at this moment.
    pub fn tree(&mut self, tags: impl IntoIterator<Item = Tag>) -> Tree {
        let mut tags = tags.into_iter().peekable();
        if tags.peek().is_some() {
            self.sort_orphans();
        }
        self.roots(tags).with_descendants()
    }

    /// The trees' processes that are zso's own children.
    pub fn roots(&self, tags: impl IntoIterator<Item = Tag>) -> Tree {
        let records = tags.into_iter().filter_map(|tag| self.trees.get(&tag));
        Tree(
            records
                .flat_map(|record| record.roots.iter().copied())
                .collect(),
        )
    }

    /// That of the process, or of its nearest ancestor that has one.
    pub fn tag_of(&self, pid: Pid) -> Result<Option<Tag>, Gone> {
        let parent = |pid: &Pid| Some(Pid::from_raw(inspect::stat(*pid)?.ppid));
        let tag = successors(Some(pid), parent).find_map(|pid| {
            let known = self.children.get(&pid).copied().flatten();
            known.or_else(|| Tag::of(pid).filter(|tag| self.trees.contains_key(tag)))
        });
        // A pid of 0 is a process in a namespace that zso cannot see into.
        if tag.is_none() && pid.as_raw() != 0 && inspect::stat(pid).is_none() {
            Err(Gone)
        } else {
            Ok(tag)
        }
    }

    /// Whether the tree's first process has become its program.
    pub fn has_executed(&self, tag: Tag) -> bool {
        self.first_child(tag).is_some_and(Child::has_executed)
    }

    /// Whether a new tree has a seccomp filter that only keeps its tag.
    pub fn has_guard(&self, tag: Tag) -> bool {
        self.first_child(tag).is_some_and(Child::has_guard)
    }

    fn first_child(&self, tag: Tag) -> Option<&Child> {
        Some(&self.trees.get(&tag)?.first.as_ref()?.child)
    }

    /// The process that stands for the tree: its first, or the daemon that it left.
    pub fn main_pid(&self, tag: Tag) -> Option<Pid> {
        self.trees.get(&tag)?.roots.first().copied()
    }
}

impl FirstProcess {
    fn exit(self, status: ExitStatus) -> Exit {
        let Some((step, error)) = self.child.failure() else {
            return Exit::Ran(status);
        };
        let cause = nix::errno::Errno::from_raw(error.raw_os_error().unwrap_or(0))
            .desc()
            .to_lowercase();
        Exit::NeverRan(match step {
            Step::Prepare => format!("cannot set up its process: {cause}"),
            Step::EnterDir => format!("cannot enter {}: {cause}", self.dir.display()),
            Step::Execute => format!("cannot run {:?}: {cause}", self.program),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_that_wraps_passes_over_living_trees_and_keeps_its_prefix() {
        let tag = |serial: u32| Tag(7 << 32 | u64::from(serial));
        let living = [tag(0), tag(1)];
        assert_eq!(tag(u32::MAX).next(|it| living.contains(it)), tag(2));
    }
}
