//! What a row works with: the binaries, a folder, ports, and rounds in which contenders take turns.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::figure::median;

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Lab {
    pub zso: PathBuf,
    pub server: PathBuf,
    pub folder: PathBuf,
    pub quick: bool,
    /// Only root can start a systemd of its own.
    pub privileged: bool,
}

impl Lab {
    pub fn effort(&self, quick: usize, full: usize) -> usize {
        if self.quick { quick } else { full }
    }

    /// Ports that nothing else in this row has, below those that the kernel gives to clients.
    pub fn ports(&self, count: u16) -> Range<u16> {
        static NEXT: AtomicU16 = AtomicU16::new(10_000);
        let first = NEXT.fetch_add(count, Ordering::Relaxed);
        first..first + count
    }

    /// The first of the ports that will be given out next.
    pub fn next_port(&self) -> u16 {
        self.ports(0).start
    }

    /// The folder of the tool that has these ports.
    pub fn home(&self, ports: &Range<u16>) -> Result<PathBuf> {
        let home = self.folder.join(ports.start.to_string());
        fs::create_dir_all(&home)?;
        Ok(home)
    }
}

/// For each contender, the median of its samples in each round. They take turns sample by sample,
/// in an order that rotates and reverses, so that drift and a neighbour's wake fall on all alike.
pub fn interleave(
    contenders: usize,
    rounds: usize,
    samples: usize,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut medians = vec![Vec::new(); contenders];
    for round in 0..rounds {
        let mut taken = vec![Vec::new(); contenders];
        for turn in round * samples..(round + 1) * samples {
            let mut order: Vec<usize> = (0..contenders).collect();
            order.rotate_left(turn / 2 % contenders);
            if turn % 2 == 1 {
                order.reverse();
            }
            for contender in order {
                taken[contender].push(measure(contender)?);
            }
        }
        for (medians, taken) in medians.iter_mut().zip(&taken) {
            medians.push(median(taken));
        }
    }
    Ok(medians)
}

/// Looks often enough to time a wait of a few milliseconds.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep((start.elapsed() / 100).max(Duration::from_micros(100)));
    }
    Ok(())
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// In milliseconds.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(milliseconds_since(start))
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = (command.output()).with_context(|| format!("cannot run {program}"))?;
    let words: Vec<_> = command.get_args().collect();
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} {words:?}: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}
