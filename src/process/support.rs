//! Finds what this kernel and zso's privileges do not allow, before a client has to find it.

use std::io;
use std::thread;

use procfs::process::Process;

use super::machine;
use crate::config::{AppConfig, Config, Handoff, UserAccount};
use crate::sys::process::has_close_range;
use crate::sys::seccomp::Filter;

/// What root needs for an app of another user: the capability's bit, its name, and what for.
const FOR_ANOTHER_USER: [(u32, &str, &str); 3] = [
    (5, "KILL", "stop an app of another user"),
    (6, "SETGID", "start an app as another user"),
    (7, "SETUID", "start an app as another user"),
];
const SYS_PTRACE: (u32, &str, &str) = (
    19,
    "SYS_PTRACE",
    "hand its socket to an app of another user that binds by itself or has `ready`",
);

/// Fails where no process could be started.
pub fn check_kernel() -> Result<(), String> {
    has_close_range().map_err(|error| {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
        format!(
            "zso needs Linux 5.9 or later, and a sandbox that allows close_range; on this Linux {} that call fails: {error}",
            release.unwrap_or_default().trim()
        )
    })
}

/// One message for each cause that keeps settings from working, naming the first app it affects.
pub fn problems(config: &Config) -> Vec<String> {
    let mut problems = Vec::from_iter(check_kernel().err());
    let Ok(status) = Process::myself().and_then(|zso| zso.status()) else {
        return problems;
    };
    let first = |is_affected: &dyn Fn(&AppConfig) -> bool| {
        let app = config.apps.iter().find(|app| is_affected(app))?;
        Some(format!("app \"{}\"", app.name))
    };
    let is_auto = |app: &AppConfig| app.settings.handoff == Handoff::Auto;
    // Only a filter that zso is under, or a kernel that has none, can be in the way.
    if status.seccomp != Some(0)
        && let Some(app) = first(&is_auto)
        && let Err(error) = try_filter()
    {
        problems.push(format!("{app}: {}", cannot_adopt(&error)));
    }
    for capability in FOR_ANOTHER_USER.into_iter().chain([SYS_PTRACE]) {
        let (bit, name, purpose) = capability;
        let needs_it = |app: &AppConfig| {
            let is_moved = app.settings.delays_clients_until_ready();
            (capability != SYS_PTRACE || is_auto(app) || is_moved)
                && matches!(UserAccount::of(&app.settings), Ok(Some(_)))
        };
        if status.euid == 0
            && status.capeff & 1 << bit == 0
            && let Some(app) = first(&needs_it)
        {
            problems.push(format!(
                "{app}: zso lacks CAP_{name}, so it cannot {purpose}; \
                 add it (docker run --cap-add {name}), or run zso as that user"
            ));
        }
    }
    if config.limits.min_free_memory.is_some() && machine::free_memory().is_none() {
        problems.push("minFreeMemory cannot be enforced: /proc/meminfo is not readable".into());
    }
    if config.limits.max_load.is_some() && machine::load().is_none() {
        problems.push("maxLoad cannot be enforced: /proc/loadavg is not readable".into());
    }
    problems
}

/// A filter binds only the thread that loads it.
fn try_filter() -> io::Result<()> {
    let probe = thread::Builder::new().spawn(|| Filter::allowing_all().try_load());
    probe.map_or(Ok(()), |probe| probe.join().expect("it cannot panic"))
}

/// Why zso cannot take over an app's `bind`, and the ways around that.
pub fn cannot_adopt(error: &io::Error) -> String {
    let cause = match error.raw_os_error() {
        Some(libc::EBUSY) => {
            "zso itself runs under a seccomp listener, as on WSL2 with networkingMode=mirrored, and the kernel allows only one".to_owned()
        }
        Some(libc::EACCES | libc::EPERM) => {
            "zso may not look into its process, which is not dumpable or is shielded from ptrace; for an app of another user, root needs CAP_SYS_PTRACE".to_owned()
        }
        Some(libc::ENOSYS) => "this kernel or sandbox has no seccomp".to_owned(),
        _ => error.to_string(),
    };
    format!(
        "zso cannot take over the app's own bind: {cause}; an app that accepts on descriptor 3 works (handoff = \"fds\"), and any other behind handoff = \"proxy\""
    )
}
