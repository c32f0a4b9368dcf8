//! Holds processes still with `ptrace`, and lets them go on as they were.
//!
//! The loop owns every wait. Its `waitpid(-1)` sees the stops of traced threads, which it
//! ignores, and their ends, which the kernel then passes on to their parents. So the tracer
//! never waits: it asks a thread whether it has stopped.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::Pid;

use super::inspect;
use crate::sys::ptrace::{self, Stop, Tracee};

/// Runs `trace` on a thread of its own. A seized thread that never stops, such as the parent
/// of a `vfork`, cannot be detached: only its tracer's end frees it.
pub fn as_tracer(trace: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<()> {
    thread::scope(|scope| {
        let trace = || become_tracer().and_then(|()| trace());
        let tracer = thread::Builder::new().spawn_scoped(scope, trace)?;
        tracer.join().expect("it cannot panic")
    })
}

/// For a thread that ends when its tracing is done.
pub fn become_tracer() -> anyhow::Result<()> {
    ensure!(
        ptrace::IS_SUPPORTED,
        "zso cannot do that on this architecture"
    );
    // The default would add 50 µs to each pause in `next_stop`.
    let _ = prctl::set_timerslack(1);
    Ok(())
}

/// A process whose threads all stand still until this is dropped.
pub struct Seized {
    pub pid: Pid,
    threads: Vec<Tracee>,
}

impl Seized {
    /// `None` if the process has ended.
    pub fn new(pid: Pid, deadline: Instant) -> anyhow::Result<Option<Seized>> {
        let threads = Vec::new();
        let mut process = Seized { pid, threads };
        // A thread may start another until it has stopped.
        loop {
            let mut new: Vec<Tracee> = inspect::live_threads(pid).map(Tracee).collect();
            new.retain(|thread| !process.threads.contains(thread));
            if new.is_empty() {
                return Ok((!process.threads.is_empty()).then_some(process));
            }
            for &thread in &new {
                process.threads.push(thread);
                attach(thread)?;
            }
            for thread in new {
                match settle(thread, Some(deadline)) {
                    Ok(()) => {}
                    Err(error) if error.kind() == ErrorKind::TimedOut => bail!(error),
                    Err(_) => process.threads.retain(|&other| other != thread),
                }
            }
        }
    }

    /// One of its threads. The first may have exited, and /proc then shows little under `pid`.
    pub fn thread(&self) -> Tracee {
        self.threads[0]
    }

    pub fn thread_ids(&self) -> impl Iterator<Item = Pid> {
        self.threads.iter().map(|thread| thread.0)
    }

    /// For each thread, since the kernel lets them go one by one.
    pub fn kill_on_exit(&self) -> io::Result<()> {
        (self.threads.iter()).try_for_each(|thread| thread.kill_on_exit())
    }

    /// Nothing else ends a stop.
    pub fn was_killed(&self) -> bool {
        self.thread().stop().is_none()
    }
}

impl Drop for Seized {
    /// The kernel stops a thread again if its process is stopped by a signal.
    fn drop(&mut self) {
        for thread in &self.threads {
            if let Some(stop) = thread.stop() {
                let _ = thread.detach(stop);
            }
        }
    }
}

fn attach(thread: Tracee) -> anyhow::Result<()> {
    let seized = thread.seize();
    // After an `execve`, a thread that is seized already has its process's id.
    match (seized, thread.interrupt()) {
        (Err(error), Err(_)) if inspect::is_live(thread.0) => {
            Err(match inspect::status_number(thread.0, "TracerPid:") {
                Some(tracer @ 1..) => anyhow!("it is traced by pid {tracer}"),
                _ => anyhow!("ptrace is not permitted ({error})"),
            })
        }
        _ => Ok(()),
    }
}

/// Brings a thread that was told to stop to `Stop::Interrupted`. From there the kernel
/// delivers its signals, and restarts the call that it was in.
pub fn settle(thread: Tracee, deadline: Option<Instant>) -> io::Result<()> {
    loop {
        match next_stop(thread, deadline)? {
            Stop::Interrupted => return Ok(()),
            // Any stop uses up the interrupt.
            stop => thread.interrupt().and_then(|()| thread.resume(stop))?,
        }
    }
}

/// Fails with `ESRCH` if the thread ends.
pub fn next_stop(thread: Tracee, deadline: Option<Instant>) -> io::Result<Stop> {
    const LONGEST_PAUSE: Duration = Duration::from_micros(500);
    let mut pause = Duration::from_micros(8);
    loop {
        if let Some(stop) = thread.stop() {
            return Ok(stop);
        }
        if pause == LONGEST_PAUSE {
            if !inspect::is_live(thread.0) {
                return Err(Errno::ESRCH.into());
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let cause = format!("its thread {} does not respond", thread.0);
                return Err(io::Error::new(ErrorKind::TimedOut, cause));
            }
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
}
