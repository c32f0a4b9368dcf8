//! What /proc says about processes, with no help from zso.

use std::fs;
use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// The processes that a project started. Servers overwrite their environment and daemons change
/// their directory, so any one trace of `root` is enough.
pub fn under(root: &Path) -> Vec<u32> {
    let mark = format!("TEST_ROOT={}\0", root.display());
    let belongs = |pid: u32| {
        let leads_here = |link| {
            fs::read_link(format!("/proc/{pid}/{link}")).is_ok_and(|to| to.starts_with(root))
        };
        leads_here("exe") || leads_here("cwd") || read(pid, "environ").contains(&mark)
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|&pid| is_alive(pid) && belongs(pid))
        .collect()
}

/// A process that has exited has no program, even while it waits to be reaped.
pub fn is_alive(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

/// Until the last thread has stopped, that one may still accept a client.
pub fn is_suspended(pid: u32) -> bool {
    let has_stopped = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("status")).is_ok_and(|it| it.contains("State:\tT"))
    };
    fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|tasks| tasks.flatten().all(has_stopped))
}

pub fn signal(pid: u32, signal: Signal) {
    // It may just have exited; the caller waits for the effect either way.
    let _ = kill(Pid::from_raw(pid as i32), signal);
}

pub fn describe(pids: &[u32]) -> String {
    pids.iter()
        .map(|&pid| format!("{pid} {}\n", read(pid, "cmdline").replace('\0', " ")))
        .collect()
}

/// How often all its threads together have left a CPU. A process that sleeps in one system call
/// cannot make another without raising this.
pub fn context_switches(pid: u32) -> u64 {
    fs::read_dir(format!("/proc/{pid}/task"))
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok())
        .map(|status| {
            number(&status, "voluntary_ctxt_switches:")
                + number(&status, "nonvoluntary_ctxt_switches:")
        })
        .sum()
}

/// The processor time of all its threads, in hundredths of a second.
pub fn cpu_ticks(pid: u32) -> u64 {
    let stat = read(pid, "stat");
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    let user_and_system = fields.skip(11).take(2);
    user_and_system.map(|n| n.parse::<u64>().unwrap()).sum()
}

pub fn peak_memory_kb(pid: u32) -> u64 {
    number(&read(pid, "status"), "VmHWM:")
}

/// What it has in memory now, but for files.
pub fn own_memory_kb(pid: u32) -> u64 {
    number(&read(pid, "status"), "RssAnon:")
}

pub fn descriptor_count(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// A file of /proc/PID; empty if the process is gone.
pub fn read(pid: u32, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn number(status: &str, field: &str) -> u64 {
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next())
        .and_then(|value| value.parse().ok())
        .unwrap_or_else(|| panic!("no {field} in {status}"))
}
