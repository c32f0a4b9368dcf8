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
    let in_groups = groups.filter_map(|group| {
        let (root, files) = match group.hierarchy {
            0 => ("/sys/fs/cgroup", V2),
            _ if group
                .controllers
                .iter()
                .any(|controller| controller == "memory") =>
            {
                ("/sys/fs/cgroup/memory", V1)
            }
            _ => return None,
        };
        free_under(Path::new(root), &group.pathname, files)
    });
    in_groups
        .chain(Meminfo::current().ok()?.mem_available)
        .min()
}

/// A container may see its own cgroup as `root`, and no folder for `group`.
fn free_under(root: &Path, group: &str, files: [&str; 3]) -> Option<u64> {
    root.join(group.trim_start_matches('/'))
        .ancestors()
        .take_while(|dir| dir.starts_with(root))
        .filter_map(|dir| free_in(dir, files))
        .min()
}

fn free_in(dir: &Path, [limit, usage, cache]: [&str; 3]) -> Option<u64> {
    let read = |file| fs::read_to_string(dir.join(file)).ok();
    let number = |file| read(file)?.trim().parse::<u64>().ok();
    let (limit, usage) = (number(limit)?, number(usage)?);
    let stat = read("memory.stat").unwrap_or_default();
    let cache = stat
        .lines()
        .find_map(|line| line.strip_prefix(cache)?.parse().ok());
    Some(limit.saturating_sub(usage.saturating_sub(cache.unwrap_or(0))))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn folder(files: &[(&str, &str)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        root
    }

    #[test]
    fn the_tightest_cgroup_counts_and_its_cache_is_free() {
        let root = folder(&[
            ("pod/memory.max", "1000"),
            ("pod/memory.current", "900"),
            ("pod/memory.stat", "active_file 7\ninactive_file 200"),
            ("pod/box/memory.max", "800"),
            ("pod/box/memory.current", "100"),
            ("pod/box/zso/memory.max", "max"),
            ("pod/box/zso/memory.current", "50"),
        ]);
        assert_eq!(free_under(root.path(), "/pod/box/zso", V2), Some(300));
        assert_eq!(free_under(root.path(), "/other", V2), None);
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root() {
        let root = folder(&[
            ("memory.limit_in_bytes", "1000"),
            ("memory.usage_in_bytes", "700"),
            ("memory.stat", "inactive_file 1\ntotal_inactive_file 100"),
        ]);
        assert_eq!(free_under(root.path(), "/docker/0123", V1), Some(400));
    }

    #[test]
    fn a_limit_holds_without_statistics_and_when_it_is_passed() {
        let root = folder(&[("memory.max", "1000"), ("memory.current", "1100")]);
        assert_eq!(free_under(root.path(), "/", V2), Some(0));
    }
}
