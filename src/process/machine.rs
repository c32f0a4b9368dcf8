//! How much room the machine has left, or the container that zso runs in.

use std::fs;
use std::path::Path;

use procfs::process::Process;
use procfs::{Current, LoadAverage, Meminfo};

/// The files of a cgroup with its limit and its usage, and the line of memory.stat with the
/// part of that usage that is cache, for version 2 and for version 1.
const V2: [&str; 3] = ["memory.max", "memory.current", "inactive_file "];
const V1: [&str; 3] = [
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file ",
];

pub fn load() -> Option<f64> {
    Some(LoadAverage::current().ok()?.one.into())
}

/// The least of what the machine and each cgroup above zso have available.
pub fn free_memory() -> Option<u64> {
    let groups = Process::myself()
        .and_then(|zso| zso.cgroups())
        .into_iter()
        .flatten();
    let in_groups = groups.flat_map(|group| {
        let (root, files) = match group.hierarchy {
            0 => ("/sys/fs/cgroup", V2),
            _ if group
                .controllers
                .iter()
                .any(|controller| controller == "memory") =>
            {
                ("/sys/fs/cgroup/memory", V1)
            }
            _ => return Vec::new(),
        };
        let own = Path::new(root).join(group.pathname.trim_start_matches('/'));
        own.ancestors()
            .take_while(|dir| dir.starts_with(root))
            .filter_map(|dir| free_in(dir, files))
            .collect()
    });
    in_groups
        .chain(Meminfo::current().ok()?.mem_available)
        .min()
}

fn free_in(dir: &Path, [limit, usage, cache]: [&str; 3]) -> Option<u64> {
    let read = |file| fs::read_to_string(dir.join(file)).ok();
    let number = |file| read(file)?.trim().parse::<u64>().ok();
    let (limit, usage) = (number(limit)?, number(usage)?);
    let cache = read("memory.stat")?
        .lines()
        .find_map(|line| line.strip_prefix(cache)?.parse().ok())?;
    Some(limit.saturating_sub(usage.saturating_sub(cache)))
}
