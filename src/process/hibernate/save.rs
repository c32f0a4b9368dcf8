//! Writes the pages of seized processes to a file. It changes nothing in them and has a thread
//! of its own, so a wake can leave it behind at any moment, even in the middle of `fdatasync`.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, ensure};
use nix::unistd::Pid;

use super::image::{Image, ImageWriter, Memory};
use super::pages::{self, Plan, Span};
use super::{PAUSE, TIMEOUT};
use crate::process::inject::check_filters;
use crate::process::inspect;
use crate::process::seize::Seized;

pub struct Saving {
    pub folder: PathBuf,
    pub has_adoption_filter: bool,
}

/// A seized process.
pub struct Target {
    pid: Pid,
    /// The first is the one that makes zso's system calls.
    threads: Vec<Pid>,
    rseq_area: Option<u64>,
}

pub struct Written {
    pub image: Image,
    /// For each target, the memory that it may now give back.
    pub released: Vec<Vec<Span>>,
    pub bytes: u64,
}

impl Saving {
    /// The work is given up when the result is dropped.
    pub fn begin(
        self,
        targets: Vec<Target>,
        report: impl FnOnce(anyhow::Result<Written>) + Send + 'static,
    ) -> anyhow::Result<Arc<()>> {
        let interest = Arc::new(());
        let wanted = Arc::downgrade(&interest);
        let write = move || report(self.write(targets, &wanted));
        (thread::Builder::new().spawn(write)).context("cannot start a thread")?;
        Ok(interest)
    }

    fn write(self, targets: Vec<Target>, wanted: &Weak<()>) -> anyhow::Result<Written> {
        let check_wanted = || wanted.upgrade().map(drop).context("it was woken");
        let mut writer = ImageWriter::create(&self.folder)?;
        let mut plans = Vec::new();
        for target in &targets {
            check_wanted()?;
            plans.push((self.plan(target)).with_context(|| format!("pid {}", target.pid))?);
        }
        let bytes = plans.iter().map(|(_, plan)| plan.bytes()).sum();
        writer.check_room(bytes)?;
        let mut released = Vec::new();
        for (memory, plan) in plans {
            writer.add(memory, &plan.saved, check_wanted)?;
            released.push(plan.released);
        }
        Ok(Written {
            image: writer.finish()?,
            released,
            bytes,
        })
    }

    fn plan(&self, target: &Target) -> anyhow::Result<(Memory, Plan)> {
        let thread = target.threads[0];
        target.wait_for_other_threads()?;
        check_filters(thread, self.has_adoption_filter)?;
        let memory = Memory::open(thread)?;
        Ok((memory, pages::plan(thread, target.rseq_area)?))
    }
}

impl Target {
    pub fn of(process: &Seized) -> Target {
        Target {
            pid: process.pid,
            threads: process.thread_ids().collect(),
            rseq_area: process.thread().rseq_area(),
        }
    }

    /// Returns once no thread but the seized ones can touch the memory. One that was exiting
    /// could not be seized, and has yet to clear the word that `pthread_join` reads.
    fn wait_for_other_threads(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid));
        for entry in threads.context("cannot list its threads")? {
            let thread = Pid::from_raw(entry?.file_name().to_string_lossy().parse()?);
            while !self.threads.contains(&thread) && inspect::may_use_memory(thread) {
                ensure!(
                    Instant::now() < deadline,
                    "its thread {thread} does not stop"
                );
                thread::sleep(PAUSE);
            }
        }
        Ok(())
    }
}
