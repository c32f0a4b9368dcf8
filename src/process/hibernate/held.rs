//! The seized processes of one hibernation. Once a page has been released, they are let go only
//! with all their memory back, or after KILL.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use nix::sys::signal::{Signal, kill};
use syscalls::Sysno;

use super::image::Image;
use super::pages::{Span, batches};
use super::save::{Target, Written};
use super::{Inbox, Interruption, PAUSE, TIMEOUT};
use crate::process::inject::Injector;
use crate::process::inspect;
use crate::process::seize::Seized;
use crate::process::tree::Tree;

/// The most that one system call releases. A client may have to wait for one.
const STEP_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Held {
    processes: Vec<Seized>,
    /// Set for as long as a page may be missing.
    image: Option<Image>,
}

impl Held {
    /// Each process has stopped before its children are listed, so none is missed.
    pub fn seize(&mut self, tree: Tree, inbox: &Inbox) -> Result<Vec<Target>, Interruption> {
        wait_until_suspended(&tree, inbox)?;
        let (mut pids, mut next) = (tree.0, 0);
        while let Some(&pid) = pids.get(next) {
            next += 1;
            inbox.check()?;
            match Seized::new(pid, Instant::now() + TIMEOUT).context(format!("pid {pid}"))? {
                Some(process) => self.processes.push(process),
                // Short of descriptors, zso sees no threads.
                None if inspect::is_live(pid) => {
                    return Err(anyhow!("cannot list the threads of pid {pid}").into());
                }
                None => {}
            }
            let mut children = inspect::children(pid);
            children.retain(|child| !pids.contains(child));
            pids.extend(children);
        }
        Ok(self.processes.iter().map(Target::of).collect())
    }

    /// Has each process give back the pages that have been written.
    pub fn release(&mut self, written: Written, inbox: &Inbox) -> Result<(), Interruption> {
        written.image.rehearse()?;
        for process in &self.processes {
            (process.kill_on_exit()).with_context(|| format!("pid {}", process.pid))?;
        }
        self.image = Some(written.image);
        for (process, spans) in self.processes.iter().zip(&written.released) {
            release(process, spans, inbox)?;
        }
        Ok(())
    }

    /// Puts the memory back and lets the processes go. Returns the file, if there is one.
    pub fn restore(&mut self) -> anyhow::Result<Option<Image>> {
        self.image.iter().try_for_each(Image::write_back)?;
        self.processes.clear();
        Ok(self.image.take())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // The pid of one that was killed may be another's by now.
        let living = self.processes.iter().filter(|it| !it.was_killed());
        for process in living.filter(|_| self.image.is_some()) {
            let _ = kill(process.pid, Signal::SIGKILL);
        }
    }
}

fn release(process: &Seized, spans: &[Span], inbox: &Inbox) -> Result<(), Interruption> {
    let in_process = || format!("pid {}", process.pid);
    let injector = Injector::new(process, Instant::now() + TIMEOUT).with_context(in_process)?;
    for span in batches(spans, STEP_BYTES, 1).flatten() {
        inbox.check()?;
        let args = [span.start, span.length, libc::MADV_DONTNEED as u64];
        (injector.call(Sysno::madvise, &args)).with_context(in_process)?;
    }
    Ok(())
}

/// A thread that is slow to stop is waited for here, where a client can end the wait.
fn wait_until_suspended(tree: &Tree, inbox: &Inbox) -> Result<(), Interruption> {
    /// After this long, one that runs is taken to have had a CONT from elsewhere.
    const PATIENCE: Duration = Duration::from_millis(50);
    let began = Instant::now();
    while !tree.is_suspended() {
        inbox.check()?;
        match tree.0.iter().find(|&&pid| inspect::is_blocked(pid)) {
            Some(pid) if began.elapsed() > TIMEOUT => {
                return Err(anyhow!("pid {pid} does not stop").into());
            }
            None if began.elapsed() > PATIENCE => break,
            Some(_) | None => thread::sleep(PAUSE),
        }
    }
    Ok(())
}
