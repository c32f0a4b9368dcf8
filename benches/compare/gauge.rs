//! What the kernel says that processes cost. A process that is missing is an error, never a zero.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::rig::processes;

pub fn private_dirty_kb(pids: &[u32]) -> Result<f64> {
    let of = |&pid| {
        number_after("Private_Dirty:", &processes::read(pid, "smaps_rollup"))
            .with_context(|| format!("cannot read the memory of pid {pid}"))
    };
    pids.iter().map(of).sum()
}

/// Memory that no file holds. A page that several of the processes share counts once.
pub fn anonymous_mb(pids: &[u32]) -> Result<f64> {
    let of = |&pid| number_after("Pss_Anon:", &processes::read(pid, "smaps_rollup"));
    Ok(pids.iter().map(of).sum::<Result<f64>>()? * 1024.0 / 1e6)
}

/// Of all threads, to the nanosecond, and without children.
pub fn cpu_time(pids: &[u32]) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for &pid in pids {
        let clock = clock_getcpuclockid(Pid::from_raw(pid as i32))?;
        total += clock.now()?.into();
    }
    Ok(total)
}

/// The percentage of one core that the processes use during `work`.
pub fn cpu_during<T>(pids: &[u32], work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let (start, before) = (Instant::now(), cpu_time(pids)?);
    let result = work()?;
    let share = (cpu_time(pids)? - before).div_duration_f64(start.elapsed());
    Ok((share * 100.0, result))
}

pub fn is_runnable(pid: u32) -> bool {
    let stat = Process::new(pid as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.state != 'S')
}

/// The processes and all below them. Those that wait to be reaped count.
pub fn families(pids: &[u32]) -> Result<Vec<u32>> {
    let all: Vec<_> = (procfs::process::all_processes()?.flatten())
        .filter_map(|process| process.stat().ok())
        .collect();
    let (mut family, mut next) = (pids.to_vec(), 0);
    while let Some(&parent) = family.get(next) {
        let children = all.iter().filter(|stat| stat.ppid as u32 == parent);
        family.extend(children.map(|stat| stat.pid as u32));
        next += 1;
    }
    Ok(family)
}

/// TCP sockets of this network that listen or are connected. Asking wakes no app and costs
/// microseconds, however many there are.
pub fn tcp_sockets() -> Result<usize> {
    let text = fs::read_to_string("/proc/net/sockstat")?;
    Ok(number_after("TCP: inuse", &text)? as usize)
}

/// Connections that have come in on this network so far.
pub fn tcp_accepted() -> Result<f64> {
    let text = fs::read_to_string("/proc/net/snmp")?;
    let lines = text.lines().filter(|line| line.starts_with("Tcp:"));
    let mut lines = lines.map(str::split_whitespace);
    let (names, values) = lines.next().zip(lines.next()).context("no TCP counters")?;
    let found = names.zip(values).find(|(name, _)| *name == "PassiveOpens");
    Ok(found.context("no PassiveOpens")?.1.parse()?)
}

pub fn number_after(label: &str, text: &str) -> Result<f64> {
    (text.split_once(label))
        .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
        .with_context(|| format!("no {label:?} in {text:?}"))
}
