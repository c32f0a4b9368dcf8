//! Has glibc's allocator give back what a supervisor has freed. Other C libraries do so by
//! themselves.

use std::env;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;

use nix::unistd::execve;

const VARIABLE: &str = "GLIBC_TUNABLES";
/// Holds the user's value of `VARIABLE` across the exec.
const SAVED: &str = "ZSO_SAVED_TUNABLES";
/// Each block in a thread's cache keeps a whole page from being returned, and so does the end of
/// each further arena. Together they would double the memory of a thousand sleeping apps.
const TUNABLES: &str =
    "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0";

/// glibc reads its settings only as a program loads, so this executes zso again, once. It
/// returns with the environment as the user gave it. Call it before any thread is started.
pub fn tune() {
    if let Some(saved) = env::var_os(SAVED) {
        // SAFETY: no other thread can be reading the environment.
        unsafe {
            env::remove_var(SAVED);
            match saved.is_empty() {
                true => env::remove_var(VARIABLE),
                false => env::set_var(VARIABLE, saved),
            }
        }
    } else if is_tunable() {
        // zso works as it is if this fails.
        execute_again();
    }
}

/// With file capabilities glibc ignores the settings. With no `AT_BASE`, the executable may be
/// the dynamic loader and not zso.
fn is_tunable() -> bool {
    // SAFETY: it takes and returns an integer.
    let auxiliary = |key| unsafe { libc::getauxval(key) };
    cfg!(target_env = "gnu") && auxiliary(libc::AT_SECURE) == 0 && auxiliary(libc::AT_BASE) != 0
}

fn execute_again() -> Option<()> {
    let text = |parts: &[OsString]| CString::new(parts.join("".as_ref()).into_vec()).ok();
    let users = env::var_os(VARIABLE).unwrap_or_default();
    let inherited = env::vars_os().filter(|(name, _)| name != VARIABLE);
    let env = (inherited.map(|(name, value)| text(&[name, "=".into(), value]))).chain([
        text(&[format!("{VARIABLE}={TUNABLES}:").into(), users.clone()]),
        text(&[format!("{SAVED}=").into(), users]),
    ]);
    let argv = env::args_os().map(|word| text(&[word]));
    execve(
        &text(&[env::current_exe().ok()?.into()])?,
        &argv.collect::<Option<Vec<_>>>()?,
        &env.collect::<Option<Vec<_>>>()?,
    )
    .ok()
    .map(drop)
}

/// Returns freed memory to the kernel.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no precondition.
    unsafe {
        libc::malloc_trim(0);
    }
}
